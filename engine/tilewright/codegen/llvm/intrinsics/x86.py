"""The dot products of x86, in LLVM."""

from tilewright.codegen.llvm.intrinsics.spelling import Spelling, accumulating
from tilewright.codegen.llvm.writer import Value, Writer, constant


def _multiply_add_pairs(name: str) -> Spelling:
    return lambda writer, total, a, b: writer.binary("add", total, writer.call("i32", total.lanes, name, a, b))


def _multiply_add_bytes(bytes_name: str, words_name: str) -> Spelling:
    def spell(writer: Writer, total: Value, a: Value, b: Value) -> Value:
        a, b = (writer.convert("bitcast", words, "i8", 2 * words.lanes) for words in (a, b))
        pairs = writer.call("i16", 2 * total.lanes, bytes_name, a, b)
        return _multiply_add_pairs(words_name)(writer, total, pairs, writer.spread(constant("i16", 1), pairs.lanes))

    return spell


SPELLINGS: dict[str, Spelling] = {
    "avx512.vpdpbusd": accumulating("llvm.x86.avx512.vpdpbusd.512"),
    "avx512.vpdpwssd": accumulating("llvm.x86.avx512.vpdpwssd.512"),
    "avx512.pmaddwd": _multiply_add_pairs("llvm.x86.avx512.pmaddw.d.512"),
    "avx512.pmaddubsw": _multiply_add_bytes("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
    "avx512.vdpbf16ps": accumulating("llvm.x86.avx512bf16.dpbf16ps.512", "bfloat"),
    "avx512vl.vpdpbusd": accumulating("llvm.x86.avx512.vpdpbusd.256"),
    "avxvnni.vpdpbusd": accumulating("llvm.x86.avx512.vpdpbusd.256"),
    "avxvnni.vpdpwssd": accumulating("llvm.x86.avx512.vpdpwssd.256"),
    "avx2.pmaddwd": _multiply_add_pairs("llvm.x86.avx2.pmadd.wd"),
    "avx2.pmaddubsw": _multiply_add_bytes("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    "sse2.pmaddwd": _multiply_add_pairs("llvm.x86.sse2.pmadd.wd"),
}
