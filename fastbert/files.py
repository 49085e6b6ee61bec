"""Paths, locks, and writing a file or a folder so that it appears complete or not at all, even if the power fails."""

import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from fastbert.errors import InputError, first_line

DRAFT_NAME = re.compile(r"\.(.*)\.[0-9a-f]{16}\.draft", re.DOTALL)
NAME_KEPT = 50


class WriteError(InputError, OSError):
    """The disk is full, or the folder is missing or read-only."""


def user_path(path: str | os.PathLike[str]) -> Path:
    """The shell leaves the `~` in `--output=~/run`, and in anything from YAML or Python."""
    return Path(os.path.expanduser(path))


@contextmanager
def lock(path: Path, busy: str) -> Iterator[None]:
    """Raises InputError(`busy`) if another job or thread holds it. The system drops it when a process dies."""
    try:
        held = FileLock(path, thread_local=False).acquire(blocking=False)
    except Timeout:
        raise InputError(busy) from None
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror}") from error
    with held:
        yield


def remove_drafts(folder: Path, name: str | None = None) -> None:
    """Clears what killed writers left, or those of `name`. The caller must hold a lock: a live draft looks the same."""
    for draft in folder.glob(".*.draft"):
        # A name that is cut short could be another file's.
        if (found := DRAFT_NAME.fullmatch(draft.name)) and (not name or (found[1] == name and len(name) < NAME_KEPT)):
            _delete(draft)


@contextmanager
def write_whole(path: Path) -> Iterator[IO[bytes]]:
    """Of two writers at once, the later to finish wins whole."""
    target = path.resolve()
    with _draft_of(target) as draft:
        with draft.open("xb") as stream:
            yield stream
        _flush(draft)
        draft.replace(target)


def write_json(path: Path, value: Any) -> None:
    with write_whole(path) as stream:
        stream.write(f"{json.dumps(value, indent=1)}\n".encode())


def write_folder(folder: Path, fill: Callable[[Path], object]) -> None:
    """`fill` is given an empty folder, which then takes the place of `folder`."""
    with _draft_of(folder) as draft, _draft_of(folder) as replaced:
        draft.mkdir(parents=True)
        fill(draft)
        for path in [*draft.rglob("*"), draft]:
            _flush(path)
        if folder.exists():
            folder.rename(replaced)
        draft.rename(folder)
        _flush(folder.parent)


def remove(folder: Path) -> None:
    """Renames it first, so that a kill leaves no half of it under its name."""
    if folder.exists():
        with _draft_of(folder) as doomed:
            folder.rename(doomed)


def set_aside(folder: Path) -> None:
    """Keeps a damaged folder under a name that nothing reads."""
    remove(aside := folder.with_name(f"damaged-{folder.name}"))
    folder.rename(aside)


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """A hidden name beside `path` that nobody else has. Whatever is left under it is deleted."""
    draft = path.with_name(f".{path.name[:NAME_KEPT]}.{secrets.token_hex(8)}.draft")
    try:
        yield draft
    except Exception as error:
        # For a full disk, safetensors raises its own error and tokenizers a bare Exception.
        from_disk = isinstance(error, OSError | SafetensorError) or type(error) is Exception
        if isinstance(error, InputError | BrokenPipeError) or not from_disk:
            raise
        raise WriteError(f"cannot write {path}: {getattr(error, 'strerror', None) or first_line(error)}") from error
    finally:
        _delete(draft)


def _delete(path: Path) -> None:
    if os.path.isdir(path) and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
