"""Joins tokenized parts into the files of a corpus."""

import hashlib
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from transformers import PreTrainedTokenizerBase

from fastbert.data.corpus import heldout, stored
from fastbert.data.corpus.heldout import FEWEST_DOCUMENTS_A_SPLIT, TextHash
from fastbert.data.corpus.stored import INT64, WORK_FOLDER, Manifest, word_bit
from fastbert.data.tokenizer import is_cased
from fastbert.errors import InputError, require
from fastbert.files import write_folder, write_json, write_whole

BLOCK_DOCUMENTS = 1 << 20
HELDOUT_BIT = 1 << 62


class Column:
    """One array of the corpus, written and hashed piece by piece."""

    def __init__(self, stream: IO[bytes], dtype: np.dtype) -> None:
        self.stream, self.dtype = stream, dtype
        self.digest = hashlib.sha256()
        self.count = 0
        self.last = 0

    def append(self, values: np.ndarray) -> None:
        data = values.astype(self.dtype).tobytes()
        self.stream.write(data)
        self.digest.update(data)
        self.count += len(values)

    def append_ends(self, ends: np.ndarray) -> np.ndarray:
        """Leaves out repeats, which are sentences or documents with no tokens. Returns which it kept."""
        kept = np.diff(ends, prepend=self.last) > 0
        self.last = ends.max(initial=self.last)
        self.append(ends[kept])
        return kept


class Joiner:
    def __init__(self, folder: Path, tokenizer: PreTrainedTokenizerBase, files: ExitStack) -> None:
        def column(path: Path, dtype: np.dtype = INT64) -> Column:
            return Column(files.enter_context(write_whole(path)), dtype)

        self.token_bytes = 2 if max(tokenizer.get_vocab().values()) < word_bit(2) else 4
        self.tokens = column(folder / "tokens.bin", np.dtype(f"<u{self.token_bytes}"))
        self.sentences = column(folder / "sentences.bin")
        self.documents = column(folder / "documents.bin")
        self.hashes = column(folder / WORK_FOLDER / "hashes.bin")
        for starts in self.sentences, self.documents:
            starts.append(np.zeros(1))
        self.open_document = TextHash()
        self.unknown_id, self.unknown_count = tokenizer.unk_token_id, 0

    def add(self, path: Path) -> None:
        try:
            with np.load(path) as arrays:
                part = dict(arrays)
        except (zipfile.BadZipFile, ValueError, EOFError) as error:
            raise InputError(f"{path} is damaged: delete {path.parent} and run this again") from error
        ids, base, hashes = part["ids"], self.tokens.count, part["hashes"]
        continues = np.unpackbits(part["continues"], count=len(ids)).astype(self.tokens.dtype)
        self.tokens.append(ids + continues * word_bit(self.token_bytes))
        self.sentences.append_ends(base + part["sentences"])
        hashes[0] = self.open_document.then(TextHash(*hashes[0].tolist()))
        self.hashes.append(hashes[:-1, 0][self.documents.append_ends(base + part["documents"])])
        self.open_document = TextHash(*hashes[-1].tolist())
        self.unknown_count += int(np.count_nonzero(ids == self.unknown_id))

    def end_last_document(self) -> None:
        kept = self.documents.append_ends(np.array([self.tokens.count]))
        self.hashes.append(np.array([self.open_document.value])[kept])


def write_corpus(folder: Path, parts: Iterable[Path], tokenizer: PreTrainedTokenizerBase, source: str) -> Manifest:
    """The manifest is written last: a folder without one is not a corpus. `source` names the text in messages."""
    with ExitStack() as files:
        joiner = Joiner(folder, tokenizer, files)
        for part in parts:
            joiner.add(part)
        joiner.end_last_document()
        _require_documents(joiner.hashes.count, source)
    exceptions = heldout.exceptions(partial(_document_blocks, folder), joiner.tokens.count)
    groups = _write_order(folder, exceptions)
    digests = [column.digest.digest() for column in (joiner.tokens, joiner.sentences, joiner.documents)]
    for name in "order.bin", "groups.bin":
        with (folder / name).open("rb") as stream:
            digests.append(hashlib.file_digest(stream, "sha256").digest())
    _write_checksums(folder)
    small_files = ["groups.bin", "checksums.bin", *_save_tokenizer(folder, tokenizer)]
    manifest = Manifest(
        fingerprint=stored.fingerprint(tokenizer.get_vocab(), is_cased(tokenizer), digests),
        token_bytes=joiner.token_bytes,
        tokens=joiner.tokens.count,
        unknown_tokens=joiner.unknown_count,
        sentences=joiner.sentences.count - 1,
        documents=joiner.documents.count - 1,
        groups=len(groups),
        heldout_documents=int(groups[:, 0] @ groups[:, 2]),
        heldout_tokens=int(groups.prod(axis=1).sum()),
        heldout_by_rule=not len(exceptions),
        crc32={name: zlib.crc32((folder / name).read_bytes()) for name in small_files},
    )
    write_json(folder / stored.MANIFEST, asdict(manifest))
    return manifest


