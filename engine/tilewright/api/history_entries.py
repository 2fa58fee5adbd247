"""One run or export in a model's history, and the document in which the records hold it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from tilewright.api.options import Machine
from tilewright.api.plan_tables import PlanReader, plan_table
from tilewright.api.session import target_of
from tilewright.errors import UserError
from tilewright.planning.kept import Kept
from tilewright.records.entries import PRIVATE, Key, StoredPlan
from tilewright.targets import Target, target_names
from tilewright.targets.profiles import parse_profile

FORMAT = 1
Kind = Literal["run", "export", "now"]
_SIZES = ("library_bytes", "workspace_bytes", "constant_bytes")


@dataclass(frozen=True, eq=False)
class Entry:
    kind: Kind
    created: float
    model: str
    target: str
    key: Key
    latency: float | None = None
    """Of one inference, in `unit`."""
    unit: str = "seconds"
    measured: bool = False
    library_bytes: int | None = None
    workspace_bytes: int | None = None
    constant_bytes: int | None = None
    plan: Kept | None = None
    """None for a run that ended before it had one."""
    run: float | None = None
    """When the run began, which is how the records know it."""
    batch: float | None = None
    """The same for the models of one library, or of one command's tuning."""
    private: Mapping[str, Any] = field(default_factory=dict)
    """The folder, the profile, the compiler and the buffers' pins, which never leave this database."""
    imported: bool = False
    in_use: bool = False
    """Whether the user has gone back to it."""
    number: int = 0
    """From 1 for the oldest. The plan as it is now has 0."""

    @property
    def device(self) -> str:
        return self.key.device

    @property
    def threads(self) -> int:
        return self.key.threads

    @property
    def precision(self) -> str:
        return self.key.precision

    @property
    def folder(self) -> Path | None:
        return Path(self.private["folder"]) if "folder" in self.private else None

    @property
    def has_plan(self) -> bool:
        return self.plan is not None

    @property
    def title(self) -> str:
        return "the present plan" if self.kind == "now" else f"{self.kind} {self.number}"

    def to_json(self) -> dict[str, Any]:
        names = ("number", "kind", "created", "model", "target", "device", "threads", "precision", "latency", "unit")
        told = {name: getattr(self, name) for name in (*names, "measured", *_SIZES, "imported", "in_use", "has_plan")}
        return told | {"folder": self.folder and str(self.folder)}

    def machine(self, now: Machine) -> Machine:
        """The one that it was made for. A device stays only while it runs the same code."""
        if self.plan is None:
            raise UserError(f"{self.title} ended before it had a plan, so there is none to go back to")
        then = replace(now, threads=self.threads, precision=self.precision, cc=self.private.get("cc", now.cc))
        profile = parse_profile(self.private["profile"]) if "profile" in self.private else None
        named: list[Target | str] = [now.target, self.private.get("target", now.target)]
        for target in (*named, *([self.target] if self.target in target_names() else []), profile):
            found = _target(replace(then, target=target)) if target else None
            if target and found and found.isa == self.key.isa and profile in (None, found):
                is_same_code = (present := _target(now)) is not None and present.isa == found.isa
                return replace(then, target=target, device=now.device if is_same_code else None)
        raise UserError(f"{self.title} is for the target '{self.target}' of another computer; choose its profile first")


def _target(machine: Machine) -> Target | None:
    try:
        return target_of(machine)
    except UserError:
        return None


def document_of(entry: Entry) -> dict[str, Any]:
    assert entry.plan is not None
    facts = {name: getattr(entry, name) for name in ("kind", "target", "run", "batch", *_SIZES)}
    return {"format": FORMAT, **facts, "plan": plan_table(entry.plan), PRIVATE: dict(entry.private)}


def entry_of(stored: StoredPlan, identity: str) -> Entry | None:
    """None if this release cannot read it. It may have come from anyone's file."""
    document = stored.document
    try:
        if document["format"] != FORMAT or document["kind"] not in ("run", "export"):
            return None
        plan = replace(PlanReader().plan(document["plan"]), identity=identity, key=stored.key, places={})
        facts: dict[str, Any] = {name: _maybe(int, document[name]) for name in _SIZES}
        facts |= {name: _maybe(float, document[name]) for name in ("run", "batch")}
        facts |= {"imported": stored.imported, "private": {} if stored.imported else document.get(PRIVATE, {})}
        entry = Entry(document["kind"], stored.created, plan.model, str(document["target"]), stored.key, **facts)
        return with_plan(entry, plan)
    except (UserError, LookupError, TypeError, ValueError, AttributeError, OverflowError):
        return None


def with_plan(entry: Entry, plan: Kept) -> Entry:
    latency = plan.latency
    return replace(entry, plan=plan, latency=latency.value, unit=latency.unit, measured=latency.device is not None)


def _maybe(kind: Any, value: Any) -> Any:
    return None if value is None else kind(value)
