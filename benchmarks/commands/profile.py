from dataclasses import dataclass

from benchmarks import plans
from benchmarks.results import ResultSettings, has_gpu, record
from benchmarks.workloads import Workload


@dataclass(kw_only=True)
class Settings(ResultSettings):
    """Split a step's time by part and by kernel. A trace for Perfetto is written next to --output."""

    workload: str | None = None
    """By default base-128, or tiny-128-b4 on a CPU."""
    system: str = "fastbert"
    """Any system that `step` times."""

    def __post_init__(self) -> None:
        super().__post_init__()
        plans.require_known("system", [self.system], plans.SYSTEMS + plans.VARIANTS)


def run(settings: Settings) -> None:
    workload = Workload.named(settings.workload or ("base-128" if has_gpu() else "tiny-128-b4"))
    record([plans.profile(workload.name, settings.system, settings.output)], settings)
