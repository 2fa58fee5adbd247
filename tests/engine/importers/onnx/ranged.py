"""Models that are read once for a range of sizes, and compared with ONNX Runtime at several."""

import itertools
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from tests.engine.importers.onnx.models import IR_VERSION, assert_close, session_for
from tilewright.graph import NO_WISHES
from tilewright.importers.agreement import read_in_agreement
from tilewright.importers.onnx.file import ModelFile
from tilewright.importers.onnx.reader import read_onnx

RUNTIME_ERRORS = (runtime.Fail, runtime.InvalidArgument, runtime.InvalidGraph, runtime.RuntimeException)
_MOST_SIZES = 7


@dataclass
class Ranged:
    """`ranges` gives those of the dimensions' names. Integer inputs hold 0 to 2."""

    model: onnx.ModelProto
    ranges: dict
    tried: list = field(default_factory=list)
    """Sizes to run at. By default: the least, the greatest, and some between."""
    tolerance: float | None = None

    def shapes(self, sizes):
        declared = {item.name: item.type.tensor_type.shape.dim for item in self.model.graph.input}
        return {name: [sizes.get(d.dim_param, d.dim_value) for d in dims] for name, dims in declared.items()}

    def graph(self):
        read = partial(read_onnx, ModelFile(self.model), self.shapes(self.ranges), (), ())
        return read_in_agreement(read, NO_WISHES)

    def sizes(self):
        rng, ranges = np.random.default_rng(0), list(self.ranges.values())
        every = list(
            itertools.product(*(x if len(x) < 50 else [x[0], *rng.choice(x, 8).tolist(), x[-1]] for x in ranges))
        )
        between = [every[k] for k in rng.permutation(len(every))[: _MOST_SIZES - 3]]
        chosen = self.tried or dict.fromkeys([every[0], every[1], every[-1], *between])
        return [dict(zip(self.ranges, np.atleast_1d(sizes).tolist(), strict=True)) for sizes in chosen]

    def inputs(self, sizes):
        rng, arrays = np.random.default_rng(1), []
        for item, shape in zip(self.model.graph.input, self.shapes(sizes).values(), strict=True):
            dtype = helper.tensor_dtype_to_np_dtype(item.type.tensor_type.elem_type)
            arrays.append(
                np.asarray(rng.normal(size=shape) if dtype.kind == "f" else rng.integers(0, 3, shape)).astype(dtype)
            )
        return arrays

    def check(self, run):
        """Only where ONNX Runtime runs the model, which must be at two sizes or more."""
        session, compared = session_for(self.model), 0
        for sizes in self.sizes():
            inputs = self.inputs(sizes)
            try:
                expected = session.run(None, dict(zip(self.shapes(sizes), inputs, strict=True)))
            except RUNTIME_ERRORS:
                continue
            try:
                for actual, wanted in zip(run(inputs), expected, strict=True):
                    assert_close(actual, wanted, self.tolerance)
            except Exception as error:
                error.add_note(f"at {sizes}")
                raise
            compared += 1
        assert compared >= 2


def ranged(inputs, body, outputs="y", *, opset=19, tried=(), tolerance=None, **given):
    """From ONNX's text. A keyword is a dimension's range, an array to store, or the shape of random weights."""
    header = f'<ir_version: {IR_VERSION}, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model, rng = onnx.parser.parse_model(f"{header} test ({inputs}) => () {{ {body} }}"), np.random.default_rng(2)
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs.split()))
    for name, item in given.items():
        if not isinstance(item, range):
            data = rng.normal(0, 0.5, item).astype(np.float32) if isinstance(item, tuple) else np.asarray(item)
            model.graph.initializer.append(numpy_helper.from_array(data, name))
    return Ranged(model, {name: x for name, x in given.items() if isinstance(x, range)}, list(tried), tolerance)
