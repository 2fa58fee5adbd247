"""Test data, and the check of real machine code against the reference. Faulty kernels are written in LLVM IR."""

import ctypes
import itertools
import sys
import time
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.measure.kit import OnBench
from tilewright.cache import cache_key
from tilewright.codegen.kernel import build_kernel
from tilewright.codegen.llvm import machine
from tilewright.devices.catalogue import find_device, list_devices
from tilewright.devices.cpu_bench import CpuBench
from tilewright.devices.native import NativeCall
from tilewright.errors import UserError
from tilewright.measure import cases
from tilewright.measure.cases import make_case
from tilewright.measure.judge import Judge
from tilewright.schedule.schedule import Schedule
from tilewright.targets.profiles import load_target
from tilewright.tensor import te
from tilewright.tensor.dag import Dag
from tilewright.tensor.layout import Layout
from tilewright.tensor.workload import Workload

HOST = load_target("host")


def workload_of(inputs, output):
    return Workload.of(Dag(tuple(inputs), (output,)))


def elementwise(function, dtype="float32", size=4096):
    x = te.placeholder((size,), dtype)
    return workload_of([x], te.compute((size,), lambda i: function(x[i])))


@pytest.fixture(scope="module")
def bench():
    return CpuBench(HOST, 1)


@pytest.mark.parametrize("function", [te.log, te.sqrt, lambda x: te.log(x - 1), lambda x: te.sqrt(1 - x * x)])
def test_inputs_stay_inside_a_functions_domain(function):
    assert np.isfinite(make_case(elementwise(function), [None]).expected[0]).all()


@pytest.mark.parametrize("dtype", ["int64", "int32", "uint8", "int16"])
def test_indices_are_valid_and_varied(dtype):
    table, ids = te.placeholder((7, 5), constant=True), te.placeholder((200,), dtype)
    workload = workload_of([table, ids], te.compute((200, 5), lambda i, j: table[te.checked(ids[i], 7), j]))
    case = make_case(workload, [np.arange(35, dtype="f4"), None])
    assert set(case.inputs[1]) <= set(range(7))
    assert len(set(case.inputs[1])) > 1


def test_integer_data_survives_requantisation():
    workload = elementwise(lambda x: te.clip(x >> 10, -128, 127).astype("int8"), "int32")
    assert len(np.unique(make_case(workload, [None]).expected[0])) > 30


def test_zero_weights_are_replaced_and_real_ones_kept():
    x, w = te.placeholder((8,)), te.placeholder((8,), constant=True)
    workload, real = workload_of([x, w], te.compute((8,), lambda i: x[i] * w[i])), np.arange(8, dtype="f4")
    assert make_case(workload, [None, np.zeros(8, "f4")]).expected[0].all()
    assert np.array_equal(make_case(workload, [None, real]).inputs[1], real)


def test_processes_that_share_a_cache_compute_the_reference_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    workload = elementwise(te.exp)
    make_case(workload, [None], key=cache_key("exp"))
    monkeypatch.setattr(cases, "Evaluation", None)
    case = make_case(workload, [None], key=cache_key("exp"))
    np.testing.assert_allclose(case.expected[0], np.exp(case.inputs[0]), rtol=1e-6)


@pytest.mark.parametrize(("change", "accepted"), [(1e-5, True), (1e-3, False), (np.nan, False), (np.inf, False)])
def test_one_float_must_be_close(change, accepted):
    case = make_case(elementwise(te.tanh), [None])
    found = case.expected[0].copy()
    found[17] += change
    assert (Judge(case).fault([found]) == "") == accepted


def test_integers_must_be_equal():
    case = make_case(elementwise(lambda x: x.astype("int64") + (1 << 60), "int32"), [None])
    found = case.expected[0].copy()
    found[3] += 1
    assert "element [3]" in Judge(case).fault([found])


@pytest.mark.parametrize("size", [16_000, 200_000])
def test_a_rounding_may_tip_only_beside_a_tie_and_only_by_a_step(size):
    case = make_case(elementwise(lambda x: te.round(x * 30000.1).astype("int32"), size=size), [None])
    exact = case.inputs[0].astype("f8") * float(np.float32(30000.1))
    tipped, elsewhere, far = (np.rint(exact).astype("i4"), *(case.expected[0].copy() for _ in range(2)))
    ties = np.flatnonzero(tipped != case.expected[0])
    elsewhere[np.abs(exact - np.rint(exact)).argmin()] += 1
    far[ties[0]] += 2
    assert [bool(Judge(case).fault([found])) for found in (tipped, elsewhere, far)] == [False, True, True]


