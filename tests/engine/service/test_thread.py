"""The engine thread, driven as the studio drives it."""

import itertools
import queue
import threading

import psutil
import pytest

from tests.processes import PATIENCE
from tests.small_models import assert_is_dense_of, dense_input, write_dense, write_long_running
from tilewright.api.options import Machine, Source
from tilewright.api.session import precisions
from tilewright.errors import IllegalStep
from tilewright.importers.shapes import MissingShapes
from tilewright.records.database import Records
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.steps import Pragma, Split
from tilewright.service import commands, events
from tilewright.service.thread import Engine
from tilewright.targets.host import host_target
from tilewright.tuning import events as search
from tilewright_resources.loader import Library

ONE_THREAD = Machine(threads=1)


class Client:
    def __init__(self, db):
        self._arrivals, self.heard, self._numbers = queue.SimpleQueue(), [], itertools.count()
        self.engine = Engine(self._arrivals.put, db)

    def send(self, command):
        self.engine.send(command)
        return command

    def said(self, command, kind=object):
        while not self._arrivals.empty():
            self.heard.append(self._arrivals.get())
        own = (getattr(event, "news", event) for event in self.heard if event.command is command)
        return [event for event in own if isinstance(event, kind)]

    def wait(self, command, kind=events.Done, test=lambda event: True):
        while True:
            said = self.said(command)
            if found := [event for event in said if isinstance(event, kind) and test(event)]:
                return found[-1]
            assert not said or not isinstance(said[-1], events.Done | events.Failed), said[-1]
            self.heard.append(self._arrivals.get(timeout=PATIENCE))

    def ask(self, command, kind=events.Done):
        return self.wait(self.send(command), kind)

    def open(self, path, machine=ONE_THREAD):
        """The model's number, and the figures of its slowest kernel."""
        number = next(self._numbers)
        figures = self.ask(commands.Open(number, Source(path), machine), events.KernelsPlanned).figures
        return number, max(figures.workloads.values(), key=lambda kernel: kernel.share)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    client = Client(tmp_path_factory.mktemp("engine") / "records.db")
    yield client
    client.engine.close()


_ROWS = itertools.count(101)


@pytest.fixture
def dense(tmp_path):
    """Each test's model has kernels of its own."""
    return write_dense(tmp_path / "dense.onnx", next(_ROWS))


@pytest.fixture
def long_running(tmp_path):
    return write_long_running(tmp_path / "waves.onnx", next(_ROWS))


def edit(kernel, limit):
    stage = next(stage.name for stage in Schedule().state(kernel.workload).stages if stage.has_loops)
    return Schedule(steps=(Pragma(stage, "auto_unroll", limit),))


def test_opening_shows_the_graph_first_and_ends_with_measured_peaks(client, dense):
    command = client.send(commands.Open(-1, Source(dense), ONE_THREAD))
    client.wait(command)
    told = [type(event) for event in client.said(command) if not isinstance(event, events.Progress)]
    planned = [events.KernelsPlanned, events.MemoryPlanned, events.KernelsPlanned]
    assert told == [events.GraphLoaded, events.Returned, *planned, events.Done]
    first, last = client.said(command, events.KernelsPlanned)
    assert (first.figures.peaks_measured, last.figures.peaks_measured) == (False, True)
    assert first.kernels is last.kernels


def test_a_dynamic_shape_is_asked_for_and_a_change_of_machine_keeps_the_graph(client, tmp_path):
    path = write_dense(tmp_path / "dynamic.onnx", "batch")
    error = client.ask(commands.Open(-2, Source(path)), events.Failed).error
    assert isinstance(error, MissingShapes)
    assert [(item.name, item.dimensions) for item in error.inputs] == [("x", ("batch", 48))]
    assert "not open" in client.ask(commands.Tune(-2, 1), events.Failed).message
    source = Source(path, {"x": (2, 48)})
    wrong = client.send(commands.Open(-2, source, Machine("z80")))
    assert "z80" in client.wait(wrong, events.Failed).message
    again = client.ask(commands.Open(-2, source, ONE_THREAD), events.GraphLoaded)
    assert again.graph is client.said(wrong, events.GraphLoaded)[0].graph


def test_a_tuning_pauses_serves_a_hand_edit_resumes_and_stops(client, long_running):
    number, kernel = client.open(long_running)
    tune = client.send(commands.Tune(number, 3600))
    client.wait(tune, search.TrialEnded)
    client.ask(commands.Pause(number))
    paused = client.wait(tune, search.Progress, lambda event: event.paused)
    measured = client.ask(commands.Measure(number, kernel.workload, edit(kernel, 4)), events.Measured)
    assert (measured.trial.status, measured.trial.rule) == ("ok", "hand")
    assert client.said(tune, search.Progress)[-1].elapsed == paused.elapsed
    client.ask(commands.Resume(number))
    client.wait(tune, search.TrialEnded, lambda event: event.elapsed > paused.elapsed)
    client.ask(commands.Stop(number))
    assert not client.wait(tune).cancelled
    page = client.ask(commands.BrowseRecords(count=10_000), events.RecordsPage)
    assert {event.trial.id for event in client.said(tune, search.TrialEnded)} <= {trial.id for trial in page.trials}
    assert client.said(tune, events.KernelsPlanned)[-1].figures.workloads[kernel.workload.hash].trials > 2


def test_models_take_turns_to_tune_and_closing_one_lets_the_next_start(client, long_running):
    (one, _), (two, _) = client.open(long_running), client.open(long_running)
    first, stopped, second = (client.send(commands.Tune(number, 3600)) for number in (one, two, two))
    client.wait(first, search.TrialEnded)
    assert not client.said(stopped)
    client.ask(commands.Stop(two))
    assert client.wait(stopped).cancelled and client.wait(second).cancelled
    third = client.send(commands.Tune(two, 0.1))
    client.ask(commands.Close(one))
    assert client.wait(first).cancelled
    assert not client.wait(third).cancelled


