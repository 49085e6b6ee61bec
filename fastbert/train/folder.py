"""A run's folder: held by one job at a time, and only ever by the run that began it."""

import fcntl
import json
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from fastbert.errors import InputError, require
from fastbert.files import DRAFT, write_whole
from fastbert.train import checkpoint
from fastbert.train.settings import FREE_ON_RESUME, TrainSettings

FORMAT_VERSION = 1


def write_json(path: Path, value: Any) -> None:
    with write_whole(path) as stream:
        stream.write(f"{json.dumps(value, indent=1)}\n".encode())


class RunFolder:
    """Used by the leader alone."""

    def __init__(self, output: str) -> None:
        self.path = Path(output)
        self.checkpoints, self.model = self.path / "checkpoints", self.path / "model"
        self.record, self.results = self.path / "run.json", self.path / "results.json"
        self.lock: IO[str] | None = None

    def claim(self, settings: TrainSettings, contents: dict[str, Any]) -> None:
        """`contents` stands in for settings that are paths: it is what the files hold that must not change."""
        require(not self.path.is_file(), f"--output {self.path} is a file, not a folder")
        self.path.mkdir(parents=True, exist_ok=True)
        others = [path for path in self.path.iterdir() if not path.name.startswith(".") and path.suffix != DRAFT]
        require(
            self.record.exists() or not others, f"--output {self.path} holds other files: give a new or empty folder"
        )
        # The system drops the lock with the process, however that ends.
        self.lock = (self.path / ".lock").open("w")
        try:
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"--output {self.path} is in use by another job") from None
        record = {"format_version": FORMAT_VERSION, "settings": asdict(settings), "contents": contents}
        if checkpoint.listed(self.checkpoints) or self.model.exists():
            self._refuse_changes(json.loads(json.dumps(record)))
        write_json(self.record, record)

    def _refuse_changes(self, record: dict[str, Any]) -> None:
        try:
            earlier = json.loads(self.record.read_bytes())
            version, before = earlier["format_version"], earlier["settings"] | earlier["contents"]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.record} is damaged, or is not fastbert's: {error}") from error
        require(version == FORMAT_VERSION, f"{self.record} has format version {version}: upgrade fastbert to read it")
        now = record["settings"] | record["contents"]
        changes = [
            f"--{name} has other contents"
            if name in record["contents"]
            else f"--{name} was {before[name]}, not {value}"
            for name, value in now.items()
            if name not in FREE_ON_RESUME and before.get(name, value) != value
        ]
        require(not changes, f"--output {self.path} holds a run in which {'; '.join(changes)}: give a new folder")

    def finished(self) -> dict[str, float] | None:
        return json.loads(self.results.read_bytes()) if self.results.exists() and self.model.exists() else None

    def release(self) -> None:
        if self.lock:
            self.lock.close()
