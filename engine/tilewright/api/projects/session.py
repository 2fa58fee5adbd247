"""What the studio has open, as a file from which it opens the same at its next start."""

import base64
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tilewright.api.options import Held, Source
from tilewright.api.projects.file import Function, Project, Setup
from tilewright.api.projects.keys import read_keys, write_keys
from tilewright.api.projects.lock import Lock, lock_text, parse_lock
from tilewright.api.settings import Warn, functions_of, machine_of, recipe_of
from tilewright.errors import UserError
from tilewright.records.connection import data_folder
from tilewright.whole_file import whole_file

FORMAT = 1
Document = dict[str, Any]


@dataclass(frozen=True)
class Opened:
    """A project, or a model that is in none."""

    project: Project | None
    saved: Setup | None
    """As the project's file has it."""
    now: Setup | None
    """None if that is what the file has."""


def session_path() -> Path:
    return data_folder() / "session.json"


def read_session() -> Document:
    """One that cannot be read holds nothing."""
    try:
        document = json.loads(session_path().read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    match document:
        case {"format": int(version), "open": list(), "front": int(), "restoring": bool()} if version == FORMAT:
            return dict(document)
    return {}


def session_of(opened: Sequence[Opened], front: int) -> Document:
    return {"format": FORMAT, "restoring": False, "front": front, "open": list(map(_written, opened))}


def write_session(document: Document) -> None:
    with whole_file(session_path()) as stream:
        stream.write(json.dumps(document, indent=1).encode())


def opened_in(session: Document, warn: Warn) -> list[Opened]:
    """It runs nothing. What cannot be opened any more is told of, and left out."""
    found = []
    for entry in session["open"]:
        try:
            found.append(_read(entry, warn))
        except UserError as error:
            warn(f"This was open before, and is not now: {error}")
        except (LookupError, TypeError, ValueError, AttributeError):
            warn(f"Something that was open before is not now, since {session_path()} is damaged.")
    return found


def open_project(path: Path, warn: Warn) -> Opened:
    project = Project.read(path)
    return Opened(project, project.setup(warn, time.time()), None)


def _written(opened: Opened) -> Document:
    project, now = opened.project, opened.now
    entry: Document = {"project": str(project.path)} if project else {}
    if project and now:  # so that a save can still tell whether the files have changed
        entry["files"] = [base64.b64encode(data).decode() for data in (project.data, project.lock_data)]
    if now:
        entry["keys"] = write_keys(now.settings, None)
        entry["models"] = [
            {"path": str(x.source.path), "listed": x.source.listed, "entry": x.entry, "since": x.held.since}
            | {"keys": write_keys(x.settings, None)}
            | {"lock": lock_text(Lock(plans=x.held.plans[:1]))}
            for x in now.functions
        ]
    return entry


def _read(entry: Document, warn: Warn) -> Opened:
    if "keys" not in entry:
        return open_project(Path(entry["project"]), warn)
    project = Project(Path(entry["project"]), *map(base64.b64decode, entry["files"])) if "project" in entry else None
    keys, functions = read_keys(entry["keys"], data_folder()), []
    for model in entry["models"]:
        own = read_keys(model["keys"], data_folder())
        ((source,),) = functions_of([(Path(model["path"]), own)], {}, None)
        plans = (*parse_lock(model["lock"], session_path()).plans, *(project.lock.plans if project else ()))
        held = Held(plans, own.get("pins", {}), float(model["since"]))
        functions.append(Function(replace(source, listed=tuple(model["listed"])), held, model["entry"], recipe_of(own)))
    now = Setup(machine_of(keys), tuple(functions), keys.get("name"), keys.get("folder"), keys.get("package"))
    return Opened(project, _as_saved(project, warn) if project else None, now)


def _as_saved(project: Project, warn: Warn) -> Setup:
    """Unsaved changes outlive a model that the file names and that has gone. Each model then counts as changed."""
    try:
        return project.setup(warn, time.time())
    except UserError:
        unknown = tuple(Function(Source(Path()), Held(), entry) for entry in range(len(project.models)))
        keys = project.settings
        return Setup(machine_of(keys), unknown, keys.get("name"), project.folder, keys.get("package"))
