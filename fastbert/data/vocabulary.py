"""Trains a WordPiece vocabulary that is the same on every run."""

import logging
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.trainers import WordPieceTrainer

from fastbert.data.read.prose import file_format, read_paragraphs
from fastbert.data.settings import ReadSettings
from fastbert.data.tokenizer import SPECIAL_TOKENS, bert_tokenizer
from fastbert.errors import require

log = logging.getLogger(__name__)

SAMPLE_CHARACTERS = 100_000_000
CHARACTER_COVERAGE = 0.9995


def train_vocabulary(files: Sequence[Path], settings: ReadSettings, size: int, cased: bool) -> list[str]:
    tokenizer = bert_tokenizer(SPECIAL_TOKENS, cased).backend_tokenizer
    alphabet = choose_alphabet(tokenizer, sample_text(files, settings), size - len(SPECIAL_TOKENS))
    require(alphabet, f"found no text in {files[0]}" + (" or the other files" if files[1:] else ""))
    log.info("Training a vocabulary of %s tokens", f"{size:,}")
    characters = [piece for piece in alphabet if len(piece) == 1]
    trainer = WordPieceTrainer(
        vocab_size=size,
        # The trainer breaks ties by id, and numbers "##" pieces in hash order unless it is handed them first.
        special_tokens=SPECIAL_TOKENS + alphabet,
        initial_alphabet=characters,
        limit_alphabet=len(characters),
        show_progress=sys.stderr.isatty(),
    )
    tokenizer.train_from_iterator(sample_text(files, settings), trainer)
    numbers = tokenizer.get_vocab(with_added_tokens=False)
    return sorted(numbers, key=numbers.get)


def sample_text(files: Sequence[Path], settings: ReadSettings) -> Iterator[str]:
    """The start of every file, in proportion to its size: all of it, unless the corpus is large."""
    sizes = [file.stat().st_size for file in files]
    characters_a_byte = SAMPLE_CHARACTERS / max(sum(sizes), 1)
    allowance = 0.0
    for file, size in zip(files, sizes, strict=True):
        allowance += size * characters_a_byte
        for paragraph in read_paragraphs(file, file_format(file, settings), settings):
            if allowance <= 0:
                break
            allowance -= len(paragraph)
            yield paragraph


def choose_alphabet(tokenizer: Tokenizer, texts: Iterator[str], room: int) -> list[str]:
    """The one-character pieces. Rare characters get in only while the alphabet is under a quarter of `room`."""

    def words(text: str) -> list[str]:
        return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(text))]

    written: Counter[str] = Counter()
    for text in texts:
        written.update(text)
    counts: Counter[str] = Counter()
    for character, count in written.items():
        for normalized in "".join(words(character)):
            counts[normalized] += count

    alphabet: list[str] = []
    uncovered = CHARACTER_COVERAGE * counts.total()
    for character in sorted(counts, key=lambda character: (-counts[character], character)):
        joins_words = len(words(f"a{character}")) == 1
        pieces = [character, f"##{character}"] if joins_words else [character]
        if len(alphabet) + len(pieces) > (room if uncovered > 0 else room // 4):
            break
        alphabet += pieces
        uncovered -= counts[character]
    return sorted(alphabet)
