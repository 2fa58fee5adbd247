"""The two branches of a condition, of which one may not fit the model's shapes.

Like any runtime, the library then fails only if a call takes that branch.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tilewright.errors import IndexOutOfRange, UserError
from tilewright.graph import GIVEN_SIZES, Graph, GraphBuilder, evaluate_values, pruned
from tilewright.graph.formulas import MOST_TRIED
from tilewright.graph.operators.elementwise import elementwise
from tilewright.importers.refusals import Misfit, Refusals, Result
from tilewright.tensor import (
    INDEX,
    Const,
    Shape,
    Size,
    Tensor,
    Undecided,
    least_of,
    require,
    size_at,
    symbols_in,
    te,
    walk,
    whole,
)
from tilewright.tensor.sizes import size_over

_OUTSIDE = 2
_LARGEST_SETTING = 16
"""In elements. A larger input is data, and not a mode or a rate."""
_MOST_CANDIDATES = 32
_MOST_PARTS = 3


@dataclass(frozen=True)
class Failure:
    guard: Tensor
    cause: str


class Branches:
    def __init__(self, builder: GraphBuilder, refusals: Refusals) -> None:
        self._builder, self._refusals = builder, refusals
        self._guards: list[str] = []

    def read(
        self, guard_of: Callable[[bool], Tensor], branch: Callable[[bool], Result]
    ) -> tuple[list[Result], Failure | None]:
        """Both branches' results, the true one's first; or one's, and why the other cannot run."""
        results, failure = [], None
        for truth in (True, False):
            with self._builder.guarded(guard := guard_of(truth)):
                result = self._refusals.of_branch(partial(branch, truth))
            if not isinstance(result, Misfit):
                results.append(result)
            elif failure:
                raise UserError(f"neither branch fits these shapes: {failure.cause}; {result.cause}")
            else:
                failure = Failure(guard, result.cause)
        return results, failure

    def by_size(self, condition: Tensor) -> int | None:
        """The condition as a size of 0 or 1, if sizes decide it."""
        elements = self._builder.elements(condition)
        return None if elements is None else whole(elements.item())

    def failing(self, name: str, op_type: str, failure: Failure, results: Sequence[Tensor]) -> list[Tensor]:
        """The other branch's results, behind an index that is out of range where the failing one is taken."""
        builder, guard = self._builder, failure.guard
        if (taken := self.by_size(guard)) is not None:
            with builder.guarded(None), builder.operator(name):
                if require(-taken, f"sizes that take its other branch, since {failure.cause}"):
                    return list(results)
        with builder.guarded(None):
            index = elementwise(lambda taken: te.select(taken, _OUTSIDE, 0), guard, dtype=INDEX)
            index = builder.emit(f"{name}/index", op_type, index)
        with builder.guarded(guard):
            check = elementwise(lambda i: te.checked(i, _OUTSIDE), index)
            check = builder.emit(f"{name}/failure", op_type, check, fails=failure.cause)
        self._guards.append(guard.name)
        fixed = all(result.constant for result in results)  # among others, constants stay so: they may be shapes

        def behind(result: Tensor) -> Tensor:
            return elementwise(lambda g, f, x: te.select(g, f.astype(x.dtype), x), guard, check, result, name="merge")

        return [result if result.constant and not fixed else behind(result) for result in results]

    def avoided_in(self, graph: Graph) -> Graph:
        """The graph with usual values, at which no failing branch is taken, for the inputs that choose one."""
        usual: dict[str, float] = {}
        for guard in (name for name in self._guards if name in graph.values):
            part = pruned(replace(graph, inputs=(), outputs=(guard,), states=(), found=()))
            settings = [part.values[name] for name in graph.inputs if name in part.values]
            if any(value.size > _LARGEST_SETTING or value.dtype.is_half for value in settings):
                continue
            sizes = graph.valid_sizes()
            shapes = {value: [size_at(extent, sizes) for extent in value.shape] for value in settings}
            rest = {GIVEN_SIZES: np.array(list(sizes.values()), np.int32)} | {
                x.current: x.initial for x in graph.states
            }
            for number in list(dict.fromkeys(_candidates(part)))[:_MOST_CANDIDATES]:
                with np.errstate(all="ignore"):
                    trial = {
                        v.name: np.full(shapes[v], usual.get(v.name, number)).astype(v.dtype.numpy) for v in settings
                    }
                try:
                    if not evaluate_values(part, rest | trial)[guard].item():
                        usual |= {name: array.item(0) for name, array in trial.items() if array.size}
                        break
                except IndexOutOfRange:
                    continue
        changed = {name: replace(graph.values[name], usual=number) for name, number in usual.items()}
        return replace(graph, values={**graph.values, **changed})


def named_sizes(size: int) -> str:
    return " and ".join(map(str, symbols_in([size])))


def settled(builder: GraphBuilder, truth: int, subject: str) -> bool:
    """A size of 0 or 1 that decides what cannot vary. If the caller gives it, that is refused.

    No range can be narrowed for one that a kernel finds, so each call must then go the way that a typical one does.
    """
    if not isinstance(truth, Size):
        return bool(truth)
    if builder.is_given(truth):
        raise Undecided(f"{subject} depends on {named_sizes(truth)}; {_way_out(truth)}")
    usual = size_at(truth, {symbol: symbol.typical for symbol in truth.symbols})
    require(-abs(truth - usual), f"a usual {named_sizes(truth)}, on which {subject} depends")
    return bool(usual)


def _way_out(truth: Size) -> str:
    (symbol, *others), parts = truth.symbols, list[str]()
    if not others and symbol.most - symbol.least < MOST_TRIED:
        sizes = np.arange(symbol.least, symbol.most + 1)
        runs = np.split(sizes, np.flatnonzero(np.diff(size_over(truth, {symbol: sizes})))[:_MOST_PARTS] + 1)
        parts = [f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:_MOST_PARTS]]
    return f"narrow that range to {' or to '.join(parts)}" if parts else "narrow those ranges, or give one size"


def unit_dimensions(builder: GraphBuilder, shape: Shape) -> list[int]:
    """Those that a squeeze without axes removes."""
    ones = (1 - least_of(abs(extent - 1), 1) for extent in shape)
    return [d for d, one in enumerate(ones) if settled(builder, one, "its rank")]


def _candidates(graph: Graph) -> Iterator[float]:
    """The numbers that a condition compares with, and their neighbours."""
    yield from (0, 1)
    stages = (stage for node in graph.nodes for stage in node.dag.stages)
    numbers = [item.value for stage in stages for item in walk(stage.expressions()) if isinstance(item, Const)]
    for value in graph.values.values():
        numbers += [] if value.data is None else value.data.ravel()[:_LARGEST_SETTING].tolist()
    for number in numbers:
        yield from (number, number + 1, number - 1) if abs(number) < INDEX.highest else ()
