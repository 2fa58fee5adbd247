"""Which channels a sum can do without, and what makes up for them."""

from dataclasses import dataclass, field

import numpy as np

from tilewright.graph.channels.constants import Constants
from tilewright.graph.channels.fixed import Fixed, layer_of
from tilewright.graph.channels.ties import Place, Stages, dimensions_along
from tilewright.tensor import Array, DType, Expr, Load, Op, Opcode, Reduce, Tensor

_ROUND_STEP = 2.0**-10
"""Sums with weights that are multiples of this are exact on masks, and must stay so."""


@dataclass
class Edits:
    """What is to change in a graph's stages."""

    kept: dict[Place, Array] = field(default_factory=dict)
    """The indices of the channels that stay."""
    offsets: dict[Tensor, Array] = field(default_factory=dict)
    """What is added to each sum. It broadcasts to the sum with all its channels."""
    weights: dict[tuple[Tensor, Tensor], Array] = field(default_factory=dict)
    """What a stage reads in place of a constant."""


class IntegerSum:
    """It needs no channel whose weights are zero. One with a single value, in its padding too, adds a constant."""

    def __init__(self, stages: Stages, place: Place, data: Load, fixed: Fixed | None, edits: Edits) -> None:
        self._constants, self._place, self._data = stages.constants, place, data
        self._values = np.zeros(place.axis.extent, data.dtype.numpy)
        self.spare = unread_channels(stages.constants, place, edits)
        if fixed and stages.constants.worked_out(place.stage, lambda _: self._spread(self._values)) is not None:
            rows = _by_channel(fixed, data, place)
            is_flat = fixed.channels & (rows == rows[:, :1]).all(1)
            self.spare, self._values = self.spare | is_flat, rows[:, 0] * is_flat

    def make_up_for(self, dropped: Array, edits: Edits) -> None:
        if (values := self._values * dropped).any():
            offset = self._constants.worked_out(self._place.stage, lambda _: self._spread(values))
            assert offset is not None
            edits.offsets[self._place.stage] = offset

    def _spread(self, values: Array) -> Array:
        (along,) = dimensions_along(self._data, self._place.axis)
        return values.reshape([-1 if d == along else 1 for d in range(self._data.tensor.rank)])


class FloatSum:
    """One fixed channel stays, to bring the NaNs of all. Those that are multiples of it add their weights to its own.

    A channel that is merely unread stays too, since zero times its infinity is NaN.
    """

    def __init__(self, constants: Constants, place: Place, data: Load, weights: Load, fixed: Fixed) -> None:
        self._read, self._weights = (place.stage, weights.tensor), constants.of(weights.tensor)
        (self._along,) = dimensions_along(weights, place.axis)
        rows = _by_channel(fixed, data, place).astype(np.float64)
        usable = fixed.channels & np.isfinite(rows).all(1) & np.isfinite(self._weights).all()
        rows[~usable] = 0
        if weights.dtype is not DType.FLOAT32 or ((steps := self._weights / _ROUND_STEP) == steps.round()).all():
            usable &= ~rows.any(1)
        peaks = rows[np.arange(len(rows)), np.abs(rows).argmax(1)]
        self._witness = int(np.argmax(np.where(usable, np.abs(peaks), -1)))
        self._ratios = peaks / (peaks[self._witness] or 1)
        self.spare = usable & (rows * (peaks[self._witness] or 1) == peaks[:, None] * rows[self._witness]).all(1)
        self.spare[self._witness] = False

    def make_up_for(self, dropped: Array, edits: Edits) -> None:
        if (ratios := self._ratios * dropped).any():
            weights = edits.weights[self._read] = self._weights.copy()
            channels = np.moveaxis(weights, self._along, 0)
            channels[self._witness] += np.tensordot(ratios, channels, 1)


def sum_at(stages: Stages, place: Place, fixed: dict[Tensor, Fixed], edits: Edits) -> IntegerSum | FloatSum | None:
    """None for a reduction that needs every channel."""
    stage, axis = place
    layer, term = layer_of(stage, stages.constants), stage.expressions()[0]
    data = layer.data if layer else term.args[0] if isinstance(term, Op) and term.code is Opcode.CAST else term
    if not (isinstance(stage.body, Reduce) and stage.body.code is Opcode.ADD and isinstance(data, Load)):
        return None
    # Two sets of channels in one sum, as in an Einsum, would each make up for the terms that they share.
    if len(dimensions_along(data, axis)) != 1 or any(Place(stage, other) in edits.kept for other in stage.reduce_axes):
        return None
    own = fixed.get(stages.source(data.tensor))
    if stage.dtype.is_integer and all(load.dtype.is_integer for load in stage.loads()):
        return IntegerSum(stages, place, data, own, edits)
    if layer and own and stage.dtype.is_float and len(dimensions_along(layer.weights, axis)) == 1:
        return FloatSum(stages.constants, place, data, layer.weights, own)
    return None


def unread_channels(constants: Constants, place: Place, edits: Edits) -> Array:
    """Those on which every filter that stays has zeros."""
    stage, axis = place
    if not (layer := layer_of(stage, constants)):
        return np.zeros(axis.extent, bool)
    is_read: Expr = layer.weights.not_equal(0)
    for own in (own for own in stage.axes if Place(stage, own) in edits.kept):
        is_read &= constants.table(np.isin(np.arange(own.extent), edits.kept[Place(stage, own)]), "kept")[own]
    return ~constants.anywhere(is_read, axis)


def _by_channel(fixed: Fixed, data: Load, place: Place) -> Array:
    (along,) = dimensions_along(data, place.axis)
    rows = np.moveaxis(fixed.values, along, 0).reshape(fixed.values.shape[along], -1)
    return np.broadcast_to(rows, (place.axis.extent, rows.shape[1]))
