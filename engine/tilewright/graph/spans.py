"""Between which numbers a value's elements lie, as far as the nodes before it tell.

Clip(x, 1, 300)                  ->   1..300
ReduceSum(Cast(mask[8, 512]))    ->   0..4096

It is a bound for memory and no proof: NaN and overflow are left out of account, so whoever relies on it tests it.
"""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from tilewright.graph.model import Node, Value
from tilewright.tensor import (
    Axis,
    Dag,
    DType,
    Expr,
    Op,
    Opcode,
    Partial,
    Reduce,
    Scan,
    Scatter,
    Tensor,
    bounds_of,
    is_heavy,
    walk,
)
from tilewright.tensor.intervals import Span, spans_of

_MOST_NODES_BACK = 32
_ROUNDS = 4
"""Steps of a scan from which its course is told."""


class Spans:
    def __init__(self, values: Mapping[str, Value], makers: Mapping[str, Node]) -> None:
        self._values, self._makers = values, makers
        self._known: dict[str, Span] = {}

    def of(self, name: str, depth: int = 0) -> Span:
        value, node = self._values[name], self._makers.get(name)
        if name in self._known:
            return self._known[name]
        if value.data is not None and value.data.size:
            self._known[name] = float(value.data.min()), float(value.data.max())
        elif node is None or depth > _MOST_NODES_BACK or any(map(is_heavy, node.dag.stages)):
            return _anything(value.dtype)
        else:
            spans = output_spans(node.dag, [self.of(source, depth + 1) for source in node.inputs])
            self._known.update(zip(node.outputs, spans, strict=True))
        return self._known[name]


def output_spans(dag: Dag, inputs: Sequence[Span]) -> list[Span]:
    tables = dict(zip(dag.inputs, inputs, strict=True))
    with np.errstate(all="ignore"):
        for stage in (stage for stage in dag.stages if stage not in dag.within_scan):
            span = _scanned(dag, stage, tables) if isinstance(stage.body, Scan) else _stage(stage, tables, {})
            tables |= {stage: span} if span else {}
    return [tables.get(tensor) or _anything(tensor.dtype) for tensor in dag.outputs]


def _stage(stage: Tensor, tables: Mapping[Tensor, Span], steps: Mapping[Axis, Span]) -> Span | None:
    """One span for all its fields, or None if nothing is known."""
    roots = stage.expressions()
    box = {x: (0.0, x.extent - 1.0) for x in walk(roots) if isinstance(x, Axis)} | dict(steps)
    spans = spans_of(roots, box, tables, loosely=True)
    own, counts = [spans[root] for root in roots], bounds_of(prod(stage.lengths[stage.rank :]))
    match stage.body:
        case Reduce(code=Opcode.ADD):
            return _hull([_times(own[0], count) for count in counts])
        case Reduce(code=Opcode.MIN | Opcode.MAX | Opcode.AND | Opcode.OR, identity=(start,)):
            return _hull([own[0], *[(start.value, start.value)] * (counts[0] < 1)])
        case Scatter(combine=Partial() | Op(Opcode.MIN | Opcode.MAX)):
            return _hull(own[:2])
        case Scatter(combine=Op(Opcode.ADD)):
            added = _hull([(0, 0), _times(own[1], counts[1])])
            return own[0][0] + added[0], own[0][1] + added[1]
        case Expr() | Scan():
            return _hull(own)
    return None


def _scanned(dag: Dag, scan: Tensor, tables: Mapping[Tensor, Span]) -> Span | None:
    """Known only if each step widens it by as much as the one before, as those of a running sum do."""
    assert isinstance(scan.body, Scan)
    rounds: list[Span] = []
    for step in range(_ROUNDS):
        own = {**tables, **dict.fromkeys([scan.body.earlier] * bool(rounds), _hull(rounds or [(0, 0)]))}
        for stage in [*(x for x in dag.stages if dag.within_scan.get(x) is scan), scan]:
            span = _stage(stage, own, {scan.axes[0]: (0.0, scan.bounds[0] - 1.0 if step else 0.0)})
            own |= {stage: span} if span else {}
        rounds.append(_hull([*rounds, own[scan]]))
    ends = []
    for side, sign in enumerate((-1, 1)):
        growth = np.diff([span[side] for span in rounds])
        is_steady = np.isfinite(growth).all() and np.allclose(growth, growth[0])
        ends.append(rounds[0][side] + growth[0] * (scan.bounds[0] - 1) if is_steady else sign * np.inf)
    return ends[0], ends[1]


def _times(span: Span, count: int) -> Span:
    return (span[0] * count, span[1] * count) if count > 0 else (0.0, 0.0)


def _hull(spans: Sequence[Span]) -> Span:
    return float(min(span[0] for span in spans)), float(max(span[1] for span in spans))


def _anything(dtype: DType) -> Span:
    return float(dtype.lowest), float(dtype.highest)
