"""Scalar expressions, and the tensors that they read and define.

Nodes compare by identity and may be shared, so every walk over them remembers what it has seen.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import ClassVar, NoReturn, TypeAlias

import numpy as np

from tilewright.errors import UserError
from tilewright.tensor.dtype import INDEX, DType, Shape
from tilewright.tensor.layout import Layout
from tilewright.tensor.sizes import Size, Symbol, room_for, symbols_in, usual, whole

Operand: TypeAlias = "Expr | float"


class Opcode(StrEnum):
    """Integer arithmetic wraps, and integer division or remainder by zero gives zero."""

    ADD = "add"
    SUB = "sub"
    MUL = "mul"
    ROUNDED_MUL = "rounded_mul"  # never part of a fused multiply-add
    DIV = "div"  # integers round towards zero
    REM = "rem"  # takes the sign of the dividend, like C's % and fmod
    FLOORDIV = "floordiv"  # integers only
    FLOORMOD = "floormod"  # integers only; takes the sign of the divisor
    MIN = "min"  # NaN wins
    MAX = "max"
    NEG = "neg"
    ABS = "abs"
    AND = "and"  # bitwise on integers, logical on bool
    OR = "or"
    XOR = "xor"
    NOT = "not"
    SHL = "shl"  # the amount must be below the type's width
    SHR = "shr"  # arithmetic on signed types
    CLZ = "clz"  # leading zero bits
    LT = "lt"
    LE = "le"
    EQ = "eq"
    NE = "ne"
    SELECT = "select"  # only the chosen side may touch memory, so a condition can guard a load
    PICK = "pick"  # pick(i, a, b, ...) is its i-th option; all options must be safe to evaluate
    CAST = "cast"  # floats truncate towards zero; out of range, the result is some value of the type
    BITCAST = "bitcast"
    CHECKED = "checked"  # checked(i, n) is i as an index; outside [0, n) it is 0 and the kernel fails
    SQRT = "sqrt"
    FLOOR = "floor"
    CEIL = "ceil"
    ROUND = "round"  # ties to even
    TRUNC = "trunc"
    EXP = "exp"
    LOG = "log"
    TANH = "tanh"
    ERF = "erf"
    ERFC = "erfc"  # 1 - erf, without the cancellation
    SIN = "sin"
    COS = "cos"
    ATAN = "atan"
    POW = "pow"


COMPARISONS = frozenset({Opcode.LT, Opcode.LE, Opcode.EQ, Opcode.NE})
TRANSCENDENTALS = frozenset(
    {Opcode.EXP, Opcode.LOG, Opcode.TANH, Opcode.ERF, Opcode.ERFC, Opcode.SIN, Opcode.COS, Opcode.ATAN, Opcode.POW}
)


def _operator(code: Opcode, *, swap: bool = False) -> Callable[[Expr, Operand], Expr]:
    return lambda left, right: apply(code, right, left) if swap else apply(code, left, right)


class Expr:
    """A scalar value. Python's operators build expressions, except `==` and `!=`: use `equal` and `not_equal`."""

    __slots__ = ()
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to us
    dtype: DType

    __add__, __radd__ = _operator(Opcode.ADD), _operator(Opcode.ADD, swap=True)
    __sub__, __rsub__ = _operator(Opcode.SUB), _operator(Opcode.SUB, swap=True)
    __mul__, __rmul__ = _operator(Opcode.MUL), _operator(Opcode.MUL, swap=True)
    __truediv__, __rtruediv__ = _operator(Opcode.DIV), _operator(Opcode.DIV, swap=True)
    __floordiv__, __rfloordiv__ = _operator(Opcode.FLOORDIV), _operator(Opcode.FLOORDIV, swap=True)
    __mod__, __rmod__ = _operator(Opcode.FLOORMOD), _operator(Opcode.FLOORMOD, swap=True)
    __and__, __rand__ = _operator(Opcode.AND), _operator(Opcode.AND, swap=True)
    __or__, __ror__ = _operator(Opcode.OR), _operator(Opcode.OR, swap=True)
    __xor__, __rxor__ = _operator(Opcode.XOR), _operator(Opcode.XOR, swap=True)
    __lshift__, __rlshift__ = _operator(Opcode.SHL), _operator(Opcode.SHL, swap=True)
    __rshift__, __rrshift__ = _operator(Opcode.SHR), _operator(Opcode.SHR, swap=True)
    __lt__, __gt__ = _operator(Opcode.LT), _operator(Opcode.LT, swap=True)
    __le__, __ge__ = _operator(Opcode.LE), _operator(Opcode.LE, swap=True)
    __pow__, __rpow__ = _operator(Opcode.POW), _operator(Opcode.POW, swap=True)
    equal, not_equal = _operator(Opcode.EQ), _operator(Opcode.NE)

    def __neg__(self) -> Expr:
        return apply(Opcode.NEG, self)

    def __abs__(self) -> Expr:
        return apply(Opcode.ABS, self)

    def __invert__(self) -> Expr:
        return apply(Opcode.NOT, self)

    def __bool__(self) -> bool:
        raise UserError("an expression has no truth value until it runs; use select(), & and |, not if, and, or")

    def astype(self, dtype: DType | str) -> Expr:
        return self if self.dtype == dtype else Op(Opcode.CAST, (self,), DType(dtype))

    def bitcast(self, dtype: DType) -> Expr:
        return self if self.dtype is dtype else Op(Opcode.BITCAST, (self,), dtype)

    def children(self) -> tuple[Expr, ...]:
        return ()

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return self


