"""Operators that only move elements."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

from tilewright.errors import UserError
from tilewright.graph.compound.computed import new_shape, operands, run_between
from tilewright.graph.operators import dimension, movement, reshape, reverse_sequences, transpose
from tilewright.graph.operators.indexing import put
from tilewright.graph.operators.movement import Run
from tilewright.graph.operators.sampling import steady_ratio
from tilewright.importers.branches import unit_dimensions
from tilewright.importers.onnx.call import Call, define, operator
from tilewright.tensor import (
    DType,
    Expr,
    Operand,
    Size,
    Tensor,
    bounds_of,
    greatest_of,
    least_of,
    require_equal,
    require_same,
    symbols_in,
    te,
    whole,
)


def _moved(call: Call, move: Callable[[Tensor], Tensor]) -> Tensor:
    """The first input, moved. Integers that it was dequantised from move with it."""
    result, source = move(call[0]), call.quantized(0)
    if source and source.varies_only_along():
        call.origins[result] = source.moved(move)
    return result


def _reshaped(call: Call, shape: Sequence[int]) -> Tensor:
    return _moved(call, lambda x: reshape(x, shape))


@operator("Reshape")
def _reshape(call: Call) -> Tensor:
    copies = not call.flag("allowzero")
    if call.settled(1) is None:
        return _reshaped(call, new_shape(call, call[0], call[1], copies=copies))
    shape = [call[0].shape[d] if n == 0 and copies else whole(n) for d, n in enumerate(call.known(1).flat)]
    return _reshaped(call, _with_zeros_copied(call[0], shape) if copies and symbols_in(shape) else shape)


def _with_zeros_copied(x: Tensor, shape: Sequence[int]) -> list[int]:
    """A size that varies also stands for the input's extent in a call where it is 0.

    That gives a valid shape only if another extent is empty or left open. Otherwise the size is taken as it is.
    """

    def extent(d: int, n: int) -> int:
        if not isinstance(n, Size) or d >= x.rank or x.shape[d] % n == 0 or steady_ratio(x.shape[d], n) is not None:
            return n
        matters = any(bounds_of(other)[0] <= 0 for other in put(shape, d))
        return n + (1 - least_of(abs(n), 1)) * x.shape[d] if matters else n

    return list(itertools.starmap(extent, enumerate(shape)))


@operator("Flatten")
def _flatten(call: Call) -> Tensor:
    shape, axis = call[0].shape, call.integer("axis")
    axis = axis if axis == len(shape) else dimension(axis, len(shape))
    return _reshaped(call, (prod(shape[:axis]), prod(shape[axis:])))


@operator("Squeeze")
def _squeeze(call: Call) -> Tensor:
    shape, axes = call[0].shape, call.listed("axes", 1)
    gone = [dimension(axis, len(shape)) for axis in axes] if axes else unit_dimensions(call.builder, shape)
    if not all(require_equal(shape[d], 1) for d in gone):
        raise UserError(f"cannot squeeze axes {axes} of {list(shape)}")
    return _reshaped(call, [n for d, n in enumerate(shape) if d not in gone])


@operator("Unsqueeze")
def _unsqueeze(call: Call) -> Tensor:
    shape, axes = list(call[0].shape), call.listed("axes", 1) or []
    for axis in sorted(dimension(axis, call[0].rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return _reshaped(call, shape)


@operator("Transpose")
def _transpose(call: Call) -> Tensor:
    order = call.integers("perm", range(call[0].rank)[::-1])

    def turned(x: Tensor) -> Tensor:
        return transpose(reshape(x, (1,) * (len(order) - x.rank) + x.shape), order) if x.size > 1 else reshape(x, ())

    result = transpose(call[0], order)
    if (source := call.quantized(0)) and result.size > 1:
        call.origins[result] = replace(source.with_parameters(turned), stored=turned(source.stored))
    return result


@operator("Split")
def _split(call: Call) -> list[Tensor]:
    axis, count = dimension(call.integer("axis"), call[0].rank), len(call.node.output)
    extent = call[0].shape[axis]
    size = -(-extent // count)
    given = call.sizes(1, extent) if call.optional(1) else call.listed("split", 1)
    sizes = given or [least_of(size, greatest_of(extent - k * size, 0)) for k in range(count)]
    return movement.split(call[0], axis, sizes)


@operator("Slice")
def _slice(call: Call) -> Tensor:
    x, starts, ends = call[0], _places(call, "starts", 1), _places(call, "ends", 2)
    axes, steps = call.listed("axes", 3) or range(len(starts)), call.listed("steps", 4) or [1] * len(starts)
    slices = {dimension(d, x.rank): (a, b, int(n)) for d, a, b, n in zip(axes, starts, ends, steps, strict=True)}
    runs = {d: run_between(call, x.shape[d], *parts) for d, parts in slices.items()}
    if caches := call.translation.caches:
        runs = {d: Run(caches.simplified(x.length), caches.simplified(x.first), x.step) for d, x in runs.items()}
    if any(isinstance(place, Expr) for place in (*starts, *ends)):
        return _moved(call, lambda source: movement.take(source, [runs.get(d, Run(n)) for d, n in enumerate(x.shape)]))
    return _moved(call, lambda source: movement.sliced(source, runs))


def _places(call: Call, name: str, position: int) -> Sequence[int | Expr]:
    if call.optional(position) and call.settled(position) is None:
        return operands(call, call[position])
    return call.listed(name, position) or []


@operator("Pad")
def _pad(call: Call) -> Tensor:
    x = call[0]
    amounts = call.sizes(1, least=-max(x.bounds, default=0)) if call.optional(1) else call.listed("pads", 1) or []
    axes = call.listed("axes", 3) or range(x.rank)
    before, after = [0] * x.rank, [0] * x.rank
    for axis, first, last in zip(axes, amounts[: len(axes)], amounts[len(axes) :], strict=True):
        before[axis], after[axis] = first, last
    mode = call.choice("mode", ("constant", "reflect", "edge", "wrap"))
    if mode == "constant":
        given = call.optional(2)
        fill: Operand = call.scalar(2) if given and given.size else call.real("value", 0)
        return movement.pad(x, before, after, fill)
    cropped = movement.pad(x, [least_of(n, 0) for n in before], [least_of(n, 0) for n in after])
    before, after = ([greatest_of(n, 0) for n in side] for side in (before, after))
    return movement.pad_from_data(cropped, before, after, mode)


@operator("DepthToSpace")
def _depth_to_space(call: Call) -> Tensor:
    x, block = call[0], call.integer("blocksize")
    batch, depth, height, width = x.shape
    channels, blocks_first = depth // block**2, call.choice("mode", ("DCR", "CRD")) == "DCR"
    if not require_equal(depth % block**2, 0) or block < 1:
        raise UserError(f"{depth} channels do not make blocks of {block}×{block}")

    def value(n: Expr, c: Expr, h: Expr, w: Expr) -> Expr:
        within = h % block * block + w % block
        return x[n, within * channels + c if blocks_first else c * block**2 + within, h // block, w // block]

    return te.compute((batch, channels, height * block, width * block), value, "depth_to_space")


@operator("SpaceToDepth")
def _space_to_depth(call: Call) -> Tensor:
    x, block = call[0], call.integer("blocksize")
    batch, channels, height, width = x.shape
    blocks_first = call.choice("mode", ("DCR", "CRD")) == "DCR"
    if not require_same([height % block, width % block], [0, 0]) or block < 1:
        raise UserError(f"{height}×{width} does not divide into blocks of {block}×{block}")

    def value(n: Expr, k: Expr, h: Expr, w: Expr) -> Expr:
        within, c = (k // channels, k % channels) if blocks_first else (k % block**2, k // block**2)
        return x[n, c, h * block + within // block, w * block + within % block]

    return te.compute((batch, channels * block**2, height // block, width // block), value, "space_to_depth")


@operator("Trilu")
def _triangle(call: Call) -> Tensor:
    x, upper = call[0], call.flag("upper")
    offset = call.scalar(1) if call.optional(1) else 0

    def value(*i: Expr) -> Expr:
        diagonal = (i[-1] - i[-2]).astype(DType.INT64)
        return te.select(diagonal >= offset if upper else diagonal <= offset, x[i], 0)

    return te.compute(x.shape, value, "triangle")


@operator("ReverseSequence")
def _reverse_sequence(call: Call) -> Tensor:
    return reverse_sequences(call[0], call[1], call.integer("time_axis"), call.integer("batch_axis"))


define(
    Expand=lambda call: movement.expand(call[0], call.sizes(1)),
    Tile=lambda call: movement.tile(call[0], call.sizes(1)),
    Concat=lambda call: call.joined(call.tensors, call.integer("axis")),
)
