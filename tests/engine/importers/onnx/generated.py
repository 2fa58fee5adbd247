"""Runs a generator of cases over many seeds in the evaluator, and over the first few in compiled code.

TILEWRIGHT_SEEDS=200 TILEWRIGHT_COMPILED_SEEDS=20 pytest tests/engine/importers/onnx    # a deeper run
"""

import os
import random

import numpy as np
import onnx

SEEDS = int(os.environ.get("TILEWRIGHT_SEEDS", 30))
COMPILED_SEEDS = int(os.environ.get("TILEWRIGHT_COMPILED_SEEDS", 1))

FLOATS = ("float32", "float16", "float64")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")


class Draw(random.Random):
    def sizes(self, count, low=1, high=4):
        return [self.randint(low, high) for _ in range(count)]

    def flag(self):
        return self.randint(0, 1)

    def maybe(self, value):
        return value if self.flag() else None

    def array(self, shape, dtype="float32", low=None, high=None):
        """Normal floats, or integers over their type's range, unless bounds (inclusive) are given."""
        rng, dtype = np.random.default_rng(self.getrandbits(32)), np.dtype(dtype)
        if dtype.kind in "iu":
            low, high = np.iinfo(dtype).min if low is None else low, np.iinfo(dtype).max if high is None else high
            return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))
        values = rng.standard_normal(shape) if low is None else rng.uniform(low, high, shape)
        return np.asarray(values > 0 if dtype.kind == "b" else values).astype(dtype)


def generated(generate):
    """Makes a test of `generate(draw) -> Case`."""

    def test():
        for seed in range(SEEDS):
            case = generate(draw := Draw(f"{generate.__name__}{seed}"))
            try:
                case.check(case.evaluated())
                if seed < COMPILED_SEEDS:
                    case.check(case.scheduled_at_random(draw) if seed % 2 else case.compiled())
            except Exception as error:
                shapes = {name: f"{array.dtype}{list(array.shape)}" for name, array in case.inputs.items()}
                error.add_note(f"seed {seed}, inputs {shapes}:\n{onnx.printer.to_text(case.model)[:1500]}")
                raise

    return test
