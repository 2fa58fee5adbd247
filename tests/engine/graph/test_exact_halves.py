"""A decoder's float32 weights are stored in 16 bits only where no bit is lost."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tilewright
from tests import tiny_decoders as tiny
from tilewright.graph import SizeWishes
from tilewright.graph.exact_halves import with_exact_halves
from tilewright.importers.load import load_graph
from tilewright.tensor import DType

HALVES = (DType.FLOAT16, DType.BFLOAT16)
IDS = np.array([[3, 1, 4, 1, 5]])


def trained_in(dtype, folder, last=None):
    """The positions' table and the queries' weights are large enough to narrow."""
    model = onnx.load(path := tiny.with_concat(folder / "talk.onnx"))
    for stored in (x for x in model.graph.initializer if len(x.dims) == 2):
        data = numpy_helper.to_array(stored).astype(dtype.numpy).astype("f4")
        data[-1, -2] = last or data[-1, -2]
        stored.CopyFrom(numpy_helper.from_array(data, stored.name))
    onnx.save(model, path)
    return path


def stored_types(path, dtypes):
    graph = with_exact_halves(load_graph(path, wishes=SizeWishes(context=8)), dtypes)
    return [x.dtype for x in graph.values.values() if x.data is not None and x.size == tiny.HIDDEN**2]


@pytest.mark.parametrize(
    ("dtype", "last", "offered", "stored"),
    [
        (DType.FLOAT16, None, HALVES, DType.FLOAT16),
        (DType.FLOAT16, None, HALVES[1:], DType.FLOAT32),
        (DType.BFLOAT16, 2.0**20, HALVES, DType.BFLOAT16),
        (DType.FLOAT16, 1 + 2.0**-20, HALVES, DType.FLOAT32),
    ],
)
def test_a_weight_takes_the_first_type_that_holds_every_element(tmp_path, dtype, last, offered, stored):
    assert stored_types(trained_in(dtype, tmp_path, last), offered) == [stored] * 2


def test_the_library_holds_the_narrow_weights_and_gives_the_same_logits(tmp_path):
    path = trained_in(DType.BFLOAT16, tmp_path)
    with tilewright.load(path, context=8, threads=1) as model:
        (logits,) = model.run(IDS).values()
        pools = model.export(tmp_path / "out")["pools"]
    np.testing.assert_allclose(logits, tiny.all_logits(path, IDS)[:, -1:], atol=1e-5)
    weights = sum(np.prod(x.dims) for x in onnx.load(path).graph.initializer)
    assert sum(pool["size"] for pool in pools if pool["kind"] == "constant") < 0.9 * 4 * weights