@dataclass(frozen=True, slots=True, eq=False)
class Const(Expr):
    value: float
    dtype: DType


@dataclass(frozen=True, slots=True, eq=False)
class Axis(Expr):
    """A variable that runs over `range(extent)`, or at run time over only the first `size` of those."""

    name: str
    extent: int
    dtype: DType = INDEX
    size: Size | None = None
    first: ClassVar[int] = 0

    @staticmethod
    def over(name: str, length: int) -> Axis:
        return Axis(name, room_for(length), INDEX, length) if isinstance(length, Size) else Axis(name, whole(length))

    @property
    def length(self) -> int:
        return self.extent if self.size is None else self.size


@dataclass(frozen=True, slots=True, eq=False)
class SizeOf(Expr):
    """The value of a size that varies."""

    size: Size
    dtype: DType = INDEX


@dataclass(frozen=True, slots=True, eq=False)
class Op(Expr):
    code: Opcode
    args: tuple[Expr, ...]
    dtype: DType

    def children(self) -> tuple[Expr, ...]:
        return self.args

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Op(self.code, children, self.dtype)


@dataclass(frozen=True, slots=True, eq=False)
class Load(Expr):
    tensor: Tensor
    indices: tuple[Expr, ...]
    field: int
    dtype: DType

    def children(self) -> tuple[Expr, ...]:
        return self.indices

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Load(self.tensor, children, self.field, self.dtype)


@dataclass(frozen=True, slots=True, eq=False)
class Partial(Expr):
    """In a combiner: one field of the left (0) or right (1) partial result."""

    side: int
    field: int
    dtype: DType


@dataclass(frozen=True, slots=True, eq=False)
class Reduce:
    """`values` folded over `axes`, in any order: `combine` is associative and commutative."""

    axes: tuple[Axis, ...]
    values: tuple[Expr, ...]
    identity: tuple[Const, ...]
    combine: tuple[Expr, ...]

    def _refuse(self, *_: object) -> NoReturn:
        raise UserError("a reduction must be the whole value of a compute; read its result in a second compute")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __pow__ = __neg__ = __abs__ = __lt__ = __gt__ = astype = _refuse

    @property
    def code(self) -> Opcode | None:
        """The operation, when this folds one value with a single one."""
        match self.combine:
            case (Op(code, (Partial(0), Partial(1))),):
                return code
        return None


@dataclass(frozen=True, slots=True, eq=False)
class Scatter:
    """`base` everywhere; then, at each point of `axes` in order, `combine(old, value)` is stored at `indices`."""

    base: Expr
    axes: tuple[Axis, ...]
    indices: tuple[Expr, ...]
    value: Expr
    combine: Expr
    in_place: bool = False
    """Whether the result's memory holds `base` already, so that only the points are stored."""


