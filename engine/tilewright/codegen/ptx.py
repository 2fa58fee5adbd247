"""Loop IR as an LLVM module for NVIDIA's PTX, with one function for each launch. Each is the code of one thread."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.codegen.launches import entry_name
from tilewright.codegen.llvm.indices import Indices
from tilewright.codegen.llvm.memory import Memory, stored_type
from tilewright.codegen.llvm.statements import Body
from tilewright.codegen.llvm.tiles import spelled
from tilewright.codegen.llvm.writer import Module, Value, Writer, constant, vector_type
from tilewright.intrinsics import INTRINSICS
from tilewright.intrinsics.gpu import OPERAND_REGISTERS
from tilewright.lowering.ir import Allocate, Barrier, Buffer, Collective, For, Function, Launch, Read, Statement, Store
from tilewright.schedule import Affine, Annotation
from tilewright.targets import VECTOR_BYTES, WARP, Target, Toolchain
from tilewright.tensor import DType

_GLOBAL, _SHARED = "ptr addrspace(1)", "ptr addrspace(3)"


def device_side(target: Target) -> Target:
    """A GPU's target has the triple of the computer that drives it. This has the GPU's own."""
    return replace(target, triple="nvptx64-nvidia-cuda", toolchain=Toolchain())


def ptx_module_text(function: Function, target: Target, symbol: str) -> str:
    """Each function takes pointers to the kernel's arguments, its scratch, the status word, and its guard or null."""
    module = Module()
    for number, launch in enumerate(function.launches):
        memory = _ThreadMemory(Indices(Writer(module), "i32"), device_side(target))
        _Thread(function, entry_name(symbol, number), memory, launch).write_function()
    return "\n\n".join([*module.functions, "\n".join(module.declarations.values())]) + "\n"


