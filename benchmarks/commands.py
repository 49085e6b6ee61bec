"""Each command but `check`: its flags, and the parts that it runs. Light to import, for a quick `--help`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from benchmarks.parts import ROOT, Part, Row
from benchmarks.results import ResultSettings, has_gpu, record
from benchmarks.workloads import HOST_CASES, HOST_JOBS, SYSTEMS, VARIANTS, Workload, expand
from fastbert.errors import require

COMPILE_MODES = ("default", "reduce-overhead", "max-autotune")
OPS = ("attention", "layer_norm", "softmax", "feed_forward", "embedding", "adamw", "lamb")
SHAPES = ("base", "large", "awkward", "small")
COUNTED = ("base-128", "base-512", "large-512", "base-ragged")
COUNTED_SYSTEMS = ("fastbert", "fastbert-no-graphs", "fastbert-triton-matmul", "eager")


def require_known(flag: str, names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        require(name in known, f"--{flag} {name} is unknown: choose from {', '.join(known)}")


def step_parts(
    workloads: Sequence[str], systems: Sequence[str], modes: Sequence[str], batches: int, rounds: int
) -> list[Part]:
    parts = []
    for workload in workloads:
        for system in filter(Workload.named(workload).suits, systems):
            for mode in modes if system.startswith(("compiled", "tuned")) else [None]:
                labels = {"workload": workload, "system": system, "compile_mode": mode}
                arguments = labels | {"batches": batches, "rounds": rounds}
                parts.append(Part("benchmarks.step:rows", {"kind": "step"} | labels, arguments))
    return parts


@dataclass(kw_only=True)
class Step(ResultSettings):
    """Time a whole training step: forward, backward, clipping and the optimizer. Or time inference."""

    workloads: list[str] = field(
        default_factory=list,
        metadata={"help": "Names, `all` or `sweep`. By default base-128 and base-ragged, or tiny-ragged-b4 on a CPU."},
    )
    systems: list[str] = field(default_factory=lambda: list(SYSTEMS), metadata={"help": f"Also {', '.join(VARIANTS)}."})
    compile_modes: list[str] = field(
        default_factory=list,
        metadata={"help": f"By default {', '.join(COMPILE_MODES)} on a GPU, and the first on a CPU."},
    )
    batches: int = 8
    """Different batches in a round."""
    rounds: int = 5
    """Timed passes through the batches. The median counts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.workloads = expand(self.workloads)
        require_known("systems", self.systems, SYSTEMS + VARIANTS)
        require_known("compile_modes", self.compile_modes, COMPILE_MODES)
        require(self.batches > 0 and self.rounds > 0, "--batches and --rounds must be above 0")

    def run(self) -> None:
        workloads = self.workloads or (["base-128", "base-ragged"] if has_gpu() else ["tiny-ragged-b4"])
        modes = self.compile_modes or COMPILE_MODES[: None if has_gpu() else 1]
        parts = step_parts(workloads, self.systems, modes, self.batches, self.rounds)
        require(parts, f"none of --systems {' '.join(self.systems)} can run {' '.join(workloads)}")
        record(parts, self)


def host_part(jobs: Sequence[str], cases: Sequence[str], rounds: int, gpu: bool) -> Part:
    arguments = {"jobs": jobs, "cases": cases, "rounds": rounds}
    return Part("benchmarks.host:rows", {"kind": "host"}, arguments, null_gpu=None if gpu else [])


