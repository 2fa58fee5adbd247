"""Tiles that are read along one axis and written along the other, transposed in registers.

    unroll i in 4:
      vectorize j in 8: y[i*100 + j] = f(x[j*64 + i])       # or y[j*64 + i] = f(x[i*100 + j])

Four rows take eight shuffles, where each element would take a load or a store of its own.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from tilewright.codegen.llvm.expressions import Expressions
from tilewright.codegen.llvm.writer import Value, Writer
from tilewright.lowering.ir import For, Holds, If, Index, Read, Store, statements
from tilewright.schedule import Affine, Annotation
from tilewright.tensor import Axis

SIDE = 4
"""Words in 128 bits, within which every core shuffles cheaply."""


@dataclass(frozen=True)
class Transposition:
    expressions: Expressions
    row: Axis
    columns: For
    guards: Sequence[Affine]
    store: Store

    @staticmethod
    def of(rows: For, expressions: Expressions) -> "Transposition | None":
        if rows.annotation is not Annotation.UNROLL or rows.trips < SIDE or not expressions.target.backend.wide_vectors:
            return None
        *heads, store = statements(rows.body)
        loops = [x for x in heads if isinstance(x, For) and x.annotation is Annotation.VECTORIZE]
        guards = [x.condition for x in heads if isinstance(x, If) and not x.otherwise]
        if (
            len(loops) != 1
            or len(guards) + 1 < len(heads)
            or loops[0].trips % SIDE
            or expressions.target.lanes(4) < SIDE
        ):
            return None
        if not isinstance(store, Store) or not _crosses(store, rows.var, loops[0].var):
            return None
        return Transposition(expressions, rows.var, loops[0], guards, store)

    def covers(self, rows: range) -> bool:
        """Whether these are enough rows, and no guard leaves out any element of them."""
        if len(rows) < SIDE:
            return False
        indices, columns = self.expressions.indices, range(self.columns.start, self.columns.stop)
        with indices.in_lanes({self.row: [n for n in rows for _ in columns], self.columns.var: [*columns] * len(rows)}):
            places = [indices.positions(guard) for guard in self.guards]
        lowest = (min(base.bounds[0] for base in bases) + min(numbers) for bases, numbers in places)
        return all(low >= 0 for low in lowest)

    def write(self, rows: range) -> None:
        """All is read before any is written, since an output may lie over what the loops have already read."""
        (target,), row, column = self.store.targets, self.row, self.columns.var
        writer, stores = self.expressions.writer, list[tuple[dict[Axis, range], Value]]()
        for columns in self._vectors():
            if _step(target, column) == 1:
                pieces = [self._value({row: rows, column: range(n, n + 1)}) for n in columns]
                vectors = _transposed(writer, [writer.joined(pieces[n::SIDE]) for n in range(SIDE)])
                stores += [({row: range(n, n + 1), column: columns}, x) for n, x in zip(rows, vectors, strict=True)]
            else:
                vectors = _transposed(writer, [self._value({row: range(n, n + 1), column: columns}) for n in rows])
                for lane, n in enumerate(columns):
                    first = lane - lane % SIDE
                    piece = writer.shuffle(vectors[lane % SIDE], range(first, first + SIDE))
                    stores.append(({row: rows, column: range(n, n + 1)}, piece))
        for place, value in stores:
            with self._at(place):
                self.expressions.memory.store(target, None, value, None)

    def _vectors(self) -> Iterator[range]:
        rest = range(self.columns.start, self.columns.stop)
        while rest:
            width = min(self.expressions.target.lanes(4), 1 << len(rest).bit_length() - 1)
            yield rest[:width]
            rest = rest[width:]

    def _value(self, place: dict[Axis, range]) -> Value:
        with self._at(place):
            (value,) = self.expressions.values(self.store.values, None)
            return self.expressions.writer.spread(value, self.expressions.indices.lanes)

    def _at(self, place: dict[Axis, range]) -> AbstractContextManager[None]:
        indices = self.expressions.indices
        indices.fixed.update({axis: values[0] for axis, values in place.items()})
        return indices.in_lanes({axis: values for axis, values in place.items() if len(values) > 1})


def _crosses(store: Store, row: Axis, column: Axis) -> bool:
    """Whether it writes words side by side along one of the axes, and reads them so along the other."""
    target = store.targets[0]
    if len(store.targets) > 1 or store.fold or target.dtype.bytes != 4:
        return False
    if any(isinstance(x, Holds | Index) or (isinstance(x, Read) and x.dynamic is not None) for x in store.nodes):
        return False
    written, read = (row, column) if _step(target, row) == 1 else (column, row)
    steps = {_step(x, read) for x in store.loads}
    is_apart = _step(target, written) == 1 and (_step(target, read) or 0) >= SIDE
    return is_apart and 1 in steps and steps <= {0, 1} and all(x.buffer is not target.buffer for x in store.loads)


def _step(read: Read, axis: Axis) -> int | None:
    """None, if it is uneven."""
    step = read.offset.terms.get(axis, 0)
    return None if axis in (read.offset - Affine.of(axis) * step).axes else step


def _transposed(writer: Writer, vectors: Sequence[Value]) -> list[Value]:
    """Four vectors, with each square of their lanes transposed."""
    lanes = vectors[0].lanes

    def mixed(a: Value, b: Value, picks: Sequence[int]) -> Value:
        return writer.shuffle(
            a, [first + n % SIDE + n // SIDE * lanes for first in range(0, lanes, SIDE) for n in picks], b
        )

    pairs = [[mixed(vectors[n], vectors[n + 1], picks) for n in (0, 2)] for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mixed(a, b, picks) for a, b in pairs for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]
