"""Decides which columns of a table hold its texts and its label."""

import logging
import re
from collections.abc import Sequence
from itertools import chain
from typing import Any, NoReturn

from fastbert.errors import InputError
from fastbert.tables.labelled.source import TaskSource
from fastbert.tables.read.header import NUMBER, plain_name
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
KNOWN_NAMES = {*(name for names in TEXTS for name in names), *LABELS, *LIKELY_LABELS, *IDS, "passage", "sent1"}
FLAGS = dict.fromkeys(["1", "true", "yes", "y", "x"], True) | dict.fromkeys(["0", "false", "no", "n"], False)
SEVERAL_LABELS = "if a text may have several labels, train with --task multilabel, and for entities with --task tag"
log = logging.getLogger(__name__)


class Columns:
    def __init__(self, source: TaskSource) -> None:
        flags, id_flag = source.settings.text, getattr(source.settings, "id", None)
        given = [*flags, source.label or "", id_flag or "", *chain(*source.options.columns.values())]
        plain_text = not (source.labelled or flags or id_flag)
        self.source = source
        self.table = read_table(source, KNOWN_NAMES, given, labelled=source.labelled, plain_text=plain_text)
        source.require_examples(len(self.table.sample))
        self.names = [plain_name(name) for name in self.table.names]
        ids = [self.find(id_flag, "--id")] if id_flag else [self.names.index(n) for n in IDS if n in self.names]
        self.id = ids[0] if ids else None

    def identity(self, row: Row) -> dict[str, Any]:
        """What ties an answer to its row."""
        if self.id is None:
            return {"row": row.number}
        id = row.cells[self.id]
        return {"row": row.number, "id": id if isinstance(id, int | None) else self.source.text(str(id), row.where)}

    def settle(self, texts: list[int], label: list[int]) -> None:
        """Says which columns are read, and keeps them for later files."""
        source, chosen = self.source, {"text": texts, "label": label}
        described = "; ".join(f"{role} in column {self.describe(found)}" for role, found in chosen.items() if found)
        log.info("%s: %s%s", source.name, described, "" if any(self.names) else "; no header")
        names = {role: [self.table.names[n] for n in found] for role, found in chosen.items()}
        source.remember(columns={role: found for role, found in names.items() if all(found)})
        if not any(self.names):
            source.remember(column_numbers=chosen, width=len(self.names))
        if label and not source.label_names:
            source.label_names = self.table.label_names.get(label[0], [])

    def trained(self, role: str) -> list[int]:
        """The columns that training read, if this table has them."""
        options = self.source.options
        if not any(self.names) and len(self.names) == options.width:
            return [number % options.width for number in options.column_numbers.get(role, [])]
        return self.first_of([options.columns.get(role, [])], f"--{role}")

    def describe(self, columns: Sequence[int]) -> str:
        names = self.table.names
        return ", ".join(f"{n + 1} {names[n] or str(self.table.sample[0].cells[n])[:24]!r}" for n in columns)

    def refuse(self, problem: str, flag: str) -> NoReturn:
        listed = self.describe(range(min(len(self.names), 30)))
        raise InputError(f"{self.source.name}: {problem}; its columns are {listed}: choose with {flag}")

    def find(self, wanted: str, flag: str) -> int:
        found = [n for n, name in enumerate(self.table.names) if name == wanted]
        found = found or [n for n, name in enumerate(self.names) if name == plain_name(wanted)]
        if not found and wanted.isdecimal() and 0 < int(wanted) <= len(self.names):
            return int(wanted) - 1
        if len(found) != 1:
            self.refuse(f"{'several columns are' if found else 'no column is'} named {wanted!r}", flag)
        return found[0]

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
        return [str(row.cells[column]) for row in self.table.sample if row.cells[column] not in (None, "")]

    def _is_prose(self, column: int) -> bool:
        """Most values differ, and have several words or are in a script that needs no spaces."""
        values = self.values(column)
        wordy = sum(bool(re.search(r"[^\W\d]\S* +\S|[\u0e00-\U0003ffff]{3}", value)) for value in values)
        return 2 * wordy > len(values) and 2 * len(set(values)) > len(values)

    def _prose(self) -> list[int]:
        labels = [*LABELS, *LIKELY_LABELS, plain_name(self.source.label or "label")]
        return [n for n, name in enumerate(self.names) if name not in labels and self._is_prose(n)]

    def _given_texts(self) -> list[int]:
        given = [self.find(name, "--text") for name in self.source.settings.text]
        return given or self.trained("text")

    def _tuple_texts(self, trained: int) -> list[int]:
        """In Python a pair is written (a, b), and a label follows its texts."""
        count, labelled = len(self.names) - self.source.labelled, self.source.labelled
        if not self.source.memory or any(self.names) or count not in (1, 2) or trained not in (0, count):
            return []
        numbers = any(all(map(NUMBER.fullmatch, self.values(n))) for n in range(count))
        label_first = labelled and self._is_prose(count)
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
        choices = [n for n, name in enumerate(self.names) if CHOICE.fullmatch(name)]
        prose = [n for n in self._prose() if n not in choices]
        if choices and (prompt := self.first_of([["sent1"]], "--text") or (prose if len(prose) == 1 else [])):
            return prompt + choices
        if any(self.names) or len(prose) < 3:
            self.refuse("it is not clear which columns hold the prompt and the choices", "--text PROMPT CHOICE...")
        return list(range(prose[0], prose[-1] + 1))

    def _is_id(self, column: int) -> bool:
        values = self.values(column)
        return self.names[column] in IDS or (len(set(values)) == len(values) > 20 and all(map(str.isdecimal, values)))

    def _is_digits(self, column: int) -> bool:
        values = self.values(column)
        return 2 * sum(bool(re.fullmatch(r"\d([.,]0+)?", value)) for value in values) > len(values)

    def flags(self, among: Sequence[int], rows: Sequence[Row]) -> list[int]:
        """The columns that say yes or no. One with a few other values is among them, so that those are reported."""

        def says(column: int) -> bool:
            values = [str(row.cells[column]).strip().casefold().removesuffix(".0") for row in rows]
            values = [value for value in values if value not in ("", "none", "nan", "-1")]
            return sum(value in FLAGS for value in values) > 0.9 * len(values)

        return list(filter(says, among))

    def label(self, texts: Sequence[int]) -> int:
        if self.source.label:
            found = [self.find(self.source.label, "--label")]
        else:
            named = self.trained("label") or self.first_of([[name] for name in LABELS], "--label")
            others = [n for n in range(len(self.names)) if n not in texts and self.values(n) and not self._is_id(n)]
            likely = [n for n in others if self.names[n] in LIKELY_LABELS or n in self.table.label_names]
            found = named or likely or others
        if len(found) > 1 and not any(self.names):
            # CoLA and CODAH have no header, and one column of digits among other codes.
            found = [n for n in found if self._is_digits(n)]
        if len(found) != 1 or found[0] in texts:
            rest = [n for n in range(len(self.names)) if n not in texts]
            joined = any(re.fullmatch(r"\w+([,;|]\w+)+", value) for n in rest for value in self.values(n))
            several = f", or {SEVERAL_LABELS}" * (joined or len(self.flags(rest, self.table.sample)) > 1)
            self.refuse("it is not clear which column holds the label", f"--label{several}")
        return found[0]
