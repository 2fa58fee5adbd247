"""The options that several commands take, and the values that they become."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from tilewright.api.flags import FLAGS, OF_IMAGES, SEARCH_ONLY, seconds

__all__ = ["seconds"]

Function = TypeVar("Function", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)
"""The engine explains what is wrong with a file."""

_BYTES = {"": 1, "b": 1, "k": 1 << 10, "kib": 1 << 10, "m": 1 << 20, "mib": 1 << 20, "g": 1 << 30, "gib": 1 << 30}


def byte_count(text: str) -> int:
    found = re.fullmatch(r"(\d+)\s*([a-z]*)", str(text).strip().lower().replace("_", ""))
    if not found or found[2] not in _BYTES:
        raise ValueError(f"'{text}' is not a size; write bytes as 1048576, or use 1024KiB or 1MiB")
    return int(found[1]) * _BYTES[found[2]]


def group(*options: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def flag(key: str) -> Callable[[Function], Function]:
    """One of the options that a project has too."""
    known = FLAGS[key]

    def value(_context: click.Context, _option: click.Parameter, given: str | tuple[str, ...] | None) -> Any:
        try:
            return None if given is None else known.value_of([given] if isinstance(given, str) else given)
        except ValueError as error:
            raise click.BadParameter(str(error)) from error

    many, kind = known.form != "one", click.Path(readable=False) if known.parse is Path else str
    return click.option(
        f"--{key}", known.field, type=kind, metavar=known.metavar, multiple=many, help=known.help, callback=value
    )


def _of(owner: str) -> list[str]:
    """Those that every command on a model takes."""
    return [key for key, known in FLAGS.items() if known.of == owner and key not in (*SEARCH_ONLY, "pin", "cc")]


database = group(flag("db"))
as_json = group(click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."))
model = group(*map(flag, [*_of("model"), *_of("machine"), "db"]))
rules = group(flag("rules"), flag("schedule-rule"))
inputs = group(click.option("--inputs", type=PATH, metavar="IN.npz", help="Arrays to run on. [default: random]"))
images = group(*map(flag, OF_IMAGES))
quantizing = group(*map(flag, _of("quantizing")))
"""`recipe_of` makes a `Recipe` of them."""
compiler = group(flag("cc"))
pins = group(flag("pin"))
library = group(flag("name"), flag("package"))
