"""Options as the keys of a TOML table, and back. Each is named as its flag is, and a path is relative to a folder."""

import difflib
import json
import os
import re
import shlex
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from tilewright.api.examples import EXAMPLES, model_path
from tilewright.api.flags import FLAGS, Flag, Settings, block_size, count, seconds, share, weight_bits
from tilewright.api.options import Machine
from tilewright.api.session import target_of
from tilewright.devices.catalogue import kind_of
from tilewright.errors import UserError
from tilewright.programs import words_of
from tilewright.quantizing.images import parse_numbers
from tilewright.records.connection import data_folder
from tilewright.targets import Target, load_target, target_names
from tilewright.targets.profiles import parse_profile, profile_text

Table = dict[str, Any]
BACKSLASHES = "write / between folders, or put the path in single quotes"
OF_A_MODEL = [key for key, flag in FLAGS.items() if flag.of in ("model", "quantizing")]


class Misstated(UserError):
    def __init__(self, message: str, *keys: str | int) -> None:
        super().__init__(message)
        self.keys = keys
        """The way to the value at fault."""


def require_known(table: Table, known: Collection[str]) -> None:
    for key in (key for key in table if key not in known):
        if key in (*FLAGS, "pools", "format"):
            raise Misstated(f"'{key}' holds for all models; move it above the first line in square brackets", key)
        raise Misstated(f"unknown key '{key}'; use {' or '.join(difflib.get_close_matches(key, known) or known)}", key)


def read_keys(table: Table, folder: Path) -> dict[str, Any]:
    """Keys that are no options are passed over."""
    settings = {}
    for key, value in table.items():
        try:
            if key == "target" and isinstance(value, dict):
                settings[key] = _profile(value, key)
            elif flag := FLAGS.get(key):
                settings[flag.field] = _moved(flag, _value(flag, value), lambda x: _read_path(x, folder))
                _require_usable(key, value, settings[flag.field])
        except Misstated:
            raise
        except (ValueError, UserError) as error:
            raise Misstated(f"{key}: {error}", key) from error
    if "pools" in table:
        base = target_of(Machine(settings.get("target", "host")))
        settings["target"] = _profile(profile_table(base) | {"pools": table["pools"]})
    return settings


def write_keys(settings: Settings, folder: Path | None) -> Table:
    """Without a folder, paths stay whole."""
    table: Table = {}
    for key, flag in FLAGS.items():
        if (value := settings.get(flag.field)) is None or (flag.form != "one" and not value):
            continue
        if isinstance(value, Target):
            table |= _target_keys(value)
        elif flag.form == "pairs" and "" in value:
            table[key] = flag.texts_of(value) if len(value) > 1 else _written(flag, value[""])
        elif flag.form == "pairs":
            table[key] = {name: _written(flag, own) for name, own in value.items()}
        else:
            listed = [_written(flag, own) for own in _each(flag, _moved(flag, value, lambda x: _stated(x, folder)))]
            table[key] = listed if flag.form == "list" else listed[0]
    return table


def with_whole_paths(settings: Settings) -> dict[str, Any]:
    """A command line's, so that they hold from any folder."""
    given = [(flag, settings[flag.field]) for flag in FLAGS.values() if settings.get(flag.field) is not None]
    return {flag.field: _moved(flag, value, lambda x: _found(x, Path.cwd())) for flag, value in given}


def read_model_path(text: object, folder: Path) -> Path:
    if not isinstance(text, str) or not text or "\0" in text:
        raise Misstated("a model needs the path of its file, in quotes", "path")
    try:
        return model_path(text) if text.startswith("example:") else Path(_read_path(Path(text), folder))
    except (ValueError, UserError) as error:
        raise Misstated(str(error), "path") from error


def whole_path(text: str | Path, folder: Path) -> Path:
    """Either slash separates folders, so that a project works on any system."""
    text = text if os.path.lexists(folder / text) else os.path.expanduser(str(text).replace("\\", "/"))  # noqa: PTH111
    return tidy_path(folder / text)


def tidy_path(path: Path) -> Path:
    """Whole, and without "..". Links stay, but for one that ".." leaves: that leads beside what it points to."""
    tidy = Path(os.path.abspath(path))  # noqa: PTH100
    if ".." not in path.parts or os.path.realpath(tidy) == os.path.realpath(path):
        return tidy
    return Path(os.path.normpath(Path(os.path.realpath(path.parent), path.name)))


def path_text(path: Path, folder: Path | None) -> str:
    """Relative for what travels with the folder: what lies in it, or in the same repository."""
    path = tidy_path(path)
    if folder is None:
        return str(path)
    if path.parent == data_folder().absolute() / "examples" and path.stem in EXAMPLES:
        return f"example:{path.stem}"
    for own, base in ((path, folder), (path.parent.resolve() / path.name, folder.resolve())):
        root = next((above for above in (base, *base.parents) if (above / ".git").exists()), base)
        if own.is_relative_to(root):
            relative = Path(os.path.relpath(own, base))
            if os.path.realpath(folder / relative) == os.path.realpath(path):
                return relative.as_posix()
    return path.as_posix()


