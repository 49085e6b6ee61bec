"""Turns a command line into a command's settings, and its failures into one line and an exit status."""

import contextlib
import ctypes
import dataclasses
import gc
import importlib.metadata
import io
import logging
import os
import platform
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NoReturn, get_origin

import yaml
from jsonargparse import ArgumentParser, Namespace, get_loader, set_loader, set_parsing_settings

from fastbert.errors import InputError, LossyStream
from fastbert.keywords import checked_values, holds_data

COMMANDS = {
    "prepare": "turn raw text into a corpus",
    "sample": "show pre-training examples as the model receives them",
    "pretrain": "pre-train BERT on a corpus",
    "finetune": "fine-tune a BERT on a labelled file",
    "evaluate": "score a BERT on a corpus or a labelled file",
    "predict": "write an answer for each row of a file",
    "embed": "write a vector for each text or token of a file",
    "doctor": "check this machine, and each kernel on its GPU",
    "tune": "time the kernels' candidates on this GPU and keep the fastest",
}


class Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:  # type: ignore[override]
        raise InputError(f"{' '.join(message.split())} (see `{self.prog} --help`)")

    def validate(self, namespace: Namespace, *others: Any, **options: Any) -> None:
        """A file may still supply what is required."""
        options["skip_required"] = True
        super().validate(namespace, *others, **options)


def _flag_value(text: str) -> Any:
    """To YAML alone, the column or the delimiter "#" would be None."""
    with contextlib.suppress(Exception):
        return text if text.startswith(("#", "~")) else get_loader("yaml")(text)
    return text


def parse(settings_class: Any, program: str, arguments: Sequence[str]) -> Any:
    """A list takes several values. So do data and a positional field, whose values become Paths."""
    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    set_loader("flags", _flag_value)
    parser = Parser(prog=program, description=settings_class.__doc__, parser_mode="flags")
    parser.add_argument("--config", action="append", help="A YAML file of these settings. Flags override it.")
    parser.add_argument("--print_config", action="store_true", help="Print the settings as such a file, and stop.")
    fields = dataclasses.fields(settings_class)
    lists = [field for field in fields if get_origin(field.type) is list or holds_data(field)]
    for field in lists:
        options: dict[str, Any] = {"nargs": "+", "help": field.metadata.get("help")}
        if field.metadata.get("positional"):
            parser.add_argument(field.name, **options)
        elif field.default_factory is dataclasses.MISSING:
            parser.add_argument(f"--{field.name}", required=field.default is not None, **options)
        else:
            parser.add_argument(f"--{field.name}", default=field.default_factory(), **options)
    parser.add_class_arguments(settings_class, as_group=False, skip={field.name for field in lists})
    given = parser.parse_args(list(arguments), defaults=False).as_dict()
    configs, prints = given.pop("config", []), given.pop("print_config", False)
    values = checked_values(settings_class, program, given, configs, dashes="--")
    if prints:
        settings = parser.get_defaults().as_dict() | values
        print(yaml.safe_dump({field.name: settings[field.name] for field in fields}, sort_keys=False), end="")
        sys.exit()
    for name in (field.name for field in fields if holds_data(field) and values.get(field.name) is not None):
        values[name] = [Path(str(x)) for x in (values[name] if isinstance(values[name], list) else [values[name]])]
    return settings_class(**values)


def dispatch(arguments: Sequence[str], program: str, commands: Mapping[str, str], find: Callable[[str], Any]) -> None:
    # The deepspeed launcher puts this flag first, and also sets LOCAL_RANK.
    name, *flags = [word for word in arguments if not word.startswith("--local_rank=")] or ["--help"]
    if name in ("-h", "--help"):
        print(f"usage: {program} COMMAND [--help]\n", *(f"  {n:10}{job}" for n, job in commands.items()), sep="\n")
        return
    if name == "--version":
        print(next((found.version for found in importlib.metadata.distributions(name="fastbert")), "not installed"))
        return
    if name not in commands:
        raise InputError(f"unknown command {name!r}: choose from {', '.join(commands)}")
    command = find(name)
    command.run(parse(command.Settings, f"{program} {name}", flags))


def _flush_or_drop(stream: IO[str]) -> None:
    """Python would fail again on what is left in a dead stream, and change the exit status."""
    try:
        stream.flush()
    except OSError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


@contextlib.contextmanager
def _streams(program: str) -> Iterator[None]:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            # Closed from the start. Its descriptor would go to the next file opened, and messages into that file.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    log, stream = logging.getLogger(program), LossyStream(sys.stderr)
    handlers, propagate, level = log.handlers, log.propagate, log.level
    log.handlers, log.propagate = [logging.StreamHandler(stream)], False
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        with contextlib.redirect_stderr(stream):  # type: ignore[type-var]
            yield
    finally:
        log.handlers, log.propagate = handlers, propagate
        log.setLevel(level)
        _flush_or_drop(sys.stdout)
        _flush_or_drop(sys.stderr)


def main(
    arguments: Sequence[str] | None = None,
    program: str = "fastbert",
    commands: Mapping[str, str] = COMMANDS,
    find: Callable[[str], Any] | None = None,
) -> None:
    """`find(name)` gives the thing with a command's `Settings` and `run`: the benchmarks have their own."""
    find = find or (lambda name: importlib.import_module(f"{program}.commands.{name}"))
    with _streams(program):
        try:
            dispatch(sys.argv[1:] if arguments is None else arguments, program, commands, find)
            with contextlib.suppress(BrokenPipeError):
                sys.stdout.flush()
        except BrokenPipeError:
            # A command whose work is done does not let this through.
            sys.exit(128 + signal.SIGPIPE)
        except (InputError, OSError) as error:
            print(f"{program}: {error}", file=sys.stderr)
            sys.exit(2)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)


def keep_freed_memory() -> None:
    """glibc hands each large block back to the system, and faulting it in again takes a third of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 1 << 30)


def run_as_process() -> None:
    """`main`, with savings that would be rude in somebody else's process."""
    # Where these are installed, transformers imports them, and DeepSpeed through the first. No command uses them.
    for name in ("accelerate", "scipy", "sklearn", "torchaudio", "torchvision"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    # A full collection walks the million objects that the imports make, and frees none of them.
    gc.set_threshold(5000, 10, 1000)
    keep_freed_memory()
    try:
        main()
    finally:
        gc.freeze()
