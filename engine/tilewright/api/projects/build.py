"""Building a project's library: from its lock alone, or after a search whose results then go into the lock."""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilewright.api.model import OpenModel, export_models, function_names, open_models, require_exportable
from tilewright.api.precision import measuring_seconds
from tilewright.api.projects.file import Project, holds, write_files
from tilewright.api.projects.lock import lock_path, lock_text
from tilewright.api.projects.trust import Program, programs, unagreed
from tilewright.api.search import Search
from tilewright.api.session import Session, require_threads, target_of
from tilewright.api.settings import Warn
from tilewright.errors import UserError
from tilewright.planning.kept import Kept
from tilewright.planning.pipeline import Report, silent
from tilewright.schedule import Schedule
from tilewright.tuning.events import Notice

Consent = Callable[[Sequence[Program]], bool]


def build_project(
    path: Path | str,
    *,
    budget: float | None = None,
    update: bool = False,
    trust: bool = False,
    output: Path | str | None = None,
    db: Path | str | None = None,
) -> dict[str, Any]:
    """As `tilewright build` does. Returns the library's manifest."""
    if budget is not None and not 0 < budget < math.inf:
        raise UserError(f"the budget is a number of seconds above 0, not {budget}")
    project, folder = Project.read(Path(path)), None if output is None else Path(output)
    with Build(project, budget, update, folder, db, lambda _: trust, warnings.warn) as build:
        if search := build.search(time.monotonic()):
            with closing(search.events()) as events:
                for notice in (event for event in events if isinstance(event, Notice)):
                    warnings.warn(notice.message, stacklevel=2)
        return build.export()


