"""What `pretrain` and `finetune` hand to the loop."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fastbert.model.batch import Outputs
from fastbert.runs import best
from fastbert.train.feed import Probe, ScoringData, TrainingData
from fastbert.train.plan import Load


@dataclass
class Job:
    model: Any
    """A transformers BERT in fp32 on the host. Parameters that no loss reaches should be frozen."""
    tokenizer: Any
    training: TrainingData
    heldout: ScoringData | None
    """With none, nothing is scored, and the weights are tried on `training`, which must be ScoringData too."""
    steps: int
    seq_len: int
    contents: dict[str, Any]
    """For each setting that is a path, a fingerprint of what it holds."""
    probe: Probe
    """Gives the loss before training."""
    later_probe: Probe
    """Gives the loss that is held against that. It may count the same examples more leniently."""
    review: Callable[[dict[str, float], Outputs, Path, bool], dict[str, Any]] | None = None
    """From a model's held-out scores and outputs, describes it in a folder, and aloud if asked. Returns the results."""
    selection: best.Selection | None = None
    """How the best model is chosen, if one is kept. It needs `heldout`."""
    initialize: Callable[[], None] | None = None
    """Sets the model's first weights. Only the leader calls it, and not on resume."""
    files: dict[str, bytes] = field(default_factory=dict)
    """By name, what every saved model takes over from the first one's folder."""
    windows: int = 1
    """The most that one training example has. A held-out example is a single window."""

    def load(self, batch_size: int) -> Load:
        """From the first step's examples, so that it is the same on every start."""
        numbers = self.training.step_numbers(1, batch_size)
        sample = self.training.batch(numbers[:64])
        labels = 0 if self.model.get_output_embeddings() is None else len(sample.token_labels)
        return Load(self.seq_len, float(self.training.lengths(numbers).mean()), labels / len(sample.input_ids))

    def sizes(self) -> tuple[int, int]:
        """The bytes of the saved models, and of a checkpoint."""
        weights = list(self.model.parameters())
        model = 4 * sum(weight.numel() for weight in weights) + 24 * len(self.tokenizer)
        model += sum(map(len, self.files.values()))
        moments = 8 * sum(weight.numel() for weight in weights if weight.requires_grad)
        return model * (2 if self.selection else 1), model + moments

    def continues_pretraining(self) -> bool:
        return bool(self.model.name_or_path) and self.model.get_output_embeddings() is not None
