"""Small corpora for the tests."""

import hashlib
import json
import random
from dataclasses import dataclass

import numpy as np

from fastbert.data.corpus import prepare as preparing
from fastbert.data.corpus.stored import Corpus
from fastbert.data.settings import PrepareSettings
from fastbert.data.tokenizer import SPECIAL_TOKENS

_, UNK, CLS, SEP, MASK = range(5)
FIRST_ID = len(SPECIAL_TOKENS)
LETTERS = [*"abcdefghijklmnopqrstuvwxyz0123456789"]
SPELLING = [*LETTERS, *(f"##{letter}" for letter in LETTERS), *".,[]"]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def vocabulary(folder, tokens=SPELLING):
    return str(write(folder / "vocab.txt", "\n".join([*SPECIAL_TOKENS, *tokens]) + "\n").parent)


def settings(output, *text, **options):
    if "vocab_size" not in options and "tokenizer" not in options:
        options["tokenizer"] = vocabulary(output.parent / "spelling")
    return PrepareSettings(text=list(map(str, text)), output=str(output), **options)


def prepare(output, *text, **options):
    preparing.prepare(settings(output, *text, **options))
    return Corpus.open(output)


def prose(documents=12, seed=0):
    draw = random.Random(seed)

    def sentence():
        return " ".join("".join(draw.choices("abcdefgh", k=draw.randint(2, 5))) for _ in range(5)).capitalize() + "."

    return "\n\n".join("\n".join(sentence() for _ in range(draw.randint(2, 9))) for _ in range(documents)) + "\n"


def ids_of(corpus):
    return corpus.tokens.values & (corpus.word_bit - 1)


def texts_of(documents):
    starts, ends = documents.extents(np.arange(documents.count))
    ids, decode = ids_of(documents.corpus), documents.corpus.tokenizer.decode
    return sorted(decode(ids[start:end]) for start, end in zip(starts, ends, strict=True))


def as_version_1(corpus):
    """The same arrays, with no checksums, and the fingerprint that version 1 gave them."""
    manifest = json.loads((corpus.path / "corpus.json").read_text())
    del manifest["crc32"], manifest["heldout_by_rule"]
    hashed = [json.dumps([sorted(corpus.tokenizer.get_vocab().items()), False]).encode()]
    hashed += [(corpus.path / f"{name}.bin").read_bytes() for name in ("tokens", "sentences", "documents")]
    fingerprint = hashlib.sha256(b"".join(hashlib.sha256(data).digest() for data in hashed)).hexdigest()
    write(corpus.path / "corpus.json", json.dumps(manifest | {"version": 1, "fingerprint": fingerprint}))
    (corpus.path / "checksums.bin").unlink()
    return Corpus.open(corpus.path)


@dataclass
class Numbered:
    """A corpus in which no token occurs twice, so that an id tells its document, sentence and word."""

    corpus: Corpus
    document: np.ndarray
    sentence: np.ndarray
    word: np.ndarray


def numbered(folder, documents):
    """`documents` lists, for each sentence of each document, the number of pieces of each word."""
    tokens, origins, text = [], [(-1, -1, -1)] * FIRST_ID, ""
    for document, sentences in enumerate(documents):
        for words in sentences:
            sentence = len(tokens)
            for pieces in words:
                names = [f"t{len(tokens) + piece:05}" for piece in range(pieces)]
                origins += [(document, sentence, len(tokens))] * pieces
                tokens += [names[0], *(f"##{name}" for name in names[1:])]
                text += "".join(names) + " "
            text += "\n"
        text += "\n"
    source = write(folder / "text.txt", text)
    return Numbered(prepare(folder / "corpus", source, tokenizer=vocabulary(folder, tokens)), *np.array(origins).T)


def rows_of(examples):
    """Each row's ids before masking, its segment ids, and which of its tokens are to be predicted."""
    ids = examples.input_ids.copy()
    ids[examples.label_rows] = examples.labels
    chosen = np.isin(np.arange(len(ids)), examples.label_rows)
    cuts = examples.lengths.cumsum()[:-1]
    return list(zip(*(np.split(array, cuts) for array in (ids, examples.token_type_ids, chosen)), strict=True))
