"""What each command does. These methods run on the jobs' threads."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial, singledispatchmethod

from tilewright.api.arrays import InputFile
from tilewright.api.cuts import cut_before
from tilewright.api.describing import describe_file, weight_statistics
from tilewright.api.device_list import entries
from tilewright.api.device_trial import try_device
from tilewright.api.exported import read_package, self_test
from tilewright.api.figures import ModelFigures
from tilewright.api.history_comparison import compare
from tilewright.api.listing import code_of
from tilewright.api.model import OpenModel, export_models, go_back
from tilewright.api.options import Source
from tilewright.api.overview import Overview, estimate, survey
from tilewright.api.precision import error_text
from tilewright.api.profile import profile
from tilewright.api.quantizing_process import QuantizingProcess
from tilewright.api.search import Search
from tilewright.api.session import Session
from tilewright.api.sources import convert, needs_converting, read_graph
from tilewright.errors import UserError
from tilewright.graph import Graph
from tilewright.planning.fitting import tradeoffs
from tilewright.planning.plan import ModelSchedule
from tilewright.records.exchange import export_records, import_records
from tilewright.schedule import Schedule
from tilewright.service import commands, events
from tilewright.service.job import Job
from tilewright.tuning import events as search
from tilewright.tuning.hand_edits import measure
from tilewright.workers.pool import Workers
from tilewright.workers.worker import Result

_SPARE_SECONDS = 120
_CHECK_SECONDS = 1800
_LARGE_WEIGHT = 1 << 24


@dataclass
class _Opened:
    """What is known under one of the client's numbers. The graph outlives a change of machine."""

    origin: tuple[Source, int]
    graph: Graph
    model: OpenModel | None = None
    has_peaks: bool = False
    is_tuning: bool = False
    shown: Mapping[str, Schedule] | None = None
    quantizing: QuantizingProcess | None = None


