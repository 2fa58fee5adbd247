"""Fixes the dynamic dimensions of a model's inputs from the shapes that the user gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.errors import UserError
from tilewright.importers.usual_shapes import usual_shapes
from tilewright.tensor import DType, Shape

Shapes = Mapping[str, Sequence[int]]
UNNAMED = "?"
"""A dynamic dimension that has no name."""


@dataclass(frozen=True)
class DeclaredInput:
    name: str
    dtype: DType
    dimensions: tuple[int | str, ...] | None
    """A dynamic dimension is its name. None if the model does not even state the rank."""

    def describe(self) -> str:
        return "(any rank)" if self.dimensions is None else f"({', '.join(map(str, self.dimensions))})"


class MissingShapes(UserError):
    """The model has dynamic inputs. `inputs` are those that still need a shape."""

    def __init__(self, message: str, inputs: Sequence[DeclaredInput] = ()) -> None:
        super().__init__(message)
        self.inputs = tuple(inputs)


def fixed_shapes(inputs: Sequence[DeclaredInput], given: Shapes) -> dict[str, Shape]:
    """Each input's shape. A size given for a named dimension holds wherever that name appears."""
    declared = {item.name: item for item in inputs}
    sizes: dict[int | str, int] = {}
    for name, shape in given.items():
        if name not in declared:
            raise UserError(f"there is no input '{name}'; the inputs are {', '.join(map(repr, declared)) or 'none'}")
        _check(declared[name], shape)
        named = zip(declared[name].dimensions or (), shape, strict=False)
        sizes.update((label, size) for label, size in named if label not in (UNNAMED, "None"))
    shapes = {name: tuple(map(int, shape)) for name, shape in given.items()}
    for item in inputs:
        if item.dimensions is not None and all(isinstance(d, int) or d in sizes for d in item.dimensions):
            shapes.setdefault(item.name, tuple(d if isinstance(d, int) else sizes[d] for d in item.dimensions))
    missing = [item for item in inputs if item.name not in shapes]
    if missing:
        usual = proposed_shapes(inputs, given)
        raise MissingShapes("\n".join(_request(item, usual[item.name]) for item in missing), missing)
    return shapes


def proposed_shapes(inputs: Sequence[DeclaredInput], given: Shapes) -> dict[str, Shape]:
    """Usual ones, which agree with each other and with those that are given."""
    declared = {item.name: item.dimensions for item in inputs if item.dimensions is not None}
    return {item.name: tuple(given.get(item.name, (1, 128))) for item in inputs} | usual_shapes(declared, given)


def _check(item: DeclaredInput, shape: Sequence[int]) -> None:
    wanted = item.dimensions
    fits = wanted is None or (
        len(wanted) == len(shape) and all(isinstance(d, str) or d == n for d, n in zip(wanted, shape, strict=True))
    )
    if not fits or min(shape, default=0) < 0:
        raise UserError(f"input '{item.name}' has shape {item.describe()}, so it cannot be {tuple(map(int, shape))}")


def _request(item: DeclaredInput, usual: Shape) -> str:
    example = "x".join(map(str, usual))
    return f"input '{item.name}' has dynamic shape {item.describe()}; give --shape {item.name}={example}"
