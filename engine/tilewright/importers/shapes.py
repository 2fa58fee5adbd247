"""Gives each dynamic dimension of a model's inputs the size or the range that the user asks for."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.errors import UserError
from tilewright.graph import GraphBuilder
from tilewright.importers.usual_shapes import usual_ranges, usual_shapes
from tilewright.tensor import DType, Shape, require_equal, whole

Extents = tuple[int | range, ...]
"""A size or a range of sizes for each dimension."""
Shapes = Mapping[str, Sequence[int | range]]
UNNAMED = "?"
"""A dynamic dimension that has no name."""
UNBOUNDED = 2**31 - 1
"""The end of a file's range that has none."""


@dataclass(frozen=True)
class DeclaredInput:
    name: str
    dtype: DType
    dimensions: tuple[int | str, ...] | None
    """A dynamic dimension is its name. None if the model does not even state the rank."""
    ranges: tuple[tuple[str, range], ...] = ()
    """What the file allows those dimensions for which it says so."""

    def within(self, ranges: Mapping[str, range]) -> "DeclaredInput":
        return replace(self, ranges=tuple(pair for pair in ranges.items() if pair[0] in (self.dimensions or ())))

    def describe(self) -> str:
        ends = {label: f"{label}={x.start}..{x[-1] if x.stop < UNBOUNDED else ''}" for label, x in self.ranges}
        words = [ends.get(str(d), str(d)) for d in self.dimensions or ()]
        return "(any rank)" if self.dimensions is None else f"({', '.join(words)})"


class MissingShapes(UserError):
    """The model has dynamic inputs. `inputs` are those that still need a shape."""

    def __init__(self, message: str, inputs: Sequence[DeclaredInput] = ()) -> None:
        super().__init__(message)
        self.inputs = tuple(inputs)


class NeedsContext(MissingShapes):
    """Some of those inputs are a decoder's past, which the library could keep."""


def fixed_shapes(inputs: Sequence[DeclaredInput], given: Shapes) -> dict[str, Extents]:
    """Each input's shape. A size given for a named dimension holds wherever that name appears."""
    declared = {item.name: item for item in inputs}
    for name, shape in given.items():
        if name not in declared:
            raise UserError(f"there is no input '{name}'; the inputs are {', '.join(map(repr, declared)) or 'none'}")
        _check(declared[name], shape)
    sizes = _own_ranges(inputs) | stated_sizes(inputs, given)
    shapes = {name: tuple(map(_plain, shape)) for name, shape in given.items()}
    for item in inputs:
        if item.dimensions is not None and all(isinstance(d, int) or d in sizes for d in item.dimensions):
            shapes.setdefault(item.name, tuple(d if isinstance(d, int) else sizes[d] for d in item.dimensions))
    missing = [item for item in inputs if item.name not in shapes]
    if missing:
        usual, ranges = proposed_shapes(inputs, given), proposed_ranges(inputs, given)
        raise MissingShapes("\n".join(_request(item, usual[item.name], ranges[item.name]) for item in missing), missing)
    return shapes


def _own_ranges(inputs: Sequence[DeclaredInput]) -> dict[int | str, int | range]:
    return {label: _plain(x) for item in inputs for label, x in item.ranges if x.stop < UNBOUNDED}


def sizes_by_name(inputs: Sequence[DeclaredInput], shapes: Mapping[str, Shape]) -> dict[str, int]:
    pairs = (pair for item in inputs for pair in zip(item.dimensions or (), shapes[item.name], strict=False))
    return {label: size for label, size in pairs if isinstance(label, str)}


def stated_sizes(inputs: Sequence[DeclaredInput], given: Shapes) -> dict[int | str, int | range]:
    """By the dimensions' names."""
    declared = {item.name: item.dimensions for item in inputs}
    named = (pair for name, shape in given.items() for pair in zip(declared.get(name) or (), shape, strict=False))
    return {label: _plain(size) for label, size in named if label not in (UNNAMED, "None")}


def input_shapes(builder: GraphBuilder, inputs: Sequence[DeclaredInput], given: Shapes) -> dict[str, Shape]:
    """From `fixed_shapes`, with a size of the builder's for each range. Dimensions of one name and range share it."""
    places = {item.name: size_names(item, len(given[item.name])) for item in inputs}
    extents = {name: list(shape) for name, shape in given.items()}
    for label in dict.fromkeys(builder.wishes.joined.values()):
        group = [place for place, own in builder.wishes.joined.items() if own == label]
        shared = _shared([extents[name][k] for name, k in group], label)
        for name, k in group:
            places[name][k], extents[name][k] = label, shared
    typical = _typical_sizes(builder.wishes.typical, extents, places)
    sizes: dict[tuple[str, range], int] = {}

    def size(label: str, extent: int | range) -> int:
        if isinstance(extent, range) and (label, extent) not in sizes:
            sizes[label, extent] = new = builder.size(label, extent[0], extent[-1], typical.get((label, extent)))
            with builder.operator(label):
                require_equal((new - extent[0]) % extent.step, 0)
        return sizes[label, extent] if isinstance(extent, range) else extent

    return {name: tuple(map(size, labels, extents[name])) for name, labels in places.items()}


