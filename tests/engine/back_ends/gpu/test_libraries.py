"""Exported libraries, and tuning, on each API's device."""

import ctypes
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import tilewright
from tests.engine.back_ends.gpu.workloads import ROWS
from tests.engine.build.models import Sketch, compiled, export_compiled, floats, perceptron, running_total
from tests.engine.build.test_sizes import exported
from tests.engine.importers.onnx.models import Case, parsed
from tests.engine.sampled import load_models
from tests.engine.tuning.tuning_kit import after, outputs_of, product, tune
from tests.small_models import assert_is_dense_of, dense_input, write_dense
from tilewright.build import objects
from tilewright.devices.gpu.driver import driver
from tilewright.devices.gpu.local import connect
from tilewright.graph import GraphBuilder
from tilewright.measure.jobs import Setup
from tilewright.measure.runner import Failed, Runner
from tilewright.measure.subjects import Subject
from tilewright.planning.context import Context
from tilewright.planning.picks import assemble
from tilewright.planning.space import Space
from tilewright.records.database import Records
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.steps import Annotate, Split
from tilewright.tensor import require_at_least, te
from tilewright.tensor.dtype import DType
from tilewright.workers.pool import Workers
from tilewright_resources.loader import Library, RunError


def for_gpu(graph, target):
    return compiled(graph, target, schedule=lambda workload: Space(workload, target, 1).first().schedule)


def test_an_export_holds_its_kernels_and_runs_after_it_was_stopped(target, tmp_path):
    with tilewright.load(write_dense(tmp_path / "dense.onnx"), target=target.name) as model:
        manifest = model.export(tmp_path / "out")
    assert manifest["gpu"] == target.gpu.api and manifest["pools"] == []
    assert len(list((tmp_path / "out").glob("*.ptx" if target.name == "cuda" else "*.cl"))) == 1
    with Library(tmp_path / "out") as library:
        for _ in range(2):
            assert_is_dense_of(*library.model().run_list([dense_input()]), dense_input())
            library._native.dense_stop_threads()
        assert [seconds > 0 for _, seconds in library.model().profile([dense_input()])] == [True]


def test_state_lasts_between_runs_and_each_caller_has_its_own(target):
    with load_models([for_gpu(running_total(), target)], target, 1) as library:
        first, second, ones = library.model(), library.model(), np.ones(4, np.float32)
        assert [model.run_list([ones])[0][0] for model in (first, first, second)] == [101, 102, 101]
        first.reset()
        assert first.run_list([ones])[0][0] == 101


def test_no_kernel_strays_after_a_test_of_sizes_has_failed(target, tmp_path):
    builder = GraphBuilder("prefix")
    length = builder.size("length", 1, 9, 4)
    x = builder.read(builder.input("x", (length,), DType.FLOAT32))
    count = builder.size_from_data("count", builder.read(builder.input("n", (1,), DType.INT32)), 4000)
    with builder.operator("sum"):
        require_at_least(length, count)
        r = te.axis(count)
        (y,) = builder.add("sum", "Test", {"y": te.compute((1,), lambda _: te.sum(x[count - 1 - r], r))})
    with Library(exported(tmp_path / "out", [builder.finish({"y": y})], target)) as library:
        for n, status in ((4000, 14), (4001, 15)):
            with pytest.raises(RunError) as caught:
                library.model().run_list([floats(5), np.int32([n])])
            assert caught.value.status == status
        for size, n in ((1, 0), (5, 3), (9, 9)):
            assert library.model().run_list([np.arange(size, dtype="f4"), np.int32([n])]) == [sum(range(n))]


def test_an_index_out_of_range_fails_that_run_alone(target):
    sketch = Sketch("lookup")
    table, places = sketch.vector("table", 5), sketch.vector("places", 2, DType.INT64)
    graph = sketch.done(sketch.node("found", 2, lambda i, t, p: t[te.checked(p[i], 5)], table, places))
    with load_models([for_gpu(graph, target)], target, 1) as library:
        with pytest.raises(RunError, match="index"):
            library.model().run_list([floats(5), np.array([1, 1 << 40])])
        assert np.array_equal(library.model().run_list([floats(5), np.array([4, 0])])[0], floats(5)[[4, 0]])


def test_a_branch_that_is_not_taken_writes_nothing(target):
    model = parsed("""(float[2, 64] x, float[3] head, bool p) => (float[] y) {
        first = Constant <value = int64[1] {1}> ()
        last = Constant <value = int64[1] {65}> ()
        flat = Constant <value = int64[1] {128}> ()
        row = Reshape (x, flat)
        y = If (p) <
            then_branch = a () => (float[] r) { t = Softmax (row)  r = Concat <axis = 0> (t, row, head) },
            else_branch = b () => (float[] r) {
                part = Slice (row, first, last)  u = Softmax (part)  r = Concat <axis = 0> (head, u, part, row) }>
    }""")
    cases = [Case(model, {"x": floats(2, 64), "head": floats(3), "p": np.array(p)}) for p in (True, False)]
    with load_models([for_gpu(cases[0].graph(), target)], target, 1) as library:
        for case in cases:
            case.check(library.model().run_list(case.inputs))


