import runpy
from pathlib import Path

import pytest

import fastbert

pytest.importorskip("onnxruntime")


def test_the_served_model_answers_as_predict_does(tmp_path):
    example = runpy.run_path(Path(__file__).parents[1] / "examples/serve.py")
    classify = example["main"](tmp_path / "run", steps=30)
    texts = ["Step.", "Return a copy of the string in lowercase.", "The width of the field is padded. " * 9]
    wanted = fastbert.predict(model=tmp_path / "run/tuned/best", data=texts, precision="fp32")
    for some in (slice(None), slice(1)):
        assert classify(texts[some]) == [(row["label"], pytest.approx(row["score"], abs=1e-5)) for row in wanted[some]]
