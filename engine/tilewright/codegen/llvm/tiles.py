"""Tensorized loops as one instruction: each operand is computed over the loops that it has, as one vector."""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tilewright.codegen.llvm.expressions import Expressions
from tilewright.codegen.llvm.writer import Value, constant
from tilewright.intrinsics import INTRINSICS, Intrinsic
from tilewright.lowering.editing import axes_used, operands_of
from tilewright.lowering.ir import For, If, Index, Read, Store, every
from tilewright.schedule import Annotation
from tilewright.tensor import Axis, Expr, Op, Opcode, walk

_VALUE, _TYPE = re.compile(r"%(\w+)"), re.compile(r"\$([A-Za-z]\w*)")
_NO_CHANGE = re.compile(r"bitcast (.+) %(\w+) to \1")


class Tile:
    """The tensorized loops from `loop` inwards, around `store`. Where a guard cuts a sum short, operands are zero."""

    def __init__(self, expressions: Expressions, loop: For, store: Store) -> None:
        assert store.intrinsic is not None
        self.expressions, self.indices, self.writer = expressions, expressions.indices, expressions.writer
        self.intrinsic, self.store = INTRINSICS[store.intrinsic], store
        self.loops = list(every(For, (loop,)))
        self.guards = [branch.condition for branch in every(If, (loop,))]
        self.spatial = self.loops[: self.intrinsic.pattern.rank]
        self.reducing = {loop.var for loop in self.loops[len(self.spatial) :]}
        self.count = self.intrinsic.pattern.size
        self._fixed: Sequence[For] = ()
        """The loop over rows, while they are taken one at a time."""

    def write(self) -> None:
        writer, (target,) = self.writer, self.store.targets
        inputs = {name: [self.loops[place] for place in layout] for name, layout in self.intrinsic.layouts.items()}
        masks, mask = {name: self.mask(loops) for name, loops in inputs.items()}, self.mask(self.spatial)
        if any(x is not None and x.known == (False,) for x in (*masks.values(), mask)):
            return
        nodes = operands_of(self.store, self.intrinsic, [loop.var for loop in self.loops])
        operands = {name: self._operand(nodes[name], loops, masks[name]) for name, loops in inputs.items()}
        lanes = [lane for lane in range(self.count) if mask is None or mask.known is None or mask.known[lane]]
        mask = None if mask is None or mask.known is not None else mask
        with self.indices.in_lanes({var: [x[n] for n in lanes] for var, x in lanes_of(self.spatial).items()}):
            (total,) = self.expressions.values([target], mask)
            if len(lanes) < self.count:
                picks = [lanes.index(lane) if lane in lanes else 0 for lane in range(self.count)]
                total = writer.shuffle(total if total.lanes else writer.gathered([total]), picks)
            result = spelled(self.intrinsic, {**operands, "total": total}, partial(writer.pure, "", 0))
            total = result._replace(element=total.element, lanes=total.lanes)
            total = writer.shuffle(total, lanes) if len(lanes) > 1 else writer.lane(total, lanes[0])
            self.expressions.memory.store(target, None, total, mask)

    def _operand(self, node: Expr, loops: Sequence[For], mask: Value | None) -> Value:
        if mask is not None and mask.lanes and mask.known is None and loops[0] in self.spatial[:-1] and not self._fixed:
            return self._by_rows(node, loops)
        with self.indices.in_lanes(lanes_of(loops)):
            value = self._words(node, [loop for loop in loops if loop.var not in self.reducing])
            value = value or self.expressions.values([node], mask)[0]
            if mask is not None and any(guard.axes & self.reducing for guard in self.guards):
                value = self.writer.select(mask, value, constant(value.element, 0))
            return self.writer.spread(value, self.indices.lanes)

    def _by_rows(self, node: Expr, loops: Sequence[For]) -> Value:
        """Where a size that varies may leave out a row. One test then serves all of its elements."""
        rows = []
        for row in range(loops[0].stop):
            self.indices.fixed[loops[0].var], self._fixed = row, loops[:1]
            rows.append(self._operand(node, loops[1:], self.mask(loops[1:])))
        self._fixed = ()
        return self.writer.joined(rows)

    def _words(self, node: Expr, spatial: Sequence[For]) -> Value | None:
        """If each lane's elements are the parts of one word, from the lowest up, those words as they are."""
        match node.args[0] if isinstance(node, Op) and node.code is Opcode.BITCAST else node:
            case Op(Opcode.CAST, (Op(Opcode.SHR, (word, amount)),)) if _is_plain(word):
                count = math.prod(loop.stop for loop in spatial)
                shifts, lanes = tuple(range(0, word.dtype.bits, node.dtype.bits)) * count, self.indices.lanes
                index = amount.args[0] if isinstance(amount, Op) and amount.code is Opcode.CAST else amount
                in_order = isinstance(index, Index) and self.indices.value(index.affine).known == shifts
                if in_order and axes_used([word]).isdisjoint(self.reducing):
                    with self.indices.in_lanes(lanes_of(spatial)):
                        (words,) = self.expressions.values([word], self.mask(spatial))
                    words = self.writer.spread(words, count)
                    return self.writer.convert("bitcast", words, f"i{node.dtype.bits}", lanes)
        return None

    def mask(self, loops: Sequence[For]) -> Value | None:
        """That of the guards which need no other loop of the tile; None if they hold in every lane."""
        others, mask = {loop.var for loop in self.loops if loop not in (*loops, *self._fixed)}, None
        with self.indices.in_lanes(lanes_of(loops)):
            for guard in (guard for guard in self.guards if guard.axes.isdisjoint(others)):
                mask = self.expressions.both(mask, self.indices.holds(guard))
        return None if mask is None or mask.known == (True,) else mask


def _is_plain(word: Expr) -> bool:
    """Whether it is a read at a known place, or made of such reads."""
    return all(node.dynamic is None for node in walk([word]) if isinstance(node, Read))


def tensorized_store(loop: For) -> Store | None:
    return next((store for store in every(Store, loop.body) if store.intrinsic is not None), None)


def runs_over_rows(loop: For) -> bool:
    """Whether it is an outer loop of a tile, whose sums are started and stored a row at a time."""
    return loop.annotation is Annotation.TENSORIZED and any(every(For, loop.body))


def lanes_of(loops: Sequence[For]) -> dict[Axis, list[int]]:
    """Each loop's index in each lane, with the innermost changing fastest."""
    points = list(itertools.product(*(range(loop.stop) for loop in loops)))
    return {loop.var: [point[n] for point in points] for n, loop in enumerate(loops)}


def spelled(intrinsic: Intrinsic, operands: Mapping[str, Value], write: Callable[..., Value]) -> Value:
    """Writes out the spelling, each instruction by `write(text, *operands)`. The last one's value has no type."""
    values = dict(operands)
    for line in filter(str.strip, _TYPE.sub(lambda x: operands[x[1]].type, intrinsic.spelling).splitlines()):
        name, text = line.strip().removeprefix("%").split(" = ", 1)
        if same := _NO_CHANGE.fullmatch(text):
            values[name] = values[same[2]]
            continue
        # The comment keeps the writer from giving an untyped value to other code that writes the same instruction.
        filled = f"{_VALUE.sub(lambda x: values[x[1]].text, text)} ; {intrinsic.name}"
        values[name] = write(filled, *(values[x] for x in _VALUE.findall(text)))
    return values[name]