@dataclass(frozen=True, slots=True, eq=False)
class Scan:
    """Rows computed in order along the first axis. `values`, and the tensors under them, read `earlier` rows."""

    values: tuple[Expr, ...]
    earlier: Tensor


@dataclass(frozen=True, slots=True, eq=False)
class Earlier:
    """The body of the tensor through which a scan reads its own finished rows."""


Body: TypeAlias = Expr | Reduce | Scatter | Scan | Earlier


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A placeholder (no body), or a value for each point of `axes`. Reductions and scans may have several fields.

    `shape` may hold sizes that vary. `bounds`, `size`, `bytes` and `extents` are numbers, which leave room for any.
    """

    name: str
    shape: Shape
    dtypes: tuple[DType, ...]
    axes: tuple[Axis, ...] = ()
    body: Body | None = None
    constant: bool = False
    """A placeholder whose data is known at build time."""
    layout: Layout | None = None
    """How a kernel's input or output is stored; None is row-major."""
    label: str = ""
    """The name that the tensor had before it was given its canonical one."""
    rule: str | None = None
    """The custom schedule rule that this stage asks for."""
    sensitive: bool = False
    """Whether a later node would magnify an error in its last bits, so that no variant may round it differently."""
    symbol: Symbol | None = None
    """The size that this input of a kernel holds."""
    margins: tuple[int, ...] = ()
    """Sizes that the kernel may take never to be negative, since the library has tested them."""

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{list(self.shape)}"

    @property
    def dtype(self) -> DType:
        return self.dtypes[0]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def bounds(self) -> Shape:
        return tuple(map(room_for, self.shape))

    @property
    def size(self) -> int:
        return math.prod(self.bounds)

    @property
    def count(self) -> int:
        """Of its elements, which may vary."""
        return math.prod(self.shape)

    @property
    def varies(self) -> bool:
        return any(isinstance(extent, Size) for extent in self.shape)

    @property
    def lengths(self) -> Shape:
        """Its shape, and then the lengths of the axes that it reduces or scatters over."""
        over = self.body.axes if isinstance(self.body, Reduce | Scatter) else ()
        return (*self.shape, *(axis.length for axis in over))

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        values = (node.size for node in self._nodes if isinstance(node, SizeOf))
        return symbols_in([*self.lengths, *values])

    @property
    def bytes(self) -> int:
        return self.size * sum(dtype.bytes for dtype in self.dtypes)

    @property
    def usual_bytes(self) -> int:
        """At the typical sizes."""
        return math.prod(map(usual, self.shape)) * sum(dtype.bytes for dtype in self.dtypes)

    @property
    def storage(self) -> Layout:
        return self.layout or Layout.plain(self.rank)

    @property
    def is_computed(self) -> bool:
        return self.body is not None and not isinstance(self.body, Earlier)

    @property
    def is_in_place(self) -> bool:
        return isinstance(self.body, Scatter) and self.body.in_place

    @property
    def reduce_axes(self) -> tuple[Axis, ...]:
        return self.body.axes if isinstance(self.body, Reduce) else ()

    @property
    def extents(self) -> dict[str, int]:
        """Of its spatial and reducing axes, by their names."""
        return {axis.name: axis.extent for axis in (*self.axes, *self.reduce_axes)}

    def __getitem__(self, indices: Operand | Sequence[Operand]) -> Expr:
        return self.load(indices if isinstance(indices, Sequence) else (indices,))

    def load(self, indices: Sequence[Operand], field: int = 0) -> Expr:
        if len(indices) != self.rank:
            raise UserError(f"{self!r} takes {self.rank} indices, but was given {len(indices)}")
        return Load(self, tuple(as_expr(i, INDEX).astype(INDEX) for i in indices), field, self.dtypes[field])

    def expressions(self) -> tuple[Expr, ...]:
        """Every expression of the body that can read a tensor or an axis."""
        match self.body:
            case Expr():
                return (self.body,)
            case Reduce(values=values) | Scan(values=values):
                return values
            case Scatter(base, _, indices, value):
                return (base, value, *indices)
        return ()

    def with_expressions(self, new: Sequence[Expr]) -> Tensor:
        """This tensor with `expressions()` replaced."""
        match self.body:
            case Expr():
                return replace(self, body=new[0])
            case Reduce() | Scan():
                return replace(self, body=replace(self.body, values=tuple(new)))
            case Scatter():
                return replace(self, body=replace(self.body, base=new[0], value=new[1], indices=tuple(new[2:])))
        return self

    def loads(self) -> tuple[Load, ...]:
        return self._loads

    @cached_property
    def _loads(self) -> tuple[Load, ...]:
        return tuple(node for node in self._nodes if isinstance(node, Load))

    @cached_property
    def _nodes(self) -> tuple[Expr, ...]:
        """Its loads and sizes."""
        return tuple(node for node in walk(self.expressions()) if isinstance(node, Load | SizeOf))


