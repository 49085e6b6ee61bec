"""Makes a function of a settings dataclass into one of keywords, which are checked as the command's flags are."""

import dataclasses
import difflib
import functools
import inspect
import numbers
import os
import types
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar, Union, get_args, get_origin

from jsonargparse import get_loader

from fastbert.errors import InputError, first_line, require
from fastbert.files import user_path
from fastbert.recipe import recipe_values

Keywords = ParamSpec("Keywords")
Settings = TypeVar("Settings")
Result = TypeVar("Result")
PATHS = {"model", "output", "data", "tokenizer", "optimizer_from", "deepspeed_config"}
DESCRIBED = {int: "a whole number", float: "a number", bool: "True or False", str: "a string", type(None): "None"}


def _converted(value: Any, kind: Any) -> Any:
    """Raises TypeError if the value is not of that kind. One value will do for a list, and a number for a column."""
    options = get_args(kind)
    if get_origin(kind) in (Union, types.UnionType):
        for option in options:
            try:
                return _converted(value, option)
            except TypeError:
                continue
    elif get_origin(kind) is list:
        lone = isinstance(value, str | os.PathLike | numbers.Number)
        return [_converted(item, options[0]) for item in ([value] if lone else value)]
    elif get_origin(kind) is Literal:
        if any(type(value) is type(option) and value == option for option in options):
            return value
    elif isinstance(value, bool) or value is None:
        if type(value) is kind:
            return value
    elif kind is str and isinstance(value, str | os.PathLike | numbers.Integral):
        return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    elif (kind is int and isinstance(value, numbers.Integral)) or (kind is float and isinstance(value, numbers.Real)):
        return kind(value)  # type: ignore[call-overload]
    raise TypeError


def _describe(kind: Any) -> str:
    if get_origin(kind) is list:
        return f"a list, each {_describe(get_args(kind)[0])}"
    return " or ".join(map(_describe, get_args(kind))) or DESCRIBED.get(kind, repr(kind))


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    if field.metadata.get("data") or field.metadata.get("positional"):
        return value
    try:
        value = _converted(value, field.type)
    except TypeError:
        raise InputError(f"{field.name} must be {_describe(field.type)}, not {repr(value)[:80]}") from None
    if field.name not in PATHS or value is None:
        return value
    # As strings, since a Path would turn ./base, which is a folder, into base, which is a size.
    return list(map(os.path.expanduser, value)) if isinstance(value, list) else os.path.expanduser(value)


def _read_config(path: Any) -> dict[str, Any]:
    try:
        values = get_loader("yaml")(user_path(path).read_text("utf-8"))
    except Exception as error:  # Those of the system, of decoding, and of YAML.
        raise InputError(f"config {path} cannot be read: {first_line(error)}") from error
    require(isinstance(values, dict), f"config {path} must map settings to values")
    return values


def _default(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default


def takes(
    settings_class: Callable[Keywords, Settings],
) -> Callable[[Callable[[Settings], Result]], Callable[Keywords, Result]]:
    """As on the command line, `config` names a YAML file of settings, which the other keywords override."""
    fields = {field.name: field for field in dataclasses.fields(settings_class)}  # type: ignore[arg-type]
    needed = [name for name, field in fields.items() if _default(field) is inspect.Parameter.empty]
    positional = [name for name, field in fields.items() if field.metadata.get("positional")]

    def decorate(function: Callable[[Settings], Result]) -> Callable[Keywords, Result]:
        @functools.wraps(function)
        def call(*arguments: Any, config: Any = None, **keywords: Any) -> Result:
            called = f"fastbert.{function.__name__}"
            require(len(arguments) <= len(set(positional) - set(keywords)), f"{called} takes its settings as keywords")
            values = (
                (_read_config(config) if config else {}) | dict(zip(positional, arguments, strict=False)) | keywords
            )
            for name in values:
                near = "".join(f": try {x!r}" for x in difflib.get_close_matches(str(name), fields, n=1))
                require(name in fields, f"{called} has no setting {name!r}{near}")
            if "recipe" in fields:
                values = recipe_values(values, str(fields["model"].default)) | values
            missing = [name for name in needed if values.get(name) is None]
            require(not missing, f"{called} needs {', '.join(missing)}")
            try:
                return function(settings_class(**{name: _checked(fields[name], x) for name, x in values.items()}))  # type: ignore[call-arg]
            except OSError as error:
                raise InputError(str(error)) from error

        kinds = {False: inspect.Parameter.KEYWORD_ONLY, True: inspect.Parameter.POSITIONAL_OR_KEYWORD}
        parameters = [
            inspect.Parameter(
                name, kinds[name in positional], default=_default(fields[name]), annotation=fields[name].type
            )
            for name in dict.fromkeys([*positional, *needed, *fields])
        ]
        parameters.append(inspect.Parameter("config", kinds[False], default=None, annotation=str | None))
        call.__signature__ = inspect.signature(function).replace(parameters=parameters)  # type: ignore[attr-defined]
        flags = f"The keywords are the flags that `fastbert {function.__name__} --help` describes."
        call.__doc__ = "\n\n".join(inspect.cleandoc(x) for x in (settings_class.__doc__, function.__doc__, flags) if x)
        return call

    return decorate
