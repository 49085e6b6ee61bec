"""The settings of each command, which are its flags and its function's keywords. Light to import, for `--help`.

A field marked as data takes paths, and in Python also rows in memory.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from fastbert.data.settings import ExampleSettings, Split
from fastbert.errors import require, require_positive
from fastbert.tables.settings import LabelSettings, TextSettings
from fastbert.train.settings import GraphChoice, Precision, TrainSettings

# From Devlin et al. (2018), section 4, and the lengths from their code.
PAPER = {"batch_size": 32, "lr": 2e-5, "seq_len": 128}
PAPER_BY_TASK: dict[str, dict[str, float]] = {
    "choice": {"batch_size": 16},
    "tag": {"stride": 128},
    "qa": {"lr": 5e-5, "seq_len": 384, "stride": 128},
}
DEV_HELP = "The data to score on. By default a tenth of --train is held out. `none` trains on all and scores nothing."
LAYERS_HELP = "Layers whose vectors are joined side by side: 0 is the embeddings, 1 the first and -1 the last."


@dataclass(kw_only=True)
class PretrainSettings(ExampleSettings, TrainSettings):
    """Pre-train BERT with masked language modelling and next-sentence prediction."""

    data: list[str] = field(metadata={"help": "One or more corpora from `fastbert prepare`."})
    model: str = "base"
    """tiny, mini, small, medium, base or large starts from scratch; a hub name or a folder continues from weights."""
    recipe: str | None = None
    """A named set of settings, such as fast or base-128. --config and flags override it."""
    init: Literal["paper", "neighbours"] = "paper"
    """A new model's weights: random, or counted from the corpus so that it guesses a token from its neighbours."""
    steps: int = 100_000
    """Optimizer steps."""
    eval_count: int = 4096
    """The most held-out examples in an evaluation."""

    def __post_init__(self) -> None:
        ExampleSettings.__post_init__(self)
        TrainSettings.__post_init__(self)
        require_positive(self, "steps", "eval_count")


@dataclass(kw_only=True)
class FinetuneSettings(LabelSettings, TrainSettings):
    """Fine-tune a BERT on labelled data, and score it on the dev data."""

    task: Literal["classify", "multilabel", "regress", "tag", "choice", "qa"]
    """For a text or a pair: a class, any number of labels, or a number. Or a tag for each word, one of several
    choices, or a span of a passage."""
    model: str
    """A hub name or a model folder."""
    train: Any = field(metadata={"data": True, "help": "The data to learn from: files, a glob or a folder."})
    dev: Any = field(default=None, metadata={"data": True, "help": DEV_HELP})
    class_weights: Literal["balanced"] | None = None
    """balanced makes each class weigh the same in the loss, however rare. For classify and multilabel."""
    epochs: int = 3
    """Passes over the training data."""
    steps: int | None = None
    """Optimizer steps, in place of --epochs."""
    seq_len: int | None = None
    """The most tokens in a sequence. By default 128, and 384 for qa."""
    stride: int | None = None
    """Tokens from one window of a long text to the next. tag and qa use 128, and at most half a window. With it,
    classify and multilabel read a long text in windows, in place of cutting it."""
    batch_size: int | None = None  # type: ignore[assignment]
    """Examples in one optimizer step, over all ranks. By default 32, and 16 for choice."""
    lr: float | None = None  # type: ignore[assignment]
    """The peak learning rate. By default 2e-5, and 5e-5 for qa."""
    eval_every: int | None = None  # type: ignore[assignment]
    """Steps between evaluations. By default an epoch's."""
    save_every: int | None = None  # type: ignore[assignment]
    """Steps between checkpoints. By default an epoch's, but from 100 to 1000."""
    metric: str | None = None
    """The dev score by which best/ is chosen. By default the task's main one, which is printed first. Of loss the
    lowest is best."""
    patience: int | None = None
    """Stop after this many evaluations in a row with no better score."""

    def __post_init__(self) -> None:
        for name, value in (PAPER | PAPER_BY_TASK.get(self.task, {})).items():
            if getattr(self, name) is None:
                setattr(self, name, value)
        LabelSettings.__post_init__(self)
        TrainSettings.__post_init__(self)
        require_positive(self, "epochs", "steps", "seq_len", "stride", "patience")
        cuts = self.task in ("regress", "choice")
        require(not (self.stride and cuts), f"--task {self.task} reads no windows: drop --stride, or raise --seq_len")
        weighs = self.task in ("classify", "multilabel")
        require(weighs or not self.class_weights, f"--class_weights is for classify and multilabel, not {self.task}")
        require(not self.patience or self.eval_every != 0, "--patience counts evaluations: drop it or --eval_every 0")

    def for_epochs_of(self, steps: int) -> "FinetuneSettings":
        eval_every = steps if self.eval_every is None else self.eval_every
        save_every = min(max(steps, 100), 1000) if self.save_every is None else self.save_every
        return replace(self, eval_every=eval_every, save_every=save_every)


