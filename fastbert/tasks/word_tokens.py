"""The tokens of sentences to tag. As in transformers, raw text is tokenized whole, and a list word by word."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding

from fastbert.data.examples import Examples
from fastbert.data.inputs import Segments, Splitter, window_starts
from fastbert.data.ragged import cumulative
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.labelled.tagged import Sentence
from fastbert.tables.read.cells import HAN

# Chinese, Japanese and Thai, with their punctuation.
NEEDS_NO_SPACE = f"[{HAN}\u3001-\u30ff\u0e01-\u0e5b\uff01-\uff0f\uff1a-\uff20]"


class Tokenized(NamedTuple):
    sentence: Sentence
    ids: list[int]
    firsts: list[int]
    """Each word's first token."""


class WordSplitter:
    def __init__(self, splitter: Splitter, source: TaskSource, tags: Sequence[str]) -> None:
        self.splitter, self.source, self.tags = splitter, source, set(tags)
        # BPE's Ġ and Unigram's ▁ stand for the space before a word. WordPiece has no such token.
        pieces = splitter.backend.pre_tokenizer.pre_tokenize_str("a b") if splitter.backend.pre_tokenizer else [" b"]
        self.space_id = splitter.backend.token_to_id(pieces[-1][0][:-1])

    def tokenize(self, sentences: Sequence[Sentence]) -> Iterator[Tokenized]:
        splitter = self.splitter
        distinct = list({word for sentence in sentences if not sentence.raw for word in sentence.words})
        bare, spaced = splitter.ids(["a", " a"])
        found = splitter.ids(" " * (bare != spaced) + word for word in distinct)
        # A word of control characters has no tokens, yet needs a tag.
        tokens = {word: ids or [splitter.unknown_id] for word, ids in zip(distinct, found, strict=True)}
        encodings = splitter.encodings(sentence.text for sentence in sentences if sentence.raw)
        for sentence in sentences:
            if sentence.raw:
                yield self._aligned(sentence, next(encodings))
            else:
                firsts = cumulative(np.array([len(tokens[word]) for word in sentence.words]))[:-1].tolist()
                yield Tokenized(sentence, [token for word in sentence.words for token in tokens[word]], firsts)

    def running_texts(self, sentences: Sequence[Sentence]) -> Iterator[Sentence]:
        """Word by word, Chinese gets a space token before each word. Served as text it gets none, and other pieces."""
        for sentence in sentences if self.space_id is not None else ():
            if not sentence.raw and re.search(f"{NEEDS_NO_SPACE} {NEEDS_NO_SPACE}", " ".join(sentence.words)):
                words = ["".join(word.split()) for word in sentence.words]
                text = re.sub(f"(?<={NEEDS_NO_SPACE}) | (?={NEEDS_NO_SPACE})", "", " ".join(words))
                yield sentence._replace(words=words, text=text, raw=True)

    def _groups(self, characters: list[tuple[int, int]], encoding: Encoding) -> list[tuple[slice, range]]:
        """Runs of words that share tokens, with those tokens. A word that has none is left out."""
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        # A space that is a token of its own is the first token of the word after it.
        ids, word_ids = np.array(encoding.ids), np.array(encoding.word_ids)
        spaces = np.flatnonzero((ids[:-1] == self.space_id) & (np.diff(word_ids) == 0))
        ends[spaces] = ends[spaces + 1]
        word_starts, word_ends = np.array(characters, np.int64).reshape(-1, 2).T
        firsts, stops = np.searchsorted(ends, word_starts, "right"), np.searchsorted(starts, word_ends)
        groups: list[tuple[slice, range]] = []
        for word, (first, stop) in enumerate(zip(firsts.tolist(), stops.tolist(), strict=True)):
            if groups and first < groups[-1][1].stop:
                words, tokens = groups.pop()
                groups.append((slice(words.start, word + 1), range(tokens.start, stop)))
            elif first < stop:
                groups.append((slice(word, word + 1), range(first, stop)))
        return groups

    def _aligned(self, sentence: Sentence, encoding: Encoding) -> Tokenized:
        """Words that share a token become one, with the first of their tags that is not O."""
        characters, words, tags = sentence.characters(), [], []
        firsts: list[int] = []
        for group, tokens in self._groups(characters, encoding):
            word = sentence.text[characters[group.start][0] : characters[group.stop - 1][1]]
            tag = next((tag for tag in sentence.tags[group] if tag != "O"), "O")
            inside = re.sub("^B-", "I-", tag)
            if sentence.spans and sentence.tags[group] != [tag] + [inside] * (group.stop - group.start - 1):
                self.source.note("tokens that cross an entity's edge, and are tagged whole", sentence.where)
            # With no spaces to find words by, transformers' pipeline reads every token, so training tags each.
            tags_each = self.source.training and inside in self.tags and re.match(NEEDS_NO_SPACE, word)
            later = len(tokens) - 1 if tags_each else 0
            words += [word] + [""] * later
            tags += [tag] + [inside] * later
            firsts += tokens[: 1 + later]
        return Tokenized(sentence._replace(words=words, tags=tags), encoding.ids, firsts)


def word_examples(records: Sequence[Sentence], source: TaskSource, splitter: Splitter, tags: Sequence[str]) -> Examples:
    """An example is a window of a sentence. A word's first token is read in the window whose middle is nearest."""
    room, shift, words = splitter.room(1), splitter.specials_before(0, 1), WordSplitter(splitter, source, tags)
    sentences: list[Sentence] = []
    read: list[np.ndarray] = []

    def windows() -> Iterator[Segments]:
        for sentence, ids, firsts in words.tokenize(
            [*records, *words.running_texts(records if source.training else ())]
        ):
            sentences.append(sentence)
            starts = np.array(window_starts(len(ids), room, source.options.stride))
            borders = np.searchsorted(firsts, (starts[:-1] + starts[1:] + room) // 2)
            for start, own in zip(starts, np.split(np.array(firsts, np.int64), borders), strict=True):
                read.append(own - start + shift)
                yield [ids[start : start + room]]

    inputs = splitter.inputs(windows())
    is_read = np.zeros(len(inputs.ids), bool)
    is_read[np.concatenate(read) + inputs.cu_seqlens[:-1].repeat(list(map(len, read)))] = True
    return Examples(records, source, inputs, is_read, sentences=sentences)
