import random
from collections import Counter

from fastbert.tables.labelled.heldout import heldout_rows


def held(rows):
    return sorted(rows[n] for n in heldout_rows([[text] for text, _ in rows], [[label] for _, label in rows]))


def test_a_tenth_of_each_label_whatever_the_order():
    rows = [(f"{label} {n}", label) for label, count in dict(a=200, b=50, c=5, d=3, e=1).items() for n in range(count)]
    assert Counter(label for _, label in held(rows)) == {"a": 20, "b": 5, "c": 1, "d": 1}
    assert held(random.Random(0).sample(rows, len(rows))) == held(rows)


def test_copies_stay_on_one_side_even_with_other_labels():
    rows = [row for n in range(100) for row in [(f"text {n}", "ab"[n % 2]), (f" TEXT  {n}", "ab"[n % 3 > 0])]]
    assert set(Counter(text.split()[1] for text, _ in held(rows)).values()) == {2}
    assert len(held(rows)) in (18, 20)


def test_neither_one_common_text_nor_many_rare_labels_swell_the_tenth():
    assert len(held([("same", "a")] * 50 + [(str(n), "a") for n in range(50)])) == 10
    assert len(held([(str(n), str(n // 2)) for n in range(200)])) == 20
    assert held([("same", "a")] * 8) == []
