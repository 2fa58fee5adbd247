"""What small cores do in one instruction, where LLVM would not find it."""

from tilewright.codegen.llvm.expressions import Expressions
from tilewright.codegen.llvm.writer import Value, constant
from tilewright.lowering.ir import For, Holds, Read, Store, statements
from tilewright.targets.target import Target
from tilewright.tensor.dtype import DType
from tilewright.tensor.expr import Const, Expr, Op, Opcode


def vector_lanes(loop: For, target: Target) -> int:
    """The lanes of a vectorized loop that are written at once. On a small core, a copy fills a whole register."""
    if target.kind == "mcu" and target.has("dsp"):  # other cores move a word only at a multiple of four
        nodes = [node for store in statements(loop.body) if isinstance(store, Store) for node in store.nodes]
        sizes = [node.dtype.bytes for node in nodes if node.dtype is not DType.BOOL]
        if all(_only_moves(node, target) for node in nodes):
            return max(max(target.vector_bits, 32) // 8 // max(sizes, default=1), 1)
    return target.lanes(4)


def _only_moves(node: Expr, target: Target) -> bool:
    if not isinstance(node, Op):
        return isinstance(node, Read | Const | Holds)
    widens = node.code is Opcode.CAST and node.dtype.is_integer and target.vector_bits > 0
    return widens or node.code is Opcode.SELECT or node.dtype is DType.BOOL


class HeliumExpressions(Expressions):
    """Fixed-point scaling stays in 32-bit lanes."""

    def _compute(self, node: Expr, mask: Value | None) -> Value:
        if self.indices.lanes <= 4 and (found := _rounded_product(node)):
            name, *factors = found
            a, b = (self._value(factor, mask) for factor in factors)
            if a.lanes or b.lanes:
                return self._on_four_lanes(name, a, b)
        return super()._compute(node, mask)

    def _on_four_lanes(self, name: str, a: Value, b: Value) -> Value:
        writer, lanes = self.writer, a.lanes or b.lanes
        picks = [min(lane, lanes - 1) for lane in range(4)]
        a, b = (writer.shuffle(x, picks) if x.lanes else writer.spread(x, 4) for x in (a, b))
        whole = writer.call("i32", 4, f"llvm.arm.mve.{name}.v4i32", a, b, constant("i32", 0))
        return writer.shuffle(whole, range(lanes))


def _rounded_product(node: Expr) -> tuple[str, Expr, Expr] | None:
    """The instruction, `a` and `b`, if the node is the rounded upper word of a product: `int32(a * b + 2**31 >> 32)`."""
    match node:
        case Op(
            Opcode.CAST,
            (Op(Opcode.SHR, (Op(Opcode.ADD, (Op(Opcode.MUL, (a, b)), Const(0x8000_0000))), Const(32)), DType.INT64),),
            DType.INT32,
        ):
            left, right = _narrow(a), _narrow(b)
            return None if left is None or right is None else ("vrmulh", left, right)
    return None


def _narrow(node: Expr) -> Expr | None:
    match node:
        case Op(Opcode.CAST, (source,)) if source.dtype is DType.INT32:
            return source
        case Const(value) if DType.INT32.lowest <= value <= DType.INT32.highest:
            return Const(value, DType.INT32)
    return None
