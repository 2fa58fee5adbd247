"""Loop IR as an LLVM module: the kernel, and a task function for each parallel loop."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from tilewright.codegen.llvm.amx import TileRegisters, uses_tiles
from tilewright.codegen.llvm.idioms import expressions_for
from tilewright.codegen.llvm.indices import Indices
from tilewright.codegen.llvm.lanes import rows_side_by_side, runs_of_lanes
from tilewright.codegen.llvm.memory import Memory
from tilewright.codegen.llvm.tiles import Tile, runs_over_rows, tensorized_store
from tilewright.codegen.llvm.transposing import SIDE, Transposition
from tilewright.codegen.llvm.walking import WalkingMemory
from tilewright.codegen.llvm.web import WebMemory
from tilewright.codegen.llvm.writer import Module, Value, Writer, constant
from tilewright.lowering.ir import (
    SUMS,
    Allocate,
    Block,
    Buffer,
    Fold,
    For,
    Function,
    If,
    Part,
    Prefetch,
    Statement,
    Store,
    every,
)
from tilewright.schedule import Annotation, parameters_in
from tilewright.targets import Target

_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'
_UNEXPORTED = {"macos": "hidden", "windows": "dso_local"}
"""Only on ELF does a caller's declaration hide a function. Microsoft's linker objects to what hides one on Windows."""


def module_text(function: Function, target: Target, symbol: str, visibility: str = "default") -> str:
    """`int32_t symbol(void *const *args, tw_threads *threads)`, where `args` ends with the scratch memory."""
    module = Module()
    body = _body(module, function, target, symbol)
    pointers = body.unpacked(Value("%args", "ptr"), ["ptr"] * (len(function.parameters) + 1))
    body.memory.pointers.update(zip(function.parameters, pointers, strict=False))
    body.scratch = pointers[-1]
    body.work_out_sizes()
    ordinary: Callable[[], None] = partial(body.write, function.body)
    if body.tiles:
        ordinary = partial(body.tiles.if_allowed, ordinary)
    if detour := function.detour:
        uneven = body.writer.is_set(body.called(detour.guard, pointers))
        body.writer.branch(uneven, lambda: body.expressions.report(body.called(detour.direct, pointers)), ordinary)
    else:
        ordinary()
    body.finish(f"define {_UNEXPORTED.get(target.system, visibility)} i32 @{symbol}(ptr %args, ptr %threads)")
    return "\n\n".join([*module.functions[::-1], "\n".join(module.declarations.values())]) + "\n"


def _body(module: Module, function: Function, target: Target, symbol: str) -> "Body":
    memory = WebMemory if target.system == "web" else WalkingMemory if target.backend.in_order else Memory
    return Body(function, symbol, memory(Indices(Writer(module), f"i{target.pointer_bits}"), target))


class Body:
    """Writes one LLVM function."""

    def __init__(self, function: Function, symbol: str, memory: Memory) -> None:
        self.function, self.symbol, self.memory = function, symbol, memory
        self.writer, self.indices, self.target = memory.writer, memory.indices, memory.target
        self.expressions = expressions_for(self.target)(memory)
        self.scratch = self.thread_scratch = Value("null", "ptr")
        has_tiles = self.target.has("amx-tile") and uses_tiles(function.body)
        self.tiles = TileRegisters(self.expressions, self.write) if has_tiles else None

    def work_out_sizes(self) -> None:
        for parameter, value in self.function.sizes.items():
            (size,) = self.expressions.values([value], None)
            self.indices.running[parameter] = self.writer.resize(size, self.indices.integer, signed=True)

    def finish(self, heading: str) -> None:
        self.writer.do(f"ret {self.writer.load('i32', self.expressions.status).typed}")
        self.writer.finish(f"{heading} {_ATTRIBUTES}")

    def unpacked(self, array: Value, elements: Sequence[str]) -> list[Value]:
        """The contents of an array of pointer-sized slots."""
        return [self.writer.load(element, self._slot(array, number)) for number, element in enumerate(elements)]

    def packed(self, values: Sequence[Value]) -> Value:
        array = self.writer.alloca(len(values) * self.target.pointer_bits // 8, 8)
        for number, value in enumerate(values):
            self.writer.store(value, self._slot(array, number))
        return array

    def called(self, part: Part, pointers: Sequence[Value]) -> Value:
        """The part's status."""
        arguments = self.packed([*(pointers[number] for number in part.arguments), self.scratch])
        self.writer.module.declarations[part.symbol] = f"declare hidden i32 @{part.symbol}(ptr, ptr)"
        return self.writer.here("i32", 0, f"call i32 @{part.symbol}({arguments.typed}, ptr %threads)")

    def _slot(self, array: Value, number: int) -> Value:
        return self.memory.step(array, "ptr", constant("i32", number))

    def write(self, block: Block, mask: Value | None = None) -> None:
        for statement in block:
            self._statement(statement, mask)

    def _statement(self, statement: Statement, mask: Value | None) -> None:
        match statement:
            case Store(fold=Fold() as fold) if self.indices.lanes and self._is_one_element(statement):
                self._fold_lanes(statement, fold, mask)
            case Store():
                self.expressions.assign(statement, mask)
            case For():
                if not (self.tiles and self.tiles.takes(statement)):
                    self._for(statement)
            case If():
                self._if(statement, mask)
            case Allocate(buffers, body):
                self.memory.pointers.update({buffer: self._allocated(buffer) for buffer in buffers})
                self.write(body)
                for buffer in buffers:
                    del self.memory.pointers[buffer]
            case Prefetch(buffer, byte):
                self.memory.prefetch(buffer, byte)

    def _allocated(self, buffer: Buffer) -> Value:
        place = self.function.places.get(buffer)
        if place is None:
            self.memory.on_stack.add(buffer)
            return self.writer.alloca(buffer.bytes, max(self.target.vector_bits // 8, 8))
        start = self.thread_scratch if place.per_thread else self.scratch
        return self.memory.step(start, "i8", constant(self.indices.integer, place.offset))

    def _is_one_element(self, store: Store) -> bool:
        return store.targets[0].offset.axes.isdisjoint(self.indices.laned)

    def _fold_lanes(self, store: Store, fold: Fold, mask: Value | None) -> None:
        """A vectorized reducing loop: halves of the vector are combined until one value is left."""
        writer, expressions, lanes = self.writer, self.expressions, self.indices.lanes
        units = expressions.values(fold.identity, None)
        parts = [writer.spread(term, lanes) for term in expressions.values(fold.terms, mask)]
        if mask is not None:
            parts = [writer.select(mask, part, unit) for part, unit in zip(parts, units, strict=True)]
        while lanes > 2:
            half = 1 << (lanes - 1).bit_length() - 1
            low, high = (
                [writer.shuffle(x, picks, writer.spread(unit, lanes)) for x, unit in zip(parts, units, strict=True)]
                for picks in (range(half), [min(lane, lanes) for lane in range(half, 2 * half)])
            )
            parts, lanes = [writer.spread(x, half) for x in expressions.combined(fold.combine, low, high)], half
        with self.indices.in_lanes({axis: values[:1] for axis, values in self.indices.laned.items()}):
            # The last pair is combined as scalars: x86 takes halving that ends in one lane for a finished dot product.
            last = [writer.lane(part, 0) for part in parts]
            if lanes == 2:
                last = expressions.combined(fold.combine, last, [writer.lane(part, 1) for part in parts])
            totals = expressions.combined(fold.combine, expressions.values(store.targets, None), last)
            for target, total in zip(store.targets, totals, strict=True):
                self.memory.store(target, None, total, None)

    def _if(self, branch: If, mask: Value | None) -> None:
        condition = self.indices.holds(branch.condition)
        if condition.lanes and condition.known is not None and mask is None:
            kept = {axis: list(itertools.compress(x, condition.known)) for axis, x in self.indices.laned.items()}
            with self.indices.in_lanes(kept):
                self.write(branch.then)
        elif condition.lanes and mask is None and parameters_in(branch.condition.axes):
            self._last_vectors(branch.then, condition)
        elif condition.lanes:
            if (narrower := self.expressions.both(mask, condition)).known != (False,):
                self.write(branch.then, narrower)
        elif condition.known is not None:
            self.write(branch.then if condition.known[0] else branch.otherwise, mask)
        else:
            then = branch.then
            while branch.otherwise and len(then) == 1 and isinstance(inner := then[0], If):
                if inner.otherwise != branch.otherwise:
                    break
                condition, then = self.expressions.both(condition, self.indices.holds(inner.condition)), inner.then
            sides = {True: then, False: branch.otherwise}.items()
            usually = branch.usually
            first, second = (partial(self.write if usually in (None, x) else self._seldom, y, mask) for x, y in sides)
            self.writer.branch(condition, first, second, usually)

    def _seldom(self, block: Block, mask: Value | None) -> None:
        with self.memory.seldom():
            self.write(block, mask)

    def _last_vectors(self, block: Block, mask: Value) -> None:
        """Those that a size may cut short. Masked stores are slow, and at most one vector of a row needs one."""
        if all(target.buffer.role in SUMS for store in every(Store, block) for target in store.targets):
            self.write(block, mask)
            return
        every_lane, some_lane = (
            self.writer.call("i1", 0, f"llvm.vector.reduce.{x}.{mask.suffix}", mask) for x in ("and", "or")
        )
        partly = partial(self.writer.branch, some_lane, partial(self._seldom, block, mask))
        self.writer.branch(every_lane, partial(self.write, block), partly)

    def _for(self, loop: For) -> None:
        if loop.annotation is Annotation.TENSORIZED and (store := tensorized_store(loop)):
            Tile(self.expressions, loop, store).write()
        elif few := rows_side_by_side(loop, self.target):
            (inner,) = every(For, loop.body)
            for rows in few:
                with self.indices.in_lanes(rows, row=inner.stop - inner.start):
                    self.write(inner.body)
        elif loop.annotation is Annotation.UNROLL or runs_over_rows(loop):
            self._unrolled(loop)
        elif loop.annotation.is_static:
            for lanes in runs_of_lanes(loop, self.target):
                with self.indices.in_lanes({loop.var: lanes}):
                    self.write(loop.body)
        else:
            integer = self.indices.integer
            start, stop = (constant(integer, end) for end in (loop.start, loop.stop))
            for limit in map(self.indices.value, loop.limits):
                stop = self.writer.call(integer, 0, f"llvm.smin.{integer}", stop, limit)
            is_parallel = loop.annotation is Annotation.PARALLEL and self.target.backend.in_process
            run = partial(self._parallel, loop, stop) if is_parallel else partial(self._running, loop, start, stop)
            if loop.limits:
                self.writer.branch(self.writer.binary("icmp slt", start, stop, "i1"), run)
            else:
                run()

    def _unrolled(self, loop: For) -> None:
        rest, crossed = range(loop.start, loop.stop), Transposition.of(loop, self.expressions)
        while crossed and crossed.covers(rest[:SIDE]):
            crossed.write(rest[:SIDE])
            rest = rest[SIDE:]
        for value in rest:
            self.indices.fixed[loop.var] = value
            self.write(loop.body)

    def _running(self, loop: For, start: Value, stop: Value) -> None:
        walks, name = self.memory.enter(loop), f"{loop.stage}.{loop.loop}"
        with self.writer.loop(start, stop, name, counted_down=walks) as self.indices.running[loop.var]:
            self.write(loop.body)
        del self.indices.running[loop.var]

    def _parallel(self, loop: For, stop: Value) -> None:
        writer, module = self.writer, self.writer.module
        shared = [self.scratch, *self.memory.pointers.values(), *self.indices.running.values()]
        name = f"{self.symbol}.task{len(module.functions)}"
        self._task(loop, name, [value.element for value in shared])
        closure = self.packed(shared)
        run = writer.load("ptr", Value("%threads", "ptr"))
        count = writer.resize(stop, "i32", signed=False) if loop.limits else constant("i32", loop.stop)
        call = f"call i32 {run.text}(ptr %threads, ptr @{name}, {closure.typed}, {count.typed})"
        self.expressions.report(writer.here("i32", 0, call))
        self.memory.forget_loads()
        if self.tiles:  # This thread may have run a task, which released them.
            self.tiles.configure()

    def _task(self, loop: For, name: str, elements: Sequence[str]) -> None:
        task = _body(self.writer.module, self.function, self.target, self.symbol)
        task.scratch, *shared = task.unpacked(Value("%closure", "ptr"), elements)
        task.memory.pointers.update(zip(self.memory.pointers, shared, strict=False))
        task.indices.running.update(zip(self.indices.running, shared[len(self.memory.pointers) :], strict=True))
        task.indices.fixed.update(self.indices.fixed)
        integer, writer = self.indices.integer, task.writer
        arguments = (Value(x, "i32") for x in ("%begin", "%end", "%thread"))
        begin, end, thread = (writer.resize(x, integer, signed=False) for x in arguments)
        own = writer.binary("mul", thread, constant(integer, self.function.thread_scratch_bytes))
        own = writer.binary("add", own, constant(integer, self.function.scratch_bytes))
        task.thread_scratch = task.memory.step(task.scratch, "i8", own)
        run: Callable[[], None] = partial(task._running, loop, begin, end)
        writer.branch(
            writer.binary("icmp ult", begin, end, "i1"), partial(task.tiles.configured, run) if task.tiles else run
        )
        task.finish(f"define internal i32 @{name}(ptr %closure, i32 %begin, i32 %end, i32 %thread)")