def _shared(extents: Sequence[int | range], label: str) -> int | range:
    """The sizes that all of them allow."""
    ranges = [x if isinstance(x, range) else range(x, x + 1) for x in extents]
    step, last = math.lcm(*(x.step for x in ranges)), min(x[-1] for x in ranges)
    candidates = range(start := max(x[0] for x in ranges), min(start + step, last + 1))
    if (first := next((n for n in candidates if all(n in x for x in ranges)), None)) is None:
        texts = " and ".join(extents_text([x]) for x in dict.fromkeys(extents))
        raise UserError(f"the model needs one size for '{label}' and what must equal it, but {texts} share none")
    return _plain(range(first, last + 1, step))


def size_names(item: DeclaredInput, rank: int) -> list[str]:
    named = enumerate(item.dimensions or [UNNAMED] * rank)
    return [d if isinstance(d, str) and d not in (UNNAMED, "None") else f"{item.name}_{k}" for k, d in named]


def _typical_sizes(
    wished: Mapping[str, Shape], extents: Shapes, places: Mapping[str, Sequence[str]]
) -> dict[tuple[str, int | range], int]:
    found: dict[tuple[str, int | range], int] = {}
    for name, shape in wished.items():
        if name not in places:
            raise UserError(f"--typical names '{name}', but the inputs are {', '.join(map(repr, places)) or 'none'}")
        allowed = [x if isinstance(x, range) else [x] for x in extents[name]]
        if len(shape) != len(allowed) or not all(map(operator.contains, allowed, shape)):
            raise UserError(
                f"input '{name}' takes {extents_text(extents[name])}, so {extents_text(shape)} cannot be typical of it"
            )
        found.update(zip(zip(places[name], extents[name], strict=True), shape, strict=True))
    return found


def extents_text(extents: Sequence[int | range]) -> str:
    """As `--shape` takes them."""
    return "x".join(f"{x.start}..{x.stop - 1}" if isinstance(x, range) else str(x) for x in extents)


def _plain(extent: int | range) -> int | range:
    """A range of one size is that size."""
    return (extent if len(extent) > 1 else extent[0]) if isinstance(extent, range) else whole(extent)


def proposed_shapes(inputs: Sequence[DeclaredInput], shapes: Shapes) -> dict[str, Shape]:
    """Usual ones, which agree with each other and with those that are given."""
    given = {name: [x[-1] if isinstance(x, range) else x for x in shape] for name, shape in shapes.items()}
    declared = {item.name: item.dimensions for item in inputs if item.dimensions is not None}
    usual = {item.name: tuple(given.get(item.name, (1, 128))) for item in inputs} | usual_shapes(declared, given)
    for item in (item for item in inputs if item.ranges and item.name not in given):
        limits = [dict(item.ranges).get(str(d), range(UNBOUNDED)) for d in item.dimensions or ()]
        usual[item.name] = tuple(min(max(n, x[0]), x[-1]) for x, n in zip(limits, usual[item.name], strict=True))
    return usual


def proposed_ranges(inputs: Sequence[DeclaredInput], shapes: Shapes, *, batches: bool = True) -> dict[str, Extents]:
    """As `proposed_shapes`, with a usual range for each dimension of a kind that varies from call to call."""
    declared = {item.name: item.dimensions for item in inputs if item.dimensions is not None}
    usual, stated = proposed_shapes(inputs, shapes), _own_ranges(inputs) | stated_sizes(inputs, shapes)
    least: dict[int | str, int] = {label: _lowest(x.start) for item in inputs for label, x in item.ranges}

    def extent(label: int | str, sizes: range | None, size: int) -> int | range:
        return stated.get(label, (sizes and range(max(sizes.start, least.get(label, 0)), sizes.stop)) or size)

    ranges: dict[str, Extents] = {
        name: tuple(map(extent, declared[name], own, usual[name]))
        for name, own in usual_ranges(declared, batches=batches).items()
    }
    return {**usual, **ranges, **{name: tuple(shape) for name, shape in shapes.items() if name in usual}}


def _check(item: DeclaredInput, extents: Sequence[int | range]) -> None:
    if any(isinstance(x, range) and (not x or x.step < 0) for x in extents):
        raise UserError(f"a range of input '{item.name}' is empty or descends; give the least size first")
    wanted, shape = item.dimensions, tuple(map(_plain, extents))
    fits = wanted is None or (
        len(wanted) == len(shape) and all(isinstance(d, str) or d == n for d, n in zip(wanted, shape, strict=True))
    )
    for label, extent in zip(wanted or (), shape, strict=False):
        allowed, sizes = dict(item.ranges).get(str(label)), extent if isinstance(extent, range) else [extent]
        fits = fits and (allowed is None or _lowest(allowed.start) <= sizes[0] <= sizes[-1] < allowed.stop)
    if not fits or any((x[0] if isinstance(x, range) else x) < 0 for x in shape):
        text = extents_text(shape) if any(isinstance(x, range) for x in shape) else shape
        raise UserError(f"input '{item.name}' has shape {item.describe()}, so it cannot be {text}")


def _lowest(least: int) -> int:
    """PyTorch starts a range at 2 unless it is told otherwise, and runs smaller sizes all the same."""
    return least if least > 2 else 0


def _request(item: DeclaredInput, usual: Shape, ranges: Extents) -> str:
    example = extents_text(usual) + f", or ranges as in {item.name}={extents_text(ranges)}" * (ranges != usual)
    return f"input '{item.name}' has dynamic shape {item.describe()}; give --shape {item.name}={example}"
