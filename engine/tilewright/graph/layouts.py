"""Choosing how each tensor between kernels is stored.

Any kernel reads and writes any layout, so no conversion ever runs on its own: the first and last kernels do it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from tilewright.tensor import Axis, Dag, DType, Load, Size, Tensor, axes_in, course, is_constant, is_heavy, sliding_axes
from tilewright.tensor.evaluate import evaluate
from tilewright.tensor.layout import Layout

LAYOUTS = ("channels-last", "blocked")
"""The policies between which a model plan chooses. Blocks of channels fill one cache line."""

_BLOCK_BYTES = 64
_LARGEST_VIEW = 1 << 25
"""In elements. A larger reshape is left as a copy, since the proof would take too much memory."""


def output_layout(dag: Dag, inputs: Sequence[Layout | None], policy: str) -> Layout | None:
    """The layout for the DAG's first output, given those of its inputs. None is row-major."""
    output = dag.outputs[0]
    heavy = [stage for stage in dag.stages if is_heavy(stage) and stage.shape == output.shape]
    # After a product of two values, as in attention, the operands' dimensions are not the result's.
    mixes = any(is_heavy(stage) and _channels(stage) is None for stage in dag.stages)
    alike = [t.shape == output.shape if mixes else t.rank == output.rank for t in dag.inputs]
    inherited = [x for x, is_alike in zip(inputs, alike, strict=True) if x and is_alike]
    moved = (d for d, axis in enumerate(output.axes) if axis.extent > 1 and _steps_through_channels(output, axis))
    channels = next(moved, _channels(heavy[-1]) if heavy else None)
    if channels is None and inherited:
        channels = inherited[0].order[-1] if inherited[0].blocked is None else inherited[0].blocked
    if channels is None or output.shape[channels] == 1 or max(output.bounds[channels + 1 :], default=1) == 1:
        return None
    block = _BLOCK_BYTES // output.dtype.bytes
    count = output.shape[channels]
    if policy == "blocked" and not isinstance(count, Size) and count % block == 0 and count > block:
        return Layout(tuple(range(output.rank)), channels, block)
    return Layout((*(d for d in range(output.rank) if d != channels), channels))


def _channels(stage: Tensor) -> int | None:
    """The dimension whose elements are best computed side by side: the one that picks the filter, or does not slide."""
    in_weights = {a for load in stage.loads() if is_constant(load.tensor) for i in load.indices for a in axes_in(i)}
    sliding = sliding_axes(stage)
    still = [d for d, axis in enumerate(stage.axes) if axis not in sliding and axis.extent > 1]
    filters = [d for d in still if stage.axes[d] in in_weights]
    return filters[-1] if filters else still[-1] if still and sliding else None


@lru_cache(maxsize=256)
def _steps_through_channels(stage: Tensor, axis: Axis) -> bool:
    """Whether it moves a sum's channels by one, through any transposes and splits into heads that follow the sum."""
    if is_heavy(stage):
        return stage.axes.index(axis) == _channels(stage)
    courses = (
        (x.tensor, course(x, axis)) for x in stage.loads() if x.tensor.is_computed and x.tensor.size == stage.size
    )
    return any(way and way[1] == 1 and _steps_through_channels(x, x.axes[way[0]]) for x, way in courses)


def is_reshape(dag: Dag) -> bool:
    """Whether the output is the input's elements in the same order. Sending their positions through tells."""
    source, result = dag.inputs[0], dag.outputs[0]
    copies = all(isinstance(stage.body, Load) and len(stage.loads()) == 1 for stage in dag.stages)
    if not copies or len(dag.outputs) > 1 or not source.size == result.size <= _LARGEST_VIEW:
        return False
    first = numbered = Tensor(source.name, source.shape, (DType.INT32,))
    for stage in dag.stages:
        numbered = replace(stage, dtypes=numbered.dtypes, body=numbered[stage.loads()[0].indices])
    positions = np.arange(source.size, dtype=np.int32)
    return np.array_equal(evaluate(Dag((first,), (numbered,)), [positions])[0].reshape(-1), positions)
