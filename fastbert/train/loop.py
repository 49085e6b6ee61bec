"""The one training loop: resume, step, log, save, evaluate and stop."""

import contextlib
import itertools
import logging
import math
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from fastbert.errors import InputError, require
from fastbert.iterators import ahead
from fastbert.model.batch import Outputs
from fastbert.runs import best, card, checkpoint, record
from fastbert.runs.folder import RunFolder
from fastbert.runs.logs import RunLog
from fastbert.train.engine import started_engine
from fastbert.train.feed import Share, fewest_passes, make_share, split_by_tokens
from fastbert.train.job import Job
from fastbert.train.meter import Meter
from fastbert.train.ranks import Ranks, named_failures
from fastbert.train.settings import TrainSettings
from fastbert.train.stopping import stop_request
from fastbert.train.weights import Weights
from fastbert_kernels.backend import backend_for

# More than fp16 needs to halve its loss scale from the highest to 1.
MOST_SKIPPED = 30
LOWER_RATE = "Start a new run with a lower --lr"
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
    def __init__(
        self, job: Job, settings: TrainSettings, ranks: Ranks, folder: RunFolder, cleanup: contextlib.ExitStack
    ) -> None:
        self.job, self.ranks, self.folder = job, ranks, folder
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
        self.weights = Weights(job, self.engine)
        if self.start.first_loss is None:
            self.start.first_loss = self.weights.first_loss()
        self.first_loss = self.start.first_loss
        if resumed:
            self.weights.load(resumed / "model")
        if optimizer_folder := resumed or inherited:
            self.weights.load_optimizer(optimizer_folder)
        self._check_metric()
        self._announce()
        self.request = cleanup.enter_context(stop_request(ranks.launched))
        self.log = RunLog(folder.path, self.step, job.steps, settings) if ranks.leader else None
        if self.log:
            cleanup.callback(self.log.close)
        self.meter = Meter(job.model.config, ranks, ranks.dtype(settings.precision).itemsize == 2)
        self.card = card.Card(folder.record.settings, job.steps, not job.model.name_or_path)
        self.unread: _Report | None = None
        self.scores: dict[str, float] = {}
        self.outputs: Outputs = ()
        self.stopping = self.out_of_patience = False
        self.best = self.kept = ranks.on_leader(lambda: folder.kept)
        """The best so far, and the one in best/. They differ if it could not be written."""
        if resumed and job.selection and not self.kept:
            self._search_checkpoints(job.selection.metric, resumed)
        self.stuck = False
        """Whether the latest steps were skipped, for a reason that a lower loss scale cannot cure."""

    def _check_metric(self) -> None:
        """Before any training. The scores' names depend on the labels, so it scores outputs of zero."""
        if (heldout := self.job.heldout) and self.job.selection and (metric := self.job.selection.metric):
            numbers = np.arange(heldout.count)
            zeros = torch.zeros(()).expand(heldout.lengths(numbers).sum(), *self.weights.trial_outputs().shape[1:])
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
        return self._finish()

    def _finish(self) -> dict[str, Any]:
        folder, ranks, fill = self.folder, self.ranks, self._model_writer(self.scores)
        if ruin := self.weights.ruin(self.first_loss):
            kept = f". {folder.best} has the model of step {self.kept.step}" if self.kept else ""
            raise InputError(f"training diverged, so no model was written: {ruin}{kept}. {LOWER_RATE}")
        if self.log:
            self.log.bar.close()
        results: dict[str, Any] = self.scores
        if review := self.job.review:
            results = ranks.on_leader(lambda: review(self.scores, self.outputs, folder.path, True))
            if self.kept:
                if self.kept.step != self.step or self.kept.from_decay_of:
                    self.weights.load(folder.best)
                    self._score()
                ranks.on_leader(lambda: review(self.scores, self.outputs, folder.best_review, False))
        ranks.on_leader(lambda: folder.publish(fill, results))
        if self.kept:
            self._say(f"the results are those of {folder.model}, the last model, of step {self.step}")
            self._say(f"{folder.best} is {self.kept.summary()}. {folder.best_review} has its mistakes")
        if self.log:
            self.log.finished.set()
        self._stop_if_asked()
        return results

    def _stop_if_asked(self) -> None:
        self.request.number = max(self.ranks.gather(self.request.number)) or self.request.number
        self.request.stop_if_asked()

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
            self._stop_if_asked()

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
        job, plan = self.job, self.engine.plan
        numbers, passes = job.training.step_numbers(self.batches_before + step, self.settings.batch_size), plan.passes
        if job.windows > 1 and not self.settings.micro_batch_size:
            # The plan allows for a step of nothing but the longest texts, and most steps need fewer passes.
            passes = fewest_passes(job.training.lengths(numbers), plan.micro_size * job.seq_len, self.ranks, passes)
            return make_share(job.training, numbers, self.ranks, passes, plan.graphs, split_by_tokens)
        return make_share(job.training, numbers, self.ranks, passes, plan.graphs)

    def _train(self, share: Share) -> None:
        self.step += 1
        engine, ranks, device = self.engine, self.ranks, self.ranks.device
        # Dropout is a function of the step and the rank, so a checkpoint needs no generator state.
        seed = np.random.SeedSequence([self.settings.seed, self.start.steps_before + self.step, ranks.rank])
        rate = self.settings.learning_rate(self.step, self.job.steps)
        losses = engine.step(share.batches, rate, int(seed.generate_state(1, np.uint64)[0]))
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
        advice = LOWER_RATE + ", or go on with --precision bf16" * self.engine.optimizer.scales_loss
        raise InputError(f"training diverged, so no model was written: {cause}. {kept}. {advice}")

    def _score(self) -> None:
        self.scores, self.outputs = self.weights.score()

    def _evaluate(self) -> None:
        if not self.job.heldout:
            return
        with self.meter.paused():
            self._score()
            if not all(map(math.isfinite, self.scores.values())):
                self._diverged(f"the held-out scores after step {self.step} are not finite")
            if self.log:
                self.log.heldout(self.step, self.scores)
            if self.job.selection:
                self._keep_best(*self.job.selection)

    def _keep_best(self, metric: str | None, patience: int | None) -> None:
        found = best.Best(self.step, metric or next(iter(self.scores)), self.scores)
        if found.beats(self.kept) and not self.weights.ruin(self.first_loss):
            fill = self._model_writer(self.scores)
            try:
                self.ranks.on_leader(lambda: self.folder.save_best(found, fill))
                self.kept = found
            except InputError as error:
                self._say(f"the best model so far, of step {self.step}, is lost, and training goes on: {error}")
        if found.beats(self.best):
            self.best = found
        elif self.best and patience:
            # Counted in steps, since a resumed run may go over the best one's ground again.
            self.out_of_patience = self.best.step + patience * self.settings.eval_every <= self.step < self.job.steps
            if self.out_of_patience:
                self._say(f"stopping early: {found.metric} has not improved since step {self.best.step}")

    def _search_checkpoints(self, metric: str | None, resumed: Path) -> None:
        """For a best/ that is lost: the older checkpoints that were evaluated are evaluated again."""
        for folder in [*self.ranks.on_leader(lambda: self.folder.whole_before(self.step)), resumed]:
            self.step = checkpoint.step_of(folder)
            self.weights.load(folder / "model")
            if folder != resumed and self._due(self.settings.eval_every):
                self._score()
                self._keep_best(metric, None)

    def _model_writer(self, scores: dict[str, float]) -> Callable[[Path], None]:
        model = self._sound_model()
        files = self.job.files | {card.NAME: self.card.text(self.job.model.config, self.step, scores)}
        return partial(checkpoint.save_model, model=model, tokenizer=self.job.tokenizer, files=files)

    def _sound_model(self) -> Any:
        """On the leader, the model to save. An update from a finite gradient can still leave weights that overflow."""
        job, ranks, model = self.job, self.ranks, self.engine.export()
        if not ranks.on_leader(lambda: all(weight.isfinite().all() for weight in model.parameters())):
            self._diverged(f"the weights after step {self.step} are not finite")
        if not all(ranks.gather(bool(self.weights.trial_outputs().isfinite().all()))):
            self._diverged(f"the model's outputs after step {self.step} are not finite")
        if ranks.leader:
            examples = (self.batches_before + self.step) * self.settings.batch_size
            record.note_progress(model.config, job.contents, self.start.steps_before + self.step, examples)
        return model

    def _save(self) -> None:
        with self.meter.paused():
            write_model, optimizer = self._model_writer({}), self.engine.optimizer
            moments = {kind: optimizer.collect(kind) for kind in checkpoint.MOMENTS}
            counters = {name: counter.item() for name, counter in optimizer.counters.items()}
            state = replace(self.start, step=self.step, counters=counters, tuning=self.engine.tuning)
            fill = partial(checkpoint.fill, state=state, write_model=write_model, moments=moments)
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
        if (results := ranks.on_leader(lambda: folder.finished(bool(job.selection)))) is not None:
            log.info("%s is already finished", folder.path)
            return results
        if ranks.device.type == "cuda":
            # Each step seeds it, as CUDA graphs draw from no other.
            cleanup.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(ranks.device), ranks.device)
        return Loop(job, settings, ranks, folder, cleanup).run()
