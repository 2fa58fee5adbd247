"""Data grouped into buffers, with the steps over which each is live.

The models of a library never run at once on one workspace, so their steps follow one another on a single timeline.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.memory import accesses
from tilewright.memory.program import Datum, Nesting, Program, Step


@dataclass(eq=False)
class Lifetime:
    """A datum that lies in no other, and everything that lies in it."""

    root: Datum
    model: str
    lower: int
    upper: int
    members: dict[Datum, None] = field(default_factory=dict)
    read_bytes: int = 0
    written_bytes: int = 0
    reused_by: list[str] = field(default_factory=list)
    """The steps that write their result over it."""


class Timeline:
    def __init__(self, programs: Sequence[Program], threads: int, pins: Mapping[str, str]) -> None:
        self.steps = [step for program in programs for step in program.steps]
        self.nesting = Nesting({inner: at for program in programs for inner, at in program.views.parents.items()})
        self.lifetimes: dict[Datum, Lifetime] = {}
        self._threads, self._pins = threads, pins
        start = 0
        for program in programs:
            self._add(program, start)
            start += len(program.steps)
        for time, step in enumerate(self.steps):
            self._reuse_in_place(step, time)

    def pin_of(self, lifetime: Lifetime) -> str | None:
        names = (name for datum in lifetime.members for name in (f"{lifetime.model}/{datum.name}", datum.name))
        return next((self._pins[name] for name in names if name in self._pins), None) if self._pins else None

    def leads(self) -> dict[tuple[Datum, Datum], int]:
        """For each result that may overlap an argument that dies with its step, how far before it it must start."""
        found = {}
        for time, step in enumerate(self.steps):
            for write, reads in self.handovers(time):
                needs = [accesses.lead(step, read, write, self._threads) for read in reads]
                offsets = [self.nesting.locate(step.reads[read])[1] for read in reads]
                lead = max(need - offset for need, offset in zip(needs, offsets, strict=True))
                if lead < step.writes[write].bytes:
                    found[self.nesting.root(step.writes[write]), self.nesting.root(step.reads[reads[0]])] = lead
        return found

    def handovers(self, time: int) -> list[tuple[int, tuple[int, ...]]]:
        """Each new result of a step, with the arguments through which it reads a buffer for the last time."""
        step = self.steps[time]
        return [(write, tuple(reads)) for write in self._born(step, time) for reads in self._dying(step, time).values()]

    def _add(self, program: Program, start: int) -> None:
        model, end = program.model.name, start + len(program.steps)
        for time, step in enumerate(program.steps, start):
            for datum, (read, written) in zip(step.arguments, accesses.traffic(step), strict=True):
                lifetime = self._touch(datum, model, time)
                lifetime.read_bytes += read
                lifetime.written_bytes += written
            if step.guard:
                self._touch(step.guard, model, time)
        for given, datum in program.pooled.items():
            # The caller may fill such an input before the call, and read such an output after it.
            self._touch(datum, model, start if given.kind == "input" else end - 1)
        for datum in (datum for step in program.reset for datum in step.arguments):
            self._touch(datum, model, start)

    def _touch(self, datum: Datum, model: str, time: int) -> Lifetime:
        root = self.nesting.root(datum)
        lifetime = self.lifetimes.setdefault(root, Lifetime(root, model, time, time + 1, {root: None}))
        lifetime.lower, lifetime.upper = min(lifetime.lower, time), max(lifetime.upper, time + 1)
        lifetime.members[datum] = None
        return lifetime

    def _born(self, step: Step, time: int) -> list[int]:
        """The step's results that are whole new buffers."""
        lifetimes = [self.lifetimes[self.nesting.root(datum)] for datum in step.writes]
        return [
            write
            for write, (datum, lifetime) in enumerate(zip(step.writes, lifetimes, strict=True))
            if lifetime.root.kind == "activation" and lifetime.lower == time and lifetime.root.bytes == datum.bytes
        ]

    def _dying(self, step: Step, time: int) -> dict[Datum, list[int]]:
        """The buffers that the step is the last to use, each with the arguments through which it reads it."""
        written = {self.nesting.root(datum) for datum in step.writes}
        dying: dict[Datum, list[int]] = {}
        for read, datum in enumerate(step.reads):
            root = self.nesting.root(datum)
            if root.kind == "activation" and root not in written and self.lifetimes[root].upper == time + 1:
                dying.setdefault(root, []).append(read)
        return dying

    def _reuse_in_place(self, step: Step, time: int) -> None:
        for write in self._born(step, time):
            new = self.lifetimes[self.nesting.root(step.writes[write])]
            for root, reads in self._dying(step, time).items():
                old = self.lifetimes[root]
                whole = all(step.reads[read].bytes == root.bytes == new.root.bytes for read in reads)
                agreed = len({self.pin_of(old), self.pin_of(new)} - {None}) < 2
                if whole and agreed and all(accesses.in_place(step, read, write, self._threads) for read in reads):
                    self._merge(new, old, step)
                    break

    def _merge(self, new: Lifetime, old: Lifetime, step: Step) -> None:
        self.nesting.put(new.root, old.root)
        del self.lifetimes[new.root]
        old.upper = new.upper
        old.members |= new.members
        old.read_bytes += new.read_bytes
        old.written_bytes += new.written_bytes
        old.reused_by.append(step.name)
