"""A kept plan as JSON's values, and back: in a project's lock, and in a model's history."""

import math
import re
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tilewright.build.report import Latency
from tilewright.errors import UserError
from tilewright.graph import LAYOUTS
from tilewright.planning.kept import Kept
from tilewright.planning.plan import Origin, Pick
from tilewright.records.entries import Key
from tilewright.schedule import Schedule
from tilewright.schedule.schedule import step_from_json

WAY_OUT = "mend it, or delete the file to choose again"
_KINDS = {str: "text in quotes", int: "a whole number", bool: "true or false", list: "a list", dict: "a table"}


def plan_table(kept: Kept) -> dict[str, Any]:
    kernels = [
        {"workload": digest, "label": kept.labels.get(digest, ""), "pinned": pick.origin == "pin", "rule": pick.rule}
        | ({"form": kept.forms[digest]} if digest in kept.forms else {})
        | {"predicted": pick.predicted, "time": pick.recorded, "stale": pick.stale is not None}
        | pick.schedule.to_json()
        for digest, pick in kept.picks.items()
    ]
    same = {name: getattr(kept, name) for name in ("identity", "grounds", "compiler", "layout")}
    facts = {"patches": list(kept.patches), "latency": asdict(kept.latency), "kernels": kernels}
    versions = {"versions": list(map(plan_table, kept.versions))} if kept.versions else {}
    return {"model": kept.model, **asdict(kept.key), **same, **facts, **versions}


class PlanReader:
    """It finds each model and kernel in the text as it comes to it, to tell the line of a fault."""

    def __init__(self, text: str = "", path: Path | str = "the records") -> None:
        self._text, self._path, self._at, self._line = text, path, 0, 1

    def plan(self, table: Any) -> Kept:
        self._advance("model")
        names = ("model", "identity", "grounds", "compiler", "isa", "device", "precision")
        model, identity, grounds, compiler, isa, device, precision = (self.take(table, key, str) for key in names)
        key = Key(isa, device, self.made(table, "threads", _count), precision)
        layout, patches = self.made(table, "layout", _layout), self.made(table, "patches", _patches)
        latency, picks, labels, places = self.made(table, "latency", _latency), {}, {}, {}
        forms: dict[str, str] = {}
        for kernel in self.take(table, "kernels", list):
            self._advance("workload")
            digest = self.take(kernel, "workload", str)
            picks[digest], labels[digest] = self._pick(kernel), self.take(kernel, "label", str)
            places[digest] = f"{self._path}, line {self._line}"
            forms |= {digest: self.take(kernel, "form", str)} if "form" in kernel else {}
        kept = Kept(model, identity, key, grounds, compiler, layout, patches, latency, picks, labels, places, forms)
        versions = self.take(table, "versions", list) if "versions" in table else ()
        return replace(kept, versions=tuple(map(self.plan, versions)))

    def _pick(self, table: Any) -> Pick:
        steps = []
        for number, row in enumerate(self.take(table, "steps", list), 1):
            try:
                steps.append(step_from_json(row))
            except UserError as error:
                raise UserError(f"{self.place('steps', number)}: {error}; {WAY_OUT}") from error
        time = self.made(table, "time", lambda value: None if value is None else _amount(value))
        origin: Origin = "pin" if self.take(table, "pinned", bool) else "plan" if time else "first"
        costs = (None, time) if self.take(table, "stale", bool) else (time, None)
        schedule, rule = Schedule(self.take(table, "variant", str), tuple(steps)), self.take(table, "rule", str)
        return Pick(schedule, rule, origin, self.made(table, "predicted", _amount), *costs)

    def take(self, table: Any, key: str, kind: type) -> Any:
        def checked(value: Any) -> Any:
            if type(value) is not kind:
                raise ValueError(f"it must be {_KINDS[kind]}")
            return value

        return self.made(table, key, checked)

    def made(self, table: Any, key: str, make: Callable[[Any], Any]) -> Any:
        if not isinstance(table, dict) or key not in table:
            raise UserError(f"{self._path}, line {self._line}: '{key}' is missing; {WAY_OUT}")
        try:
            return make(table[key])
        except (UserError, ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{self.place(key)}: {key}: {error}; {WAY_OUT}") from error

    def _find(self, key: str) -> int:
        found = re.compile(rf'"{key}"\s*:').search(self._text, self._at)
        return found.end() if found else self._at

    def _advance(self, key: str) -> None:
        at = self._find(key)
        self._at, self._line = at, self._line + self._text.count("\n", self._at, at)

    def place(self, key: str, below: int = 0) -> str:
        line = self._line + self._text.count("\n", self._at, self._find(key)) + below
        return f"{self._path}, line {line}"


def _layout(name: Any) -> str:
    if name not in LAYOUTS:
        raise ValueError(f"it must be one of {', '.join(LAYOUTS)}")
    return str(name)


def _patches(value: Any) -> tuple[int, int]:
    match value:
        case [int(depth), int(count)]:
            return depth, count
    raise ValueError("it must be two whole numbers")


def _latency(value: Any) -> Latency:
    match value:
        case {"value": amount, "unit": "seconds" | "cycles" | "instructions" as unit, "device": str() | None as device}:
            return Latency(_amount(amount), unit, device)
    raise ValueError("it must have a value, a unit and a device")


def _amount(value: Any) -> Any:
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise ValueError("it must be a number from 0 up")
    return value


def _count(value: Any) -> int:
    if type(value) is not int or value < 1:
        raise ValueError("it must be a whole number above 0")
    return value
