"""Turns text into a corpus, on one rank or many, picking up whatever an earlier run finished.

Files form groups, which ranks share out; a group is cut into parts, which workers share out. Work is named by a hash
of all that went into it, so stale work is never used, and ranks need only a shared folder.
"""

import hashlib
import json
import logging
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from fastbert.data.corpus import parts
from fastbert.data.corpus.prose import Prose, find_prose
from fastbert.data.corpus.stored import MANIFEST, VERSION, WORK_FOLDER, Manifest
from fastbert.data.corpus.writer import write_corpus
from fastbert.data.settings import PrepareSettings, ReadSettings
from fastbert.data.tokenizer import (
    SPECIAL_TOKENS,
    is_cased,
    load_tokenizer,
    marks_segments,
    prose_definition,
    train_vocabulary,
    trained_tokenizer,
)
from fastbert.errors import require
from fastbert.files import lock, remove_drafts, user_path, write_json
from fastbert.iterators import chunks
from fastbert.progress import Bar
from fastbert.tables.read.sources import warn_of_unknown

log = logging.getLogger(__name__)

GROUP_BYTES = 1 << 20
VOCABULARY_SAMPLE_CHARACTERS = 100_000_000
POLL_SECONDS = 0.2
START_SECONDS = 600


def prepare(settings: PrepareSettings) -> dict[str, Any] | None:
    """What was made. Under a launcher only the first rank returns it."""
    preparation = Preparation(settings)
    if (manifest := preparation.run()) is None:
        return None
    tokenizer = preparation.tokenizer
    warn_of_unknown(manifest.unknown_tokens, manifest.tokens, preparation.describe_files())
    if (fault := manifest.pairing_fault()) and marks_segments(tokenizer):
        log.warning("Warning: %s", fault)
    counts = ("documents", "sentences", "tokens", "unknown_tokens", "heldout_documents", "heldout_tokens")
    return {
        "corpus": str(preparation.output),
        "text": preparation.describe_files(),
        **{name: getattr(manifest, name) for name in counts},
        "vocab_size": len(tokenizer),
        "cased": is_cased(tokenizer),
        "unknown_token": tokenizer.unk_token,
        "fingerprint": manifest.fingerprint,
    }


@dataclass
class FileGroup:
    """A run of files that one rank tokenizes. Groups do not depend on the number of ranks."""

    files: list[Prose]
    receipt: Path
    """Holds the number of parts, once the files have been read to their end."""

    def part(self, number: int) -> Path:
        return self.receipt.with_suffix(f".{number}.npz")

    def parts(self) -> list[Path]:
        return [self.part(number) for number in range(int(self.receipt.read_text()))]

    def is_tokenized(self) -> bool:
        return self.receipt.exists() and all(part.exists() for part in self.parts())


