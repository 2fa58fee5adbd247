"""The least that a workload can cost on a device, whatever its schedule."""

from collections.abc import Iterable

from tilewright.devices.device import Peaks
from tilewright.graph.operators.packed import INT8
from tilewright.measure.subjects import moving_bytes
from tilewright.targets import Target
from tilewright.tensor import Dag, Opcode, Reduce, Tensor, Workload, on_data, walk
from tilewright.variants.variant import DIRECT, variant

_NARROW_SPEEDUP = 4
"""Dot-product instructions on integers or half-width floats do at most this many times the work of an FMA."""


def least_flops(workload: Workload, target: Target, variants: Iterable[str]) -> float:
    """The multiply-adds of the cheapest of these algorithms, as float32 operations."""
    counts = []
    for name in variants:
        sums = _sums(variant(workload, name).dag, target)
        # Another algorithm's transforms are written as sums, though most of their terms vanish.
        counts.append(sum(sums) if name == DIRECT else max(sums, default=0))
    return min(counts)


def _sums(dag: Dag, target: Target) -> list[float]:
    exact = target.precision in ("float32", INT8)
    return [
        2 * dag.usual_points(stage) * _products(stage) / (1 if stage.dtype.is_float and exact else _NARROW_SPEEDUP)
        for stage in dag.stages
        if isinstance(stage.body, Reduce) and len(stage.loads()) > 1
    ]


def _products(stage: Tensor) -> int:
    """At one point. A sum in the halves of a word takes a whole word's."""
    in_halves = isinstance(stage.body, Reduce) and stage.body.code is None and stage.dtype.is_integer
    return max(sum(node.code is Opcode.MUL for node in on_data(walk(stage.expressions()))) * in_halves, 1)


def floor(workload: Workload, flops: float, footprint: int, peaks: Peaks, target: Target, threads: int) -> float:
    """The longest of the arithmetic, the reading of weights from where the model leaves them, and all other traffic."""
    dag, moving = workload.dag, moving_bytes(workload.dag)
    sizes = [cache.bytes * threads for cache in target.caches[:-1]] + [cache.bytes for cache in target.caches[-1:]]

    def bandwidth(resident: int) -> float:
        return peaks.bandwidths[min(sum(resident > size for size in sizes), len(peaks.bandwidths) - 1)]

    return max(flops / peaks.flops, (dag.bytes - moving) / bandwidth(footprint), moving / bandwidth(moving))
