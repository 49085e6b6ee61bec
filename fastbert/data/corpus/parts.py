"""A part is a few megabytes of paragraphs, tokenized by one worker into one file of the unfinished corpus."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

import numpy as np

from fastbert.data.corpus.encoder import Encoder
from fastbert.data.corpus.sentences import split_sentences
from fastbert.data.corpus.words import WordFinder
from fastbert.data.read.lines import BREAK
from fastbert.files import write_whole

PART_CHARACTERS = 2_000_000

Task = tuple[Path, list[str]]


def cut_into_parts(paragraphs: Iterable[str]) -> Iterator[list[str]]:
    """A document may run on from one part into the next, so no document is too long for memory."""
    part: list[str] = []
    characters = 0
    for paragraph in paragraphs:
        part.append(paragraph)
        characters += len(paragraph) + 1
        if characters >= PART_CHARACTERS:
            yield part
            part, characters = [], 0
    if part:
        yield part


@lru_cache(maxsize=1)
def load_tools(definition: str) -> tuple[Encoder, WordFinder]:
    encoder = Encoder(definition)
    return encoder, WordFinder(encoder.tokenizer)


def write_part(path: Path, paragraphs: list[str], definition: str) -> None:
    encoder, words = load_tools(definition)
    sentences: list[str] = []
    first_sentences = []
    for paragraph in paragraphs:
        if paragraph == BREAK:
            first_sentences.append(len(sentences))
        else:
            sentences += split_sentences(paragraph)
    ids, edges = encoder.encode(sentences)
    continues = np.packbits(words.continues_word(ids, edges))
    with write_whole(path) as stream:
        np.savez(stream, ids=ids, continues=continues, sentences=edges, documents=edges[first_sentences])


def write_parts(tasks: Iterator[Task], definition: str, workers: int) -> None:
    """Writes the parts on several processes, reading only a little ahead of them."""
    ahead = list(islice(tasks, 2))
    if len(ahead) < 2:
        for path, paragraphs in ahead:
            write_part(path, paragraphs, definition)
        return
    pending: deque[Future] = deque()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), start_worker) as pool:
        for path, paragraphs in chain(ahead, tasks):
            pending.append(pool.submit(write_part, path, paragraphs, definition))
            if len(pending) > 2 * workers:
                pending.popleft().result()
        for future in pending:
            future.result()


def start_worker() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def exit_with_parent() -> None:
    """A pool's workers would otherwise wait for ever on a parent that was killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