def profile_table(target: Target) -> Table:
    return {key: value for key, value in tomllib.loads(profile_text(target)).items() if key != "format"}


def _value(flag: Flag, value: Any) -> Any:
    """From what would follow each use of the flag, or from a table of its pairs."""
    if flag.form == "pairs" and isinstance(value, dict):
        return {name: flag.parse(_pair_text(flag, own)) for name, own in value.items()}
    if flag.parse is parse_numbers and isinstance(value, list):
        value = ",".join(_text(flag, own) for own in value)
    listed = value if isinstance(value, list) and flag.form != "one" else [value]
    return flag.value_of([_text(flag, own) for own in listed])


def _pair_text(flag: Flag, value: Any) -> str:
    """A shape may be a list of sizes, and several shapes a list of those."""
    if flag.metavar.partition("=")[2][:1].isdecimal() and type(value) in (int, list):
        if isinstance(value, list) and not all(map(_is_extent, value)):
            return ",".join(_pair_text(flag, own) for own in value)
        return "x".join(map(str, value)) if isinstance(value, list) else str(value)
    return _text(flag, value)


def _is_extent(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and re.fullmatch(r"\d+\.\.\d+", value) is not None)


def _text(flag: Flag, value: Any) -> str:
    whole = (int, str) if flag.may_be_nameless else (int,)
    others = (int, float, str) if flag.parse in (seconds, share, parse_numbers) else (str,)
    kinds = whole if flag.parse in (count, weight_bits, block_size) else others
    if type(value) not in kinds or value == "" or "\0" in str(value):
        wanted = "text in quotes" if kinds == (str,) else "a whole number" if kinds == (int,) else "a number"
        raise ValueError(f"{str(value).lower() if isinstance(value, bool) else repr(value)} must be {wanted}")
    return str(value)


def _written(flag: Flag, value: Any) -> Any:
    if flag.parse is parse_numbers:
        return list(value)
    return value if type(value) in (int, float) else flag.show(value)


def _each(flag: Flag, value: Any) -> list[Any]:
    return list(value) if flag.form == "list" else [value]


def _require_usable(key: str, stated: Any, value: Any) -> None:
    if key == "target":
        load_target(value)
    elif key == "device":
        kind_of(value)
    elif key in ("output", "db") and os.name != "nt" and re.match(r"[A-Za-z]:[\\/]", stated):
        raise ValueError(f"'{stated}' is on a drive of Windows; give a path relative to this file")


def _read_path(text: str | Path, folder: Path) -> Any:
    """In double quotes, TOML reads the \\n of "models\\net.onnx" as a line break."""
    if (found := re.search(r"[\b\t\n\f\r]", str(text))) and not os.path.lexists(folder / text):
        raise ValueError(f"{json.dumps(found[0])[1:-1]} is read as a control character; {BACKSLASHES}")
    return _found(text, folder)


def _found(text: str | Path, folder: Path) -> Any:
    """A word that names no file stays as it is."""
    path = whole_path(text, folder)
    if isinstance(text, Path):
        return path
    return str(path) if os.path.isfile(path) or text.endswith(".toml") or text.startswith(("./", "../")) else text  # noqa: PTH113


def _stated(text: str | Path, folder: Path | None) -> str:
    return path_text(Path(text), folder) if isinstance(text, Path) or os.path.isfile(text) else text  # noqa: PTH113


def _moved(flag: Flag, value: Any, move: Callable[[Any], Any]) -> Any:
    """The value with each path in it changed."""
    if flag.parse is Path:
        moved = list(map(move, _each(flag, value)))
        return tuple(moved) if flag.form == "list" else moved[0]
    if flag.key == "target" and isinstance(value, str) and value not in target_names():
        return move(value)
    if flag.key == "device" and value.startswith("qemu:"):
        return f"qemu:{move(value.removeprefix('qemu:'))}"
    if flag.key == "cc":
        words = words_of(value)
        if not words:
            raise ValueError("the command is empty")
        return value if (changed := list(map(move, words))) == words else shlex.join(changed)
    return value


def _profile(table: Table, *keys: str) -> Target:
    try:
        return parse_profile(tomli_w.dumps(table))
    except UserError as error:
        named = re.match(r"(?:unknown key )?'?([\w.\[\]-]+)", str(error))
        inner = [int(x) if x.isdecimal() else x for x in re.findall(r"[\w-]+", named[1])] if named else []
        raise Misstated(str(error), *keys, *inner) from error


def _target_keys(target: Target) -> Table:
    """As little as says it: a built-in's name and the pools, or else what differs from it."""
    own = profile_table(target)
    if target.name in target_names():
        if replace(target_of(Machine(target.name)), pools=target.pools) == target:
            return {"target": target.name, "pools": pool_tables(target)}
        base = profile_table(load_target(target.name))
        if base.keys() <= own.keys():
            return {"target": {"base": target.name, "name": target.name} | _differing(own, base)}
    return {"target": own}


def pool_tables(target: Target) -> list[Table]:
    return [_differing(pool, {"access": [], "internal": False}) for pool in profile_table(target)["pools"]]


def _differing(table: Table, usual: Mapping[str, Any]) -> Table:
    return {key: value for key, value in table.items() if value != usual.get(key)}
