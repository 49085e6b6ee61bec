"""Makes checked settings of flags, keywords and YAML files, and a function of keywords of one that takes settings."""

import dataclasses
import difflib
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, get_args, get_origin

from jsonargparse import ArgumentError, ArgumentParser

from fastbert.errors import InputError, require
from fastbert.recipe import over_files

Keywords = ParamSpec("Keywords")
Settings = TypeVar("Settings")
Result = TypeVar("Result")
PATHS = {"model", "output", "data", "tokenizer", "optimizer_from", "deepspeed_config"}
DESCRIBED = {int: "a whole number", float: "a number", bool: "True or False", str: "a string", type(None): "None"}


def holds_data(field: dataclasses.Field[Any]) -> bool:
    return bool(field.metadata.get("data") or field.metadata.get("positional"))


def _plain(value: Any, kind: Any) -> Any:
    """As jsonargparse takes it. One value will do for a list, and a number for a column."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if get_origin(kind) is list:
        several = isinstance(value, Iterable) and not isinstance(value, str)
        return [_plain(item, *get_args(kind)) for item in (value if several else [value])]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value) if kind in (str, str | None) and type(value) is int else value


def _describe(kind: Any) -> str:
    if get_origin(kind) is list:
        return f"a list, each {_describe(get_args(kind)[0])}"
    return " or ".join(map(_describe, get_args(kind))) or DESCRIBED.get(kind, repr(kind))


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    if holds_data(field):
        return value
    value = _plain(value, field.type)
    # jsonargparse would read a string as YAML, in which "#" is None.
    if not (isinstance(value, str) and field.type in (str, str | None)):
        parser = ArgumentParser(exit_on_error=False)
        parser.add_argument("--value", type=field.type)
        try:
            value = parser.parse_object({"value": value}).value
        except ArgumentError:
            raise InputError(f"{field.name} must be {_describe(field.type)}, not {repr(value)[:80]}") from None
    if field.name not in PATHS or not isinstance(value, str | list):
        return value
    # As strings, since a Path would turn ./base, which is a folder, into base, which is a size.
    return list(map(os.path.expanduser, value)) if isinstance(value, list) else os.path.expanduser(value)


def _default(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default


def checked_values(
    settings_class: Any, called: str, given: Mapping[str, Any], configs: Sequence[Any], dashes: str = ""
) -> dict[str, Any]:
    """What the class is to be made of: `given`, over the files `configs`, over any recipe."""
    fields = {field.name: field for field in dataclasses.fields(settings_class)}
    values = over_files(given, configs, settings_class)
    for name in values:
        if name not in fields:
            near = "".join(f": try {x!r}" for x in difflib.get_close_matches(str(name), fields, n=1))
            raise InputError(f"{called} has no setting {name!r}{near}")
    for name, field in fields.items():
        value, optional = values.get(name, _default(field)), field.default is None or type(None) in get_args(field.type)
        if value is inspect.Parameter.empty or (value is None and not optional):
            raise InputError(f"{called} needs {dashes * (not field.metadata.get('positional'))}{name}")
    return {name: _checked(fields[name], value) for name, value in values.items()}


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
            given = dict(zip(positional, arguments, strict=False)) | keywords
            values = checked_values(settings_class, called, given, [config] if config else [])
            try:
                return function(settings_class(**values))  # type: ignore[call-arg]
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
