"""The file beside a project that keeps what was chosen for it: JSON, with one step of a schedule on each line."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from tilewright.api.plan_tables import WAY_OUT, PlanReader, plan_table
from tilewright.api.projects.keys import profile_table
from tilewright.errors import UserError
from tilewright.planning.kept import Kept
from tilewright.targets import Target
from tilewright.targets.profiles import parse_profile

FORMAT = 1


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
    models = list(map(plan_table, lock.plans))
    return _text({"format": FORMAT, "asked": lock.asked, **computer, "models": models}, "") + "\n"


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
    try:
        return _lock(json.loads(text), PlanReader(text, path)) if text else Lock()
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}; {WAY_OUT}") from error
    except RecursionError as error:
        raise UserError(f"{path}, line 1: it nests too deeply; {WAY_OUT}") from error


def _lock(document: Any, reader: PlanReader) -> Lock:
    if (version := reader.take(document, "format", int)) != FORMAT:
        cause = f"its format is {version}, and this release reads format {FORMAT}"
        raise UserError(f"{reader.place('format')}: {cause}; {'update Tilewright' if version > FORMAT else WAY_OUT}")
    computer = reader.made(document, "computer", _target) if "computer" in document else None
    asked, plans = reader.take(document, "asked", str), reader.take(document, "models", list)
    return Lock(asked, computer, tuple(map(reader.plan, plans)))


def _target(table: Any) -> Target:
    return parse_profile(tomli_w.dumps(table))
