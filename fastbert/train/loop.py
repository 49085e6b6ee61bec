"""The one training loop: resume, step, log, evaluate, save and stop."""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastbert.errors import InputError, first_line, require
from fastbert.train import checkpoint
from fastbert.train.engine import started_engine
from fastbert.train.feed import Share, ahead, make_share
from fastbert.train.folder import RunFolder, write_json
from fastbert.train.logs import RunLog
from fastbert.train.meter import Meter
from fastbert.train.plan import Load
from fastbert.train.ranks import Ranks
from fastbert.train.scoring import score
from fastbert.train.settings import TrainSettings
from fastbert.train.task import ScoringData, TrainingData
from fastbert_kernels.backend import backend_for

# More than fp16 needs to halve its loss scale from the highest to 1.
MOST_SKIPPED = 30
log = logging.getLogger(__name__)


@dataclass
class Job:
    model: Any
    """A transformers BERT in fp32 on the host. Parameters that no loss reaches should be frozen."""
    tokenizer: Any
    training: TrainingData
    heldout: ScoringData
    steps: int
    seq_len: int
    contents: dict[str, Any]
    """For each setting that is a path, a fingerprint of what it holds."""

    def load(self, batch_size: int) -> Load:
        """From the first step's examples, so that it is the same on every start."""
        numbers = self.training.step_numbers(1, batch_size)
        sample = self.training.batch(numbers[:64])
        labels = 0 if self.model.get_output_embeddings() is None else len(sample.token_labels)
        return Load(self.seq_len, float(self.training.lengths(numbers).mean()), labels / len(sample.input_ids))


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
        self.job, self.settings, self.ranks, self.folder = job, settings, ranks, folder
        resumed = ranks.on_leader(lambda: checkpoint.newest_whole(folder.checkpoints))
        source = None if resumed else settings.optimizer_from
        inherited = source and ranks.on_leader(lambda: checkpoint.find_optimizer_state(source))
        tuning = ranks.on_leader(lambda: checkpoint.read_state(resumed).get("tuning") if resumed else None)
        load = job.load(settings.batch_size)
        starting = started_engine(job.model, job.training.loss_sums, settings, ranks, load, job.steps, tuning)
        self.engine = cleanup.enter_context(starting)
        self.plan = self.engine.plan
        self.step = checkpoint.load(resumed, self.engine) if resumed else 0
        if inherited:
            checkpoint.load(inherited, self.engine, weights=False)
        self._announce()
        self.log = RunLog(folder.path, self.step, job.steps) if ranks.leader else None
        self.meter = Meter(job.model.config, ranks, ranks.dtype(settings.precision).itemsize == 2)
        self.unread: _Report | None = None
        self.signal, self.agreed_signal, self.skipped = 0, 0, 0.0

    def _announce(self) -> None:
        ranks, plan = self.ranks, self.plan
        facts = [
            f"{ranks.count} x {ranks.device.type}, {backend_for(ranks.device)} backend, {str(plan.dtype)[6:]}",
            plan.zero is not None and f"ZeRO {plan.zero}",
            f"{plan.passes} x {plan.micro_size} sequences a rank",
            plan.graphs and "CUDA graphs",
            plan.recompute and "saving less for backward",
            self.step and f"resuming after step {self.step}",
        ]
        log.info(", ".join(str(fact) for fact in facts if fact))

    def run(self) -> dict[str, float]:
        job, settings = self.job, self.settings
        with self._catching_signals(), contextlib.closing(self.log) if self.log else contextlib.nullcontext():
            for share in ahead(self._make_share, range(self.step + 1, job.steps + 1)):
                self._train(share)
                if self.step < job.steps and self._due(settings.eval_every):
                    self._evaluate()
                # Checkpoints of a run that has stopped learning must not push the good ones out.
                healthy = self.skipped < 2
                if self.step == job.steps or (self._due(settings.save_every) and healthy) or self.agreed_signal:
                    self._save()
                if self.agreed_signal:
                    self._say(f"stopped after step {self.step}; the same command goes on from the last checkpoint")
                    raise (
                        KeyboardInterrupt
                        if self.agreed_signal == signal.SIGINT
                        else SystemExit(128 + self.agreed_signal)
                    )
            return self._finish()

    def _say(self, message: str) -> None:
        if self.log:
            self.log.say(message)

    def _due(self, every: int) -> bool:
        return every > 0 and self.step % every == 0

    def _make_share(self, step: int) -> Share:
        numbers = self.job.training.step_numbers(step, self.settings.batch_size)
        return make_share(self.job.training, numbers, self.ranks, self.plan.passes, self.plan.graphs)

    def _train(self, share: Share) -> None:
        self.step += 1
        engine, device = self.engine, self.ranks.device
        # Dropout is a function of the step and the rank, so a checkpoint needs no generator state.
        seed = np.random.SeedSequence([self.settings.seed, self.step, self.ranks.rank]).generate_state(1, np.uint64)
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(int(seed[0]))
        losses = engine.step(share.batches, self.settings.learning_rate(self.step, self.job.steps))
        # A signal may reach only one rank. It travels with the losses, so that all stop at the same step.
        signals = [losses.new_full((1,), self.signal == number) for number in (signal.SIGINT, signal.SIGTERM)]
        counters = engine.optimizer.counters
        state = torch.stack([engine.grad_norm, counters["skipped_in_a_row"], counters["loss_scale"]])
        report = _Report(self.step, share.lengths, torch.cat([state, self.ranks.sum(torch.cat([*signals, losses]))]))
        self._read_report()
        self.unread = report
        if device.type == "cpu":
            self._read_report()

    def _read_report(self) -> None:
        if self.unread is None:
            return
        report, self.unread = self.unread, None
        grad_norm, self.skipped, loss_scale, interrupted, terminated, *losses = report.read()
        if interrupted or terminated:
            self.agreed_signal = signal.SIGINT if interrupted else signal.SIGTERM
        line = {
            "step": report.step,
            "loss": sum(losses),
            **dict(zip(self.job.training.loss_names, losses, strict=True)),
        }
        line |= {"lr": self.settings.learning_rate(report.step, self.job.steps), "grad_norm": grad_norm}
        line |= self.meter.add(report.lengths)
        if recorded := report.step % self.settings.log_every == 0 or report.step == self.job.steps:
            line |= {"peak_bytes": self.meter.peak_bytes()}
            line |= {"loss_scale": loss_scale} if self.engine.optimizer.scales_loss else {}
            self.meter.restart()
        if self.log:
            self.log.advance(line, recorded)
        require(
            self.skipped < min(MOST_SKIPPED, self.job.steps),
            f"the gradient was not finite for {self.skipped:.0f} steps in a row, up to step {report.step}; "
            "they changed nothing. Start a new run with a lower --lr, or with --precision bf16",
        )

    def _evaluate(self) -> dict[str, float]:
        self._read_report()
        with self.meter.paused():
            metrics = score(self.engine.apply, self.job.heldout, self.ranks, self.plan.micro_size)
            if self.log:
                self.log.heldout(self.step, metrics)
        return metrics

    def _save(self) -> None:
        self._read_report()
        try:
            with self.meter.paused():
                keep = self.settings.keep_checkpoints
                checkpoint.save(self.folder.checkpoints, self.step, self.engine, self.job.tokenizer, keep)
        except InputError as error:
            self._say(f"the checkpoint of step {self.step} is lost, and earlier ones are kept: {error}")

    def _finish(self) -> dict[str, float]:
        model = self.engine.export()

        def fill(folder: Any) -> None:
            checkpoint.save_model(folder, model, self.job.tokenizer)

        self.ranks.on_leader(lambda: checkpoint.write_folder(self.folder.model, fill))
        results = self._evaluate()
        self.ranks.on_leader(lambda: write_json(self.folder.results, results))
        return results

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def note(number: int, _: Any) -> None:
            self.signal = self.signal or number

        # Only the main thread may handle signals.
        caught = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, note) for number in caught}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


@contextlib.contextmanager
def named_failures() -> Iterator[None]:
    """Running out of memory and losing a rank, as one line each."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            advice = "lower --micro_batch_size, or try --activation_checkpointing true"
            raise InputError(f"out of memory: {advice}") from error
        if isinstance(error, torch.distributed.DistError) or "gloo" in str(error):
            raise InputError(f"another rank has stopped or cannot be reached: {first_line(error)}") from error
        raise


def train(job: Job, settings: TrainSettings, ranks: Ranks) -> dict[str, float]:
    """Train to the end, from wherever the run's folder says that it got to. Returns the held-out metrics."""
    too_long = settings.warmup_steps is not None and settings.warmup_steps > job.steps
    require(not too_long, f"--warmup_steps {settings.warmup_steps} is more than the run's {job.steps} steps")
    folder = RunFolder(settings.output)
    try:
        with named_failures(), contextlib.ExitStack() as cleanup:
            ranks.on_leader(lambda: folder.claim(settings, job.contents))
            if results := ranks.on_leader(folder.finished):
                log.info("%s is already finished", folder.path)
                return results
            return Loop(job, settings, ranks, folder, cleanup).run()
    finally:
        folder.release()
