"""A model's earlier runs and exports on every device, and the way back to one of them.

Each is stored whole, as a plan. Going back holds the model to that plan, and changes no trial and no pin.
"""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilewright.api.history_entries import Entry, Kind, document_of, entry_of, with_plan
from tilewright.api.options import Machine
from tilewright.build.report import Latency
from tilewright.errors import UserError
from tilewright.graph import LAYOUTS
from tilewright.planning import keeping
from tilewright.planning.kept import Kept
from tilewright.planning.pipeline import Planner
from tilewright.planning.plan import ModelSchedule, Pick, Plan, calls
from tilewright.planning.stored import FORMAT, buffer_pins
from tilewright.records.connection import data_folder
from tilewright.records.database import Records
from tilewright.records.entries import OK, Run, StoredPlan, TrialFilter
from tilewright.schedule import Schedule
from tilewright.targets.profiles import profile_text

NOW = 0
"""The number of the plan that an export would have now."""


class History:
    def __init__(self, planner: Planner, machine: Machine) -> None:
        self.planner, self._machine = planner, machine
        self._context, self._records, self._name = planner.context, planner.context.records, planner.graph.name
        self._shelf = f"{planner.identity}/history"

    # Reading

    def entries(self) -> list[Entry]:
        """Oldest first."""
        own = [x for stored in self._records.plans(self._shelf) if (x := entry_of(stored, self.planner.identity))]
        found = sorted([*own, *self._other_runs(own)], key=lambda entry: entry.created)
        in_use = {(back.key, back.created) for back in self._records.returns(self.planner.identity, self._name)}
        return [replace(x, number=n, in_use=(x.key, x.created) in in_use) for n, x in enumerate(found, 1)]

    def entry(self, number: int) -> Entry:
        if number == NOW:
            return self._entry_of("now", self.planner.plan())
        if not 0 < number <= len(entries := self.entries()):
            known = f"it has 1 to {len(entries)}" if entries else "it has not been tuned or exported"
            raise UserError(f"the history of '{self._name}' has no entry {number}; {known}")
        return entries[number - 1]

    def _other_runs(self, own: list[Entry]) -> Iterator[Entry]:
        """Those that were killed, and those of the releases that stored only the plan that won."""
        noted, plans = {(x.key, x.run) for x in own}, self._records.plans(self.planner.identity)
        for run in self._records.runs():
            if (run.key, run.started) in noted:
                continue
            entry = Entry("run", run.ended or run.started, run.model, run.target, run.key, imported=run.imported)
            stored = next((x for x in plans if x.key == run.key and run.started <= x.created <= (run.ended or 0)), None)
            if stored and (plan := self._plan_of(run, stored)):
                yield with_plan(entry, plan)
            elif run.model == self._name and run.best_seconds is None and self._has_kernel_of(run, own):
                yield entry

    def _plan_of(self, run: Run, stored: StoredPlan) -> Kept | None:
        match stored.document:
            case {"format": int(version), "layout": str(layout), "schedules": dict(schedules)}:
                if version != FORMAT or layout not in LAYOUTS:
                    return None
            case _:
                return None
        picks, unit, workloads = {}, "seconds", self._records.workloads_of(schedules)
        for workload in workloads:
            trial = self._records.find(workload, run.key, schedules[workload.hash])
            with suppress(UserError):
                if trial and trial.status == OK:
                    picks[workload.hash], unit = Pick.of(trial, "plan"), str(trial.details.get("unit", unit))
                else:
                    picks[workload.hash] = Pick(Schedule.from_json(schedules[workload.hash]), "", "first", 0.0)
        latency = Latency(stored.seconds or run.best_seconds or 0.0, unit, run.key.device)
        compiler = str(stored.document.get("compiler", ""))
        kept = Kept(run.model, self.planner.identity, run.key, "", compiler, layout, (0, 1), latency, picks)
        return replace(kept, forms={x.hash: x.form for x in workloads if x.form != x.hash})

    def _has_kernel_of(self, run: Run, own: list[Entry]) -> bool:
        """A file of the same name may be another model, or this one at other shapes."""
        known = {digest for entry in own if entry.plan for digest in entry.plan.picks}
        known |= {workload.hash for workload in calls(self._context.kernels(self.planner.graph, LAYOUTS[0]))}
        return any(x.workload.hash in known for x in self._records.page(TrialFilter(run=run.id), 0, 1, "oldest"))

    # Adding. Records that cannot be written must not cost the user an export.

    def note_run(self, plan: ModelSchedule, run: Run, batch: float) -> None:
        self._add(replace(self._entry_of("run", plan), run=run.started, batch=batch))

    def note_export(self, plan: Plan, folder: Path, manifest: Mapping[str, Any], batch: float) -> None:
        entry = self._entry_of("export", plan)
        private = {**entry.private, "folder": str(folder.absolute())}
        size = (folder / manifest["library"]).stat().st_size
        self._add(replace(entry, library_bytes=size, batch=batch, private=private))

    def _entry_of(self, kind: Kind, plan: ModelSchedule) -> Entry:
        context, machine = self._context, self._machine
        pins = plan.pins if isinstance(plan, Plan) else buffer_pins(context, self.planner.graph, self.planner.identity)
        private = {"profile": profile_text(context.target), "cc": machine.cc, "buffers": dict(pins)}
        if isinstance(machine.target, str):
            is_file = Path(machine.target).suffix and Path(machine.target).is_file()
            private["target"] = str(Path(machine.target).absolute()) if is_file else machine.target
        entry = Entry(kind, time.time(), self._name, context.target.name, context.key, private=private)
        if isinstance(plan, Plan):
            entry = replace(
                entry, workspace_bytes=plan.workspace_bytes, constant_bytes=plan.memory.bytes_of("constant")
            )
        return with_plan(entry, keeping.keep(self.planner, plan))

    def _add(self, entry: Entry) -> None:
        """The user's own database is made for it, but none that was named and is not there."""
        path = self._records.path
        is_first = path == data_folder() / "records.db" and not self._records.has_file
        with suppress(UserError), Records(path) if is_first else nullcontext(self._records) as records:
            records.note(StoredPlan(self._shelf, entry.key, document_of(entry), entry.latency, entry.created))

    # Going back

    def go_back(self, entry: Entry) -> None:
        """Exports for its target, precision and threads have its plan, until `leave` or the next tuning."""
        if entry.plan is None or entry.kind == "now":
            raise UserError(f"{entry.title} has no earlier plan to go back to; choose another entry")
        document = document_of(replace(entry, private={"buffers": entry.private.get("buffers", {})}))
        self._records.go_back(self._name, StoredPlan(self.planner.identity, entry.key, document, None, entry.created))

    def leave(self, *, everywhere: bool = False) -> bool:
        """Whether the model had gone back: on this target, or on any."""
        code = self._context.key.isa, self._context.key.precision
        returns = self._records.returns(self.planner.identity, self._name)
        left = [back for back in returns if everywhere or (back.key.isa, back.key.precision) == code]
        for back in left:
            self._records.leave(self._name, back)
        return bool(left)

    @property
    def returned(self) -> Entry | None:
        """What the model has gone back to on this machine. A plan is good on any device, but only on its threads."""
        for back in self._records.returns(self.planner.identity, self._name):
            if replace(back.key, device="") == replace(self._context.key, device=""):
                return entry_of(back, self.planner.identity)
        return None

    def in_use(self) -> Entry | None:
        """The same as the history lists it."""
        back = self.returned
        return back and next((x for x in self.entries() if (x.key, x.created) == (back.key, back.created)), None)

    def resume(self) -> None:
        """Holds the model to that, whatever the records have learnt since."""
        if (entry := self.returned) is None or (plan := entry.plan) is None:
            return
        keeping.hold(self.planner, [plan], entry.private.get("buffers", {}), math.inf)
        fusions = self._context.fusions(self.planner.graph)
        if (
            (hold := fusions.hold) and hold.kernels and not hold.is_fitted
        ):  # Other pools, say. Its schedules still hold.
            kernels = self._context.kernels(self.planner.graph, plan.layout), hold.kernels
            picks = {x: pick for each in kernels for x in calls(each) if (pick := plan.pick_of(x))}
            fusions.hold = replace(hold, since=math.inf, picks=picks | dict(hold.picks))

    def keep_changes(self) -> None:
        """A pin that is made after going back lasts as that does."""
        if entry := self.returned:
            changed = self._entry_of(entry.kind, self.planner.schedule())
            self.go_back(replace(changed, key=entry.key, created=entry.created))
