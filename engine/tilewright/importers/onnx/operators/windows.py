"""The windows that the attributes of convolutions and pools describe, and pooling and unpooling over them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph.operators import Quantized, extreme, filled, mean, reduce, reshape, total
from tilewright.graph.operators.elementwise import cast, elementwise
from tilewright.graph.operators.indexing import flatten, inside, shifted, unflatten
from tilewright.graph.operators.windows import Sliding, Window, average_pool, max_pool, sum_pool
from tilewright.importers.onnx.call import Call, define, operator
from tilewright.tensor import INDEX, DType, Expr, Reduce, Tensor, bounds_of, require_same, te


def auto_pad(call: Call) -> str:
    return call.choice("auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


def stated_windows(call: Call, sizes: Sequence[int]) -> list[Window]:
    """The windows with their explicit padding only."""
    rank, explicit = len(sizes), auto_pad(call) == "NOTSET"
    strides, dilations = (call.integers(name, ()) or [1] * rank for name in ("strides", "dilations"))
    pads = (call.integers("pads", ()) if explicit else ()) or [0] * 2 * rank
    if rank < 1 or len(strides) != rank or len(dilations) != rank or len(pads) != 2 * rank:
        raise UserError(f"its strides, dilations and pads do not fit a {rank}-dimensional window")
    ceil = explicit and call.flag("ceil_mode")
    return [Window(sizes[d], strides[d], dilations[d], pads[d], pads[rank + d], ceil) for d in range(rank)]


def sliding(call: Call, shape: Sequence[int], sizes: Sequence[int]) -> Sliding:
    windows, mode = stated_windows(call, sizes), auto_pad(call)
    if mode.startswith("SAME"):
        windows = [w.same(extent, lower=mode == "SAME_LOWER") for w, extent in zip(windows, shape[2:], strict=True)]
    return Sliding(tuple(windows))


def pool_windows(call: Call, x: Tensor) -> Sliding:
    windows = [
        replace(window, lenient=True) for window in sliding(call, x.shape, call.integers("kernel_shape")).windows
    ]
    return Sliding(tuple(window.trimmed(extent) for window, extent in zip(windows, x.shape[2:], strict=True)))


@operator("MaxPool")
def _max_pool(call: Call) -> list[Tensor]:
    x, windows, source = call[0], pool_windows(call, call[0]), call.quantized(0)
    if call.wants(1):
        best = _best_in_windows(x, windows, column_major=call.flag("storage_order"))
        values = te.compute(best.shape, lambda *i: best.load(i, 0).astype(x.dtype), "max")
        return [values, te.compute(best.shape, lambda *i: best.load(i, 1).astype(DType.INT64), "position")]
    if source and source.varies_only_along() and (scale := call.builder.data(source.scale)) is not None and scale > 0:
        pooled = Quantized(max_pool(source.stored, windows), source.scale, source.zero)
        result = pooled.real(x.dtype)
        call.origins[result] = pooled
        return [result]
    return [cast(max_pool(x, windows), x.dtype)]


def _best_in_windows(x: Tensor, windows: Sliding, *, column_major: bool) -> Tensor:
    padded, extents = windows.padded(x, x.dtype.lowest), x.shape[2:]

    def value(n: Expr, c: Expr, *positions: Expr) -> Reduce:
        taps = windows.taps()
        at = windows.at(positions, taps)
        places = [shifted(index, -window.before) for index, window in zip(at, windows.windows, strict=True)]
        flat = te.select(inside(places, extents), flatten([n, c, *places], x.shape), INDEX.highest)
        return extreme(padded[n, c, *at], flat, taps)

    best = te.compute(windows.output_shape(x.shape), value, "best")
    if not column_major:
        return best

    def transposed(*i: Expr) -> Reduce:
        n, c, *places = unflatten(best.load(i, 1), x.shape)
        return extreme(best.load(i, 0), flatten([n, c, *places[::-1]], (*x.shape[:2], *extents[::-1])), [])

    return te.compute(best.shape, transposed, "column_major")


@operator("AveragePool")
def _average_pool(call: Call) -> Tensor:
    x, windows, padding = call[0], pool_windows(call, call[0]), call.flag("count_include_pad")
    sides = zip(windows.windows, x.shape[2:], strict=True)
    overhangs = (w.dilation > 1 and bounds_of(w.reach(n) - n - w.after)[1] > 0 for w, n in sides)
    if padding and "pads" not in call.attributes and any(overhangs):
        raise UnsupportedModel(
            "ONNX's reference counts the overhang of a dilated window as padding here, and ONNX Runtime does not; "
            "give the node explicit pads, with which neither does"
        )
    return average_pool(x, windows, padding=padding)


def norm(x: Tensor, order: int, add_up: Callable[[Tensor], Tensor]) -> Tensor:
    """The p-norm, given the way to sum."""
    if order == 1:
        return elementwise(lambda v: v, add_up(elementwise(abs, x, name="power")), name="root")
    powers = elementwise(lambda v: v * v if order == 2 else te.power(abs(v), order), x, name="power")
    return elementwise(lambda v: te.sqrt(v) if order == 2 else te.power(v, 1 / order), add_up(powers), name="root")


@operator("LpPool", "GlobalLpPool")
def _lp_pool(call: Call) -> Tensor:
    def add_up(x: Tensor) -> Tensor:
        return sum_pool(x, pool_windows(call, x)) if call.op_type == "LpPool" else total(x, range(2, x.rank))

    return cast(norm(call[0], call.integer("p"), add_up), call[0].dtype)


@operator("MaxUnpool")
def _max_unpool(call: Call) -> Tensor:
    x, indices, windows = call[0], call[1], stated_windows(call, call.integers("kernel_shape"))
    if not require_same(indices.shape, x.shape):
        raise UserError(f"indices of shape {list(indices.shape)} do not fit data of shape {list(x.shape)}")
    extents = [(n - 1) * w.stride + w.span - w.before - w.after for n, w in zip(x.shape[2:], windows, strict=True)]
    shape = call.listed("output_shape", 2) or [*x.shape[:2], *extents]
    size = prod(shape)
    flat = te.scatter(filled([size], 0, x.dtype), x.shape, lambda *i: ([te.checked(indices[i], size)], x[i]))
    return reshape(flat, shape)


define(
    GlobalAveragePool=lambda call: cast(mean(call[0], range(2, call[0].rank)), call[0].dtype),
    GlobalMaxPool=lambda call: cast(reduce(call[0], range(2, call[0].rank), te.max, name="max"), call[0].dtype),
)
