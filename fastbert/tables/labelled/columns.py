"""Decides which columns of a table hold its texts and its label."""

import heapq
import logging
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import chain, compress, islice
from random import Random
from typing import Any, NoReturn

from fastbert.errors import InputError, require
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.read.cells import NUMBER, find_column, is_missing, is_prose, label_key, plain_name
from fastbert.tables.read.table import Row, read_table

# All names are as `plain_name` spells them. Within a list, the first that a table has is taken.
TEXTS = [
    ("sentence1", "sentence2"),
    ("#1string", "#2string"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("premise", "hypothesis"),
    ("texta", "textb"),
    ("text1", "text2"),
    ("text", "textpair"),
    ("sentencea", "sentenceb"),
    ("text",),
    ("sentence",),
    ("texta",),
    ("query", "passage"),
    ("query", "document"),
    ("question", "passage"),
]
LABELS = ["goldlabel", "label", "labels", "isduplicate"]
# These are taken only where a table has just one of them.
LIKELY_LABELS = ["quality", "score", "target", "class", "category", "sentiment", "rating", "answer"]
IDS = ["id", "idx", "index"]
CHOICE = re.compile(r"(ending|choice|option|answer)(\d+|[a-h])|endings|choices|options")
KNOWN_NAMES = {*(name for names in TEXTS for name in names), *LABELS, *LIKELY_LABELS, *IDS}
KNOWN_NAMES |= {"sent1", "tokens", "words", "nertags", "entities", "spans"}
FLAGS = dict.fromkeys(["1", "true", "yes", "y", "x"], True) | dict.fromkeys(["0", "false", "no", "n"], False)
DIGITS = set("0123456789")
ANNOTATIONS = {*LABELS, "accept", "spans", "entities", "tags", "nertags", "answers"}
# Beside one of those, Prodigy and Label Studio say whether it stands.
VERDICTS = {"answer": (["accept"], ["reject", "ignore"]), "wascancelled": (["false"], ["true"])}
TOTAL = re.compile(r"(grand )?total|sum|合计|总计", re.IGNORECASE)
SEVERAL_LABELS = "if a text may have several labels, train with --task multilabel, and for entities with --task tag"
log = logging.getLogger(__name__)


class Columns:
    def __init__(self, source: TaskSource) -> None:
        flags, id_flag = source.settings.text, getattr(source.settings, "id", None)
        given = [*flags, source.label or "", id_flag or "", *chain(*source.options.columns.values())]
        plain_text = not (source.labelled or flags or id_flag)
        self.read = partial(read_table, known=KNOWN_NAMES, given=given, labelled=source.labelled, plain_text=plain_text)
        self.source, self.table = source, self.read(source)
        self.names = [plain_name(name) for name in self.table.names]
        # Labelled rows are all held in memory, so all have a say. Others are streamed.
        self.held = self._annotated(list(self.table.rows)) if source.labelled else list(islice(self.table.rows, 1))
        self.table = self.table._replace(rows=chain(self.held, self.table.rows))
        source.require_examples(len(self.held))
        ids = [self.find(id_flag, "--id")] if id_flag else [self.names.index(n) for n in IDS if n in self.names]
        self.id = ids[0] if ids else None

    def _annotated(self, rows: list[Row]) -> list[Row]:
        """Without what is no example: annotations that were rejected, and a spreadsheet's total."""
        source, names = self.source, self.names
        nested = {"annotations", "data"} <= set(names)
        require(not nested, f"{source.name} is Label Studio's full export: export it as JSON-MIN or CSV")
        annotated = plain_name(source.label) != "answer" if source.label else not ANNOTATIONS.isdisjoint(names)
        for name, (kept, rejected) in VERDICTS.items():
            said = [str(row.cells[names.index(name)] or "").casefold() for row in rows if annotated and name in names]
            if said and {*said} <= {"", *kept, *rejected}:
                for row in compress(rows, (x in rejected for x in said)):
                    source.note("rows that the annotator rejected or skipped, left out", row.where)
                rows = list(compress(rows, (x not in rejected for x in said)))
        words = [str(x) for row in rows[-1:] for x in row.cells if x and not NUMBER.fullmatch(str(x))]
        if not source.has_records and TOTAL.fullmatch(" ".join(words).rstrip(":")):
            source.note("totals at the end, left out", rows.pop().where)
        return rows

    @cached_property
    def evidence(self) -> list[list[Any]]:
        """The cells of all labelled rows. Of others, the starts of the cells of rows from all through the data."""
        if self.source.labelled:
            return [row.cells for row in self.held]
        draw, rows = Random(0), self.read(self.source.heldout_part()).rows
        starts = ([x if x is None else str(x)[:200] for x in row.cells] for row in rows)
        return heapq.nsmallest(1000, starts, key=lambda _: draw.random())

    def identity(self, row: Row) -> dict[str, Any]:
        """What ties an answer to its row."""
        if self.id is None:
            return {"row": row.number}
        id = row.cells[self.id]
        return {"row": row.number, "id": id if isinstance(id, int | None) else self.source.text(str(id), row.where)}

    def settle(self, texts: list[int], label: list[int]) -> None:
        """Says which columns are read, and keeps them for later files."""
        source, chosen = self.source, {"text": texts, "label": label}
        if set(texts) & set(label):
            self.refuse("the text and the label cannot be one column", "--text and --label")
        described = "; ".join(f"{role} in column {self.describe(found)}" for role, found in chosen.items() if found)
        log.info("%s: %s%s", source.name, described, "" if any(self.names) else "; no header")
        names = {role: [self.table.names[n] for n in found] for role, found in chosen.items()}
        source.remember(columns={role: found for role, found in names.items() if all(found)})
        if not any(self.names):
            source.remember(column_numbers=chosen, width=len(self.names))
        if label and not source.label_names:
            source.label_names = self.table.label_names.get(names["label"][0], [])
        if len(label) == 1 and not source.label_names:
            cells = (row.cells[label[0]] for row in self.held)
            kinds = {type(x) for cell in cells for x in (cell if isinstance(cell, list) else [cell]) if x is not None}
            source.remember(label_type="bool" if kinds == {bool} else "number" if kinds <= {int, float} else "str")

    def trained(self, role: str) -> list[int]:
        """The columns that training read, if this table has them."""
        options = self.source.options
        if not any(self.names) and len(self.names) == options.width:
            return [number % options.width for number in options.column_numbers.get(role, [])]
        return self.first_of([options.columns.get(role, [])], f"--{role}")

    def describe(self, columns: Sequence[int]) -> str:
        return ", ".join(f"{n + 1} {self.table.names[n] or str(self.held[0].cells[n])[:24]!r}" for n in columns)

    def refuse(self, problem: str, flag: str) -> NoReturn:
        listed = self.describe(range(min(len(self.names), 30)))
        raise InputError(f"{self.source.name}: {problem}; its columns are {listed}: choose with {flag}")

    def find(self, wanted: str, flag: str) -> int:
        return find_column(self.table.names, wanted, lambda problem: self.refuse(f"it has {problem}", flag))

    def first_of(self, layouts: Sequence[Sequence[str]], flag: str) -> list[int]:
        layout = next((names for names in layouts if names and all(plain_name(n) in self.names for n in names)), ())
        return [self.find(name, flag) for name in layout]

    def named(self, given: Sequence[str], role: str, layouts: Sequence[Sequence[str]]) -> list[int]:
        """The columns that the role's flag gives, or training's, or those of the first layout that the table has."""
        flag = f"--{role}"
        found = [self.find(name, flag) for name in given] or self.trained(role) or self.first_of(layouts, flag)
        if not found:
            self.refuse(f"expected {' and '.join(map(repr, layouts[0]))}", flag)
        return found

    def values(self, column: int) -> list[str]:
        return [str(cells[column]) for cells in self.evidence if cells[column] not in (None, "")]

    def _prose(self) -> list[int]:
        labels = [*LABELS, *LIKELY_LABELS, plain_name(self.source.label or "label")]
        return [n for n, name in enumerate(self.names) if name not in labels and is_prose(self.values(n))]

    def _given_texts(self) -> list[int]:
        return [self.find(name, "--text") for name in self.source.settings.text] or self.trained("text")

    def _tuple_texts(self, trained: int) -> list[int]:
        """In Python a pair is written (a, b), and a label follows its texts."""
        count, labelled = len(self.names) - self.source.labelled, self.source.labelled
        if not self.source.memory or any(self.names) or count not in (1, 2) or trained not in (0, count):
            return []
        numbers = any(all(map(NUMBER.fullmatch, self.values(n))) for n in range(count))
        label_first = labelled and is_prose(self.values(count))
        return [] if numbers or label_first else list(range(count))

    def texts(self) -> list[int]:
        found = self._given_texts() or self.first_of(TEXTS, "--text")
        if len(found) > 2:
            self.refuse("this task reads one text or a pair", "--text")
        options = self.source.options
        trained = options.columns.get("text") or [f"column {n + 1}" for n in options.column_numbers.get("text", [])]
        if not (found := found or self._tuple_texts(len(trained))):
            found = self._prose() if len(self.names) > 1 else [0]
            if len(found) != 1:
                self.refuse("it is not clear which column holds the text", "--text")
        if trained and len(trained) != len(found) and not self.source.settings.text:
            self.refuse(f"training read {' and '.join(map(repr, trained))}", "--text")
        return found

    def prompt_and_choices(self) -> list[int]:
        if found := self._given_texts():
            return found
        # A label counts the choices in the order of their names, wherever they stand.
        choices = [n for *_, n in sorted((len(x), x, n) for n, x in enumerate(self.names) if CHOICE.fullmatch(x))]
        prose = [n for n in self._prose() if n not in choices]
        if choices and (prompt := self.first_of([["sent1"]], "--text") or (prose if len(prose) == 1 else [])):
            return prompt + choices
        if any(self.names) or len(prose) < 3:
            self.refuse("it is not clear which columns hold the prompt and the choices", "--text PROMPT CHOICE...")
        return list(range(prose[0], prose[-1] + 1))

    def flags(self, among: Iterable[int]) -> list[int]:
        """The columns that say yes or no. One with a few other values is among them, so that those are reported."""
        keys = {n: [label_key(value) for value in self.values(n) if not is_missing(value)] for n in among}
        return [n for n, own in keys.items() if sum(key in FLAGS for key in own) > 0.9 * len(own)]

    def label(self, texts: Sequence[int]) -> int:
        if self.source.label:
            return self.find(self.source.label, "--label")
        layouts = [[name] for name in LABELS + ["accept"] * ("answer" in self.names)]
        if found := self.trained("label") or self.first_of(layouts, "--label"):
            return found[0]
        others = {n: self.values(n) for n, name in enumerate(self.names) if n not in texts and name not in IDS}
        # Many whole numbers that all differ are ids.
        others = {n: x for n, x in others.items() if x and not (len(set(x)) == len(x) > 20 and "".join(x).isdecimal())}
        likely = [n for n in others if self.names[n] in LIKELY_LABELS or self.table.names[n] in self.table.label_names]
        if len(found := likely or list(others)) > 1 and not any(self.names):
            # CoLA and CODAH have no header, and one column of digits among other codes.
            found = [n for n in found if 2 * sum(label_key(x) in DIGITS for x in others[n]) > len(others[n])]
        if len(found) != 1:
            joined = any(re.fullmatch(r"\w+([,;|]\w+)+", value) for n in others for value in others[n])
            several = f", or {SEVERAL_LABELS}" * (joined or len(self.flags(others)) > 1)
            self.refuse("it is not clear which column holds the label", f"--label{several}")
        return found[0]
