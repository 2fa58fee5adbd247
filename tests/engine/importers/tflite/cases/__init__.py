"""Small models for every operator, in every arithmetic that it has. Importing a module adds its cases."""

from tests.engine.importers.tflite.cases import (  # noqa: F401
    activations,
    arithmetic,
    custom,
    found,
    layers,
    reductions,
    shapes,
    spectra,
    stablehlo,
    stateful,
)
from tests.engine.importers.tflite.cases.drawing import CASES

__all__ = ["CASES"]