def _require_documents(count: int, source: str) -> None:
    fewest = 2 * FEWEST_DOCUMENTS_A_SPLIT
    require(count, f"found no text in {source}")
    require(
        count >= fewest,
        f"found {'one document' if count == 1 else f'{count} documents'} in {source}, but next-sentence prediction "
        f"and the held-out part need at least {fewest}: pass --documents 20 to start one every 20 paragraphs, "
        "or --documents paragraph if each line or paragraph stands alone",
    )


def _document_blocks(folder: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The documents' lengths and hashes."""
    hashes = folder / WORK_FOLDER / "hashes.bin"
    for offset in range(0, hashes.stat().st_size, BLOCK_DOCUMENTS * INT64.itemsize):
        starts = np.fromfile(folder / "documents.bin", INT64, BLOCK_DOCUMENTS + 1, offset=offset)
        yield np.diff(starts), np.fromfile(hashes, INT64, BLOCK_DOCUMENTS, offset=offset)


def _write_order(folder: Path, exceptions: np.ndarray) -> np.ndarray:
    """Lists the documents by split and length in order.bin, by a counting sort. Returns the rows of groups.bin.

    Documents of one length give equally many examples at any `seq_len`. So a run numbers its examples from the small
    table of groups, and never reads an entry for each document.
    """

    def blocks() -> Iterator[tuple[np.ndarray, list[int], list[int]]]:
        for block, (lengths, hashes) in enumerate(_document_blocks(folder)):
            numbers = block * BLOCK_DOCUMENTS + np.arange(len(lengths))
            keys = lengths + heldout.is_heldout(numbers, hashes, exceptions) * HELDOUT_BIT
            distinct, counts = np.unique(keys, return_counts=True)
            yield numbers[np.argsort(keys, kind="stable")].astype(INT64), distinct.tolist(), counts.tolist()

    sizes: Counter[int] = Counter()
    for _, keys, counts in blocks():
        sizes.update(dict(zip(keys, counts, strict=True)))
    groups = np.array([(*divmod(key, HELDOUT_BIT), sizes[key]) for key in sorted(sizes)], INT64)
    next_free = dict(zip(sorted(sizes), (groups[:, 2].cumsum() - groups[:, 2]).tolist(), strict=True))
    with write_whole(folder / "order.bin") as stream:
        for numbers, keys, counts in blocks():
            for key, members in zip(keys, np.split(numbers, np.cumsum(counts)[:-1]), strict=True):
                stream.seek(next_free[key] * INT64.itemsize)
                stream.write(members.tobytes())
                next_free[key] += len(members)
    with write_whole(folder / "groups.bin") as stream:
        stream.write(groups.tobytes())
    return groups


def _write_checksums(folder: Path) -> None:
    with write_whole(folder / "checksums.bin") as checksums:
        for name in stored.ARRAYS:
            with (folder / f"{name}.bin").open("rb") as stream:
                blocks = iter(partial(stream.read, stored.BLOCK_BYTES), b"")
                checksums.write(np.fromiter(map(zlib.crc32, blocks), stored.CRC).tobytes())


def _save_tokenizer(folder: Path, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Returns the names of its files."""
    saved = folder / WORK_FOLDER / "tokenizer"
    write_folder(saved, tokenizer.save_pretrained)
    return [file.replace(folder / file.name).name for file in sorted(saved.iterdir()) if file.is_file()]