def cores_a_rank(group_count: int) -> int:
    """This machine's cores, divided among its ranks that have work."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    local_ranks = int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return -(-cores // min(local_ranks, group_count))


class Preparation:
    tokenizer: PreTrainedTokenizerBase

    def __init__(self, settings: PrepareSettings) -> None:
        self.settings = settings
        self.rank, self.ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        self.output = user_path(settings.output)
        self.work = self.output / WORK_FOLDER
        self.files = find_prose(settings.text, settings, self.output)

    def run(self) -> Manifest | None:
        """Only the first rank returns the manifest."""
        if self.rank == 0:
            self.require_free_output()
        given = self.settings.tokenizer
        tokenizer = load_tokenizer(given, self.settings.cased) if given else None
        with ExitStack() as stack:
            if self.rank == 0:
                self.claim_output(stack)
                write_json(self.work_file(self.files, "started"), True)
            elif not self.wait_for(self.work_file(self.files, "started"), START_SECONDS):
                return None
            if tokenizer is None and (tokenizer := self.trained_tokenizer()) is None:
                return None
            self.tokenizer = tokenizer
            groups = self.tokenize()
            if self.rank != 0:
                return None
            manifest = write_corpus(self.output, self.finished_parts(groups), tokenizer, self.describe_files())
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
        stack.enter_context(lock(self.work / "lock", f"another `fastbert prepare` is writing {self.output}"))
        self.require_free_output()
        remove_drafts(self.output)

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

    def work_file(self, files: Sequence[Prose], *inputs: object) -> Path:
        reading = [getattr(self.settings, field.name) for field in fields(ReadSettings)]
        recipe = ascii([VERSION, parts.PART_CHARACTERS, [file.state for file in files], reading, inputs])
        return self.work / f"{hashlib.sha256(recipe.encode()).hexdigest()[:32]}.json"

    def trained_tokenizer(self) -> PreTrainedTokenizerBase | None:
        size, cased = self.settings.vocab_size or 0, bool(self.settings.cased)
        saved = self.work_file(self.files, size, cased)
        if self.rank == 0 and not saved.exists():
            tokens = train_vocabulary(self.sample_text, size, cased)
            require(len(tokens) > len(SPECIAL_TOKENS), f"found no text in {self.describe_files()}")
            write_json(saved, tokens)
        return trained_tokenizer(json.loads(saved.read_bytes()), cased) if self.wait_for(saved) else None

    def sample_text(self) -> Iterator[str]:
        """The start of every file, in proportion to its size: all of it, unless the corpus is large."""
        characters_a_byte = VOCABULARY_SAMPLE_CHARACTERS / max(sum(file.size for file in self.files), 1)
        allowance = 0.0
        for file in self.files:
            allowance += file.size * characters_a_byte
            for paragraph in file.paragraphs():
                if allowance <= 0:
                    break
                allowance -= len(paragraph)
                yield paragraph

    def tokenize(self) -> list[FileGroup]:
        """Writes this rank's missing parts, and returns the groups of all ranks."""
        definition = prose_definition(self.tokenizer)
        tokenizer_hash = hashlib.sha256(definition.encode()).hexdigest()
        grouped = chunks(self.files, lambda file: file.size, GROUP_BYTES)
        groups = [FileGroup(files, self.work_file(files, tokenizer_hash)) for files in grouped]
        mine = groups[self.rank :: self.ranks]
        if any(group.part(0).exists() for group in mine):
            log.info("Picking up from an earlier run")
        unfinished = [] if self.is_finished() else [group for group in mine if not group.is_tokenized()]
        workers = self.settings.workers or cores_a_rank(len(groups))
        parts.write_parts(self.missing_parts(unfinished), definition, workers)
        return groups

    def missing_parts(self, groups: list[FileGroup]) -> Iterator[tuple[Path, parts.Part]]:
        files = [file for group in groups for file in group.files]
        total = None if any(file.is_packed for file in files) else sum(file.size for file in files)
        with self.progress(f"Tokenizing {self.describe_files()}", total=total, unit="B", unit_scale=True) as bar:
            for group in groups:
                paragraphs = chain.from_iterable(file.paragraphs(report=True) for file in group.files)
                count = 0
                for count, part in enumerate(parts.cut_into_parts(paragraphs), 1):
                    if not group.part(count - 1).exists():
                        yield group.part(count - 1), part
                    bar.update(len("\n".join(part.paragraphs).encode()))
                write_json(group.receipt, count)
            bar.total = bar.n  # Markup and line ends were not counted.

    def finished_parts(self, groups: list[FileGroup]) -> Iterator[Path]:
        if self.ranks > 1:
            log.info("Waiting for the parts of %d ranks (WORLD_SIZE)", self.ranks)
        for group in self.progress("Joining", iterable=groups):
            self.wait_for(group.receipt)
            yield from filter(self.wait_for, group.parts())

    def progress(self, label: str, **options: Any) -> Bar:
        shown = self.rank == 0 and log.isEnabledFor(logging.INFO)
        return Bar(desc=label, disable=not shown, delay=1, **options)

    def describe_files(self) -> str:
        if len(self.files) == 1:
            return f"{self.files[0].name} (read as {self.files[0].layout})"
        counts = Counter(file.layout for file in self.files)
        return f"{len(self.files):,} files (read {', '.join(f'{n:,} as {name}' for name, n in counts.items())})"
