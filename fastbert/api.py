"""What the commands do, as functions that return their results.

Each imports torch and transformers only once its paths are known to be right, since that takes seconds.
"""

import contextlib
import logging
import math
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fastbert.data.corpus.stored import MANIFEST, WORK_FOLDER, Corpus
from fastbert.data.settings import PrepareSettings
from fastbert.errors import require
from fastbert.files import user_path, write_whole
from fastbert.infer.review_files import FILES, write_review
from fastbert.infer.writing import claim_output, with_label_type, write_answers, write_vectors
from fastbert.keywords import takes
from fastbert.settings import (
    EmbedSettings,
    EvaluateSettings,
    FinetuneSettings,
    InferenceSettings,
    PredictSettings,
    PretrainSettings,
    RowSettings,
)
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.read.sources import DEV, TRAIN, named_paths

log = logging.getLogger(__name__)
# The examples by which a run is judged ruined. Each of a masked LM's has many labels, so fewer give as sure a loss.
PROBED, PROBED_MASKED = 256, 24
# A GPU's generator, the process group and the loading of models belong to the whole process.
_TURN = threading.RLock()
# torch's compiler, scikit-learn and DeepSpeed set these when transformers first imports them.
SET_ON_IMPORT = ("TORCHINDUCTOR_CACHE_DIR", "KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK", "PYTORCH_NVML_BASED_CUDA_CHECK")


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Undoes what libraries do to the process. A process group and wandb set hooks that outlive them."""
    absent, hooks = [name for name in SET_ON_IMPORT if name not in os.environ], (sys.excepthook, sys.exit)
    try:
        yield
    finally:
        sys.excepthook, sys.exit = hooks
        for name in absent:
            os.environ.pop(name, None)


@contextlib.contextmanager
def _torch_to_ourselves() -> Iterator[Any]:
    """Gives the ranks. The caller's modes do not reach the job."""
    import torch

    from fastbert.train.ranks import joined_ranks

    with (
        _TURN,
        _leaving_no_trace(),
        torch.inference_mode(False),
        torch.enable_grad(),
        joined_ranks() as ranks,
        torch.autocast(ranks.device.type, enabled=False),
    ):
        yield ranks


def _as_paths(data: Any) -> Any:
    """Strings alone hold no labels, so there a list of them names files."""
    names = isinstance(data, list | tuple) and all(isinstance(item, str | os.PathLike) for item in data)
    return list(map(user_path, data)) if names else data


@takes(PrepareSettings)
def prepare(settings: PrepareSettings) -> dict[str, Any] | None:
    """Returns the corpus's summary, on the first rank."""
    with _leaving_no_trace():
        from fastbert.data.corpus.prepare import prepare

        return prepare(settings)


@takes(PretrainSettings)
def pretrain(settings: PretrainSettings) -> dict[str, float]:
    """Returns the held-out metrics."""
    require(settings.data, "--data needs at least one corpus")
    corpora = [Corpus.open(path) for path in settings.data]
    with _torch_to_ourselves() as ranks:
        from fastbert.infer.sentence_model import handed_on
        from fastbert.model.loading import SIZES
        from fastbert.tasks import pretraining_setup as setup
        from fastbert.train import loop
        from fastbert.train.feed import Probe

        counts, advice = settings.init == "neighbours", "give a size, or --init paper to keep its weights"
        require(
            not counts or settings.model in SIZES, f"--init neighbours would undo --model {settings.model}: {advice}"
        )
        nsp = setup.can_predict_next_sentences(settings.model, corpora[0]) if settings.nsp is None else settings.nsp
        settings = replace(settings, nsp=nsp)
        start = setup.start_training(settings.model, corpora, settings, settings.dropout)
        model, training, contents, *_ = start
        heldout = setup.scoring_data(corpora, "heldout", settings.seq_len, nsp, settings.eval_count, model.config)
        contents["data"] = [corpus.fingerprint for corpus in corpora]
        tokenizer = setup.tokenizer_to_save(settings.model, corpora[0], model.config, settings.seq_len)
        probe = Probe(training, settings.steps, settings.batch_size, PROBED_MASKED)
        job = loop.Job(model, tokenizer, training, heldout, settings.steps, settings.seq_len, contents, probe, probe)
        job.files = {} if settings.model in SIZES else handed_on(settings.model, model.config, "masked")
        if settings.recipe and settings.dropout == 0 and settings.model in SIZES:
            setup.save_usual_dropout(model)
        if counts:
            job.initialize = lambda: setup.count_neighbours(model, corpora, settings.seed, start.generator)
        return loop.train(job, settings, ranks)


