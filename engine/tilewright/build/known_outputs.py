"""What a self-test expects of a model. It comes from the evaluator, so the library never vouches for itself."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.cache import cache_key, recall, remember
from tilewright.errors import IndexOutOfRange
from tilewright.graph import Graph, KernelGraph, Node, Value, evaluate_values
from tilewright.graph.operators.packed import RoundedRows
from tilewright.graph.outline import outline
from tilewright.graph.trial_sizes import Choice, small_sizes, usual_inputs
from tilewright.targets import Target
from tilewright.tensor import Array, DType, Op, Opcode, stage_runs, walk

_SAMPLES = 64
_MOST_STAGE_RUNS = 1_000_000
"""The evaluator would need minutes for longer scans, so only the status and the weights are tested then."""
_NUDGE = 1e-5
_LEAST_WEIGHTS = 16
"""A smaller constant may be a size, a scale or a threshold, which must stay as it is."""
_ROUNDINGS = (Opcode.FLOOR, Opcode.CEIL, Opcode.ROUND, Opcode.TRUNC)


@dataclass(frozen=True)
class Samples:
    values: dict[int, float]
    """Some of an output's elements, by position."""
    allowed: float


@dataclass(frozen=True)
class Case:
    sizes: list[int]
    """Those that the caller gives."""
    counts: list[int]
    """Of each input's elements."""
    usual: list[float | None]
    """For each input, the value that it is given throughout, if any."""
    largest_index: int
    outputs: list[Samples] | None
    """None if the call fails. Any sizes that depend on data follow the outputs, as one more."""


Expectation = list[Case]


def expectation(kernels: KernelGraph, target: Target) -> Expectation:
    graph, tolerance = kernels.graph, tolerance_of(kernels.graph, target)
    found: Expectation | None = recall(key := cache_key("self-test", outline(kernels), tolerance))
    if not found:
        choices = small_sizes(graph)
        if graph.context:  # Each case takes the evaluator through all of a language model's weights.
            choices = choices[1:2] or choices
        remember(key, found := [_case(graph, sizes, tolerance) for sizes in choices])
    return found


def _case(graph: Graph, sizes: Choice, tolerance: float) -> Case:
    """Wide integers are 0 or 1, or all 0 if that is out of range. If that is too, the test expects the error."""
    outputs, inputs = None, usual_inputs(graph, sizes)
    too_slow = sum(stage_runs(node.dag) for node in graph.nodes) > _MOST_STAGE_RUNS
    for largest_index in (0,) if too_slow else (1, 0):
        arrays = [_generated(value, seed(n), largest_index) for n, value in enumerate(inputs)]
        with contextlib.suppress(IndexOutOfRange):
            outputs = [] if too_slow else [_sampled(x, tolerance) for x in known_outputs(graph, arrays, tolerance)]
            break
    counts = [math.prod(value.shape) for value in inputs]
    return Case(list(sizes.values()), counts, [value.usual for value in inputs], largest_index, outputs)


def seed(position: int) -> int:
    return 1 + 7919 * position


def _generated(value: Value, start: int, largest_index: int) -> Array:
    """What `fill` in the self-test writes."""
    dtype = value.dtype
    if value.usual is not None:
        return np.full(value.shape, value.usual, dtype.numpy)
    bits = (np.arange(value.size, dtype=np.uint32) + np.uint32(start)) * np.uint32(2654435761)
    bits = (bits ^ bits >> 15) * np.uint32(2246822519)
    if dtype.is_half:
        half = 0x3800 | bits >> 22 if dtype is DType.FLOAT16 else 0x3F00 | bits >> 25
        values = half.astype(np.uint16).view(dtype.numpy)
    elif dtype.is_float:
        values = (bits >> 8) / 2**24
    elif dtype.bytes >= 4:
        values = (bits >> 16) % (largest_index + 1)
    else:
        values = bits >> (31 if dtype is DType.BOOL else 32 - dtype.bits)
    return np.asarray(values).astype(dtype.numpy).reshape(value.shape)


def _sampled(values: Array, tolerance: float) -> Samples:
    finite = np.flatnonzero(np.isfinite(values))
    places = finite[np.linspace(0, finite.size - 1, min(_SAMPLES, finite.size)).astype(np.int64)]
    return Samples({int(n): float(values[n]) for n in places}, float(np.abs(values[finite]).max(initial=0)) * tolerance)


def known_outputs(graph: Graph, inputs: Sequence[Array], tolerance: float) -> list[Array]:
    """In float64, with NaN where a rounding error may decide the value, as it does an index among near ties."""
    given = dict(zip(graph.inputs, inputs, strict=True))
    known = _outputs(graph, given)
    if any(_decides(graph, node) for node in graph.nodes):
        weights = {n: v.data for n, v in graph.values.items() if v.data is not None and v.size >= _LEAST_WEIGHTS}
        for nudge in (_NUDGE, -_NUDGE):
            rng = np.random.default_rng(0)
            nudged = {name: _nudged(array, nudge, rng) for name, array in (weights | given).items()}
            others = _outputs(graph, nudged)
            if [x.size for x in known] != [x.size for x in others]:
                return [np.full(x.size, np.nan) for x in known]
            for own, other in zip(known, others, strict=True):
                finite = np.isfinite(own)
                with np.errstate(invalid="ignore"):
                    own[~(np.abs(own - other) <= tolerance / 2 * np.abs(own[finite]).max(initial=0))] = np.nan
    return known


def tolerance_of(graph: Graph, target: Target) -> float:
    """Integer models are exact. Where floats are rounded to few bits, a rounding error can grow into a whole step."""
    dtypes = {value.dtype for value in graph.values.values() if value.data is None}
    if not any(dtype.is_float for dtype in dtypes):
        return 0.0
    coarse = target.precision != "float32" or any(dtype.is_integer and dtype.bytes <= 2 for dtype in dtypes)
    coarse = coarse or any(RoundedRows.of(stage) for node in graph.nodes for stage in node.dag.stages)
    return 0.1 if coarse else 0.02 if any(dtype.is_half for dtype in dtypes) else 1e-3


def _outputs(graph: Graph, given: dict[str, Array]) -> list[Array]:
    values = evaluate_values(graph, given, quick=True)
    return [values[name].astype(np.float64).ravel() for name in graph.results]


def _decides(graph: Graph, node: Node) -> bool:
    """Whether the node makes steps of floats."""
    if not any(graph.values[name].dtype.is_float and graph.values[name].data is None for name in node.inputs):
        return False
    operations = (x.code for stage in node.dag.stages for x in walk(stage.expressions()) if isinstance(x, Op))
    return not all(tensor.dtype.is_float for tensor in node.dag.outputs) or any(x in _ROUNDINGS for x in operations)


def _nudged(array: Array, nudge: float, rng: np.random.Generator) -> Array:
    """Whole numbers stay, since they may be counts or places."""
    if DType.of(array) is not DType.FLOAT32:
        return array
    with np.errstate(over="ignore"):
        nudged = array * (1 + nudge * (2 * rng.random(array.shape, np.float32) - 1))
    return np.where(array == np.rint(array), array, nudged)
