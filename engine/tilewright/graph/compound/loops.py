"""Loops whose number of iterations is not known while compiling.

A counted loop whose body is the same in each iteration becomes one scan. Any other is its body repeated up to a bound,
under one guard an iteration.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.errors import UnsupportedModel
from tilewright.graph.builder import Irregular
from tilewright.graph.compound.computed import element
from tilewright.graph.found import NEEDS_BOUND, NodeWriter, roomy
from tilewright.graph.limits import MAX_ITERATIONS, LimitExceeded
from tilewright.graph.model import Node
from tilewright.graph.operators.elementwise import elementwise
from tilewright.graph.operators.indexing import flatten
from tilewright.graph.operators.movement import filled, pad, reshape
from tilewright.graph.size_ledger import NO_BOUND, passes
from tilewright.tensor import (
    INDEX,
    Axis,
    DType,
    Expr,
    Shape,
    Tensor,
    greatest_of,
    least_of,
    producers,
    require,
    room_for,
    te,
)

_MOST_SCANNED_BYTES = 1 << 28
"""A scan keeps the states of all its steps."""


@dataclass(frozen=True)
class Body:
    """One iteration, as nodes that read stand-ins for the step's number and the carried tensors."""

    writer: NodeWriter
    initial: Sequence[Tensor]
    stand_ins: Sequence[Tensor]
    nodes: Sequence[Node]
    results: Sequence[Tensor]
    """The next carried tensors, and then those that are collected."""

    @staticmethod
    def read(
        writer: NodeWriter, initial: Sequence[Tensor], iteration: Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]
    ) -> "Body | None":
        """None if the iterations may differ in more than their data. `iteration` may say so by raising Irregular."""
        builder = writer.builder
        if builder.guard is not None:
            return None
        before, draws = len(builder.nodes), builder.random_uses.total()
        forms = [((), DType.INT64), *((x.shape, x.dtype) for x in initial)]
        try:
            with builder.standing_in(f"{writer.name}/carried", forms) as given:
                results = iteration(given[0], given[1:])
        except Irregular:
            return None
        nodes = list(builder.nodes.values())[before:]
        is_steady = [(x.shape, x.dtype) for x in results[: len(initial)]] == forms[1:]
        is_plain = all(node.guard is None and node.failure == "index" for node in nodes)
        is_regular = is_steady and is_plain and draws == builder.random_uses.total()
        return Body(writer, initial, given, nodes, results) if is_regular and results else None

    def scanned(self, steps: int) -> list[Tensor] | None:
        """The last carried tensors, and then the collected ones. None if that would take too much memory."""
        builder, carried = self.writer.builder, len(self.initial)
        length = functools.reduce(greatest_of, (x.count for x in self.results), 1)
        row_bytes = room_for(length) * sum(x.dtype.bytes for x in self.results)
        if room_for(steps) != NO_BOUND and room_for(steps) * row_bytes > _MOST_SCANNED_BYTES:
            return None
        changing = {x.name for x in self.stand_ins}
        for node in self.nodes:
            own = {x for x, name in zip(node.dag.inputs, node.inputs, strict=True) if name in changing}
            changing.update(node.outputs if own else ())
            own.update(stage for stage in node.dag.stages if not own.isdisjoint(producers(stage)))
            runs = least_of(steps, 1) if own.issuperset(node.dag.stages) else 1  # What is the same in each runs anyway.
            for margin in node.margins:
                require(runs * margin, f"that the tensors of '{node.name}' fit together")

        def packed(x: Tensor) -> Tensor:
            """The states of a scan have one shape."""
            flat = pad(reshape(x, [x.count]), [0], [length - x.count])
            return te.compute([length], lambda k: flat[k], "packed")

        def unpacked(state: Tensor, shape: Shape) -> Tensor:
            return te.compute(shape, lambda *i: state[flatten(i, shape)], "carried")

        def advance(step: Axis, states: Sequence[Tensor]) -> list[Tensor]:
            given = [te.compute((), lambda: step.astype(DType.INT64), "step")]
            given += [unpacked(state, x.shape) for state, x in zip(states, self.initial, strict=False)]
            tensors = {x.name: own for x, own in zip(self.stand_ins, given, strict=True)}
            for node in self.nodes:
                if not tensors.keys().isdisjoint(node.inputs):
                    inputs = [tensors.get(name) or builder.read(builder.values[name]) for name in node.inputs]
                    tensors.update(zip(node.outputs, node.dag.called_on(inputs), strict=True))
            return [packed(tensors.get(x.name, x)) for x in self.results]

        unused = [filled([length], 0, x.dtype) for x in self.results[carried:]]
        rows = te.scan(steps, [*map(packed, self.initial), *unused], advance)

        def result(k: int, shape: Shape) -> Tensor:
            if k >= carried:
                return te.compute((steps, *shape), lambda t, *i: rows.load((t, flatten(i, shape)), k), "collected")
            first, last = self.initial[k], te.const(-1, INDEX) + steps
            return te.compute(shape, lambda *i: te.select(last < 0, first[i], rows.load((last, flatten(i, shape)), k)))

        return [result(k, x.shape) for k, x in enumerate(self.results)]


