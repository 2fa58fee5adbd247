"""StableHLO's reductions and sort, whose rule is a subgraph, and TFLite's own REDUCE_WINDOW."""

from collections.abc import Callable, Sequence

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph.operators import Window, arithmetic_type, dimension, put
from tilewright.importers.tflite.call import Call, ScalarFunction, converts
from tilewright.importers.tflite.operators.stablehlo import dimensions, listed, operands, padded
from tilewright.tensor import INDEX, Axis, DType, Expr, Op, Opcode, Partial, Reduce, Tensor, apply, require_same, te

Places = Callable[[Sequence[Expr]], tuple[Sequence[Expr], Sequence[Axis]]]
"""For an element of the result: the index of the elements that it folds, and the axes in that index."""

_FOLDS: dict[Opcode, Callable[[Expr, Sequence[Axis]], Reduce]] = {
    Opcode.ADD: te.sum,
    Opcode.MUL: te.prod,
    Opcode.MIN: te.min,
    Opcode.MAX: te.max,
}
_LOGICAL_FOLDS = {Opcode.AND: te.min, Opcode.OR: te.max}
_FUNCTIONS = dict(enumerate([*_FOLDS, *_LOGICAL_FOLDS], 1))
"""By their numbers in REDUCE_WINDOW's options."""


def _uncast(x: Expr) -> Expr:
    """Without the conversions between a half float and float32."""
    while (
        isinstance(x, Op) and x.code is Opcode.CAST and {arithmetic_type(v.dtype) for v in (x, *x.args)} == {"float32"}
    ):
        x = x.args[0]
    return x


def _single_operation(body: ScalarFunction, dtype: DType) -> Opcode | None:
    pair = [Partial(side, 0, dtype) for side in (0, 1)]
    match list(map(_uncast, body(pair))):
        case [Op(code, arguments)] if set(map(_uncast, arguments)) == set(pair):
            return code if code in (_LOGICAL_FOLDS if dtype is DType.BOOL else _FOLDS) else None
    return None


def _folded(
    call: Call, tensors: Sequence[Tensor], shape: Sequence[int], places: Places, body: ScalarFunction
) -> list[Tensor]:
    """The initial values are the inputs after the tensors. Under a plain operation, one counts exactly once."""
    count, first = len(tensors), tensors[0]
    if count == 1 and (code := _single_operation(body, first.dtype)):

        def plain(*i: Expr) -> Reduce:
            index, axes = places(i)
            return (_FOLDS | _LOGICAL_FOLDS)[code](first[index], axes)

        folds = te.compute(shape, plain, "reduce")
        return [te.compute(shape, lambda *i: apply(code, folds[i], call.scalar(1)).astype(first.dtype), "initial")]
    initial = [call.builder.data(call[count + k]) for k in range(count)]
    identity = [data.item() for data in initial if data is not None and data.size == 1]
    if len(identity) < count:
        raise UnsupportedModel("with a body like this one, its initial values must be constant scalars")

    def combine(a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
        results = body([*a, *b])
        if len(results) != count:
            raise UserError(f"its body gives {len(results)} values for {count} tensors")
        return [result.astype(old.dtype) for result, old in zip(results, a, strict=True)]

    def general(*i: Expr) -> Reduce:
        index, axes = places(i)
        return te.reduce([x[index] for x in tensors], axes, identity, combine)

    folds = te.compute(shape, general, "reduce")
    return [te.compute(shape, lambda *i, k=k: folds.load(i, k).astype(tensors[k].dtype)) for k in range(count)]


def _alike(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if not tensors or not all(require_same(x.shape, tensors[0].shape) for x in tensors):
        raise UserError("it needs tensors of one shape")
    return tensors


def _reduced(call: Call) -> Sequence[Tensor]:
    return _alike(operands(call)[: len(call.arguments) // 2])


@converts("STABLEHLO_REDUCE")
def _reduce(call: Call) -> list[Tensor]:
    tensors = _reduced(call)
    shape, over = tensors[0].shape, dimensions(call, "dimensions", tensors[0].rank)
    kept = [d for d in range(len(shape)) if d not in over]

    def places(i: Sequence[Expr]) -> tuple[Sequence[Expr], Sequence[Axis]]:
        axes = {d: te.axis(shape[d], f"r{d}") for d in sorted(over)}
        return [axes[d] if d in axes else i[kept.index(d)] for d in range(len(shape))], list(axes.values())

    body = call.scalar_function(call.option("body_subgraph_index"))
    return _folded(call, tensors, [shape[d] for d in kept], places, body)


def _windowed(call: Call, tensors: Sequence[Tensor], windows: Sequence[Window], body: ScalarFunction) -> list[Tensor]:
    def places(i: Sequence[Expr]) -> tuple[Sequence[Expr], Sequence[Axis]]:
        taps = {d: te.axis(window.size, f"r{d}") for d, window in enumerate(windows) if window.size > 1}
        return [window.at(i[d], taps.get(d, 0)) for d, window in enumerate(windows)], list(taps.values())

    shape = [window.positions(extent) for window, extent in zip(windows, tensors[0].shape, strict=True)]
    return _folded(call, tensors, shape, places, body)


@converts("STABLEHLO_REDUCE_WINDOW")
def _reduce_window(call: Call) -> list[Tensor]:
    tensors = _reduced(call)
    rank, names = tensors[0].rank, ("window_dimensions", "window_strides", "window_dilations")
    steps, pads = listed(call, "base_dilations", rank, 1), listed(call, "padding", 2 * rank, 0)
    tensors = [padded(x, steps, pads[::2], pads[1::2], call.scalar(k)) for k, x in enumerate(tensors, len(tensors))]
    windows = list(map(Window, *(listed(call, name, rank, 1) for name in names)))
    return _windowed(call, tensors, windows, call.scalar_function(call.option("body_subgraph_index")))


@converts("REDUCE_WINDOW")
def _reduce_window_by_function(call: Call) -> list[Tensor]:
    x, number = operands(call)[0], call.option("reduce_function")
    call.require_kernel(number in _FUNCTIONS and (_FUNCTIONS[number] in _LOGICAL_FOLDS) == (x.dtype is DType.BOOL))
    windows = list(map(Window, *(call.integers(k, x.rank) for k in (2, 3, 4))))
    return _windowed(call, [x], windows, lambda pair: [apply(_FUNCTIONS[number], *pair)])


@converts("STABLEHLO_SORT")
def _sort(call: Call) -> list[Tensor]:
    """The comparator may be any, so an element's place is the number of those that come before it."""
    tensors, comparator = _alike(operands(call)), call.scalar_function(call.option("comparator_subgraph_index"))
    shape, axis = tensors[0].shape, dimension(call.option("dimension"), tensors[0].rank)

    def precedes(i: Sequence[Expr], j: Sequence[Expr]) -> Expr:
        match comparator([x[index] for x in tensors for index in (i, j)]):
            case [result] if result.dtype is DType.BOOL:
                return result
        raise UserError("its comparator does not give one boolean")

    def count(*i: Expr) -> Reduce:
        r = te.axis(shape[axis])
        other = put(i, axis, r)
        earlier = te.select(r < i[axis], ~precedes(i, other), precedes(other, i) & (r > i[axis]))
        return te.sum(earlier.astype(INDEX), r)

    places = call.emit(te.compute(shape, count, "place"))

    def moved(x: Tensor) -> Tensor:
        return te.scatter(x, shape, lambda *i: (put(i, axis, te.checked(places[i], shape[axis])), x[i]))

    return list(map(moved, tensors))
