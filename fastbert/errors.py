"""The error that commands report as one line, with no traceback, and the stream that they report on."""

import contextlib
import math
from typing import IO, Any


class InputError(Exception):
    """Something that the user can mend. The message names the file, line or flag."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_positive(settings: object, *names: str) -> None:
    for name in names:
        value = getattr(settings, name)
        require(value is None or 0 < value < math.inf, f"--{name} must be above 0, not {value}")


def require_below(settings: object, limit: float, *names: str) -> None:
    for name in names:
        value, below = getattr(settings, name), f" and below {limit}" if limit < math.inf else ""
        require(value is None or 0 <= value < limit, f"--{name} must be at least 0{below}, not {value}")


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for quoting in an InputError."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class LossyStream:
    """Standard error, whose loss to a closed pipe, a closed terminal or a full disk stops nothing."""

    def __init__(self, stream: IO[str]) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError, ValueError):
            self.stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self.stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
