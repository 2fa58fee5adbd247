"""A constant as a kernel that makes it from others, in one pass and with no scratch memory.

    packed[j.0, r, j.1] = filters[r, j.0*16 + j.1]    filters[r, j] = sum(g[t] * w[j, r, t])
    ->  packed[j.0, r, j.1] = sum(g[t] * stored_w[j.0, r, t, j.1])

Its inputs are flat, and each holds its source as it is stored, packed or not.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.graph.model import Recipe
from tilewright.graph.operators import flatten, unflatten
from tilewright.lowering.packing import Packing
from tilewright.memory.program import Constant
from tilewright.rules.draft import Chooser, Draft
from tilewright.schedule import Annotation, Schedule, Site, State
from tilewright.schedule.steps import ComputeInline
from tilewright.targets import Target
from tilewright.tensor import (
    Axis,
    Dag,
    DType,
    Expr,
    Load,
    Reduce,
    Tensor,
    Workload,
    as_expr,
    depth_of,
    producers,
    rewrite,
    substitute,
    te,
)

_BITS = {1: DType.UINT8, 2: DType.UINT16, 4: DType.INT32, 8: DType.INT64}
_MOST_UNROLLED = 32


def from_sources(constant: Constant, source_bytes: Sequence[int], recipes: Mapping[str, Recipe]) -> Dag | None:
    """Computes it, unpacked, from `sources_of` it. None if that cannot be done in one pass."""
    if constant.recipe:
        dag = Workload(constant.recipe).dag
    else:
        packing, folded = constant.packing, recipes.get(constant.sources[0])
        width = constant.bytes // packing.size if packing else folded.result.dtype.bytes if folded else 1
        given = te.placeholder((source_bytes[0] // width,), _BITS[width])
        dag = Dag((given,), (te.compute(given.shape, lambda i: given[i]),))
    inputs, arguments = list[Tensor](), list[Tensor]()
    for tensor, digest in zip(dag.inputs, constant.sources, strict=True):
        if (recipe := recipes.get(digest)) is None:
            inputs.append(tensor)
            arguments.append(tensor)
        elif recipe.result.dtype.bytes == tensor.dtype.bytes:
            own = [te.placeholder(source.shape, source.dtype) for source in recipe.sources]
            inputs += own
            arguments.append(_viewed(recipe.workload.dag.called_on(own)[0], recipe.result.dtype, tensor))
        else:
            return None
    dag = Dag(tuple(inputs), dag.called_on(arguments))
    return dag if _in_one_pass(dag) else None


def _viewed(source: Tensor, stored: DType, like: Tensor) -> Tensor:
    def element(*index: Axis) -> Expr:
        value = source[unflatten(flatten(index, like.shape), source.shape)].astype(stored)
        if stored is like.dtype:
            return value
        bits = value.astype(DType.UINT8) if stored is DType.BOOL else value  # A truth is a byte only in memory.
        return bits.bitcast(DType.UINT8).astype(DType.BOOL) if like.dtype is DType.BOOL else bits.bitcast(like.dtype)

    return te.compute(like.shape, element)


def _after_sums(dag: Dag) -> set[Tensor]:
    """The reductions, and all that reads them."""
    found: set[Tensor] = set()
    for stage in dag.stages:
        if not isinstance(stage.body, Expr) or not found.isdisjoint(producers(stage)):
            found.add(stage)
    return found


def _in_one_pass(dag: Dag) -> bool:
    late, shape = _after_sums(dag), dag.outputs[0].shape
    return all(
        stage.shape == shape
        and len(stage.dtypes) == 1
        and isinstance(stage.body, Expr | Reduce)
        and all(isinstance(stage.body, Expr) and x.indices == stage.axes for x in stage.loads() if x.tensor in late)
        for stage in late
    )


def can_unpack(packing: Packing, size: int) -> bool:
    """Whether `_place_in` finds each of a constant's `size` elements."""
    for stride, extent in sorted(zip(packing.strides, packing.shape, strict=True), reverse=True):
        if stride < 1 or size > stride * extent:
            return False
        size = stride
    return size == 1 and packing.start == 0


