"""The device that starts QEMU itself."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import psutil
import pytest

from tests.engine.build.models import Sketch, compiled, floats, perceptron, running_total
from tests.engine.devices.boards.kit import BODIES, ends, integer_product, load, needs, scaled
from tests.engine.sampled import contents_of
from tests.engine.tuning.tuning_kit import on_device, tune
from tilewright.codegen.link import Toolset
from tilewright.devices.boards.board import Region, load_board
from tilewright.devices.boards.library import BoardRunner
from tilewright.devices.boards.qemu import Qemu, board_for
from tilewright.devices.catalogue import find_device, list_devices
from tilewright.errors import IndexOutOfRange, UserError
from tilewright.measure import jobs
from tilewright.planning.context import Context
from tilewright.planning.picks import assemble
from tilewright.targets.pools import Pool
from tilewright.targets.profiles import load_target
from tilewright.tensor import te
from tilewright.tensor.dtype import DType
from tilewright.workers.worker import WorkerLost

pytestmark = needs("qemu-system-arm", "qemu-system-riscv32")
M4, RV32 = load_target("cortex-m4"), load_target("rv32imac")
SMALL = Qemu(replace(load_board("mps2-an386"), arena=Region(12 << 10, 0x2100_0000)))


@pytest.fixture
def bench():
    bench = find_device("qemu", M4).open(M4, 1)
    with closing(bench.connection):
        yield bench


def emulators(process):
    return [child for child in process.children() if child.name().startswith("qemu-system")]


def loaded(graph, target=M4, device=None):
    bench = (device or find_device("qemu", target)).open(target, 1)
    try:
        return closing(BoardRunner(bench, contents_of([compiled(graph, target)], target, 1), Toolset(target)))
    except UserError:
        bench.connection.close()
        raise


@pytest.mark.parametrize(
    ("cpu", "architecture", "board"),
    [
        ("cortex-m7", "thumbv7em", "mps2-an500"),
        ("cortex-m1", "thumbv6m", "nrf51-virt"),
        ("cortex-m35p", "thumbv8m.main", "mps2-an505"),
        ("cortex-m52", "thumbv8.1m.main", "mps3-an547"),
    ],
)
def test_a_core_that_no_board_names_takes_a_board_of_its_architecture(cpu, architecture, board):
    assert board_for(replace(M4, cpu=cpu, triple=f"{architecture}-unknown-none-eabi")).name == board


@pytest.mark.parametrize("name", ["cortex-m4", "cortex-m7", "cortex-m55", "rv32imac"])
def test_each_instruction_counts_as_one(name):
    target = load_target(name)
    bench, step = find_device("qemu", target).open(target, 1), "store volatile i32 0, ptr %place\n"
    with closing(bench.connection):
        bodies = [f"%place = alloca i32\n{step * count}ret i32 0" for count in (1, 2, 1001)]
        one, two, many = (load(bench, scaled(), target, body).check().cost for body in bodies)
    assert one < 10
    assert (two - one, many - one) == (1, 1000)


@pytest.mark.parametrize(
    ("argument", "offset", "words"), [(0, 0, "to an input"), (2, 96 * 4, "beyond an output"), (1, 0, "its scratch")]
)
def test_a_kernel_that_is_right_but_writes_elsewhere_is_wrong(bench, argument, offset, words):
    spoiling = f"""
        %x = load ptr, ptr %args
        %ws = getelementptr ptr, ptr %args, i32 1
        %w = load ptr, ptr %ws
        %ys = getelementptr ptr, ptr %args, i32 2
        %y = load ptr, ptr %ys
        br label %loop
    loop:
        %i = phi i32 [0, %0], [%next, %loop]
        %xi = getelementptr i32, ptr %x, i32 %i
        %a = load i32, ptr %xi
        %product = mul i32 %a, %i
        %sum = add i32 %product, 1
        %yi = getelementptr i32, ptr %y, i32 %i
        store i32 %sum, ptr %yi
        %next = add i32 %i, 1
        %more = icmp ult i32 %next, 96
        br i1 %more, label %loop, label %end
    end:
        %stray = getelementptr i8, ptr {["%x", "%w", "%y"][argument]}, i32 {offset}
        store i32 -1, ptr %stray
        ret i32 0"""
    assert words in load(bench, scaled(), M4, spoiling).check().fault
    assert load(bench, scaled(), M4).check().fault == ""


@pytest.mark.parametrize(("target", "words"), [(M4, r"no memory \(CFSR"), (RV32, r"load from no memory \(mcause 5")])
def test_a_fault_is_named(target, words):
    bench = find_device("qemu", target).open(target, 1)
    with closing(bench.connection), pytest.raises(WorkerLost, match=words):
        load(bench, scaled(), target, BODIES["reads no memory" if target is M4 else "reads address 4"]).check()


def test_kernels_run_from_an_arena_that_is_device_memory_by_default():
    target, board = load_target("cortex-m55"), replace(load_board("mps3-an547"), arena=Region(1 << 20, 0xC000_0000))
    bench = Qemu(board).open(target, 1)
    with closing(bench.connection):
        assert load(bench, scaled(), target).check().fault == ""


def test_qemu_ends_with_a_worker_that_is_killed(workers):
    slot = workers.slots()[0]
    slot.call(jobs.open_device, jobs.Setup(find_device("qemu", RV32), RV32, 1), timeout=300)
    (emulator,) = emulators(psutil.Process(slot.worker.pid))
    slot.worker.interrupt()
    assert ends(emulator)


def test_a_kernel_that_the_board_has_no_room_for_keeps_its_first_schedule(workers, records):
    context, graph = on_device(Context(workers, records, M4, 1), SMALL), integer_product(4, 128, 128)
    (first,) = assemble(context, graph).picks.values()
    outcome = tune(context, graph)
    assert "has 12,288; it keeps its first schedule" in outcome.notices[0]
    assert list(records.trials()) == []
    assert [pick.schedule for pick in assemble(context, graph).picks.values()] == [first.schedule]


def test_a_missing_qemu_is_not_listed_and_says_how_to_install_it(monkeypatch, tmp_path):
    assert "qemu" in [device.name for device in list_devices()]
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "qemu" not in [device.name for device in list_devices()]
    for target, package in ((M4, "qemu-system-arm"), (RV32, "qemu-system-misc")):
        with pytest.raises(UserError, match=f"sudo apt install {package}"):
            find_device("qemu", target)


@pytest.mark.parametrize(
    ("name", "target", "words"),
    [
        ("qemu", "host", "give --target cortex-m4"),
        ("qemu:riscv32-virt", "cortex-m4", "give --target rv32imac"),
        ("qemu:mps2-an386", "cortex-m55", "lacks mve.*give --target cortex-m4"),
        ("qemu:nrf51-virt", "cortex-m3", "lacks Thumb-2.*give --target cortex-m0plus"),
        ("qemu:nucleo-f446re", "cortex-m4", "cannot count instructions"),
    ],
)
def test_a_board_that_cannot_run_the_target_is_refused(name, target, words):
    with pytest.raises(UserError, match=words):
        find_device(name, load_target(target))


OWN_SECTIONS = (Pool("fast", internal=True, section="fast_ram"), Pool("rom", "constant", section=".external"))


@pytest.mark.parametrize(
    "target", [replace(M4, pools=OWN_SECTIONS), load_target("portable-c")], ids=["sections", "portable-c"]
)
def test_a_whole_library_runs_and_is_counted(target):
    graph, reference = perceptron()
    with loaded(graph, target) as library:
        for x in (floats(24), floats(24, seed=1)):
            np.testing.assert_allclose(library.run([x])["act1"], reference(x), atol=1e-4)
        (count,) = library.times([x], 100)
    assert count > 24 * 40 + 40 * 8


def test_a_models_state_outlives_the_board():
    with loaded(running_total()) as library:
        ones = [np.ones(4, np.float32)]
        assert library.run(ones)["after"].tolist() == [101] * 4
        for emulator in emulators(psutil.Process()):
            emulator.kill()
        assert library.run(ones)["after"].tolist() == [102] * 4
        library.reset()
        assert library.run(ones)["after"].tolist() == [101] * 4


def test_a_library_reports_a_bad_index_and_one_that_is_too_large_is_refused():
    sketch = Sketch("lookup")
    table, indices = sketch.constant("table", floats(5000)), sketch.vector("at", 1, DType.INT32)
    graph = sketch.done(sketch.node("y", 1, lambda i, t, at: t[te.checked(at[i], 5000)], table, indices))
    with loaded(graph) as library, pytest.raises(IndexOutOfRange, match="model 'lookup' failed"):
        library.run([np.array([5000], np.int32)])
    with pytest.raises(UserError, match=r"'lookup' needs 2\d,\d+ bytes of RAM.*link it into your own firmware"):
        loaded(graph, device=SMALL)
