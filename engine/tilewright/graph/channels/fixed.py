"""The channels that are the same whatever the input: those of filters of zeros, and all that follows from them alone.

In floats such a channel is still NaN where its filter has met a NaN or an infinity. Only stages that pass every NaN on
are followed, so all of a tensor's fixed channels are NaN at the same places, and any one of them speaks for the rest.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from tilewright.errors import UserError
from tilewright.graph.channels.constants import Constants
from tilewright.graph.channels.ties import Place, Stages, dimensions_along
from tilewright.tensor import (
    Array,
    Axis,
    Contraction,
    Dag,
    Expr,
    Load,
    Op,
    Opcode,
    Reduce,
    Tensor,
    axes_in,
    substitute,
    walk,
)


class Fixed(NamedTuple):
    channels: Array
    """A truth for each."""
    values: Array
    """Zero in the other channels. A dimension along which nothing changes has one element."""
    may_be_nan: bool


class ZeroPoint(NamedTuple):
    """Of a product's weights. The stage that alone reads the product takes `value * totals` from it."""

    value: Expr
    totals: Load


def layer_of(stage: Tensor, constants: Constants) -> Contraction | None:
    """The stage as a sum of data times constant weights."""
    product = Contraction.of(stage)
    is_layer = product and product.multiplies and not constants.has(product.data.tensor)
    return product if product and is_layer and constants.decide(product.weights) else None


def zero_point_of(product: Contraction, dag: Dag, constants: Constants) -> ZeroPoint | None:
    """The operators take it out of the sum, as a multiple of the sum of the data."""
    reads = [(x, load) for x in dag.consumers[product.stage] for load in x.loads() if load.tensor is product.stage]
    if len(reads) != 1 or product.stage in dag.outputs or not product.stage.dtype.is_integer:
        return None
    (reader, load), own = reads[0], dict(zip(reads[0][1].indices, product.stage.axes, strict=True))
    for node in walk(reader.expressions() if load.indices == reader.axes else ()):
        match node:
            case Op(Opcode.SUB, (first, Op(Opcode.MUL, factors))) if first is load:
                for value, totals in (factors, factors[::-1]):
                    is_sum = isinstance(totals, Load) and isinstance(totals.tensor.body, Reduce)
                    if isinstance(totals, Load) and is_sum and constants.decide(value) and not constants.decide(totals):
                        return ZeroPoint(substitute([value], {x: own[x] for x in reader.axes})[0], totals)
    return None


def zero_filters(product: Contraction, axis: Axis, dag: Dag, constants: Constants) -> Array:
    zero = zero_point_of(product, dag, constants)
    weights = product.weights.astype(zero.value.dtype) if zero else product.weights
    return ~constants.anywhere(weights.not_equal(zero.value if zero else 0), axis)


def fixed_channels(stages: Stages, places: Iterable[Place]) -> dict[Tensor, Fixed]:
    """Of the stages that have any."""
    axes, found = {place.stage: place.axis for place in places if not place.is_summed}, dict[Tensor, Fixed]()
    cancelled: set[Load] = set()
    for stage in filter(axes.__contains__, stages.nodes):
        axis, dag, layer = axes[stage], stages.dags[stages.nodes[stage]], layer_of(stage, stages.constants)
        fixed = _following(stages, Place(stage, axis), found, cancelled)
        # A depthwise filter meets the NaNs of its own channel, for which no other speaks.
        if layer and axis in (layer.columns if stage.dtype.is_float else (*layer.columns, *layer.batch)):
            zeros, zero = zero_filters(layer, axis, dag, stages.constants), zero_point_of(layer, dag, stages.constants)
            cancelled.update([zero.totals] if zero else [])
            nothing = Fixed(zeros, np.zeros([1] * stage.rank, stage.dtype.numpy), stage.dtype.is_float)
            fixed = fixed._replace(channels=fixed.channels | zeros) if fixed and not zero else nothing
        if fixed and fixed.channels.any():
            found[stage] = fixed
    return found


def _following(stages: Stages, place: Place, found: Mapping[Tensor, Fixed], cancelled: set[Load]) -> Fixed | None:
    """The channels that read only fixed ones."""
    stage, axis = place
    loads = [load for load in stage.loads() if not stages.constants.has(load.tensor) and load not in cancelled]
    known = {load: found[source] for load in loads if (source := stages.source(load.tensor)) in found}
    if not loads or len(known) < len(loads) or not all(dimensions_along(load, axis) for load in loads):
        return None
    holed = {load for load in loads if known[load].may_be_nan}
    if holed and not _passes_nans(stage, holed, axis):
        return None
    channels = np.logical_and.reduce([fixed.channels for fixed in known.values()])

    def array(load: Load) -> Array:
        return known[load].values if load in known else np.zeros([1] * load.tensor.rank, load.dtype.numpy)

    try:
        values = stages.constants.worked_out(stage, array)
    except UserError:  # A table may have no entry for the zeros that stand in the other channels.
        return None
    if values is None:
        return None
    along = [axis.extent if own is axis else 1 for own in stage.axes]
    return Fixed(channels, _squeezed(np.where(channels.reshape(along), values, values.dtype.type(0))), bool(holed))


def _squeezed(array: Array) -> Array:
    for d in range(array.ndim):
        first = array.take([0], d)
        array = first if (array == first).all() else array
    return array


def _passes_nans(stage: Tensor, holed: set[Load], axis: Axis) -> bool:
    """Whether a NaN in any of these loads makes a NaN, at places that are the same for each channel."""
    passed: dict[Expr, set[Load]] = {}
    for node in walk(stage.expressions()):
        match node:
            case Load() if node in holed:
                passed[node] = {node}
            case Op(Opcode.SELECT, (test, a, b)):
                by_place = axis not in axes_in(test) and not any(isinstance(x, Load) for x in walk([test]))
                passed[node] = passed[a] | passed[b] if by_place else passed[a] & passed[b]
            case Op(code, args, dtype) if dtype.is_float and code not in (Opcode.POW, Opcode.PICK, Opcode.BITCAST):
                passed[node] = set().union(*map(passed.__getitem__, args))
            case _:
                passed[node] = set()
    folds = not isinstance(stage.body, Reduce) or stage.body.code is not None
    return folds and passed[stage.expressions()[0]] == holed
