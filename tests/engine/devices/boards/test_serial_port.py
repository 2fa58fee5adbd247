"""Real firmware under QEMU, reached with pyserial through a real pseudo-terminal."""

import os
import select
import threading
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.engine.devices.boards.kit import BODIES, Sabotaged, integer_product, load, needs, scaled
from tests.engine.tuning.tuning_kit import after, on_device, tune
from tilewright.devices.boards import serial_port
from tilewright.devices.boards.bench import BoardBench
from tilewright.devices.boards.connection import Connection
from tilewright.devices.catalogue import find_device, list_devices
from tilewright.errors import UserError
from tilewright.planning.context import Context
from tilewright.targets.profiles import load_target
from tilewright.workers.worker import DeviceLost, WorkerLost

pytestmark = needs("qemu-system-arm", "qemu-system-riscv32")
M4 = load_target("cortex-m4")


def connection(board, **changes):
    """A loaded machine may keep QEMU waiting, as no real board would be."""
    return closing(Connection(replace(serial_port.route(str(board.port)), patience=5, **changes)))


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("mps2-an386", "cortex-m4"),
        ("mps2-an500", "cortex-m7"),
        ("mps3-an547", "cortex-m55"),
        ("riscv32-virt", "rv32imac"),
    ],
)
def test_every_port_counts_as_the_qemu_device_does_and_outlives_bad_kernels(plugged, name, target):
    target, case = load_target(target), scaled()
    emulated = find_device("qemu", target).open(target, 1)
    with closing(emulated.connection), plugged(name) as board, connection(board) as line:
        bench, expected = BoardBench(line, target, 1), load(emulated, case, target).check()
        for body, status in (("traps", "crashed"), ("hangs", "timeout")):
            with pytest.raises(WorkerLost) as lost:
                load(bench, case, target, BODIES[body]).check()
            assert lost.value.status == status
            assert load(bench, case, target).check() == expected


def test_the_nucleos_firmware_runs_on_an_emulated_stm32f4(plugged):
    """QEMU has the chip's USART, memories and SysTick, but neither its clock tree, its pins nor its cycle counter."""
    emulator = ["qemu-system-arm", "-machine", "netduinoplus2", "-serial", "null"]
    with plugged("nucleo-f446re", emulator) as board:
        with connection(board) as line:
            bench, case = BoardBench(line, M4, 1), scaled()
            for body, words in (("traps", "undefined instruction"), ("hangs", "too long")):
                with pytest.raises(WorkerLost, match=words):
                    load(bench, case, M4, BODIES[body]).check()
            assert load(bench, case, M4).check().fault == ""
            with pytest.raises(UserError, match=r"needs 240,\d+ bytes of RAM, and the monitor on nucleo-f446re has 11"):
                load(bench, scaled(20_000), M4)
        with pytest.raises(UserError, match=r"counter .* stands still"):
            find_device(board.name, M4)


def test_noise_changes_no_count_and_fails_no_trial(plugged, workers, records):
    with plugged("mps2-an386") as board:
        context, graph = Context(workers, records, M4, 1, board.name), integer_product()
        board.noise = 0.003
        noisy = tune(context, graph, after(4)).trials
    quiet = tune(Context(workers, records, M4, 1, "qemu"), graph, after(1)).trials
    assert board.damaged > 10
    assert {trial.status for trial in noisy} == {"ok"}
    assert (noisy[0].schedule, noisy[0].seconds) == (quiet[0].schedule, quiet[0].seconds)
    assert noisy[0].key.device != quiet[0].key.device


@pytest.mark.provokes_faults
def test_a_kernel_that_faults_hangs_or_is_wrong_costs_one_trial(plugged, workers, records):
    def recovered(trials):
        return {trial.status for trial in trials} >= {"crashed", "timeout", "wrong"} and trials[-1].status == "ok"

    with plugged("mps2-an386") as board:
        context = Context(workers, records, M4, 1, board.name)
        outcome = tune(on_device(context, Sabotaged(**vars(context.device))), integer_product(12, 32, 24), recovered)
    assert recovered(outcome.trials[: 1 + max(n for n, t in enumerate(outcome.trials) if t.status == "ok")])
    assert all("undefined instruction" in trial.error for trial in outcome.trials if trial.status == "crashed")


