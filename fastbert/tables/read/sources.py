"""What a user gave as data: files, or rows in memory."""

import hashlib
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from fastbert.errors import require
from fastbert.tables.read.files import ARROW, JSON, PARQUET, extension, files_under, matches
from fastbert.tables.read.structured import Records, memory_records
from fastbert.tables.settings import TableSettings

WORRYING_UNKNOWN_SHARE = 0.05
log = logging.getLogger(__name__)
T = TypeVar("T")

TRAIN = ("train", "training")
DEV = ("validation", "dev", "valid", "val", "eval")
SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join([*TRAIN, *DEV, 'test'])})(?![a-z])(?:_[a-z]+)?")
HUB_FILE = re.compile(r"(?!data-)(.+)-\d{5}-of-\d{5}")
NO_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\..*)?|_.*|.*\.(md|py)", re.IGNORECASE)
TABLE_FILE = re.compile(r".*\.(csv|tsv|txt|jsonl?|parquet|arrow|xlsx|conllu?)(\.\w+)?")


class Source:
    """One split of a user's data, with a tally of all in it that could not be used as it stood.

    A string or a Path names a file, a glob or a folder, and a list of Paths names several. Anything else is data in
    memory, which messages call `flag`. Where there are several splits, the first of `splits` that exists is taken.
    """

    def __init__(self, data: Any, settings: TableSettings, flag: str = "--data", splits: Sequence[str] = ()) -> None:
        self.settings = settings
        self.counts: Counter[str] = Counter()
        self.first: dict[str, str] = {}
        self.keeps_spaces = False
        """Whether the cells of a CSV file keep the spaces at their ends, as character offsets need."""
        self.files: list[Path] = []
        self.memory: Records | None = None
        self.suffix, self.has_records = "", True
        """The first file's, such as ".csv" for a.CSV.gz, and whether values come with their types."""
        if names := named_paths(data):
            self.name = names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
            found = (file for name in names for match in matches(name) for file in _split_files(match, splits))
            self.files = list({file.resolve(): file for file in found}.values())
            self.suffix = extension(self.files[0])
            self.has_records = self.suffix in PARQUET + ARROW + JSON
            return
        self.name = flag
        if isinstance(data, Mapping) and data and all(hasattr(split, "features") for split in data.values()):
            data = _choose_split(data, splits, flag, "give one of them")
        if isinstance(data, list) and data and all(map(_is_table_file, data)):
            require(False, f"{flag} is a list of strings, which are texts: to read those files, give each as a Path")
        self.memory = memory_records(data, flag)

    def fingerprint(self) -> str:
        """Of the content alone. For one file it is the file's SHA-256."""
        if self.memory:
            digest = hashlib.sha256(ascii(self.memory.label_names).encode())
            for _, record in self.memory.read():
                digest.update(ascii(record).encode())
            return digest.hexdigest()
        digests = []
        for path in self.files:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        return hashlib.sha256("".join(digests).encode()).hexdigest() if digests[1:] else digests[0]

    def locate(self, path: Path, where: str) -> str:
        """Puts the file's name before `where`, if the source's own name does not say it."""
        return where if len(self.files) == 1 and self.name.endswith(path.name) else f"{path.name}, {where}"

    def note(self, what: str, where: str) -> None:
        self.counts[what] += 1
        self.first.setdefault(what, where)

    def notes(self) -> list[str]:
        return [f"{what}: {count:,} (first at {self.first[what]})" for what, count in self.counts.items()]

    def report(self) -> None:
        for note in self.notes():
            log.warning("%s: %s", self.name, note)

    def require_examples(self, count: int) -> None:
        require(count, "; ".join([f"{self.name} holds no examples that can be used", *self.notes()[:3]]))


def named_paths(data: Any) -> list[str]:
    """Empty if `data` is in memory."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    several = isinstance(data, list | tuple) and all(isinstance(item, str | os.PathLike) for item in data)
    return list(map(os.fspath, data)) if several and any(isinstance(item, os.PathLike) for item in data) else []


def _is_table_file(item: Any) -> bool:
    return isinstance(item, str) and bool(TABLE_FILE.fullmatch(item[:4096])) and os.path.isfile(item)


def _choose_split(found: Mapping[str, T], splits: Sequence[str], name: object, advice: str) -> T:
    chosen = list(found) if len(found) == 1 else [split for split in splits if split in found]
    require(chosen, f"{name} holds several splits ({', '.join(split or 'unnamed' for split in found)}): {advice}")
    return found[chosen[0]]


def _split_of(file: Path, folder: Path) -> str:
    if (folder / "dataset_dict.json").is_file():
        return file.relative_to(folder).parts[0]
    if match := HUB_FILE.match(file.name):
        return match[1]
    match = SPLIT_WORD.search(file.relative_to(folder).as_posix().lower())
    return match[0] if match else ""


def _split_files(path: Path, splits: Sequence[str]) -> list[Path]:
    if not path.is_dir():
        return list(files_under(path))
    found = defaultdict(list)
    for file in files_under(path):
        if not NO_DATA.fullmatch(file.name):
            found[_split_of(file, path)].append(file)
    require(found, f"{path} holds no data files")
    advice = "name the files or the folder of one, or give a glob in quotes"
    files = _choose_split(found, splits, path, advice)
    kinds = sorted(set(map(extension, files)))
    require(len(kinds) == 1, f"{path} holds several kinds of files ({', '.join(kinds)}): {advice}")
    subsets = sorted({file.parent.name for file in files if _split_of(file, file.parent)})
    require(len(subsets) < 2, f"{path} holds several subsets ({', '.join(subsets[:10])}): {advice}")
    return files


def warn_of_unknown(unknown: int, tokens: int, where: object) -> None:
    """Says so if many of the `tokens` of a text, which `where` names, are the unknown token."""
    if unknown > WORRYING_UNKNOWN_SHARE * tokens:
        log.warning(
            "Warning: %.0f%% of the tokens of %s are unknown ([UNK]): the tokenizer does not suit this text. "
            "Choose one for its language and casing, or check --encoding",
            100 * unknown / tokens,
            where,
        )
