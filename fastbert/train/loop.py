"""The one training loop: resume, step, log, save, evaluate and stop."""

import contextlib
import itertools
import logging
import math
import signal
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from safetensors.torch import load_file

from fastbert.errors import InputError, require
from fastbert.model.batch import Outputs
from fastbert.runs import best, checkpoint, record
from fastbert.runs.folder import RunFolder
from fastbert.runs.logs import RunLog
from fastbert.train.engine import started_engine
from fastbert.train.feed import Share, ahead, all_outputs, make_share
from fastbert.train.job import Job
from fastbert.train.meter import Meter
from fastbert.train.ranks import Ranks, named_failures
from fastbert.train.settings import TrainSettings
from fastbert.train.stopping import stop_request
from fastbert_kernels.backend import backend_for

# More than fp16 needs to halve its loss scale from the highest to 1.
MOST_SKIPPED = 30
# Held-out examples that each rank tries the weights on before they are saved.
TRIAL_EXAMPLES = 8
log = logging.getLogger(__name__)


class _Report:
    """A step's figures on their way to the host. They are read once the next step is queued, so the GPU never idles."""

    def __init__(self, step: int, lengths: np.ndarray, figures: torch.Tensor) -> None:
        self.step, self.lengths = step, lengths
        self.figures = figures.to("cpu", non_blocking=True)
        self.arrived = torch.cuda.current_stream().record_event() if figures.is_cuda else None

    def read(self) -> list[float]:
        if self.arrived:
            self.arrived.synchronize()
        return self.figures.tolist()


