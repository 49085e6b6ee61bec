"""`fastbert tune`: time the kernels' candidates on this GPU, and keep the fastest."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fastbert.errors import InputError, require


@dataclass(kw_only=True)
class Settings:
    """Time each op's candidates on this GPU at a model's sizes, and keep the fastest for later runs."""

    model: str = "base"
    """tiny, mini, small, medium, base or large, a hub name or a folder. Only its config is read."""
    seq_len: int = 128
    """The most tokens in a sequence."""
    batch_size: int = 256
    """Sequences in one pass on this GPU."""
    precision: Literal["bf16", "fp16", "fp32"] = "bf16"
    """That of the runs to come."""
    again: bool = False
    """Measure even what the cache already holds."""

    def __post_init__(self) -> None:
        for name in ("seq_len", "batch_size"):
            require(getattr(self, name) > 0, f"--{name} must be above 0, not {getattr(self, name)}")
        require(self.seq_len * self.batch_size < 1 << 31, "--batch_size times --seq_len must be under 2^31 tokens")


def table(choices: Mapping[str, str], results: Mapping[str, Mapping[str, float | str]]) -> Iterator[str]:
    """A star marks what will run. Times are a whole layer's, and speeds are beside the first right candidate."""
    for op, chosen in choices.items():
        yield op
        timings = results.get(op, {chosen: "from the cache"})
        first = next((seconds for seconds in timings.values() if not isinstance(seconds, str)), 0.0)
        width = max(map(len, timings))
        for name, seconds in timings.items():
            result = seconds if isinstance(seconds, str) else f"{seconds * 1e6:8.1f} us  {first / seconds:5.2f}x"
            yield f"  {'*' if name == chosen else ' '} {name:{width}}  {result}"


def run(settings: Settings) -> None:
    import torch

    from fastbert.device import machine, tune
    from fastbert.device.work import Work
    from fastbert.model.loading import SIZES, load_config, sized_config
    from fastbert.train.ranks import DTYPES
    from fastbert_kernels import tuning
    from fastbert_kernels.backend import backend_for

    device = machine.default_device()
    require(device.type == "cuda", "there is no GPU to tune: a CPU runs PyTorch's operators, which have no candidates")
    try:
        backend, _ = backend_for(device), tuning.matmul_order()
    except ValueError as error:
        raise InputError(str(error)) from error
    require(backend == "triton", "nothing to tune: this GPU runs PyTorch's operators (see `fastbert doctor`)")
    config = sized_config(settings.model) if settings.model in SIZES else load_config(settings.model)
    sizes: dict[str, Any] = {"tokens": settings.batch_size * settings.seq_len, "sequences": settings.batch_size}
    work = Work.of(config, device, DTYPES[settings.precision], **sizes, longest=settings.seq_len)
    try:
        results = tune.tune(work, settings.again)
    except torch.OutOfMemoryError:
        raise InputError(f"--batch_size {settings.batch_size} does not fit in this GPU's free memory") from None
    print(f"{machine.device_name(device)}, {settings.precision}, {settings.batch_size} x {settings.seq_len} tokens")
    print(*table(tune.choices(work), results), sep="\n")
    failed = ", ".join(problem.op for problem in tune.untuned(work))
    require(not failed, f"no candidate is right for {failed}: FASTBERT_BACKEND=torch trains without the kernels")
    print(f"CUDA graphs pay below {tune.graph_tokens(work):,} tokens a pass")
    print(f"cache: {tuning.cache_path(device)}")
