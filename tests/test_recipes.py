"""--recipe, and the fast one from the command line to the benchmark."""

import json
from pydoc_data.topics import topics

import pytest

import fastbert
from benchmarks import curves, quality
from fastbert import InputError
from fastbert.cli import parse
from fastbert.data.corpus.stored import Corpus
from fastbert.keywords import takes
from fastbert.model.loading import SIZES
from fastbert.recipe import FOLDER
from fastbert.settings import PretrainSettings
from fastbert.tasks import pretraining_setup
from tests import DEVICE


def settings(*flags):
    return parse(PretrainSettings, "pretrain", ["--data", "corpus", *flags])


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    documents = [" ".join(text.split()[:300]) for text in sorted(set(topics.values()))]
    (folder / "text.txt").write_text("\n\n".join(documents))
    fastbert.prepare(folder / "text.txt", output=folder / "corpus", vocab_size=300, workers=1)
    return folder / "corpus"


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.yaml")))
def test_a_recipe_by_name_is_its_file(name):
    output = ["--output=runs/fast"] if name == "fast" else []
    by_name = settings(f"--recipe={name}", "--batch_size=3", *output)
    by_file = settings(f"--config={FOLDER / name}.yaml", "--batch_size=3", *output)
    assert vars(by_name) == vars(by_file) | {"recipe": name}
    assert by_name.batch_size == 3 and by_name.output.startswith("runs/")


def test_the_papers_two_phases_make_one_linear_decay():
    for name, offset in (("base-128", 0), ("base-512", 900_000)):
        phase = settings(f"--recipe={name}")
        for step in (20_000, phase.steps):
            expected = 1e-4 * (1_000_001 - offset - step) / 990_000
            assert phase.learning_rate(step, phase.steps) == pytest.approx(expected, rel=1e-4)


def test_flags_and_config_override_a_recipe_in_any_order(tmp_path):
    (tmp_path / "run.yaml").write_text("beta2: 0.9\nmodel: mini\noutput: run")
    found = settings("--mask_rate", "0.15", "--config", str(tmp_path / "run.yaml"), "--recipe", "fast")
    assert (found.mask_rate, found.beta2, found.init) == (0.15, 0.9, "neighbours")
    assert found.lr == settings("--recipe=fast", "--model=mini", "--output=run").lr
    (tmp_path / "run.yaml").write_text("recipe: fast\nlr: 0.5\noutput: run")
    found = settings("--config", str(tmp_path / "run.yaml"))
    assert (found.lr, found.init) == (0.5, "neighbours")


def test_a_config_has_values_by_size_for_flags_and_keywords(tmp_path):
    (config := tmp_path / "run.yaml").write_text("output: run\ndata: corpus\nsteps: {tiny: 5, base: 7}")
    assert [settings(f"--config={config}", *flags).steps for flags in ([], ["--model=tiny"], ["--steps=2"])] == [
        7,
        5,
        2,
    ]
    steps = takes(PretrainSettings)(lambda settings: settings.steps)
    assert [steps(config=config), steps(config=config, model="tiny"), steps(config=config, steps=2)] == [7, 5, 2]
    with pytest.raises(InputError, match=r"run\.yaml has no --steps for --model mini"):
        steps(config=config, model="mini")
    with pytest.raises(InputError, match="give --recipe base-128"):
        settings(f"--config={tmp_path}/recipes/base-128.yaml")


