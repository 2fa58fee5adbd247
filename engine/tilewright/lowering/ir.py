"""Loop IR: loops, conditions and stores over flat buffers.

Unrolled and vectorized loops stay loops here. Code generation writes them out, and it folds each condition that
depends on nothing but their indices.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, TypeAlias, TypeVar

from tilewright.lowering.packing import Blob
from tilewright.schedule import Affine, Annotation, Parameter, Scope
from tilewright.targets import rounded_up
from tilewright.tensor import INDEX, Axis, DType, Expr, Op, Opcode, bounds_of, walk

Role: TypeAlias = Literal["input", "constant", "output", "intermediate", "accumulator", "partial"]
"""A partial sum stands in for the accumulators during one block of a long sum."""
SUMS: tuple[Role, ...] = ("accumulator", "partial")
"""The roles of buffers that are meant to stay in registers."""


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    dtype: DType
    size: int
    role: Role
    scope: Scope = Scope.LOCAL
    length: int | None = None
    """Of an argument whose size varies: the elements that exist in a call. The caller may own no more than those."""
    is_in_place: bool = False
    """Whether it is an output of which the kernel writes only a part."""

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes


@dataclass(frozen=True, slots=True, eq=False)
class Index(Expr):
    affine: Affine
    dtype: DType = INDEX


@dataclass(frozen=True, slots=True, eq=False)
class Holds(Expr):
    """Whether `affine >= 0`."""

    affine: Affine
    dtype: DType = DType.BOOL


@dataclass(frozen=True, slots=True, eq=False)
class Read(Expr):
    """The element at `offset + dynamic`, where `dynamic` is the part that has no affine form."""

    buffer: Buffer
    offset: Affine
    dynamic: Expr | None
    dtype: DType

    @staticmethod
    def at(buffer: Buffer, offset: Affine) -> Read:
        return Read(buffer, offset, None, buffer.dtype)

    def children(self) -> tuple[Expr, ...]:
        return () if self.dynamic is None else (self.dynamic,)

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Read(self.buffer, self.offset, children[0], self.dtype)


@dataclass(frozen=True, slots=True, eq=False)
class Collective(Expr):
    """A value that the threads of a warp compute together, and always the whole value of a store.

    "shuffle" is `args[0]` of the thread whose lane differs in the bit `number`. For a tensor-core intrinsic, it is
    this thread's result `number`, from its elements of both matrices and of the sum so far.
    """

    name: str
    args: tuple[Expr, ...]
    number: int
    dtype: DType

    def children(self) -> tuple[Expr, ...]:
        return self.args

    def with_children(self, children: tuple[Expr, ...]) -> Expr:
        return Collective(self.name, children, self.number, self.dtype)


@dataclass(frozen=True, eq=False)
class Fold:
    """A reduction's update in parts, for code that combines many `terms` before it touches the targets."""

    terms: tuple[Expr, ...]
    identity: tuple[Expr, ...]
    combine: tuple[Expr, ...]
    """Over `Partial` nodes."""


@dataclass(frozen=True, eq=False)
class Store:
    """All values are computed before any is stored."""

    targets: tuple[Read, ...]
    values: tuple[Expr, ...]
    stage: str
    intrinsic: str | None = None
    """The instruction that does the work of the tensorized loops around this."""
    fold: Fold | None = None

    @cached_property
    def nodes(self) -> tuple[Expr, ...]:
        return tuple(walk((*self.values, *self.targets)))

    @cached_property
    def computed(self) -> tuple[Expr, ...]:
        """The values, and then the dynamic parts of the targets' offsets."""
        return (*self.values, *(index for target in self.targets for index in target.children()))

    @cached_property
    def loads(self) -> tuple[Read, ...]:
        return tuple(node for node in walk(self.computed) if isinstance(node, Read))


