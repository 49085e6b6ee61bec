"""The tenth that earlier releases held out. Their runs go on with it, and their models have not seen it."""

import hashlib
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

# A label with fewer rows has no whole row in its tenth.
FEW = 5


def _digest(texts: Iterable[str]) -> bytes:
    """The same for copies that differ in letter case, in spacing, or in the order of a pair."""
    plain = sorted("".join(unicodedata.normalize("NFKC", text).casefold().split()) for text in texts)
    return hashlib.blake2b("\n".join(plain).encode(), digest_size=16).digest()


def tenth_by_label(contents: Sequence[Iterable[str]], labels: Sequence[Collection[str]]) -> set[int]:
    """A tenth of each label's rows, whatever their order. Copies stay together, and every label stays in training."""
    copies = defaultdict(list)
    for row, texts in enumerate(contents):
        copies[_digest(texts)].append(row)
    uses = Counter(label for own in labels for label in own)
    by_rarest = defaultdict(list)
    for _, rows in sorted(copies.items()):
        own = (label for row in rows for label in labels[row])
        by_rarest[min(own, key=lambda label: (uses[label], label), default="")].append(rows)
    sizes = {label: sum(map(len, groups)) for label, groups in by_rarest.items()}
    # Rare labels take turns, so that a few of them are all scored and many of them do not swell the tenth.
    for_rare = max(sum(size for size in sizes.values() if size < FEW) // 10, len(contents) // 50, 1)
    held: set[int] = set()
    for label, groups in sorted(by_rarest.items()):
        if len(groups) == 1 or (sizes[label] < FEW and for_rare <= 0):
            continue
        wanted, taken = (sizes[label] + FEW) // 10, list[int]()
        for rows in groups:
            taken += rows if len(taken) + len(rows) <= wanted else []
        taken = taken or min(groups, key=len)
        for_rare -= len(taken) if sizes[label] < FEW else 0
        held.update(taken)
    return held
