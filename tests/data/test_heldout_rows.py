import random
from collections import Counter
from statistics import mean

import pytest

from fastbert.data import heldout
from fastbert.data.released_heldout import tenth_by_label


def keys_of(rows, names=()):
    texts = [list(map(heldout.plain, row[:-1])) for row in rows]
    return heldout.row_keys(texts, heldout.query_column(texts, names))


def held(rows, names=()):
    """Each row is its texts and then its label."""
    return sorted(rows[n] for n in heldout.heldout_rows(keys_of(rows, names), [row[-1:] for row in rows]))


def labelled(**counts):
    return [(f"{label} {n}", label) for label, count in counts.items() for n in range(count)]


def test_about_a_tenth_whatever_the_order_and_every_label_is_trained_on():
    rare = {f"rare{n}": count for n, count in enumerate([1, 2, 5, 9] * 20)}
    rows = labelled(a=4000, b=1000, **rare)
    counts = Counter(label for _, label in held(rows))
    assert (counts["a"], counts["b"]) == pytest.approx((400, 100), rel=0.2)
    assert all((count >= 5) <= counts[label] < count for label, count in rare.items())
    assert held(random.Random(0).sample(rows, len(rows))) == held(rows)


@pytest.mark.parametrize("size", [20, 200, 5000])
def test_what_was_trained_on_is_not_held_out_once_the_file_has_grown(size):
    rows = [(f"text {n}", "abc"[n % 3]) for n in range(3 * size)]
    trained = set(rows[:size]) - set(held(rows[:size]))
    assert all(trained.isdisjoint(held(rows[: int(size * growth)])) for growth in (1.1, 1.5, 3))


@pytest.mark.parametrize("copy", [" TEXT  {}", "text, {}!", "“Téxt” — {}…", "ｔｅｘｔ「{}」。", "te\u200bxt_{}"])
def test_copies_stay_on_one_side_even_with_other_labels(copy):
    rows = [row for n in range(200) for row in [(f"text {n}", "ab"[n % 2]), (copy.format(n), "ab"[n % 3 > 0])]]
    found = held(rows)
    assert 20 < len(found) < 60 and all((rows[n] in found) == (rows[n + 1] in found) for n in range(0, 400, 2))


@pytest.mark.parametrize(
    ("column", "passages", "names"), [(0, 2000, ()), (0, 30, ()), (1, 2000, ()), (1, 301, ("passage", "Query"))]
)
def test_a_querys_rows_stay_on_one_side(column, passages, names):
    rows = [(*(f"q{n // 10}", f"p{n % passages}")[:: 1 - 2 * column], "ab"[n % 2]) for n in range(2000)]
    counts = Counter(row[column] for row in held(rows, names))
    assert set(counts.values()) == {10} and 10 < len(counts) < 30


def test_a_pair_stays_with_itself_the_other_way_round():
    found = held([row for n in range(300) for row in [(f"a{n}", f"b{n}", "x"), (f"b{n}", f"a{n}", "x")]])
    assert 40 < len(found) < 80 and all((b, a, label) in found for a, b, label in found)


def test_one_query_is_split_by_its_passages_and_one_common_text_is_trained_on():
    assert 10 < len(held([("the query", f"p{n}", "ab"[n % 2]) for n in range(200)])) < 30
    for common in range(30):
        assert 0 < len(held([(f"same {common}", "a")] * 50 + [(str(n), "a") for n in range(50)])) < 15
    assert held([("same", "a")] * 8) == []


@pytest.mark.parametrize("size", [50, 20_000])
def test_a_models_record_knows_its_rows_again_and_no_others(size):
    old, new = (keys_of([(f"{word} {n}", "a") for n in range(size)]) for word in ("old", "new"))
    everything = heldout.Trained.on(old, "", "none", 0)
    assert not everything.seen(new) and len(f"{everything.tenth.marks:x}{everything.rest.marks:x}") <= 768
    assert everything.seen(old + new) >= set(old) and everything.seen(old[::5]) == set(old[::5])
    tenth = {key for key in old + new if key < heldout.TENTH}
    assert not heldout.Trained.on(set(old) - tenth, "", "a tenth by hash", 0).seen(old + new) & tenth


@pytest.mark.parametrize("size", [1, 3, 50, 400, 20_000])
def test_a_models_record_confirms_no_guessed_row(size):
    old = keys_of([(f"old {n}", "a") for n in range(size)])
    guesses = keys_of([(f"guess {n}", "a") for n in range(20_000)])
    stored = heldout.Trained.on(old, "digest", "none", 0).stored()
    record = heldout.Trained.load(stored)
    assert not any(record.seen([key]) for key in old[:500]) and record.seen(old, "digest") == set(old)
    for sketch in (sketch for sketch in (record.tenth, record.rest) if sketch.marks):
        assert mean(not sketch.rules_out(key) for key in guesses if sketch.covers(key)) > 0.1


def test_earlier_releases_held_out_a_tenth_of_each_label():
    rows = labelled(a=200, b=50, c=5, d=3, e=1)
    found = tenth_by_label([[text] for text, _ in rows], [[label] for _, label in rows])
    assert Counter(rows[n][1] for n in found) == {"a": 20, "b": 5, "c": 1, "d": 1}
