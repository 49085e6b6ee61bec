"""The error that commands report as one line, with no traceback, and the stream that they report on."""

import contextlib
from typing import IO, Any


class InputError(Exception):
    """Something that the user can mend. The message names the file, line or flag."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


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
