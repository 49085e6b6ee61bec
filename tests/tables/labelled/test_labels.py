"""What a label means, in the training data and in every later file."""

import pytest
from transformers import BertConfig

from fastbert.tables.labelled.labels import class_numbers, count_labels
from fastbert.tables.labelled.options import Options
from fastbert.tasks.setup import OBJECTIVES, dev_task
from tests.finetuning import refused, source_of, start


def table(labels, names=None):
    columns = {"text": [f"the cat {n}" for n in range(len(labels))], "label": list(labels)}
    if not names:
        return columns
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=names))
    return datasets.Dataset.from_dict(columns, features)


def read(source, task="classify"):
    return [row.label for row in OBJECTIVES[task].read(source)]


def test_labels_are_one_in_any_spelling():
    assert count_labels(["Pos", "neg", "pos", "POS", "pos"]) == {"neg": 1, "pos": 4}
    assert list(count_labels(["10", "2.0", "2", "-1"]).items()) == [("-1", 1), ("2", 2), ("10", 1)]
    assert count_labels(["1", "1,000", "1.000", "1,0"]) == {"1": 2, "1,000": 1, "1.000": 1}


@pytest.mark.parametrize(
    ("labels", "left_out"),
    [
        ("0 1 2 -1", "-1"),
        ("pos neg - NA n/a -1", "- NA n/a -1"),
        ("0 1 None", "None"),
        ("-1 1", ""),
        ("-1 1 NA", "NA"),
        ("-2 -1 0 1 2", ""),
        ("+ - 0", ""),
        ("racism sexism none", ""),
    ],
)
def test_marks_for_no_label_are_no_classes(labels, left_out):
    source = source_of(table(labels.split()), training=True)
    assert read(source) == [label for label in labels.split() if label not in left_out.split()]
    assert source.counts.total() == len(left_out.split())


@pytest.mark.parametrize("labels", [["-1", "0", "1"], ["NA", "EU", "AS"]])
def test_a_mark_that_may_be_a_class_is_asked_about_once(bert, labels):
    with refused(f"--no_label '' to keep it, or --no_label {labels[0]} "):
        start("classify", bert, table(labels))
    for flag, count in (("", 3), (labels[0], 2)):
        model, training = start("classify", bert, table(labels), no_label=[flag])
        assert model.config.num_labels == dev_task(training, source_of(table(labels))).count == count


def dev_targets(bert, train, dev, **flags):
    _, training = start("classify", bert, train)
    return dev_task(training, source_of(dev, **flags)).examples.targets.tolist()


def test_words_meet_numbers_only_in_a_known_order(bert):
    words, numbers, names = table(["pos", "neg"]), table([0, 1]), ["pos", "neg"]
    for train, dev in ((words, numbers), (numbers, words), (words, table([0, 1], ["up", "down"]))):
        with refused("--label_names"):
            dev_targets(bert, train, dev)
    assert (
        dev_targets(bert, words, numbers, label_names=names) == dev_targets(bert, words, table([0, 1], names)) == [1, 0]
    )
    assert dev_targets(bert, numbers, words, label_names=names) == [0, 1]
    assert dev_targets(bert, numbers, table([1, 0, -1], names)) == [1, 0]
    assert dev_targets(bert, table([0, 1], names), table([1, 0, -1])) == [1, 0]
    with refused("index 1: 2 is beyond the labels"):
        dev_targets(bert, words, table([1, 2]), label_names=names)


def test_a_model_from_elsewhere_numbers_its_labels_as_its_data_does(caplog):
    source, labels = source_of(table([])), [("", "1"), ("", "0")]
    assert class_numbers(labels, ["POS", "NEG"], source).tolist() == [1, 0]
    assert "taken to be the model's ['POS', 'NEG']" in caplog.text
    # The first release sorted all labels, and did not say so.
    source.options = Options.load(BertConfig(fastbert={"format_version": 1}), "")
    with refused("--label_names"):
        class_numbers(labels, ["NEG", "POS"], source)


def test_decimal_commas_hold_for_later_files():
    training, later = source_of(table(["4,750", "0,5", "n/a", "-2"]), training=True), source_of(table(["1,250"]))
    assert list(map(float, read(training, "regress"))) == [4.75, 0.5, -2]
    assert training.notes() == ["rows whose label is no number, left out: 1 (first at index 2)"]
    later.options = training.options
    assert read(later, "regress") == ["1.250"]


def choices(labels, options=("red", "blue", "dog")):
    return [{"question": f"what is it {n}", "options": list(options), "label": x} for n, x in enumerate(labels)]


@pytest.mark.parametrize("labels", ["02", "13", "AC", ("Red", "dog"), (0, 2, -1)])
def test_choices_by_number_letter_or_text(labels):
    assert read(source_of(choices(labels)), "choice") == ["0", "2"]


def test_choices_are_numbered_as_in_training_or_asked_about():
    training = source_of(choices("13"), training=True)
    read(training, "choice")

    def later(rows, **flags):
        source = source_of(rows, **flags)
        source.options = training.options
        return read(source, "choice")

    assert later(choices("12")) == later(choices("ab")) == later(choices("01"), choice_label="from_0") == ["0", "1"]
    with refused("index 0: the label 0 is none of the choices, as training's labels count from 1"):
        later(choices("01"))
    with refused("--choice_label from_0 or from_1"):
        read(source_of(choices("12")), "choice")
    with refused("--choice_label from_1 or text"):
        read(source_of(choices("13", options="321")), "choice")


def test_a_stray_zero_is_named(bert, cases):
    path = cases / "labels/choices_stray_zero.tsv"
    [line] = [n for n, row in enumerate(path.read_text().splitlines(), 1) if row.endswith("\t0")]
    with refused(f"choices_stray_zero.tsv, line {line}: the label 0"):
        start("choice", bert, path)


@pytest.mark.parametrize(
    ("name", "labels", "left_out"),
    [
        ("labels/class_names.parquet", ["billing", "login", "bug"], False),
        ("labels/minus_one.jsonl", ["0", "1", "2"], True),
        ("tables/label_named_text.tsv", ["booking", "lights", "music", "text", "weather"], False),
    ],
)
def test_the_classes_of_awkward_files(bert, cases, name, labels, left_out):
    model, training = start("classify", bert, cases / name)
    assert list(model.config.id2label.values()) == labels
    assert any("no label" in note for note in training.examples.source.notes()) == left_out
    assert training.count == 7 or "tables" not in name


def test_tags_are_matched_by_the_schemas_names(bert, cases):
    conll, parquet = cases / "labels/tag_names.conll", cases / "labels/tag_names.parquet"
    _, training = start("tag", bert, conll)
    wanted = training.examples.token_labels.tolist()
    assert dev_task(training, source_of(parquet)).examples.token_labels.tolist() == wanted
