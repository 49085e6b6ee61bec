from dataclasses import dataclass, field
from typing import Literal

from benchmarks import plans
from benchmarks.results import ResultSettings, has_gpu, record


@dataclass(kw_only=True)
class Settings(ResultSettings):
    """Time each kernel, forward and backward, beside its rivals and the device's ceilings."""

    ops: list[str] = field(default_factory=lambda: list(plans.OPS), metadata={"help": "The ops to time."})
    shapes: list[str] = field(
        default_factory=list, metadata={"help": "base, large and awkward on a GPU, or small on a CPU, by default."}
    )
    compile_mode: Literal["default", "max-autotune-no-cudagraphs"] | None = "default"
    """For the `compiled` rival, which null leaves out."""

    def __post_init__(self) -> None:
        super().__post_init__()
        plans.require_known("ops", self.ops, plans.OPS)
        plans.require_known("shapes", self.shapes, plans.SHAPES)


def run(settings: Settings) -> None:
    shapes = settings.shapes or (["base", "large", "awkward"] if has_gpu() else ["small"])
    record([plans.ops([op], kind, settings.compile_mode) for op in settings.ops for kind in shapes], settings)
