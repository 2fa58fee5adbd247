"""Choosing how each tensor between kernels is stored.

Any kernel reads and writes any layout, so no conversion ever runs on its own: the first and last kernels do it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright.tensor import Dag, DType, Load, Size, Tensor, axes_in, is_constant, is_heavy, sliding_axes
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
    found = _followed(dag, inputs)
    # The transposition of a row-major input is the model's wish, unless it makes an image of tokens.
    if found is None or not (found.weight or (output.rank > 3 and found.dimension == 1)):
        return None
    channels = found.dimension
    if channels is None or output.shape[channels] == 1 or max(output.bounds[channels + 1 :], default=1) == 1:
        return None
    block = _BLOCK_BYTES // output.dtype.bytes
    count = output.shape[channels]
    if policy == "blocked" and not isinstance(count, Size) and count % block == 0 and count > block:
        return Layout(tuple(range(output.rank)), channels, block)
    return Layout((*(d for d in range(output.rank) if d != channels), channels))


class _Channels(NamedTuple):
    weight: int
    """A later product's count most, and least those of an input that is row-major or of another rank."""
    dimension: int | None
    """None where they are mixed with positions, or summed away."""
    extent: int


def _followed(dag: Dag, inputs: Sequence[Layout | None]) -> _Channels | None:
    """Where the channels are in the output, through any transposes and reshapes."""
    found: dict[Tensor, _Channels] = {}
    for tensor, layout in zip(dag.inputs, inputs, strict=True):
        if tensor.rank and not tensor.constant:
            d = tensor.rank - 1 if layout is None else layout.order[-1] if layout.blocked is None else layout.blocked
            found[tensor] = _Channels(layout is not None and tensor.rank == dag.outputs[0].rank, d, tensor.bounds[d])
    for place, stage in enumerate(dag.stages, 2):
        if is_heavy(stage):
            if (own := _channels(stage)) is not None:
                found[stage] = _Channels(place, own, stage.bounds[own])
        elif reached := [_moved(found[x.tensor], x, stage) for x in stage.loads() if x.tensor in found]:
            found[stage] = max(reached, key=lambda x: (x.dimension is not None, x.weight))
    return found.get(dag.outputs[0])


def _moved(source: _Channels, load: Load, stage: Tensor) -> _Channels:
    """Of several axes that run along them, the last that is no position too. Once lost, their count tells them."""
    if source.dimension is not None:
        along = [d for d, x in enumerate(stage.axes) if x.extent > 1 and x in axes_in(load.indices[source.dimension])]
        alone = [d for d in along if sum(stage.axes[d] in axes_in(index) for index in load.indices) == 1]
        if alone or len(along) == 1:
            return source._replace(dimension=(alone or along)[-1])
    return source._replace(dimension=stage.bounds.index(source.extent) if source.extent in stage.bounds else None)


def _channels(stage: Tensor) -> int | None:
    """The dimension whose elements are best computed side by side: the one that picks the filter, or does not slide."""
    in_weights = {a for load in stage.loads() if is_constant(load.tensor) for i in load.indices for a in axes_in(i)}
    sliding = sliding_axes(stage)
    still = [d for d, axis in enumerate(stage.axes) if axis not in sliding and axis.extent > 1]
    filters = [d for d in still if stage.axes[d] in in_weights]
    return filters[-1] if filters else still[-1] if still and sliding else None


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