@dataclass(frozen=True, eq=False)
class For:
    """`var` runs over `range(start, stop)`, which is all or part of its extent."""

    var: Axis
    start: int
    stop: int
    annotation: Annotation
    body: Block
    stage: str
    loop: str
    limits: tuple[Affine, ...] = ()
    """It ends before `var` reaches any of these, and so may have no trip at all."""

    @property
    def trips(self) -> int:
        return self.stop - self.start

    def copies(self, lanes: int) -> int:
        """How often the body is written, with vectors of this many lanes."""
        if not self.annotation.is_static:
            return 1
        return self.trips if self.annotation is Annotation.UNROLL else -(-self.trips // lanes)


@dataclass(frozen=True, eq=False)
class If:
    """`then` runs where `condition >= 0`."""

    condition: Affine
    then: Block
    otherwise: Block = ()
    usually: bool | None = None
    """What the condition nearly always is, if the other side is for borders and remainders."""


@dataclass(frozen=True, eq=False)
class Allocate:
    """The buffers exist, uninitialised, while `body` runs."""

    buffers: tuple[Buffer, ...]
    body: Block


@dataclass(frozen=True, eq=False)
class Prefetch:
    """A hint, which may point outside the buffer."""

    buffer: Buffer
    byte: Affine


@dataclass(frozen=True, eq=False)
class Barrier:
    """The threads of a GPU's block wait for each other, and then see what the others have stored."""


Statement: TypeAlias = Store | For | If | Allocate | Prefetch | Barrier
Block: TypeAlias = tuple[Statement, ...]
Kind = TypeVar("Kind", bound=Statement)


@dataclass(frozen=True, eq=False)
class Launch:
    """Every thread of a GPU's grid runs `body`. A bound loop runs once, at the thread's index along its dimension."""

    stage: str
    axes: Mapping[Annotation, Axis]
    """The index of a thread's block along x, y and z, and then that of the thread in it."""
    body: Block
    shared: tuple[Buffer, ...]
    placed: tuple[Buffer, ...]
    """Those that the body allocates in shared memory, and in scratch. Any other is each thread's own."""

    @property
    def blocks(self) -> tuple[int, ...]:
        return tuple(axis.extent for dimension, axis in self.axes.items() if not dimension.is_thread)

    @property
    def threads(self) -> tuple[int, ...]:
        return tuple(axis.extent for dimension, axis in self.axes.items() if dimension.is_thread)

    @property
    def shared_bytes(self) -> int:
        return sum(rounded_up(buffer.bytes, 16) for buffer in self.shared)


@dataclass(frozen=True)
class Place:
    """Where in the kernel's scratch a buffer lies: in the part for all threads, or in each thread's own."""

    per_thread: bool
    offset: int


@dataclass(frozen=True, eq=False)
class Function:
    parameters: tuple[Buffer, ...]
    """Inputs, then constants, then outputs."""
    body: Block
    blobs: tuple[Blob, ...] = ()
    """What to pass for each constant."""
    places: Mapping[Buffer, Place] = field(default_factory=dict)
    """Allocated buffers that are missing here live on the stack, or in registers."""
    scratch_bytes: int = 0
    thread_scratch_bytes: int = 0
    launches: tuple[Launch, ...] = ()
    """On a GPU, the parts of the body, which run one after another."""
    detour: Detour | None = None
    sizes: Mapping[Parameter, Expr] = field(default_factory=dict)
    """How to work out, before the body runs, each size in it that varies."""
    margins: tuple[int, ...] = ()
    """Sizes that no call makes negative."""
    alignment: int = 1
    """What the address of each argument should be a multiple of."""

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self.detour.guard, self.detour.direct) if self.detour else ()

    def scratch_for(self, threads: int) -> int:
        return self.scratch_bytes + threads * self.thread_scratch_bytes


@dataclass(frozen=True)
class Part:
    """A function that another calls, with the caller's scratch memory and those of its parameters that these number."""

    symbol: str
    """Only equal code has it, so that a library holds a part once, however many kernels call it."""
    function: Function = field(compare=False, repr=False)
    arguments: tuple[int, ...] = field(compare=False, repr=False)


@dataclass(frozen=True, eq=False)
class Detour:
    """`guard` runs first. If its status is not 0, `direct` runs in place of the function's own body."""

    guard: Part
    direct: Part


def may_fail(node: Expr) -> bool:
    """Whether computing just this node where it is not wanted might fault, or set the status."""
    if isinstance(node, Read):
        certain = node.buffer.size if node.buffer.length is None else bounds_of(node.buffer.length)[0]
        return node.dynamic is not None or node.offset.bounds[0] < 0 or node.offset.bounds[1] >= certain
    return isinstance(node, Op) and node.code is Opcode.CHECKED


def inside(statement: Statement) -> Block:
    """The statements directly inside it, on either side of a condition."""
    if isinstance(statement, If):
        return statement.then + statement.otherwise
    return statement.body if isinstance(statement, For | Allocate) else ()


def statements(block: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement, each before those inside it."""
    pending = list(reversed(block))
    while pending:
        yield (statement := pending.pop())
        pending += reversed(inside(statement))


def every(kind: type[Kind], block: Sequence[Statement]) -> Iterator[Kind]:
    return (statement for statement in statements(block) if isinstance(statement, kind))


def with_blocks(statement: Statement, change: Callable[[Block], Block]) -> Block:
    """The statement with `change` applied to each block directly inside it; nothing, if that leaves it empty."""
    if isinstance(statement, For | Allocate):
        body = change(statement.body)
        return (statement if body == statement.body else replace(statement, body=body),) if body else ()
    if isinstance(statement, If):
        then, otherwise = change(statement.then), change(statement.otherwise)
        if (then, otherwise) != (statement.then, statement.otherwise):
            statement = replace(statement, then=then, otherwise=otherwise)
        return (statement,) if then or otherwise else ()
    return (statement,)