class Build(AbstractContextManager["Build"]):
    """`consent` is asked before anything runs that the project names, unless the user has agreed to it before."""

    def __init__(
        self,
        project: Project,
        budget: float | None,
        update: bool,
        folder: Path | None,
        db: Path | str | None,
        consent: Consent,
        warn: Warn,
    ) -> None:
        self.project, self.budget, self.folder = project, budget, folder or project.folder
        self._update, self._consent, self._warn = update, consent, warn
        self._agreed: list[Program] = []
        if holds(self.folder, project.path):
            raise UserError(f"'{self.folder}' holds the project itself; give the library a folder of its own")
        db = db or project.settings.get("db")
        self._session = Session(db, create=bool(budget))
        try:
            self._open()
            if not budget and "budget" in project.settings and not all(map(_is_tuned, self.models)):
                self._session.close()
                self.budget, self._session = project.settings["budget"], Session(db)
                self._open()
        except BaseException:
            self._session.close()
            raise

    def __exit__(self, *_: object) -> None:
        self._session.close()

    def _open(self) -> None:
        """Rules and devices serve only a search, so a build without one runs neither."""
        project, since = self.project, 0 if self._update else time.time() if self.budget else math.inf
        self._setup = setup = project.setup(self._warn, since, afresh=bool(self.budget or self._update))
        machine = setup.machine if self.budget else replace(setup.machine, rule_files=(), device=None)
        asked = [program for program in unagreed(programs(machine), project.path) if program not in self._agreed]
        if asked and not self._consent(asked):
            raise UserError(
                f"{project.path} would run {' and '.join(program.text for program in asked)}; "
                "if you trust that, give --trust, or trust=True in Python"
            )
        self._agreed += asked
        sources = [function.source for function in setup.functions]
        with project.placed("precision" if machine.precision else "target"):
            target = target_of(machine)
        with project.placed("threads"):
            require_threads(target, project.settings.get("threads", 1))
        if self.budget:
            require_exportable(self.folder, setup.name or sources[0].path.stem, target, setup.package)
        places = [project.place("models", function.entry or 0, "path") for function in setup.functions]
        self.models = open_models(self._session, sources, machine, tuning=bool(self.budget), places=places)
        self._helds, pools = [], [pool.name for pool in target.complete_pools]
        for name, function in zip(function_names(self.models, setup.name), setup.functions, strict=True):
            for pool in set(function.held.pins.values()) - set(pools):
                cause = f"target '{target.name}' has no pool '{pool}'; its pools are {', '.join(pools)}"
                raise UserError(f"{self._place_of_pins(function.entry)}: {cause}")
            pins = {buffer.removeprefix(f"{name}/"): pool for buffer, pool in function.held.pins.items()}
            self._helds.append(replace(function.held, pins=pins))
        for model, held in zip(self.models, self._helds, strict=True):
            model.follow(held)

    def search(self, started: float) -> Search | None:
        if not self.budget:
            return None
        measuring = sum(measuring_seconds(model.graph) for model in self.models if model.is_rounded)
        return Search(self.models, self.budget - min(measuring, self.budget / 2), {}, started, exporting=True)

    def export(self, report: Report = silent) -> dict[str, Any]:
        """It exports from the very plans that the lock will hold, as a copy of the project would."""
        self._require_buffers(report)
        for model, held in zip(self.models, self._helds, strict=True):
            model.follow(replace(held, plans=(model.kept(report),), since=math.inf))
        manifest = export_models(self.models, self.folder, self._setup.name, report, package=self._setup.package)
        self.plans = [model.kept() for model in self.models]
        self._keep()
        return manifest

    @property
    def is_behind(self) -> bool:
        """After an export: whether the records hold schedules that would displace the project's."""
        for model, held, kept in zip(self.models, self._helds, self.plans, strict=True):
            model.follow(replace(held, plans=(kept,), since=0))
            if _schedules(kept) != _schedules(model.kept()):
                return True
        return False

    def _keep(self) -> None:
        project, path = self.project, lock_path(self.project.path)
        lock = project.locking(self.models[0].target, self.plans)
        if lock == project.lock or (project.foreign and not (self.budget or self._update)):
            return
        forms = {plan.forms.get(digest, digest) for plan in lock.plans for digest in plan.picks}
        picks = [(plan, digest, pick) for plan in project.lock.plans for digest, pick in plan.picks.items()]
        for plan, digest, _ in (x for x in picks if x[2].origin == "pin" and x[0].forms.get(x[1], x[1]) not in forms):
            self._warn(f"the pin of kernel {digest[:8]} is dropped, since '{plan.model}' has no such kernel any more")
        try:
            project.require_unchanged()
            write_files({path: lock_text(lock).encode()})
        except UserError as error:
            self._warn(f"the schedules are not kept, so another build may differ: {error}")

    def _require_buffers(self, report: Report) -> None:
        """A pin that serves several functions need be in only one of them."""
        used, places = set(), {}
        for model, function, held in zip(self.models, self._setup.functions, self._helds, strict=True):
            unused = model.plan(report).memory.unused_pins if held.pins else ()
            for stated, buffer in zip(function.held.pins, held.pins, strict=False):
                places[stated] = function.entry
                used |= set() if buffer in unused else {stated}
        for buffer in (buffer for buffer in places if buffer not in used):
            cause = f"there is no buffer '{buffer}' to pin; tilewright plan lists a model's buffers"
            raise UserError(f"{self._place_of_pins(places[buffer])}: {cause}")

    def _place_of_pins(self, entry: int | None) -> str:
        is_own = "pins" in self.project.models[entry or 0][1]
        return self.project.place("models", entry or 0, "pin") if is_own else self.project.place("pin")


def _schedules(kept: Kept) -> list[dict[str, Schedule]]:
    return [{key: pick.schedule for key, pick in own.picks.items()} for own in (kept, *kept.versions)]


def _is_tuned(model: OpenModel) -> bool:
    hold = model.context.hold_of(model.graph)
    is_own = hold and hold.kept and hold.kept.identity == model.planner.identity
    return bool(hold and is_own and any(pick.recorded for pick in hold.picks.values()))