@dataclass(kw_only=True)
class Host(ResultSettings):
    """Time the host's share of a step beside stock transformers'. With no card it runs on the null GPU."""

    jobs: list[str] = field(default_factory=lambda: list(HOST_JOBS), metadata={"help": "What a step does."})
    cases: list[str] = field(default_factory=lambda: list(HOST_CASES), metadata={"help": "How fastbert runs it."})
    rounds: int = 30
    """Timed steps of each case. The median counts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_known("jobs", self.jobs, list(HOST_JOBS))
        require_known("cases", self.cases, list(HOST_CASES))
        require(self.rounds > 0, "--rounds must be above 0")

    def run(self) -> None:
        record([host_part(self.jobs, self.cases, self.rounds, has_gpu())], self)


def ops_part(names: Sequence[str], shapes: str, compile_mode: str | None = "default") -> Part:
    labels = {"kind": "op", "op": "+".join(names), "shape": shapes}
    return Part("benchmarks.ops.measure:rows", labels, {"ops": names, "shapes": shapes, "compile_mode": compile_mode})


@dataclass(kw_only=True)
class Ops(ResultSettings):
    """Time each kernel, forward and backward, beside its rivals and the device's ceilings."""

    ops: list[str] = field(default_factory=lambda: list(OPS), metadata={"help": "The ops to time."})
    shapes: list[str] = field(
        default_factory=list, metadata={"help": "base, large and awkward on a GPU, or small on a CPU, by default."}
    )
    compile_mode: Literal["default", "max-autotune-no-cudagraphs"] | None = "default"
    """For the `compiled` rival, which null leaves out."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_known("ops", self.ops, OPS)
        require_known("shapes", self.shapes, SHAPES)

    def run(self) -> None:
        shapes = self.shapes or (["base", "large", "awkward"] if has_gpu() else ["small"])
        record([ops_part([op], kind, self.compile_mode) for op in self.ops for kind in shapes], self)


def profile_part(workload: str, system: str, output: str) -> Part:
    labels, trace = {"workload": workload, "system": system}, Path(output).with_suffix(f".{workload}.trace.json.gz")
    return Part("benchmarks.profiling:rows", {"kind": "profile"} | labels, labels | {"trace": str(trace)})


@dataclass(kw_only=True)
class Profile(ResultSettings):
    """Split a step's time by part and by kernel. A trace for Perfetto is written next to --output."""

    workload: str | None = None
    """By default base-128, or tiny-128-b4 on a CPU."""
    system: str = "fastbert"
    """Any system that `step` times."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_known("system", [self.system], SYSTEMS + VARIANTS)

    def run(self) -> None:
        workload = Workload.named(self.workload or ("base-128" if has_gpu() else "tiny-128-b4"))
        record([profile_part(workload.name, self.system, self.output)], self)


def memory_part(workload: str, system: str, card_gib: float | None = None, by_part: bool = False) -> Part:
    labels = {"workload": workload, "system": system}
    flags = ["--no-compile", *(["--memory", str(card_gib)] if card_gib else [])]
    arguments = labels | {"by_part": by_part}
    return Part("benchmarks.memory:rows", {"kind": "memory"} | labels | {"card_gib": card_gib}, arguments, flags)


@dataclass(kw_only=True)
class Memory(ResultSettings):
    """Count a whole step's peak memory and the bytes that it moves, on the null GPU. It needs no card."""

    workloads: list[str] = field(default_factory=lambda: list(COUNTED), metadata={"help": "Names, `all` or `sweep`."})
    systems: list[str] = field(
        default_factory=lambda: ["fastbert", "eager"], metadata={"help": f"Of {', '.join(COUNTED_SYSTEMS)}."}
    )
    card_gib: list[float] = field(
        default_factory=list, metadata={"help": "Also run fastbert on cards with this much memory, besides an H100's."}
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.workloads = expand(self.workloads)
        require_known("systems", self.systems, COUNTED_SYSTEMS)
        require(all(0 < size <= 4096 for size in self.card_gib), "--card_gib must be above 0 and at most 4096")

    def run(self) -> None:
        parts = [
            memory_part(workload, system, card, by_part=workload == self.workloads[0] and not card)
            for workload in self.workloads
            for system in filter(Workload.named(workload).suits, self.systems)
            for card in [None, *(self.card_gib if system.startswith("fastbert") else [])]
        ]
        record(parts, self)


def registers_part(capability: int) -> Part:
    return Part("benchmarks.commands:register_rows", {"kind": "registers"}, {"capability": capability})


def register_rows(capability: int) -> Iterator[Row]:
    from benchmarks.compiling import compile_for

    columns = {"name": "kernel", "candidate": "candidate", "warps": "warps", "registers": "registers"}
    columns |= {"spilled": "spilled_bytes", "shared": "shared_bytes", "blocks": "blocks_a_multiprocessor"}
    reports = sorted(compile_for(capability), key=lambda report: report["name"])
    for values in dict.fromkeys(tuple(report[key] for key in columns) for report in reports):
        yield {"for": f"sm_{capability}"} | dict(zip(columns.values(), values, strict=True))


@dataclass(kw_only=True)
class Registers(ResultSettings):
    """Compile each kernel's candidates at BERT-base's shapes, and list what they take of a multiprocessor."""

    capability: Literal[80, 86, 89, 90, 100, 120] = 90
    """The card's compute capability: 80 is an A100, 89 an RTX 4090, 90 an H100 and 100 a B200. No card is needed."""

    def run(self) -> None:
        record([registers_part(self.capability)], self)


def data_part(quick: bool, english: Sequence[str] = (), chinese: Sequence[str] = ()) -> Part:
    return Part("benchmarks.data:measure", {"kind": "data"}, {"quick": quick, "english": english, "chinese": chinese})


@dataclass(kw_only=True)
class Data(ResultSettings):
    """Time `prepare` beside Hugging Face's tokenizer, and batch making beside its collator."""

    english: list[str] = field(default_factory=list, metadata={"help": "Text to use in place of the built-in."})
    chinese: list[str] = field(default_factory=list, metadata={"help": "The same for Chinese."})
    quick: bool = False
    """Use very little text: this shows that it runs, and no more."""

    def run(self) -> None:
        record([data_part(self.quick, self.english, self.chinese)], self)


@dataclass(kw_only=True)
class Report:
    """Rewrite the tables and charts of benchmarks/RESULTS.md, and the README's headline, from benchmarks/results."""

    root: str | None = None
    """The checkout to read and rewrite. By default this one."""

    def run(self) -> None:
        from benchmarks.report import publish

        print(*publish(Path(self.root or ROOT)), sep="\n")
