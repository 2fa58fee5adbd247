"""Operators that only rearrange elements, or that make tensors from shapes."""

from collections.abc import Sequence
from math import prod

import numpy as np

from tilewright.errors import UserError
from tilewright.graph import MAX_ELEMENTS
from tilewright.graph.compound.computed import new_shape, range_length, run_between
from tilewright.graph.operators import broadcast_shape, dimension, movement, put, reshape, rounded_away, transpose
from tilewright.graph.operators.elementwise import elementwise, saturated
from tilewright.graph.operators.movement import Run
from tilewright.graph.symbolic import size_tensor
from tilewright.importers.branches import unit_dimensions
from tilewright.importers.tflite.call import Argument, Call, converts, define
from tilewright.tensor import (
    INDEX,
    DType,
    Expr,
    Size,
    Tensor,
    as_expr,
    greatest_of,
    least_of,
    require_at_least,
    require_same,
    room_for,
    symbols_in,
    te,
)


@converts("RESHAPE")
def _reshape(call: Call) -> Tensor:
    given = call.optional(1)
    if given and len(given.shape) == 1 and given.dtype.is_integer:
        shape: Sequence[int] = (
            call.integers(1) if call.is_settled(1) else new_shape(call, call[0], call[1], copies=False)
        )
    else:
        shape = call.option("new_shape", ()) or call.results[0].shape
    x = call[0]
    return reshape(x, () if list(shape) == [0] and x.size == 1 else shape)  # early files write a scalar as [0]


@converts("SQUEEZE")
def _squeeze(call: Call) -> Tensor:
    x = call[0]
    named = {dimension(axis, x.rank) for axis in call.option("squeeze_dims", ())}
    gone = named or unit_dimensions(call.builder, x.shape)
    return reshape(x, [extent for d, extent in enumerate(x.shape) if d not in gone])


