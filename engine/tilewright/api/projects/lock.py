"""The file beside a project that keeps what was chosen for it: JSON, with one step of a schedule on each line."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import tomli_w

from tilewright.api.projects.keys import profile_table
from tilewright.build.report import Latency
from tilewright.errors import UserError
from tilewright.graph import LAYOUTS
from tilewright.planning.kept import Kept
from tilewright.planning.plan import Origin, Pick
from tilewright.records.entries import Key
from tilewright.schedule import Schedule
from tilewright.schedule.schedule import step_from_json
from tilewright.targets import Target
from tilewright.targets.profiles import parse_profile

FORMAT = 1
_WAY_OUT = "mend it, or delete the file to choose again"
_KINDS = {str: "text in quotes", int: "a whole number", bool: "true or false", list: "a list", dict: "a table"}


@dataclass(frozen=True)
class Lock:
    asked: str = ""
    """A digest of what the project said of its target and threads."""
    computer: Target | None = None
    """What `host`, `cuda` or `opencl` stood for."""
    plans: tuple[Kept, ...] = ()


def lock_path(project: Path) -> Path:
    return project.with_name(f"{project.name}.lock")


def lock_text(lock: Lock) -> str:
    computer = {"computer": profile_table(lock.computer)} if lock.computer else {}
    return _text({"format": FORMAT, "asked": lock.asked, **computer, "models": list(map(_plan, lock.plans))}, "") + "\n"


def _plan(kept: Kept) -> dict[str, Any]:
    kernels = [
        {"workload": digest, "label": kept.labels.get(digest, ""), "pinned": pick.origin == "pin", "rule": pick.rule}
        | {"predicted": pick.predicted, "time": pick.recorded, "stale": pick.stale is not None}
        | pick.schedule.to_json()
        for digest, pick in kept.picks.items()
    ]
    same = {name: getattr(kept, name) for name in ("identity", "grounds", "compiler", "layout")}
    facts = {"patches": list(kept.patches), "latency": asdict(kept.latency), "kernels": kernels}
    return {"model": kept.model, **asdict(kept.key), **same, **facts}


def _text(value: Any, indent: str) -> str:
    inner = f"{indent}  "
    if isinstance(value, dict) and any(isinstance(own, list | dict) for own in value.values()):
        lines = [f"{inner}{json.dumps(key)}: {_text(own, inner)}" for key, own in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], list | dict):
        return "[\n" + ",\n".join(inner + _text(own, inner) for own in value) + f"\n{indent}]"
    return json.dumps(value, ensure_ascii=False)


def parse_lock(text: str, path: Path) -> Lock:
    """An empty text keeps nothing."""
    reader = _Reader(text, path)
    try:
        return reader.lock(json.loads(text)) if text else Lock()
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}; {_WAY_OUT}") from error
    except RecursionError as error:
        raise UserError(f"{path}, line 1: it nests too deeply; {_WAY_OUT}") from error


class _Reader:
    """It finds each model and kernel in the text as it comes to it, to tell the line of a fault."""

    def __init__(self, text: str, path: Path) -> None:
        self._text, self._path, self._at, self._line = text, path, 0, 1

    def lock(self, document: Any) -> Lock:
        if (version := self._take(document, "format", int)) != FORMAT:
            newer = f"its format is {version}, and this release reads format {FORMAT}; update Tilewright"
            raise UserError(f"{self._place('format')}: {newer}")
        computer = self._made(document, "computer", _target) if "computer" in document else None
        asked, plans = self._take(document, "asked", str), self._take(document, "models", list)
        return Lock(asked, computer, tuple(map(self._plan, plans)))

    def _plan(self, table: Any) -> Kept:
        self._advance("model")
        names = ("model", "identity", "grounds", "compiler", "isa", "device", "precision")
        model, identity, grounds, compiler, isa, device, precision = (self._take(table, key, str) for key in names)
        key = Key(isa, device, self._take(table, "threads", int), precision)
        layout, patches = self._made(table, "layout", _layout), self._made(table, "patches", _patches)
        latency, picks, labels, places = self._made(table, "latency", _latency), {}, {}, {}
        for kernel in self._take(table, "kernels", list):
            self._advance("workload")
            digest = self._take(kernel, "workload", str)
            picks[digest], labels[digest] = self._pick(kernel), self._take(kernel, "label", str)
            places[digest] = f"{self._path}, line {self._line}"
        return Kept(model, identity, key, grounds, compiler, layout, patches, latency, picks, labels, places)

    def _pick(self, table: Any) -> Pick:
        steps = []
        for number, row in enumerate(self._take(table, "steps", list), 1):
            try:
                steps.append(step_from_json(row))
            except UserError as error:
                raise UserError(f"{self._place('steps', number)}: {error}; {_WAY_OUT}") from error
        time = self._made(table, "time", lambda value: None if value is None else _amount(value))
        origin: Origin = "pin" if self._take(table, "pinned", bool) else "plan" if time else "first"
        costs = (None, time) if self._take(table, "stale", bool) else (time, None)
        schedule, rule = Schedule(self._take(table, "variant", str), tuple(steps)), self._take(table, "rule", str)
        return Pick(schedule, rule, origin, self._made(table, "predicted", _amount), *costs)

    def _take(self, table: Any, key: str, kind: type) -> Any:
        def checked(value: Any) -> Any:
            if type(value) is not kind:
                raise ValueError(f"it must be {_KINDS[kind]}")
            return value

        return self._made(table, key, checked)

    def _made(self, table: Any, key: str, make: Callable[[Any], Any]) -> Any:
        if not isinstance(table, dict) or key not in table:
            raise UserError(f"{self._path}, line {self._line}: '{key}' is missing; {_WAY_OUT}")
        try:
            return make(table[key])
        except (UserError, ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{self._place(key)}: {key}: {error}; {_WAY_OUT}") from error

    def _find(self, key: str) -> int:
        found = re.compile(rf'"{key}"\s*:').search(self._text, self._at)
        return found.end() if found else self._at

    def _advance(self, key: str) -> None:
        at = self._find(key)
        self._at, self._line = at, self._line + self._text.count("\n", self._at, at)

    def _place(self, key: str, below: int = 0) -> str:
        line = self._line + self._text.count("\n", self._at, self._find(key)) + below
        return f"{self._path}, line {line}"


def _target(table: Any) -> Target:
    return parse_profile(tomli_w.dumps(table))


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
