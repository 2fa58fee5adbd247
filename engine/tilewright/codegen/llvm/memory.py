"""Loads and stores, each in the cheapest form that its lanes' addresses allow."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from tilewright.codegen.llvm.indices import Indices
from tilewright.codegen.llvm.writer import Value, constant, element_type, vector_type
from tilewright.lowering.ir import SUMS, Buffer, For, Read, may_fail
from tilewright.schedule import Affine
from tilewright.targets import Target
from tilewright.tensor import DType

Item = TypeVar("Item")


class Memory:
    """`mask` is None, or says where (in which lanes) an access may happen. Elsewhere a load gives zero."""

    def __init__(self, indices: Indices, target: Target) -> None:
        self.writer, self.indices, self.target = indices.writer, indices, target
        self.pointers: dict[Buffer, Value] = {}
        self.on_stack: set[Buffer] = set()
        self._stores: Counter[Buffer] = Counter()
        self._reached: dict[tuple[object, ...], Value] = {}
        """Pointers that have been worked out since the last running loop began."""

    def load(self, read: Read, dynamic: Value | None, mask: Value | None) -> Value:
        if self.indices.row:
            rows = []
            for row in self.indices.each_row():
                own = self.writer.shuffle(mask, row) if mask and mask.lanes else mask
                rows.append(self.writer.spread(self.load(read, None, own), len(row)))
            return self.writer.joined(rows)
        value = self._load(read, dynamic, self._needed(read, mask))
        return self.writer.is_set(value) if read.dtype is DType.BOOL else value

    def load_pairs(self, first: Read) -> Value | None:
        """Each lane's byte and the next as one word, if the lanes' pairs lie side by side."""
        lanes, (starts, numbers) = self.indices.lanes, self._places(first, None)
        is_run = len(starts) == 1 and list(numbers) == list(range(numbers[0], numbers[0] + 2 * lanes, 2))
        if not is_run or lanes & (lanes - 1) or first.buffer in self.on_stack:
            return None
        return self.writer.convert(
            "bitcast", self._run(first.buffer, starts[0], numbers[0], 2 * lanes, None), "i16", lanes
        )

    def even_rows(self, read: Read, count: int) -> tuple[Value, int] | None:
        """If the lanes are so many runs at even steps, where the first starts and the bytes of a step."""
        if (
            read.dynamic is not None
            or read.dtype is not read.buffer.dtype
            or len(self.indices.positions(read.offset)[0]) > 1
        ):
            return None
        (start,), numbers = self._places(read, None)
        length, numbers = self.indices.lanes // count, _each(numbers, self.indices.lanes)
        step = numbers[length] - numbers[0]
        is_even = list(numbers) == [numbers[0] + row * step + n for row in range(count) for n in range(length)]
        return (self._offset(read.buffer, start, numbers[0]), step * read.buffer.dtype.bytes) if is_even else None

    def _needed(self, place: Read, mask: Value | None) -> Value | None:
        """A tile of sums needs no mask, which would keep it out of registers: its other lanes are never stored."""
        is_by_lanes = mask is not None and mask.lanes and mask.known is None
        has_own_lanes = place.buffer.role in SUMS and not place.offset.axes.isdisjoint(self.indices.laned)
        return None if is_by_lanes and has_own_lanes and self.target.backend.wide_vectors else mask

    def _load(self, read: Read, dynamic: Value | None, mask: Value | None) -> Value:
        buffer, lanes = read.buffer, self.indices.lanes
        starts, numbers = self._places(read, dynamic)
        if mask is not None and mask.lanes and mask.known is None:
            if len(starts) == len(numbers) == 1:  # All lanes share one element, which would be gathered for each.
                some = self.writer.call("i1", 0, f"llvm.vector.reduce.or.{mask.suffix}", mask)
                return self._run(buffer, starts[0], numbers[0], 0, some if may_fail(read) else None)
            return self._masked_load(buffer, starts, numbers, mask)
        if len(starts) == len(numbers) == 1:
            return self._run(buffer, starts[0], numbers[0], 0, None if mask is None or mask.lanes else mask)
        if mask is None and not lanes & (lanes - 1) and _adjacent(starts, numbers, lanes):
            return self._run(buffer, starts[0], numbers[0], lanes, None)
        numbers = _each(numbers, lanes)
        wanted = [True] * lanes if mask is None or mask.known is None else _each(mask.known, lanes)
        gate = None if mask is None or mask.lanes else mask
        places = [(p, n) if on else None for p, n, on in zip(_each(starts, lanes), numbers, wanted, strict=True)]
        if self.target.has("neon") and (words := self._in_words(buffer, places, gate)):
            return words
        active = [number for number, on in zip(numbers, wanted, strict=True) if on]
        low, span = min(active), max(active) - min(active) + 1
        if len(starts) > 1 or span > 2 * lanes:
            return self.writer.gathered([place and self._run(buffer, *place, 0, gate) for place in places])
        picks = [number - low if on else 0 for number, on in zip(numbers, wanted, strict=True)]
        if span < lanes and dynamic is None and self._within_one_vector(read, low, span):
            whole = self._run(buffer, starts[0], low - low % lanes, lanes, gate)
            return self.writer.shuffle(whole, [pick + low % lanes for pick in picks])
        if span <= lanes:
            latest = self.indices.positions(read.offset)[0][0].bounds[1] + low if span & (span - 1) else 0
            room = buffer.size - latest if dynamic is None else 0
            return self.writer.shuffle(self._vector(buffer, starts[0], low, span, gate, room), picks)
        first, last = (self._run(buffer, starts[0], start, lanes, gate) for start in (low, low + span - lanes))
        return self.writer.shuffle(first, [pick if pick < lanes else pick + 2 * lanes - span for pick in picks], last)

    def _in_words(self, buffer: Buffer, places: Sequence[tuple[Value, int] | None], gate: Value | None) -> Value | None:
        """Short runs of narrow elements, each loaded as one word. On Arm, LLVM would move them a byte at a time."""
        writer, lanes, size = self.writer, len(places), buffer.dtype.bytes
        for count in (n // size for n in (8, 4, 2) if size < min(n, 4) and n // size < lanes):
            firsts = places[::count]
            if list(places) == [x and (x[0], x[1] + step) for x in firsts for step in range(count)]:
                runs = (x and self._run(buffer, *x, count, gate) for x in firsts)
                words = [run and writer.convert("bitcast", run, f"i{8 * size * count}", 0) for run in runs]
                same = words[0] if len(set(words)) == 1 else None
                whole = writer.spread(same, len(words)) if same else writer.gathered(words)
                return writer.convert("bitcast", whole, stored_type(buffer.dtype), lanes)
        return None

    def _within_one_vector(self, read: Read, low: int, span: int) -> bool:
        """Whether an odd span lies in one of the whole vectors that make up its buffer. Its neighbours share that."""
        lanes, base = self.indices.lanes, self.indices.positions(read.offset)[0][0]
        aligned = not any(n % lanes for n in (read.buffer.size, *base.terms.values()))
        plain = read.buffer not in self.on_stack and read.dtype is read.buffer.dtype and read.buffer.length is None
        inside = aligned and low % lanes + span <= lanes
        return self.target.backend.wide_vectors and plain and inside and span & (span - 1) > 0

    def _vector(self, buffer: Buffer, start: Value, number: int, count: int, gate: Value | None, room: int) -> Value:
        """At least `count` elements. An odd count is rounded up where that is safe, or can be masked."""
        whole = 1 << (count - 1).bit_length()
        if whole == count or buffer in self.on_stack:
            return self._run(buffer, start, number, count, gate)
        if buffer.role == "constant" and whole <= room:
            return self._run(buffer, start, number, whole, gate)
        if gate is None and (self.target.masked_vectors or (self.target.has("avx") and buffer.dtype.bytes >= 4)):
            return self._masked_load(buffer, [start], range(number, number + whole), _leading(count, whole))
        return self._run(buffer, start, number, count, gate)

    def _run(self, buffer: Buffer, start: Value, number: int, lanes: int, gate: Value | None) -> Value:
        """Neighbouring elements. A closed gate points the load at zeros, which takes no branch."""
        if (self.target.architecture, lanes, buffer.dtype.bytes) == ("aarch64", 3, 1):
            # LLVM aborts on a load of three bytes if their first two are also loaded as one word.
            return self.writer.gathered([self._run(buffer, start, number + n, 0, gate) for n in range(3)])
        element, pointer = stored_type(buffer.dtype), self._offset(buffer, start, number)
        if gate is not None:
            pointer = self.writer.select(gate, pointer, self._zeros(max(lanes, 1) * buffer.dtype.bytes))
        text = f"load {vector_type(element, lanes)}, {pointer.typed}, align {buffer.dtype.bytes}"
        return self.writer.here(element, lanes, text, self._version(buffer))

    def _version(self, buffer: Buffer) -> object:
        """Loads of one version are shared. Buffers that take turns in scratch memory have the same addresses."""
        return buffer, self._stores[buffer]

    def _zeros(self, size: int) -> Value:
        name, alignment = f"@zeros{size}", 1 << (size - 1).bit_length()
        definition = f"{name} = private constant [{size} x i8] zeroinitializer, align {alignment}"
        self.writer.module.declarations[name] = definition
        return Value(name, "ptr")

    def _masked_load(self, buffer: Buffer, starts: Sequence[Value], numbers: Sequence[int], mask: Value) -> Value:
        zero = Value("zeroinitializer", stored_type(buffer.dtype), mask.lanes)
        pointer = self._pointer_operand(buffer, starts, numbers, mask.lanes)
        name = f"llvm.masked.{'gather' if pointer.lanes else 'load'}.{zero.suffix}.{pointer.suffix}"
        text = self.writer.call_text(zero.type, name, [pointer, mask, zero], [f"align {buffer.dtype.bytes} "])
        return self.writer.here(zero.element, zero.lanes, text, self._version(buffer))

    def store(self, place: Read, dynamic: Value | None, value: Value, mask: Value | None) -> None:
        buffer, lanes, writer = place.buffer, self.indices.lanes, self.writer
        if self.indices.row:
            for row in self.indices.each_row():
                self.store(place, None, writer.shuffle(writer.spread(value, lanes), row), None)
            return
        if buffer.dtype is DType.BOOL:
            value = writer.convert("zext", value, "i8")
        (starts, numbers), mask = self._places(place, dynamic), self._needed(place, mask)
        self._stores[buffer] += 1
        whole = 1 << (lanes - 1).bit_length() if lanes else 0
        if mask is not None and not lanes:
            writer.branch(mask, lambda: self._store_run(buffer, starts[0], numbers[0], value))
        elif mask is not None:
            self._masked_store(buffer, starts, numbers, writer.spread(value, lanes), writer.spread(mask, lanes))
        elif not _adjacent(starts, numbers, lanes):
            for lane, (start, number) in enumerate(zip(_each(starts, lanes), _each(numbers, lanes), strict=True)):
                self._store_run(buffer, start, number, writer.lane(value, lane))
        elif whole != lanes and self.target.masked_vectors and buffer not in self.on_stack:
            wide = writer.shuffle(writer.spread(value, lanes), [min(lane, lanes) for lane in range(whole)])
            self._masked_store(buffer, starts, range(numbers[0], numbers[0] + whole), wide, _leading(lanes, whole))
        else:
            self._store_run(buffer, starts[0], numbers[0], writer.spread(value, lanes))

    def _store_run(self, buffer: Buffer, start: Value, number: int, value: Value) -> None:
        self.writer.store(value, self._offset(buffer, start, number), buffer.dtype.bytes)

    def _masked_store(
        self, buffer: Buffer, starts: Sequence[Value], numbers: Sequence[int], value: Value, mask: Value
    ) -> None:
        pointer = self._pointer_operand(buffer, starts, numbers, mask.lanes)
        name = f"llvm.masked.{'scatter' if pointer.lanes else 'store'}.{value.suffix}.{pointer.suffix}"
        text = self.writer.call_text("void", name, [value, pointer, mask], ["", f"align {buffer.dtype.bytes} "])
        self.writer.do(text)

    def enter(self, loop: For) -> bool:
        """Before a running loop. Whether its addresses will do without its index."""
        self._reached.clear()
        return False

    @contextmanager
    def seldom(self) -> Iterator[None]:
        """As the writer's."""
        with self.writer.seldom():
            yield
        self._reached.clear()

    def forget_loads(self) -> None:
        """After a call that may have stored anywhere."""
        self._stores.update(self.pointers.keys())

    def prefetch(self, buffer: Buffer, byte: Affine) -> None:
        (base,), (number,) = self.indices.positions(byte)
        pointer = self.pointers[buffer]
        for term in [*self.indices.terms(base), constant(self.indices.integer, number)]:
            pointer = self.step(pointer, "i8", term)
        read, second_level, data = (constant("i32", n) for n in (0, 2, 1))
        self.writer.do(self.writer.call_text("void", "llvm.prefetch.p0", [pointer, read, second_level, data]))

    def step(self, pointer: Value, element: str, count: Value) -> Value:
        if count.text == "0":
            return pointer
        return self.writer.pure("ptr", 0, f"getelementptr {element}, {pointer.typed}, {count.typed}", pointer, count)

    def _places(self, read: Read, dynamic: Value | None) -> tuple[Sequence[Value], Sequence[int]]:
        """Pointers, and element counts to add to them: one of each for all lanes, or one for each lane."""
        bases, numbers = self.indices.positions(read.offset)
        if len(bases) == 1:
            start, passed = self._start(read, bases[0], numbers)
            starts, numbers = [start], tuple(number - passed for number in numbers) if passed else numbers
        else:
            starts = [self._pointer(read, base) for base in bases]
        if dynamic is not None:
            element, each = stored_type(read.dtype), enumerate(_each(starts, dynamic.lanes or len(starts)))
            starts = [self.step(start, element, self.writer.lane(dynamic, lane)) for lane, start in each]
        return starts, numbers

    def _start(self, read: Read, base: Affine, numbers: Sequence[int]) -> tuple[Value, int]:
        """A pointer from which to reach the elements `numbers` past the base, and the element at which it stands."""
        return self._pointer(read, base), 0

    def _pointer(self, read: Read, base: Affine) -> Value:
        pointer = self.pointers[read.buffer]
        if not base.terms:
            return pointer
        if found := self._reached.get(key := (pointer.text, read.dtype, base)):
            return found
        for term in self.indices.terms(base):
            pointer = self.step(pointer, stored_type(read.dtype), term)
        return self._reached.setdefault(key, pointer)

    def _offset(self, buffer: Buffer, start: Value, number: int) -> Value:
        return self._reached.get(key := (start.text, buffer.dtype, number)) or self._reached.setdefault(
            key, self.step(start, stored_type(buffer.dtype), Value(str(number), self.indices.integer))
        )

    def _pointer_operand(self, buffer: Buffer, starts: Sequence[Value], numbers: Sequence[int], lanes: int) -> Value:
        if _adjacent(starts, numbers, lanes):
            return self._offset(buffer, starts[0], numbers[0])
        places = zip(_each(starts, lanes), _each(numbers, lanes), strict=True)
        return self.writer.gathered([self._offset(buffer, start, number) for start, number in places])


@functools.cache
def stored_type(dtype: DType) -> str:
    return "i8" if dtype is DType.BOOL else element_type(dtype)


def _each(items: Sequence[Item], lanes: int) -> Sequence[Item]:
    return items if len(items) >= lanes else list(items) * lanes


def _adjacent(starts: Sequence[Value], numbers: Sequence[int], lanes: int) -> bool:
    run = range(numbers[0], numbers[0] + (lanes or 1))
    return len(starts) == 1 and (numbers == run or list(numbers) == list(run))


def _leading(count: int, lanes: int) -> Value:
    return constant("i1", *(lane < count for lane in range(lanes)))