class _ThreadMemory(Memory):
    """Values are scalars, but neighbours move as one aligned vector. Buffers `on_stack` become registers."""

    def __init__(self, indices: Indices, target: Target) -> None:
        super().__init__(indices, target)
        self._guarded: dict[tuple[Value, int, Value], Value] = {}

    def start_statement(self) -> None:
        """Guarded loads are shared only within one statement."""
        self._guarded.clear()

    def forget_loads(self) -> None:
        self._stores.update(buffer for buffer in self.pointers if buffer.role not in ("input", "constant"))

    def _load(self, read: Read, dynamic: Value | None, mask: Value | None) -> Value:
        writer, element = self.writer, stored_type(read.dtype)
        (base,), (number,) = self.indices.positions(read.offset)
        width = 1 if dynamic is not None else self._width(read, base, self._neighbours(read.offset))
        first, lanes = number - number % width, width if width > 1 else 0
        pointer = self._address(read.buffer, base, first, dynamic)
        text = f"load {vector_type(element, lanes)}, {pointer.typed}, align {width * read.dtype.bytes}"
        if mask is None or mask.known == (True,):
            loaded = writer.here(element, lanes, text, self._stores[read.buffer] + 1)
        elif (loaded_before := self._guarded.get((pointer, lanes, mask))) is not None:
            loaded = loaded_before
        else:
            loaded = self._guarded[pointer, lanes, mask] = self._load_if(mask, element, lanes, text)
        return writer.lane(loaded, number - first)

    def store(self, place: Read, dynamic: Value | None, value: Value, mask: Value | None) -> None:
        self.store_run(place, [value], dynamic)

    def store_run(self, first: Read, values: Sequence[Value], dynamic: Value | None = None) -> None:
        """Neighbouring elements, from `first` on."""
        (base,), (number,) = self.indices.positions(first.offset)
        if first.dtype is DType.BOOL:
            values = [self.writer.convert("zext", value, "i8") for value in values]
        width = math.gcd(self._width(first, base, len(values)), number, len(values))
        for start in range(0, len(values), width):
            value = self.writer.gathered(values[start : start + width]) if width > 1 else values[start]
            pointer = self._address(first.buffer, base, number + start, dynamic)
            self.writer.store(value, pointer, width * first.dtype.bytes)
        self._stores[first.buffer] += 1

    def _neighbours(self, offset: Affine) -> int:
        """How many consecutive elements the loops that are written out will read."""
        steps = sorted((n, axis.extent) for axis in self.indices.fixed if (n := offset.terms.get(axis, 0)) > 0)
        run = 1
        for step, extent in steps:
            run *= extent if step == run else 1
        return run

    def _width(self, read: Read, base: Affine, wanted: int) -> int:
        """An aligned vector that has one element inside the buffer lies wholly inside it."""
        if read.buffer in self.on_stack:
            return 1
        widest = min(VECTOR_BYTES // read.dtype.bytes, 1 << wanted.bit_length() - 1)
        return math.gcd(widest, read.buffer.size, *base.terms.values())

    def _address(self, buffer: Buffer, base: Affine, number: int, dynamic: Value | None) -> Value:
        """The constant comes last, so that it ends up in the instruction."""
        pointer = self.pointers[buffer]
        for count in (self.indices.value(base), dynamic, constant("i32", number)):
            if count is not None and count.text != "0":
                text = f"getelementptr {stored_type(buffer.dtype)}, {pointer.typed}, {count.typed}"
                pointer = self.writer.pure(pointer.element, 0, text, pointer, count)
        return pointer

    def _load_if(self, mask: Value, element: str, lanes: int, text: str) -> Value:
        """Zero where the mask is false. It becomes a predicated load, whose latency later instructions can hide."""
        writer, kind = self.writer, vector_type(element, lanes)
        slot = writer.alloca(VECTOR_BYTES, VECTOR_BYTES)
        writer.store(Value("zeroinitializer", element, lanes), slot)
        writer.branch(mask, lambda: writer.store(writer.here(element, lanes, text), slot))
        return writer.here(element, lanes, f"load {kind}, {slot.typed}")


class _Thread(Body):
    memory: _ThreadMemory

    def __init__(self, function: Function, symbol: str, memory: _ThreadMemory, launch: Launch) -> None:
        super().__init__(function, symbol, memory)
        self.launch = launch

    def write_function(self) -> None:
        writer = self.writer
        self._name_memory()
        for dimension, axis in self.launch.axes.items():
            register = dimension.replace("block", "ctaid").replace("thread", "tid")
            index = writer.call("i32", 0, f"llvm.nvvm.read.ptx.sreg.{register}") if axis.extent > 1 else None
            self.indices.running[axis] = index or Value("0", "i32")
        self.work_out_sizes()
        guarded = writer.here("i1", 0, f"icmp ne {_GLOBAL} %guard, null")
        wanted = writer.alloca(1, 1)
        writer.store(constant("i8", 1), wanted)
        writer.branch(guarded, lambda: writer.store(writer.load("i8", Value("%guard", _GLOBAL)), wanted))
        writer.branch(writer.is_set(writer.load("i8", wanted)), lambda: self.write(self.launch.body))
        failed = writer.is_set(writer.load("i32", self.expressions.status))
        writer.branch(failed, lambda: writer.store(constant("i32", 1), Value("%failed", _GLOBAL)))
        writer.do("ret void")
        # What is written is not `noalias`: LLVM would take it that no other thread changes it during a barrier.
        arguments = [
            f"{_GLOBAL} {'noalias readonly ' * (buffer.role != 'output')}align {VECTOR_BYTES} %at{number}"
            for number, buffer in enumerate(self.function.parameters)
        ]
        arguments += [f"{_GLOBAL} align {VECTOR_BYTES} %scratch", f"{_GLOBAL} %failed", f"{_GLOBAL} %guard"]
        size = ",".join(map(str, self.launch.threads))
        # Without the second attribute, ptxas spills registers to fit more blocks on a multiprocessor.
        attributes = f'convergent nounwind "nvvm.reqntid"="{size}" "nvvm.minctasm"="1"'
        writer.finish(f"define ptx_kernel void @{self.symbol}({', '.join(arguments)}) {attributes}")

    def _name_memory(self) -> None:
        pointers = self.memory.pointers
        pointers.update({buffer: Value(f"%at{n}", _GLOBAL) for n, buffer in enumerate(self.function.parameters)})
        for buffer, place in self.function.places.items():
            pointers[buffer] = self.writer.pure(_GLOBAL, 0, f"getelementptr i8, {_GLOBAL} %scratch, i64 {place.offset}")
        for number, buffer in enumerate(self.launch.shared):
            label, kind = f"@{self.symbol}_shared{number}", f"[{max(buffer.bytes, 1)} x i8]"
            definition = f"{label} = internal addrspace(3) global {kind} undef, align {VECTOR_BYTES}"
            self.writer.module.declarations[label] = definition
            pointers[buffer] = Value(label, _SHARED)

    def _statement(self, statement: Statement, mask: Value | None) -> None:
        self.memory.start_statement()
        match statement:
            case Store(targets, (Collective(), *_) as results):
                this = object()
                together = (x for x in results if isinstance(x, Collective))
                values = [_collective(self.writer, x, self.expressions.values(x.args, None), this) for x in together]
                for target, value in zip(targets, values, strict=True):
                    self.memory.store(target, None, value, None)
            case Allocate(buffers, body):
                own = [buffer for buffer in buffers if buffer not in (*self.launch.shared, *self.launch.placed)]
                self.memory.on_stack.update(own)
                self.memory.pointers.update({b: self.writer.alloca(max(b.bytes, 1), b.dtype.bytes) for b in own})
                self.write(body)
            case Barrier():
                name = "llvm.nvvm.barrier.cta.sync.aligned.all"
                self.writer.do(self.writer.call_text("void", name, [constant("i32", 0)]))
                self.memory.forget_loads()
            case _:
                super()._statement(statement, mask)

    def _for(self, loop: For) -> None:
        running, fixed = self.indices.running, self.indices.fixed
        if loop.annotation in self.launch.axes:
            running[loop.var] = running[self.launch.axes[loop.annotation]]
            self.write(loop.body)
        elif store := _vector_store(loop):
            lanes = [self.expressions.values(store.values, None) for fixed[loop.var] in range(loop.stop)]
            fixed[loop.var] = 0
            for target, values in zip(store.targets, zip(*lanes, strict=True), strict=True):
                self.memory.store_run(target, values)
        else:
            super()._for(replace(loop, annotation=Annotation.UNROLL) if loop.annotation.is_static else loop)
        running.pop(loop.var, None)
        fixed.pop(loop.var, None)


def _vector_store(loop: For) -> Store | None:
    """The loop's one statement, if its lanes write neighbouring elements and read none of them."""
    match loop:
        case For(annotation=Annotation.VECTORIZE, body=(Store(targets) as store,)):
            adjacent = all(x.dynamic is None and loop.var not in (x.offset - Affine.of(loop.var)).axes for x in targets)
            if adjacent and {x.buffer for x in targets}.isdisjoint(read.buffer for read in store.loads):
                return store
    return None


def _collective(writer: Writer, node: Collective, args: Sequence[Value], statement: object) -> Value:
    """An instruction that a warp's threads run together. The results of one `statement` share it."""
    if node.name == "shuffle":
        (value,) = args
        everyone, partner, last = (constant("i32", n) for n in (-1, node.number, WARP - 1))
        name = f"llvm.nvvm.shfl.sync.bfly.{value.suffix}"
        return writer.here(value.element, 0, writer.call_text(value.type, name, [everyone, value, partner, last]))
    operands, sums = args[:-4], args[-4:]
    pack = len(operands) // len(OPERAND_REGISTERS)
    words = [writer.gathered(operands[n : n + pack]) for n in range(0, len(operands), pack)] if pack > 1 else operands
    registers = dict(zip(OPERAND_REGISTERS, words, strict=True)) | {f"total{n}": x for n, x in enumerate(sums)}
    results = spelled(INTRINSICS[node.name], registers, lambda text, *_: writer.here("", 0, text, statement))
    structure = f"{{ {', '.join(x.type for x in sums)} }}"
    return writer.pure(sums[0].element, 0, f"extractvalue {structure} {results.text}, {node.number}", results)
