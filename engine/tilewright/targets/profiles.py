"""Target profiles: TOML files, built in or the user's, with one key for each field of a target."""

import dataclasses
import difflib
import math
import re
import tomllib
import types
import typing
from importlib import resources
from pathlib import Path
from typing import Any, Literal

import tomli_w

from tilewright.errors import UserError
from tilewright.targets.backends import BACKENDS
from tilewright.targets.coherence import pointer_bits_of, require_coherent
from tilewright.targets.host import host_target
from tilewright.targets.target import Target
from tilewright.text_file import read_text
from tilewright.whole_file import whole_file

FORMAT = 1
_BUILT_IN = resources.files("tilewright_resources") / "targets"
_MAY_BE_ZERO = {"vector_bits", "vector_registers", "limit", "start", "read_latency_cycles", "write_latency_cycles"}


def target_names() -> list[str]:
    return ["host", *sorted(file.name.removesuffix(".toml") for file in _BUILT_IN.iterdir())]


def load_target(name_or_path: str | Path = "host") -> Target:
    """A built-in target by name, or the one that a profile describes."""
    if name_or_path == "host":
        return host_target()
    if name_or_path in target_names():
        return parse_profile((_BUILT_IN / f"{name_or_path}.toml").read_text("utf-8"), str(name_or_path))
    path = Path(name_or_path)
    try:
        return parse_profile(read_text(path), path.stem)
    except OSError as error:
        raise UserError(
            f"target '{path}' is neither built in nor a readable profile ({error.strerror}); "
            f"give a TOML file or one of {', '.join(target_names())}"
        ) from error
    except UserError as error:
        raise UserError(f"target profile '{path}': {error}") from error


def versions_of(target: Target) -> list[Target]:
    """Each has its own processor, in the system and the memory of `target`, whose name its pools may still admit."""
    same = {key: getattr(target, key) for key in ("triple", "toolchain", "pools", "precision", "cores")}
    return [dataclasses.replace(x, keys=(*x.keys, target.name), **same) for x in map(load_target, target.versions)]


def parse_profile(text: str, name: str = "custom") -> Target:
    """The target that a profile's text describes. `name` is used if the profile gives none."""
    table = parse_toml(text, FORMAT)
    base = table.pop("base", None)
    if base is not None and base not in target_names():
        raise UserError(f"base = {base!r} is not a built-in target; use one of {', '.join(target_names())}")
    inherited = _table(load_target(base)) if base else {}
    target: Target = _read(Target, inherited | {"name": name} | table, "")
    _check(target)
    bits = pointer_bits_of(target.triple)
    _require(table.get("pointer_bits", bits) >= bits, "pointer_bits", target.pointer_bits, f"{bits}, as its triple has")
    require_coherent(target, names_cpu="cpu" in table)
    _check_versions(target)
    return dataclasses.replace(target, pointer_bits=bits)


def parse_toml(text: str, known_format: int) -> dict[str, Any]:
    """The keys of a profile or of a board's file, but for its format."""
    try:
        table = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"not valid TOML: {error}") from error
    version = table.pop("format", known_format)
    if version != known_format:
        raise UserError(f"its format is {version!r}, and this release reads format {known_format}; update Tilewright")
    return table


def profile_text(target: Target) -> str:
    """A complete profile, which `parse_profile` turns back into the target."""
    return tomli_w.dumps({"format": FORMAT, **_table(target)})


def save_profile(target: Target, path: Path) -> None:
    """Write the profile whole or not at all. A target that could not be loaded again is refused."""
    text = profile_text(target)
    parse_profile(text)
    with whole_file(path) as stream:
        stream.write(text.encode())


def _table(target: Target) -> dict[str, Any]:
    return dataclasses.asdict(target, dict_factory=lambda items: {k: v for k, v in items if v is not None})