def test_a_newer_hand_edit_cancels_those_that_still_wait(client, dense):
    number, kernel = client.open(dense)
    workers = client.engine._session.workers
    with workers.claims.claim(workers.cores):  # The first edit cannot end before the last has come.
        edits = [client.send(commands.Measure(number, kernel.workload, edit(kernel, limit))) for limit in range(5)]
        assert all(client.wait(command).cancelled for command in edits[1:-1])
    assert not client.wait(edits[-1]).cancelled
    assert client.said(edits[-1], events.Measured)[0].trial.schedule == edits[-1].schedule.to_json()


def test_an_illegal_edit_fails_with_its_reason_and_the_engine_goes_on(client, dense):
    number, kernel = client.open(dense)
    illegal = Schedule(steps=(Split("nothing", "i", (2,)),))
    for kind in (commands.Measure, commands.ListCode, commands.PinSchedule):
        failed = client.ask(kind(number, kernel.workload, illegal), events.Failed)
        assert isinstance(failed.error, IllegalStep)
        assert "no stage 'nothing'" in failed.message
    forms = client.ask(commands.ListCode(number, kernel.workload, Schedule()), events.CodeListed).forms
    assert any("ret" in line.text for line in forms["Assembly"])


def test_commands_wait_for_the_changes_sent_before_them(client, dense, tmp_path):
    _, kernel = client.open(dense)
    client.send(commands.Open(-3, Source(dense), ONE_THREAD))
    pin = client.send(commands.PinSchedule(-3, kernel.workload, edit(kernel, 2)))
    exported = client.ask(commands.Export(-3, tmp_path / "out", "net"), events.Exported)
    assert "net.h" in [file.name for file in exported.package.files]
    shown = client.said(pin, events.KernelsPlanned)[0].figures.workloads[kernel.workload.hash]
    assert (shown.pinned, shown.schedule) == (True, edit(kernel, 2))
    with Library(tmp_path / "out") as library:
        x = dense_input(library.model().inputs[0]["shape"][0])
        assert_is_dense_of(library.model().run([x])["y"], x)
    unpinned = client.ask(commands.PinSchedule(-3, kernel.workload, None), events.KernelsPlanned)
    assert not unpinned.figures.workloads[kernel.workload.hash].pinned


def test_the_exact_planner_and_buffer_pins_answer_with_a_plan(client, dense):
    number, _ = client.open(dense)
    plan = client.ask(commands.PlanMemory(number, 5), events.MemoryPlanned).plan
    assert plan.planner == "exact"
    buffer = plan.buffers[0]
    pinned = client.ask(commands.PinBuffer(number, buffer.name, buffer.pool), events.MemoryPlanned)
    assert (pinned.pins, pinned.plan.buffers[0].pinned) == ({buffer.name: buffer.pool}, True)
    assert "no pool 'moon'" in client.ask(commands.PinBuffer(number, buffer.name, "moon"), events.Failed).message


def test_a_device_that_cannot_run_the_target_is_reported(client):
    tried = client.ask(commands.TryDevice(Machine("cortex-m4", "local")), events.DeviceTried)
    assert not tried.works
    assert "cannot run here" in tried.log


def test_closing_in_mid_run_ends_every_command_thread_and_process_and_loses_nothing(long_running, tmp_path):
    def alive():
        return {*psutil.Process().children(recursive=True), *(t for t in threading.enumerate() if "tile" in t.name)}

    before, client = alive(), Client(tmp_path / "records.db")
    number, kernel = client.open(long_running)
    tune = client.send(commands.Tune(number, 3600))
    client.wait(tune, search.TrialEnded)
    last = [commands.PlanMemory(number, 600), commands.PinSchedule(number, kernel.workload, Schedule())]
    for command in last:
        client.send(command)
    client.engine.close()
    assert alive() <= before
    assert [len(client.said(command, events.Done)) for command in (tune, *last)] == [1, 1, 1]
    with Records(tmp_path / "records.db") as records:
        assert records.count() >= len(client.said(tune, search.TrialEnded))
        assert [pin.workload for pin in records.pins()] == [kernel.workload]


@pytest.mark.skipif("bf16" not in precisions(host_target()), reason="the CPU lacks bf16")
def test_opening_at_a_narrow_precision_tells_the_added_error(client, tmp_path):
    narrow = write_dense(tmp_path / "narrow.onnx", rows=2)  # It waits for its weights, so bf16 pays on every CPU.
    opening = commands.Open(-1, Source(narrow), Machine(threads=1, precision="bf16"))
    assert "bf16 changes the outputs by up to 0.00" in client.ask(opening, events.Notice).message
    client.wait(opening)


def test_a_survey_makes_way_for_tuning_and_waits_for_its_end(client, long_running):
    number, _ = client.open(long_running)
    first = client.send(commands.Survey(number))
    client.wait(first, events.Surveyed)
    tuning, second = client.send(commands.Tune(number, 600)), client.send(commands.Survey(number))
    client.wait(first)
    client.wait(tuning, search.TrialEnded)
    assert not client.said(second)
    profile = client.send(commands.TakeProfile(number))
    client.send(commands.Stop(number))
    assert client.wait(second, events.Surveyed).overview.footprint.library_bytes
    order = [event.command for event in client.heard if any(event.command is x for x in (tuning, profile, second))]
    assert [command for command, _ in itertools.groupby(order)] == [tuning, profile, second]
    client.ask(commands.Close(number))
    client.wait(second)