class Service:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._models: dict[int, _Opened] = {}
        self._showing = threading.Lock()

    def serve(self, job: Job) -> None:
        self._serve(job.command, job)

    @singledispatchmethod
    def _serve(self, command: commands.Command, job: Job) -> None:
        raise TypeError(f"the engine has no use for {command!r}")

    @_serve.register
    def _open(self, command: commands.Open, job: Job) -> None:
        source, earlier = command.source, self._forget(command.model)
        origin = _origin(source)
        if needs_converting(source.path) and not (earlier and earlier.origin == origin):
            job.report("Converting from PyTorch")
            _apart(job, partial(convert, source.path), _CHECK_SECONDS)
        graph = earlier.graph if earlier and earlier.origin == origin else read_graph(source)
        opened = self._models[command.model] = _Opened(origin, graph)
        job.emit(events.GraphLoaded, graph)
        job.report("Fusing kernels")
        self._session.workers.warm()
        context = self._session.context(command.machine, graph.name)
        model = opened.model = OpenModel(graph, context, command.machine, source)
        if model.graph is not graph:
            job.emit(events.GraphLoaded, model.graph)
        model.follow(command.held)
        model.history.resume()
        job.emit(events.Returned, model.history.in_use())
        self._show(job, opened, model.planner.schedule(job.report))
        job.release()
        job.emit(events.MemoryPlanned, model.plan(job.report).memory, model.buffer_pins)
        if context.device and (command.machine.device or not context.device.exact):
            job.report("Measuring the device's peaks")
            opened.has_peaks = context.peaks() is not None
            self._show(job, opened)
        _report_error(job, model)

    @_serve.register
    def _follow(self, command: commands.Follow, job: Job) -> None:
        if (opened := self._models.get(command.model)) and opened.model:
            opened.model.follow(command.held)
            opened.model.history.resume()

    @_serve.register
    def _choose(self, command: commands.Choose, job: Job) -> None:
        job.emit(events.Chosen, self._model(command.model).held())

    @_serve.register
    def _close(self, command: commands.Close, job: Job) -> None:
        self._forget(command.model)

    def _forget(self, number: int) -> _Opened | None:
        if (opened := self._models.pop(number, None)) and opened.quantizing:
            opened.quantizing.close()
        return opened

    @_serve.register
    def _tune(self, command: commands.Tune, job: Job) -> None:
        model, opened = self._model(command.model), self._models[command.model]
        rules = model.source.schedule_rules if model.source else {}
        run = Search([model], command.seconds, rules, only=command.only)
        model.leave_history()
        job.emit(events.Returned, None)
        opened.is_tuning = True
        try:
            with job.steering(lambda: run.steer(paused=job.paused, stopped=job.stopped)), closing(run.events()) as told:
                for event in told:
                    match event:
                        case _ if job.cancelled:
                            break
                        case search.Notice(message):
                            job.emit(events.Notice, message)
                        case search.TrialEnded(trial) if trial.key != model.key:
                            pass  # The views show the baseline, and this is another version's.
                        case search.Improved(plan):
                            self._show(job, opened, plan)
                        case search.Finished(plan):
                            self._show(job, opened, plan)
                            job.emit(events.Searched, event)
                        case _:
                            job.emit(events.Searched, event)
        finally:
            opened.is_tuning = False
        _report_error(job, model)

    @_serve.register
    def _measure(self, command: commands.Measure, job: Job) -> None:
        model, opened = self._model(command.model), self._models[command.model]
        result = measure(model.context, model.graph, command.workload, command.schedule, command.rule)
        job.emit(events.Measured, result.trial, result.best.seconds if result.best else None)
        job.release()
        if not opened.is_tuning and result.is_news:
            self._show(job, opened)

    @_serve.register
    def _list_code(self, command: commands.ListCode, job: Job) -> None:
        target = self._model(command.model).target
        job.emit(events.CodeListed, *self._session.workers.call(code_of, command.workload, command.schedule, target))

    @_serve.register
    def _pin(self, command: commands.PinSchedule, job: Job) -> None:
        self._model(command.model).pin(command.workload, command.schedule)
        self._show(job, self._models[command.model])

    @_serve.register
    def _seed(self, command: commands.SeedSchedule, job: Job) -> None:
        self._model(command.model).pin(command.workload, command.schedule, seed=True)

    @_serve.register
    def _plan_memory(self, command: commands.PlanMemory, job: Job) -> None:
        model = self._model(command.model)
        plan = model.plan(job.report)
        memory = plan.memory
        if command.seconds:
            job.report("Searching for the best memory plan")
            memory = _apart(job, model.exact_planner(plan, command.seconds), command.seconds + _SPARE_SECONDS).plan
        job.emit(events.MemoryPlanned, memory, model.buffer_pins)

    @_serve.register
    def _pin_buffer(self, command: commands.PinBuffer, job: Job) -> None:
        model = self._model(command.model)
        earlier = model.buffer_pins.get(command.buffer)
        model.pin_buffer(command.buffer, command.pool)
        try:
            self._plan_memory(commands.PlanMemory(command.model), job)
        except UserError:
            model.pin_buffer(command.buffer, earlier if command.pool else None)
            raise

    @_serve.register
    def _find_tradeoffs(self, command: commands.FindTradeoffs, job: Job) -> None:
        model = self._model(command.model)
        machine = replace(model.machine, target=model.target.with_workspace_limit(None), threads=model.context.threads)
        free = OpenModel(model.graph, self._session.context(machine, model.graph.name), machine)
        progress = partial(job.report, "Trying smaller workspaces")
        found = tradeoffs(free.context, free.planner.schedule(job.report), progress)
        job.emit(events.TradeoffsFound, {point.workspace_bytes: free.figures(point) for point in found})

    @_serve.register
    def _export(self, command: commands.Export, job: Job) -> None:
        models = [self._model(number) for number in (command.model, *command.others)]
        export_models(models, command.folder, command.name, job.report, package=command.package)
        job.emit(events.Exported, read_package(command.folder))

    @_serve.register
    def _read_package(self, command: commands.ReadPackage, job: Job) -> None:
        job.emit(events.PackageRead, read_package(command.folder))

    @_serve.register
    def _self_test(self, command: commands.RunSelfTest, job: Job) -> None:
        model, test = self._model(command.model), partial(self_test, command.folder)
        if read_package(command.folder).is_for(model.target):
            test = partial(test, target=model.target, device=model.machine.device, cc=model.machine.cc)
        job.emit(events.SelfTested, _apart(job, test, _CHECK_SECONDS))

    @_serve.register
    def _list_history(self, command: commands.ListHistory, job: Job) -> None:
        job.emit(events.HistoryListed, tuple(self._model(command.model).history.entries()))

    @_serve.register
    def _compare_history(self, command: commands.CompareHistory, job: Job) -> None:
        history = self._model(command.model).history
        job.emit(events.HistoryCompared, compare(history, history.entry(command.first), history.entry(command.second)))

    @_serve.register
    def _go_back(self, command: commands.GoBack, job: Job) -> None:
        model = self._model(command.model)
        if command.number is None:
            model.leave_history()
        else:
            go_back([model], model.history.entry(command.number))
        job.emit(events.Returned, model.history.in_use())
        self._show(job, self._models[command.model])

    @_serve.register
    def _check(self, command: commands.Check, job: Job) -> None:
        model = self._model(command.model)
        inputs = InputFile(command.inputs).inputs_for(model.graph) if command.inputs else None
        checker = model.checker(inputs, report=job.report)
        job.report("Comparing with the reference")
        job.emit(events.Checked, _apart(job, checker, _CHECK_SECONDS))

    @_serve.register
    def _quantize(self, command: commands.Quantize, job: Job) -> None:
        machine, opened = self._model(command.model).machine, self._models[command.model]
        process = opened.quantizing = opened.quantizing or QuantizingProcess(self._session, opened.origin[0], machine)
        with job.steering(lambda: process.interrupt() if job.stopped else None):
            job.emit(events.Quantized, process.quantize(command.recipe, command.output, job.report))

    @_serve.register
    def _estimate(self, command: commands.Estimate, job: Job) -> None:
        self._show_overview(job, command, estimate(self._model(command.model), job.report))

    @_serve.register
    def _survey(self, command: commands.Survey, job: Job) -> None:
        model = self._model(command.model)
        if (origin := self._models[command.model].origin) != _origin(origin[0]):
            raise UserError(f"{origin[0].path.name} has changed since it was read; read it again to compare it")
        with _own_workers(job) as workers, closing(survey(model, workers, report=job.report)) as overviews:
            for overview in overviews:
                self._show_overview(job, command, overview)

    @_serve.register
    def _take_profile(self, command: commands.TakeProfile, job: Job) -> None:
        with _own_workers(job) as workers:
            found = profile(self._model(command.model), workers, report=job.report)
        self._catch_up(job, command, found.figures)
        job.emit(events.Profiled, found)

    def _show_overview(self, job: Job, command: commands.ModelCommand, overview: Overview) -> None:
        self._catch_up(job, command, overview.figures)
        job.emit(events.Surveyed, overview)

    def _catch_up(self, job: Job, command: commands.ModelCommand, figures: ModelFigures) -> None:
        """Another program's trials may have changed the plan since the client last saw it."""
        if (opened := self._models.get(command.model)) and opened.model and opened.shown != figures.schedules:
            self._show(job, opened)

    @_serve.register
    def _browse(self, command: commands.BrowseRecords, job: Job) -> None:
        records = self._session.records
        trials = tuple(records.page(command.matching, command.offset, command.count, command.order))
        job.emit(events.RecordsPage, trials, records.count(command.matching), tuple(records.runs()), records.labels())

    @_serve.register
    def _import_records(self, command: commands.ImportRecords, job: Job) -> None:
        job.emit(events.RecordsMoved, import_records(self._session.records, command.path))

    @_serve.register
    def _export_records(self, command: commands.ExportRecords, job: Job) -> None:
        job.emit(events.RecordsMoved, export_records(self._session.records, command.path, command.matching))

    @_serve.register
    def _describe(self, command: commands.Describe, job: Job) -> None:
        work = partial(describe_file, command.source.path, command.source.signature)
        job.emit(events.Described, self._session.workers.call(work, timeout=_CHECK_SECONDS))

    @_serve.register
    def _weigh(self, command: commands.Weigh, job: Job) -> None:
        work = partial(weight_statistics, command.source.path, command.tensor)
        is_long = command.size > _LARGE_WEIGHT
        found = (
            _apart(job, work, _CHECK_SECONDS) if is_long else self._session.workers.call(work, timeout=_CHECK_SECONDS)
        )
        job.emit(events.Weighed, found)

    @_serve.register
    def _find_cut(self, command: commands.FindCut, job: Job) -> None:
        work = partial(cut_before, command.source, command.refusal)
        job.emit(events.CutFound, self._session.workers.call(work, timeout=_CHECK_SECONDS))

    @_serve.register
    def _list_devices(self, command: commands.ListDevices, job: Job) -> None:
        job.emit(events.DevicesListed, tuple(entries()))

    @_serve.register
    def _try_device(self, command: commands.TryDevice, job: Job) -> None:
        job.emit(events.DeviceTried, *try_device(self._session, command.machine))

    def _model(self, number: int) -> OpenModel:
        opened = self._models.get(number)
        if opened is None or opened.model is None:
            raise UserError("the model is not open; mend what kept it from opening, and try again")
        return opened.model

    def _show(self, job: Job, opened: _Opened, plan: ModelSchedule | None = None) -> None:
        """Under a lock, so that older figures never follow newer ones."""
        assert opened.model is not None
        with self._showing:
            plan = plan or opened.model.planner.schedule()
            figures = opened.model.figures(plan, measuring_peaks=opened.has_peaks)
            opened.shown = figures.schedules
            job.emit(events.KernelsPlanned, plan.kernels, figures, opened.model.target)


def _origin(source: Source) -> tuple[Source, int]:
    return replace(source, schedule_rules={}), source.path.stat().st_mtime_ns if source.path.exists() else 0


def _report_error(job: Job, model: OpenModel) -> None:
    if model.is_rounded and not job.stopped:
        error = _apart(job, model.error_meter(None, job.report), _CHECK_SECONDS)
        job.emit(events.Notice, error_text(model.target.precision, error))


def _apart(job: Job, work: Callable[[], Result], timeout: float) -> Result:
    """Long work goes to a process of its own, which holds up no hand edit and ends when the job is cancelled."""
    with _own_workers(job, 1) as workers:
        return workers.call(work, timeout=timeout)


@contextmanager
def _own_workers(job: Job, count: int | None = None) -> Iterator[Workers]:
    with Workers(count, yielding=True) as workers, job.steering(lambda: workers.close() if job.stopped else None):
        yield workers
