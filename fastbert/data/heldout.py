"""Sets about a tenth of a training file aside, to score on, and tells which rows a model has been trained on.

A row's key is a hash of its text, or of its query, and the lowest tenth of all keys is held out. So a row keeps its
side as the file grows, whatever the order.
"""

import hashlib
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from textwrap import wrap

# A key's upper half ranks it, and its lower half tells it from others.
HALF_BITS = 24
TENTH = (1 << 2 * HALF_BITS) // 10
# A label with this many different texts is always scored.
FEW = 5
# A group with more of the rows than this is too much for training to lose.
GIANT_SHARE = 0.25
SAMPLED_KEYS = 128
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
    return [int.from_bytes(_digest(query)[: HALF_BITS // 4]) for query in queries]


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


@dataclass(frozen=True)
class Trained:
    """Which data a model was trained on, and how it was split. Its size is fixed, and it holds no text."""

    data: str
    split: str
    column: int
    sample: str
    """The lower halves of the lowest keys that were trained on, by which changed data is known again."""
    below: int
    """The sample is complete for the upper halves below this. After a split that covers all of the tenth."""

    @classmethod
    def on(cls, keys: Iterable[int], data: str, split: str, column: int) -> "Trained":
        lowest = sorted(set(keys))[: SAMPLED_KEYS + 1]
        below = lowest[-1] >> HALF_BITS if len(lowest) > SAMPLED_KEYS else 1 << HALF_BITS
        return cls(data, split, column, "".join(sorted(_tag(x) for x in lowest if x >> HALF_BITS < below)), below)

    def seen(self, keys: Iterable[int]) -> set[int]:
        """Those that it was trained on, and if that shows them to be the same data, all that it cannot rule out."""
        keys, sample = set(keys), set(wrap(self.sample, HALF_BITS // 4))
        known = {key for key in keys if key >> HALF_BITS < self.below}
        found = {key for key in known if _tag(key) in sample}
        # Different data sets share a few common texts.
        same_data = found and 20 * len(found) >= min(len(known), len(sample))
        return found | (keys - known) if same_data else found


def _tag(key: int) -> str:
    return f"{key % (1 << HALF_BITS):0{HALF_BITS // 4}x}"
