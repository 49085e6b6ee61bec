"""A part is a few megabytes of paragraphs, tokenized by one worker into one file of the unfinished corpus.

Workers run this module. Those of `multiprocessing` would run the caller's script again, or copy its threads' locks.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastbert.data.corpus.encoder import Encoder
from fastbert.data.corpus.heldout import TextHash
from fastbert.data.ragged import cumulative
from fastbert.errors import InputError
from fastbert.files import write_whole
from fastbert.iterators import ahead, chunks

PART_CHARACTERS = 2_000_000
WORKER = "from fastbert.data.corpus.parts import serve; serve()"


class Part(NamedTuple):
    paragraphs: list[str]
    """With an empty one wherever a document ends."""
    follows: bool
    """Whether its first paragraph goes on the document of the part before."""


def cut_into_parts(paragraphs: Iterable[str]) -> Iterator[Part]:
    """A document may run on from one part into the next, so no document is too long for memory."""
    follows = False
    for chunk in chunks(paragraphs, lambda paragraph: len(paragraph) + 1, PART_CHARACTERS):
        yield Part(chunk, follows)
        follows = bool(chunk[-1])


def write_part(path: Path, part: Part, encoder: Encoder) -> None:
    paragraphs = part.paragraphs
    is_text = np.array([part.follows, *map(bool, paragraphs)])
    encoded = encoder.encode(list(filter(None, paragraphs)), is_text[:-1][is_text[1:]].tolist())
    breaks = np.flatnonzero(~is_text[1:])
    cu_sentences = cumulative(encoded.sentence_lengths)
    documents = cu_sentences[cumulative(encoded.sentence_counts)[breaks - np.arange(len(breaks))]]
    # The first and the last may be only a piece of a document.
    hashes = [TextHash.of("".join(paragraphs[start:end])) for start, end in pairwise([0, *breaks.tolist(), None])]
    with write_whole(path) as stream:
        np.savez(
            stream,
            ids=encoded.ids,
            continues=np.packbits(encoded.continues),
            sentences=cu_sentences,
            documents=documents,
            hashes=np.array(hashes, np.int64),
        )


def write_parts(parts: Iterator[tuple[Path, Part]], definition: str, workers: int) -> None:
    """Writes the parts on several processes, reading only a little ahead of them."""
    first = list(islice(parts, 2))
    if len(first) < 2:
        for path, part in first:
            write_part(path, part, Encoder(definition))
        return
    own = threading.local()

    def hand_over(request: tuple[Path, Part]) -> None:
        if not hasattr(own, "worker"):
            own.worker = _start_worker(processes)
            _ask(own.worker, definition)
        _ask(own.worker, request)

    with ExitStack() as processes:
        list(ahead(hand_over, chain(first, parts), workers))


def _start_worker(processes: ExitStack) -> subprocess.Popen:
    """In a session of its own, so that Ctrl-C reaches the parent alone."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "TOKENIZERS_PARALLELISM": "false"}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    worker = subprocess.Popen([sys.executable, "-P", "-c", WORKER], env=environment, start_new_session=True, **pipes)
    processes.callback(worker.communicate)
    return worker


def _ask(worker: Any, request: object) -> None:
    try:
        pickle.dump(request, worker.stdin)
        worker.stdin.flush()
        error = pickle.load(worker.stdout)
    except (EOFError, BrokenPipeError):
        raise InputError("a worker died, perhaps for lack of memory: run again with fewer --workers") from None
    if error:
        raise InputError(error)


def serve() -> None:
    """A worker's life. It ends when its input does, so it never outlives a parent that was killed."""
    requests, replies = sys.stdin.buffer, open(os.dup(1), "wb", buffering=0)  # noqa: SIM115
    os.dup2(2, 1)  # What a library prints must not be taken for a reply.
    with suppress(EOFError, pickle.UnpicklingError, BrokenPipeError):
        encoder = Encoder(pickle.load(requests))
        pickle.dump(None, replies)
        while request := pickle.load(requests):
            try:
                write_part(*request, encoder)  # type: ignore[call-arg]
            except InputError as error:
                pickle.dump(str(error), replies)
            else:
                pickle.dump(None, replies)
