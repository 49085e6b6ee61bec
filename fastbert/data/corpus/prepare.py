"""Turns files into a corpus, on one rank or many, picking up whatever an earlier run finished.

Files are grouped into shards, which ranks share out; a shard is cut into parts, which workers share out. Work is
named by a hash of all that went into it, so stale work is never used, and ranks need only a shared folder.
"""

import hashlib
import json
import logging
import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack
from dataclasses import fields
from itertools import chain
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from fastbert.data.corpus.parts import PART_CHARACTERS, Task, cut_into_parts, write_parts
from fastbert.data.corpus.shards import Shard, cores_a_rank, group_files
from fastbert.data.corpus.stored import MANIFEST, VERSION, WORK_FOLDER, Manifest
from fastbert.data.corpus.writer import write_corpus
from fastbert.data.read.files import find_files, is_compressed
from fastbert.data.read.prose import file_format, read_paragraphs
from fastbert.data.settings import PrepareSettings, ReadSettings
from fastbert.data.tokenizer import bert_tokenizer, load_tokenizer, plain_definition
from fastbert.data.vocabulary import train_vocabulary
from fastbert.errors import InputError, require
from fastbert.files import write_whole

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
START_SECONDS = 600


def write_json(path: Path, value: Any) -> None:
    with write_whole(path) as stream:
        stream.write(json.dumps(value).encode())


class Preparation:
    def __init__(self, settings: PrepareSettings) -> None:
        self.settings = settings
        self.rank, self.ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        self.output = Path(settings.output).expanduser()
        self.work = self.output / WORK_FOLDER
        self.files = find_files(settings.text, self.output)
        self.formats = {file: file_format(file, settings) for file in self.files}

    def run(self) -> Manifest | None:
        """Only the first rank returns the manifest."""
        if self.rank == 0:
            self.require_free_output()
        given = self.settings.tokenizer
        tokenizer = load_tokenizer(given, self.settings.cased) if given else None
        with ExitStack() as stack:
            if self.rank == 0:
                self.claim_output(stack)
                self.work_file(self.files, "started").touch()
            elif not self.wait_for(self.work_file(self.files, "started"), START_SECONDS):
                return None
            if tokenizer is None and (tokenizer := self.trained_tokenizer()) is None:
                return None
            shards = self.tokenize(plain_definition(tokenizer))
            if self.rank != 0:
                return None
            manifest = write_corpus(self.output, self.finished_parts(shards), tokenizer, self.describe_files())
        shutil.rmtree(self.work)
        return manifest

    def is_finished(self) -> bool:
        return (self.output / MANIFEST).exists()

    def require_free_output(self) -> None:
        advice = "choose another --output, or delete it first"
        require(not self.is_finished(), f"{self.output} already holds a corpus: {advice}")
        empty = not self.output.exists() or (self.output.is_dir() and not any(self.output.iterdir()))
        require(empty or self.work.is_dir(), f"{self.output} exists and is not an empty folder: {advice}")

    def claim_output(self, stack: ExitStack) -> None:
        self.work.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(self.work / "lock", timeout=0))
        except Timeout:
            raise InputError(f"another `fastbert prepare` is writing {self.output}") from None
        self.require_free_output()

    def wait_for(self, path: Path, seconds: float = float("inf")) -> bool:
        """False if the first rank finished the corpus meanwhile, with no need of this one."""
        deadline = time.monotonic() + seconds
        while not path.exists() and not self.is_finished():
            require(
                time.monotonic() < deadline,
                f"rank {self.rank} sees no sign of rank 0: the text and {self.output} must be on a shared file system",
            )
            time.sleep(POLL_SECONDS)
        return not self.is_finished()

    def work_file(self, files: Sequence[Path], *inputs: object) -> Path:
        states = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        reading = [getattr(self.settings, field.name) for field in fields(ReadSettings)]
        recipe = repr([VERSION, PART_CHARACTERS, states, reading, inputs])
        return self.work / f"{hashlib.sha256(recipe.encode()).hexdigest()[:32]}.json"

    def trained_tokenizer(self) -> PreTrainedTokenizerBase | None:
        size, cased = self.settings.vocab_size or 0, bool(self.settings.cased)
        saved = self.work_file(self.files, size, cased)
        if self.rank == 0 and not saved.exists():
            write_json(saved, train_vocabulary(self.files, self.settings, size, cased))
        return bert_tokenizer(json.loads(saved.read_bytes()), cased) if self.wait_for(saved) else None

    def tokenize(self, definition: str) -> list[Shard]:
        """Writes this rank's missing parts, and returns the shards of all ranks."""
        tokenizer_hash = hashlib.sha256(definition.encode()).hexdigest()
        shards = [Shard(files, self.work_file(files, tokenizer_hash)) for files in group_files(self.files)]
        mine = shards[self.rank :: self.ranks]
        if any(shard.part(0).exists() for shard in mine):
            log.info("Picking up from an earlier run")
        unfinished = [shard for shard in mine if not shard.is_tokenized()]
        workers = self.settings.workers or cores_a_rank(len(shards))
        try:
            write_parts(self.missing_parts([] if self.is_finished() else unfinished), definition, workers)
        except BrokenExecutor as error:
            raise InputError("a worker died, perhaps for lack of memory: run again with fewer --workers") from error
        return shards

    def missing_parts(self, shards: list[Shard]) -> Iterator[Task]:
        packed = any(is_compressed(file) or layout == "parquet" for file, layout in self.formats.items())
        total = None if packed else sum(map(Shard.size, shards))
        with self.progress(f"Tokenizing {self.describe_files()}", total=total, unit="B", unit_scale=True) as bar:
            for shard in shards:
                files = (read_paragraphs(file, self.formats[file], self.settings) for file in shard.files)
                count = 0
                for count, paragraphs in enumerate(cut_into_parts(chain.from_iterable(files)), 1):
                    if not shard.part(count - 1).exists():
                        yield shard.part(count - 1), paragraphs
                    bar.update(len("\n".join(paragraphs).encode()))
                write_json(shard.receipt, count)
            bar.total = bar.n  # Markup and line ends were not counted.

    def finished_parts(self, shards: list[Shard]) -> Iterator[Path]:
        if self.ranks > 1:
            log.info("Waiting for the parts of %d ranks (WORLD_SIZE)", self.ranks)
        for shard in self.progress("Joining", iterable=shards):
            self.wait_for(shard.receipt)
            yield from filter(self.wait_for, shard.parts())

    def progress(self, label: str, **options: Any) -> tqdm:
        interval = 0.1 if sys.stderr.isatty() else 5
        return tqdm(desc=label, disable=self.rank > 0, delay=1, mininterval=interval, **options)

    def describe_files(self) -> str:
        counts = Counter(self.formats.values())
        if len(self.files) == 1:
            return f"{self.files[0]} (read as {self.formats[self.files[0]]})"
        return f"{len(self.files):,} files (read {', '.join(f'{n:,} as {name}' for name, n in counts.items())})"
