"""A graph on a machine, and all that can be done with it. Every call blocks, and any thread may make one."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tilewright.api.comparison import Comparison, compare, compare_outputs, compare_over_range, random_inputs
from tilewright.api.figures import ModelFigures, figures_of
from tilewright.api.flags import shape_text
from tilewright.api.history import History
from tilewright.api.history_entries import Entry
from tilewright.api.options import Held, Machine, Source
from tilewright.api.precision import added_error, refuse_idle_precision, warn_of_idle_precision
from tilewright.api.running import Runner, runner_of
from tilewright.api.session import Session, target_of
from tilewright.api.sources import read_graph
from tilewright.build.contents import BASELINE, Contents
from tilewright.build.package import require_exportable
from tilewright.build.platforms import platform_files
from tilewright.cache import cache_key, recall, remember
from tilewright.codegen.link import Toolset
from tilewright.devices.boards.bench import BoardBench
from tilewright.devices.boards.library import BoardRunner
from tilewright.devices.catalogue import find_device, kind_of
from tilewright.devices.cpu import obstacle
from tilewright.errors import UserError
from tilewright.graph import Graph
from tilewright.importers.shapes import Extents
from tilewright.memory.csv_problem import plan_csv
from tilewright.memory.layout import MemoryLayout
from tilewright.memory.placement import Budget
from tilewright.memory.planning import NO_PINS, lay_out
from tilewright.planning import keeping
from tilewright.planning.adapting import adapted
from tilewright.planning.context import Context
from tilewright.planning.kept import Kept
from tilewright.planning.pipeline import Member, Planner, Report, checked_contents, export, silent
from tilewright.planning.plan import ModelSchedule, Plan
from tilewright.planning.stored import buffer_pins, unpin
from tilewright.records.entries import Pin
from tilewright.schedule import Schedule
from tilewright.tensor import Array, Workload

__all__ = [
    "OpenModel",
    "Report",
    "export_models",
    "function_names",
    "go_back",
    "hold_pins",
    "open_models",
    "plan_csv",
    "require_exportable",
]


class OpenModel:
    def __init__(self, graph: Graph, context: Context, machine: Machine, source: Source | None = None) -> None:
        graph = adapted(graph, context.target)
        self.graph, self.context, self.machine, self.source = graph, context, machine, source
        self.planner, self.target, self.key = Planner(context, graph), context.target, context.key
        self.history = History(self.planner, machine)
        self._held: Held | None = None
        self.history.resume()
        warn_of_idle_precision(graph, self.target.precision)

    @property
    def stem(self) -> str:
        return self.source.path.stem if self.source else self.graph.name

    def schedule(self, report: Report = silent) -> ModelSchedule:
        return self.planner.schedule(report)

    def plan(self, report: Report = silent, pins: Mapping[str, str] = NO_PINS) -> Plan:
        return self.planner.plan(report, pins)

    def figures(self, plan: ModelSchedule, *, measuring_peaks: bool = False) -> ModelFigures:
        return figures_of(self.context, plan, self.context.peaks() if measuring_peaks else None)

    def exact_planner(self, plan: Plan, seconds: float) -> Callable[[], MemoryLayout]:
        """A call that another process can make, which searches for a smaller memory plan."""
        models, context = [plan.layout.programs[0].model], self.context
        return partial(lay_out, models, context.target, context.threads, pins=plan.pins, budget=Budget(seconds))

    @property
    def unit(self) -> str:
        """What the device counts."""
        return self.context.setup.device.unit

    @property
    def runs_on_a_board(self) -> bool:
        return bool(self.machine.device and kind_of(self.machine.device).monitored)

    @property
    def cpu_version(self) -> str | None:
        """Which of the target's versions its `runner` uses, if it has several."""
        usable = [x.target.name for x in self.context.versions if not (self.runs_on_a_board or obstacle(x.target))]
        return [BASELINE, *usable][-1] if self.context.versions else None

    def runner(self, report: Report = silent) -> Runner | BoardRunner:
        """The library that an export would hold, loaded into this process or onto a board. The caller closes it."""
        if not self.runs_on_a_board:
            self._require_runnable()
        contents, context = self._contents(report), self.context
        report("Linking", 0, 0)
        if not self.runs_on_a_board:
            return runner_of(contents, self.machine.cc)
        bench = context.setup.device.open(context.target, context.threads)
        assert isinstance(bench, BoardBench)
        return BoardRunner(bench, contents, Toolset(context.target, self.machine.cc))

    def checker(
        self, inputs: Sequence[Array] | None, tolerance: float | None = None, report: Report = silent
    ) -> Callable[[], Comparison]:
        """A call that another process can make, which compares the model with the runtime that reads its file."""
        assert self.source is not None
        if self.runs_on_a_board:
            arrays = random_inputs(self.graph) if inputs is None else inputs
            with closing(self.runner(report)) as runner:
                results = runner.run(arrays)
            return partial(compare_outputs, self.source, self.graph, self.target, arrays, results, tolerance)
        self._require_runnable()
        parts = self.source, self.graph, self._contents(report), self.machine.cc
        if inputs is None:
            return partial(compare_over_range, *parts, tolerance)
        return partial(compare, *parts, inputs, tolerance)

    @property
    def is_rounded(self) -> bool:
        """Whether the machine trades accuracy for speed."""
        return self.target.precision != "float32"

    def error_meter(self, inputs: Sequence[Array] | None = None, report: Report = silent) -> Callable[[], float | None]:
        """A call that another process can make, which gives the error that the machine's precision adds."""
        contents, arrays = self._contents(report), random_inputs(self.graph) if inputs is None else inputs
        report("Measuring the added error", 0, 0)
        return partial(added_error, self.graph, contents, self.machine.cc, arrays)

    def _contents(self, report: Report) -> Contents:
        return checked_contents([Member(self.graph.name, self.planner)], report)[0]

    def _require_runnable(self) -> None:
        target = self.target
        if target.driver:
            find_device(None, target)
        elif reason := obstacle(target):
            way_out = "export it, use --target host, or give run, check or bench a --device that runs it"
            raise UserError(f"target '{target.name}' cannot run here: {reason}; {way_out}")

    def pin(self, workload: Workload, schedule: Schedule | None, *, seed: bool = False) -> None:
        """None takes the pin away. Raises IllegalStep for a schedule that does not apply."""
        if schedule is None:
            unpin(self.context, workload, seed=seed)
        elif schedule.state(workload).is_complete:
            if self.context.pin_key != self.key and not seed:
                self.context.records.unpin(workload, self.key)
            self.context.records.pin(Pin(workload, self.context.pin_key, schedule.to_json(), seed))
        else:
            raise UserError("the schedule is a sketch, with tile sizes left open; give every split its factors")
        if not seed:
            keeping.note_pin(self.planner, workload)
            self.history.keep_changes()

    @property
    def buffer_pins(self) -> dict[str, str]:
        return buffer_pins(self.context, self.graph, self.planner.identity)

    def pin_buffer(self, buffer: str, pool: str | None) -> None:
        pools = [known.name for known in self.target.complete_pools]
        if pool is not None and pool not in pools:
            raise UserError(f"target '{self.target.name}' has no pool '{pool}'; its pools are {', '.join(pools)}")
        keeping.pin_buffer(self.planner, buffer, pool)
        self.history.keep_changes()

    def leave_history(self) -> bool:
        """Has the best schedules count again. False if the model had not gone back to an earlier plan."""
        if has_left := self.history.leave():
            self.follow(self._held and replace(self._held, since=0))
        return has_left

    def follow(self, held: Held | None) -> None:
        """Has the model keep to what its project holds, or with None to the records alone."""
        keeping.release(self.planner)
        self._held = held
        if held:
            pins = {buffer.removeprefix(f"{self.graph.name}/"): pool for buffer, pool in held.pins.items()}
            keeping.hold(self.planner, held.plans, pins, held.since)
        else:
            self.history.resume()

    def held(self) -> Held:
        """What would hold it to the plan that it has now. Pins of buffers that have gone are left out."""
        since, pins = time.time(), self.buffer_pins
        unused = self.plan().memory.unused_pins if pins else ()
        return Held((self.kept(),), {buffer: pool for buffer, pool in pins.items() if buffer not in unused}, since)

    def kept(self, report: Report = silent) -> Kept:
        """What a project would keep of the model now."""
        return keeping.keep(self.planner, self.planner.schedule(report))


