"""A few choices of a model's sizes that stand for its whole range, and what made-up inputs hold at them."""

import contextlib
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from tilewright.errors import UserError
from tilewright.graph.model import Graph, Value
from tilewright.tensor import Size, Symbol

Choice = dict[Symbol, int]

_PAST_TILES = (17, 67)
"""Primes, just past the usual tiles."""
_LENGTH = re.compile(r"(^|[^a-z])(len|lens|length|lengths)$")
_MOST_SETTINGS = 4


def small_sizes(graph: Graph) -> list[Choice]:
    """The least, an awkward one, and the typical. A model whose sizes are fixed has one choice, which is empty."""
    return _choices(graph, [lambda x: x.least, lambda x: _awkward(x, _PAST_TILES[0]), lambda x: x.typical])


def sizes_across(graph: Graph) -> list[Choice]:
    """From the least to the greatest, with the typical and awkward ones between. The smallest inputs come first."""
    wishes: list[Callable[[Symbol], int]] = [lambda x: x.least, lambda x: x.typical, lambda x: x.most]
    wishes += [lambda x: _awkward(x, _PAST_TILES[0]), lambda x: _awkward(x, _PAST_TILES[1])]
    wishes += [lambda x: (x.typical + x.most) // 2 | 1]
    return sorted(_choices(graph, wishes), key=lambda sizes: input_elements(graph, sizes))


def named(sizes: Choice) -> dict[str, int]:
    return {symbol.name: size for symbol, size in sizes.items()}


def sizes_text(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items())


def input_elements(graph: Graph, sizes: Choice) -> int:
    return sum(math.prod(graph.values[name].shape_at(sizes)) for name in graph.inputs)


def usual_inputs(graph: Graph, sizes: Choice) -> list[Value]:
    """The inputs at these sizes. One that says how much of the others counts has a `usual` value that takes all."""
    inputs = [graph.values[name] for name in graph.inputs]
    sequences = (
        value.shape_at(sizes)[k] for value in inputs for k, n in enumerate(value.shape) if k and isinstance(n, Size)
    )
    length, bounded = min(sequences, default=None), graph.bounded

    def usual(value: Value) -> float | None:
        name = value.name.lower()
        if value.usual is not None or not (graph.given or bounded):
            return value.usual
        if value.dtype.is_float:  # such as a voice's speed, which no size could follow below 0
            return 1 if bounded and re.search("scale|speed", name) and value.size <= _MOST_SETTINGS else None
        return length if _LENGTH.search(name) and len(value.shape) < 2 else 1 if "attention_mask" in name else None

    return [replace(value, shape=value.shape_at(sizes), usual=usual(value)) for value in inputs]


def _awkward(symbol: Symbol, past: int) -> int:
    """A short range, such as a batch's, stays near its start."""
    return symbol.least + past - 1 if symbol.least + past < symbol.most else symbol.least + 1 + past // 64


def _choices(graph: Graph, wishes: Iterable[Callable[[Symbol], int]]) -> list[Choice]:
    found: list[Choice] = []
    for wish in wishes:
        with contextlib.suppress(UserError):
            found.append(graph.valid_sizes({symbol: wish(symbol) for symbol in graph.given}))
    return list({tuple(sizes.values()): sizes for sizes in found}.values()) or [graph.valid_sizes()]
