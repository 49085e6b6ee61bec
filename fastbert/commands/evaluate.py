import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastbert.data.corpus.stored import Corpus
from fastbert.data.labelled.settings import AnswerSettings, LabelSettings
from fastbert.data.read.source import DataSource
from fastbert.data.settings import Split
from fastbert.errors import require
from fastbert.train.settings import EngineSettings, Precision


@dataclass(kw_only=True)
class Settings(AnswerSettings, LabelSettings):
    """Score a fine-tuned BERT on a labelled file, or a pre-trained one on a corpus. Prints one JSON object.

    A corpus is scored at a fixed seed and 15% token masking.
    """

    model: str
    """A hub name or a model folder."""
    data: list[str] = field(metadata={"help": "A labelled file, or one or more corpora from `fastbert prepare`."})
    seq_len: int | None = None
    """The most tokens in an example. By default 128 for a corpus, and as in fine-tuning for a file."""
    count: int | None = None
    """The most examples to score, drawn from across the data. By default 4096 of a corpus, and all of a file."""
    split: Split = "all"
    """The part of a corpus to draw on."""
    nsp: bool | None = None
    """Score a corpus as pairs of segments. By default true if the model has a head for that."""
    micro_batch_size: int | None = None
    """The most sequences in one pass."""
    precision: Precision = "auto"
    """auto is bf16 on a GPU and fp32 on a CPU."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.count is None or self.count > 0, f"--count must be above 0, not {self.count}")


def _corpora(settings: Settings) -> tuple[Any, Any, int]:
    """The model, its examples, and the most tokens in one."""
    corpora = [Corpus.open(path) for path in settings.data]

    from fastbert.tasks import pretraining_setup as setup

    seq_len = 128 if settings.seq_len is None else settings.seq_len
    model, nsp = setup.model_to_score(settings.model, corpora[0], seq_len, settings.nsp)
    return model, setup.scoring_data(corpora, settings.split, seq_len, nsp, settings.count or 4096), seq_len


def _labelled_file(settings: Settings) -> tuple[Any, Any, int]:
    require(len(settings.data) == 1, "--data takes one labelled file, or corpora")
    require(settings.split == "all" and settings.nsp is None, "--split and --nsp are for a corpus, not for a file")
    source = DataSource(settings.data[0], settings)

    from fastbert.tasks.finetuning.setup import TASKS, saved_setup, scoring_data, task_of, trained_model

    setup = saved_setup(settings.model, settings.seq_len, **settings.answer_options())
    task, source.columns = task_of(setup.config), setup.options.columns
    advice = "so --data must be a corpus from `fastbert prepare`"
    require(task in TASKS.values(), f"--model {settings.model} is not fine-tuned, {advice}")
    data = scoring_data(task, source, setup, settings.count)
    source.report()
    return trained_model(settings.model, setup.config), data, data.most_tokens


def run(settings: Settings) -> None:
    engine = EngineSettings(micro_batch_size=settings.micro_batch_size, precision=settings.precision)
    path = Path(settings.data[0]).expanduser()
    is_file = path.is_file() or (path.suffix and not path.exists())
    model, data, most_tokens = (_labelled_file if is_file else _corpora)(settings)

    from fastbert.train.engine import micro_batch_size
    from fastbert.train.loop import named_failures
    from fastbert.train.ranks import join_ranks
    from fastbert.train.scoring import score_model

    ranks = join_ranks()
    with named_failures():
        micro_size = micro_batch_size(engine, model.config, most_tokens, ranks)
        metrics = score_model(model, data, ranks, settings.precision, micro_size)
    if ranks.leader:
        print(json.dumps(metrics))