def test_a_board_that_is_plugged_in_again_costs_no_trial(plugged, workers, records):
    with plugged("mps2-an386") as board:
        replugging = threading.Timer(0.7, board.plug)

        def until(trials):
            if len(trials) == 2:
                board.unplug()
                replugging.start()
            return len(trials) >= 5

        trials = tune(Context(workers, records, M4, 1, board.name), integer_product(12, 32, 24), until).trials
        replugging.join()
    assert len(trials) >= 5
    assert {trial.status for trial in trials} == {"ok"}


def test_a_board_that_vanishes_ends_the_run_with_its_records_kept(plugged, workers, records):
    with plugged("mps2-an386") as board:
        context, seen = Context(workers, records, M4, 1, board.name), []

        def until(trials):
            seen[:] = trials
            if len(trials) == 2:
                board.unplug()

        with pytest.raises(UserError, match=r"ttyACM0 has gone: .*plugged in.*every finished trial is kept"):
            tune(context, integer_product(12, 32, 24), until)
    assert len(seen) >= 2
    assert {trial.id for trial in seen} <= {trial.id for trial in records.trials()}
    assert {trial.status for trial in records.trials()} == {"ok"}


def test_another_board_on_the_same_port_is_not_taken_for_the_first(plugged):
    with plugged("mps2-an386") as board, connection(board) as line:
        kernel = load(BoardBench(line, M4, 1), scaled(), M4)
        board.unplug()
        with plugged("mps3-an547"), pytest.raises(DeviceLost, match="another board"):
            kernel.check()


def test_inputs_and_weights_are_sent_once(plugged):
    with plugged("mps2-an386") as board, connection(board) as line:
        bench, case = BoardBench(line, M4, 1), scaled(1000)
        load(bench, case, M4).check()
        first = board.bytes_sent
        assert load(bench, case, M4).check().fault == ""
    assert first > 8000 > 1000 > board.bytes_sent - first


def test_a_port_is_held_while_it_is_used_and_freed_when_it_is_idle(plugged):
    with plugged("mps2-an386") as board:
        with connection(board, idle=600), pytest.raises(UserError, match="another run, is using it"):
            connection(board, idle=0)
        with connection(board, idle=0.1) as first:
            with connection(board, idle=600) as second:
                assert replace(second.greeting, overhead_ticks=0) == replace(first.greeting, overhead_ticks=0)
            assert load(BoardBench(first, M4, 1), scaled(), M4).check().fault == ""


@pytest.mark.parametrize(("target", "words"), [("cortex-m55", "lacks mve"), ("rv32imac", ""), ("host", "")])
def test_the_wrong_target_is_refused_with_the_right_one(plugged, target, words):
    with plugged("mps2-an386") as board, pytest.raises(UserError, match=f"{words}.*give --target cortex-m4"):
        find_device(board.name, load_target(target))


@pytest.fixture
def silent_port():
    pytest.importorskip("termios")
    master, slave = os.openpty()
    yield master, os.ttyname(slave)
    os.close(master)
    os.close(slave)


def test_a_port_with_no_monitor_says_how_to_get_one(silent_port):
    with pytest.raises(UserError, match=r"does not answer.*tilewright firmware` at 460800 baud"):
        find_device(f"serial:{silent_port[1]}@460800", M4)


def test_listing_ports_writes_to_none(silent_port, monkeypatch):
    master, path = silent_port
    port = SimpleNamespace(device=path, vid=0x0483, description="STM32 STLink")
    monkeypatch.setattr(pytest.importorskip("serial.tools.list_ports"), "comports", lambda: [port])
    assert [d.description for d in list_devices() if d.name == f"serial:{path}"] == ["STM32 STLink"]
    assert select.select([master], [], [], 0.1)[0] == []


@pytest.mark.parametrize("address", ["", "@9600", "port@", "port@fast", "port@0", "port@²", f"port@{'9' * 5000}"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(UserError, match="is not PORT or PORT@BAUD"):
        find_device(f"serial:{address}", M4)


def test_a_file_that_is_no_port_is_left_untouched(tmp_path):
    pytest.importorskip("serial")
    (notes := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="cannot reach the board on"):
        find_device(f"serial:{notes}", M4)
    assert notes.read_text() == "mine"
