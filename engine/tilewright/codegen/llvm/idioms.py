"""What a core does in an instruction or a few, where LLVM would not find them."""

from collections.abc import Sequence

from tilewright.codegen.llvm.expressions import Expressions
from tilewright.codegen.llvm.lacking import SelfContained, whole_number
from tilewright.codegen.llvm.lanes import widens_bytes
from tilewright.codegen.llvm.quantizing import Quantization, quantization_in, split_reciprocal
from tilewright.codegen.llvm.residuals import Term, residual_in
from tilewright.codegen.llvm.web import WebExpressions
from tilewright.codegen.llvm.writer import Value, constant
from tilewright.lowering.ir import Read
from tilewright.targets import Target
from tilewright.tensor import Const, DType, Expr, Op, Opcode


def expressions_for(target: Target) -> type[Expressions]:
    if target.architecture == "armv7":
        return _Armv7
    if target.system == "web":
        return WebExpressions
    if not target.backend.in_order:
        return _Avx if target.has("avx2") else SelfContained
    if target.is_thumb1:
        return _Thumb1
    return _Helium if target.has("mve") else _Dsp if target.has("dsp") else _Bare


class _Avx(SelfContained):
    """Fixed-point scaling multiplies the even lanes and then the odd ones where they lie, and widens no vector.

    Quantising takes no division, saturates as it packs, and is not narrowed for a reader that would widen it again.
    """

    def _compute(self, node: Expr, mask: Value | None) -> Value:
        if isinstance(node, Op) and node.code is Opcode.CAST:
            if found := quantization_in(node):
                return self._quantized(found, node.dtype, mask)
            if node.dtype in (DType.INT32, DType.FLOAT32) and (found := quantization_in(node.args[0])):
                return self._cast(self._whole(found, self._steps(found, mask)), DType.INT32, node.dtype)
        if (word := _word_of_halves(node)) is not None and (total := self._both_halves(self._value(word, mask))):
            return total
        first = _first_of_pair(node) if mask is None else None
        if first is not None and (words := self.memory.load_pairs(first)):
            return words
        if node.dtype is DType.INT32 and self.indices.lanes in (4, 8, 16) and (factors := _high_product_factors(node)):
            a, b = (self._value(factor, mask) for factor in factors)
            if lanes := a.lanes or b.lanes:
                even, odd = (self._rounded_products(a, b, lanes, shift) for shift in (32, 0))
                return self.writer.shuffle(even, [lane + lanes if lane % 2 else lane + 1 for lane in range(lanes)], odd)
        return super()._compute(node, mask)

    def _extreme(self, comparison: str, a: Value, b: Value) -> Value:
        """A comparison's mask is a NaN itself. Setting its bits takes no blend, which would displace a multiply-add."""
        writer, lanes = self.writer, max(a.lanes, b.lanes)
        if (
            a.known is not None
            or b.known is not None
            or not lanes
            or a.element != "float"
            or self.target.has("avx512f")
        ):
            return super()._extreme(comparison, a, b)
        a, b = (writer.spread(x, lanes) for x in (a, b))
        result = writer.convert("bitcast", writer.select(self._compared(comparison, a, b), a, b), "i32")
        # LLVM would make a blend of it again, if it saw the mask.
        mask = writer.convert("bitcast", writer.convert("sext", self._compared("fcmp uno", a, a), "i32"), "float")
        nan = writer.convert("bitcast", writer.opaque(mask), "i32")
        return writer.convert("bitcast", writer.binary("or", result, nan), "float")

    def _both_halves(self, word: Value) -> Value | None:
        name = {8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512" * self.target.has("avx512bw")}.get(word.lanes)
        if not name:
            return None
        halves = self.writer.convert("bitcast", word, "i16", 2 * word.lanes)
        ones = self.writer.spread(constant("i16", 1), halves.lanes)
        return self.writer.call("i32", word.lanes, f"llvm.x86.{name}", halves, ones)

    def _steps(self, quantization: Quantization, mask: Value | None) -> Value:
        if terms := self._residual(quantization):
            writer, lanes = self.writer, self.indices.lanes
            x, y = (writer.spread(self._centred(term, mask), lanes) for term in terms)
            p, q = (writer.spread(constant("float", term.factor), lanes) for term in terms)
            return writer.call("float", lanes, f"llvm.fma.{x.suffix}", x, p, writer.binary("fmul", y, q))
        match quantization.steps:
            case Op(Opcode.DIV, (real, Const(scale))) if self.target.has("fma") and (parts := split_reciprocal(scale)):
                writer, x = self.writer, self._value(real, mask)
                high, low = (writer.spread(constant("float", part), x.lanes) for part in parts)
                return writer.call("float", x.lanes, f"llvm.fma.{x.suffix}", x, high, writer.binary("fmul", x, low))
        return self._value(quantization.steps, mask)

    def _residual(self, quantization: Quantization) -> tuple[Term, Term] | None:
        return residual_in(quantization) if self.target.has("fma") else None

    def _centred(self, term: Term, mask: Value | None) -> Value:
        """What has just been quantised stays a float. Its zero may have a sign, which the next rounding drops."""
        if (found := quantization_in(term.stored)) and found.zero == term.zero:
            return self._nearest(found, self._steps(found, mask))
        return self._value(term.real, mask)

    def _nearest(self, quantization: Quantization, steps: Value) -> Value:
        """As a float, without the zero point."""
        writer, zero = self.writer, quantization.zero
        for comparison, limit in zip(("fcmp ogt", "fcmp olt"), quantization.limits, strict=True):
            bound = constant("float", limit - zero)
            steps = writer.select(writer.binary(comparison, steps, bound, "i1"), steps, bound)
        return writer.call("float", steps.lanes, f"llvm.rint.{steps.suffix}", steps)

    def _whole(self, quantization: Quantization, steps: Value) -> Value:
        """As int32."""
        whole = self.writer.convert("fptosi", self._nearest(quantization, steps), "i32")
        return self.writer.binary("add", whole, constant("i32", quantization.zero))

    def _quantized(self, quantization: Quantization, dtype: DType, mask: Value | None) -> Value:
        writer, steps, (low, high) = self.writer, self._steps(quantization, mask), quantization.limits
        lanes = 16 if self.target.has("avx512bw") and steps.lanes % 16 == 0 else 8
        fewest = 2 * lanes if self.target.has("avx512vl") else lanes  # It narrows a lone vector in one instruction.
        if steps.lanes < fewest or steps.lanes % lanes or dtype.bytes != 1 or low != dtype.lowest:
            return writer.resize(self._whole(quantization, steps), f"i{dtype.bits}", signed=True)
        # The conversion gives the lowest int32 for NaN and for all that is lower still.
        if high < dtype.highest or not self._residual(quantization):  # A sum of bytes never leaves int32.
            most = constant("float", high - quantization.zero)
            steps = writer.select(writer.binary("fcmp olt", most, steps, "i1"), most, steps)
        whole = [self._rounded(writer.shuffle(steps, range(n, n + lanes))) for n in range(0, steps.lanes, lanes)]
        return writer.joined(
            [self._packed(whole[n : n + 4], quantization.zero, dtype) for n in range(0, len(whole), 4)]
        )

    def _rounded(self, vector: Value) -> Value:
        writer = self.writer
        if vector.lanes == 8:
            return writer.call("i32", 8, "llvm.x86.avx.cvt.ps2dq.256", vector)
        unmasked, as_usual = (writer.spread(constant("i32", 0), 16), constant("i16", -1)), constant("i32", 4)
        return writer.call("i32", 16, "llvm.x86.avx512.mask.cvtps2dq.512", vector, *unmasked, as_usual)

    def _packed(self, vectors: Sequence[Value], origin: int, dtype: DType) -> Value:
        """Up to four vectors of int32, plus the origin, as bytes that saturate."""
        writer, lanes, four = self.writer, vectors[0].lanes, [*vectors] * 4
        name = "llvm.x86.avx2.pack{}" if lanes == 8 else "llvm.x86.avx512.pack{}.512"
        words = (writer.call("i16", 2 * lanes, name.format("ssdw"), *pair) for pair in (four[:2], four[2:4]))
        zero = writer.spread(constant("i16", origin), 2 * lanes)
        moved = (writer.call("i16", 2 * lanes, f"llvm.sadd.sat.{zero.suffix}", x, zero) for x in words)
        packed = writer.call("i8", 4 * lanes, name.format("sswb" if dtype.is_signed else "uswb"), *moved)
        # Each 128 bits now hold four lanes of every vector.
        places = [lane // 4 * 16 + 4 * n + lane % 4 for n in range(len(vectors)) for lane in range(lanes)]
        return writer.shuffle(packed, places)

    def _rounded_products(self, a: Value, b: Value, lanes: int, shift: int) -> Value:
        """Those of the lanes that `shift` moves to the top of each pair, as their low and high words."""
        writer, halves = self.writer, []
        for factor in (a, b):
            pairs = writer.convert("bitcast", writer.spread(factor, lanes), "i64", lanes // 2)
            on_top = writer.binary("shl", pairs, constant("i64", shift))
            halves.append(writer.binary("ashr", on_top, constant("i64", 32)))
        rounded = writer.binary("add", writer.binary("mul", halves[0], halves[1]), constant("i64", 2**31))
        return writer.convert("bitcast", rounded, "i32", lanes)


class _Bare(Expressions):
    """Only FPv5 has instructions that round.

    A monitor has no `rint`, and a call of `floorf` would tie a core with an FPU to one way of passing floats.
    """

    def _compute(self, node: Expr, mask: Value | None) -> Value:
        match node:
            case Op(Opcode.ROUND | Opcode.FLOOR | Opcode.CEIL | Opcode.TRUNC as code, (x,)):
                fpv5 = any(feature.startswith(("+fp-armv8", "+mve.fp")) for feature in self.target.features)
                if (code is Opcode.ROUND or self.target.has_fpu) and not (fpv5 and node.dtype is DType.FLOAT32):
                    return self._value(whole_number(code, x), mask)
        return super()._compute(node, mask)


class _Armv7(SelfContained):
    def _extreme(self, comparison: str, a: Value, b: Value) -> Value:
        lanes, name = max(a.lanes, b.lanes), "minimum" if comparison.endswith("lt") else "maximum"
        if lanes not in (2, 4, 8, 16) or a.element != "float":
            return super()._extreme(comparison, a, b)
        a, b = (self.writer.spread(x, lanes) for x in (a, b))
        return self.writer.call("float", lanes, f"llvm.{name}.{a.suffix}", a, b)


class _Thumb1(_Bare):
    """The long product of two words is four short ones. LLVM would call a routine that multiplies two long numbers."""

    def _compute(self, node: Expr, mask: Value | None) -> Value:
        if factors := _high_product_factors(node):
            return self._value(_upper_word(*factors, 2**15), mask)
        match node:
            case Op(Opcode.MUL, (left, right), DType.INT64):
                if (a := _narrow(left)) is not None and (b := _narrow(right)) is not None:
                    high, low = _upper_word(a, b, 0).astype(DType.INT64), (a * b).bitcast(DType.UINT32)
                    return self._value(high << 32 | low.astype(DType.INT64), mask)
        return super()._compute(node, mask)


def _upper_word(a: Expr, b: Expr, rounding: int) -> Expr:
    """`a * b + (rounding << 16) >> 32`, in 32 bits. With a `rounding` of up to 2**15, no sum overflows."""
    (a_high, a_low), (b_high, b_low) = ((x >> 16, x & 0xFFFF) for x in (a, b))
    middle = (a_low * b_low >> 16 & 0xFFFF) + a_high * b_low + rounding
    return (a_low * b_high + (middle & 0xFFFF) >> 16) + (middle >> 16) + a_high * b_high


class _Dsp(_Bare):
    """Four bytes are widened two at a time: SXTB16 takes bytes 0 and 2 of a word."""

    def _operation(self, node: Op, args: Sequence[Value], mask: Value | None) -> Value:
        if widens_bytes(node) and args[0].lanes == 4:
            writer = self.writer
            word = writer.convert("bitcast", writer.shuffle(args[0], [0, 2, 1, 3]), "i32", 0)
            rotated = writer.call("i32", 0, "llvm.fshr.i32", word, word, constant("i32", 8))
            pairs = [writer.call("i32", 0, "llvm.arm.sxtb16", x) for x in (word, rotated)]
            return writer.convert("bitcast", writer.gathered(pairs), "i16", 4)
        return super()._operation(node, args, mask)


class _Helium(_Bare):
    """Fixed-point scaling stays in 32-bit lanes."""

    def _compute(self, node: Expr, mask: Value | None) -> Value:
        if 0 < self.indices.lanes <= 4 and (factors := _high_product_factors(node)):
            a, b = (self._value(factor, mask) for factor in factors)
            if lanes := a.lanes or b.lanes:
                writer, picks = self.writer, [min(lane, lanes - 1) for lane in range(4)]
                a, b = (writer.shuffle(x, picks) if x.lanes else writer.spread(x, 4) for x in (a, b))
                whole = writer.call("i32", 4, "llvm.arm.mve.vrmulh.v4i32", a, b, constant("i32", 0))
                return writer.shuffle(whole, range(lanes))
        return super()._compute(node, mask)


def _word_of_halves(node: Expr) -> Expr | None:
    """If the node adds the two signed halves of a word, that word."""
    match node:
        case Op(Opcode.ADD, (Op(Opcode.SHR, (low, Const(16))), Op(Opcode.SHR, (word, Const(16)))), DType.INT32):
            match low:
                case Op(Opcode.SHL, (same, Const(16))) if same is word:
                    return word
    return None


def _first_of_pair(node: Expr) -> Read | None:
    """If the node joins two neighbouring bytes into a word, the lower one."""
    match node:
        case Op(Opcode.OR, (Op(Opcode.CAST, (a,)), Op(Opcode.SHL, (Op(Opcode.CAST, (b,)), Const(8)))), DType.UINT16):
            low, high = (x.args[0] if isinstance(x, Op) and x.code is Opcode.BITCAST else x for x in (a, b))
            match low, high:
                case Read(dynamic=None) as first, Read(buffer, offset, None) if a.dtype is b.dtype is DType.UINT8:
                    return first if buffer is first.buffer and offset == first.offset + 1 else None
    return None


def _high_product_factors(node: Expr) -> tuple[Expr, Expr] | None:
    """`a` and `b`, if the node is the rounded upper word of their product: `int32(a * b + 2**31 >> 32)`."""
    match node:
        case Op(Opcode.CAST, (Op(Opcode.SHR, (rounded, Const(32)), DType.INT64),), DType.INT32):
            match rounded:
                case Op(Opcode.ADD, (Op(Opcode.MUL, (a, b)), Const(0x8000_0000))):
                    left, right = _narrow(a), _narrow(b)
                    return None if left is None or right is None else (left, right)
    return None


def _narrow(node: Expr) -> Expr | None:
    match node:
        case Op(Opcode.CAST, (source,)) if source.dtype is DType.INT32:
            return source
        case Const(value) if DType.INT32.lowest <= value <= DType.INT32.highest:
            return Const(value, DType.INT32)
    return None
