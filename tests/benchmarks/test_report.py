import json
import shutil

import pytest

from benchmarks.__main__ import main
from benchmarks.parts import ROOT
from benchmarks.report import NO_GPU, publish
from fastbert.errors import InputError

PAGES = ("README.md", "benchmarks/RESULTS.md")


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "benchmarks" / "results").mkdir(parents=True)
    for page in PAGES:
        shutil.copy(ROOT / page, tmp_path / page)
    return tmp_path


def add_result(checkout, device, workload, rates):
    rest = {"peak_bytes": 1, "flops_per_s": 1, "utilisation": None, "spread": 0, "padding": 0}
    rest |= {"kind": "step", "workload": workload}
    rows = [
        {"system": system, "compile_mode": mode, "tokens_per_s": rate, "step_seconds": 1 / rate} | rest
        for system, mode, rate in rates
    ]
    result = {"device": device, "commit": "c", "versions": {}, "method": "m", "rows": rows}
    result["ceilings"] = {"flops_per_s": 1, "bytes_per_s": 1}
    (checkout / "benchmarks" / "results" / f"{device}.json").write_text(json.dumps(result))


def test_the_docs_hold_what_the_results_say(checkout):
    shutil.copytree(ROOT / "benchmarks" / "results", checkout / "benchmarks" / "results", dirs_exist_ok=True)
    main(["report", "--root", str(checkout)])
    for page in PAGES:
        assert (checkout / page).read_text() == (ROOT / page).read_text(), "run `python -m benchmarks report`"


def test_the_headline_is_a_gpus_against_each_rivals_fastest_mode(checkout):
    add_result(checkout, "CPU", "tiny-128-b4", [("fastbert", None, 77), ("eager", None, 10)])
    publish(checkout)
    assert NO_GPU in (readme := (checkout / "README.md").read_text()) and "7.70x" in readme

    rivals = [("compiled", "default", 200), ("compiled", "max-autotune", 450), ("compiled", "reduce-overhead", 300)]
    add_result(checkout, "H100", "base-128", [("fastbert", None, 900), ("fastbert-zero-2", None, 750), *rivals])
    publish(checkout)
    readme, page = ((checkout / page).read_text() for page in PAGES)
    assert "2.00x (max-autotune mode)" in readme and NO_GPU not in readme + page and "7.70x" not in readme
    assert "1.20" in page and "1,050,000" in page
    assert "900" in (checkout / "benchmarks" / "charts" / "H100.svg").read_text()


def test_a_file_that_is_no_result_is_named(checkout):
    (checkout / "benchmarks" / "results" / "trace.json").write_text("{}")
    with pytest.raises(InputError, match=r"trace\.json is not a benchmark result"):
        publish(checkout)
