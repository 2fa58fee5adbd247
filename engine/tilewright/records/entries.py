"""What the database stores. Schedules and plans stay plain JSON here, so one that no longer replays is still kept."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tilewright.compiler_digest import compiler_digest
from tilewright.tensor import Workload

OK = "ok"
"""The status of a trial that gave the right output and was timed. Any other status names a failure."""

PRIVATE = "private"
"""The part of a stored plan's document that is left out of exported records, such as a folder's path."""

Order = Literal["oldest", "newest", "fastest"]


@dataclass(frozen=True)
class Key:
    """Times compare only under one key."""

    isa: str
    device: str
    threads: int
    precision: str = "float32"


@dataclass(frozen=True)
class Trial:
    """One schedule of one workload, measured on one device."""

    workload: Workload
    key: Key
    schedule: Any
    """`Schedule.to_json()`."""
    status: str
    seconds: float | None = None
    predicted: float | None = None
    error: str = ""
    rule: str = ""
    """The rule that proposed the schedule."""
    choices: Mapping[str, Any] = field(default_factory=dict)
    scratch_bytes: int = 0
    """All scratch memory that the kernel needs, on the key's threads."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else the search or the device learnt."""
    compiler: str = field(default_factory=compiler_digest)
    run: int | None = None
    created: float = field(default_factory=time.time)
    id: int = 0
    """Given by the database."""

    @property
    def is_stale(self) -> bool:
        """Another compiler made it, so the same steps may now give other code, of another speed."""
        return self.compiler != compiler_digest()


@dataclass(frozen=True)
class Run:
    """One tuning of one model. `ended` is None while it goes on, or if it was killed."""

    model: str
    target: str
    key: Key
    budget: float
    started: float = field(default_factory=time.time)
    ended: float | None = None
    first_seconds: float | None = None
    best_seconds: float | None = None
    id: int = 0
    imported: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class StoredPlan:
    """The choices between a model's kernels. `model` identifies the graph, and `seconds` times all of it."""

    model: str
    key: Key
    document: Any
    seconds: float | None = None
    created: float = field(default_factory=time.time)
    imported: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Pin:
    """A schedule that the user chose: for export, or, as a seed, for the search to start from."""

    workload: Workload
    key: Key
    schedule: Any
    seed: bool = False
    rule: str = field(default="", compare=False)
    """What proposed it, if no person did. The records do not hold this."""


@dataclass(frozen=True)
class TrialFilter:
    """Trials that match every field that is given."""

    run: int | None = None
    model: str = ""
    """Part of the name of the model that was being tuned."""
    workload: str = ""
    """The start of a workload's hash, or the whole of its form."""
    status: str = ""
    """A status, or "failed" for any but "ok"."""
    device: str = ""
    """Part of a device's identity."""
