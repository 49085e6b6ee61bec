"""A run's folder: held by one job at a time, only ever by the run that began it, and kept within its disk."""

import contextlib
import errno
import json
import logging
import math
import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fastbert.errors import InputError, require
from fastbert.files import WriteError, lock, remove, remove_drafts, set_aside, user_path, write_folder, write_json
from fastbert.runs import best, checkpoint
from fastbert.runs.record import LENGTH, Record, continuing_command
from fastbert.runs.settings import RunSettings

Fill = Callable[[Path], None]
NO_ROOM = [os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)]
log = logging.getLogger(__name__)


def _size(size: float) -> str:
    return tqdm.format_sizeof(size, "B")


class RunFolder:
    """Used by the leader alone. `claim` comes first, then `finished`, then `begin`."""

    def __init__(self, settings: RunSettings, contents: dict[str, Any], steps: int) -> None:
        self.settings, self.steps, self.record = settings, steps, Record.of(settings, contents, steps)
        self.path = user_path(settings.output)
        self.checkpoints, self.model = self.path / "checkpoints", self.path / "model"
        self.best, self.best_review = self.path / "best", self.path / "best-review"
        self.kept: best.Best | None = None
        """What best/ holds at the start, if it is whole."""
        self.best_damage: str | None = None
        self.run_json, self.results = self.path / "run.json", self.path / "results.json"
        self.earlier: Record | None = None
        """Of the run whose work is in the folder."""
        self.stable_until: int | None = None
        """If that run is being extended, its last step before the decay."""

    def claim(self, cleanup: contextlib.ExitStack, launched: bool) -> None:
        """Nothing is written to a folder that turns out to be somebody else's."""
        require(not self.path.is_file(), f"--output {self.path} is a file, not a folder")
        self.path.mkdir(parents=True, exist_ok=True)
        if self.run_json.exists():
            Record.read(self.run_json)
        else:
            others = [path for path in self.path.iterdir() if path.name[0] != "." and path.name != "lost+found"]
            require(not others, f"--output {self.path} holds other files: give a new or empty folder")
        cleanup.enter_context(lock(self.path / ".lock", f"--output {self.path} is in use by another job"))
        self.kept, self.best_damage = best.read(self.best)
        if checkpoint.listed(self.checkpoints) or self.model.exists() or self.kept:
            self.earlier = Record.read(self.run_json)
            changes, steps = self.earlier.changes(self.record), self.earlier.steps_beside(self.record)
            if changes and changes.keys() <= LENGTH and self.steps > steps:
                self._extend(steps, launched)
            else:
                refusal = f"--output {self.path} holds a run in which {'; '.join(changes.values())}: give a new folder"
                require(not changes, refusal)

    def _extend(self, steps: int, launched: bool) -> None:
        """Up to its decay, a wsd run is the start of any longer one. Any other run needs a second one after it."""
        newest, why = self._newest_whole(), "whose learning rate decays from its warm-up on (--schedule wsd would not)"
        if early := self._stopped_early():
            advice = "give its own --steps or --epochs, and a larger --patience"
            raise InputError(f"--output {self.path} stopped early, at step {early} of {steps}: {advice}")
        if self.settings.schedule == "wsd":
            why = "with no checkpoint left from before its decay"
            warmup = checkpoint.read_state(newest).warmup_steps if newest else None
            start = replace(self.settings, warmup_steps=warmup).decay_start(steps)
            if any(checkpoint.step_of(x) <= start and not checkpoint.damage(x) for x in self._listed()):
                self.stable_until = start
                return
        model, done = (newest / "model", checkpoint.step_of(newest)) if newest else (self.model, steps)
        if self.results.exists() and self.model.exists() and done < steps:
            model, done = self.model, steps
        command = continuing_command(self.settings, model, newest, self.steps - done, launched)
        raise InputError(
            f"--output {self.path} holds a run of {steps} steps {why}. This trains the other {self.steps - done}, "
            f"on the data that comes next: {command}"
        )

    def _stopped_early(self) -> int | None:
        """The step at which the earlier run's patience ran out."""
        if not (self.earlier and self.earlier.settings.get("patience") and self.results.exists() and self._listed()):
            return None
        last = checkpoint.step_of(self._listed()[0])
        return last if last < (self.earlier.steps or 0) else None

    def finished(self, keeps_best: bool) -> dict[str, float] | None:
        """The results, if they and the models are as the run left them."""
        if not self.earlier or self.stable_until is not None:
            return None
        if self._stopped_early() and self.earlier.settings["patience"] < (self.record.settings["patience"] or math.inf):
            return None
        reason = self._damage(self.earlier) if self.results.exists() else "results.json is missing"
        if not reason and self.best_damage:
            reason = f"best/{self.best_damage}"
        # The first release kept no best model, and no checksums.
        if not (reason or self.kept) and keeps_best and self.earlier.crc32 and self._listed():
            reason = "best/ is missing"
        if not reason:
            return json.loads(self.results.read_bytes())
        advice = "and no checkpoint is left to make it from: give a new folder"
        require(self._newest_whole(), f"--output {self.path} holds a run whose {reason}, {advice}")
        if self.results.exists():
            log.warning("%s was finished, but its %s: making it again from the newest checkpoint", self.path, reason)
            if reason.startswith("model") and self.model.exists():
                set_aside(self.model)
        return None

    def _damage(self, record: Record) -> str | None:
        expected, last = record.crc32, self.checkpoints / f"step-{self.steps:09d}"
        if not expected:
            # Early records have no checksums, but the last checkpoint holds the same weights.
            weights = "model/model.safetensors"
            expected = {} if checkpoint.damage(last) else {weights: checkpoint.read_stored(last)["crc32"][weights]}
            if reason := checkpoint.unreadable_file(self.model):
                return f"model/{reason}"
            try:
                if not all(map(math.isfinite, json.loads(self.results.read_bytes()).values())):
                    return "results.json has scores that are not finite"
            except (ValueError, TypeError, AttributeError):
                return "results.json is damaged"
        return checkpoint.damaged_file(self.path, expected)

    def begin(self, config: Any, model_bytes: int, checkpoint_bytes: int) -> Path | None:
        """Readies the folder for training. Returns the checkpoint to go on from."""
        for folder in (self.path, self.checkpoints):
            remove_drafts(folder)
        # Earlier versions named their drafts so.
        for draft in self.checkpoints.glob(".step-*"):
            shutil.rmtree(draft)
        self._check_room(model_bytes, checkpoint_bytes)
        # In this order, so that a kill at any point leaves a run that either length can go on with.
        self.results.unlink(missing_ok=True)
        if self.best_damage:
            outcome = "it is now damaged-best, and the search starts again from the checkpoints that are left"
            log.warning("%s cannot be used (%s): %s", self.best, self.best_damage, outcome)
            set_aside(self.best)
        if self.stable_until is not None:
            log.info("extending %s to %d steps, from before its decay", self.path, self.steps)
            if self.earlier and self.kept and self.kept.step > self.stable_until and not self.kept.from_decay_of:
                self.kept = self.kept._replace(from_decay_of=self.earlier.steps_beside(self.record))
                best.describe(self.best, self.kept)
            for folder in self._listed():
                if checkpoint.step_of(folder) > self.stable_until:
                    remove(folder)
        if newest := self._newest_whole():
            checkpoint.require_same_labels(newest, config)
        self._with_room(lambda: write_json(self.run_json, self.record.stored()))
        return newest

    def _listed(self) -> list[Path]:
        return checkpoint.listed(self.checkpoints)

    def _newest_whole(self) -> Path | None:
        """Damaged ones are set aside under another name, so that they never count among those kept."""
        damaged = {}
        for folder in self._listed():
            if reason := checkpoint.damage(folder):
                damaged[folder] = reason
                continue
            for bad, reason in damaged.items():
                log.warning("%s cannot be used (%s): going back to %s", bad, reason, folder.name)
                set_aside(bad)
            return folder
        for bad, reason in damaged.items():
            advice = f"remove {self.checkpoints} to start again"
            raise InputError(f"{bad} cannot be used ({reason}) and no older one can: {advice}")
        return None

    def _check_room(self, model: int, each: int) -> None:
        disk, settings = shutil.disk_usage(self.path), self.settings
        if not disk.total:  # Some network file systems do not tell.
            return
        room = disk.free + sum(path.stat().st_size for path in self.checkpoints.rglob("*") if path.is_file())
        facts = f"--output {self.path} has room for {_size(room)}, and a checkpoint takes {_size(each)}"
        require(room >= each + model, f"{facts} and the final model {_size(model)}: free some, or give another disk")
        stable = settings.schedule == "wsd"
        saves = (math.ceil(self.steps / settings.save_every) if settings.save_every else 1) + stable
        keep = settings.keep_checkpoints + stable
        if room < (wanted := min(saves, keep) * each + (each if saves > keep else model)):
            outcome = "older checkpoints will give way" if room >= 2 * each else "no checkpoint can replace the first"
            log.warning("%s. The run wants %s, so %s", facts, _size(wanted), outcome)

    def _with_room(self, write: Callable[[], None]) -> None:
        """On a full disk, checkpoints give way one at a time, down to the newest that is whole."""
        spare: list[Path] | None = None
        while True:
            try:
                return write()
            except WriteError as error:
                # safetensors and tokenizers give the system's words, but not its number.
                if not any(words in str(error) for words in NO_ROOM):
                    raise
                if spare is None:
                    self._newest_whole()
                    older = sorted(self._listed()[1:], key=lambda folder: (folder == self._last_stable(), folder))
                    spare = [*self.checkpoints.glob("damaged-step-*"), *older]
                if not spare:
                    raise
                log.warning("the disk is full: removing %s to make room", spare[0])
                remove(spare.pop(0))

    def _last_stable(self) -> Path | None:
        """The checkpoint that a longer wsd run would go on from."""
        start = self.settings.decay_start(self.steps) if self.settings.schedule == "wsd" else -1
        return next((folder for folder in self._listed() if checkpoint.step_of(folder) <= start), None)

    def save(self, step: int, fill: Fill) -> None:
        self._with_room(lambda: write_folder(self.checkpoints / f"step-{step:09d}", fill))

    def save_best(self, found: best.Best, fill: Fill) -> None:
        self._with_room(lambda: best.write(self.best, found, fill))

    def prune(self) -> None:
        for folder in set(self._listed()[self.settings.keep_checkpoints :]) - {self._last_stable()}:
            # On some file systems even this needs room. It is tried again after the next save.
            with contextlib.suppress(WriteError):
                remove(folder)

    def last_before(self, step: int) -> Path | None:
        return next((folder for folder in self._listed() if checkpoint.step_of(folder) < step), None)

    def whole_before(self, step: int) -> list[Path]:
        """Oldest first."""
        return [x for x in self._listed()[::-1] if checkpoint.step_of(x) < step and not checkpoint.damage(x)]

    def publish(self, fill: Fill, results: dict[str, float]) -> None:
        """results.json marks the run as finished."""
        self.prune()
        try:
            self._with_room(lambda: write_folder(self.model, fill))
            self._with_room(lambda: write_json(self.results, results))
            crc32 = checkpoint.checksums(self.path, [*self.model.rglob("*"), self.results])
            self._with_room(lambda: write_json(self.run_json, replace(self.record, crc32=crc32).stored()))
        except WriteError as error:
            kept = "".join(f" from {folder}" for folder in self._listed()[:1])
            raise InputError(f"{error}. Once that is mended, the same command finishes the run{kept}") from error
