"""What a core does in an instruction or a few, where LLVM would not find them."""

from collections.abc import Iterator, Sequence

from tilewright.codegen.llvm.expressions import Expressions
from tilewright.codegen.llvm.lacking import SelfContained, whole_number
from tilewright.codegen.llvm.quantizing import Quantization, quantization_in, split_reciprocal
from tilewright.codegen.llvm.web import WebExpressions
from tilewright.codegen.llvm.writer import Value, constant
from tilewright.lowering.ir import For, Holds, Index, Read, Store, every
from tilewright.schedule import Affine
from tilewright.targets import Target
from tilewright.tensor import Axis, Const, DType, Expr, Op, Opcode

_LONG_CHAIN, _SIDE_BY_SIDE = 10, (4, 3, 2)
"""So many float operations in a row outlast what a core looks ahead, so it must be given several vectors in turns."""


def runs_of_lanes(loop: For, target: Target) -> Iterator[range]:
    """The parts of a vectorized loop, each of which is written at once."""
    rest, lanes = range(loop.start, loop.stop), _vector_lanes(loop, target)
    counts = _SIDE_BY_SIDE if target.backend.wide_vectors and len(rest) >= 2 * lanes and _is_long_chain(loop) else ()
    while rest:
        width = next((count * lanes for count in counts if count * lanes <= len(rest)), lanes)
        yield rest[:width]
        rest = rest[width:]


def _is_long_chain(loop: For) -> bool:
    """Whether its body is one long formula of words that lie in order, as an exponential is."""
    if len(loop.body) != 1 or not isinstance(store := loop.body[0], Store) or store.fold:
        return False
    depths: dict[Expr, int] = {}
    for node in store.nodes:
        if isinstance(node, Read) and (node.dynamic is not None or not _is_in_order(node.offset, loop.var)):
            return False
        if isinstance(node, Holds | Index) or (node.dtype is not DType.BOOL and node.dtype.bytes != 4):
            return False
        depths[node] = node.dtype.is_float + max((depths[child] for child in node.children()), default=-1)
    return max(depths.values()) >= _LONG_CHAIN


def _is_in_order(offset: Affine, lane: Axis) -> bool:
    return lane not in offset.axes or lane not in (offset - Affine.of(lane)).axes


def _vector_lanes(loop: For, target: Target) -> int:
    """On a small core, a copy fills a whole register."""
    if target.backend.in_order and target.is_thumb2:
        nodes = [node for store in every(Store, loop.body) for node in store.nodes]
        sizes = [node.dtype.bytes for node in nodes if node.dtype is not DType.BOOL]
        if target.has("dsp") and not target.vector_bits and any(map(_widens_bytes, nodes)):
            return 4
        if all(_only_moves(node, target) for node in nodes):
            return max(max(target.vector_bits, 32) // 8 // max(sizes, default=1), 1)
    return target.lanes(4)


def _only_moves(node: Expr, target: Target) -> bool:
    if not isinstance(node, Op):
        return isinstance(node, Read | Const | Holds)
    widens = node.code is Opcode.CAST and node.dtype.is_integer and target.vector_bits > 0
    return widens or node.code is Opcode.SELECT or node.dtype is DType.BOOL


def _widens_bytes(node: Expr) -> bool:
    match node:
        case Op(Opcode.CAST, (source,), DType.INT16):
            return source.dtype is DType.INT8
    return False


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
        match quantization.steps:
            case Op(Opcode.DIV, (real, Const(scale))) if self.target.has("fma") and (parts := split_reciprocal(scale)):
                writer, x = self.writer, self._value(real, mask)
                high, low = (writer.spread(constant("float", part), x.lanes) for part in parts)
                return writer.call("float", x.lanes, f"llvm.fma.{x.suffix}", x, high, writer.binary("fmul", x, low))
        return self._value(quantization.steps, mask)

    def _whole(self, quantization: Quantization, steps: Value) -> Value:
        """As int32."""
        writer, zero = self.writer, quantization.zero
        for comparison, limit in zip(("fcmp ogt", "fcmp olt"), quantization.limits, strict=True):
            bound = constant("float", limit - zero)
            steps = writer.select(writer.binary(comparison, steps, bound, "i1"), steps, bound)
        whole = writer.convert("fptosi", writer.call("float", steps.lanes, f"llvm.rint.{steps.suffix}", steps), "i32")
        return writer.binary("add", whole, constant("i32", zero))

    def _quantized(self, quantization: Quantization, dtype: DType, mask: Value | None) -> Value:
        writer, steps, (low, high) = self.writer, self._steps(quantization, mask), quantization.limits
        if steps.lanes != 8 or dtype.bytes != 1 or low != dtype.lowest or self.target.has("avx512vl"):
            return writer.resize(self._whole(quantization, steps), f"i{dtype.bits}", signed=True)
        # The conversion gives the lowest int32 for NaN and for all that is lower still.
        most = constant("float", high - quantization.zero)
        steps = writer.select(writer.binary("fcmp olt", most, steps, "i1"), most, steps)
        whole = writer.call("i32", 8, "llvm.x86.avx.cvt.ps2dq.256", steps)
        halves = (writer.shuffle(whole, range(start, start + 4)) for start in (0, 4))
        words = writer.call("i16", 8, "llvm.x86.sse2.packssdw.128", *halves)
        words = writer.call(
            "i16", 8, "llvm.sadd.sat.v8i16", words, writer.spread(constant("i16", quantization.zero), 8)
        )
        pack = "packsswb" if dtype.is_signed else "packuswb"
        return writer.shuffle(writer.call("i8", 16, f"llvm.x86.sse2.{pack}.128", words, words), range(8))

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
        if _widens_bytes(node) and args[0].lanes == 4:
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
