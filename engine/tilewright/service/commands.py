"""What a client asks of the engine thread. Each command ends in one `Done` or one `Failed`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import dataclass_transform

from tilewright.api.options import Held, Machine, Recipe, Source
from tilewright.importers.refusals import UnsupportedNodes
from tilewright.records.entries import Order, TrialFilter
from tilewright.schedule import Schedule
from tilewright.tensor import Workload


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Command:
    def __init_subclass__(cls) -> None:
        """Each kind of command is a frozen dataclass."""
        dataclass(frozen=True)(cls)


class Cancel(Command):
    """Abandons an earlier command, which then ends in a cancelled `Done`."""

    command: Command


class ModelCommand(Command):
    model: int
    """A number that the client chose when it opened the model."""


class Open(ModelCommand):
    """Gives `GraphLoaded`, `KernelsPlanned` and `MemoryPlanned`. Sent again, it changes shapes, target or rules."""

    source: Source
    machine: Machine = field(default_factory=Machine)
    held: Held | None = None
    """What its project holds it to, if it is in one."""


class Follow(ModelCommand):
    """The open model joins a project."""

    held: Held


class Choose(ModelCommand):
    """Gives `Chosen`."""


class Close(ModelCommand):
    pass


class Tune(ModelCommand):
    """Gives `Searched` and `KernelsPlanned` as it goes. Models take turns, in order."""

    seconds: float
    only: tuple[str, ...] = ()
    """The hashes of the workloads to tune; empty for all."""


class Pause(ModelCommand):
    """The budget's clock stops too."""


class Resume(ModelCommand):
    pass


class Stop(ModelCommand):
    """Ends the tuning and keeps its results."""


class Measure(ModelCommand):
    """Compiles, checks, times and records a hand edit; gives `Measured`. A newer one cancels one that still waits."""

    workload: Workload
    schedule: Schedule
    rule: str | None = None
    """What proposed the schedule, if no person did."""


class ListCode(ModelCommand):
    """Gives `CodeListed`. A newer one cancels one that still waits."""

    workload: Workload
    schedule: Schedule


class PinSchedule(ModelCommand):
    """Exports use this schedule whatever the search finds; None unpins. Gives `KernelsPlanned`."""

    workload: Workload
    schedule: Schedule | None


class SeedSchedule(ModelCommand):
    """The search starts from this schedule too."""

    workload: Workload
    schedule: Schedule


class PlanMemory(ModelCommand):
    """Gives `MemoryPlanned`: from the greedy planner, or from the exact one if it is given time."""

    seconds: float = 0.0


class PinBuffer(ModelCommand):
    """Keeps a buffer in a pool; None unpins. Gives `MemoryPlanned`."""

    buffer: str
    pool: str | None


class FindTradeoffs(ModelCommand):
    """Gives `TradeoffsFound`, whatever limit the workspace has now."""


class Export(ModelCommand):
    """Gives `Exported`."""

    folder: Path
    name: str | None = None
    others: tuple[int, ...] = ()
    """Other open models to put in the same library."""
    package: str | None = None


class ReadPackage(Command):
    """Of an earlier export. Gives `PackageRead`."""

    folder: Path


class RunSelfTest(ModelCommand):
    """On the model's device, if the library is for its target. Gives `SelfTested`."""

    folder: Path


class ListHistory(ModelCommand):
    """Gives `HistoryListed`."""


class CompareHistory(ModelCommand):
    """Two entries by number, where 0 is the present plan. Gives `HistoryCompared`."""

    first: int
    second: int


class GoBack(ModelCommand):
    """To an entry of the history, or with None to the best schedules. Gives `KernelsPlanned`."""

    number: int | None


class Check(ModelCommand):
    """Compares the model with ONNX Runtime or LiteRT, whichever reads its file. Gives `Checked`."""

    inputs: Path | None = None
    """An .npz file; None for random inputs."""


class Quantize(ModelCommand):
    """Gives `Quantized`. The calibration is kept until the model is opened again, so other choices are quick."""

    recipe: Recipe
    output: Path | None = None
    """The file to write, if any."""


class Estimate(ModelCommand):
    """Gives `Surveyed` from the plan alone, with nothing compiled or run."""


class QuietCommand(ModelCommand):
    """It times things, so it waits until the engine has no other heavy work, and is cancelled when some arrives."""


class Survey(QuietCommand):
    """Builds and times the library, beside the runtime that reads the model's file. Gives `Surveyed` as it goes."""


class TakeProfile(QuietCommand):
    """Gives `Profiled`. It goes ahead of a `Survey`."""


class RecordsCommand(Command):
    """Served beside other work, so it never waits for a tuning or an export."""


class BrowseRecords(RecordsCommand):
    """Gives `RecordsPage`."""

    matching: TrialFilter = field(default_factory=TrialFilter)
    offset: int = 0
    count: int = 200
    order: Order = "newest"


class ImportRecords(RecordsCommand):
    """Merges exported JSON or another database. Gives `RecordsMoved`."""

    path: Path


class ExportRecords(RecordsCommand):
    """Gives `RecordsMoved`."""

    path: Path
    matching: TrialFilter = field(default_factory=TrialFilter)


class Describe(Command):
    """Gives `Described`, whether or not the model compiles."""

    source: Source


class Weigh(Command):
    """Gives `Weighed`."""

    source: Source
    tensor: int
    """Its number in the file's description."""
    size: int


class FindCut(Command):
    """Gives `CutFound`."""

    source: Source
    refusal: UnsupportedNodes


class ListDevices(Command):
    """Gives `DevicesListed`."""


class TryDevice(Command):
    """Runs a small kernel on the machine's device. Gives `DeviceTried`."""

    machine: Machine
