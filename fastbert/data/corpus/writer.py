"""Joins tokenized parts into the files of a corpus."""

import hashlib
import json
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np
from transformers import PreTrainedTokenizerBase

from fastbert.data.corpus.index import FEWEST_DOCUMENTS_A_SPLIT, choose_heldout, write_index
from fastbert.data.corpus.stored import MANIFEST, OFFSET, WORK_FOLDER, Manifest, word_bit
from fastbert.data.ragged import offsets
from fastbert.data.sampling.hashing import draw
from fastbert.data.tokenizer import is_cased
from fastbert.errors import InputError, require
from fastbert.files import write_whole


class Column:
    """One array of the corpus, written and hashed piece by piece."""

    def __init__(self, stream: IO[bytes], dtype: np.dtype) -> None:
        self.stream, self.dtype = stream, dtype
        self.digest = hashlib.sha256()
        self.count = 0
        self.last = -1

    def append(self, values: np.ndarray) -> None:
        data = values.astype(self.dtype).tobytes()
        self.stream.write(data)
        self.digest.update(data)
        self.count += len(values)

    def append_edges(self, edges: np.ndarray) -> np.ndarray:
        """Leaves out repeats, which are sentences or documents with no tokens. Returns those that it kept."""
        edges = np.unique(edges[edges > self.last])
        self.last = edges.max(initial=self.last)
        self.append(edges)
        return edges


class Joiner:
    def __init__(self, folder: Path, work: Path, tokenizer: PreTrainedTokenizerBase, files: ExitStack) -> None:
        def column(path: Path, dtype: np.dtype = OFFSET) -> Column:
            return Column(files.enter_context(write_whole(path)), dtype)

        vocabulary = sorted(tokenizer.get_vocab().items())
        id_count = max(number for _, number in vocabulary) + 1
        self.token_bytes = 2 if id_count <= word_bit(2) else 4
        self.tokens = column(folder / "tokens.bin", np.dtype(f"<u{self.token_bytes}"))
        self.sentences = column(folder / "sentences.bin")
        self.documents = column(folder / "documents.bin")
        # A running sum of token hashes, noted at each document's edge, hashes documents that span parts.
        self.checksums = column(work / "checksums.bin")
        self.token_hashes = draw(0, np.arange(id_count))
        self.checksum = np.zeros(1, np.int64)
        self.unknown_id, self.unknown_count = tokenizer.unk_token_id, 0
        self.tokenizer_digest = hashlib.sha256(json.dumps([vocabulary, is_cased(tokenizer)]).encode())

    def add(self, path: Path) -> None:
        try:
            with np.load(path) as stored:
                part = dict(stored)
        except (zipfile.BadZipFile, ValueError, EOFError) as error:
            raise InputError(f"{path} is damaged: delete {path.parent} and run this again") from error
        ids, base = part["ids"], self.tokens.count
        continues = np.unpackbits(part["continues"], count=len(ids)).astype(self.tokens.dtype)
        self.tokens.append(ids + continues * word_bit(self.token_bytes))
        self.sentences.append_edges(base + part["sentences"])
        checksums = self.checksum + offsets(self.token_hashes[ids])
        self.checksums.append(checksums[self.documents.append_edges(base + part["documents"]) - base])
        self.checksum = checksums[-1:]
        self.unknown_count += int(np.count_nonzero(ids == self.unknown_id))

    def end_last_document(self) -> None:
        if len(self.documents.append_edges(np.array([self.tokens.count]))):
            self.checksums.append(self.checksum)

    def fingerprint(self) -> str:
        digests = [self.tokenizer_digest, self.tokens.digest, self.sentences.digest, self.documents.digest]
        return hashlib.sha256(b"".join(digest.digest() for digest in digests)).hexdigest()


def write_corpus(folder: Path, parts: Iterable[Path], tokenizer: PreTrainedTokenizerBase, source: str) -> Manifest:
    """The manifest is written last: a folder without one is not a corpus. `source` names the text in messages."""
    work = folder / WORK_FOLDER
    with ExitStack() as files:
        joiner = Joiner(folder, work, tokenizer, files)
        for part in parts:
            joiner.add(part)
        joiner.end_last_document()
        require_documents(joiner.documents.count - 1, source)
    heldout = choose_heldout(folder / "documents.bin", work / "checksums.bin", joiner.tokens.count)
    groups = write_index(folder, heldout)
    tokenizer.save_pretrained(folder)
    manifest = Manifest(
        fingerprint=joiner.fingerprint(),
        token_bytes=joiner.token_bytes,
        tokens=joiner.tokens.count,
        unknown_tokens=joiner.unknown_count,
        sentences=joiner.sentences.count - 1,
        documents=joiner.documents.count - 1,
        groups=len(groups),
        heldout_documents=len(heldout),
        heldout_tokens=int(groups.prod(axis=1).sum()),
    )
    with write_whole(folder / MANIFEST) as stream:
        stream.write(manifest.to_json().encode() + b"\n")
    return manifest


def require_documents(count: int, source: str) -> None:
    fewest = 2 * FEWEST_DOCUMENTS_A_SPLIT
    require(count, f"found no text in {source}")
    require(
        count >= fewest,
        f"found {'one document' if count == 1 else f'{count} documents'} in {source}, but next-sentence prediction "
        f"and the held-out part need at least {fewest}: pass --documents 20 to start one every 20 paragraphs, "
        "or --documents paragraph if each line or paragraph stands alone",
    )
