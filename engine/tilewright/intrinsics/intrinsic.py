"""An instruction that computes a whole tile: what it computes, what it needs, and how it is spelled."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.targets import Target
from tilewright.tensor import Contraction, DType, axes_in, depth_of, stage_text, te
from tilewright.tensor.expr import Axis, Const, Expr, Load, Op, Opcode, Partial, Reduce, Tensor


@dataclass(frozen=True, eq=False)
class Intrinsic:
    name: str
    features: tuple[str, ...]
    """What a target needs to have the instruction."""
    pattern: Tensor
    """A sum of any rank. Each index of its inputs is a bare axis, and each input has all the reducing ones."""
    spelling: str
    """Lines of LLVM IR, each `%name = ...`, of which the last gives `%total` plus the pattern's result.

    `%a` is the input named a, as one vector in row-major order, and `$a` is its type. Half-width floats come as their
    bits. A line stands in the outermost loop that has its operands, so one that reads none runs once, on entry.
    """
    cycles: float
    """Between two of them, when nothing else holds them up."""
    pace: Callable[[Target], float] = lambda _: 1.0
    """How many times faster than that a target runs them."""
    registers: int | None = None
    """How many registers can hold its results, if it cannot use all the usual ones."""
    precision: str | None = None
    """The precision at which the user allows float32 operands to be rounded for it."""
    rounding: Callable[[Expr], Expr] | None = None
    """How they are rounded for a warp's instruction, if not by a cast."""
    by_warp: bool = False
    """Whether the threads of a GPU's warp compute it together."""
    in_tiles: bool = False
    """It works on AMX's tile registers, and `spelling` is its name. Only a timed trial may choose it."""
    only_on: str | None = None
    """The architecture, where another has features of the same names."""
    width_cost: float = 0.0
    """The share by which each vector of a register tile's width slows it, beyond what its loads explain."""

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The loops that it replaces, outermost first."""
        return (*self.pattern.axes, *self.pattern.reduce_axes)

    @cached_property
    def layouts(self) -> Mapping[str, list[int]]:
        """For each input, the places among `axes` of its dimensions."""
        return {load.tensor.name: list(map(self.axes.index, load.indices)) for load in self.pattern.loads()}

    @cached_property
    def factors(self) -> tuple[DType, DType] | None:
        """The types of the data and of the weights, if it plainly multiplies them."""
        found = Contraction.of(self.pattern)
        return (found.data.dtype, found.weights.dtype) if found and found.multiplies else None

    @property
    def rows(self) -> int:
        return math.prod(self.pattern.shape[:-1])

    @property
    def columns(self) -> int:
        return math.prod(self.pattern.shape[-1:])

    @property
    def depth(self) -> int:
        return depth_of(self.pattern)

    @property
    def text(self) -> str:
        inputs = " and ".join(f"{load.tensor.name} {load.dtype}" for load in self.pattern.loads())
        return f"{stage_text(self.pattern)} with {inputs}"

    def cycles_on(self, target: Target) -> float:
        return self.cycles / self.pace(target)

    def runs_on(self, target: Target) -> bool:
        return self.only_on in (None, target.architecture) and all(map(target.has, self.features))

    def rounded(self, value: Expr) -> Expr:
        return self.rounding(value) if self.rounding else value.astype(self.pattern.loads()[0].dtype)

    def matches(self, tensor: Tensor, loops: Sequence[Collection[str]] = ()) -> bool:
        """Whether the tensor is the same reduction of the same arithmetic, on operands of the same types.

        `loops` names the tensor's axes that each of the tile's first loops runs over.
        """
        mine, theirs = self.pattern.body, tensor.body
        if not (isinstance(mine, Reduce) and isinstance(theirs, Reduce) and len(theirs.combine) == 1):
            return False
        if next(_pairings(mine.combine[0], theirs.combine[0]), None) is None:
            return False

        def moving(node: Expr) -> list[int]:
            return [place for place, names in enumerate(loops) if any(x.name in names for x in axes_in(node))]

        return self.operands(mine.values[0], theirs.values[0], moving) is not None

    def operands(self, own: Expr, term: Expr, moving: Callable[[Expr], list[int]]) -> dict[str, Expr] | None:
        """What stands for each input in `term`, given the pattern's `own`. None if it is other arithmetic.

        `moving` gives the places of the tile's loops that change an operand. Its input must have them all.
        """
        for pairs in _pairings(own, term):
            found = dict(pairs)
            if all(found[name] is x and set(moving(x)).issubset(self.layouts[name]) for name, x in pairs):
                return found
        return None


def _pairings(pattern: Expr, node: Expr) -> Iterator[list[tuple[str, Expr]]]:
    """Each way to pair the pattern's inputs with parts of the node."""
    if pattern.dtype is not node.dtype:
        return
    if isinstance(pattern, Load):
        yield [(pattern.tensor.name, node)]
    elif isinstance(pattern, Const) and isinstance(node, Const):
        yield from [[]] * (node.value == pattern.value)
    elif isinstance(pattern, Partial) and isinstance(node, Partial):
        yield from [[]] * (node.side == pattern.side)
    elif isinstance(pattern, Op) and isinstance(node, Op) and pattern.code is node.code:
        for args in [node.args, node.args[::-1]] if node.code in (Opcode.ADD, Opcode.MUL) else [node.args]:
            for parts in itertools.product(*map(_pairings, pattern.args, args)):
                yield [pair for part in parts for pair in part]


def product(formula: str, extents: Mapping[str, int], left: DType, right: DType) -> Tensor:
    """A pattern from a formula like einsum's, such as "ir,jr->ij". It sums `a` times `b` in int32 or in float32."""
    inputs, _, result = formula.partition("->")
    summed = {letter: te.axis(extent, letter) for letter, extent in extents.items() if letter not in result}

    def value(*index: Axis) -> Reduce:
        axes = summed | dict(zip(result, index, strict=True))
        a, b = (
            te.placeholder([extents[x] for x in letters], dtype, name)[[axes[x] for x in letters]]
            for letters, dtype, name in zip(inputs.split(","), (left, right), "ab", strict=True)
        )
        total = DType.FLOAT32 if left.is_float else DType.INT32
        return te.sum(a.astype(total) * b.astype(total), list(summed.values()))

    return te.compute([extents[letter] for letter in result], value, "dot")


def dot_product(lanes: int, depth: int, left: DType, right: DType) -> Tensor:
    """Each lane sums `depth` products."""
    return product("ir,ir->i", {"i": lanes, "r": depth}, left, right)


def accumulating(function: str, operands: str = "$a") -> str:
    """The spelling of a call that takes the total first, and then the bits of `a` and `b` as the type `operands`."""
    return f"""
        %left = bitcast $a %a to {operands}
        %right = bitcast $b %b to {operands}
        %sum = call $total @{function}($total %total, {operands} %left, {operands} %right)
    """