def open_models(
    session: Session,
    sources: Sequence[Source],
    machine: Machine,
    *,
    tuning: bool = False,
    samples: Mapping[str, Array] | None = None,
    places: Sequence[str] = (),
    emulating: bool = False,
) -> list[OpenModel]:
    """Unless they are for tuning, they follow the last tuning's device and threads.

    With `emulating`, a microcontroller gets QEMU as it would for tuning. All faults make one message, each after the
    place that names its source.
    """
    # What was opened like this before is likely to be in the cache, and idle workers would only take the cores.
    hint = cache_key("opened", sources, machine)
    if tuning or not recall(hint):
        session.workers.warm(timing=tuning and not machine.device)
        remember(hint, True)
    graphs, faults = [], []
    for number, source in enumerate(sources):
        try:
            graphs.append(read_graph(source, samples))
        except UserError as error:
            faults.append(f"{places[number]}: {error}" if places else str(error))
    if faults:
        raise UserError("\n".join(dict.fromkeys(faults)))
    refuse_idle_precision(graphs, machine.precision)
    recalling = not (tuning or (emulating and target_of(machine).system == "none"))
    context = session.context(machine, graphs[0].name, recalling=recalling, afresh=tuning)
    return [OpenModel(graph, context, machine, source) for graph, source in zip(graphs, sources, strict=True)]


