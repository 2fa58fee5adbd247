"""Scales and zero points reach C and C++ as exact constants."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import tilewright
from tests.engine.importers.tflite import files
from tests.processes import run
from tilewright.graph.model import ChannelQuantization
from tilewright.importers.load import load_graph

SCALES, ZERO_POINTS = np.float32([1 / 3, 1e-38, 2]), np.int8([-128, 0, 7])
PROGRAM = """
#include <stdio.h>
#include "m.h"
static const float scales[M_INPUT_X_CHANNELS] = M_INPUT_X_SCALES;
static const int8_t zeros[M_INPUT_X_CHANNELS] = M_INPUT_X_ZERO_POINTS;
int main(void) {
    printf("%x %a %x", M_INPUT_X_AXIS, M_OUTPUT_Y_SCALE, 0-M_OUTPUT_Y_ZERO_POINT);
    for (int n = 0; n < M_INPUT_X_CHANNELS; n++) printf(" %a %a", scales[n], (double)zeros[n]);
}
"""


def test_the_header_has_them_for_a_tensor_and_for_each_channel(tmp_path):
    constants = {"s": SCALES, "z": ZERO_POINTS, "t": np.float32(0.1), "u": np.int8(-5)}
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "s", "z"], ["real"], axis=-1),
        helper.make_node("QuantizeLinear", ["real", "t", "u"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.INT8, (2, 3)) for name in "xy")
    graph = helper.make_graph(nodes, "m", [x], [y], [numpy_helper.from_array(v, k) for k, v in constants.items()])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)]), tmp_path / "m.onnx")
    with tilewright.load(tmp_path / "m.onnx", threads=1) as model:
        model.export(tmp_path)
    (tmp_path / "main.c").write_text(PROGRAM)
    expected = [1, constants["t"], 5, *(x for pair in zip(SCALES, ZERO_POINTS, strict=True) for x in pair)]
    for compiler in (["cc", "-std=c99"], ["c++", "-xc++", "-std=c++11"]):
        built = run(*compiler, "-Wall", "-pedantic", "-Werror", tmp_path / "main.c", "-o", tmp_path / "main")
        assert built.returncode == 0, built.stderr
        assert list(map(float.fromhex, run(tmp_path / "main").stdout.split())) == expected


def test_a_tflite_input_may_have_a_scale_for_each_channel(tmp_path):
    x = files.Slot((2, 3), "int8", SCALES, [0, 0, 0], axis=1)
    net = files.Net([files.Op("DEQUANTIZE", [x], [files.Slot((2, 3))])])
    (tmp_path / "m.tflite").write_bytes(files.pack(files.describe(net)))
    graph = load_graph(tmp_path / "m.tflite")
    assert graph.values[graph.inputs[0]].channel_quantization == ChannelQuantization(1, (*SCALES.tolist(),), (0, 0, 0))
