"""A Cortex-M0+, which has no long product, no division and no unaligned access."""

import contextlib
import itertools
import random

import numpy as np
import pytest

from tests.engine.back_ends.small_cores.cores import SmallCore
from tests.engine.back_ends.small_cores.layers import Network
from tests.engine.back_ends.small_cores.test_rule import LAYERS, check
from tests.engine.devices.boards.kit import BODIES, load, scaled
from tilewright.devices.catalogue import find_device
from tilewright.schedule.schedule import Schedule
from tilewright.targets import load_target
from tilewright.tensor import Dag, Workload, points, te
from tilewright.workers.worker import WorkerLost


@pytest.fixture(scope="module")
def core():
    with contextlib.closing(SmallCore("cortex-m0plus")) as emulated:
        yield emulated


def test_long_products_are_exact_at_the_ends_of_each_half(core):
    halves = (0, 1, 0x7FFF, 0x8000, 0xFFFF)
    words = np.uint32([high << 16 | low for high, low in itertools.product(halves, halves)]).view(np.int32)
    a, b = (te.placeholder(words.shape, "int32") for _ in "ab")
    whole = te.compute((25, 25), lambda i, j: a[i].astype("int64") * b[j].astype("int64"))
    upper = te.compute(
        (25, 25), lambda i, j: (a[i].astype("int64") * b[j].astype("int64") + 2**31 >> 32).astype("int32")
    )
    products = np.outer(words.astype(np.int64), words)
    found = core.run(Workload.of(Dag((a, b), (whole, upper))), Schedule(), [words, words])
    np.testing.assert_array_equal(found, [products, products + 2**31 >> 32])
    assert b"lmul" not in core.kernel.object


@pytest.mark.parametrize("name", ["three channels", "dilated", "strided depthwise", "odd dense", "uint8", "int16"])
def test_the_first_schedule_and_a_random_one_keep_the_result(core, name, tmp_path):
    check(core, LAYERS[name], tmp_path)
    check(core, LAYERS[name], tmp_path, random.Random(name))


def test_a_tile_stays_in_the_low_registers(core, tmp_path):
    workload, _ = check(core, Network((1, 8, 8, 24)).conv(24), tmp_path)
    assert core.instructions / max(map(points, workload.dag.stages)) < 4.4


@pytest.mark.usefixtures("core")
def test_the_emulated_core_counts_exactly_and_refuses_what_an_m0_lacks():
    target, step = load_target("cortex-m0plus"), "store volatile i32 0, ptr %place\n"
    bench = find_device("qemu", target).open(target, 1)
    unaligned = "%x = load ptr, ptr %args\n%odd = getelementptr i8, ptr %x, i32 1\n%y = load i32, ptr %odd\nret i32 %y"
    with contextlib.closing(bench.connection):
        bodies = [f"%place = alloca i32\n{step * count}ret i32 0" for count in (1, 1001)]
        one, many = (load(bench, scaled(), target, body).check().cost for body in bodies)
        assert many - one == 1000
        for body, built_for, status in (
            (unaligned, target, "crashed"),
            ("ret i32 305419896", load_target("cortex-m3"), "crashed"),
            (BODIES["hangs"], target, "timeout"),
        ):
            with pytest.raises(WorkerLost) as lost:
                load(bench, scaled(), built_for, body).check()
            assert lost.value.status == status