@converts("EXPAND_DIMS")
def _expand_dims(call: Call) -> Tensor:
    x = call[0]
    axis = dimension(call.number(1), x.rank + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@converts("CONCATENATION")
def _concatenation(call: Call) -> Tensor:
    def on_output_scale(x: Argument) -> Tensor:
        """Only uint8 parts may differ in their quantisation."""
        source, output = x.encoding, call.output
        if x.dtype is not DType.UINT8 or not (source.is_quantized and output.is_quantized):
            return x.tensor
        if (source.scale, source.zero_point) == (output.scale, output.zero_point):
            return x.tensor
        factor = float(np.float32(source.scale) * (1 / np.float32(output.scale)))
        products = elementwise(lambda v: v.astype(DType.FLOAT32) * factor - source.zero_point * factor, x.tensor)
        return elementwise(lambda v: saturated(rounded_away(v, -512, 512) + output.zero_point, x.dtype), products)

    return movement.concatenate([on_output_scale(x) for x in call.inputs()], call.option("axis"))


@converts("PACK")
def _pack(call: Call) -> Tensor:
    if not all(require_same(x.shape, call[0].shape) for x in call.inputs()):
        raise UserError("its inputs differ in shape")
    return movement.stack([x.tensor for x in call.inputs()], call.option("axis"))


@converts("UNPACK")
def _unpack(call: Call) -> list[Tensor]:
    x = call[0]
    axis = dimension(call.option("axis"), x.rank)
    return [reshape(part, put(x.shape, axis)) for part in movement.split(x, axis, [1] * len(call.results))]


@converts("SPLIT")
def _split(call: Call) -> list[Tensor]:
    x, count = call[1], len(call.results)
    axis = dimension(call.number(0), x.rank)
    return movement.split(x, axis, [x.shape[axis] // count] * count)


@converts("SPLIT_V")
def _split_v(call: Call) -> list[Tensor]:
    x, axis = call[0], dimension(call.number(2), call[0].rank)
    sizes = call.sizes(1, len(call.results), x.shape[axis])
    return movement.split(x, axis, [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes])


@converts("SLICE")
def _slice(call: Call) -> Tensor:
    x = call[0]

    def run(start: int | Expr, size: int | Expr, extent: int) -> Run:
        first = call.inner_size("start", start, extent, 0) if isinstance(start, Expr) else start
        if isinstance(size, Expr):
            return Run(call.found_size(te.select(size.equal(-1), extent - first, size), extent), first)
        return Run(greatest_of(extent - first if size == -1 else size, 0), first)

    return movement.take(x, list(map(run, call.operands(1, x.rank), call.operands(2, x.rank), x.shape)))


@converts("STRIDED_SLICE")
def _strided_slice(call: Call) -> Tensor:
    x, starts = call[0], call.operands(1)
    stops, steps = call.operands(2, len(starts)), call.integers(3, len(starts))

    def masked(name: str, k: int) -> bool:
        return bool(call.option(f"{name}_mask") >> k & 1)

    indexed = sum(not masked("ellipsis", k) and not masked("new_axis", k) for k in range(len(starts)))
    if indexed > x.rank or 0 in steps:
        raise UserError(f"its slices, with strides {steps}, do not fit the shape {list(x.shape)}")
    ranges: list[Run] = []
    shape: list[int] = []
    skipped = x.rank - indexed
    for k, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        if masked("ellipsis", k):
            whole, skipped = x.shape[len(ranges) : len(ranges) + skipped], 0
            ranges += map(Run, whole)
            shape += whole
        elif masked("new_axis", k):
            shape.append(1)
        else:
            extent = x.shape[len(ranges)]
            if call.option("offset"):
                stop += start
            ends = (-MAX_ELEMENTS - 1, MAX_ELEMENTS)[:: 1 if step > 0 else -1]
            first, stop = ends[0] if masked("begin", k) else start, ends[1] if masked("end", k) else stop
            if not masked("shrink_axis", k):
                picked = run_between(call, extent, first, stop, int(step), lenient=False)
                shape.append(picked.length)
            elif masked("begin", k):
                picked = Run(1)
            elif isinstance(start, Expr):
                picked = Run(1, call.inner_size("start", te.select(start < 0, start + extent, start), extent, 0))
            else:
                picked = Run(1, start + extent * least_of(greatest_of(-start, 0), 1))
            ranges.append(picked)
    rest = x.shape[len(ranges) :]
    return reshape(movement.take(x, [*ranges, *map(Run, rest)]), [*shape, *rest])


@converts("REVERSE_V2")
def _reverse(call: Call) -> Tensor:
    x = call[0]
    axes = {dimension(axis, x.rank) for axis in call.integers(1)}
    return movement.take(x, [Run(n, n - 1, -1) if d in axes else Run(n) for d, n in enumerate(x.shape)])


def _amounts(call: Call, position: int, dimensions: int) -> tuple[list[int], list[int]]:
    """What is added or removed before and after each dimension."""
    amounts = call.sizes(position, 2 * dimensions)
    if not all(require_at_least(amount, 0) and room_for(amount) < 2**31 for amount in amounts):
        raise UserError(f"the amounts {amounts} are out of range")
    return amounts[::2], amounts[1::2]


@converts("PAD", "PADV2", "MIRROR_PAD")
def _pad(call: Call) -> Tensor:
    x, (before, after) = call[0], _amounts(call, 1, call[0].rank)
    if call.op_type == "MIRROR_PAD":
        return movement.pad_from_data(x, before, after, "symmetric" if call.option("mode") else "reflect")
    return movement.pad(x, before, after, call.scalar(2) if call.optional(2) else call.output.zero_point)


@converts("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _depth_and_space(call: Call) -> Tensor:
    x, block = call.input(0, (None,) * 4).tensor, max(call.option("block_size"), 1)
    n, h, w, c = x.shape
    if call.op_type == "DEPTH_TO_SPACE":
        blocks, shape = (n, h, w, block, block, c // block**2), (n, h * block, w * block, -1)
    else:
        blocks, shape = (n, h // block, block, w // block, block, c), (n, h // block, w // block, -1)
    return reshape(transpose(reshape(x, blocks), (0, 1, 3, 2, 4, 5)), shape)


def _blocks(call: Call) -> tuple[Tensor, list[int]]:
    x, blocks = call[0], call.integers(1)
    if x.rank != len(blocks) + 2 or min(blocks, default=0) < 1:
        raise UserError(f"blocks of {blocks} do not fit the shape {list(x.shape)}")
    return x, blocks


@converts("SPACE_TO_BATCH_ND")
def _space_to_batch(call: Call) -> Tensor:
    x, blocks = _blocks(call)
    count, (before, after) = len(blocks), _amounts(call, 2, len(blocks))
    x = movement.pad(x, (0, *before, 0), (0, *after, 0), call.output.zero_point)
    extents = [extent // block for extent, block in zip(x.shape[1:-1], blocks, strict=True)]
    split = reshape(x, (x.shape[0], *(n for pair in zip(extents, blocks, strict=True) for n in pair), x.shape[-1]))
    order = (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2))
    return reshape(transpose(split, order), (-1, *extents, x.shape[-1]))


@converts("BATCH_TO_SPACE_ND")
def _batch_to_space(call: Call) -> Tensor:
    x, blocks = _blocks(call)
    count, (before, after) = len(blocks), _amounts(call, 2, len(blocks))
    split = reshape(x, (*blocks, x.shape[0] // prod(blocks), *x.shape[1:]))
    order = (count, *(d for k in range(count) for d in (count + 1 + k, k)), 2 * count + 1)
    extents = [extent * block for extent, block in zip(x.shape[1:-1], blocks, strict=True)]
    whole = reshape(transpose(split, order), (-1, *extents, x.shape[-1]))
    kept = [Run(greatest_of(n - last - first, 0), first) for first, n, last in zip(before, extents, after, strict=True)]
    return movement.take(whole, [Run(whole.shape[0]), *kept, Run(x.shape[-1])])


def _numbers(call: Call, numbers: int | Sequence[int]) -> Tensor:
    if symbols_in(np.array(numbers, object).flat):
        return size_tensor(numbers, call.output.dtype)
    return call.table(np.array(numbers).astype(call.output.dtype.numpy))


@converts("RANGE")
def _range(call: Call) -> Tensor:
    count = _range_length(call)
    return te.compute([count], lambda i: call.scalar(0) + i.astype(call.output.dtype) * call.scalar(2), "range")


def _range_length(call: Call) -> int:
    if not all(map(call.is_settled, range(3))):
        return range_length(call, [reshape(call[k], ()) if call[k].size != 1 else call[k] for k in range(3)])
    given = (call.builder.formulas(call[k]) for k in range(3))
    start, stop, step = ((call.constant(k, 1) if x is None or x.size != 1 else x).item() for k, x in enumerate(given))
    if any(isinstance(x, Size | Expr) for x in (start, stop, step)):
        if not (dtype := call.output.dtype).is_float:
            return call.builder.steps_between(call.name, start, stop, step, dtype)
        steps = te.ceil((as_expr(stop, dtype) - as_expr(start, dtype)) / as_expr(step, dtype))
        return call.builder.size_from_formula(call.name, steps.astype(INDEX))
    if not step or not 0 <= (stop - start) / step < 2**31:
        raise UserError(f"steps of {step:g} do not lead from {start:g} to {stop:g}")
    real = np.float32 if call.output.dtype.is_float else np.float64
    return int(np.ceil((real(stop) - real(start)) / real(step)))


define(
    TRANSPOSE=lambda call: transpose(call[0], call.integers(1)),
    TILE=lambda call: movement.tile(call[0], call.sizes(1, call[0].rank)),
    BROADCAST_TO=lambda call: movement.expand(call[0], call.sizes(1)),
    SHAPE=lambda call: _numbers(call, call[0].shape),
    RANK=lambda call: _numbers(call, call[0].rank),
    BROADCAST_ARGS=lambda call: _numbers(call, broadcast_shape(call.integers(0), call.integers(1))),
    FILL=lambda call: te.compute(call.sizes(0), lambda *_: call.scalar(1), "fill"),
    ZEROS_LIKE=lambda call: movement.filled(call[0].shape, 0, call.output.dtype),
)
