"""A model of fixed shapes, read again with a range for each dimension. It must then mean what it does at each size."""

import numpy as np

from tilewright.errors import UserError
from tilewright.graph import evaluate_graph

_REACH = 3


def labels_of(shapes, *, apart):
    """A name for each dimension. Those of one extent share theirs, unless they are kept `apart`."""
    return {name: [f"{name}_{d}" if apart else f"n{n}" for d, n in enumerate(shape)] for name, shape in shapes.items()}


def ranges_of(shapes, least=1):
    return {name: [range(min(least, n), n + _REACH) for n in shape] for name, shape in shapes.items()}


def other_inputs(arrays, least=1):
    """The arrays as they are, and then cut or repeated so that all dimensions of some one extent change together."""
    yield arrays
    for old in sorted({n for array in arrays for n in array.shape})[-3:]:
        for new in {least, max(old - 1, least), old + 1} - {old}:
            yield [np.resize(array, [new if n == old else n for n in array.shape]) for array in arrays]


def faults(graph, fixed_graph, trials):
    """Where the graph gives other results than one that is read for just those sizes, or refuses what that runs."""
    for arrays in trials:
        shapes = [array.shape for array in arrays]
        try:
            expected = evaluate_graph(fixed_graph(arrays), arrays)
        except UserError:
            continue
        try:
            for actual, wanted in zip(evaluate_graph(graph, arrays), expected, strict=True):
                assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), (actual.shape, wanted.shape)
                share = {"float16": 4e-3, "bfloat16": 3e-2}.get(wanted.dtype.name, 2e-5 * (wanted.dtype.kind == "f"))
                actual, wanted = actual.astype(float), wanted.astype(float)
                np.testing.assert_allclose(
                    actual, wanted, 0, share * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
                )
        except (UserError, AssertionError) as error:
            if isinstance(error, UserError) and any(0 in shape for shape in shapes):
                continue  # a fixed shape that is empty is folded to zeros, even where there is nothing to read
            yield f"at {shapes}: {' '.join(str(error).split())[:200]}"
