"""Triton, or where it does not exist (macOS) a stand-in that lets device code be defined, and never run."""

import re
from typing import Any

__all__ = ["HAS_TRITON", "LOG2_E", "release", "tl", "triton"]


class _Absent:
    def __getattr__(self, name: str) -> "_Absent":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *arguments: Any, **options: Any) -> "_Absent":
        return self


try:
    import triton
    import triton.language as tl

    HAS_TRITON = True
except ModuleNotFoundError:
    triton = tl = _Absent()
    HAS_TRITON = False

LOG2_E = tl.constexpr(1.4426950408889634)


def release(package: Any) -> tuple[int, ...]:
    """Its major and minor version."""
    return tuple(map(int, re.findall(r"\d+", getattr(package, "__version__", ""))[:2]))
