"""Writes answers and vectors as they come. A file appears whole or not at all."""

import contextlib
import csv
import io
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from fastbert.errors import require
from fastbert.files import lock, remove_drafts, write_whole
from fastbert.tables.labelled.columns import FLAGS
from fastbert.tables.read.cells import NUMBER
from fastbert.tables.read.files import DECOMPRESSORS, WORKBOOKS

DELIMITERS = {".csv": ",", ".tsv": "\t"}


@contextlib.contextmanager
def claim_output(output: Path, inputs: Sequence[Path], model: str) -> Iterator[None]:
    """Checks that writing `output` harms nothing, and keeps other jobs from it."""
    require(output.parent.is_dir(), f"--output {output}: there is no folder {output.parent}")
    require(output.is_file() or not output.exists(), f"--output {output} is not a regular file")
    require(not (output.exists() and any(map(output.samefile, inputs))), f"--output {output} would overwrite --data")
    in_model = model and output.exists() and output.resolve().parent == Path(model).resolve()
    require(not in_model, f"--output {output} would overwrite a file of --model")
    unwritten = output.suffix.lower() in (*DECOMPRESSORS, *WORKBOOKS, ".parquet")
    require(not unwritten, f"--output {output}: {output.suffix} is not written; use .jsonl, .json, .csv or .tsv")
    real = output.resolve()
    marker = real.with_name(f".{real.name[-200:]}.fastbert-lock")
    with lock(marker, f"--output {output} is being written by another job"):
        try:
            remove_drafts(real.parent, real.name)
            yield
        finally:
            marker.unlink(missing_ok=True)


def json_line(value: Any) -> bytes:
    return f"{json.dumps(value, ensure_ascii=False, allow_nan=False)}\n".encode()


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that begins as a formula does."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    formula = isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) and not NUMBER.fullmatch(value)
    return f"'{value}" if formula else value


def with_label_type(answer: dict[str, Any], label_type: str) -> dict[str, Any]:
    """For Python's callers, whose labels were of that type in training. In a model's config all are strings."""
    if label_type == "str":
        return answer

    def typed(name: str) -> Any:
        if label_type == "bool":
            return FLAGS.get(name.lower(), name)
        return (int if name.lstrip("-").isdecimal() else float)(name) if NUMBER.fullmatch(name) else name

    answer = answer | {key: list(map(typed, answer[key])) for key in ("labels", "tags") if key in answer}
    if isinstance(answer.get("label"), str):
        answer["label"] = typed(answer["label"])
    if isinstance(answer.get("scores"), dict):
        answer["scores"] = {typed(name): score for name, score in answer["scores"].items()}
    return answer


def write_answers(path: Path, answers: Iterable[dict[str, Any]]) -> None:
    """JSON Lines, unless the name ends in .json, .csv or .tsv."""
    delimiter = DELIMITERS.get(path.suffix.lower())
    with write_whole(path) as stream:
        if path.suffix.lower() == ".json":
            stream.write(b"[")
            stream.writelines((b",\n" if n else b"\n") + json_line(answer)[:-1] for n, answer in enumerate(answers))
            stream.write(b"\n]\n")
            return
        if not delimiter:
            stream.writelines(map(json_line, answers))
            return
        text = io.TextIOWrapper(stream, "utf-8", newline="")
        table = csv.writer(text, delimiter=delimiter)
        for number, answer in enumerate(answers):
            table.writerows([list(answer)] * (number == 0) + [[_cell(value) for value in answer.values()]])
        text.detach()


def write_vectors(stream: IO[bytes], blocks: Iterable[np.ndarray]) -> None:
    """As one float32 .npy array. NumPy's header leaves room for the number of rows to grow."""
    shape = (0, 0)
    for block in blocks:
        shape = (shape[0] + len(block), block.shape[1])
        stream.seek(0)
        np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": shape})
        stream.seek(0, io.SEEK_END)
        stream.write(np.ascontiguousarray(block, "<f4").data)
