"""The rule that inlines each stage unless that would repeat its work, or part a reduction from its consumer."""

from collections.abc import Sequence
from functools import lru_cache

from tilewright.rules.draft import Draft
from tilewright.schedule import AffineForms, State, bodies, reads_of
from tilewright.schedule.steps import ComputeInline
from tilewright.tensor import Axis, DType, Expr, Load, Op, Opcode, Tensor, is_heavy, operations, points, walk
from tilewright.tensor.dag import taps_of

_MOST_LOADS = 16
_DEEPEST_DIVISION = 4
_REUSE_TO_COPY, _REUSE_TO_COPY_IMAGE = 30, 100
"""The reads of each element that repay a padded copy. An image is large, and comes from far away."""
MOST_COLOURS = 4


def inline_stages(draft: Draft, left_alone: frozenset[str]) -> None:
    """Padding is the one open question: a padded copy costs a pass, and tests at the borders cost code."""
    traits, copied = draft.target.backend, set[str]()
    has_room_for_cases = traits.has_caches and not traits.loads_first and draft.widest_state is None
    for name, reuse in _paddings(draft.state, left_alone):
        is_image = has_room_for_cases and _is_image(draft.state, name)
        if draft.choose.flag((name, "copied"), reuse > (_REUSE_TO_COPY_IMAGE if is_image else _REUSE_TO_COPY)):
            copied.add(name)
    draft.state = inlined(draft.state, left_alone | copied)


@lru_cache(maxsize=1024)
def picked_axes(tensor: Tensor) -> frozenset[Axis]:
    """The axes that choose between formulas, as in a small fixed transform. Their loops must be unrolled."""
    picks = {node.args[0] for node in walk(tensor.expressions()) if isinstance(node, Op) and node.code is Opcode.PICK}
    return frozenset(axis for axis in tensor.axes if axis in picks and axis.extent <= 16)


def same_element(reader: Tensor, load: Load) -> dict[str, str] | None:
    """If the load reads one element for each of the reader's, the source's axis for each of the reader's long ones."""
    forms, pairs = AffineForms({}), {}
    for index, axis in zip(map(forms, load.indices), load.tensor.axes, strict=True):
        if axis.extent > 1:
            if index is None or index.const or list(index.terms.values()) != [1]:
                return None
            (own,) = index.terms
            if not isinstance(own, Axis) or own not in reader.axes or own.extent != axis.extent:
                return None
            pairs[own.name] = axis.name
    long = [sum(extent > 1 for extent in tensor.bounds) for tensor in (reader, load.tensor)]
    return pairs if long == [len(pairs), len(pairs)] else None


@lru_cache(maxsize=256)
def _paddings(state: State, fixed: frozenset[str]) -> list[tuple[str, float]]:
    """Each guarded or mirrored copy that a window reads, and how often each of its elements is read."""
    after, found = inlined(state, fixed), []
    for stage in state.stages:
        body = stage.tensor.body
        guarded = isinstance(body, Op) and body.code is Opcode.SELECT
        mirrored = isinstance(body, Load) and None in map(AffineForms({}), body.indices)
        if after[stage.name].inlined and (guarded or mirrored):
            readers = [after[name].tensor for name in after.readers[stage.name]]
            if stage.name not in fixed and any(map(is_heavy, readers)):
                found.append((stage.name, sum(map(points, readers)) / max(stage.tensor.size, 1)))
    return found


def _is_image(state: State, name: str) -> bool:
    """Whether it pads an input of floats with a constant, and a convolution reads it for its few colours."""
    tensor, readers = state[name].tensor, (state[x].tensor for x in state.readers[name])
    is_input = all(state[x].is_placeholder for x in state[name].sources)
    summed = (x for reader in readers for x in reader.reduce_axes if x not in taps_of(reader))
    has_colours = any(1 < axis.extent <= MOST_COLOURS and axis.extent in tensor.shape for axis in summed)
    return is_input and has_colours and isinstance(tensor.body, Op) and tensor.dtype is DType.FLOAT32


@lru_cache(maxsize=256)
def inlined(state: State, kept: frozenset[str]) -> State:
    after_heavy: set[str] = set()
    for stage in state.stages:
        sources = [x for x in stage.sources if x in after_heavy and len(state.readers[x]) == 1]  # others are stored
        if is_heavy(stage.tensor) or (isinstance(stage.tensor.body, Expr) and sources):
            after_heavy.add(stage.name)
    for stage in reversed(state.stages):
        movable = isinstance(stage.tensor.body, Expr) and stage.has_loops and not state.is_output(stage.name)
        if movable and stage.name not in kept and _pays(state, stage.tensor, stage.name in after_heavy):
            state = state.apply(ComputeInline(stage.name))
    return state


def _pays(state: State, tensor: Tensor, after_heavy: bool) -> bool:
    if picked_axes(tensor) and tensor.loads():
        return False
    reads = reads_of(state, tensor.name)
    converts = any(load.dtype is not tensor.dtype for load in tensor.loads())
    reused = sum(points(reader) for reader, _ in reads) > tensor.size
    each_step = any(state.scan_around(reader.name) != state.scan_around(tensor.name) for reader, _ in reads)
    if (reused or each_step) and any(isinstance(x, Op) and x.code is Opcode.CHECKED for x in walk(tensor.loads())):
        return False  # it would gather the same elements again and again
    if len(reads) > 1 and _gathers_from_join(tensor):
        return False
    if operations(tensor) == 0 and not (reused and converts):
        return not _swells(state, tensor, [load for _, load in reads])
    if len(reads) != 1 or reused:
        return False
    reader, load = reads[0]
    return not after_heavy or (isinstance(reader.body, Expr) and same_element(reader, load) is not None)


def _gathers_from_join(tensor: Tensor) -> bool:
    """Whether it only copies from a join of reshaped or transposed tensors, whose elements are dear to find twice."""
    while isinstance(tensor.body, Load):
        tensor = tensor.body.tensor
    is_join = isinstance(tensor.body, Op) and len(tensor.loads()) > 1 and operations(tensor) == 0
    return is_join and any(isinstance(x.tensor.body, Load) for x in tensor.loads())


def _swells(state: State, copy: Tensor, reads: Sequence[Load]) -> bool:
    """Whether the copy makes its readers too large: joins of joins, and reshapes of reshapes, grow exponentially."""
    if (parts := len(copy.loads())) > 1:
        readers = map(bodies(state).__getitem__, state.readers[copy.name])
        return max(len(body.loads) for body in readers) + len(reads) * (parts - 1) > _MOST_LOADS
    return _division_depth(reads) >= _DEEPEST_DIVISION and _division_depth(copy.loads()) > 0


def _division_depth(loads: Sequence[Load]) -> int:
    depths: dict[Expr, int] = {}
    for node in walk(loads):
        divides = isinstance(node, Op) and node.code in (Opcode.FLOORDIV, Opcode.FLOORMOD)
        depths[node] = divides + max((depths[child] for child in node.children()), default=0)
    return max(depths.values(), default=0)
