from dataclasses import dataclass, field

from benchmarks import plans
from benchmarks.results import ResultSettings, has_gpu, record
from benchmarks.workloads import expand
from fastbert.errors import require


@dataclass(kw_only=True)
class Settings(ResultSettings):
    """Time a whole training step: forward, backward, clipping and the optimizer."""

    workloads: list[str] = field(
        default_factory=list,
        metadata={"help": "Names, `all` or `sweep`. By default base-128 and base-ragged, or tiny-ragged-b4 on a CPU."},
    )
    systems: list[str] = field(
        default_factory=lambda: list(plans.SYSTEMS), metadata={"help": f"Also {', '.join(plans.VARIANTS)}."}
    )
    compile_modes: list[str] = field(
        default_factory=list,
        metadata={"help": f"By default {', '.join(plans.COMPILE_MODES)} on a GPU, and the first on a CPU."},
    )
    batches: int = 8
    """Different batches in a round."""
    rounds: int = 5
    """Timed passes through the batches. The median counts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.workloads = expand(self.workloads)
        plans.require_known("systems", self.systems, plans.SYSTEMS + plans.VARIANTS)
        plans.require_known("compile_modes", self.compile_modes, plans.COMPILE_MODES)
        require(self.batches > 0 and self.rounds > 0, "--batches and --rounds must be above 0")


def run(settings: Settings) -> None:
    workloads = settings.workloads or (["base-128", "base-ragged"] if has_gpu() else ["tiny-ragged-b4"])
    modes = settings.compile_modes or plans.COMPILE_MODES[: None if has_gpu() else 1]
    record(plans.steps(workloads, settings.systems, modes, settings.batches, settings.rounds), settings)
