"""Models with weights that are quantised by block."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tests.engine.importers.onnx.models import Constant, one_node

NARROW = {
    "int2": ml_dtypes.int2,
    "uint2": ml_dtypes.uint2,
    "int4": ml_dtypes.int4,
    "uint4": ml_dtypes.uint4,
    "int8": np.int8,
    "uint8": np.uint8,
}


def in_bytes(codes, bits):
    """Along the last dimension, from the lowest bit."""
    each = np.unpackbits(codes.astype(np.uint8)[..., None], -1, bits, "little")
    return np.packbits(each.reshape(*codes.shape[:-1], -1), -1, "little")


def narrow(rng, kind, shape):
    limits = ml_dtypes.iinfo(NARROW[kind])
    return rng.integers(limits.min, limits.max + 1, shape).astype(NARROW[kind])


@dataclass
class FewBits:
    """Random weights of a MatMulNBits. `zeros` is None, "packed", "float" or a number."""

    depth: int
    columns: int
    bits: int = 4
    block: int = 32
    zeros: object = None
    dtype: type = np.float32
    level: int | None = None

    def __post_init__(self):
        rng, shape = np.random.default_rng(0), (self.columns, -(-self.depth // self.block))
        self.codes = rng.integers(0, 2**self.bits, (*shape, self.block))
        self.codes[0] = 2**self.bits - 1
        self.scales = rng.uniform(-0.1, 0.1, shape).astype(self.dtype)
        drawn = {None: 2 ** (self.bits - 1), "packed": rng.integers(0, 2**self.bits, shape), "float": self.scales * 30}
        self.points = np.broadcast_to(drawn.get(self.zeros, self.zeros), shape)

    @property
    def stored(self):
        zeros = in_bytes(self.points, self.bits) if self.zeros == "packed" else self.points.astype(self.dtype)
        return [in_bytes(self.codes, self.bits), self.scales, *[zeros] * (self.zeros is not None)]

    @property
    def attributes(self):
        sizes = {"K": self.depth, "N": self.columns, "bits": self.bits, "block_size": self.block}
        return {**sizes, "accuracy_level": self.level, "domain": "com.microsoft"}

    @property
    def matrix(self):
        real = (self.codes - np.float64(self.points[..., None])) * self.scales[..., None]
        return real.reshape(self.columns, -1)[:, : self.depth].T

    def data(self, *rows):
        """The first row is flat, so that all its steps are the largest."""
        x = np.random.default_rng(1).standard_normal((*rows, self.depth)).astype(self.dtype)
        x.reshape(-1, self.depth)[: x.size > self.depth] = -1
        return x

    def case(self, x, *more, **options):
        stored = [*map(Constant, self.stored), None][:3]
        return one_node("MatMulNBits", x, *stored, *more, **self.attributes, **options)

    def rounded(self, x):
        """By block, to 127 steps of the largest magnitude."""
        padded = np.pad(np.float32(x), [(0, 0)] * (x.ndim - 1) + [(0, -self.depth % self.block)])
        blocks = padded.reshape(*x.shape[:-1], -1, self.block)
        peaks = np.abs(blocks).max(-1, keepdims=True)
        return (np.rint(blocks * (127 / peaks)) * np.float64(peaks / 127)).reshape(padded.shape)[..., : self.depth]

    def product(self, x):
        return (self.rounded(x) if self.level == 4 else np.float64(x)) @ self.matrix
