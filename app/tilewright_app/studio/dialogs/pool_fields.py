"""A pool's entries in a profile, to and from the text of a form. The profile's own reader judges the values."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright.errors import UserError

_SCALES = {"": 1, "b": 1} | {p + end: 1024**n for n, p in enumerate("kmg", 1) for end in ("", "b", "ib")}
"""A data sheet's KB is 1,024 bytes."""


@dataclass(frozen=True)
class Field:
    key: str
    title: str
    hint: str
    read: Callable[[str], Any]
    write: Callable[[Any], str] = str
    unit: str = ""

    def value(self, text: str) -> Any:
        try:
            return self.read(text.strip())
        except (ValueError, KeyError, OverflowError) as error:
            raise UserError(f"{self.title} cannot be '{text}'; it takes {self.hint}") from error


def _bytes(text: str) -> int:
    found = re.fullmatch(r"([\d.,]+)\s*([a-z]*)", text.lower())
    if found is None:
        raise ValueError(text)
    return round(float(found[1].replace(",", "")) * _SCALES[found[2]])


def _access(text: str) -> list[dict[str, Any]]:
    entries = (entry.partition(":") for entry in text.split(",") if entry.strip())
    return [{"target": name.strip()} | ({"burst_bytes": int(burst)} if burst else {}) for name, _, burst in entries]


def _access_text(entries: list[dict[str, Any]]) -> str:
    return ", ".join(":".join(map(str, entry.values())) for entry in entries)


_figure = "{:.12g}".format
LIMIT = Field("limit", "Size limit", "a size such as 256 KiB; empty for none", _bytes, unit="bytes")
FIELDS = (
    Field("name", "Name", "a name", str),
    LIMIT,
    Field("clock_hz", "Clock", "a number such as 400e6", float, _figure, "hertz"),
    Field("read_bytes_per_cycle", "Read bandwidth", "a number", float, _figure, "bytes a cycle"),
    Field("write_bytes_per_cycle", "Write bandwidth", "a number", float, _figure, "bytes a cycle"),
    Field("read_latency_cycles", "Read latency", "a number", float, _figure, "cycles"),
    Field("write_latency_cycles", "Write latency", "a number", float, _figure, "cycles"),
    Field("access", "Access", "target:burst bytes, …; empty for all", _access, _access_text),
    Field("alignment", "Alignment", "a power of two", _bytes, unit="bytes"),
    Field("section", "Linker section", "a name such as .dtcm", str),
)
