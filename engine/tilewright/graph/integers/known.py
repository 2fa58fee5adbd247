"""Numbers that are known at build time, such as scales: one, or one for each value of a few indices."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import UserError
from tilewright.graph.pruning import dag_of
from tilewright.tensor import (
    Array,
    Axis,
    Const,
    DType,
    Expr,
    Load,
    Op,
    Opcode,
    Partial,
    SizeOf,
    Tensor,
    axes_in,
    is_constant,
    rewrite,
    te,
    walk,
)
from tilewright.tensor.evaluate import evaluate

_MOST_NUMBERS = 1 << 24


class NeedsFloats(Exception):
    """No integer arithmetic comes near enough. The text completes "it computes in floats, since …"."""


@dataclass(frozen=True, eq=False, repr=False)
class Table(Tensor):
    """A constant placeholder that brings its data."""

    data: Array = field(kw_only=True)

    @staticmethod
    def of(data: Array, name: str = "") -> "Table":
        """One with no name is new to the graph."""
        return Table(name, data.shape, (DType.of(data),), constant=True, data=data)


class Place(NamedTuple):
    at: Expr
    extent: int


def _operator(function: Callable[[Any, Any], Any]) -> Callable[["Known", "Known | float"], "Known"]:
    return lambda left, right: joined(function, left, right)


@dataclass(frozen=True, eq=False)
class Known:
    """`numbers[places]`, in float64."""

    numbers: Array
    places: tuple[Place, ...] = ()

    __add__, __sub__ = _operator(operator.add), _operator(operator.sub)
    __mul__, __truediv__ = _operator(operator.mul), _operator(operator.truediv)

    @property
    def peak(self) -> float:
        return float(np.abs(self.numbers).max(initial=0))

    @property
    def scalar(self) -> float | None:
        return None if self.places else float(self.numbers)

    @property
    def axes(self) -> set[Axis]:
        return {axis for place in self.places for axis in axes_in(place.at)}

    def is_whole(self, tolerance: float = 1e-9) -> bool:
        return bool(np.isfinite(self.numbers).all()) and (self - self.rounded()).peak <= tolerance

    def rounded(self) -> "Known":
        return Known(np.asarray(np.rint(self.numbers)), self.places)

    def stored(self, dtype: DType) -> Expr:
        """As a literal, or from a table of the model's."""
        data = np.asarray(self.numbers if dtype.is_float else np.rint(self.numbers)).astype(dtype.numpy, order="C")
        return Table.of(data)[[place.at for place in self.places]] if self.places else te.const(data.item(), dtype)

    def along(self, axes: Sequence[Axis]) -> Array:
        """With a dimension for each of these axes, which has one element if the numbers do not depend on it."""
        own = [Place(axis, axis.extent if axis in self.axes else 1) for axis in axes]
        return _evaluated(self.stored(DType.FLOAT64), own, lambda node, new: new.get(Place(node, _extent(node)), node))


def number(value: float) -> Known:
    return Known(np.asarray(value, np.float64))


def joined(function: Callable[..., Any], *operands: Known | float) -> Known:
    """A NumPy function of several, at the places of them all."""
    parts = [x if isinstance(x, Known) else number(x) for x in operands]
    places = tuple(dict.fromkeys(place for part in parts for place in part.places))
    _require_room(places)

    def spread(part: Known) -> Array:
        order = np.argsort([places.index(place) for place in part.places]).tolist()
        return part.numbers.transpose(order).reshape([x.extent if x in part.places else 1 for x in places])

    with np.errstate(all="ignore"):
        return Known(np.asarray(function(*map(spread, parts)), np.float64), places)


def known_along(numbers: Array, axes: tuple[Axis, ...]) -> Known:
    """From an array as `Known.along` gives it."""
    places = [Place(axis, extent) for axis, extent in zip(axes, numbers.shape, strict=True) if extent != 1]
    return Known(numbers.reshape([place.extent for place in places]), tuple(places))


def summed(terms: Known, axes: tuple[Axis, ...], over: tuple[Axis, ...]) -> Known:
    if terms.axes.isdisjoint(over):
        return terms * math.prod(axis.extent for axis in over)
    repeats = math.prod(axis.extent for axis in over if axis not in terms.axes)
    return known_along(terms.along((*axes, *over)).sum(tuple(range(-len(over), 0))) * repeats, axes)


