"""Operators on weights that are quantised by block, against ONNX Runtime and NumPy."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

from tests.engine.importers.onnx.blocked_cases import FewBits, in_bytes, narrow
from tests.engine.importers.onnx.models import Case, Constant, assert_close, build, one_node
from tests.engine.test_shared_models import check_compiled
from tilewright.errors import UserError

RNG = np.random.default_rng(0)


def stored_bytes(case):
    return sum(value.bytes for value in case.graph().values.values() if value.data is not None)


def gathering(table, indices, *parameters, **options):
    constants = [Constant(x) for x in parameters]
    return one_node("GatherBlockQuantized", Constant(table), indices, *constants, domain="com.microsoft", **options)


@pytest.mark.parametrize("name", ["gather_block_quantized", "nbits_g_idx"])
def test_the_shared_cases_give_their_stored_outputs(shared, name):
    check_compiled(shared / "decoders" / f"{name}.onnx")


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", [None, "packed"])
@pytest.mark.parametrize(
    ("depth", "block", "dtype"), [(96, 32, np.float32), (40, 16, np.float16), (200, 128, np.float32)]
)
def test_a_product_of_few_bits_matches_onnx_runtime(bits, zeros, depth, block, dtype):
    weights = FewBits(depth, 21, bits, block, zeros, dtype)
    case = weights.case(weights.data(2, 3), None, Constant(np.arange(21), dtype))
    case.check(case.evaluated())


@pytest.mark.parametrize(("block", "zeros"), [(16, None), (32, "packed"), (128, None), (256, None)])
def test_accuracy_level_4_rounds_the_rows_as_onnx_runtime_does(block, zeros):
    weights = FewBits(512, 20, 4, block, zeros, level=4)
    case = weights.case(x := weights.data(3))
    case.check(found := case.evaluated())
    assert np.abs(found[0] - x @ weights.matrix).max() > 1e-3


def test_weights_may_arrive_as_inputs():
    weights = FewBits(48, 5, block=16, zeros="packed")
    case = one_node("MatMulNBits", weights.data(2), *weights.stored, **weights.attributes)
    case.check(case.evaluated())


@pytest.mark.parametrize("groups", [np.arange(64) // 16, RNG.permutation(64) // 16, RNG.integers(0, 4, 64)])
@pytest.mark.parametrize("given", [Constant, np.asarray])
def test_rows_belong_to_the_groups_that_g_idx_names(groups, given):
    weights = FewBits(64, 32, block=16, zeros="float")
    case = weights.case(weights.data(3), given(groups, np.int32))
    case.check(case.evaluated())
    if given is Constant and np.bincount(groups).max() == 16:
        assert stored_bytes(case) < 2 * weights.codes.size


def test_packed_zero_points_count_beside_g_idx():
    """ONNX Runtime 1.32 takes them all for 8, against its own definition."""
    weights = FewBits(64, 8, block=16, zeros="packed")
    case = weights.case(x := weights.data(3), Constant(np.arange(64) // 16, np.int32))
    assert_close(case.evaluated()[0], np.float32(weights.product(x)))


def test_a_projection_that_is_left_out_gives_its_bias():
    weights, bias = FewBits(32, 3), np.float32([1, 2, 3])
    empty = Constant(np.zeros((0, 1, 16), np.uint8)), Constant(np.zeros(0, np.float32))
    case = one_node("MatMulNBits", weights.data(2), *empty, None, None, Constant(bias), **weights.attributes)
    np.testing.assert_array_equal(case.evaluated()[0], [bias, bias])


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"N": 7}, "its B has 256 elements, but its K, N and block_size need 224"),
        ({"K": 60}, r"shape \[2, 64\] does not fit its K of 60"),
        ({"bits": 3}, "only 2, 4 and 8"),
        ({"block_size": 0}, "blocks of 0 codes"),
        ({"weight_prepacked": 1}, "export it with weight_prepacked=0"),
    ],
)
def test_a_product_that_does_not_fit_its_weights_is_refused(change, said):
    weights = FewBits(64, 8)
    with pytest.raises(UserError, match=said):
        one_node("MatMulNBits", weights.data(2), *map(Constant, weights.stored), **weights.attributes | change).graph()


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_table_of_bytes_is_gathered_as_in_onnx_runtime(bits, has_zeros, dtype):
    table, scales = RNG.integers(0, 256, (19, 6 * bits), np.uint8), RNG.random((19, 3)).astype(dtype)
    zeros = [in_bytes(RNG.integers(0, 2**bits, (19, 3)), bits)] * has_zeros
    case = gathering(table, np.int64([[0, 18, -1], [-19, 16, 3]]), scales, *zeros, bits=bits, block_size=16)
    case.check(case.evaluated())


@pytest.mark.parametrize("kind", ["int4", "uint4"])
@pytest.mark.parametrize(("axis", "along"), [(0, 2), (0, 0), (1, -1), (-1, 1), (2, 2)])
def test_a_table_of_four_bits_is_gathered_along_any_axis(kind, axis, along):
    shape, blocks = (18, 20, 34), [18, 20, 34]
    blocks[along] = -(-shape[along] // 16)
    parameters = [RNG.random(blocks, np.float32), *[narrow(RNG, kind, blocks)] * (axis % 2)]
    options = {"gather_axis": axis, "quantize_axis": along, "block_size": 16}
    case = gathering(narrow(RNG, kind, shape), np.int32([17, 0, -2]), *parameters, **options)
    case.check(case.evaluated())


def test_a_table_of_small_floats_is_only_scaled():
    table = RNG.standard_normal((5, 32)).astype(ml_dtypes.float8_e4m3fn)
    scales = np.float32([[0.5, 3]])
    (found,) = gathering(table, np.int64([4, 1]), scales, block_size=16).evaluated()
    np.testing.assert_array_equal(found, np.float32(table)[[4, 1]] * scales.repeat(16, 1))


def test_an_index_outside_the_table_gives_zeros():
    table, scales = RNG.integers(0, 256, (4, 16), np.uint8), RNG.random((4, 1), np.float32)
    case = gathering(table, np.int64([4, 1, -5, 2**32]), scales, block_size=32)
    case.check(case.compiled())


def test_scales_that_do_not_fit_the_table_are_refused():
    with pytest.raises(UserError, match=r"scales of shape \[4, 3\] do not fit blocks of 16 in \[4, 32\]"):
        gathering(np.zeros((4, 16), np.uint8), np.int64([0]), np.ones((4, 3), np.float32), block_size=16).graph()


@pytest.mark.parametrize(
    ("kind", "block", "transposed", "stays_packed"),
    [
        ("int4", 32, False, True),
        ("uint4", 24, True, True),
        ("int2", 16, False, True),
        ("int8", 32, True, True),
        ("uint8", 500, False, True),
        ("int4", 0, False, True),
        ("uint4", 0, True, True),
        ("int4", 5, False, False),
    ],
)
def test_weights_that_are_dequantised_by_block_stay_packed(kind, block, transposed, stays_packed):
    depth, columns, size = 90, 32, block or 90
    codes, x = narrow(RNG, kind, (depth, columns)), RNG.standard_normal((3, depth), np.float32)
    scales = RNG.random((-(-depth // size), columns), np.float32)
    zeros = narrow(RNG, kind, scales.shape)
    real = (np.float32(codes) - np.float32(zeros).repeat(size, 0)[:depth]) * scales.repeat(size, 0)[:depth]
    stored = {"w": codes, "s": scales if block else scales[0], "z": zeros if block else zeros[0]}
    nodes = [
        helper.make_node(
            "DequantizeLinear", list(stored), ["d"], axis=int(transposed == bool(block)), block_size=block
        ),
        helper.make_node("Gemm", ["x", "d"], ["y"], transB=1) if transposed else helper.make_node("MatMul", "xd", "y"),
    ]
    model = build(nodes, {"x": x}, ["y"], {name: a.T if transposed else a for name, a in stored.items()}, 25)
    case = Case(model, {"x": x}, [x @ real])
    case.check(case.evaluated())
    assert (stored_bytes(case) < real.nbytes / 2) == stays_packed


@pytest.mark.parametrize("axis", [0, 1])
def test_a_table_that_is_dequantised_by_block_stays_packed(axis):
    codes, scales, ids = narrow(RNG, "int4", (48, 64)), RNG.random((48, 2), np.float32), np.int64([[47, 0], [-2, 17]])
    stored = {"w": codes.T if axis else codes, "s": scales.T if axis else scales}
    nodes = [
        helper.make_node("DequantizeLinear", "ws", "d", axis=1 - axis, block_size=32),
        helper.make_node("Gather", "di", "y", axis=axis),
    ]
    case = Case(build(nodes, {"i": ids}, "y", stored), {"i": ids})
    case.check(case.compiled() if axis else case.evaluated())
    assert stored_bytes(case) < codes.size
