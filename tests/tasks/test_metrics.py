import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sklearn

from fastbert.tasks.metrics import TagScheme, answer_scores, class_scores, correlations

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("count", [1, 3, 101])
def test_classes_agree_with_scikit_learn(classes, count):
    gold, found = np.random.default_rng(count).integers(classes, size=(2, count))
    f1 = sklearn.f1_score(gold, found, average="binary" if classes == 2 else "macro")
    wanted = [sklearn.accuracy_score(gold, found), f1, sklearn.matthews_corrcoef(gold, found)]
    assert list(class_scores(gold, found, classes).values()) == pytest.approx(wanted)


def test_correlations_agree_with_scipy_on_ties():
    gold, noise = np.random.default_rng(0).integers(6, size=(2, 101)) / 2
    wanted = {"pearson": stats.pearsonr(gold, gold + noise)[0], "spearman": stats.spearmanr(gold, gold + noise)[0]}
    assert correlations(gold, gold + noise) == pytest.approx(wanted)
    assert correlations(gold, np.ones(101)) == {"pearson": 0, "spearman": 0}


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
def test_entities_agree_with_seqeval(prefixes):
    seqeval = pytest.importorskip("seqeval.metrics")
    tags = ["O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in ("PER", "creative-work"))]
    gold, found = np.random.default_rng(0).choice(tags, (2, 300, 5)).tolist()
    wanted = [score(gold, found) for score in (seqeval.f1_score, seqeval.precision_score, seqeval.recall_score)]
    assert list(TagScheme(tags).scores(gold, found).values()) == pytest.approx(wanted)
    turned = {tag: tag if tag == "O" else f"{tag[2:]}-{tag[0]}" for tag in tags}
    gold, found = ([[turned[tag] for tag in sentence] for sentence in side] for side in (gold, found))
    assert list(TagScheme([*turned.values()]).scores(gold, found).values()) == pytest.approx(wanted)


def test_the_whole_set_of_tags_says_where_the_mark_stands():
    assert TagScheme(["O", "E-B", "E-I", "PER-B"]).entities(["E-B", "E-I", "PER-B"]) == [("E", 0, 2), ("PER", 2, 3)]
    assert TagScheme(["PER-B", "PER-I"]).marks_entities and not TagScheme(["NN", "VB", "S", "1"]).marks_entities


@pytest.mark.parametrize(
    ("answer", "golds", "exact", "f1"),
    [
        ("The  Cat's mat!", ["dog", "cats mat"], 1, 1),
        ("cat cat dog", ["a cat"], 0, 1 / 2),
        ("red cat", ["cat red", "red"], 0, 1),
        ("theatre", ["atre"], 0, 0),
        ("café", ["cafe"], 0, 0),
        ("1914-18", ["191418"], 1, 1),
        ("“cat”", ["cat"], 0, 0),
        ("北", ["北京"], 0, 0),
        ("", [], 1, 1),
        ("the", [], 1, 1),
        ("cat", [], 0, 0),
        ("", ["cat", "."], 0, 0),
    ],
)
def test_answers_follow_squads_definition(answer, golds, exact, f1):
    """Lower case, with no ASCII punctuation and no articles; F1 over bags of words; the best gold answer counts."""
    assert answer_scores(answer, golds, "who?") == pytest.approx((exact, f1))


def test_chinese_answers_count_by_character():
    assert answer_scores("《北京》。", ["北京"], "在哪里") == (1, 1)
    assert answer_scores("北京2008", ["北京市"], "在哪里") == pytest.approx((0, 2 / 3))
