"""32-bit NEON lacks division, rounding and float16, and takes subnormal numbers for zero."""

import numpy as np
import pytest

from tests.engine.cpus import CPUS, run_on
from tilewright.codegen.kernel import listing
from tilewright.planning.space import Space
from tilewright.tensor import Dag, Workload, te

ARMV7 = CPUS["armv7"]


def mapped(function, x):
    """With no call in its code."""
    given = te.placeholder(x.shape, x.dtype.name)
    workload = Workload.of(Dag((given,), (te.compute(x.shape, lambda i: function(given[i])),)))
    schedule = Space(workload, ARMV7, 1).first().schedule
    assert "\tbl\t" not in listing(workload, schedule, ARMV7).assembly
    return run_on(ARMV7, workload, schedule, [x])[0]


@pytest.mark.parametrize("name", ["minimum", "maximum"])
def test_an_extreme_passes_a_nan_on(name):
    x = np.array([np.nan, -np.inf, -1, 0.25, 3, np.inf] * 4, np.float32)
    np.testing.assert_array_equal(mapped(lambda value: getattr(te, name)(value, 0.5), x), getattr(np, name)(x, 0.5))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["ceil", "round", "trunc"])
def test_rounding_keeps_every_bit(name, dtype):
    sizes = [0, 2e-38, 0.3, 0.5, 0.7, 1, 1.5, 2.5, 2**22 + 0.5, 2**23 - 0.5, 2**23 + 1, 2**52 - 0.5, 3e38, np.inf]
    x = np.array([*sizes, *np.negative(sizes, dtype=float)], dtype)
    assert mapped(getattr(te, name), x).tobytes() == getattr(np, name)(x).tobytes()


def test_every_float16_is_widened_exactly():
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    assert mapped(lambda value: value.astype("float32"), x).tobytes() == x.astype(np.float32).tobytes()


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sin"])
def test_functions_lose_only_what_is_subnormal(name):
    sizes = np.geomspace(2e-38, 3e38, 2000)
    x = np.concatenate([sizes, -sizes, np.linspace(-110, 90, 2000), [0, np.inf, -np.inf, np.nan]], dtype=np.float32)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(mapped(getattr(te, name), x), expected, rtol=1e-6, atol=np.finfo(np.float32).tiny)
