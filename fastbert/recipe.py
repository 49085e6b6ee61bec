"""Settings from YAML files: a recipe that comes with the package, under the user's config files, under the flags."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jsonargparse import get_loader

from fastbert.errors import InputError, first_line, require
from fastbert.files import user_path

# The wheel carries them inside the package. In a checkout they lie beside it.
PACKAGED = Path(__file__).parent / "recipes"
FOLDER = PACKAGED if PACKAGED.is_dir() else Path(__file__).parents[1] / "recipes"
RECIPES = {path.stem: path for path in sorted(FOLDER.glob("*.yaml"))}


def _read(path: Any) -> dict[str, Any]:
    try:
        values = get_loader("yaml")(user_path(path).read_text("utf-8-sig")) or {}
    except Exception as error:  # Those of the system, of decoding, and of YAML.
        shipped = isinstance(error, FileNotFoundError) and Path(path).stem in RECIPES
        advice = f". For the recipe of that name, give --recipe {Path(path).stem}" if shipped else ""
        raise InputError(f"--config {path} cannot be read: {first_line(error)}{advice}") from error
    require(isinstance(values, dict), f"--config {path} must map settings to values")
    return values


def over_files(given: Mapping[str, Any], configs: Sequence[Any], settings_class: Any) -> dict[str, Any]:
    """`given`, and what the files add to it. Where there are recipes, a file may have a value for each size."""
    files = [(f"--config {path}", _read(path)) for path in configs]
    found = {setting: (origin, value) for origin, values in files for setting, value in values.items()}
    values = {setting: value for setting, (_, value) in found.items()} | dict(given)
    if not hasattr(settings_class, "recipe"):
        return values
    if (name := values.get("recipe")) is not None:
        advice = f"choose from {', '.join(RECIPES)}, or give a file to --config"
        require(str(name) in RECIPES, f"--recipe {name} is unknown: {advice}")
        recipe = _read(RECIPES[name])
        found, values = {x: (f"--recipe {name}", value) for x, value in recipe.items()} | found, recipe | values
    model = str(values.get("model", settings_class.model))
    for setting, (origin, by_size) in found.items():
        if isinstance(by_size, dict) and setting not in given:
            advice = f"give --{setting}, or one of {', '.join(map(str, by_size))}"
            require(model in by_size, f"{origin} has no --{setting} for --model {model}: {advice}")
            values[setting] = by_size[model]
    return values