def guard_within(writer: NodeWriter, outer: Tensor | None, condition: Tensor, *, negated: bool = False) -> Tensor:
    """True where `outer` is and the condition holds. It is always computed, so that it can always be read."""
    own = reshape(condition, ())

    def value() -> Expr:
        holds = ~own[()] if negated else own[()]
        return te.select(outer[()], holds, False) if outer else holds

    with writer.builder.guarded(None):
        return writer.emit(te.compute((), value, "guard"))


class Iterations:
    """The guards of a repeated body. `most` is how often it can run at all, and infinite if nothing says."""

    def __init__(self, writer: NodeWriter, most: float) -> None:
        self._writer, self._most, self.outer = writer, most, writer.builder.guard
        self.guard = self.outer
        """Whether the latest iteration runs."""
        self.count = 0
        """Of those that have been begun."""
        self._allowed: float | None = None
        self._is_cut_short = False
        self._certain, self._guards = 0, list[Tensor]()

    def goes_on(self, condition: Tensor) -> bool:
        """Whether there is another iteration to add, given the condition on which it runs."""
        writer, builder = self._writer, self._writer.builder
        decided = builder.data(condition)
        if self.count >= self._most or (decided is not None and not decided.item()):
            return False
        if decided is None:
            self.guard = guard_within(writer, self.guard, condition)
        if self.guard is not None and self.guard is not self.outer:
            self._allowed = self._allowed if self._allowed is not None else self._bound(self.guard)
            if self._allowed is not None and self.count >= self._allowed:
                self._is_cut_short = True
                return False
            self._guards.append(self.guard)
        else:
            self._certain += 1
        if self.count == MAX_ITERATIONS:
            raise too_many_iterations(writer.name)
        self.count += 1
        return True

    def _bound(self, guard: Tensor) -> float | None:
        """None while the sample inputs still keep it running."""
        writer, builder = self._writer, self._writer.builder
        wished = writer.wished_bound(is_nested=builder.formulas(guard) is not None)
        if wished is not None or self._most <= MAX_ITERATIONS:
            return self._most if wished is None else wished
        if builder.wishes.samples is None:
            raise UnsupportedModel(NEEDS_BOUND)
        return None if writer.sample(element(guard, 0)) else min(roomy(self.count), MAX_ITERATIONS)

    def length(self) -> int:
        """How many iterations run."""
        count = self._writer.emit(filled((), self._certain, INDEX), "count")
        for guard in self._guards:
            count = self._writer.emit(te.compute((), lambda x=count, g=guard: x[()] + g[()].astype(INDEX)), "count")
        return self._writer.inner_size("", count[()], self.count, least=self._certain)

    def checked(self, results: Sequence[Tensor]) -> list[Tensor]:
        """The results, behind a test that the loop has ended within its bound."""
        writer, builder = self._writer, self._writer.builder
        if not self._is_cut_short or self.guard is None:
            return list(results)
        with builder.guarded(None):
            ended = builder.tested(f"{writer.name}:ended", passes(~self.guard[()]), "bound")
        return [writer.emit(elementwise(lambda ok, x: te.select(ok, x, 0), ended, x), "result") for x in results]


def too_many_iterations(name: str) -> LimitExceeded:
    return LimitExceeded(f"loop '{name}' runs for more than the limit of {MAX_ITERATIONS:,} iterations")
