"""Which of a database's workloads share their records: those of one form. No table holds that, so none is migrated."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.tensor import Workload
from tilewright.tensor.forms import NARROW_TYPES

Query = Callable[[str, Sequence[Any]], list[dict[str, Any]]]

_NEWEST = "SELECT id, hash FROM workloads WHERE id <= coalesce(?, id) ORDER BY id DESC LIMIT 1"
_QUANTIZED = f"SELECT id, text FROM workloads WHERE id > ? AND ({' OR '.join(['instr(text, ?)'] * len(NARROW_TYPES))})"


class FormIndex:
    """Each stored quantised workload is read once, and only when a form is asked for. Call it inside a reading."""

    def __init__(self, query: Query) -> None:
        self._query = query
        self._ids: dict[str, list[int]] = defaultdict(list)
        self._last: list[dict[str, Any]] = []

    def ids(self, form: str) -> list[int]:
        if self._last and self._query(_NEWEST, (self._last[0]["id"],)) != self._last:
            self._ids, self._last = defaultdict(list), []  # That row's transaction was rolled back.
        if (newest := self._query(_NEWEST, (None,))) != self._last:
            known = self._last[0]["id"] if self._last else 0
            for row in self._query(f"{_QUANTIZED} AND id <= ?", (known, *NARROW_TYPES, newest[0]["id"])):
                self._ids[Workload(row["text"]).form].append(row["id"])
            self._last = newest
        return list(self._ids.get(form, ()))
