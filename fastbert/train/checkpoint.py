"""Checkpoints: whole tensors under transformers' names, so that any number of ranks can resume from one.

A folder gets its final name only once all of it is on disk. Nothing in it is pickled.
"""

import json
import logging
import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from fastbert.errors import InputError, first_line, require
from fastbert.model.loading import quiet_transformers
from fastbert.train.engine import Engine

FORMAT_VERSION = 1
MOMENTS = ("mean", "variance")
log = logging.getLogger(__name__)


def _files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            total = zlib.crc32(block, total)
    return total


def write_folder(folder: Path, fill: Callable[[Path], None]) -> None:
    """After a crash at any moment, `folder` is complete or absent."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        fill(partial)
        for path in [*partial.rglob("*"), partial]:
            _flush(path)
        remove(folder)
        partial.rename(folder)
        _flush(folder.parent)
    except Exception as error:
        # For a full disk, safetensors and tokenizers raise their own errors rather than OSError.
        if not isinstance(error, OSError | SafetensorError) and type(error) is not Exception:
            raise
        raise InputError(f"cannot write {folder}: {first_line(error)}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove(folder: Path) -> None:
    if folder.exists():
        doomed = folder.with_name(f".{folder.name}.old")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed))


def save_model(folder: Path, model: Any, tokenizer: Any) -> None:
    with quiet_transformers():
        # Under today's names, even if the model was loaded from `gamma` and `beta`.
        model.save_pretrained(folder, save_original_format=False)
    tokenizer.save_pretrained(folder)


def listed(checkpoints: Path) -> list[Path]:
    """Newest first."""
    return sorted(checkpoints.glob("step-" + "[0-9]" * 9), reverse=True)


def save(checkpoints: Path, step: int, engine: Engine, tokenizer: Any, keep: int) -> None:
    """Every rank must call it. Older checkpoints are pruned only once this one is whole."""
    model, moments = engine.export(), {kind: engine.optimizer.collect(kind) for kind in MOMENTS}
    counters = {name: counter.item() for name, counter in engine.optimizer.counters.items()}

    def fill(folder: Path) -> None:
        save_model(folder / "model", model, tokenizer)
        for kind, tensors in moments.items():
            save_file(tensors, folder / f"{kind}.safetensors")
        checksums = {str(path.relative_to(folder)): _checksum(path) for path in _files(folder)}
        state = {"format_version": FORMAT_VERSION, "step": step, "counters": counters, "crc32": checksums}
        state["tuning"] = engine.tuning
        (folder / "state.json").write_text(json.dumps(state, indent=1))

    def write() -> None:
        for leftover in checkpoints.glob(".step-*"):
            shutil.rmtree(leftover)
        write_folder(checkpoints / f"step-{step:09d}", fill)
        for old in listed(checkpoints)[keep:]:
            remove(old)

    engine.ranks.on_leader(write)


def read_state(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "state.json").read_bytes())


def _damage(folder: Path) -> str | None:
    try:
        state = read_state(folder)
        version = state["format_version"]
        require(version == FORMAT_VERSION, f"{folder} has format version {version}: upgrade fastbert to read it")
        return next(
            (f"{name} is damaged" for name, crc in state["crc32"].items() if _checksum(folder / name) != crc), None
        )
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        return f"{type(error).__name__}: {error}"


def newest_whole(checkpoints: Path) -> Path | None:
    """Damaged ones are set aside under another name, so that they never count among those kept."""
    damaged = {}
    for folder in listed(checkpoints):
        if damage := _damage(folder):
            damaged[folder] = damage
            continue
        for bad, reason in damaged.items():
            log.warning("%s cannot be used (%s): going back to %s", bad, reason, folder.name)
            remove(aside := bad.with_name(f"damaged-{bad.name}"))
            bad.rename(aside)
        return folder
    for bad, reason in damaged.items():
        raise InputError(f"{bad} cannot be used ({reason}) and no older one can: remove {checkpoints} to start again")
    return None


def find_optimizer_state(source: str) -> Path:
    """A checkpoint, or the newest one of a run. Nothing there is changed."""
    folder = next(iter(listed(Path(source) / "checkpoints")), Path(source))
    require(not (damage := _damage(folder)), f"--optimizer_from {source} has no usable checkpoint ({damage})")
    return folder


def load(folder: Path, engine: Engine, weights: bool = True) -> int:
    """Restore the optimizer's state, and the weights if asked. Returns the step. Every rank must call it."""
    ranks, optimizer = engine.ranks, engine.optimizer
    files = {"master": "model/model.safetensors"} if weights else {}
    for kind, name in (files | {kind: f"{kind}.safetensors" for kind in MOMENTS}).items():
        tensors = load_file(folder / name) if ranks.leader else {}
        slots = [slot for unit in optimizer.units for slot in unit.slots]
        odd = [slot.name for slot in slots if slot.name not in tensors or tensors[slot.name].shape != slot.shape]
        odd = ranks.gather(odd)[0]
        require(not odd, f"{folder} is of another model: its {odd[:1]} is missing or has another shape")
        optimizer.distribute(kind, tensors)
    state = ranks.on_leader(lambda: read_state(folder))
    optimizer.restore_counters(state["counters"])
    return state["step"]