def _read(kind: Any, value: Any, place: str) -> Any:
    """`value` from TOML as the annotated type `kind`. `place` names it in messages."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return _read(arguments[0], value, place)
    if origin is tuple:
        _require(isinstance(value, list | tuple), place, value, "a list")
        return tuple(_read(arguments[0], item, f"{place}[{n}]") for n, item in enumerate(value))
    if origin is Literal:
        _require(value in arguments, place, value, f"one of {', '.join(map(repr, arguments))}")
        return value
    if dataclasses.is_dataclass(kind):
        _require(isinstance(value, dict), place, value, "a table")
        return read_table(kind, value, f"{place}." if place else "")
    if kind in (int, float):
        return _read_number(kind, value, place)
    _require(type(value) is kind, place, value, "true or false" if kind is bool else "text in quotes")
    return value


def _read_number(kind: Any, value: Any, place: str) -> Any:
    _require(type(value) in (int, float) and math.isfinite(value), place, value, "a number")
    _require(kind is float or value == int(value), place, value, "a whole number")
    zero_allowed = place.rpartition(".")[2] in _MAY_BE_ZERO
    _require(value > 0 or (zero_allowed and value == 0), place, value, "positive")
    return kind(value)


def read_table(kind: Any, table: dict[str, Any], prefix: str) -> Any:
    hints = typing.get_type_hints(kind)
    for key in sorted(table.keys() - hints.keys()):
        raise UserError(
            f"unknown key '{prefix}{key}'; use {' or '.join(difflib.get_close_matches(key, hints) or hints)}"
        )
    for field in dataclasses.fields(kind):
        if field.name not in table and field.default is dataclasses.MISSING:
            way_out = "add it" if prefix else 'add it, or start from a built-in target with base = "host"'
            raise UserError(f"'{prefix}{field.name}' is missing; {way_out}")
    return kind(**{key: _read(hints[key], value, prefix + key) for key, value in table.items()})


def _require(holds: bool, place: str, value: Any, wanted: str) -> None:
    if not holds:
        raise UserError(f"{place} = {value!r} must be {wanted}")


def _check_versions(target: Target) -> None:
    is_hosted = target.backend.in_process and target.system in ("linux", "macos", "windows")
    _require(is_hosted or not target.versions, "versions", target.versions, "empty, but for a CPU with a system")
    before = target
    for number, name in enumerate(target.versions):
        place = f"versions[{number}]"
        _require(name in target_names()[1:], place, name, "a built-in target other than host")
        version = load_target(name)
        is_alike = (version.kind, version.architecture) == (target.kind, target.architecture) and not version.versions
        _require(is_alike, place, name, f"a target for one {target.architecture} CPU")
        adds = any(feature.startswith("+") and not before.has(feature[1:]) for feature in version.features)
        _require(adds, place, name, f"a target with instructions that '{before.name}' lacks")
        before = version


def _check(target: Target) -> None:
    kinds = [name for name, backend in BACKENDS.items() if backend.launches == (target.gpu is not None)]
    wanted = f"{' or '.join(map(repr, kinds))} in a profile {'with' if target.gpu else 'without'} a [gpu] table"
    _require(target.kind in kinds, "kind", target.kind, wanted)
    _require(target.pointer_bits in (32, 64), "pointer_bits", target.pointer_bits, "32 or 64")
    _require(target.vector_bits.bit_count() <= 1, "vector_bits", target.vector_bits, "0 or a power of two")
    scalar_core = target.backend.in_order and target.system == "none" and not target.vector_bits
    _require(scalar_core or not target.source, "source", True, 'false here; for C, start from base = "portable-c"')
    for feature in target.features:
        _require(re.fullmatch(r"[+-][\w.-]+", feature) is not None, "features", feature, 'written like "+avx2"')
    names = [pool.name for pool in target.complete_pools]
    for number, pool in enumerate(target.pools):
        place = f"pools[{number}]"
        _require(names.count(pool.name) == 1, f"{place}.name", pool.name, "unlike the name of every other pool")
        _require(pool.kind in ("workspace", "constant"), f"{place}.kind", pool.kind, "'workspace' or 'constant'")
        _require((pool.alignment or 1).bit_count() == 1, f"{place}.alignment", pool.alignment, "a power of two")
        plain = pool.section is None or re.fullmatch(r"[\w.$,-]+", pool.section, re.ASCII) is not None
        _require(plain, f"{place}.section", pool.section, "made of letters, digits and . _ $ , -")
