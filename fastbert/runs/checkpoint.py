"""Checkpoints: whole tensors under transformers' names, so that any number of ranks can resume from one.

Nothing in one is pickled.
"""

import json
import re
import shlex
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from fastbert.errors import require
from fastbert.files import user_path
from fastbert.runs import card

FORMAT_VERSION = 3
MOMENTS = ("mean", "variance")
COUNTERS = {"updates", "clean_steps", "skipped_in_a_row", "loss_scale"}
NAME = re.compile(r"step-(\d{9})")


@dataclass
class State:
    """A run apart from its tensors. Version 1 had the first two fields only, and the defaults are what its runs did."""

    step: int = 0
    counters: dict[str, float] = field(default_factory=dict)
    tuning: dict[str, Any] | None = None
    warmup_steps: int | None = None
    """As the run first worked it out, so that more steps do not change its past."""
    steps_before: int = 0
    examples_before: int = 0
    """Of the runs that this one continues. Dropout and the data go on from there."""
    first_loss: float | None = None
    """On `Job.probe`, before any training. Version 2 lacks it, and it is then measured again."""


def listed(checkpoints: Path) -> list[Path]:
    """Newest first."""
    return sorted((path for path in checkpoints.glob("step-*") if NAME.fullmatch(path.name)), reverse=True)


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def _crc32(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            total = zlib.crc32(block, total)
    return total


def checksums(root: Path, paths: Iterable[Path]) -> dict[str, int]:
    """Of the files among them, by their names from `root`. A model card is the user's to edit."""
    files = sorted(path for path in paths if path.is_file() and path.name != card.NAME)
    return {str(path.relative_to(root)): _crc32(path) for path in files}


def damaged_file(root: Path, expected: Mapping[str, int]) -> str | None:
    for name, crc in expected.items():
        if not (root / name).is_file():
            return f"{name} is missing"
        if _crc32(root / name) != crc:
            return f"{name} is damaged"
    return None


def unreadable_file(model: Path) -> str | None:
    """All that can be checked of a model's folder that has no checksums."""
    for path in [model / "model.safetensors", model / "config.json", *model.glob("*.json")]:
        try:
            json.loads(path.read_bytes()) if path.suffix == ".json" else safe_open(path, "pt")
        except (FileNotFoundError, SafetensorError, ValueError):
            return f"{path.name} is damaged"
    return None


def seal(stored: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps({key: x for key, x in stored.items() if key != "seal"}, sort_keys=True).encode())


def read_sealed(path: Path, newest_version: int) -> dict[str, Any]:
    """Raises ValueError if it is not as it was written. Version 1 has no seal."""
    stored = json.loads(path.read_bytes())
    version = stored["format_version"]
    require(version <= newest_version, f"{path.parent} has format version {version}: upgrade fastbert to read it")
    if stored.get("seal") != seal(stored) and (version != 1 or "seal" in stored):
        raise ValueError(f"{path} is damaged")
    return stored


def save_model(folder: Path, model: Any, tokenizer: Any, files: Mapping[str, bytes]) -> None:
    """What `model.save_pretrained` writes. That has Accelerate import DeepSpeed, which takes seconds and prints."""
    model.config.architectures, model.config.dtype = [type(model).__name__], model.dtype
    model.config.save_pretrained(folder)
    tied = model.all_tied_weights_keys
    weights = {name: weight.contiguous() for name, weight in model.state_dict().items() if name not in tied}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tokenizer.save_pretrained(folder)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def fill(
    folder: Path, state: State, write_model: Callable[[Path], None], moments: Mapping[str, dict[str, Tensor]]
) -> None:
    write_model(folder / "model")
    for kind, tensors in moments.items():
        save_file(tensors, folder / f"{kind}.safetensors")
    stored = {"format_version": FORMAT_VERSION, **asdict(state), "crc32": checksums(folder, folder.rglob("*"))}
    (folder / "state.json").write_text(json.dumps(stored | {"seal": seal(stored)}, indent=1))


def read_stored(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "state.json").read_bytes())


def read_state(folder: Path) -> State:
    stored = read_stored(folder)
    return State(**{name: stored[name] for name in State.__dataclass_fields__ if name in stored})


def damage(folder: Path) -> str | None:
    """Why the checkpoint cannot be used, if it cannot."""
    try:
        stored = read_sealed(folder / "state.json", FORMAT_VERSION)
        # With no seal, the folder's name and the fields' shape are all there is to go by.
        named = not NAME.fullmatch(folder.name) or stored["step"] == step_of(folder)
        counted = all(stored["counters"][name] >= 0 for name in COUNTERS)
        return damaged_file(folder, stored["crc32"]) if named and counted else "state.json is damaged"
    except (FileNotFoundError, NotADirectoryError):
        return "state.json is missing"
    except (ValueError, KeyError, TypeError, AttributeError):
        return "state.json is damaged"


def find_optimizer_state(source: str) -> Path:
    """A checkpoint, or the newest one of a run. Nothing there is changed."""
    folder = next(iter(listed(user_path(source) / "checkpoints")), user_path(source))
    require(not (reason := damage(folder)), f"--optimizer_from {source} has no usable checkpoint ({reason})")
    return folder


def require_same_labels(folder: Path, config: Any) -> None:
    """A run may have begun under a release that made another head from the same data."""
    stored = list(json.loads((folder / "model/config.json").read_bytes()).get("id2label", {}).values())
    labels = list(config.id2label.values())
    reordered = stored != labels and sorted(stored) == sorted(labels)
    advice = shlex.join(["--no_label", "", "--label_names", *stored])
    require(len(stored) in (0, len(labels)) and not reordered, f"{folder} has other labels: to go on, add {advice}")
