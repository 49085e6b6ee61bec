"""Writes a file so that it appears complete or not at all, even if the power fails."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

DRAFT = ".draft"


@contextmanager
def write_whole(path: Path) -> Iterator[IO[bytes]]:
    path = path.resolve()
    draft = path.with_name(path.name + DRAFT)
    try:
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
