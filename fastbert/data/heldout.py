"""Sets about a tenth of a training file aside, to score on, and tells which rows a model has been trained on.

A row's key is a hash of its text, or of its query, and the lowest tenth of all keys is held out. So a row keeps its
side as the file grows, whatever the order.
"""

import hashlib
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

KEY_BYTES = 6
TENTH = 256**KEY_BYTES // 10
# A label with this many different texts is always scored.
FEW = 5
# A group with more of the rows than this is too much for training to lose.
GIANT_SHARE = 0.25
KEPT_SLOTS = 1536
# Data is known again if this many standard deviations more of its keys match a sketch than chance gives.
BEYOND_CHANCE = 4
NOT_LETTERS = re.compile(r"[\W_]+")
QUERY = re.compile("query|question", re.IGNORECASE)


def plain(text: str) -> str:
    """The same for copies that differ in letter case, accents, spacing or punctuation."""
    return NOT_LETTERS.sub("", unicodedata.normalize("NFKD", text).casefold()) or text.strip()


def query_column(rows: Sequence[Sequence[str]], names: Sequence[str] = ()) -> int:
    """Of plain pairs: the first, unless it is the same throughout, or the second is plainly the query."""
    pairs = {tuple(row) for row in rows}
    if any(len(pair) < 2 for pair in pairs):
        return 0
    firsts, seconds = len({pair[0] for pair in pairs}), len({pair[1:] for pair in pairs})
    named = [bool(QUERY.search(name)) for name in names]
    if firsts > 1 and sorted(named) == [False, True]:
        return named.index(True)
    return int(firsts == 1 or (firsts > 0.98 * len(pairs) and 2 * FEW <= seconds <= firsts / 2))


def row_keys(rows: Sequence[Sequence[str]], column: int) -> list[int]:
    """Of plain texts. A pair that also occurs the other way round joins the rows of both its texts."""
    pairs, joined = {tuple(row) for row in rows if len(row) == 2}, dict[str, str]()

    def leader(text: str) -> str:
        while text in joined:
            joined[text] = joined.get(joined[text], joined[text])
            text = joined[text]
        return text

    for pair in pairs:
        if pair[::-1] in pairs and len(leaders := sorted(set(map(leader, pair)))) == 2:
            joined[leaders[1]] = leaders[0]
    queries = (leader("\n".join(sorted(row[1:])) if column else row[0]) for row in rows)
    return [int.from_bytes(_digest(query)[:KEY_BYTES]) for query in queries]


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()


def heldout_rows(keys: Sequence[int], labels: Sequence[Collection[str]]) -> set[int]:
    """Every label stays in training. One that the tenth misses gives its lowest key, which growth can only lower."""
    groups, group_labels = defaultdict(list), defaultdict[int, set[str | None]](lambda: {None})
    for row, key in enumerate(keys):
        groups[key].append(row)
        group_labels[key].update(labels[row])
    left = Counter(label for own in group_labels.values() for label in own)
    unscored = {label for label, count in left.items() if count >= FEW}
    giants = {key for key, rows in groups.items() if len(rows) > GIANT_SHARE * len(keys)}
    held: set[int] = set()
    for key in sorted(groups, key=lambda key: (key in giants, key)):
        own = group_labels[key]
        wanted = not held or (key not in giants and (key < TENTH or not own.isdisjoint(unscored)))
        if wanted and all(left[label] > 1 for label in own):
            held.update(groups[key])
            left.subtract(own)
            unscored -= own
    return held


def data_digest(keys: Sequence[int], labels: Sequence[Collection[str]]) -> str:
    """The same for the same rows in any order and any kind of file."""
    return _digest(ascii(sorted(zip(keys, map(sorted, labels), strict=True)))).hex()


class Sketch(NamedTuple):
    """A Bloom filter that is crowded on purpose: about a fifth of all texts match it, so a match confirms no guess."""

    slots: int
    """A power of two, so that sketches of nearly the same rows agree, and say no more together than alone."""
    marks: int
    """A bit for each of the first KEPT_SLOTS. Of a key whose slot is beyond them, nothing is known."""

    @classmethod
    def of(cls, keys: Collection[int]) -> "Sketch":
        slots = 1 << (3 * len(keys)).bit_length()
        return cls(slots, sum(1 << slot for slot in {key % slots for key in keys} if slot < KEPT_SLOTS))

    def __str__(self) -> str:
        return f"{self.slots:x}:{self.marks:x}"

    @classmethod
    def parse(cls, text: str) -> "Sketch":
        slots, marks = (int(part, 16) for part in text.split(":"))
        return cls(max(slots, 1), marks)

    @property
    def chance(self) -> float:
        return self.marks.bit_count() / min(self.slots, KEPT_SLOTS)

    def covers(self, key: int) -> bool:
        return key % self.slots < KEPT_SLOTS

    def rules_out(self, key: int) -> bool:
        return self.covers(key) and not self.marks >> key % self.slots & 1


class Trained(NamedTuple):
    """Which data a model was trained on, and how it was split. Its size is bounded, and it confirms no single row."""

    data: str
    split: str
    column: int
    tenth: Sketch
    """Of the keys that were trained on although they are of the lowest tenth. After a split there are few or none."""
    rest: Sketch

    @classmethod
    def on(cls, keys: Iterable[int], data: str, split: str, column: int) -> "Trained":
        keys = set(keys)
        tenth = {key for key in keys if key < TENTH}
        return cls(data, split, column, Sketch.of(tenth), Sketch.of(keys - tenth))

    def stored(self) -> dict[str, str | int]:
        return self._asdict() | {"tenth": str(self.tenth), "rest": str(self.rest)}

    @classmethod
    def load(cls, stored: dict[str, str]) -> "Trained":
        tenth, rest = Sketch.parse(stored["tenth"]), Sketch.parse(stored["rest"])
        return cls(stored["data"], stored["split"], int(stored["column"]), tenth, rest)

    def seen(self, keys: Iterable[int], data: str | None = None) -> set[int]:
        """If the keys or their `data` digest show them to be of the same data, all that it cannot rule out."""
        sketches = {key: self.tenth if key < TENTH else self.rest for key in keys}
        possible = {key for key, sketch in sketches.items() if not sketch.rules_out(key)}
        chances = {key: sketch.chance for key, sketch in sketches.items() if sketch.covers(key)}
        excess = sum((key in possible) - chance for key, chance in chances.items())
        deviation = math.sqrt(sum(chance * (1 - chance) for chance in chances.values()))
        return possible if data == self.data or excess > BEYOND_CHANCE * deviation else set()
