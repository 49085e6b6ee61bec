import gzip
import inspect
import json

import pytest

from benchmarks import check, commands, profiling
from benchmarks.floors import Work, floor_seconds
from benchmarks.ops import problems
from benchmarks.timing import ON_GPU
from benchmarks.workloads import Workload


def test_ops_times_every_op_and_names_the_rivals_that_cannot_run(bench, traced_only):
    rows = bench("ops --shapes small")["rows"]
    timed = {(row["op"], row["system"]) for row in rows if row.get("seconds", 0) > 0}
    assert timed >= {(op, system) for op in commands.OPS for system in ("fastbert", "eager", "compiled")}
    # A rival is either timed or absent. Any other failure is this suite's, but cuDNN may refuse the dropout rate.
    absent = (
        {"needs a GPU"}
        if not ON_GPU
        else {f"{name} is not installed" for name in ("liger_kernel", "flash_attn", "apex")}
    )
    assert {row["error"] for row in rows if "error" in row and row["system"] != "torch-cudnn"} <= absent
    assert {row["system"] for row in rows} >= {"liger", "flash-attn", "apex", "torch-flash", "torch-cudnn"}


def test_an_op_with_another_answer_is_not_timed(bench, monkeypatch, capsys):
    monkeypatch.setattr(problems.ops, "add_layer_norm", lambda x, *rest, **options: x)
    with pytest.raises(SystemExit):
        bench("ops --ops layer_norm --shapes small --compile_mode null")
    assert "away from eager's" in capsys.readouterr().out


def test_a_floor_is_the_slower_of_arithmetic_and_memory_in_each_pass():
    assert floor_seconds((Work(100, 1), Work(10, 6)), {"flops_per_s": 10, "bytes_per_s": 2}) == 13


def test_profile_finds_every_part_and_writes_a_trace(bench, tmp_path):
    rows = bench("profile --workload tiny-16-b2")["rows"]
    seconds = {row["part"]: row["seconds"] for row in rows if row["kind"] == "profile"}
    assert all(seconds[part] > 0 for part in ("matmuls", "attention", "norms", "head", "optimizer", "idle"))
    assert json.loads(gzip.decompress((tmp_path / "result.tiny-16-b2.trace.json.gz").read_bytes()))["traceEvents"]


def test_a_gpu_trace_is_split_by_name_shape_and_annotation():
    def event(category, name, start, length, launcher=0, **arguments):
        return {
            "cat": category,
            "name": name,
            "ts": start,
            "dur": length,
            "args": {"External id": launcher} | arguments,
        }

    events = [
        event("cpu_op", "aten::mm", 0, 1, 1, **{"Input Dims": [[4900, 768], [768, 30_528]]}),
        event("kernel", "nvjet_tst_256x128", 10, 5),
        event("kernel", "nvjet_tst_256x128", 17, 3, launcher=1),
        event("kernel", "attention_forward_kernel", 20, 4),
        event("gpu_user_annotation", "Optimizer.step#fastbert", 25, 2),
        event("kernel", "elementwise_kernel", 25, 2),
    ]
    parts = {part: time for (part, _), time in profiling.split(events, 30_522).items()}
    assert parts == {"matmuls": 5, "head": 3, "attention": 4, "optimizer": 2, "idle": 3}


def test_check_pretrains_under_the_launcher(bench):
    (row,) = bench("check --parts pretrain")["rows"]
    assert row["last_loss"] < row["first_loss"]


def test_check_counts_tests_and_names_those_that_fail(tmp_path):
    (tmp_path / "test_it.py").write_text("def test_good(): pass\ndef test_bad(): raise ValueError('no')")
    counts, failure = check.run_tests([str(tmp_path)], seconds=600)
    assert counts == {"passed": 1, "failed": 1, "skipped": 0}
    assert failure["test"].endswith("test_bad") and failure["error"] == "ValueError: no"


@pytest.mark.parametrize("gpu", [True, False])
def test_every_part_of_check_fits_the_function_that_runs_it(gpu):
    parts = check.Check(parts=[*check.DEFAULT_PARTS, *check.FURTHER_PARTS]).plan(gpu, 120)
    for part in parts:
        inspect.signature(part.load()).bind(**part.arguments)
    workloads = {part.labels["workload"] for part in parts if "workload" in part.labels}
    assert {Workload.named(name).size for name in workloads} == ({"base", "large"} if gpu else {"tiny", "mini"})


def test_check_leaves_the_slow_compiles_to_the_end():
    names = [part.name for part in check.Check().plan(True, 120)]
    order = ["tests run", "step base-128 compiled default", "step finetune-32 eager", "host"]
    assert sorted(order, key=names.index) == order and names[-1] == "step infer-1 compiled reduce-overhead"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("step --workloads base-12x", "unknown workload 'base-12x'"),
        ("step --workloads base-2", "a length is from 8"),
        ("step --systems fast", "--systems fast is unknown"),
        ("step --rounds 0", "--rounds must be above 0"),
        ("ops --ops gelu", "--ops gelu is unknown"),
        ("step --workloads infer-1 --systems tuned", "none of --systems tuned can run infer-1"),
        ("host --cases graphs", "--cases graphs is unknown"),
        ("memory --card_gib 0", "--card_gib must be above 0"),
        ("check --parts all", "--parts all is unknown"),
        ("check --data nowhere", "--data nowhere is not a folder"),
    ],
)
def test_bad_input_gets_one_line(bench, capsys, command, cause):
    with pytest.raises(SystemExit):
        bench(command)
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
