"""How cells spell a column's name, a label, a number, or nothing."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NoReturn

# The ranges of Chinese characters, for a regular expression.
HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# What pandas and spreadsheets write where a value is missing. It is never a class.
NO_VALUE = re.compile(r"|nan|NaN|<NA>|#N/A|#[A-Z/0]+[!?]")
# What people put there, as `label_key` spells it. Beside some labels these are classes.
PLACEHOLDERS = frozenset(["-1", "-100", "-", "--", "?", "na", "n/a", "null", "\\n"])


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


@lru_cache(maxsize=1 << 16)
def label_key(label: str) -> str:
    """The same for all spellings of a label. A column of whole numbers is often saved as 1.0 or 1E+00."""
    plain = " ".join(unicodedata.normalize("NFKC", label).replace("\N{MINUS SIGN}", "-").casefold().split())
    if re.fullmatch(r"-?\d(\.\d+)?e\+0\d", plain) and float(plain).is_integer():
        return str(int(float(plain)))
    return plain if THOUSANDS.fullmatch(plain) else re.sub(r"^(-?\d+)[.,]0+$|(?<=\w)[.。]$", r"\1", plain)


def is_missing(cell: str) -> bool:
    """Where it cannot be a class: in a header, or among numbers."""
    return bool(NO_VALUE.fullmatch(cell)) or label_key(cell) in PLACEHOLDERS or label_key(cell) == "none"


def is_prose(values: Sequence[str]) -> bool:
    """Many values differ, and most have several words or are in a script that needs no spaces."""
    wordy = sum(bool(re.search(r"[^\W\d]\S* +\S|[\u0e00-\U0003ffff]{3}", value[:200])) for value in values)
    return 2 * wordy > len(values) and 2 * len(set(values)) > min(len(values), 200)


def find_column(names: Sequence[str], wanted: str, refuse: Callable[[str], NoReturn]) -> int:
    """By its name, in any spelling, or else by its number from 1."""
    found = [n for n, name in enumerate(names) if name == wanted]
    found = found or [n for n, name in enumerate(names) if plain_name(name) == plain_name(wanted)]
    if not found and wanted.isdecimal() and 0 < int(wanted[:9]) <= len(names):
        return int(wanted) - 1
    return found[0] if len(found) == 1 else refuse(f"{'several columns' if found else 'no column'} named {wanted!r}")
