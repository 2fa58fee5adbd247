"""The dot products of AVX2 and AVX-512, in LLVM."""

from tilewright.codegen.llvm.intrinsics.spelling import Spelling


def _multiply_add_pairs(name: str) -> Spelling:
    return lambda writer, total, a, b: writer.binary("add", total, writer.call("i32", total.lanes, name, a, b))


SPELLINGS: dict[str, Spelling] = {"avx2.pmaddwd": _multiply_add_pairs("llvm.x86.avx2.pmadd.wd")}
