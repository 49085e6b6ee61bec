"""This machine: its device, its versions, and the device's clock."""

import platform
import re
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from itertools import pairwise
from pathlib import Path

import torch

from fastbert.errors import InputError, first_line
from fastbert_kernels.launch import private

PACKAGES = ("fastbert", "torch", "triton", "transformers", "deepspeed", "liger-kernel", "flash-attn", "apex")
# The first Linux driver for each major version of CUDA.
DRIVERS = {"12": 525, "13": 580}
# About two milliseconds, in which the host queues the work to be timed.
HEAD_START_CYCLES = 4_000_000

Phases = Callable[[], Iterator[object]]
"""Does some work, and yields at the end of each phase of it."""


def default_device() -> torch.device:
    """A GPU if there is one. One that torch cannot use stops the job, which would otherwise crawl on the CPU."""
    # This count comes from NVML, which sees a GPU whatever the driver's version.
    if not torch.cuda.device_count():
        return torch.device("cpu")
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.init()
    except RuntimeError as error:
        cuda = str(torch.version.cuda)
        driver = DRIVERS.get(cuda.partition(".")[0], f"for CUDA {cuda}")
        raise InputError(
            f"there is a GPU, but torch {torch.__version__} cannot use it ({first_line(error).partition('. ')[0]}). "
            f"Install NVIDIA's driver {driver} or later, or a torch built for the CUDA version that nvidia-smi shows. "
            "To run on the CPU, set CUDA_VISIBLE_DEVICES to nothing"
        ) from error
    return torch.device("cuda")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return f"CPU ({model[1] if model else platform.machine()})"


def versions() -> dict[str, str]:
    """Of those packages that are installed."""
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        if distribution := next(iter(metadata.distributions(name=package)), None):
            found[package] = distribution.version
    if torch.cuda.is_available():
        found |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return found


def device_seconds(phases: Phases) -> list[float]:
    """Each phase's time on the current GPU."""

    def now() -> torch.cuda.Event:
        (event := torch.cuda.Event(enable_timing=True)).record()
        return event

    # Otherwise a short kernel's time would be that of the Python which launches it.
    if spin := private("spin"):
        spin(HEAD_START_CYCLES)
    events = [now(), *(now() for _ in phases())]
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in pairwise(events)]
