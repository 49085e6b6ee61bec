"""Recipes: named YAML files of pre-training settings, which lie under the settings that the user gives."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jsonargparse import get_loader

from fastbert.errors import require

# The wheel carries them inside the package. In a checkout they lie beside it.
PACKAGED = Path(__file__).parent / "recipes"
FOLDER = PACKAGED if PACKAGED.is_dir() else Path(__file__).parents[1] / "recipes"


def recipe_values(given: Mapping[str, Any], default_model: str) -> dict[str, Any]:
    """What the recipe named in `given` sets, for `given` to override. A recipe may have a value for each size."""
    if (name := given.get("recipe")) is None:
        return {}
    names = sorted(path.stem for path in FOLDER.glob("*.yaml"))
    require(name in names, f"--recipe {name} is unknown: choose from {', '.join(names)}, or give a file to --config")
    values = get_loader("yaml")((FOLDER / f"{name}.yaml").read_text("utf-8"))
    model = str(given.get("model", values.get("model", default_model)))
    for setting in [setting for setting, value in values.items() if isinstance(value, dict)]:
        by_size = values.pop(setting)
        if setting not in given:
            advice = f"give --{setting}, or one of {', '.join(by_size)}"
            require(model in by_size, f"--recipe {name} has no --{setting} for --model {model}: {advice}")
            values[setting] = by_size[model]
    return values