def test_kernels_get_aligned_vectors_from_slices_and_concatenations(target):
    sketch = Sketch("parts")
    x, head = sketch.vector("x", 70), sketch.vector("head", 3)
    doubled = sketch.map("doubled", lambda value: 2 * value, sketch.slice("part", x, 1, 65))
    graph = sketch.done(sketch.concat("joined", head, doubled))
    vectors = Schedule(
        steps=(Split("map1", "i", (4,)), Annotate("map1", "i.0", "thread.x"), Annotate("map1", "i.1", "vectorize"))
    )

    def schedule(workload):
        return vectors if workload.dag.outputs[0].name == "map1" else Schedule()

    with load_models([compiled(graph, target, schedule=schedule)], target, 1) as library:
        (found,) = library.model().run_list([floats(70), floats(3)])
    assert np.array_equal(found, [*floats(3), *2 * floats(70)[1:65]])


def test_a_run_can_take_the_devices_own_memory_and_a_stream(target, tmp_path):
    graph, reference = perceptron()
    export_compiled([for_gpu(graph, target)], target, 1, tmp_path / "out", "net")
    with Library(tmp_path / "out") as library:
        native, context, stream = library._native, ctypes.c_void_p(), None
        assert native.net_gpu_context(ctypes.byref(context)) == 0
        if target.name == "cuda":
            gpu = driver("cuda")
            assert context.value == gpu.facts.context
            x, y, stream = gpu.allocate(96), gpu.allocate(32), ctypes.c_void_p(gpu.facts.stream)
            gpu.write(x, 0, floats(24))
            pointers, read = (x.address, y.address), lambda: gpu.read(y, 0, 32).view(np.float32)
        else:
            pointers, read = _opencl_buffers(context, floats(24), np.zeros(8, np.float32))
        assert native.perceptron_run_device(*map(ctypes.byref, pointers), None, stream) == 0
        assert native.net_gpu_wait(stream) == 0
        np.testing.assert_allclose(read(), reference(floats(24)), 1e-4)


def _opencl_buffers(context, given, result):
    cl, pointer, size = ctypes.CDLL("libOpenCL.so.1"), ctypes.c_void_p, ctypes.c_size_t
    cl.clCreateBuffer.restype = cl.clCreateCommandQueue.restype = pointer
    copied, device = ctypes.c_uint64(1 << 5), pointer()
    buffers = [pointer(cl.clCreateBuffer(context, copied, size(x.nbytes), x.ctypes, None)) for x in (given, result)]
    assert cl.clGetContextInfo(context, 0x1081, size(8), ctypes.byref(device), None) == 0
    queue = pointer(cl.clCreateCommandQueue(context, device, ctypes.c_uint64(0), None))

    def read():
        assert (
            cl.clEnqueueReadBuffer(queue, buffers[1], 1, size(0), size(result.nbytes), result.ctypes, 0, None, None)
            == 0
        )
        return result

    return buffers, read


def test_tuning_gives_a_model_that_is_right(target):
    graph, reference = product()
    with Workers() as workers, Records.in_memory() as records, Context(workers, records, target, 1) as context:
        trials = tune(context, graph, after(3), together=True).trials
        assert len(trials) >= 3 and {trial.status for trial in trials} <= {"ok", "timeout"}
        np.testing.assert_allclose(
            *outputs_of(context, assemble(context, graph), floats(24, 40)), reference(floats(24, 40)), 0, 1e-4
        )


FAULTS = {
    "cuda": {"crashed": (b"\tret;", b"\t{ .reg .b64 %x;\n\tmov.u64 %x, 0;\n\tst.global.b64 [%x], %x; }\n\tret;")},
    "opencl": {"crashed": (b"if (status &&", b"*(global volatile int *)(memory + (1ul << 60)) = 0; if (status &&")},
}
FAULTS["cuda"]["timeout"] = (b"\tret;", b"$L__forever:\n\tbar.sync 0;\n\tbra.uni $L__forever;")
FAULTS["opencl"]["timeout"] = (b"if (status &&", b"while (!*(global volatile int *)(memory + failed)); if (status &&")


@pytest.mark.parametrize("status", ["crashed", "timeout"])
def test_a_faulting_or_endless_kernel_costs_one_worker(target, status):
    if target.name == "opencl" and driver("opencl").facts.is_gpu:
        pytest.skip("it could freeze the GPU that drives the display")
    workload, setup = ROWS["pooling"], Setup(connect("", target), target, 1)
    schedule = Space(workload, target, 1).first().schedule
    good, seconds = objects.compiled(workload, schedule, target), 300 if status == "crashed" else 3
    bad = replace(good, object=good.object.replace(*FAULTS[target.name][status]))
    with Workers(1) as workers:
        runner = Runner(workers.slots()[0], setup, Subject(workload, "pooling", (None,), 0))
        with pytest.raises(Failed) as failure:
            runner.check(runner.load(bad, seconds), seconds)
        assert failure.value.status == status
        assert runner.check(runner.load(good, 300), 300).fault == ""


def test_without_a_device_the_library_returns_a_code_and_tuning_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    command = [sys.executable, "-c", "from tilewright_app.cli import main; main()"]
    options = [write_dense(tmp_path / "dense.onnx"), "--target", "opencl"]
    tuning = subprocess.run([*command, "tune", *options, "--budget", "5"], capture_output=True, text=True)
    assert tuning.returncode == 2 and "install your GPU's OpenCL driver" in tuning.stderr
    exporting = subprocess.run([*command, "export", *options, "--output", tmp_path, "--json"], capture_output=True)
    library = tmp_path / json.loads(exporting.stdout)["static_library"]
    flags = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", "-o", tmp_path / "example"]
    subprocess.run(["cc", *flags, tmp_path / "example.c", library, "-ldl", "-pthread", "-lm"], check=True)
    example = subprocess.run([tmp_path / "example"], capture_output=True, text=True)
    assert example.returncode and "12" in example.stdout + example.stderr
