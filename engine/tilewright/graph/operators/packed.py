"""Weights of 2, 4 or 8 bits that stay packed in words, and data that is rounded to int8 by block.

Every kernel reads such weights in one layout, whatever its schedule, so a table that is both gathered from and
multiplied by is stored once. A product with them is a plain sum of floats, which `variants/packed.py` rewrites.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd

import numpy as np

from tilewright.graph.operators.indexing import put, wrapped
from tilewright.tensor import Array, Const, Contraction, Dag, DType, Expr, Load, Op, Opcode, Operand, Reduce, Tensor, te
from tilewright.tensor.contraction import products, with_products_rewritten

PANEL = 16
"""The columns whose words lie side by side: a cache line, and the widest vector."""
WORD_BITS = 32
INT8 = "int8"
"""The precision at which every product with packed weights takes its rows rounded."""

_LONGEST_ROUNDED_BLOCK = 256
_MOST_STEPS = 127
_LEAST_PEAK = 1e-30
"""Below it, the steps for each unit would overflow."""


@dataclass(frozen=True)
class PackedWeights:
    """A matrix of `depth` rows and some `columns`, each of which is cut into blocks: `(code - zero) * scale`."""

    words: Tensor
    """int32, by panel, block, word of the block, and column of the panel. Codes fill a word from its lowest bit."""
    scales: Tensor
    """By panel, block and column of the panel."""
    zeros: Tensor | float
    bits: int
    depth: int
    columns: int

    @staticmethod
    def stored(
        table: Callable[[Array, str], Tensor], codes: Array, scales: Array, zeros: Array | float, bits: int, depth: int
    ) -> "PackedWeights":
        """From the bytes of unsigned codes, by column and block, and the scales and zero points of those blocks.

        `table` makes a constant of an array and a name.
        """

        def in_panels(array: Array, label: str) -> Tensor:
            if len(array) % PANEL:
                array = np.concatenate([array, np.zeros((-len(array) % PANEL, *array.shape[1:]), array.dtype)])
            panels = np.moveaxis(array.reshape(-1, PANEL, *array.shape[1:]), 1, -1)
            return table(np.ascontiguousarray(panels), label)

        given = np.asarray(zeros)
        zero = float(given.flat[0]) if (given == given.flat[0]).all() else in_panels(given, "zeros")
        words = in_panels(np.ascontiguousarray(codes).view("<i4"), "words")
        return PackedWeights(words, in_panels(scales, "scales"), zero, bits, depth, len(codes))

    @staticmethod
    def of(stage: Tensor) -> "PackedWeights | None":
        """Those whose `matrix` the stage is."""
        match stage.body:
            case Op(Opcode.MUL, (Op(Opcode.SUB, (Op(Opcode.CAST, (Op(Opcode.AND, (shifted, mask)),)), zero)), scale)):
                word, zero, scale = next(iter(shifted.children()), None), _unconverted(zero), _unconverted(scale)
            case _:
                return None
        if not (isinstance(word, Load) and isinstance(scale, Load) and isinstance(mask, Const)):
            return None
        zeros = zero.tensor if isinstance(zero, Load) else zero.value if isinstance(zero, Const) else None
        if zeros is None or (stage.rank, word.tensor.rank, scale.tensor.rank) != (2, 4, 3) or stage.varies:
            return None
        found = PackedWeights(word.tensor, scale.tensor, zeros, int(mask.value).bit_length(), *stage.shape)
        is_known = found.bits in (2, 4, 8) and word.tensor.constant and word.dtype is DType.INT32
        return found if is_known and _alike(stage.body, found.weight(*stage.axes)) else None

    @property
    def per_word(self) -> int:
        return WORD_BITS // self.bits

    @property
    def block(self) -> int:
        return self.words.shape[2] * self.per_word

    def word(self, block: Expr, word: Expr, column: Expr) -> Expr:
        return self.words[column // PANEL, block, word, column % PANEL]

    def scale(self, block: Expr, column: Expr) -> Expr:
        return self.scales[column // PANEL, block, column % PANEL].astype(DType.FLOAT32)

    def zero(self, block: Expr, column: Expr) -> Operand:
        if isinstance(self.zeros, Tensor):
            return self.zeros[column // PANEL, block, column % PANEL].astype(DType.FLOAT32)
        return self.zeros

    def weight(self, row: Expr, column: Expr) -> Expr:
        block, word = row // self.block, row % self.block // self.per_word
        code = (self.word(block, word, column) >> row % self.per_word * self.bits) & (2**self.bits - 1)
        centred: Expr = code.astype(DType.FLOAT32) - self.zero(block, column)
        return centred * self.scale(block, column)

    def matrix(self) -> Tensor:
        return te.compute((self.depth, self.columns), self.weight, "unpack")


@dataclass(frozen=True)
class RoundedRows:
    """Rows of `depth` values, as whole steps of a scale that each of their blocks has."""

    steps: Tensor
    """int8, by row, block and place in the block. Beyond the depth they are 0."""
    scales: Tensor
    depth: int

    @staticmethod
    def nearest(x: Tensor, block: int) -> "RoundedRows":
        """A block's largest magnitude becomes 127 steps. One with a NaN or an infinity gets NaN for its scale."""
        *rows, depth = x.shape
        shape = (*rows, -(-depth // block))

        def element(*i: Expr) -> Expr:
            place = i[-2] * block + i[-1]
            return te.select(depth % block == 0 or place < depth, x[*i[:-2], place].astype(DType.FLOAT32), 0)

        def largest(*i: Expr) -> Reduce:
            # The bits of magnitudes are in their order, with NaN last, and an integer maximum is one instruction.
            return te.max(element(*i, r := te.axis(block)).bitcast(DType.INT32) & 0x7FFF_FFFF, r)

        def peak(*i: Expr) -> Expr:
            return te.maximum(bits[i].bitcast(DType.FLOAT32), _LEAST_PEAK)

        bits = te.compute(shape, largest, "peak")
        rates = te.compute(shape, lambda *i: _MOST_STEPS / peak(*i), "rate")
        scales = te.compute(shape, lambda *i: (top := peak(*i)) / _MOST_STEPS + (top - top), "scale")
        steps = te.compute(
            (*shape, block), lambda *i: te.round(element(*i) * rates[i[:-1]]).astype(DType.INT8), "steps"
        )
        return RoundedRows(steps, scales, depth)

    @staticmethod
    def of(stage: Tensor) -> "RoundedRows | None":
        """Those whose `real` values the stage holds."""
        match stage.body:
            case Op(Opcode.MUL, (Op(Opcode.CAST, (Load(steps),)), Load(scales))) if steps.dtype is DType.INT8:
                if steps.rank - 1 == scales.rank == stage.rank > 0 and isinstance(steps.body, Expr) and steps.size:
                    found = RoundedRows(steps, scales, stage.shape[-1])
                    return found if _alike(stage.body, found.value(*stage.axes)) else None
        return None

    @property
    def block(self) -> int:
        return self.steps.shape[-1]

    def value(self, *i: Expr) -> Expr:
        block = (*i[:-1], i[-1] // self.block)
        return self.steps[*block, i[-1] % self.block].astype(DType.FLOAT32) * self.scales[block]

    def real(self) -> Tensor:
        return te.compute((*self.scales.shape[:-1], self.depth), self.value, "rounded")


def gathered_columns(weights: PackedWeights, indices: Tensor, axis: int, dtype: DType) -> Tensor:
    """Columns of the weights at checked indices, whose dimensions come first if `axis` is 0, and last if it is 1."""

    def value(*i: Expr) -> Expr:
        row, place = (i[0], i[1:]) if axis else (i[-1], i[:-1])
        return weights.weight(row, wrapped(indices[place], weights.columns)).astype(dtype)

    return te.compute(put((weights.depth, weights.depth), axis, *indices.shape), value, "gather")


def packed_product(x: Tensor, weights: PackedWeights, *, rounded: bool = False) -> Tensor:
    """The rows of `x` times the weights, in float32. If `rounded`, they are first rounded to int8 by block."""
    return _product(_rounded_for(weights, x) if rounded else x, weights.matrix())


def _product(x: Tensor, matrix: Tensor) -> Tensor:
    r = te.axis(matrix.shape[0])
    shape = (*x.shape[:-1], matrix.shape[1])
    return te.compute(shape, lambda *i: te.sum(x[*i[:-1], r].astype(DType.FLOAT32) * matrix[r, i[-1]], r), "matmul")


def _rounded_for(weights: PackedWeights, x: Tensor) -> Tensor:
    block = weights.block if weights.block <= _LONGEST_ROUNDED_BLOCK else gcd(weights.block, _LONGEST_ROUNDED_BLOCK)
    return RoundedRows.nearest(x, block).real()


def weights_of(product: Contraction) -> PackedWeights | None:
    """If it is a `packed_product`."""
    stage = product.stage
    in_place = product.data.indices == (*stage.axes[:-1], *stage.reduce_axes) and product.data.field == 0
    in_place = in_place and product.weights.indices == (*stage.reduce_axes, *stage.axes[-1:])
    whole = product.data.tensor.shape[:-1] == stage.shape[:-1] and stage.dtype is DType.FLOAT32
    return PackedWeights.of(product.weights.tensor) if in_place and whole and product.is_ordinary else None


def has_packed_product(dag: Dag) -> bool:
    return any(map(weights_of, products(dag)))


def can_round_rows(dag: Dag) -> bool:
    """Whether a product with packed weights takes its rows as they are."""
    return any(weights_of(x) and not RoundedRows.of(x.data.tensor) for x in products(dag))


def with_rows_rounded(dag: Dag) -> Dag:
    def rounded(product: Contraction) -> Tensor | None:
        weights, x = weights_of(product), product.data.tensor
        return _product(_rounded_for(weights, x), product.weights.tensor) if weights and not RoundedRows.of(x) else None

    return with_products_rewritten(dag, rounded) if can_round_rows(dag) else dag


def as_bytes(codes: Array, bits: int) -> Array:
    """Unsigned codes of a byte each, packed along the last dimension from the lowest bit."""
    each = 8 // bits
    return np.asarray(np.bitwise_or.reduce([codes[..., n::each] << n * bits for n in range(each)]), np.uint8)


def from_bytes(packed: Array, bits: int) -> Array:
    """The inverse of `as_bytes`."""
    codes = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return np.asarray(codes.reshape(*packed.shape[:-1], -1), np.uint8)


def _unconverted(node: Expr) -> Expr:
    return node.args[0] if isinstance(node, Op) and node.code is Opcode.CAST else node


def _alike(a: Expr, b: Expr) -> bool:
    def head(node: Expr) -> object:
        match node:
            case Op(code):
                return code, node.dtype, len(node.args)
            case Load(tensor, _, field):
                return tensor, field
            case Const(value):
                return value, node.dtype
        return node

    return head(a) == head(b) and all(map(_alike, a.children(), b.children()))
