from dataclasses import dataclass, field

from benchmarks import plans
from benchmarks.results import ResultSettings, record
from benchmarks.workloads import Workload
from fastbert.errors import require


@dataclass(kw_only=True)
class Settings(ResultSettings):
    """Count the bytes that a bf16 step on a GPU saves for backward, beside eager transformers. It needs no GPU."""

    workloads: list[str] = field(default_factory=lambda: list(plans.COUNTED), metadata={"help": "Pre-training ones."})

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.workloads:
            require(Workload.named(name).job == "pretrain", f"--workloads {name}: only pre-training is counted")


def run(settings: Settings) -> None:
    record([plans.memory(settings.workloads)], settings)