def operands_of(root: Expr) -> list[Expr]:
    """The nodes under an expression, children first, but for those that only make a load's indices."""
    found: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in found:
            for child in () if isinstance(node, Load) else node.children():
                visit(child)
            found[node] = None

    visit(root)
    return list(found)


def is_data(node: Expr) -> bool:
    return isinstance(node, SizeOf | Partial) or (isinstance(node, Load) and not is_constant(node.tensor))


def is_known(node: Expr) -> bool:
    return not any(map(is_data, operands_of(node)))


def known(root: Expr) -> Known:
    """The value of an expression that `is_known`, with each operation in its own type."""
    if isinstance(root, Const):
        return number(root.value)
    nodes = operands_of(root)
    # Indices are not free of one another where a select may keep some in range.
    if any(isinstance(x, Axis) or (isinstance(x, Op) and x.code is Opcode.SELECT) for x in nodes):
        if any(map(is_data, walk([root]))):
            raise NeedsFloats("it chooses between constants at places that depend on the data")
        places = [Place(x, x.extent) for x in walk([root]) if isinstance(x, Axis)]
        numbers = _evaluated(root, places, lambda node, new: new.get(Place(node, _extent(node)), node))
    else:
        loads = [node for node in nodes if isinstance(node, Load)]
        places = list(dict.fromkeys(place for load in loads for place in _places(load) if place))
        numbers = _evaluated(root, places, lambda node, new: _at(node, new) if node in loads else node)
    long = [place for place in places if place.extent != 1]
    return Known(numbers.reshape([place.extent for place in long]), tuple(long))


def _extent(node: Expr) -> int:
    return node.extent if isinstance(node, Axis) else -1


def _places(load: Load) -> list[Place | None]:
    pairs = zip(load.indices, load.tensor.bounds, strict=True)
    return [None if isinstance(index, Const) else Place(index, extent) for index, extent in pairs]


def _at(load: Expr, axes: dict[Place, Expr]) -> Expr:
    assert isinstance(load, Load)
    return load.with_children(tuple(axes[x] if x else own for x, own in zip(_places(load), load.indices, strict=True)))


def _evaluated(root: Expr, places: Sequence[Place], moved: Callable[[Expr, dict[Place, Expr]], Expr]) -> Array:
    """`moved` gives a node as it is with new axes for the places, or else the node itself."""
    _require_room(places)

    def value(*axes: Expr) -> Expr:
        new = dict(zip(places, axes, strict=True))
        return replaced(root, lambda node: moved(node, new)).astype(DType.FLOAT64)

    dag = dag_of([te.compute([place.extent for place in places], value)])
    tables = [tensor.data for tensor in dag.inputs if isinstance(tensor, Table)]
    try:
        if len(tables) == len(dag.inputs) and not dag.symbols:
            return evaluate(dag, tables)[0]
    except UserError:
        pass
    raise NeedsFloats("one of its constants has no value until the model runs")


def replaced(root: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """With `change` applied from the top down, and no further where it has changed a node."""
    done: dict[Expr, Expr] = {}

    def visit(node: Expr) -> Expr:
        if node not in done:
            new = change(node)
            done[node] = node.with_children(tuple(map(visit, node.children()))) if new is node else new
        return done[node]

    return visit(root)


def _require_room(places: Iterable[Place]) -> None:
    if math.prod(place.extent for place in places) > _MOST_NUMBERS:
        raise NeedsFloats("its scales would take too large a table")


class Sharing:
    """Makes equal expressions one object, so that `is` compares them."""

    def __init__(self) -> None:
        self._nodes: dict[object, Expr] = {}

    def __call__(self, root: Expr) -> Expr:
        return rewrite([root], lambda node: self._nodes.setdefault(_key(node), node))[0]


def _key(node: Expr) -> object:
    match node:
        case Const(value, dtype):
            return repr(value), dtype
        case Op(code, args, dtype):
            return code, args, dtype
        case Load(tensor, indices, position):
            return tensor, indices, position
        case SizeOf(size):
            return (size,)
    return node
