import json
from dataclasses import dataclass, field

from fastbert.data.corpus.stored import Corpus
from fastbert.data.settings import ExampleSettings
from fastbert.train.settings import TrainSettings


@dataclass(kw_only=True)
class Settings(ExampleSettings, TrainSettings):
    """Pre-train BERT with masked language modelling and next-sentence prediction."""

    data: list[str] = field(metadata={"help": "One or more corpora from `fastbert prepare`."})
    model: str = "base"
    """tiny, mini, small, medium, base or large starts from scratch; a hub name or a folder continues from weights."""
    steps: int = 100_000
    """Optimizer steps."""
    eval_count: int = 4096
    """The most held-out examples in an evaluation."""

    def __post_init__(self) -> None:
        ExampleSettings.__post_init__(self)
        TrainSettings.__post_init__(self)
        self.require_positive("steps", "eval_count")


def run(settings: Settings) -> None:
    corpora = [Corpus.open(path) for path in settings.data]

    from fastbert.tasks import pretraining_setup as setup
    from fastbert.train.loop import Job, train
    from fastbert.train.ranks import join_ranks

    training, heldout = setup.training_data(corpora, settings, settings.eval_count)
    model = setup.model_to_train(settings.model, corpora[0], settings, settings.dropout)
    tokenizer = corpora[0].tokenizer
    tokenizer.model_max_length = model.config.max_position_embeddings
    contents = {"data": [corpus.fingerprint for corpus in corpora]}
    ranks = join_ranks()
    results = train(
        Job(model, tokenizer, training, heldout, settings.steps, settings.seq_len, contents), settings, ranks
    )
    if ranks.leader:
        print(json.dumps(results))