def export_models(
    models: Sequence[OpenModel],
    folder: Path,
    name: str | None = None,
    report: Report = silent,
    pins: Mapping[str, str] = NO_PINS,
    package: str | None = None,
) -> dict[str, Any]:
    """One library of these models. Returns its manifest."""
    first, names = models[0], function_names(models, name)
    for own, model in zip(names, models, strict=True):
        if (model.target, model.key.threads) != (first.target, first.key.threads):
            raise UserError(f"'{own}' has another target or thread count than '{names[0]}'; make them the same")
    platform_files(package, name or first.stem, first.target)  # for its refusals, ahead of any work
    members = _members(models, name, pins, report)
    errors = [model.error_meter(None, report)() for model in models if model.is_rounded]
    manifest, batch = (
        export(members, folder, name or first.stem, first.machine.cc, errors, report, package),
        time.time(),
    )
    for model, member in zip(models, members, strict=True):
        model.history.note_export(model.plan(pins=member.pins), folder, manifest, batch)
    return manifest


def hold_pins(models: Sequence[OpenModel], name: str | None, pins: Mapping[str, str], report: Report = silent) -> None:
    """For as long as the models are open."""
    for member in _members(models, name, pins, report):
        member.planner.pins = member.pins


def _members(models: Sequence[OpenModel], name: str | None, pins: Mapping[str, str], report: Report) -> list[Member]:
    members = [
        Member(own, model.planner, {buffer.removeprefix(f"{own}/"): pool for buffer, pool in pins.items()})
        for own, model in zip(function_names(models, name), models, strict=True)
    ]
    for buffer in pins:
        if all(buffer.removeprefix(f"{m.name}/") in m.planner.plan(report, m.pins).memory.unused_pins for m in members):
            raise UserError(f"there is no buffer '{buffer}' to pin; tilewright plan lists a model's buffers")
    return members


def go_back(models: Sequence[OpenModel], entry: Entry) -> None:
    """Takes the first model to an entry of its history, and the others to theirs of the same export or tuning."""
    models[0].history.go_back(entry)
    for model in models[1:] if entry.batch else ():
        for own in model.history.entries():
            if own.batch == entry.batch:
                model.history.go_back(own)
    for model in models:
        model.history.resume()


def function_names(models: Sequence[OpenModel], library: str | None) -> list[str]:
    """A lone file's functions take the library's name. Each adds its signature, and the shapes that tell it apart."""
    names, is_lone = [], len({model.source and model.source.path for model in models}) == 1
    for model in models:
        name, shapes = model.graph.name, list[Extents]()
        if source := model.source:
            twins = [other.source.shapes for other in models if other.source and other.graph.name == name]
            differing = [key for key, own in source.shapes.items() if any(x.get(key, own) != own for x in twins)]
            shapes = [source.shapes[key] for key in source.listed or differing]
        name = library + name.removeprefix(model.stem) if library and is_lone else name
        names.append(name + "".join(f"_{shape_text(shape).replace('..', 'to')}" for shape in dict.fromkeys(shapes)))
    return names
