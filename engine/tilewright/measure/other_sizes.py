"""The sizes, beside the typical ones, at which a kernel whose sizes vary is timed and checked."""

import math
from collections.abc import Callable, Iterable, Iterator

from tilewright.errors import UserError
from tilewright.tensor import Dag, Sizes, Symbol, at_sizes, stage_runs, valid_sizes

_PAST_A_TILE = 49
"""One more than a multiple of the usual tiles and vectors: 2, 3, 4, 6, 8, 12, 16 and 24."""
_MOST_TIMED = 8
"""A timed size takes at most this many times the typical one's work."""
_MOST_FLOPS, _MOST_BYTES, _MOST_STAGE_RUNS = 2e10, 64 << 20, 20_000
"""What one check can afford. Where the greatest sizes together take more, each is tried alone."""


def timed_sizes(dag: Dag, typical: Sizes) -> list[Sizes]:
    """Halfway to each end of the ranges, as a ratio. They are odd, since most sizes leave a remainder."""
    above = _each(dag, lambda x: round(math.sqrt(x.most * max(typical[x], 1))) | 1)
    most = _MOST_TIMED * _work(at_sizes(dag, typical))
    while _work(at_sizes(dag, above)) > most and above != (
        nearer := {x: (n + typical[x]) // 2 for x, n in above.items()}
    ):
        above = nearer
    return list(_distinct(dag, [smaller_sizes(dag, typical), above], typical))


def smaller_sizes(dag: Dag, typical: Sizes) -> Sizes:
    below = _each(dag, lambda x: round(math.sqrt(max(x.least, 1) * typical[x])) | 1)
    if any(symbol.is_often_least for symbol in dag.symbols):
        below = _each(dag, lambda x: x.least if x.is_often_least else typical[x])
    return next(_distinct(dag, [below], typical), typical)


def checked_sizes(dag: Dag, typical: Sizes) -> list[Sizes]:
    """The least, the least that is not empty, one past a tile, one short of the typical, and the greatest."""
    fewest = _each(dag, lambda x: max(x.least, 1))
    awkward = [
        _each(dag, lambda x: x.least),
        fewest,
        _each(dag, lambda x: x.least + 1 if x.most < _PAST_A_TILE else _PAST_A_TILE),
        _each(dag, lambda x: typical[x] - 1),
    ]
    greatest = _each(dag, lambda x: x.most)
    ends = [greatest] if _is_affordable(dag, greatest) else [{**fewest, x: x.most} for x in dag.symbols]
    return [sizes for sizes in _distinct(dag, [*awkward, *ends], typical) if _is_affordable(dag, sizes)]


def _each(dag: Dag, size: Callable[[Symbol], int]) -> dict[Symbol, int]:
    return {symbol: min(max(size(symbol), symbol.least), symbol.most) for symbol in dag.symbols}


def _distinct(dag: Dag, wishes: Iterable[Sizes], typical: Sizes) -> Iterator[Sizes]:
    seen = [typical]
    for wish in wishes:
        try:
            sizes = valid_sizes(dag, wish)
        except UserError:
            continue
        if sizes not in seen:
            seen.append(sizes)
            yield sizes


def _work(dag: Dag) -> int:
    return dag.flops + dag.bytes


def _is_affordable(dag: Dag, sizes: Sizes) -> bool:
    fixed = at_sizes(dag, sizes)
    stored = max(tensor.bytes for tensor in fixed.tensors if not tensor.constant)
    return fixed.flops <= _MOST_FLOPS and stored <= _MOST_BYTES and stage_runs(fixed) <= _MOST_STAGE_RUNS
