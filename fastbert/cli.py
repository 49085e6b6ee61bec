"""Turns a command line into a command's settings, and its failures into one line.

A command is a module of `fastbert.commands` with a `Settings` dataclass and `run(settings)`. It imports
torch and transformers inside `run`, so that `--help` and a mistyped flag answer at once.
"""

import dataclasses
import importlib
import io
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, get_args, get_origin

from jsonargparse import ArgumentParser, set_parsing_settings

from fastbert.errors import InputError

COMMANDS = {
    "prepare": "turn raw text into a corpus",
    "sample": "show pre-training examples as the model receives them",
    "pretrain": "pre-train BERT on a corpus",
    "finetune": "fine-tune a BERT on a labelled file",
    "evaluate": "score a BERT on a corpus or a labelled file",
    "predict": "write an answer for each row of a file",
    "embed": "write a vector for each text or token of a file",
    "doctor": "check this machine, and each kernel on its GPU",
}


class Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:  # type: ignore[override]
        raise InputError(f"{' '.join(message.split())} (see `{self.prog} --help`)")


def parse(settings_class: Any, program: str, arguments: Sequence[str]) -> Any:
    """A `list[str]` field takes several values, and is positional if its metadata says so."""
    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    parser = Parser(prog=program, description=settings_class.__doc__)
    parser.add_argument("--config", action="config", help="A YAML file of these settings. Later flags override it.")
    fields = dataclasses.fields(settings_class)
    lists = [field for field in fields if get_origin(field.type) is list]
    for field in lists:
        options = {"type": get_args(field.type)[0], "nargs": "+", "help": field.metadata.get("help")}
        if field.metadata.get("positional"):
            parser.add_argument(field.name, **options)
        elif field.default_factory is dataclasses.MISSING:
            parser.add_argument(f"--{field.name}", required=True, **options)
        else:
            parser.add_argument(f"--{field.name}", default=field.default_factory(), **options)
    parser.add_class_arguments(settings_class, as_group=False, skip={field.name for field in lists})
    values = parser.parse_args(list(arguments))
    return settings_class(**{field.name: values[field.name] for field in fields})


def dispatch(arguments: Sequence[str], program: str, commands: Mapping[str, str]) -> None:
    # The deepspeed launcher puts this flag first, and also sets LOCAL_RANK.
    name, *flags = [word for word in arguments if not word.startswith("--local_rank=")] or ["--help"]
    if name in ("-h", "--help"):
        print(f"usage: {program} COMMAND [--help]\n", *(f"  {n:10}{job}" for n, job in commands.items()), sep="\n")
        return
    if name not in commands:
        raise InputError(f"unknown command {name!r}: choose from {', '.join(commands)}")
    command = importlib.import_module(f"{program}.commands.{name}")
    command.run(parse(command.Settings, f"{program} {name}", flags))


def main(
    arguments: Sequence[str] | None = None, program: str = "fastbert", commands: Mapping[str, str] = COMMANDS
) -> None:
    """`program` is the package that holds the commands: the benchmarks have their own."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger(program)
    log.handlers = [logging.StreamHandler()]
    log.propagate = False
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        dispatch(sys.argv[1:] if arguments is None else arguments, program, commands)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would fail again flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (InputError, OSError) as error:
        print(f"{program}: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
