"""A command is a module with a `Settings` dataclass and `run(settings)`. It calls `fastbert.api` and prints."""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any


def call(function: Callable[..., Any], settings: Any) -> Any:
    """Standard output is kept for the result: DeepSpeed logs there, even if it is only imported."""
    with contextlib.redirect_stdout(sys.stderr):
        return function(**vars(settings))


def show(result: Any) -> None:
    """Prints finished work, once for all ranks. It is no failure if the reader has left."""
    if os.environ.get("RANK", "0") == "0":
        with contextlib.suppress(BrokenPipeError):
            print(result if isinstance(result, str) else json.dumps(result, allow_nan=False), flush=True)
