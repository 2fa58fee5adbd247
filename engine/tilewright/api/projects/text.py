"""The text of a project's file: where a value stands in it, and changes that leave all else as a person wrote it."""

import bisect
import codecs
import contextlib
import re
import secrets
import tomllib
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import tomlkit
from tomlkit.items import AoT, Array, Comment, Item, Table, Whitespace

_GONE = secrets.token_hex(8)
"""The value of a key that is to go, and to leave its comment."""


def line_of(text: str, keys: Sequence[str | int]) -> int:
    """The first line of the statement that gives the value at these keys, or else the nearest one around it."""
    lines = text.split("\n")

    def depth(count: int) -> int:
        """How many of the keys the first lines hold, once the statement that they end in is complete."""
        for end in range(count, len(lines) + 1):
            with contextlib.suppress(tomllib.TOMLDecodeError):
                return _depth(tomllib.loads("\n".join(lines[:end]) + "\n"), keys)
        return len(keys)

    return 1 + bisect.bisect_left(range(1, len(lines)), depth(len(lines)), key=depth)


def _depth(value: Any, keys: Sequence[str | int]) -> int:
    try:
        return 1 + _depth(value[keys[0]], keys[1:])
    except (LookupError, TypeError):
        return 0


@contextlib.contextmanager
def editing(data: bytearray, text: str) -> Iterator[tomlkit.TOMLDocument]:
    """Puts the edited `text` in place of `data`, with the byte-order mark and the line ends that this had."""
    document = tomlkit.parse(text.replace("\r\n", "\n"))
    yield document
    new = re.sub(rf'(?m)^.*"{_GONE}"[ \t]*', "", tomlkit.dumps(document)).replace(
        "\n", "\r\n" if "\r\n" in text else "\n"
    )
    data[:] = codecs.BOM_UTF8 * data.startswith(codecs.BOM_UTF8) + new.encode()


def change(table: MutableMapping[str, Any], before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Rewrites the keys whose values differ."""
    for key in dict.fromkeys([*before, *now]):
        if key not in now:
            old = table.get(key)
            if isinstance(old, Item) and not isinstance(old, Table | AoT) and old.trivia.comment:
                table[key] = _GONE
            else:
                table.pop(key, None)
        elif now[key] == before.get(key):
            continue
        elif isinstance(now[key], dict) and isinstance(table.get(key), dict):
            change(table[key], dict(table[key]), now[key])
        elif _are_tables(now[key]) and _are_tables(table.get(key)) and len(now[key]) == len(table[key]):
            for old, new in zip(table[key], now[key], strict=True):
                change(old, dict(old), new)
        else:
            table[key] = _item(key, now[key])


def insert_table(tables: Any, at: int, keys: Mapping[str, Any]) -> None:
    table = tomlkit.inline_table() if isinstance(tables, Array) else tomlkit.table()
    change(table, {}, keys)
    if 0 < at < len(tables):
        _move_trailing(tables[at - 1], table)
    elif isinstance(table, Table):
        table.trivia.indent = "\n"
    tables.insert(at, table)


def remove_table(tables: Any, at: int) -> None:
    _move_trailing(tables[at], rest := tomlkit.table())
    del tables[at]
    if at < len(tables) and isinstance(tables, AoT):
        tables[at].trivia.indent = rest.as_string() + tables[at].trivia.indent


def _move_trailing(table: Any, other: Any) -> None:
    """The comments that end a table are about the next one."""
    body, moved = table.value.body if isinstance(table, Table) else [], []
    while body and isinstance(body[-1][1], Comment | Whitespace):
        moved.append(body.pop()[1])
    for item in reversed(moved):
        other.add(item)


def _are_tables(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _item(key: str, value: Any) -> Any:
    """Pairs go on one line."""
    if not isinstance(value, dict) or key in ("target", "toolchain", "gpu"):
        return value
    table = tomlkit.inline_table()
    table.update(value)
    return table
