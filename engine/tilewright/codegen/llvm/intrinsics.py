"""How each tensor intrinsic is spelt in LLVM.

A spelling takes the accumulator, then one vector for each of the pattern's inputs with its elements in row-major order.
"""

from collections.abc import Callable

from tilewright.codegen.llvm.writer import Value, Writer

Spelling = Callable[[Writer, Value, Value, Value], Value]


def _multiply_add_pairs(name: str) -> Spelling:
    return lambda writer, total, a, b: writer.binary("add", total, writer.call("i32", total.lanes, name, a, b))


SPELLINGS: dict[str, Spelling] = {
    "avx2.pmaddwd": _multiply_add_pairs("llvm.x86.avx2.pmadd.wd"),
}
