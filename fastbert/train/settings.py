"""Settings that every kind of training has. Light to import, so that `--help` answers at once."""

import importlib.util
import math
from dataclasses import dataclass
from typing import Literal

from fastbert.errors import require, require_below, require_positive
from fastbert.runs.settings import RunSettings

Precision = Literal["auto", "bf16", "fp16", "fp32"]
GraphChoice = Literal["auto"] | bool


@dataclass(kw_only=True)
class EngineSettings:
    batch_size: int = 256
    """Sequences in one optimizer step, over all ranks."""
    micro_batch_size: int | None = None
    """The most sequences in one pass on one device. By default it follows from the model and the memory."""
    precision: Precision = "auto"
    """auto is bf16 on a GPU (fp16 before Ampere) and fp32 on a CPU. Master weights and accumulation are always fp32."""
    zero: Literal[0, 1, 2, 3] | None = None
    """The ZeRO stage: 1 shards the optimizer's state, 2 the gradients too, 3 the weights too. By default 2 under
    a launcher, and no DeepSpeed in a lone process."""
    offload: bool = False
    """Keep the master weights and the optimizer's state in host memory."""
    activation_checkpointing: bool = False
    """Compute each layer again in backward, to save memory."""
    cuda_graphs: GraphChoice = "auto"
    """Replay the step from CUDA graphs. auto does where the GPU would wait for the host, and checks each graph."""
    deepspeed_config: str | None = None
    """A DeepSpeed JSON file to merge in."""
    optimizer: Literal["adamw", "lamb"] = "adamw"
    """LAMB suits batches of thousands of sequences."""
    apex: bool = False
    """Use NVIDIA apex's FusedAdam or FusedLAMB, which must be installed."""
    beta1: float = 0.9
    """Decay of the gradient's running mean."""
    beta2: float = 0.999
    """Decay of the gradient's running square."""
    eps: float = 1e-6
    """Added to the root of the running square."""
    weight_decay: float = 0.01
    """Applied to matrices and embeddings, never to biases or norms."""
    max_grad_norm: float = 1.0
    """The gradient is clipped to this norm. 0 turns clipping off."""

    def __post_init__(self) -> None:
        require_positive(self, "batch_size", "micro_batch_size", "eps")
        require_below(self, 1, "beta1", "beta2")
        require_below(self, math.inf, "weight_decay", "max_grad_norm")
        require(
            not (self.cuda_graphs is True and self.zero == 3), "--cuda_graphs cannot capture --zero 3: use --zero 2"
        )
        require(
            not (self.cuda_graphs is True and self.activation_checkpointing),
            "--cuda_graphs is for small batches and --activation_checkpointing for large ones: drop one",
        )
        require(not (self.apex and self.offload), "--apex runs on the GPU only: drop it or --offload")


@dataclass(kw_only=True)
class TrainSettings(RunSettings, EngineSettings):
    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "lr", "keep_checkpoints", "log_every")
        require_below(self, math.inf, "warmup_steps", "final_lr", "eval_every", "save_every", "seed")
        require_below(self, 1, "dropout")
        require(0 < self.decay_share <= 1, f"--decay_share must be above 0 and at most 1, not {self.decay_share}")
        for name in self.report_to:
            require(name in ("wandb", "mlflow"), f"--report_to {name}: choose from wandb and mlflow")
            require(importlib.util.find_spec(name), f"--report_to {name} needs its library: pip install '.[{name}]'")
