"""Every form of several labels gives the same sets, and `classify` points to `multilabel`."""

import json

import pytest

from fastbert.tables.labelled.label_sets import read_label_sets
from fastbert.tables.labelled.labels import read_classes
from tests.finetuning import refused, source_of

NAMES = ["bill", "bug", "login"]
SETS = [["bill"], ["bug", "login"], ["login"], ["bill", "bug"], ["bug"], [], ["bill", "login"], NAMES]


def hot(labels, yes=1, no=0):
    return [yes if name in labels else no for name in NAMES]


def csv(cell, header="labels"):
    return "t.csv", f"text,{header}\n" + "".join(f"the cat {n},{cell(labels)}\n" for n, labels in enumerate(SETS))


def jsonl(cell):
    return "t.jsonl", "".join(json.dumps({"text": f"a cat {n}", "labels": cell(x)}) + "\n" for n, x in enumerate(SETS))


def numbers(labels):
    return ",".join(str(NAMES.index(label)) for label in labels)


NAMED = {
    **{f"joined by {mark!r}": csv(lambda x, mark=mark: f'"{mark.join(x)}"') for mark in [*",;| 、\uff0c", ", "]},
    "python": csv(lambda x: f'"{x}"'),
    "numpy": csv(lambda x: str(x).replace(",", "")),
    "list": jsonl(list),
    "record": jsonl(lambda x: dict(zip(NAMES, hot(x, True, False), strict=True))),
    "columns": csv(lambda x: ",".join(hot(x, "1.0", "0")), ",".join(NAMES)),
    "crosses": csv(lambda x: ",".join(hot(x, "x", "")), ",".join(NAMES)),
}
NUMBERED = {
    "vector": jsonl(hot),
    "printed vector": csv(lambda x: f'"{hot(x)}"'),
    "numpy's vector": csv(lambda x: f"[{' '.join(hot(x, '1.', '0.'))}]"),
    "joined vector": csv(lambda x: f'"{",".join(hot(x, "1", "0"))}"'),
    "numbers": jsonl(lambda x: list(map(NAMES.index, x))),
    "no header, and ids": ("t.tsv", "".join(f"The cat sat {n}.\t{numbers(x)}\tid{n}\n" for n, x in enumerate(SETS))),
}


@pytest.mark.parametrize("form", [*NAMED, *NUMBERED])
def test_every_form_gives_the_same_sets(save, form):
    path, names = save(*(NAMED | NUMBERED)[form]), NAMES * (form in NUMBERED)
    assert [row.label for row in read_label_sets(source_of(path, training=True, label_names=names))] == SETS
    with refused("--task multilabel"):
        list(read_classes(source_of(path, training=True)))


@pytest.mark.parametrize(
    "labels",
    [
        ["good", "very good", "bad", "very bad", "very"],
        ["Food, drink", "Travel", "Home, garden"],
        [f"{a}|{b}" for a in "abc" for b in "xyz"],
        ["[a]", "[b]"],
    ],
)
def test_classes_with_separators_in_their_names_are_still_classes(labels):
    rows = [{"text": "the cat", "label": label} for label in labels]
    assert [row.label for row in read_classes(source_of(rows, training=True))] == labels


def test_names_with_spaces_stay_whole():
    rows = [{"text": "the cat", "labels": label} for label in ["credit card", "debit card", "bank"]]
    assert [row.label for row in read_label_sets(source_of(rows))] == [[row["labels"]] for row in rows]


def test_unknown_values_leave_a_row_out_and_wrong_ones_are_refused(save):
    table = "text,a,b\n" + "the cat,1,0\n" * 20
    source = source_of(save("t.csv", table + "a dog,,1\na bird,-1,-1\n"))
    assert len(list(read_label_sets(source))) == 20
    assert source.notes() == ["rows whose labels are missing, left out: 2 (first at line 22)"]
    with refused("line 22: a label's value must be 0 or 1, not '2'"):
        list(read_label_sets(source_of(save("t.csv", table + "a dog,2,1\n"))))
    with refused("values such as 0.25"):
        list(read_label_sets(source_of({"text": ["a", "b"], "labels": [[0, 1], [0.25, 1]]})))
    with refused("index 2: a vector of 2 values, where the first has 3"):
        list(read_label_sets(source_of({"text": ["a", "b", "c"], "labels": [[0, 0, 1], [1, 1, 0], [0, 1]]})))
