"""Proves of loop IR that its accesses are in bounds, and that nothing is read before it is written.

Tests run this on every program. It runs no nest whole: loops that no condition ties together are counted apart, and of
a buffer's many lifetimes only those that differ are looked at. A checked index takes every value that its check allows.
An index that data decides in another way, such as through a table or a clip, is passed over.
Where sizes vary, all this is proved at several choices of them.
"""

import functools
import itertools
import math
import operator
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import NoReturn

import numpy as np

from tilewright.lowering.accesses import NEVER, Access, accesses_in, values_of
from tilewright.lowering.editing import axes_used
from tilewright.lowering.fixing import function_at, telling_sizes
from tilewright.lowering.ir import Block, Buffer, For, Function, Holds, Index, Read, Store
from tilewright.lowering.printing import loop_expression_text
from tilewright.schedule import Affine, Annotation, Parameter, Quotient, Remainder, atom_axes
from tilewright.tensor import INDEX, Array, Axis, Const, DType, Expr, Load, Op, Opcode, Partial, SizeOf, rewrite, walk
from tilewright.tensor.intervals import Span, spans_of

ENABLED = bool(os.environ.get("TILEWRIGHT_VERIFY"))
MOST_POINTS = 1 << 22
"""Beyond this, only the ends of long loops are looked at, and the order of a larger buffer's accesses is not."""


class BrokenProgram(Exception):
    """A fault of the pass that the message names."""


def verified(
    function: Function, after: Callable[..., object], shared: Iterable[Buffer] = (), careless: Iterable[str] = ()
) -> Function:
    """On a GPU, a block's threads have `shared` in common, and `careless` stages may sum what they never store."""
    common, excused = frozenset(shared), frozenset(careless)
    calls = _calls(function.parameters, function.body, (*function.sizes,), function.margins) if ENABLED else {}
    for where, call in calls.items():
        try:
            lives = _checked_lives(call.parameters, call.body, common, excused)
            _check_places(function, [life for life in lives if life[0].place.buffer in function.places])
        except BrokenProgram as fault:
            raise BrokenProgram(f"after {after.__name__}{where}, {fault}") from None
    return function


def verify_last(checks: Sequence[Callable[[], Function]]) -> None:
    """There is one for each pass. What a pass breaks stays broken, so the earlier ones only serve to name it."""
    try:
        for check in checks[-1:]:
            check()
    except BrokenProgram:
        for check in checks:
            check()
        raise


@functools.lru_cache(maxsize=1)  # Many passes change nothing.
def _calls(
    parameters: tuple[Buffer, ...], body: Block, sizes: Sequence[Parameter], margins: tuple[int, ...]
) -> dict[str, Function]:
    """By the words that say which sizes each has."""
    function = Function(parameters, body, sizes={x: SizeOf(x.size) for x in sizes}, margins=margins)
    choices = {" and ".join(f"{x} = {n}" for x, n in values.items()): values for values in telling_sizes(function)}
    return {f", with {words}": function_at(function, x) for words, x in choices.items() if x} or {"": function}


@functools.lru_cache(maxsize=8)
@np.errstate(all="ignore")
def _checked_lives(
    parameters: Sequence[Buffer], body: Block, shared: Set[Buffer], careless: Set[str]
) -> list[list[Access]]:
    """The accesses to each parameter, and to each buffer of each allocation."""
    lives: dict[object, list[Access]] = {}
    for access in accesses_in(body):
        _check_form(access, parameters)
        lives.setdefault((access.place.buffer, access.allocation), []).append(access)
    for access in itertools.chain(*lives.values()):
        _check_bounds(access)
    for life in lives.values():
        if (buffer := life[0].place.buffer).role not in ("input", "constant") and not buffer.is_in_place:
            outer = [x for x in _around(life) if not (buffer in shared and x.annotation.is_thread)]
            _check_order(buffer, life, outer, careless)
    for buffer in parameters:
        if buffer.role == "output" and buffer.size and (buffer, None) not in lives:
            raise BrokenProgram(f"the output {buffer.name} is never written")
    return list(lives.values())


