"""The error that commands report as one line, with no traceback."""


class InputError(Exception):
    """Something that the user can mend. The message names the file, line or flag."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for quoting in an InputError."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
