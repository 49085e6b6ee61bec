"""run.json: what a run was started with, whether a command may go on with it, and how a later run continues it."""

import contextlib
import hashlib
import json
import shlex
from dataclasses import MISSING, asdict, dataclass, fields
from pathlib import Path
from typing import Any

from fastbert.errors import InputError, first_line, require
from fastbert.runs import checkpoint
from fastbert.runs.settings import FIRST_VALUES, FREE_ON_RESUME, GUESSED, RunSettings

FORMAT_VERSION = 1
LENGTH = {"steps", "epochs"}
# A saved model's config says under this key how far training had got, so that it travels with the weights.
PROGRESS = "fastbert_progress"
UNKNOWN = "not recorded"


def as_stored(values: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values, default=str))


@dataclass
class Record:
    settings: dict[str, Any]
    contents: dict[str, Any]
    """Fingerprints. They stand in for settings that are paths: it is what the files hold that must not change."""
    steps: int | None = None
    """The whole run's, which early records lack."""
    crc32: dict[str, int] | None = None
    """Of the model's files and of results.json, once the run is finished."""

    @classmethod
    def of(cls, settings: RunSettings, contents: dict[str, Any], steps: int) -> "Record":
        return cls(as_stored(asdict(settings)), as_stored(contents), steps)

    @classmethod
    def read(cls, path: Path) -> "Record":
        try:
            stored = json.loads(path.read_bytes())
            version, settings = stored["format_version"], stored["settings"]
            require(version <= FORMAT_VERSION, f"{path} has format version {version}: upgrade fastbert to read it")
            record = cls({**settings}, {**stored["contents"]}, stored.get("steps"), {**(stored.get("crc32") or {})})
            # The first release recorded a stride even for the tasks that then read no windows.
            if "class_weights" not in settings and settings.get("task") in ("classify", "regress", "choice"):
                record.settings["stride"] = None
            counts = [settings["batch_size"], record.steps or settings["steps"] or settings["epochs"]]
            if not all(isinstance(count, int) and count > 0 for count in counts):
                raise ValueError("its numbers of steps and examples make no sense")
        except (ValueError, KeyError, TypeError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise InputError(f"{path} is damaged, or is not fastbert's ({reason}): give another --output") from error
        return record

    def stored(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    def steps_beside(self, now: "Record") -> int:
        """This run's steps. Where only its epochs are recorded, they are as long as those of `now`."""
        if steps := self.steps or self.settings["steps"]:
            return steps
        return (now.steps or 0) * self.settings["epochs"] // now.settings.get("epochs", 1)

    def changes(self, now: "Record") -> dict[str, str]:
        """By name, each difference that would make `now` another run."""
        shared = self.contents.keys() & now.contents.keys()
        # The fingerprint of "model's folder" stands in for --model.
        free = FREE_ON_RESUME | {name.removesuffix("'s folder") for name in shared}
        before = FIRST_VALUES | self.settings
        changes = {
            name: f"--{name} was {before.get(name, UNKNOWN)}, not {value}"
            for name, value in now.settings.items()
            if name not in free and before.get(name, UNKNOWN) not in (value, GUESSED)
        }
        changed = sorted(name for name in shared if self.contents[name] != now.contents[name])
        return changes | {name: f"--{name} has other contents" for name in changed}


def _word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def continuing_command(settings: RunSettings, model: Path, optimizer: Path | None, steps: int, launched: bool) -> str:
    """The command that trains `steps` more from `model`, into a folder beside the run's."""
    run = Path(settings.output).expanduser().resolve()
    names = (run.with_name(f"{run.name}-{number}") for number in range(2, 10**6))
    changes = {"model": model.resolve(), "optimizer_from": optimizer and optimizer.resolve(), "steps": steps}
    changes |= {"output": next(name for name in names if not name.exists())}
    changes |= {"warmup_steps": settings.warmup_steps and min(settings.warmup_steps, steps)}
    values = as_stored(asdict(settings) | changes)
    if values.get("train") == "--train" or values.get("dev") == "--dev":  # Rows in memory have no name.
        return "the same call with " + ", ".join(f"{name}={values[name]!r}" for name in changes)
    words = ["deepspeed", "--module"] if launched else []
    words += ["fastbert", "finetune" if "task" in values else "pretrain"]
    for field in fields(settings):
        value, default = values[field.name], [] if field.default is MISSING else field.default
        # What a recipe set is among the values already, and weights that are loaded need no --init.
        if value != default and field.name not in ("recipe", "init", "epochs"):
            words += [f"--{field.name}", *map(_word, value if isinstance(value, list) else [value])]
    return shlex.join(words)


def _data_key(contents: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(contents.get("data", contents.get("train"))).encode()).hexdigest()[:16]


def was_trained_on(config: Any, fingerprint: str) -> bool:
    progress = getattr(config, PROGRESS, None)
    return isinstance(progress, dict) and progress.get("data") == _data_key({"train": fingerprint})


def recorded_split(run: Path, fingerprint: str) -> str | None:
    """How the run in that folder, if one has saved anything there, split the data with this fingerprint."""
    if any((run / name).exists() for name in ("checkpoints", "model", "best")):
        with contextlib.suppress(InputError, OSError):
            contents = Record.read(run / "run.json").contents
            return contents.get("dev") if contents.get("train") == fingerprint else None
    return None


def note_progress(config: Any, contents: dict[str, Any], steps: int, examples: int) -> None:
    setattr(config, PROGRESS, {"data": _data_key(contents), "steps": steps, "examples": examples})


def earlier_progress(config: Any, contents: dict[str, Any], inherited: Path | None, batch_size: int) -> tuple[int, int]:
    """The steps and examples that the model has had of this same data. `inherited` is what --optimizer_from names."""
    progress = getattr(config, PROGRESS, None)
    if isinstance(progress, dict):
        counts = progress.get("steps"), progress.get("examples")
        sound = all(isinstance(count, int) and count >= 0 for count in counts)
        require(sound, f"--model has a damaged {PROGRESS} in its config.json: remove it")
        return counts if progress.get("data") == _data_key(contents) else (0, 0)  # type: ignore[return-value]
    if not inherited:
        return 0, 0
    # The model is from before progress was noted.
    with contextlib.suppress(InputError, OSError):
        batch_size = Record.read(inherited.resolve().parents[1] / "run.json").settings["batch_size"]
    step = checkpoint.read_state(inherited).step
    return step, step * batch_size