def _around(life: Sequence[Access]) -> list[For]:
    """The loops around the allocation."""
    return [loop for loop, _ in life[0].loops[: life[0].allocation[1]]] if life[0].allocation else []


def _refuse(access: Access, fault: str) -> NoReturn:
    verb = "writes" if access.writes else "reads"
    raise BrokenProgram(f"{access.store.stage} {verb} {loop_expression_text([access.place])}, {fault}")


def _check_form(access: Access, parameters: Sequence[Buffer]) -> None:
    store, buffer, bound = access.store, access.place.buffer, {loop.var for loop, _ in access.loops}
    if access.allocation is None and buffer not in parameters:
        _refuse(access, "which is not allocated there")
    if not access.writes:
        return
    if buffer.role in ("input", "constant"):
        _refuse(access, "which is read-only")
    if store.values[store.targets.index(access.place)].dtype is not buffer.dtype:
        _refuse(access, f"with a value that is no {buffer.dtype}")
    if len(bound) < len(access.loops) or any(not 0 <= x.start < x.stop <= x.var.extent for x, _ in access.loops):
        _refuse(access, "in a loop that is empty, leaves its variable's range, or repeats another's")
    for axis in (access.axes | axes_used(store.nodes)) - bound:
        _refuse(access, f"where {axis.name} is out of scope")
    if any(isinstance(node, Axis | Load | Partial) for node in store.nodes):
        _refuse(access, "with a value that is not loop IR")


def _check_bounds(access: Access) -> None:
    place, size = access.place, access.place.buffer.size
    if place.dynamic is None and 0 <= place.offset.bounds[0] <= place.offset.bounds[1] < size:
        return
    if any(map(_is_unchecked, place.children())):
        _refuse(access, "whose index comes from an input, unchecked")
    access, parts = _in_parts(access)
    low = high = 0
    for axes, group in _independent(parts):
        element, made = np.broadcast_arrays(*_evaluated(group, _grid([loop for loop, _ in access.loops], axes)))
        if not made.any():
            return
        low, high = low + element[made].min(), high + element[made].max()
    if low < 0 or high >= size:
        _refuse(access, f"which reaches element {low if low < 0 else high} of {size}")


def _is_unchecked(index: Expr) -> bool:
    if isinstance(index, Op) and index.code in (Opcode.ADD, Opcode.SUB, Opcode.MUL, Opcode.CAST):
        return any(map(_is_unchecked, index.args))
    return isinstance(index, Read) and index.buffer.role == "input" and index.dtype.bytes > 2


