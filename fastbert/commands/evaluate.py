import json
from dataclasses import dataclass, field

from fastbert.data.settings import Split
from fastbert.errors import require
from fastbert.train.settings import EngineSettings, Precision


@dataclass(kw_only=True)
class Settings:
    """Score a BERT on a corpus, at a fixed seed and 15% token masking. Prints one JSON object."""

    model: str
    """A hub name or a model folder."""
    data: list[str] = field(metadata={"help": "One or more corpora from `fastbert prepare`."})
    seq_len: int = 128
    """The most tokens in an example."""
    count: int = 4096
    """The most examples to score. They are drawn from across the corpus."""
    split: Split = "all"
    """The part of the corpus to draw on."""
    nsp: bool | None = None
    """Score pairs of segments. By default true if the model has a head for that."""
    micro_batch_size: int | None = None
    """The most sequences in one pass."""
    precision: Precision = "auto"
    """auto is bf16 on a GPU and fp32 on a CPU."""

    def __post_init__(self) -> None:
        require(self.count > 0, f"--count must be above 0, not {self.count}")


def run(settings: Settings) -> None:
    engine = EngineSettings(micro_batch_size=settings.micro_batch_size, precision=settings.precision)

    from fastbert.tasks import pretraining_setup as setup
    from fastbert.train.engine import micro_batch_size
    from fastbert.train.loop import named_failures
    from fastbert.train.ranks import join_ranks
    from fastbert.train.scoring import score_model

    corpora = setup.open_corpora(settings.data)
    model, nsp = setup.model_to_score(settings.model, corpora[0], settings.seq_len, settings.nsp)
    data = setup.scoring_data(corpora, settings.split, settings.seq_len, nsp, settings.count)
    ranks = join_ranks()
    with named_failures():
        micro_size = micro_batch_size(engine, model.config, settings.seq_len, ranks)
        metrics = score_model(model, data, ranks, settings.precision, micro_size)
    if ranks.leader:
        print(json.dumps(metrics))