def _place_in(packing: Packing, position: Expr) -> Expr:
    digits = {}
    for d in sorted(range(len(packing.shape)), key=lambda d: (packing.strides[d], packing.shape[d]), reverse=True):
        digits[d], position = position // packing.strides[d], position % packing.strides[d]
    return flatten([digits[d] for d in sorted(digits)], packing.shape)


def maker(dag: Dag, packing: Packing | None, stored: Sequence[Packing | None], target: Target) -> Workload:
    """Of a DAG `from_sources`. `stored` has the packing of each input."""
    flat = [te.placeholder(((own or x).size,), x.dtype) for x, own in zip(dag.inputs, stored, strict=True)]
    dag = Dag(tuple(flat), dag.called_on(list(map(_unpacked, dag.inputs, flat, stored))))
    (result,), late = dag.outputs, _after_sums(dag)
    packing = packing or Packing((result.size,), (1,), 0)
    loops = _loops(packing, result, target.lanes(4))
    shape, moved = [extent for extent, _ in loops], dict[Tensor, Tensor]()

    def position(index: Sequence[Axis]) -> Expr:
        return sum((axis * stride for axis, (_, stride) in zip(index, loops, strict=True)), as_expr(packing.start))

    def element(tensor: Tensor, index: Sequence[Axis]) -> Expr | Reduce:
        places = map(as_expr, unflatten(position(index) % result.size, result.shape))
        values = rewrite(
            substitute(tensor.expressions(), dict(zip(tensor.axes, places, strict=True))),
            lambda node: moved[node.tensor][index] if isinstance(node, Load) and node.tensor in moved else node,
        )
        return replace(tensor.body, values=values) if isinstance(tensor.body, Reduce) else values[0]

    for stage in (stage for stage in dag.stages if stage in late or stage is result):
        moved[stage] = te.compute(shape, lambda *index, own=stage: element(own, index))

    def packed(*index: Axis) -> Expr:
        return te.select((position(index) >= 0) & (position(index) < result.size), moved[result][index], 0)

    return Workload.of(Dag(dag.inputs, (te.compute(shape, packed, "prepared"),)))


def _unpacked(like: Tensor, stored: Tensor, packing: Packing | None) -> Tensor:
    def element(*index: Axis) -> Expr:
        position = flatten(index, like.shape)
        return stored[_place_in(packing, position) if packing else position]

    return te.compute(like.shape, element)


def _loops(packing: Packing, source: Tensor, lanes: int) -> list[tuple[int, int]]:
    """The packing's extents and strides, cut where they pass to another of the source's axes, and into vectors."""
    loops, ends = list[tuple[int, int]](), [math.prod(source.shape[d:]) for d in range(1, source.rank)]
    for extent, stride in zip(packing.shape, packing.strides, strict=True):
        for end in ends:
            if 0 < stride < end < stride * extent and end % stride == 0 and stride * extent % end == 0:
                loops.append((stride * extent // end, end))
                extent = end // stride
        loops.append((extent, stride))
    extent, stride = loops.pop() if loops else (1, 1)
    width = math.gcd(extent, lanes)
    return [*loops, (extent // width, stride * width), (width, stride)]


def making_schedule(workload: Workload, target: Target, threads: int) -> Schedule:
    draft, (result,) = Draft(State.of(workload.dag), target, Chooser({})), workload.dag.outputs
    *outer, lanes = (axis.name for axis in result.axes)
    for stage in reversed(workload.dag.stages[:-1]):
        if isinstance(stage.body, Expr):
            draft.apply(ComputeInline(stage.name))
            continue
        taps = [axis.name for axis in stage.reduce_axes]
        rolled, unrolled = (taps, []) if depth_of(stage) > _MOST_UNROLLED else ([], taps)
        draft.attach([stage.name], Site(result.name, outer[-1]))
        draft.write_out(stage.name, rolled, [*unrolled, lanes], vectorize_last=True)
    draft.annotate(result.name, lanes, Annotation.VECTORIZE)
    if threads > 1:
        draft.annotate(result.name, outer[0], Annotation.PARALLEL)
    return Schedule(steps=draft.state.steps)