def _check_order(buffer: Buffer, life: Sequence[Access], outer: Sequence[For], careless: Set[str]) -> None:
    """`first` has a row for each lifetime, with the time at which each element is first written."""
    parts = dict(_in_parts(x) for x in life if not (x.writes and x.place.children()))
    inner = {x: _axes(parts[x]).difference(loop.var for loop in outer) for x in parts}
    points = {x: math.prod(y.trips for y, _ in x.loops if y.var in inner[x]) for x in parts}
    if not (room := MOST_POINTS // max(buffer.size, 1, *(points[x] for x in parts if x.writes))):
        return
    count, lifetimes = _lifetimes([y for x in parts for y in parts[x]], outer, room)
    first, done = np.full((count, buffer.size), NEVER), NEVER
    for access in sorted(parts, key=lambda access: not access.writes):
        sums = {buffer.role, access.store.targets[0].buffer.role} & {"accumulator", "partial"}
        is_excused = not access.writes and sums and access.store.stage in careless
        if done < access.time or is_excused or points[access] * count > 8 * MOST_POINTS:
            continue
        values, time = access.moments(inner[access], -1, extreme=True, threaded=True)
        element, made = _evaluated(parts[access], values | lifetimes)
        cell = element + buffer.size * np.arange(count)
        if access.writes:
            cell, time, made = np.broadcast_arrays(cell, -time, made)
            np.minimum.at(first.reshape(-1), cell[made], time[made])
            done = first.max(initial=0)
        elif made.any() and (early := made & (first.take(cell, mode="clip") > -time)).any():
            _refuse(access, f"whose element {np.broadcast_to(element, early.shape)[early][0]} is not written by then")
    if buffer.role == "output" and buffer.size and done == NEVER:
        raise BrokenProgram(f"element {first.argmax()} of the output {buffer.name} is never written")


def _lifetimes(parts: Sequence[Expr], outer: Sequence[For], room: int) -> tuple[int, dict[Axis, Array]]:
    """One iteration of the loops around a buffer for each way in which they move its accesses and conditions."""
    fixed = {loop.var for loop in outer}
    limits: dict[Expr, tuple[float, float]] = {}

    def add(form: Affine, *, is_condition: bool) -> None:
        moved = Affine({atom: n for atom, n in form.terms.items() if atom_axes(atom) <= fixed})
        low, high = (form - moved).bounds
        if moved.terms:  # Beyond its limits, a condition is always true or always false.
            limits[Index(moved)] = (-high - 1, -low) if is_condition else (-NEVER, NEVER)
        for atom in form.terms.keys() - moved.terms.keys():
            if isinstance(atom, Quotient | Remainder):
                add(atom.inner, is_condition=False)

    for form, is_condition in dict.fromkeys((x.affine, isinstance(x, Holds)) for x in _forms(parts)):
        add(form, is_condition=is_condition)
    count, chosen = 1, dict[Axis, Array]()
    for axes, group in _independent(limits):
        grid = _grid(outer, axes)
        key = np.zeros(np.broadcast_shapes(*(x.shape for x in grid.values())), np.int64)
        for part in _forms(group):
            key = key * 1_000_003 + values_of(part.affine, grid).clip(*limits[part])
        kinds = np.sort(np.unique(key, return_index=True)[1])
        kinds = kinds[_ends(0, len(kinds), min(len(kinds), room // count))]
        chosen = {axis: x.repeat(len(kinds)) for axis, x in chosen.items()}
        chosen |= {axis: np.tile(np.broadcast_to(x, key.shape).flat[kinds], count) for axis, x in grid.items()}
        count *= len(kinds)
    return count, chosen


def _check_places(function: Function, lives: Sequence[Sequence[Access]]) -> None:
    def period(life: Sequence[Access], common: int) -> tuple[int, int]:
        ends = (x.time + sum((y.trips - 1) * ticks for y, ticks in x.loops[common:]) for x in life)
        return life[0].time, max(ends)

    for life in lives:
        place = function.places[buffer := life[0].place.buffer]
        if place.offset + buffer.bytes > (function.scratch_bytes, function.thread_scratch_bytes)[place.per_thread]:
            _refuse(life[0], "which lies beyond the scratch memory")
        if not place.per_thread and any(x.annotation is Annotation.PARALLEL for x in _around(life)):
            _refuse(life[0], "in scratch memory that other threads use too")
    for one, other in itertools.combinations(lives, 2):
        a, b = one[0].place.buffer, other[0].place.buffer
        p, q = function.places[a], function.places[b]
        if a is not b and p.per_thread == q.per_thread and -b.bytes < q.offset - p.offset < a.bytes:
            common = sum(map(operator.is_, _around(one), _around(other)))
            (start, end), (other_start, other_end) = period(one, common), period(other, common)
            if start <= other_end and other_start <= end:
                _refuse(other[0], f"in scratch memory that {a.name} still holds")


def _in_parts(access: Access) -> tuple[Access, list[Expr]]:
    """The terms of its index, and the conditions for it. Each checked index becomes one more loop around it."""
    place, loops = access.place, dict[str, For]()

    def rule(node: Expr) -> Expr:
        match node:
            case Op(Opcode.CHECKED, (_, Const(extent))):
                var = Axis(loop_expression_text([node]), max(int(extent), 1))
                loop = loops.setdefault(var.name, For(var, 0, var.extent, Annotation.NONE, (), "", ""))
                return Index(Affine.of(loop.var))
        return node

    others = rewrite([*place.children(), *(() if access.writes else _guards(access.store)[place])], rule)
    terms = [Affine(const=place.offset.const), *(Affine({atom: n}) for atom, n in place.offset.terms.items())]
    access = replace(access, loops=(*access.loops, *((loop, 0) for loop in loops.values())))
    return access, [*map(Index, terms), *map(Holds, access.conditions), *others]


@functools.lru_cache(maxsize=64)
def _guards(store: Store) -> Mapping[Expr, Sequence[Expr]]:
    """For each node, what the selects around it ask of the indices before it is evaluated."""
    ways: dict[Expr, list[tuple[Expr, ...]]] = defaultdict(list, {root: [()] for root in store.computed})
    found = {}
    for node in reversed(list(walk(store.computed))):
        common = found[node] = tuple(x for x in ways[node][0] if all(x in way for way in ways[node]))
        rests = [[x for x in way if x not in common] for way in ways[node]]
        if all(rests):
            found[node] += (functools.reduce(operator.or_, (functools.reduce(operator.and_, x) for x in rests)),)
        for number, child in enumerate(node.children()):
            chooses = number and isinstance(node, Op) and node.code is Opcode.SELECT
            ways[child].append((*found[node], *(_conjuncts(node.children()[0], number == 1) if chooses else ())))
    return found


def _conjuncts(condition: Expr, holding: bool) -> list[Expr]:
    if isinstance(condition, Op) and condition.code is (Opcode.AND if holding else Opcode.OR):
        return [x for part in condition.args for x in _conjuncts(part, holding)]
    about_indices = any(isinstance(node, Holds) or node.dtype is INDEX for node in walk([condition]))
    return [condition if holding else ~condition] if about_indices else []


def _forms(parts: Iterable[Expr]) -> Iterator[Index | Holds]:
    return (node for node in walk(parts) if isinstance(node, Index | Holds))


def _axes(parts: Iterable[Expr]) -> frozenset[Axis]:
    return frozenset[Axis]().union(*(node.affine.axes for node in _forms(parts)))


def _independent(parts: Iterable[Expr]) -> list[tuple[frozenset[Axis], list[Expr]]]:
    """The parts in groups that have no axis in common."""
    groups: list[tuple[frozenset[Axis], list[Expr]]] = []
    for part in parts:
        axes = _axes([part])
        tied = [group for group in groups if group[0] & axes]
        groups = [group for group in groups if not group[0] & axes]
        groups.append((axes.union(*(x for x, _ in tied)), [*(x for _, others in tied for x in others), part]))
    return groups


def _grid(loops: Sequence[For], axes: Set[Axis]) -> dict[Axis, Array]:
    counts = {loop: loop.trips for loop in loops if loop.var in axes}
    while math.prod(counts.values()) > MOST_POINTS:
        counts[max(counts, key=counts.__getitem__)] //= 2
    ranges = (_ends(loop.start, loop.stop, count) for loop, count in counts.items())
    return dict(zip((loop.var for loop in counts), np.ix_(*ranges), strict=True))


def _ends(start: int, stop: int, count: int) -> Array:
    return np.concatenate([np.arange(start, start + count // 2), np.arange(stop - (count + 1) // 2, stop)])


def _evaluated(parts: Sequence[Expr], grid: Mapping[Axis, Array]) -> tuple[Array, Array]:
    """At each point, the sum of the terms, and whether it is known and the conditions may hold.

    Most parts vary along few axes, so the small arrays are combined first.
    """
    leaves: dict[Expr, Span] = {}
    for node in _forms(parts):
        value = values_of(node.affine, grid)
        leaves[node] = (1 * (value >= 0) if isinstance(node, Holds) else value,) * 2
    spans = spans_of(parts, leaves, {})
    terms = [spans[x] for x in parts if x.dtype is not DType.BOOL]
    truths = [spans[x][1] for x in parts if x.dtype is DType.BOOL]
    truths += [np.equal(least, most) for least, most in terms if least is not most]
    total = sum(sorted((least for least, _ in terms), key=np.size))
    return np.asarray(total).astype(np.int64), functools.reduce(
        np.logical_and, sorted(truths, key=np.size), np.array(True)
    )
