"""TFLite operators on sizes that vary.

TILEWRIGHT_LOOSENED_EVERY=1 pytest tests/engine/importers/tflite/test_ranges.py    # every case, and not a sample
"""

import os
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tests.engine.importers import loosened
from tests.engine.importers.tflite import files
from tests.engine.importers.tflite.cases import CASES
from tests.engine.importers.tflite.cases.drawing import SAME, bias, data, like, weights
from tests.engine.importers.tflite.files import Net, Op, Slot, constant
from tests.engine.importers.tflite.test_operators import assert_same
from tests.engine.sampled import compile_untuned, load_models
from tilewright import UnsupportedModel
from tilewright.graph.evaluate import evaluate_graph
from tilewright.importers.load import load_graph
from tilewright.targets.host import host_target

EVERY = int(os.environ.get("TILEWRIGHT_LOOSENED_EVERY", 8))
IMAGES = (range(1, 4), range(1, 20), range(1, 40), 2)
SIZES = [(1, 1, 1, 2), (3, 19, 39, 2), (2, 8, 17, 2), (1, 5, 2, 2)]


def resizable(path, *nets):
    """Writes the file, and gives its inputs' names."""
    model = files.describe(*nets)
    inputs = [model.subgraphs[0].tensors[k] for k in model.subgraphs[0].inputs]
    for tensor in inputs:
        tensor.shapeSignature = [-1] * len(tensor.shape)
    path.write_bytes(files.pack(model))
    return [tensor.name for tensor in inputs]


def test_with_a_range_for_each_dimension_a_case_is_right_or_refused(tmp_path):
    path, found, sample = tmp_path / "case.tflite", {}, list(CASES)[::EVERY]
    for name in sample:
        names, slots = resizable(path, *CASES[name].nets), CASES[name].nets[0].inputs
        ranges = loosened.ranges_of({label: slot.shape for label, slot in zip(names, slots, strict=True)})
        for label, slot in zip(names, slots, strict=True):
            ranges[label][-1:] = slot.shape[-1:] if "CONV" in name else ranges[label][-1:]
        try:
            graph = load_graph(path, ranges)
        except UnsupportedModel:
            continue

        def fixed_graph(arrays, names=names):
            return load_graph(path, {label: array.shape for label, array in zip(names, arrays, strict=True)})

        arrays = [slot.random(np.random.default_rng(1)) for slot in slots]
        trials = [
            x for x in loosened.other_inputs(arrays) if "CONV" not in name or x[0].shape[-1] == slots[0].shape[-1]
        ]
        found[name] = list(loosened.faults(graph, fixed_graph, trials))
    assert {name: faults for name, faults in found.items() if faults} == {}
    assert len(found) > 0.9 * len(sample)


class Network:
    """On one image. Calling it adds an operator."""

    def __init__(self, dtype):
        self.x, self.ops = data((1, 4, 4, 2), dtype), []

    def __call__(self, name, inputs, result, table=None, **options):
        self.ops.append(Op(name, inputs, [result], (table, options) if table else ()))
        return result

    def extents(self, x, first, count):
        shape = self("SHAPE", [x], Slot((4,), "int32"), "Shape", outType=2)
        bounds = [constant([n]) for n in (first, first + max(count, 1), 1)]
        result = Slot((count,) if count else (), "int32")
        return self("STRIDED_SLICE", [shape, *bounds], result, "StridedSlice", shrinkAxisMask=int(not count))


def flattened(net):
    parts = [net.extents(net.x, 0, 0), constant(-1), net.extents(net.x, 2, 0)]
    shape = net("PACK", parts, Slot((3,), "int32"), "Pack", valuesCount=3)
    rows = net("RESHAPE", [net.x, shape], like(net.x, (1, 8, 4)))
    bounds = [constant(x) for x in ([0, -2, 1], [0, 0, 30], [1, -2, 2])]
    net("STRIDED_SLICE", [rows, *bounds], like(net.x, (1, 4, 2)), "StridedSlice", beginMask=1, endMask=3)


def averaged(net):
    net("MEAN", [net.x, constant([1, 2])], data((1, 2), net.x.dtype, 2), "Reducer")


def down_and_up(net):
    options = {"padding": SAME, "strideH": 2, "strideW": 3}
    w, back = weights((8, 3, 4, 2), net.x.dtype, 0), weights((2, 3, 4, 8), net.x.dtype, 0)
    small = net("CONV_2D", [net.x, w, bias(8, net.x, w)], data((1, 2, 2, 8), net.x.dtype, 8), "Conv2D", **options)
    shape = net.extents(net.x, 0, 4)
    net("TRANSPOSE_CONV", [shape, back, small], data((1, 4, 4, 2), net.x.dtype, 8), "TransposeConv", **options)


def resized(name, table, change, options, net):
    size = net(change, [net.extents(net.x, 1, 2), constant([2, 4])], Slot((2,), "int32"), change.title())
    net(name, [net.x, size], like(net.x, (1, 8, 8, 2)), table, **options)


NETWORKS = {"flattened": flattened, "averaged": averaged, "down-and-up": down_and_up} | {
    f"{table}-{change}-{way}": partial(resized, name, table, change, {way: True} if way else {})
    for name, table in (("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor"))
    for change in ("MUL", "ADD")
    for way in ("", "alignCorners", "halfPixelCenters")
}


def check_against_litert(name, dtype, path, runner):
    NETWORKS[name](net := Network(dtype))
    (label,) = resizable(path, Net(net.ops))
    run = runner(load_graph(path, {label: IMAGES}))
    for shape in SIZES:
        x = like(net.x, shape).random(np.random.default_rng(1))
        interpreter = Interpreter(model_path=str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
        interpreter.resize_tensor_input(0, shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, x)
        interpreter.invoke()
        expected = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
        (actual,) = run([x])
        assert actual.shape == expected.shape
        if expected.size:
            assert_same([[actual]], [[expected]], steps=int(name in ("averaged", "down-and-up")))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("name", NETWORKS)
def test_one_graph_agrees_with_litert_over_its_range(name, dtype, tmp_path):
    check_against_litert(name, dtype, tmp_path / "model.tflite", lambda graph: partial(evaluate_graph, graph))


@pytest.mark.parametrize("name", ["averaged", "ResizeBilinear-ADD-halfPixelCenters"])
def test_one_library_agrees_with_litert_over_its_range(name, tmp_path):
    with ExitStack() as stack:

        def runner(graph):
            return stack.enter_context(load_models([compile_untuned(graph)], host_target(), 1)).model().run_list

        check_against_litert(name, "int8", tmp_path / "model.tflite", runner)