def test_a_sample_holds_every_border_and_no_element_may_stay_unwritten():
    x = te.placeholder((60, 300, 7))
    case = make_case(workload_of([x], te.compute(x.shape, lambda *i: x[i] + 1)), [None], most=1000)
    right, judge = case.inputs[0] + 1, Judge(case)
    assert case.expected[0].size <= 1000 and judge.fault([right.ravel()]) == ""
    for corner in itertools.product((0, -1), repeat=3):
        found = right.copy()
        found[corner] += 0.01
        assert "differ from the reference" in judge.fault([found.ravel()])
    found = right.ravel().copy()
    found.view("i4")[np.flatnonzero(judge.tensors.expected[0] == 0)[0]] = -1
    assert "never written" in judge.fault([found])


def test_a_right_nan_with_every_bit_set_is_not_taken_for_an_unwritten_element():
    x = te.placeholder((60, 300, 7))
    ordinary = make_case(workload_of([x], te.compute(x.shape, lambda *i: x[i] + 1)), [None], most=1000)
    case = next(case for case in cases.harsh_cases(ordinary) if np.isnan(case.inputs[0]).any())
    found = (case.inputs[0] + 1).ravel()
    found.view("i4")[np.isnan(found)] = -1
    assert Judge(case).fault([found]) == ""


def test_a_right_kernel_passes_in_blocked_layouts_and_is_timed(bench):
    blocked = Layout((0, 1), blocked=0, block=4)
    x, w, r = replace(te.placeholder((8, 6)), layout=blocked), te.placeholder((6, 5), constant=True), te.axis(6)
    y = replace(te.compute((8, 5), lambda i, j: te.sum(x[i, r] * w[r, j], r)), layout=blocked)
    workload, weights = workload_of([x, w], y), np.arange(30, dtype="f4").reshape(6, 5)
    case, kernel = make_case(workload, [None, weights]), build_kernel(workload, Schedule(), HOST)
    np.testing.assert_allclose(case.expected[0], case.inputs[0] @ weights, rtol=1e-4, atol=1e-4)
    loaded = OnBench(bench, kernel, case)
    assert loaded.check().fault == ""
    assert all(0 < loaded.time(footprint) < 1 for footprint in (0, 1 << 40))


COPY = "store i32 %value, ptr %out"
FAULTS = {
    "": COPY,
    "differ from the reference": "",
    "wrote to an input": f"{COPY}\nstore i32 -5, ptr %in",
    "beyond an output": f"{COPY}\n%past = getelementptr i8, ptr %out, i64 4\nstore i8 0, ptr %past",
    "beyond its scratch": f"{COPY}\nstore i8 0, ptr %scratch",
    "reported an index": f"{COPY}\nret i32 1\nunreached:",
}


def faulty_kernel(right, body, target):
    text = f"""define i32 @{right.symbol}(ptr %args, ptr %threads) nounwind {{
        %second = getelementptr ptr, ptr %args, i64 1
        %third = getelementptr ptr, ptr %args, i64 2
        %in = load ptr, ptr %args
        %out = load ptr, ptr %second
        %scratch = load ptr, ptr %third
        %value = load i32, ptr %in
        {body}
        ret i32 0
    }}"""
    return replace(right, object=machine.object_code(text, target))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_is_caught(bench, fault):
    workload = elementwise(lambda x: x, "int32", size=1)
    case, right = make_case(workload, [None]), build_kernel(workload, Schedule(), HOST)
    assert OnBench(bench, right, case).check().fault == ""  # and leaves the right answer in the output
    found = OnBench(bench, faulty_kernel(right, FAULTS[fault], HOST), case).check().fault
    assert fault in found
    assert bool(found) == bool(fault)


def test_the_peaks_have_a_bandwidth_for_each_cache_and_for_memory(bench):
    peaks = bench.peaks()
    assert len(peaks.bandwidths) == len(HOST.caches) + 1
    assert all(1e8 < figure < 1e13 for figure in (peaks.flops, *peaks.bandwidths))


def test_a_device_that_cannot_be_used_is_refused_with_the_way_out():
    assert list_devices()[0] == find_device(None, HOST)
    with pytest.raises(UserError, match="no device 'toaster'; use one of local"):
        find_device("toaster", HOST)
    with pytest.raises(UserError, match=r"'cortex-m4' cannot run here.*--device"):
        find_device("local", load_target("cortex-m4"))


def test_one_thread_is_not_charged_for_time_off_its_core():
    @ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p)
    def sleeper(_arguments, _threads):
        time.sleep(0.05)
        return 0

    call, target = NativeCall(ctypes.cast(sleeper, ctypes.c_void_p)), load_target("host")
    fine_clock = sys.platform == "linux" and len({time.thread_time() for _ in range(8)}) == 8
    alone, shared = (min(CpuBench(target, n).run([call])[1][0] for _ in range(3)) for n in (1, 2))
    assert (alone < 0.04, shared < 0.04) == (fine_clock, False)
