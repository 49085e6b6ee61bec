"""The engine's weights between steps: loaded from a checkpoint, tried, and scored. Every rank must make each call."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from fastbert.errors import require
from fastbert.model.batch import Outputs
from fastbert.runs import checkpoint
from fastbert.train.engine import Engine
from fastbert.train.feed import all_outputs, make_share
from fastbert.train.job import Job

# Held-out examples that each rank tries the weights on before they are saved.
TRIAL_EXAMPLES = 8
# A loss is far worse than the first if it is above that times the one, plus the other.
RUIN_FACTOR, RUIN_MARGIN = 1.5, 0.4


@dataclass
class Weights:
    job: Job
    engine: Engine

    def _distribute(self, kind: str, path: Path) -> None:
        ranks, optimizer = self.engine.ranks, self.engine.optimizer
        tensors = load_file(path) if ranks.leader else {}
        slots = [slot for unit in optimizer.units for slot in unit.slots]
        odd = [slot.name for slot in slots if slot.name not in tensors or tensors[slot.name].shape != slot.shape]
        odd = ranks.gather(odd)[0]
        require(not odd, f"{path} is of another model: its {odd[:1]} is missing or has another shape")
        optimizer.distribute(kind, tensors)

    def load(self, model: Path) -> None:
        self._distribute("master", model / "model.safetensors")

    def load_optimizer(self, folder: Path) -> None:
        for kind in checkpoint.MOMENTS:
            self._distribute(kind, folder / f"{kind}.safetensors")
        state = self.engine.ranks.on_leader(lambda: checkpoint.read_state(folder))
        self.engine.optimizer.restore_counters(state.counters)

    def trial_outputs(self) -> torch.Tensor:
        trial: Any = self.job.heldout or self.job.training
        count = min(trial.count, min(TRIAL_EXAMPLES, self.engine.plan.micro_size) * self.engine.ranks.count)
        return self.engine.apply(trial.outputs, make_share(trial, np.arange(count), self.engine.ranks, 1).batches[0])

    def _scored(self, data: Any) -> tuple[dict[str, float], Outputs]:
        job, size = self.job, self.engine.plan.micro_size
        if job.windows > 1:
            # As many as fit together if the longest meet. With no backward, twice training's tokens surely do.
            longest_first = np.sort(data.lengths(np.arange(data.count)))[::-1]
            size = int(np.searchsorted(longest_first.cumsum(), 2 * size * job.seq_len, "right"))
        outputs = all_outputs(self.engine.apply, data, self.engine.ranks, size)
        return data.metrics(outputs), outputs

    def score(self) -> tuple[dict[str, float], Outputs]:
        """On the held-out data."""
        return self._scored(self.job.heldout)

    def first_loss(self) -> float:
        return self._scored(self.job.probe)[0]["loss"]

    def ruin(self, first_loss: float) -> str | None:
        """How they are far worse than at first, if they are. A held-out loss cannot tell, as overfitting raises it."""
        loss = self._scored(self.job.later_probe)[0]["loss"]
        ruined = loss > RUIN_FACTOR * first_loss + RUIN_MARGIN
        return f"the loss on its own training examples went from {first_loss:.3g} to {loss:.3g}" if ruined else None
