"""Choosing how each tensor between kernels is stored.

Any kernel reads and writes any layout, so no conversion ever runs on its own: the first and last kernels do it.
"""

from collections.abc import Sequence

from tilewright.tensor.dag import Dag, axes_in, is_constant, is_heavy, sliding_axes
from tilewright.tensor.expr import Tensor
from tilewright.tensor.layout import Layout

LAYOUTS = ("channels-last", "blocked")
"""The policies between which a model plan chooses. Blocks of channels fill one cache line."""

_BLOCK_BYTES = 64


def output_layout(dag: Dag, inputs: Sequence[Layout | None], policy: str) -> Layout | None:
    """The layout for the DAG's first output, given those of its inputs. None is row-major."""
    output = dag.outputs[0]
    heavy = [stage for stage in dag.stages if is_heavy(stage) and stage.shape == output.shape]
    inherited = [_channels_of(x) for x, t in zip(inputs, dag.inputs, strict=True) if x and t.rank == output.rank]
    channels = _channels(heavy[-1]) if heavy else None
    if channels is None and inherited:
        channels = inherited[0]
    if channels is None or output.shape[channels] == 1 or max(output.shape[channels + 1 :], default=1) == 1:
        return None
    block = _BLOCK_BYTES // output.dtype.bytes
    if policy == "blocked" and output.shape[channels] % block == 0 and output.shape[channels] > block:
        return Layout(tuple(range(output.rank)), channels, block)
    return Layout((*(d for d in range(output.rank) if d != channels), channels))


def _channels_of(layout: Layout) -> int:
    return layout.order[-1] if layout.blocked is None else layout.blocked


def _channels(stage: Tensor) -> int | None:
    """The dimension whose elements are best computed side by side: the one that picks the filter, or does not slide."""
    in_weights = {a for load in stage.loads() if is_constant(load.tensor) for i in load.indices for a in axes_in(i)}
    sliding = sliding_axes(stage)
    still = [d for d, axis in enumerate(stage.axes) if axis not in sliding and axis.extent > 1]
    filters = [d for d in still if stage.axes[d] in in_weights]
    return filters[-1] if filters else still[-1] if still and sliding else None