class Loop:
    def __init__(self, job: Job, ranks: Ranks, folder: RunFolder, cleanup: contextlib.ExitStack) -> None:
        self.job, self.ranks, self.folder, settings = job, ranks, folder, folder.settings
        resumed = ranks.on_leader(lambda: folder.begin(job.model.config, *job.sizes()))
        source = None if resumed else settings.optimizer_from
        inherited = ranks.on_leader(lambda: checkpoint.find_optimizer_state(source) if source else None)

        def first_state() -> checkpoint.State:
            steps, examples = record.earlier_progress(job.model.config, job.contents, inherited, settings.batch_size)
            return checkpoint.State(
                warmup_steps=settings.warmup(job.steps), steps_before=steps, examples_before=examples
            )

        self.start = ranks.on_leader(lambda: checkpoint.read_state(resumed) if resumed else first_state())
        if self.start.warmup_steps is not None:
            settings = folder.settings = replace(settings, warmup_steps=self.start.warmup_steps)
        self.settings, self.step = settings, self.start.step
        self.batches_before = math.ceil(self.start.examples_before / settings.batch_size)
        self.scores_first = job.continues_pretraining()
        if job.initialize and not resumed:
            ranks.on_leader(job.initialize)
        load, tuning = job.load(settings.batch_size), self.start.tuning
        starting = started_engine(job.model, job.training.loss_sums, settings, ranks, load, job.steps, tuning)
        self.engine = cleanup.enter_context(starting)
        if folder_to_load := resumed or inherited:
            self._restore(folder_to_load, weights=bool(resumed))
        self._check_metric()
        self._announce()
        self.request = cleanup.enter_context(stop_request(ranks.launched))
        self.log = RunLog(folder.path, self.step, job.steps, settings) if ranks.leader else None
        if self.log:
            cleanup.callback(self.log.close)
        self.meter = Meter(job.model.config, ranks, ranks.dtype(settings.precision).itemsize == 2)
        self.unread: _Report | None = None
        self.scores: dict[str, float] = {}
        self.outputs: Outputs = ()
        self.best = ranks.on_leader(lambda: best.read(folder.best))
        self.stopping = self.out_of_patience = False
        self.stuck = False
        """Whether the latest steps were skipped, for a reason that a lower loss scale cannot cure."""

    def _load(self, kind: str, path: Path) -> None:
        """Sets the master weights, or one of their moments."""
        tensors = load_file(path) if self.ranks.leader else {}
        slots = [slot for unit in self.engine.optimizer.units for slot in unit.slots]
        odd = [slot.name for slot in slots if slot.name not in tensors or tensors[slot.name].shape != slot.shape]
        odd = self.ranks.gather(odd)[0]
        require(not odd, f"{path} is of another model: its {odd[:1]} is missing or has another shape")
        self.engine.optimizer.distribute(kind, tensors)

    def _restore(self, folder: Path, weights: bool) -> None:
        if weights:
            self._load("master", folder / "model/model.safetensors")
        for kind in checkpoint.MOMENTS:
            self._load(kind, folder / f"{kind}.safetensors")
        self.engine.optimizer.restore_counters(self.ranks.on_leader(lambda: checkpoint.read_state(folder)).counters)

    def _check_metric(self) -> None:
        """Before any training. The scores' names depend on the labels, so it scores outputs of zero."""
        if (heldout := self.job.heldout) and self.job.selection and (metric := self.job.selection.metric):
            numbers = np.arange(heldout.count)
            zeros = torch.zeros(()).expand(heldout.lengths(numbers).sum(), *self._trial_outputs().shape[1:])
            names = heldout.metrics([(numbers, zeros)])
            require(metric in names, f"--metric {metric} is not among this task's: {', '.join(names)}")

    def _announce(self) -> None:
        ranks, plan = self.ranks, self.engine.plan
        facts = [
            f"{ranks.count} x {ranks.device.type}, {backend_for(ranks.device)} backend, {str(plan.dtype)[6:]}",
            plan.zero is not None and f"ZeRO {plan.zero}",
            f"{plan.passes} x {plan.micro_size} sequences a rank",
            plan.graphs and "CUDA graphs",
            plan.recompute and "saving less for backward",
            self.start.steps_before and f"going on through the data after {self.start.steps_before} earlier steps",
            self.step and f"resuming after step {self.step}",
        ]
        log.info(", ".join(str(fact) for fact in facts if fact))

    def run(self) -> dict[str, float]:
        job, settings = self.job, self.settings
        last_stable = settings.decay_start(job.steps) if settings.schedule == "wsd" else None
        if self._due(settings.eval_every) if self.step else self.scores_first:
            self._evaluate()
        with contextlib.closing(self._shares()) as shares:
            for share in itertools.takewhile(lambda _: not self.out_of_patience, shares):
                self._train(share)
                saves, scores = self._due(settings.save_every), self._due(settings.eval_every)
                if saves or scores or self.stopping or self.step == last_stable:
                    self._pause(saves or self.step == last_stable, scores)
        fill = self._model_writer()
        if self.log:
            self.log.bar.close()
        if review := job.review:
            self.scores |= self.ranks.on_leader(lambda: review(self.outputs, self.folder.path))
        self.ranks.on_leader(lambda: self.folder.publish(fill, self.scores))
        if kept := self.best:
            self._say(f"{self.folder.best} is the model of step {kept.step}, with {kept.metric} {kept.score:.4f}")
        if self.log:
            self.log.finished.set()
        return self.scores

    def _pause(self, saves: bool, scores: bool) -> None:
        self._read_report()
        # Checkpoints of a run that has stopped learning must not push the good ones out.
        if (saves and not self.stuck) or self.stopping:
            self._save()
        # A job that is told to stop has little time, and evaluates when it resumes.
        if scores and not self.stopping:
            self._evaluate()
            # A finished run's model is made again from its last checkpoint.
            if self.out_of_patience and not saves:
                self._save()
        # Only now, since the evaluation may have shown that an older checkpoint is the last good one.
        self.ranks.on_leader(self.folder.prune)
        if self.stopping:
            self._say(f"stopped after step {self.step}; the same command goes on from the last checkpoint")
            number = max(self.ranks.gather(self.request.number))
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def _say(self, message: str) -> None:
        if self.log:
            self.log.say(message)

    def _due(self, every: int) -> bool:
        return self.step == self.job.steps or (every > 0 and self.step % every == 0)

    def _shares(self) -> Generator[Share, None, None]:
        try:
            yield from ahead(self._make_share, range(self.step + 1, self.job.steps + 1))
        except InputError:
            # A large corpus is checked as it is read. Of several ranks only one would know, and could not save.
            if self.ranks.count == 1 and self.step > self.start.step:
                self._pause(saves=True, scores=False)
            raise

    def _make_share(self, step: int) -> Share:
        numbers = self.job.training.step_numbers(self.batches_before + step, self.settings.batch_size)
        return make_share(self.job.training, numbers, self.ranks, self.engine.plan.passes, self.engine.plan.graphs)

    def _train(self, share: Share) -> None:
        self.step += 1
        engine, ranks, device = self.engine, self.ranks, self.ranks.device
        # Dropout is a function of the step and the rank, so a checkpoint needs no generator state.
        seed = np.random.SeedSequence([self.settings.seed, self.start.steps_before + self.step, ranks.rank])
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(int(seed.generate_state(1, np.uint64)[0]))
        losses = engine.step(share.batches, self.settings.learning_rate(self.step, self.job.steps))
        # A signal may reach only one rank. It travels with the losses, so that all stop at the same step.
        asked = bool(self.request.poll())
        self.stopping |= asked and ranks.count == 1
        shared = ranks.sum(torch.cat([losses.new_full((1,), asked), losses]))
        counters = engine.optimizer.counters
        state = torch.stack([engine.grad_norm, counters["skipped_in_a_row"], counters["loss_scale"]])
        report = _Report(self.step, share.lengths, torch.cat([state, shared]))
        self._read_report()
        self.unread = report
        if device.type == "cpu":
            self._read_report()

    def _read_report(self) -> None:
        if self.unread is None:
            return
        report, self.unread, steps = self.unread, None, self.job.steps
        grad_norm, skipped, loss_scale, asked, *losses = report.read()
        line = {"step": report.step, "loss": sum(losses)} | dict(zip(self.job.training.loss_names, losses, strict=True))
        line |= {"lr": self.settings.learning_rate(report.step, steps), "grad_norm": grad_norm}
        line |= self.meter.add(report.lengths)
        if recorded := report.step % self.settings.log_every == 0 or report.step == steps:
            line |= {"peak_bytes": self.meter.peak_bytes()}
            line |= {"loss_scale": loss_scale} if self.engine.optimizer.scales_loss else {}
            self.meter.restart()
        if self.log:
            self.log.advance(line, recorded)
        self.stopping |= asked > 0
        self.stuck = skipped >= 2 and (loss_scale <= 1 or not math.isfinite(line["loss"]))
        if skipped >= min(MOST_SKIPPED, steps) or (self.stuck and report.step == steps):
            self._diverged(f"the gradient was not finite for {skipped:.0f} steps in a row, up to step {report.step}")

    def _diverged(self, cause: str) -> NoReturn:
        require(self.step, "--model gives values that are not finite before any training: is it damaged?")
        good = self.ranks.on_leader(lambda: self.folder.last_before(self.step))
        kept = f"The last good checkpoint is {good}" if good else "There is no good checkpoint"
        advice = (
            "Start a new run with a lower --lr" + ", or go on with --precision bf16" * self.engine.optimizer.scales_loss
        )
        raise InputError(f"training diverged, so no model was written: {cause}. {kept}. {advice}")

    def _evaluate(self) -> None:
        if not (heldout := self.job.heldout):
            return
        with self.meter.paused():
            self.outputs = all_outputs(self.engine.apply, heldout, self.ranks, self.engine.plan.micro_size)
            self.scores = heldout.metrics(self.outputs)
            if not all(map(math.isfinite, self.scores.values())):
                self._diverged(f"the held-out scores after step {self.step} are not finite")
            if self.log:
                self.log.heldout(self.step, self.scores)
            if self.job.selection:
                self._keep_best(*self.job.selection)

    def _keep_best(self, metric: str | None, patience: int | None) -> None:
        metric = metric or next(iter(self.scores))
        found = best.Best(self.step, metric, self.scores[metric])
        if found.beats(self.best):
            fill = self._model_writer()
            self.ranks.on_leader(lambda: self.folder.save_best(found, self.scores, fill))
            self.best = found
        elif self.best and patience:
            # Counted in steps, since a resumed run may go over the best one's ground again.
            self.out_of_patience = self.best.step + patience * self.settings.eval_every <= self.step < self.job.steps
            if self.out_of_patience:
                self._say(f"stopping early: {metric} has not improved since step {self.best.step}")

    def _model_writer(self) -> Callable[[Path], None]:
        return partial(checkpoint.save_model, model=self._sound_model(), tokenizer=self.job.tokenizer)

    def _trial_outputs(self) -> torch.Tensor:
        trial: Any = self.job.heldout or self.job.training
        count = min(trial.count, min(TRIAL_EXAMPLES, self.engine.plan.micro_size) * self.ranks.count)
        return self.engine.apply(trial.outputs, make_share(trial, np.arange(count), self.ranks, 1).batches[0])

    def _sound_model(self) -> Any:
        """On the leader, the model to save. An update from a finite gradient can still leave weights that overflow."""
        job, ranks, model = self.job, self.ranks, self.engine.export()
        if not ranks.on_leader(lambda: all(weight.isfinite().all() for weight in model.parameters())):
            self._diverged(f"the weights after step {self.step} are not finite")
        if not all(ranks.gather(bool(self._trial_outputs().isfinite().all()))):
            self._diverged(f"the model's outputs after step {self.step} are not finite")
        if ranks.leader:
            examples = (self.batches_before + self.step) * self.settings.batch_size
            record.note_progress(model.config, job.contents, self.start.steps_before + self.step, examples)
        return model

    def _save(self) -> None:
        with self.meter.paused():
            model, optimizer = self._sound_model(), self.engine.optimizer
            moments = {kind: optimizer.collect(kind) for kind in checkpoint.MOMENTS}
            counters = {name: counter.item() for name, counter in optimizer.counters.items()}
            state = replace(self.start, step=self.step, counters=counters, tuning=self.engine.tuning)

            def fill(folder: Any) -> None:
                checkpoint.fill(folder, state, model, self.job.tokenizer, moments)

            try:
                self.ranks.on_leader(lambda: self.folder.save(self.step, fill))
            except InputError as error:
                self._say(f"the checkpoint of step {self.step} is lost, and the one before it is kept: {error}")


def train(job: Job, settings: TrainSettings, ranks: Ranks) -> dict[str, float]:
    """Train to the end, from wherever the run's folder says that it got to. Returns the held-out metrics."""
    too_long = settings.warmup(job.steps) > job.steps
    require(not too_long, f"--warmup_steps {settings.warmup_steps} is more than the run's {job.steps} steps")
    folder = RunFolder(settings, job.contents, job.steps)
    with named_failures(), contextlib.ExitStack() as cleanup:
        ranks.on_leader(lambda: folder.claim(cleanup, ranks.launched))
        if (results := ranks.on_leader(folder.finished)) is not None:
            log.info("%s is already finished", folder.path)
            return results
        return Loop(job, ranks, folder, cleanup).run()