def _review(
    task: Any, scores: dict[str, float], outputs: Any, folder: Path | None, aloud: bool = True, needed: bool = True
) -> dict[str, Any]:
    """Says where the model fails, and writes that into `folder`. Returns the scores, with what explains them."""
    review = task.review(outputs)
    if aloud:
        review.say()
    try:
        if folder:
            folder.mkdir(exist_ok=True)
            write_review(review, folder)
    except OSError as error:
        require(not needed, str(error))
        log.warning("%s. `fastbert evaluate --output` writes the same files", error)
    # The loss stays last.
    return {name: value for name, value in scores.items() if name != "loss"} | review.results | scores


def _released_split(name: str, config: Any, source: TaskSource) -> str | None:
    """For a model that was fine-tuned before its data was recorded: how it split the source, as far as can be told."""
    from fastbert.runs import record
    from fastbert.tasks import setup, splitting

    if splitting.history(config) or not hasattr(config, "fastbert") or setup.objective_of(config) is setup.Fill:
        return None
    if not record.was_trained_on(config, fingerprint := source.fingerprint()):
        return splitting.UNKNOWN
    # It may still lie in its run's folder, or in a checkpoint there.
    splits = [record.recorded_split(run, fingerprint) for run in Path(name).resolve().parents[:3:2]]
    return splitting.BY_LABEL if splitting.BY_LABEL in splits else splitting.NO_SPLIT


@takes(FinetuneSettings)
def finetune(settings: FinetuneSettings) -> dict[str, Any]:
    """Returns the scores. `train` and `dev` are paths, or lists or tables in memory; `dev` may also be "none"."""
    train = TaskSource(_as_paths(settings.train), settings, "--train", TRAIN, training=True)
    # The run's record holds the data's name and fingerprint, never its rows.
    train_name = named_paths(_as_paths(settings.train)) or "--train"
    dev_name = None if settings.dev is None else named_paths(_as_paths(settings.dev)) or "--dev"
    dev = (
        None if dev_name in (None, ["none"], ["None"]) else TaskSource(_as_paths(settings.dev), settings, "--dev", DEV)
    )
    with _torch_to_ourselves() as ranks:
        from fastbert.infer.sentence_model import handed_on
        from fastbert.model.loading import load_config
        from fastbert.runs import best, record
        from fastbert.tasks import setup
        from fastbert.tasks.splitting import BY_HASH, BY_LABEL, NO_SPLIT
        from fastbert.train import loop
        from fastbert.train.feed import Probe

        options = {name: getattr(settings, name) for name in ("seq_len", "stride", "dropout", "seed")}
        options["released"] = _released_split(settings.model, load_config(settings.model), train)
        fingerprint = train.fingerprint()
        begun = ranks.on_leader(lambda: record.recorded_split(user_path(settings.output), fingerprint))
        split = NO_SPLIT if dev_name else BY_LABEL if begun == BY_LABEL else BY_HASH
        model, training, contents, heldout, head_kept, _ = setup.start_training(
            setup.OBJECTIVES[settings.task], settings.model, train, split=split, **options
        )
        heldout = setup.dev_task(training, dev) if dev else heldout
        for task in filter(None, (training, heldout)):
            task.examples.source.report()
        require(heldout or not (settings.metric or settings.patience), "--metric and --patience need dev data")

        epoch, tokenizer = training.steps_in_epoch(settings.batch_size), training.objective.splitter.tokenizer
        steps = settings.steps or settings.epochs * epoch
        resolved: Any = replace(settings.for_epochs_of(epoch), train=train_name, dev=dev_name)
        contents |= {"train": fingerprint, "dev": dev.fingerprint() if dev else split}
        probed = steps, resolved.batch_size, PROBED, training.outliers()
        probes = Probe(training, *probed), Probe(training.without_heavy_classes(), *probed)
        job = loop.Job(model, tokenizer, training, heldout, steps, training.most_tokens, contents, *probes)
        job.files = handed_on(settings.model, model.config, "kept" if head_kept else "new")
        job.windows = training.examples.most_windows
        if heldout:
            job.selection = best.Selection(settings.metric, settings.patience)
            job.review = partial(_review, heldout, needed=False)
        return loop.train(job, resolved, ranks)


