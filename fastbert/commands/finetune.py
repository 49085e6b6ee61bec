import json
from dataclasses import dataclass, replace
from typing import Literal

from fastbert.data.labelled.settings import LabelSettings
from fastbert.data.read.source import DataSource
from fastbert.train.settings import TrainSettings

# From Devlin et al. (2018), section 4, and the lengths from their code.
PAPER = {"batch_size": 32, "lr": 2e-5, "seq_len": 128}
PAPER_BY_TASK: dict[str, dict[str, float]] = {"choice": {"batch_size": 16}, "qa": {"lr": 5e-5, "seq_len": 384}}


@dataclass(kw_only=True)
class Settings(LabelSettings, TrainSettings):
    """Fine-tune a BERT on a labelled file. Prints its scores on the dev file as one JSON object."""

    task: Literal["classify", "regress", "tag", "choice", "qa"]
    """A class or a number for a text or a pair, a tag for each word, one of several choices, or a span of a passage."""
    model: str
    """A hub name or a model folder."""
    train: str
    """The file to learn from."""
    dev: str
    """The file to score on."""
    epochs: int = 3
    """Passes over the training file."""
    steps: int | None = None
    """Optimizer steps, in place of --epochs."""
    seq_len: int | None = None
    """The most tokens in a sequence. By default 128, and 384 for qa."""
    stride: int = 128
    """Tokens from one window of a long passage or tagged sentence to the next; at most half a window is used."""
    batch_size: int | None = None  # type: ignore[assignment]
    """Examples in one optimizer step, over all ranks. By default 32, and 16 for choice."""
    lr: float | None = None  # type: ignore[assignment]
    """The peak learning rate. By default 2e-5, and 5e-5 for qa."""
    eval_every: int | None = None  # type: ignore[assignment]
    """Steps between evaluations. By default an epoch's."""
    save_every: int | None = None  # type: ignore[assignment]
    """Steps between checkpoints. By default an epoch's, but from 100 to 1000."""

    def __post_init__(self) -> None:
        for name, value in (PAPER | PAPER_BY_TASK.get(self.task, {})).items():
            if getattr(self, name) is None:
                setattr(self, name, value)
        LabelSettings.__post_init__(self)
        TrainSettings.__post_init__(self)
        self.require_positive("epochs", "steps", "seq_len", "stride")

    def for_epochs_of(self, steps: int) -> "Settings":
        eval_every = steps if self.eval_every is None else self.eval_every
        save_every = min(max(steps, 100), 1000) if self.save_every is None else self.save_every
        return replace(self, eval_every=eval_every, save_every=save_every)


def run(settings: Settings) -> None:
    sources = {"train": DataSource(settings.train, settings), "dev": DataSource(settings.dev, settings)}

    from fastbert.tasks.finetuning.setup import TASKS, scoring_data, start_training
    from fastbert.train.loop import Job, train
    from fastbert.train.ranks import join_ranks

    task = TASKS[settings.task]
    options = {name: getattr(settings, name) for name in ("seq_len", "stride", "dropout", "seed")}
    model, training = start_training(task, settings.model, sources["train"], **options)
    sources["dev"].columns = sources["train"].columns
    dev = scoring_data(task, sources["dev"], training.trained_setup())
    for source in sources.values():
        source.report()
    epoch = training.steps_in_epoch(settings.batch_size or 1)
    steps, contents = settings.steps or settings.epochs * epoch, {n: s.fingerprint() for n, s in sources.items()}
    job = Job(model, training.splitter.tokenizer, training, dev, steps, training.most_tokens, contents)
    ranks = join_ranks()
    results = train(job, settings.for_epochs_of(epoch), ranks)
    if ranks.leader:
        print(json.dumps(results))
