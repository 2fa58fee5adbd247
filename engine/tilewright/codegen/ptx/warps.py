"""The instructions that a warp's threads run together, in LLVM."""

from collections.abc import Sequence

from tilewright.codegen.llvm.writer import Value, Writer, constant
from tilewright.lowering.ir import Collective
from tilewright.targets.target import WARP

_SUMS = "{ float, float, float, float }"
_PRODUCTS = {"mma.tf32": "llvm.nvvm.mma.m16n8k8.row.col.tf32", "mma.fp16": "llvm.nvvm.mma.m16n8k16.row.col.f32.f32"}


def collective(writer: Writer, node: Collective, args: Sequence[Value], statement: object) -> Value:
    """The results of one `statement` share their instruction."""
    if node.name == "shuffle":
        (value,) = args
        everyone, partner, last = (constant("i32", n) for n in (-1, node.number, WARP - 1))
        name = f"llvm.nvvm.shfl.sync.bfly.{value.suffix}"
        return writer.here(value.element, 0, writer.call_text(value.type, name, [everyone, value, partner, last]))
    operands, sums = args[:-4], args[-4:]
    if node.name == "mma.tf32":
        registers = [writer.convert("bitcast", value, "i32") for value in operands]
    else:
        pairs = (writer.gathered(operands[n : n + 2]) for n in range(0, len(operands), 2))
        registers = [writer.convert("bitcast", pair, "half") for pair in pairs]
    results = writer.here(_SUMS, 0, writer.call_text(_SUMS, _PRODUCTS[node.name], [*registers, *sums]), statement)
    return writer.pure("float", 0, f"extractvalue {results.typed}, {node.number}", results)