def _corpora_among(data: Any) -> list[Corpus]:
    """None, if it is labelled data."""
    paths = _as_paths([data] if isinstance(data, str | os.PathLike) else data)
    if not (isinstance(paths, list) and paths and isinstance(first := paths[0], Path)):
        return []
    misspelt = not (first.exists() or first.suffix or "*" in str(first))
    is_corpus = misspelt or any((first / name).exists() for name in (MANIFEST, WORK_FOLDER, "tokens.bin"))
    return [Corpus.open(path) for path in paths] if is_corpus else []


def _score(model: Any, data: Any, most_tokens: int, settings: EvaluateSettings, ranks: Any) -> dict[str, Any]:
    from fastbert.infer.rows import not_finite
    from fastbert.train.feed import all_outputs
    from fastbert.train.ranks import named_failures

    with named_failures():
        runner = _runner(model, settings, ranks)
        size = settings.micro_batch_size or max(1, runner.pass_tokens // most_tokens)
        metrics = data.metrics(outputs := all_outputs(runner, data, ranks, size))
    if not all(map(math.isfinite, metrics.values())):
        raise not_finite(runner.model)
    if hasattr(data, "review"):
        folder = Path(settings.output) if settings.output else None
        return ranks.on_leader(lambda: _review(data, metrics, outputs, folder))
    return metrics


def _runner(model: Any, settings: InferenceSettings, ranks: Any) -> Any:
    from fastbert.infer.runner import Runner

    return Runner(model, ranks, settings.precision, settings.cuda_graphs)


def _evaluate_on_corpora(settings: EvaluateSettings, corpora: list[Corpus], ranks: Any) -> dict[str, Any]:
    from fastbert.tasks import pretraining_setup as setup

    seq_len = 128 if settings.seq_len is None else settings.seq_len
    model, nsp = setup.model_to_score(settings.model, corpora[0], seq_len, settings.nsp)
    split = settings.split or setup.default_split(settings.model, model.config)
    data = setup.scoring_data(corpora, split, seq_len, nsp, settings.count or 4096, model.config)
    return _score(model, data, seq_len, settings, ranks) | {"split": split}


@takes(EvaluateSettings)
def evaluate(settings: EvaluateSettings) -> dict[str, Any]:
    """Returns the scores, and for a corpus the `split` that was scored. Labelled `data` may be in memory."""
    if corpora := _corpora_among(settings.data):
        require(not (settings.stride or settings.output), "--stride and --output are for labelled data, not a corpus")
        with _torch_to_ourselves() as ranks:
            return _evaluate_on_corpora(settings, corpora, ranks)
    require(settings.nsp is None, "--nsp is for a corpus, not for labelled data")
    source, given = TaskSource(_as_paths(settings.data), settings, splits=DEV), settings.answer_options()
    with contextlib.ExitStack() as stack:
        if settings.output and os.environ.get("RANK", "0") == "0":
            folder = Path(settings.output)
            require(not folder.is_file(), f"--output {folder} is a file, not a folder")
            require(not (folder / "run.json").exists(), f"--output {folder} is a run's folder: give another")
            folder.mkdir(parents=True, exist_ok=True)
            for name in FILES:
                stack.enter_context(claim_output(folder / name, source.files, ""))
        ranks = stack.enter_context(_torch_to_ourselves())
        from fastbert.model.loading import load_config
        from fastbert.tasks import setup

        config, advice = load_config(settings.model), "so --data must be a corpus from `fastbert prepare`"
        tuned = setup.objective_of(config) is not setup.Fill
        require(tuned, f"--model {settings.model} is not fine-tuned, {advice}")
        model, objective = setup.load_trained(settings.model, config, settings.seq_len, source, **given)
        released = _released_split(settings.model, config, source)
        task = setup.scoring_task(objective, source, settings.count, settings.split, released)
        source.report()
        return _score(model, task, int(task.examples.lengths.max()), settings, ranks)


@contextlib.contextmanager
def _rows_job(settings: RowSettings, *outputs: Path) -> Iterator[tuple[TaskSource, Any]]:
    """The input and the one rank, once it is known that the outputs can be written and harm nothing."""
    require(os.environ.get("WORLD_SIZE", "1") == "1", "this command runs as one process: drop the launcher")
    source = TaskSource(settings.data, settings)
    with contextlib.ExitStack() as stack:
        for output in outputs:
            stack.enter_context(claim_output(output, source.files, settings.model))
        yield source, stack.enter_context(_torch_to_ourselves())


def _predict(settings: PredictSettings, keep: bool) -> list[dict[str, Any]]:
    outputs, given = [Path(settings.output)] if settings.output else [], settings.answer_options()
    with _rows_job(settings, *outputs) as (source, ranks):
        from fastbert.infer.rows import run_parts
        from fastbert.model.loading import load_config
        from fastbert.tasks.setup import load_trained

        model, objective = load_trained(settings.model, load_config(settings.model), settings.seq_len, source, **given)
        answers = (
            record.identity | answer
            for examples, found in run_parts(_runner(model, settings, ranks), objective, source)
            for record, answer in zip(examples.records, objective.answers(examples, found), strict=True)
        )
        kept = list(answers) if keep else []
        for output in outputs:
            write_answers(output, kept or answers)
        return [with_label_type(answer, source.options.label_type) for answer in kept]


@takes(PredictSettings)
def predict(settings: PredictSettings) -> list[dict[str, Any]]:
    """Returns a dict for each row. `data` is a path, a list of texts, or a table in memory."""
    return _predict(settings, keep=True)


@takes(PredictSettings)
def predict_to_file(settings: PredictSettings) -> None:
    """Keeps no answers, so that memory does not grow with the data."""
    _predict(settings, keep=False)


@takes(EmbedSettings)
def embed(settings: EmbedSettings) -> np.ndarray:
    """Returns an array, which is mapped from `output` if there is one. `data` is as for `predict`."""
    outputs = [Path(settings.output)] if settings.output else []
    outputs += [path.with_suffix(".tokens.jsonl") for path in outputs if settings.pooling == "tokens"]
    with _rows_job(settings, *outputs) as (source, ranks):
        from fastbert.infer.vectors import load_embedder, vector_blocks

        model, objective, folder = load_embedder(settings)
        runner = _runner(model, settings, ranks)
        if not outputs:
            return np.concatenate(list(vector_blocks(runner, objective, folder, source, None)))
        with (
            write_whole(outputs[0]) as stream,
            write_whole(outputs[1]) if outputs[1:] else contextlib.nullcontext() as index,
        ):
            write_vectors(stream, vector_blocks(runner, objective, folder, source, index))
        return np.load(outputs[0], mmap_mode="c")