def test_the_fast_rate_falls_with_size_and_the_defaults_stay_the_papers():
    rates = [settings("--recipe=fast", f"--model={size}", "--output=run").lr for size in SIZES]
    assert rates == sorted(set(rates), reverse=True)
    found = settings("--output=run")
    assert (found.init, found.lr, found.mask_rate, found.beta2, found.dropout) == ("paper", 1e-4, 0.15, 0.999, None)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"recipe": "../fast"}, "--recipe ../fast is unknown: choose from base-128"),
        ({"recipe": "fast", "model": "a/b"}, "--recipe fast has no --lr for --model a/b"),
        ({"recipe": "fast", "model": "a/b", "lr": 1e-4}, "--init neighbours would undo --model a/b"),
    ],
)
def test_a_recipe_that_does_not_fit_is_named(corpus, tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        fastbert.pretrain(data=corpus, output=tmp_path / "run", **changes)
    assert not (tmp_path / "run").exists()


def test_only_unmasked_training_text_is_counted(corpus, monkeypatch):
    counted, corpora = [], [Corpus.open(corpus)]
    monkeypatch.setattr(
        pretraining_setup, "start_from_neighbours", lambda _, tokens, __: counted.extend(tokens.tolist())
    )
    pretraining_setup.count_neighbours(None, corpora, seed=0)
    manifest, tokenizer = corpora[0].manifest, corpora[0].tokenizer
    words = [token for token in counted if token not in (tokenizer.cls_token_id, tokenizer.sep_token_id)]
    assert tokenizer.mask_token_id not in words and len(words) == manifest.tokens - manifest.heldout_tokens


def test_quality_shows_the_fast_recipe_ahead_and_repeats_no_run(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(quality.SIZES, "cpu", quality.SIZES["cpu"] | {"batch_size": 4, "seq_len": 32})
    paths = {"output": tmp_path / "result.json", "chart": tmp_path / "chart.svg", "runs": tmp_path / "runs"}
    flags = [f"--{name}={path}" for name, path in paths.items()]
    flags += [f"--data={corpus}", "--paper_steps=24", "--fast_steps=6", "--rates=2e-3", "--seeds=1"]
    for _ in range(2):
        parse(quality.Quality, "quality", flags).run()
        assert "at 24 steps in 6: 4.0x fewer steps" in capsys.readouterr().out
    assert len(list(paths["runs"].iterdir())) == 2 and "<svg" in paths["chart"].read_text()
    (record,) = paths["runs"].glob("fast-*/run.json")
    assert json.loads(record.read_text())["settings"]["init"] == "neighbours"


def test_without_dropout_the_curve_is_that_of_transformers(corpus, tmp_path):
    flags = {"model": "tiny", "steps": 10, "batch_size": 4, "seq_len": 32, "eval_count": 8, "seeds": 1, "dropout": 0}
    curves.Curves(data=str(corpus), output=str(tmp_path / "curves.json"), lr=2e-3, **flags).run()
    rows = json.loads((tmp_path / "curves.json").read_text())["rows"]
    eager, ours, fast = ([row["mlm_loss"] for row in run] for run in quality.grouped(rows, "system"))
    assert ours == pytest.approx(eager, abs=0.02 if DEVICE.type == "cuda" else 1e-4)
    assert fast[-1] < eager[-1] < eager[0] - 0.1 and (tmp_path / "curves.svg").exists()


def test_the_verdict_takes_the_papers_best_rate_and_the_mean_of_the_fast_seeds():
    def row(recipe, steps, loss, **more):
        return {"recipe": recipe, "steps": steps, "mlm_loss": loss, "nsp_accuracy": 0.5, "seconds": steps, **more}

    rows = [row("paper", 800, loss, lr=lr) for lr, loss in ((1, 5.0), (2, 4.0), (4, 6.0))]
    rows += [row("fast", 100, 3.9), row("fast", 100, 4.3)]
    assert quality.verdict(rows) == "No fast run reaches the paper's loss of 4.00 at 800 steps."
    assert quality.verdict([*rows, row("fast", 800, 2.5)]).startswith("The fast recipe has 2.50 at 800 steps")
    rows += [row("fast", 400, 3.0), row("fast", 200, 3.9)]
    assert quality.verdict(rows).endswith("in 200: 4.0x fewer steps and 4.0x less time.")
    assert quality.verdict(rows[1:]).endswith("may serve the paper's better.")


def test_the_page_shows_the_published_result():
    rows = quality.read(FOLDER.parent / "benchmarks/results/quality/cpu.json")
    assert rows and quality.describe(rows) in (FOLDER.parent / "docs/fast-recipe.md").read_text()
