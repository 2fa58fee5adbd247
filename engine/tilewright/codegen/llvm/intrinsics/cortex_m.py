"""The dot products of Cortex-M cores, in LLVM."""

from tilewright.codegen.llvm.idioms import byte_pairs
from tilewright.codegen.llvm.intrinsics.spelling import Spelling
from tilewright.codegen.llvm.writer import Value, Writer, constant


def _pairs(writer: Writer, four: Value) -> list[Value]:
    """Elements 0 and 2, then 1 and 3, as the halves of two words."""
    if four.element == "i16":
        words = writer.convert("bitcast", writer.shuffle(four, [0, 2, 1, 3]), "i32", 2)
        return [writer.lane(words, 0), writer.lane(words, 1)]
    return byte_pairs(writer, four)


def _smlad(writer: Writer, total: Value, a: Value, b: Value) -> Value:
    words = [[writer.convert("bitcast", x, "i32", 0)] if x.lanes == 2 else _pairs(writer, x) for x in (a, b)]
    for left, right in zip(*words, strict=True):
        total = writer.call("i32", 0, "llvm.arm.smlad", left, right, total)
    return total


def _vmladav(writer: Writer, total: Value, a: Value, b: Value) -> Value:
    """Eight bytes are widened as they are loaded."""
    a, b = (writer.resize(x, f"i{128 // x.lanes}", signed=True) for x in (a, b))
    unsigned = subtract = exchange = constant("i32", 0)
    return writer.call("i32", 0, f"llvm.arm.mve.vmldava.{a.suffix}", unsigned, subtract, exchange, total, a, b)


SPELLINGS: dict[str, Spelling] = {
    "dsp.smlad": _smlad,
    "dsp.smlad.bytes": _smlad,
    "dsp.smlad.mixed": _smlad,
    "mve.vmladav": _vmladav,
    "mve.vmladav.bytes": _vmladav,
    "mve.vmladav.half": _vmladav,
    "mve.vmladav.mixed": _vmladav,
}