def as_expr(value: Operand, dtype: DType | None = None) -> Expr:
    """An expression as it is, or a number as a constant of `dtype` (by default bool, int32 or float32)."""
    if isinstance(value, Expr):
        return value
    if isinstance(value, Reduce):
        value._refuse()
    if isinstance(value, Size):
        return SizeOf(value).astype(dtype or INDEX)
    if not hasattr(value, "__float__"):
        raise UserError(f"{value!r} is neither a number nor an expression, such as the element x[i, j]")
    if dtype is None:
        is_whole = isinstance(value, int | np.integer)
        dtype = DType.BOOL if isinstance(value, bool | np.bool_) else INDEX if is_whole else DType.FLOAT32
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return Const(float(dtype.numpy.type(value)), dtype)
    if not dtype.lowest <= value <= dtype.highest or value != int(value):
        raise UserError(f"{value} is not a value of {dtype}; convert the other operand with astype()")
    return Const(int(value), dtype)


def unify(operands: Sequence[Operand], *, widen: bool = True) -> tuple[Expr, ...]:
    """Operands as expressions of one type. Numbers take the type of the expressions beside them."""
    if widen:
        operands = [x.astype(DType.FLOAT32) if isinstance(x, Expr) and x.dtype.is_half else x for x in operands]
    dtypes = {x.dtype for x in operands if isinstance(x, Expr)}
    if len(dtypes) > 1:
        raise UserError(f"cannot mix {' and '.join(sorted(dtypes))} in one operation; convert with astype()")
    guesses = dtypes or {as_expr(x).dtype for x in operands}
    dtype = DType.FLOAT32 if len(guesses) > 1 else guesses.pop()
    return tuple(as_expr(x, dtype) for x in operands)


def apply(code: Opcode, *operands: Operand) -> Expr:
    """An operation on operands of one type."""
    args = unify(operands)
    return Op(code, args, DType.BOOL if code in COMPARISONS else args[0].dtype)


def walk(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Each distinct node under `roots` once, children first."""
    seen: set[Expr] = set()
    pending: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while pending:
        for node in pending[-1][1]:
            if node not in seen:
                seen.add(node)
                if children := node.children():
                    pending.append((node, iter(children)))
                    break
                yield node
        else:
            if (parent := pending.pop()[0]) is not None:
                yield parent


def rewrite(roots: Sequence[Expr], rule: Callable[[Expr], Expr]) -> tuple[Expr, ...]:
    """`roots` with `rule` applied to every node, children first. What was shared stays shared."""
    done: dict[int, Expr] = {}

    def visit(node: Expr) -> Expr:
        result = done.get(id(node))
        if result is None:
            old = node.children()
            new = tuple([visit(child) for child in old]) if old else old
            result = done[id(node)] = rule(node if new == old else node.with_children(new))
        return result

    return tuple(visit(root) for root in roots)


def substitute(roots: Sequence[Expr], values: Mapping[Axis, Expr]) -> tuple[Expr, ...]:
    return rewrite(roots, lambda node: values.get(node, node) if isinstance(node, Axis) else node)


def combined(combine: Sequence[Expr], left: Sequence[Expr], right: Sequence[Expr]) -> tuple[Expr, ...]:
    """A combiner applied to two partial results."""
    return rewrite(combine, lambda node: (left, right)[node.side][node.field] if isinstance(node, Partial) else node)
