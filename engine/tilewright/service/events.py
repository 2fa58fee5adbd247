"""What the engine thread tells its client. Every event carries the command that caused it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import dataclass_transform

from tilewright.api import history_entries
from tilewright.api.comparison import Comparison
from tilewright.api.device_list import Entry
from tilewright.api.exported import Package, SelfTest
from tilewright.api.figures import ModelFigures
from tilewright.api.history_comparison import Differences
from tilewright.api.listing import CodeLine
from tilewright.api.options import Held
from tilewright.api.overview import Overview
from tilewright.api.profile import Profile
from tilewright.api.quantizing import Quantization
from tilewright.api.quantizing_weights import QuantizedWeights
from tilewright.codegen.launches import LaunchFacts
from tilewright.graph import Graph, KernelGraph
from tilewright.importers.description import Description
from tilewright.importers.statistics import Statistics
from tilewright.memory.plan import MemoryPlan
from tilewright.records.entries import Run, Trial
from tilewright.records.exchange import Moved
from tilewright.service.commands import Command
from tilewright.targets import Target
from tilewright.tuning import events as search


@dataclass_transform(frozen_default=True, eq_default=False)
@dataclass(frozen=True, eq=False)
class Event:
    command: Command

    def __init_subclass__(cls) -> None:
        """Each kind of event is a frozen dataclass."""
        dataclass(frozen=True, eq=False)(cls)


class Done(Event):
    cancelled: bool = False
    """A newer command, or closing, made this one needless."""


class Failed(Event):
    message: str
    """Plain text that names the thing, the cause and the way out."""
    error: Exception
    """Its type tells missing shapes from an unsupported model. Anything but a UserError is a bug."""
    traceback: str = ""


class Progress(Event):
    activity: str
    done: int = 0
    total: int = 0
    """0 when it is not known."""


class Notice(Event):
    """A warning that stops nothing."""

    message: str


class GraphLoaded(Event):
    graph: Graph


class KernelsPlanned(Event):
    """Sent whenever the figures change. `kernels` stays the same object until the layout changes."""

    kernels: KernelGraph
    figures: ModelFigures
    target: Target


class Chosen(Event):
    held: Held
    """The plan and the pins that an export would have now, as a project keeps them."""


class MemoryPlanned(Event):
    plan: MemoryPlan
    pins: Mapping[str, str]


class TradeoffsFound(Event):
    plans: Mapping[int, ModelFigures]
    """By the bytes of workspace that each needs, from the fastest to the smallest."""


class Searched(Event):
    news: search.TrialEnded | search.Progress | search.Finished


class Measured(Event):
    trial: Trial
    best_seconds: float | None
    """The workload's best time before this trial."""


class CodeListed(Event):
    forms: dict[str, list[CodeLine]]
    """By language, from the loop IR to the final code."""
    launches: tuple[LaunchFacts, ...]


class Exported(Event):
    package: Package


class PackageRead(Event):
    package: Package


class SelfTested(Event):
    result: SelfTest


class HistoryListed(Event):
    entries: tuple[history_entries.Entry, ...]


class HistoryCompared(Event):
    differences: Differences


class Returned(Event):
    """Comes before the figures of a model that has gone back to this entry, or with None to the best schedules."""

    entry: history_entries.Entry | None


class Checked(Event):
    comparison: Comparison


class Quantized(Event):
    result: Quantization | QuantizedWeights


class Surveyed(Event):
    overview: Overview


class Profiled(Event):
    profile: Profile


class RecordsPage(Event):
    trials: tuple[Trial, ...]
    total: int
    runs: tuple[Run, ...]
    labels: Mapping[str, str]
    """By workload hash."""


class RecordsMoved(Event):
    moved: Moved


class Described(Event):
    description: Description


class Weighed(Event):
    statistics: Statistics


class CutFound(Event):
    outputs: tuple[str, ...]
    """With these as its outputs, the model is no longer refused."""


class DevicesListed(Event):
    devices: tuple[Entry, ...]


class DeviceTried(Event):
    works: bool
    log: str
