"""What a spelling is, and the commonest one."""

from collections.abc import Callable

from tilewright.codegen.llvm.writer import Value, Writer

Spelling = Callable[[Writer, Value, Value, Value], Value]
"""Takes the accumulator, then a vector for each of the pattern's inputs with its elements in row-major order."""


def accumulating(name: str, element: str = "") -> Spelling:
    """A call that takes the accumulator first. `element` is LLVM's type for the operands' bits, if it is not theirs."""

    def spell(writer: Writer, total: Value, *operands: Value) -> Value:
        typed = (writer.convert("bitcast", operand, element or operand.element) for operand in operands)
        return writer.call(total.element, total.lanes, name, total, *typed)

    return spell
