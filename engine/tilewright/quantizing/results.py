"""What quantising a model found and chose, as plain values."""

from dataclasses import dataclass
from typing import Literal

Precision = Literal["int8", "int16", "float"]
PRECISIONS: tuple[Precision, ...] = ("int8", "int16", "float")


@dataclass(frozen=True)
class LayerChoice:
    name: str
    """Its node's, by which it is pinned."""
    op_type: str
    node: int | None
    """The node's number in the description of the float file."""
    precision: Precision
    weight_bits: int | None
    """7, 8 or 32. None for a product of two computed tensors."""
    error: float
    """Of the model's outputs, when this layer alone is in int8."""
    time_gained: float
    """By int8 over float, in the result's unit."""
    pinned: bool


@dataclass(frozen=True)
class CurvePoint:
    """Each point has one more layer in a wider type than the one before."""

    time: float
    error: float
    measured: bool
    """Whether the error was found on the held-out samples, and not estimated from the layers' own."""
    layer: str | None
    precision: Precision | None
    """What that layer changes to."""
    chosen: bool


@dataclass(frozen=True)
class Figures:
    bytes: int
    time: float
    measured: bool
    """Whether the time comes from the records of a tuning, and not from the cost model."""


@dataclass(frozen=True)
class Port:
    """An input or output that has become integers: `real = scale * (stored - zero_point)`."""

    name: str
    dtype: str
    scale: float
    zero_point: int


@dataclass(frozen=True)
class Quantization:
    target: str
    error: float
    """On the held-out samples: the root mean square of the difference from float, over that of the float output."""
    largest_error: float
    """The largest difference there, as a share of the output's largest value."""
    top1_agreement: float | None
    max_error: float
    within_budget: bool
    """Only pins, or integer inputs and outputs, can make it false. Such a model is not written."""
    calibration_samples: int
    held_out_samples: int
    before: Figures
    after: Figures
    unit: str
    """Of all times: "seconds", "cycles" or "instructions"."""
    layers: tuple[LayerChoice, ...]
    curve: tuple[CurvePoint, ...]
    integer_ports: tuple[Port, ...]
    warnings: tuple[str, ...]
