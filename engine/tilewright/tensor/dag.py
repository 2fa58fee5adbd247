"""The compute DAG: tensors from a kernel's inputs to its outputs, and what each stage's formula tells of its work."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from tilewright.errors import UserError
from tilewright.tensor.expr import Axis, Const, Expr, Load, Op, Opcode, Reduce, Scan, Scatter, Tensor, rewrite, walk
from tilewright.tensor.sizes import Symbol, usual


@dataclass(frozen=True, eq=False)
class Dag:
    """`inputs` are placeholders, in the order of the kernel's arguments. `outputs` are computed, with one field."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """The inputs, then every other tensor after all that it reads."""
        order = dict.fromkeys(self.inputs)
        pending = [(tensor, False) for tensor in reversed(self.outputs)]
        while pending:
            tensor, ready = pending.pop()
            if ready:
                order[tensor] = None
            elif tensor not in order:
                if tensor.body is None:
                    raise UserError(f"the computation reads {tensor!r}, which is not among its inputs")
                pending.append((tensor, True))
                pending.extend((source, False) for source in reversed(producers(tensor)))
        return tuple(order)

    @cached_property
    def stages(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in self.tensors if tensor.is_computed)

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """Those of its sizes that vary. A kernel's DAG has an input for each, and a node's has none."""
        held = (tensor.symbol for tensor in self.inputs if tensor.symbol)
        return tuple(dict.fromkeys([*held, *(symbol for tensor in self.tensors for symbol in tensor.symbols)]))

    @cached_property
    def consumers(self) -> Mapping[Tensor, tuple[Tensor, ...]]:
        found: dict[Tensor, tuple[Tensor, ...]] = dict.fromkeys(self.tensors, ())
        for stage in self.stages:
            for source in producers(stage):
                found[source] += (stage,)
        return found

    @cached_property
    def within_scan(self) -> Mapping[Tensor, Tensor]:
        """For each tensor that changes from one step of a scan to the next, that scan."""
        found: dict[Tensor, Tensor] = {}
        for scan in self.stages:
            if isinstance(scan.body, Scan):
                found[scan.body.earlier] = scan
                for stage in self.stages[: self.stages.index(scan)]:
                    uses_step = any(node is scan.axes[0] for node in walk(stage.expressions()))
                    if uses_step or any(found.get(source) is scan for source in producers(stage)):
                        found.setdefault(stage, scan)
        return found

    def runs(self, stage: Tensor) -> int:
        """How often the whole stage is computed."""
        scan = self.within_scan.get(stage)
        return 1 if scan is None else scan.bounds[0] * self.runs(scan)

    @cached_property
    def flops(self) -> int:
        """Arithmetic operations on data, at the typical sizes. A multiply-add counts as two."""
        return sum(self.usual_points(stage) * operations(stage) for stage in self.stages)

    def usual_points(self, stage: Tensor) -> int:
        """How often the stage's innermost statement runs in a call at the typical sizes."""
        own, over = (math.prod(map(usual, part)) for part in (stage.shape, stage.lengths[stage.rank :]))
        count = over if stage.is_in_place else own + over if isinstance(stage.body, Scatter) else own * over
        scan = self.within_scan.get(stage)
        while scan is not None:
            count, scan = count * usual(scan.shape[0]), self.within_scan.get(scan)
        return count

    @cached_property
    def bytes(self) -> int:
        """The least memory traffic: each output written, and each input read as far as it is used."""
        reads = dict.fromkeys(self.inputs, 0)
        for stage in self.stages:
            for load in stage.loads():
                if load.tensor in reads:
                    reads[load.tensor] += self.usual_points(stage) * load.dtype.bytes
        written = (self.usual_points(t) * t.dtype.bytes if t.is_in_place else t.usual_bytes for t in self.outputs)
        return sum(min(t.usual_bytes, n) for t, n in reads.items()) + sum(written)

    def rebuilt(self, change: Callable[[Tensor, Tensor], Tensor]) -> "Dag":
        """Each tensor replaced by `change(original, updated)`, where `updated` already reads the replacements."""
        new: dict[Tensor, Tensor] = {}
        for tensor in self.tensors:
            new[tensor] = change(tensor, redirected(tensor, new))
        return Dag(tuple(new[t] for t in self.inputs), tuple(new[t] for t in self.outputs))

    def called_on(self, arguments: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The outputs, computed from other tensors in place of the inputs."""
        given = dict(zip(self.inputs, arguments, strict=True))
        return self.rebuilt(lambda original, updated: given.get(original, updated)).outputs


def producers(tensor: Tensor) -> list[Tensor]:
    """The tensors that `tensor` reads, each once."""
    if tensor.body is None:
        return []
    own = [tensor.body.earlier] if isinstance(tensor.body, Scan) else []
    return list(dict.fromkeys([*own, *(load.tensor for load in tensor.loads())]))


def redirected(tensor: Tensor, new: Mapping[Tensor, Tensor]) -> Tensor:
    """`tensor`, reading `new[source]` wherever it read `source`."""
    if all(new.get(source, source) is source for source in producers(tensor)):
        return tensor

    def redirect(node: Expr) -> Expr:
        if isinstance(node, Load) and new.get(node.tensor, node.tensor) is not node.tensor:
            return Load(new[node.tensor], node.indices, node.field, node.dtype)
        return node

    result = tensor.with_expressions(rewrite(tensor.expressions(), redirect))
    if isinstance(result.body, Scan):
        return replace(result, body=replace(result.body, earlier=new.get(result.body.earlier, result.body.earlier)))
    return result


def points(stage: Tensor) -> int:
    """How often the stage's innermost statement runs."""
    if isinstance(stage.body, Scatter):
        return stage.size * (not stage.is_in_place) + math.prod(axis.extent for axis in stage.body.axes)
    return stage.size * depth_of(stage)


def depth_of(stage: Tensor) -> int:
    """The terms that each of its elements combines."""
    return math.prod(axis.extent for axis in stage.reduce_axes)


def operations(stage: Tensor) -> int:
    """Operations on data at one point of the stage, leaving out arithmetic on indices."""
    count = len(stage.body.combine) if isinstance(stage.body, Reduce) else 0
    free = ("cast", "bitcast", "select", "pick", "checked")
    return count + sum(node.code not in free for node in on_data(walk(stage.expressions())))


def on_data(nodes: Iterable[Expr]) -> Iterator[Op]:
    """Of nodes that come children first, the operations that depend on a load."""
    data: set[Expr] = set()
    for node in nodes:
        if isinstance(node, Load):
            data.add(node)
        elif isinstance(node, Op) and not data.isdisjoint(node.args):
            data.add(node)
            yield node


def axes_in(expression: Expr) -> set[Axis]:
    return {node for node in walk([expression]) if isinstance(node, Axis)}


def sliding_axes(stage: Tensor) -> set[Axis]:
    """The spatial axes along which a window slides: those that share an index with a reducing axis."""
    indices = (axes_in(index) for load in stage.loads() for index in load.indices)
    return {axis for axes in indices if not axes.isdisjoint(stage.reduce_axes) for axis in axes if axis in stage.axes}


@lru_cache(maxsize=1024)
def tap_along(stage: Tensor, axis: Axis) -> Axis | None:
    """The reducing axis of a window of two or more that slides along this one."""
    indices = (axes_in(index) for load in stage.loads() for index in load.indices)
    return next((x for axes in indices if axis in axes for x in stage.reduce_axes if x in axes and x.extent > 1), None)


def taps_of(stage: Tensor) -> set[Axis]:
    """The reducing axes of its windows."""
    return {tap for axis in stage.axes if (tap := tap_along(stage, axis)) is not None}


def windows_overlap(stage: Tensor) -> bool:
    """Whether neighbouring windows share elements."""
    windows = ((load, axis, tap_along(stage, axis)) for load in stage.loads() for axis in stage.axes)
    return any(tap is not None and tap.extent > (course(x, axis) or (0, tap.extent))[1] for x, axis, tap in windows)


@lru_cache(maxsize=1024)
def is_heavy(stage: Tensor) -> bool:
    """Whether the stage is a reduction over a sliding window, or over several tensors, as a sum of products is."""
    if not isinstance(stage.body, Reduce):
        return False
    varying = {x.tensor for x in stage.loads() if axes_in(x).intersection(stage.reduce_axes)}
    return len(varying) > 1 or bool(sliding_axes(stage))


def is_constant(tensor: Tensor) -> bool:
    """Whether the tensor is a constant, or is computed from nothing else."""
    sources = producers(tensor)
    return tensor.constant or (bool(sources) and all(map(is_constant, sources)))


def course(load: Load, axis: Axis) -> tuple[int, int] | None:
    """The one dimension along which the axis moves the load, and by how much a step does."""
    moved = [d for d, index in enumerate(load.indices) if axis in axes_in(index)]
    summands = terms(load.indices[moved[0]]) if len(moved) == 1 else []
    if any(term is not axis and axis in axes_in(term) for term, _ in summands):
        return None
    step = sum(factor for term, factor in summands if term is axis)
    return (moved[0], step) if step > 0 else None


def terms(index: Expr) -> list[tuple[Expr, int]]:
    """The index as a sum of expressions, each with its factor."""
    match index:
        case Op(Opcode.ADD, (a, b)):
            return terms(a) + terms(b)
        case Op(Opcode.MUL, (a, Const(factor))):
            return [(term, n * int(factor)) for term, n in terms(a)]
    return [(index, 1)]


def plain_axis(index: Expr) -> Axis | None:
    """The axis that the index always equals."""
    match [(term, factor) for term, factor in terms(index) if not is_zero(term)]:
        case [(Axis() as axis, 1)]:
            return axis
    return None


def is_zero(term: Expr) -> bool:
    return (isinstance(term, Const) and term.value == 0) or (isinstance(term, Axis) and term.extent == 1)


def is_contiguous(load: Load, axis: Axis) -> bool:
    return course(load, axis) == (fastest_dimension(load.tensor), 1)


def fastest_dimension(tensor: Tensor) -> int | None:
    """The dimension whose neighbours are next to each other. A stage is stored along what it reads in order."""
    layout = tensor.storage
    last = next((d for d in reversed(layout.order) if tensor.bounds[d] > 1), None)
    if not tensor.loads() or tensor.layout:
        return last if layout.blocked is None else layout.blocked
    constants = [load for load in tensor.loads() if is_constant(load.tensor)]
    if is_heavy(tensor) and constants:
        axes = axes_in(constants[0])
    else:
        source = max(tensor.loads(), key=lambda load: load.tensor.size)
        fastest = fastest_dimension(source.tensor)
        axes = set() if fastest is None else axes_in(source.indices[fastest])
    return next((d for d in reversed(range(tensor.rank)) if tensor.axes[d] in axes and tensor.bounds[d] > 1), last)
