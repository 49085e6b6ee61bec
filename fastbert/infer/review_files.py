"""Writes a review as two tables and a picture."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fastbert.files import write_whole
from fastbert.infer.writing import write_answers

if TYPE_CHECKING:
    from fastbert.tasks.review import Review

FILES = CLASSES, MISTAKES, PICTURE = "classes.csv", "mistakes.csv", "confusion.png"
MOST_DRAWN = 30
LONGEST_NAME = 30
log = logging.getLogger(__name__)


def write_review(review: "Review", folder: Path) -> None:
    if review.mistakes:
        write_answers(folder / MISTAKES, review.mistakes)
    else:
        with write_whole(folder / MISTAKES) as stream:
            stream.write(b"row,where\r\n")
    if review.classes:
        write_answers(folder / CLASSES, review.class_rows())
    else:
        (folder / CLASSES).unlink(missing_ok=True)
    if review.confusions:
        draw_confusions(review, folder / PICTURE)
    else:
        (folder / PICTURE).unlink(missing_ok=True)
    log.info("rows that the model got wrong: %d, in %s", len(review.mistakes), folder / MISTAKES)


def _fonts_for(text: str) -> tuple[list[str], set[str]]:
    """The installed font families that it takes to draw the text, and the characters that none has."""
    from matplotlib import font_manager

    families, missing = [], set(text)
    installed = {
        font.name for font in font_manager.fontManager.ttflist if font.style == "normal" and font.weight == 400
    }
    # Last Resort has a box for every character, and TeX's fonts have symbols in the place of letters.
    for family in ["DejaVu Sans", *sorted(name for name in installed if not name.startswith(("Last Resort", "cm")))]:
        if not missing:
            break
        try:
            font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
        except (OSError, RuntimeError):  # Removed since matplotlib listed it, or made of bitmaps.
            continue
        has = font.get_charmap()
        if drawn := {character for character in missing if ord(character) in has}:
            families.append(family)
            missing -= drawn
    return families or ["DejaVu Sans"], missing


def _captions(names: Sequence[str], classes: Sequence[str], path: Path) -> tuple[list[str], list[str]]:
    """What to write for each name, and in which fonts. One that would be unreadable or ambiguous gets its number."""
    short = [" ".join(name.split()) for name in names]
    short = [name if len(name) <= LONGEST_NAME else f"{name[:LONGEST_NAME]}…" for name in short]
    families, missing = _fonts_for("".join(short) + "#0123456789")
    if missing:
        log.warning(
            "no installed font has all the labels' characters, so %s shows some by their numbers in %s. Install one, "
            "such as Noto Sans CJK, and delete matplotlib's cache of fonts", path, CLASSES,
        )  # fmt: skip
    unclear = [not missing.isdisjoint(caption) or short.count(caption) > 1 for caption in short]
    numbers = {name: f"#{number}" for number, name in enumerate(classes)}
    return [numbers.get(name, x) if hide else x for name, x, hide in zip(names, short, unclear, strict=True)], families


def confusion_figure(review: "Review", path: Path) -> Any:
    from matplotlib.figure import Figure

    errors: Counter[str] = Counter()
    for (wanted, given), count in review.confusions.items():
        errors.update(dict.fromkeys((wanted, given), count * (wanted != given)))
    drawn = {name for name, _ in errors.most_common(MOST_DRAWN)}
    names = [name for name in dict.fromkeys([*review.classes, *errors]) if name in drawn]
    counts = np.array([[review.confusions[wanted, given] for given in names] for wanted in names])
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    captions, families = _captions(names, review.classes, path)
    side = 3 + 0.4 * len(names) + 0.08 * max(map(len, captions))
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.subplots()
    plain: dict[str, Any] = {"parse_math": False, "usetex": False, "fontfamily": families}
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(names)), captions, rotation=45, ha="right", rotation_mode="anchor", **plain)
    axes.set_yticks(range(len(names)), captions, **plain)
    some = f"\nthe {len(names)} most confused of {len(errors)} classes" * (len(errors) > len(names))
    axes.set(xlabel="predicted", ylabel="true", title=f"counts, shaded by their share of the row{some}")
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, size=8, in_layout=False)
    return figure


def draw_confusions(review: "Review", path: Path) -> None:
    with write_whole(path) as stream:
        confusion_figure(review, path).savefig(stream, dpi=100, format="png")
