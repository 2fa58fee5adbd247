"""The dot products of x86, in LLVM."""

from tilewright.codegen.llvm.intrinsics.spelling import Spelling, accumulating


def _multiply_add_pairs(name: str) -> Spelling:
    return lambda writer, total, a, b: writer.binary("add", total, writer.call("i32", total.lanes, name, a, b))


SPELLINGS: dict[str, Spelling] = {
    "avx512.vpdpbusd": accumulating("llvm.x86.avx512.vpdpbusd.512"),
    "avx512.vpdpwssd": accumulating("llvm.x86.avx512.vpdpwssd.512"),
    "avx512.pmaddwd": _multiply_add_pairs("llvm.x86.avx512.pmaddw.d.512"),
    "avx512.vdpbf16ps": accumulating("llvm.x86.avx512bf16.dpbf16ps.512", "bfloat"),
    "avx512vl.vpdpbusd": accumulating("llvm.x86.avx512.vpdpbusd.256"),
    "avxvnni.vpdpbusd": accumulating("llvm.x86.avx512.vpdpbusd.256"),
    "avxvnni.vpdpwssd": accumulating("llvm.x86.avx512.vpdpwssd.256"),
    "avx2.pmaddwd": _multiply_add_pairs("llvm.x86.avx2.pmadd.wd"),
    "sse2.pmaddwd": _multiply_add_pairs("llvm.x86.sse2.pmadd.wd"),
}
