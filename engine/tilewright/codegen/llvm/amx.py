"""Tensorized loops on AMX, whose operands come from memory and whose sums stay in tile registers.

    for r:                                  for r:
      unroll i, j:                   ->       load a0, b0, b1, a1;  tmm0 += a0 b0, ... tmm3 += a1 b1
        sums[i, j] += a[i, r] b[r, j]       unroll i, j:
                                              sums[i, j] += tmm;  tmm = 0

The accumulators are zero outside such a sum. An operand that is cut short, or does not lie in even rows, goes through a
copy on the stack.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from functools import partial

from tilewright.codegen.llvm.expressions import Expressions
from tilewright.codegen.llvm.tiles import Tile, lanes_of, tensorized_store
from tilewright.codegen.llvm.writer import Value, constant
from tilewright.errors import IllegalStep
from tilewright.intrinsics import INTRINSICS
from tilewright.intrinsics.amx import ACCUMULATORS, ROW_BYTES, ROWS
from tilewright.lowering.editing import axes_used, operands_of
from tilewright.lowering.ir import Allocate, Block, Buffer, For, If, Read, Statement, Store, every, with_blocks
from tilewright.schedule import Affine, Annotation, joined
from tilewright.tensor import Axis, DType, Expr, Op, Opcode

_UNSUPPORTED_CPU = 2
_OPERAND_REGISTERS = {"a": (4, 5), "b": (6, 7)}
_PALETTE = bytes([1, *[0] * 15, *[ROW_BYTES, 0] * 8, *[0] * 16, *[ROWS] * 8, *[0] * 8])
_CONFIGURATION = f"@amx.shapes = private constant [64 x i8] [{', '.join(f'i8 {x}' for x in _PALETTE)}], align 64"
_PERMISSION = """
@amx.granted = private global i8 0
declare i64 @syscall(i64, ...)
define private i1 @amx.is_allowed() nounwind {
  %granted = load atomic i8, ptr @amx.granted monotonic, align 1
  %known = icmp ne i8 %granted, 0
  br i1 %known, label %allowed, label %ask
ask:
  %error = call i64 (i64, ...) @syscall(i64 158, i64 4131, i64 18)
  %is_refused = icmp ne i64 %error, 0
  br i1 %is_refused, label %refused, label %note
note:
  store atomic i8 1, ptr @amx.granted monotonic, align 1
  br label %allowed
allowed:
  ret i1 true
refused:
  ret i1 false
}"""
"""arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA), which Linux grants to a whole process and its forks."""


def uses_tiles(block: Block) -> bool:
    return any(map(_is_on_tiles, every(Store, block)))


def _is_on_tiles(store: Store) -> bool:
    return store.intrinsic is not None and INTRINSICS[store.intrinsic].in_tiles


class TileRegisters:
    """Those of one LLVM function, whose other statements are written by `write`."""

    def __init__(self, expressions: Expressions, write: Callable[[Block], None]) -> None:
        self._expressions, self._write = expressions, write
        self._writer, self._indices, self._memory = expressions.writer, expressions.indices, expressions.memory
        self._stack = {name: self._writer.alloca(ROWS * ROW_BYTES, ROW_BYTES) for name in ("a", "b", "sums")}
        self._summed: set[Axis] | None = None
        """Inside a sum, the variables of its reducing loops."""
        self._accumulators: dict[object, int] = {}
        self._is_adding = False
        """Whether the sum's loops have ended, and its tiles are being added to their targets."""
        self._held: dict[int, object] = {}
        """What each operand's register holds, the least lately used first."""

    def if_allowed(self, write: Callable[[], None]) -> None:
        writer, configured = self._writer, partial(self.configured, write)
        if self._expressions.target.system != "linux":
            return configured()
        writer.module.declarations["amx.is_allowed"] = _PERMISSION
        refuse = partial(self._expressions.report, constant("i32", _UNSUPPORTED_CPU))
        return writer.branch(writer.here("i1", 0, "call i1 @amx.is_allowed()"), configured, refuse, usually=True)

    def configured(self, write: Callable[[], None]) -> None:
        """Each thread has registers of its own."""
        self.configure()
        write()
        self._do("tilerelease")

    def configure(self) -> None:
        """It also sets every register to zero."""
        self._writer.module.declarations["amx.shapes"] = _CONFIGURATION
        self._do("ldtilecfg", Value("@amx.shapes", "ptr"))

    def takes(self, loop: For) -> bool:
        """Writes the loop if it is a tile or a sum of tiles, and tells whether it did."""
        store = tensorized_store(loop) if loop.annotation is Annotation.TENSORIZED else None
        if self._summed is not None:
            if store:
                (self._add if self._is_adding else self._multiply)(Tile(self._expressions, loop, store))
            return bool(store)
        if (summed := _summed_in(loop)) is None:
            return False
        self._summed, self._accumulators, self._held = summed, {}, {}
        self._write((loop,))
        self._is_adding = True
        self._write(_once((loop,), summed))
        self._summed, self._is_adding = None, False
        self._memory.pointers = {x: at for x, at in self._memory.pointers.items() if at not in self._stack.values()}
        return True

    def _multiply(self, tile: Tile) -> None:
        inputs = {name: [tile.loops[place] for place in layout] for name, layout in tile.intrinsic.layouts.items()}
        masks = [tile.mask(loops) for loops in (*inputs.values(), tile.spatial)]
        if any(mask is not None and mask.known == (False,) for mask in masks):
            return
        sums = self._accumulators.setdefault(self._place(tile), len(self._accumulators))
        if sums >= ACCUMULATORS:
            raise IllegalStep(f"{tile.intrinsic.name} holds {ACCUMULATORS} tiles of sums; unroll fewer inside the sum")
        nodes = operands_of(tile.store, tile.intrinsic, [loop.var for loop in tile.loops])
        operands = [self._operand(tile, name, nodes[name], loops) for name, loops in inputs.items()]
        self._do(tile.intrinsic.spelling, *map(_register, (sums, *operands)))

    def _operand(self, tile: Tile, name: str, node: Expr, loops: Sequence[For]) -> int:
        """The register that then holds it."""
        guards = _guards_within(tile, loops)
        axes = axes_used([node]).union(*(guard.axes for guard in guards)) - self._indices.running.keys()
        key = self._writer.place, node, {x: self._indices.fixed[x] for x in axes - {loop.var for loop in tile.loops}}
        own = [x for x in (*_OPERAND_REGISTERS[name], *self._held) if x in _OPERAND_REGISTERS[name]]
        register = next((x for x in own if self._held.get(x) == key), None)
        if register is None:
            register = next(x for x in own if x != own[-1])
            is_whole = tile.mask(loops) is None
            with self._indices.in_lanes(lanes_of(loops)):
                rows = self._memory.even_rows(node, ROWS) if is_whole and isinstance(node, Read) else None
            pointer, stride = rows or (self._copied(name, node, loops, guards), ROW_BYTES)
            self._do("tileloadd64", _register(register), pointer, constant("i64", stride))
        self._held.pop(register, None)
        self._held[register] = key
        return register

    def _copied(self, name: str, node: Expr, loops: Sequence[For], guards: Sequence[Affine]) -> Value:
        if guards:
            self._writer.store(Value("zeroinitializer", "i8", ROWS * ROW_BYTES), self._stack[name], ROW_BYTES)
        self._by_rows(loops, guards, Store((self._on_stack(name, node.dtype, loops),), (node,), name))
        return self._stack[name]

    def _add(self, tile: Tile) -> None:
        if (sums := self._accumulators.get(self._place(tile))) is None:
            return
        self._do("tilestored64", _register(sums), self._stack["sums"], constant("i64", ROW_BYTES))
        self._do("tilezero", _register(sums))
        (target,) = tile.store.targets
        total = Op(Opcode.ADD, (target, self._on_stack("sums", target.dtype, tile.spatial)), target.dtype)
        guards = [guard for guard in _guards_within(tile, tile.spatial) if guard.axes.isdisjoint(self._summed or ())]
        self._by_rows(tile.spatial, guards, Store((target,), (total,), tile.store.stage))

    def _by_rows(self, loops: Sequence[For], guards: Sequence[Affine], store: Store) -> None:
        statement: Statement = store
        for guard in guards:
            statement = If(guard, (statement,))
        for row in range(ROWS):
            self._indices.fixed[loops[0].var] = row
            with self._indices.in_lanes(lanes_of(loops[1:])):
                self._write((statement,))

    def _on_stack(self, name: str, dtype: DType, loops: Sequence[For]) -> Read:
        """Each is a new buffer, so that no load from it is taken for an earlier one."""
        buffer = Buffer(name, dtype, ROWS * ROW_BYTES // dtype.bytes, "intermediate")
        self._memory.pointers[buffer] = self._stack[name]
        self._memory.on_stack.add(buffer)
        return Read.at(buffer, joined([Affine.of(loop.var) for loop in loops], [loop.stop for loop in loops]))

    def _place(self, tile: Tile) -> object:
        (target,) = tile.store.targets
        with self._indices.in_lanes({loop.var: [0] for loop in tile.loops}):
            bases, numbers = self._indices.positions(target.offset)
        return target.buffer, bases, numbers[0]

    def _do(self, name: str, *arguments: Value) -> None:
        self._writer.do(self._writer.call_text("void", f"llvm.x86.{name}", arguments))


def _register(number: int) -> Value:
    return constant("i8", number)


def _guards_within(tile: Tile, loops: Sequence[For]) -> list[Affine]:
    others = {loop.var for loop in tile.loops if loop not in loops}
    return [guard for guard in tile.guards if guard.axes.isdisjoint(others)]


def _summed_in(loop: For) -> set[Axis] | None:
    """If the loop is a tile, or only adds tiles to the same few, the variables that it sums over."""
    stores = list(every(Store, loop.body))
    if not stores or not all(map(_is_on_tiles, stores)) or any(every(Allocate, loop.body)):
        return None
    loops = list(every(For, (loop,)))
    tiled = {x.var for x in loops if x.annotation is Annotation.TENSORIZED}
    spatial = axes_used([target for store in stores for target in store.targets])
    summed = {x.var for x in loops} - spatial - tiled
    is_sum = loop.var in summed | tiled and all(x.annotation.is_static for x in loops if x.var in spatial)
    conditions = (x.condition.axes for x in every(If, loop.body) if x.condition.axes.isdisjoint(tiled))
    return summed if is_sum and not any(axes & summed and axes & spatial for axes in conditions) else None


def _once(block: Block, summed: Collection[Axis]) -> Block:
    """The tiles of a sum, without its reducing loops and what they decide."""

    def each(statement: Statement) -> Block:
        match statement:
            case For(annotation=Annotation.TENSORIZED):
                return (statement,)
            case For(var, body=body) if var in summed:
                return _once(body, summed)
            case If(condition, then, otherwise) if not condition.axes.isdisjoint(summed):
                return _once(then + otherwise, summed)
            case For() | If():
                return with_blocks(statement, partial(_once, summed=summed))
        return ()

    return tuple(itertools.chain.from_iterable(map(each, block)))
