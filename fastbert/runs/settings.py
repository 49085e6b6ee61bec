"""A run's own settings, and which of all the settings may change when it is resumed."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

# A run may go on with other values of these: they change how a step is computed, not what it computes.
FREE_ON_RESUME = frozenset([
    "output", "micro_batch_size", "precision", "zero", "offload", "activation_checkpointing", "cuda_graphs", "apex",
    "deepspeed_config", "log_every", "eval_every", "eval_count", "save_every", "keep_checkpoints", "recipe",
    "report_to", "patience",
])  # fmt: skip
# Runs once guessed these from the data. Today's reader may ask instead, so any answer must do.
GUESSED = object()
# For every other setting with one default: the value that stands for it in a run.json that lacks it, which is what
# runs did before there was such a setting. A new setting needs an entry. A new default never changes one.
FIRST_VALUES: dict[str, Any] = {
    "optimizer": "adamw", "beta1": 0.9, "beta2": 0.999, "eps": 1e-6, "weight_decay": 0.01, "max_grad_norm": 1.0,
    "warmup_steps": None, "final_lr": 0.0, "optimizer_from": None, "dropout": None, "seed": 0,
    "whole_word": False, "mask_rate": 0.15, "nsp": True,
    "epochs": 3, "stride": None, "text": [], "label": None, "header": None, "encoding": "utf-8",
    "schedule": "linear", "decay_share": 0.3, "init": "paper", "class_weights": None, "metric": None,
    "label_names": GUESSED, "delimiter": GUESSED, "quoted": GUESSED, "no_label": GUESSED, "choice_label": GUESSED,
}  # fmt: skip


@dataclass(kw_only=True)
class RunSettings:
    output: str
    """The run's folder. Give the same command again to resume."""
    lr: float = 1e-4
    """The peak learning rate."""
    warmup_steps: int | None = None
    """Steps over which the rate rises to its peak. By default a tenth of all steps."""
    final_lr: float = 0.0
    """The rate that the linear decay runs down to."""
    schedule: Literal["linear", "wsd"] = "linear"
    """linear decays from the end of the warm-up. wsd holds the peak and decays over --decay_share, and a larger
    --steps then extends the run."""
    decay_share: float = 0.3
    """The share of the steps over which wsd decays."""
    optimizer_from: str | None = None
    """A run or a checkpoint whose optimizer state this run starts from, as a second phase does."""
    dropout: float | None = None
    """Dropout on hidden states and attention. By default the model's own, which is 0.1 for a size name."""
    seed: int = 0
    """Decides every random choice."""
    log_every: int = 10
    """Steps between lines of metrics.jsonl."""
    eval_every: int = 1000
    """Steps between evaluations on held-out data. There is always one at the end."""
    save_every: int = 1000
    """Steps between checkpoints."""
    keep_checkpoints: int = 2
    """How many of the newest checkpoints are kept."""
    report_to: list[str] = field(default_factory=list, metadata={"help": "Send the metrics to wandb, mlflow or both."})

    def warmup(self, steps: int) -> int:
        return steps // 10 if self.warmup_steps is None else self.warmup_steps

    def decay_start(self, steps: int) -> int:
        """The last step before the decay."""
        # Rounded first, since 0.1 * 30 is a little more than 3.
        decaying = math.ceil(round(self.decay_share * steps, 6)) if self.schedule == "wsd" else steps
        return max(self.warmup(steps), steps - decaying)

    def learning_rate(self, step: int, steps: int) -> float:
        """For steps counted from 1. Neither the first nor the last is wasted on a rate of zero."""
        warmup, decay_start = self.warmup(steps), self.decay_start(steps)
        if step <= warmup:
            return self.lr * step / warmup
        if step <= decay_start:
            return self.lr
        return self.final_lr + (self.lr - self.final_lr) * (steps - step + 1) / (steps - decay_start)
