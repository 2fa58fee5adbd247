"""Small models for every operator, in every arithmetic that it has. Importing a module adds its cases."""

from tests.engine.importers.tflite.cases import activations, arithmetic, custom, layers, reductions, shapes, stateful  # noqa: F401
from tests.engine.importers.tflite.cases.drawing import CASES

__all__ = ["CASES"]