@dataclass(kw_only=True)
class InferenceSettings:
    model: str
    """A hub name or a model folder."""
    precision: Precision = "auto"
    """auto is half precision on a GPU with tensor cores, and otherwise fp32."""
    cuda_graphs: GraphChoice = "auto"
    """Replay passes from CUDA graphs, which helps where launches are the bound."""


@dataclass(kw_only=True)
class AnswerSettings(InferenceSettings):
    no_answer: bool | None = None
    """Whether a question may get no answer. By default true if fastbert trained the model on such questions."""
    max_answer_len: int | None = None
    """The most tokens in an answer. By default 30, or the longest that fastbert trained the model on."""
    stride: int | None = None
    """Tokens from one window of a long text to the next. By default as in fine-tuning. With it, a classifier reads a
    long text in windows, in place of cutting it."""

    def answer_options(self) -> dict[str, Any]:
        """Those that overrule the model's own."""
        require_positive(self, "max_answer_len", "stride")
        given = {"no_answer": self.no_answer, "max_answer_len": self.max_answer_len, "stride": self.stride}
        return {name: value for name, value in given.items() if value is not None}


@dataclass(kw_only=True)
class EvaluateSettings(LabelSettings, AnswerSettings):
    """Score a fine-tuned BERT on labelled data, or a pre-trained one on a corpus.

    A corpus is scored at a fixed seed and 15% token masking.
    """

    data: Any = field(metadata={"data": True, "help": "Labelled data, or one or more corpora from `fastbert prepare`."})
    seq_len: int | None = None
    """The most tokens in an example. By default 128 for a corpus, and as in fine-tuning for labelled data. A model
    from elsewhere reads 128 for tags, 384 for questions, and else its limit."""
    count: int | None = None
    """The most examples to score, drawn from across the data. By default 4096 of a corpus, and all labelled ones."""
    split: Split | None = None
    """The part of a corpus to draw on: by default heldout if fastbert pre-trained the model, and else all. Of labelled
    data, heldout is the tenth that `finetune` holds out when it has no --dev, less any that the model has seen."""
    nsp: bool | None = None
    """Score a corpus as pairs of segments. By default true if the model has a head for that."""
    micro_batch_size: int | None = None
    """The most sequences in one pass."""
    output: str | None = None
    """A folder for each class's scores, a picture of the confusions, and the rows that the model got wrong."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "count", "micro_batch_size")


@dataclass(kw_only=True)
class RowSettings(TextSettings, InferenceSettings):
    data: Any = field(metadata={"data": True, "help": "Tables, or .txt files of one text a line."})
    output: str | None = None
    """The file to write. The command needs one."""
    id: str | None = None
    """The column that an answer carries along. By default one named id, idx or index."""
    seq_len: int | None = None
    """The most tokens in a sequence. By default as in fine-tuning, or else 128 for tags, 384 for questions, and the
    model's limit."""


@dataclass(kw_only=True)
class PredictSettings(RowSettings, AnswerSettings):
    """Answer each row. The output is JSON Lines, or by its name one JSON list (.json) or a table (.csv, .tsv).

    A fine-tuned model does its task. A pre-trained one fills in [MASK] and says whether a pair's texts follow on.
    """


@dataclass(kw_only=True)
class EmbedSettings(RowSettings):
    """Give a float32 vector for each row. The output is a .npy array.

    A sentence-transformers model gives its own vectors, unless --pooling is set.
    """

    pooling: Literal["mean", "cls", "max", "tokens"] | None = None
    """How a text's vector comes from its tokens'. `tokens` keeps them all. By default the model's way, or mean."""
    layers: list[int] = field(default_factory=lambda: [-1], metadata={"help": LAYERS_HELP})
    normalize: bool | None = None
    """Scale each vector to length 1. By default only if a sentence-transformers model does."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.output is None or self.output.endswith(".npy"), f"--output {self.output} must end in .npy")
        require(self.layers, "--layers needs at least one layer")

    def depths(self, layers: int) -> list[int]:
        beyond = [layer for layer in self.layers if not -layers - 1 <= layer <= layers]
        require(not beyond, f"--layers {' '.join(map(str, beyond))}: --model {self.model} has {layers} layers")
        return [layer % (layers + 1) for layer in self.layers]
