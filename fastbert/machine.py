"""What this machine has, for bug reports and benchmark results."""

import platform
import re
from importlib import metadata
from pathlib import Path

import torch

PACKAGES = ("fastbert", "torch", "triton", "transformers", "deepspeed", "liger-kernel", "flash-attn", "apex")


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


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
