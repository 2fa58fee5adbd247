"""What a computation asks of sizes that vary, beyond their ranges: that two agree, or that a window fits.

An operator states a condition, the graph that is being built collects it, and the library tests it before it runs.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from tilewright.errors import UserError
from tilewright.tensor.sizes import Symbol, Undecided, bounds_of, size_over, symbols_in

Sizes = Mapping[Symbol, int]
"""A value for each symbol."""

_REACH, _SECOND_TRIES = 1 << 12, 8
_FIRST_TRIES = 512
"""After trying this many values near some wishes, it is quicker to try other wishes."""


@dataclass(frozen=True)
class Condition:
    """It holds where `margin >= 0`."""

    margin: int
    text: str = field(default="", compare=False)
    """The same for people, such as `a == b`."""
    rivals: tuple[int, ...] = field(default=(), compare=False)
    """If it says that two extents broadcast: their result less each of them."""


_collected: ContextVar[list[Condition] | None] = ContextVar("conditions", default=None)
_zeros: ContextVar[Collection[int]] = ContextVar("zeros", default=())


@contextmanager
def collecting(found: list[Condition], zeros: Collection[int] = ()) -> Iterator[None]:
    """`zeros` are sizes that later conditions are known to make zero."""
    tokens = _collected.set(found), _zeros.set(zeros)
    try:
        yield
    finally:
        _collected.reset(tokens[0])
        _zeros.reset(tokens[1])


def will_equal(a: int, b: int) -> bool:
    """Whether the model is known to require it sooner or later."""
    return a - b in _zeros.get()


def forces_zero(conditions: Iterable[Condition], size: int) -> bool:
    """Whether it is zero wherever they hold, as far as their forms tell."""
    least, most = bounds_of(size)
    for margin in (x.margin for x in conditions if {*symbols_in([size])} <= {*symbols_in([x.margin])}):
        if (factor := margin // size) * size == margin:
            low, high = bounds_of(factor)
            least, most = max(least, 0) if low > 0 else least, min(most, 0) if high < 0 else most
    return least == most == 0


def require_at_least(a: int, b: int) -> bool:
    """False if `a >= b` never holds. Otherwise the caller may rely on it."""
    return a >= b if isinstance(a, int) and isinstance(b, int) else _required(f"{a} >= {b}", a - b)


def require_equal(a: int, b: int) -> bool:
    """False if they are never equal. Otherwise the caller may rely on their being so."""
    return a == b or _required(f"{a} == {b}", a - b, b - a)


def require_same(a: Sequence[int], b: Sequence[int]) -> bool:
    """As `require_equal`, for shapes."""
    return len(a) == len(b) and all(map(require_equal, a, b))


def require(margin: int, text: str, rivals: tuple[int, ...] = ()) -> bool:
    """As `require_at_least`, for a margin that would mean nothing to people."""
    return _required(text, margin, rivals=rivals)


def _required(text: str, *margins: int, rivals: tuple[int, ...] = ()) -> bool:
    if any(bounds_of(margin)[1] < 0 for margin in margins):
        return False
    for margin in (margin for margin in margins if bounds_of(margin)[0] < 0):
        if (found := _collected.get()) is None:
            raise Undecided(f"it must know that {text}; narrow that range, or give one size")
        found.append(Condition(margin, text, rivals))
    return True


def nearest_sizes(wanted: Sizes, margins: Iterable[int]) -> dict[Symbol, int]:
    """Values in range at which no margin is negative, each in turn as near as it can be to the one that is wanted."""
    symbols, listed = list(wanted), list(margins)

    def choices(wishes: Sizes, chosen: dict[Symbol, int], tries: Iterator[int]) -> Iterator[dict[Symbol, int]]:
        if len(chosen) == len(symbols):
            yield chosen
            return
        symbol = symbols[len(chosen)]
        wish = wishes[symbol]
        values = np.arange(max(wish - _REACH, symbol.least), min(wish + _REACH, symbol.most) + 1)
        for margin in listed:
            if symbol in (own := symbols_in([margin])) and {*own} <= {*chosen, symbol}:
                values = values[size_over(margin, {**chosen, symbol: values}) >= 0]
        for value, _ in zip(values[np.argsort(abs(values - wish), kind="stable")], tries, strict=False):
            yield from itertools.islice(choices(wishes, {**chosen, symbol: int(value)}, tries), 1)
            if abs(value - wish) > _REACH // _SECOND_TRIES ** len(chosen):
                return

    few = range(_FIRST_TRIES + len(symbols))
    brief = (x for wishes in _ever_further(wanted) for x in choices(wishes, {}, iter(few)))
    patient = (x for wishes in _ever_further(wanted) for x in choices(wishes, {}, itertools.count()))
    if (found := next(itertools.chain(brief, patient), None)) is None:
        ranges = ", ".join(f"{symbol} in {symbol.least}..{symbol.most}" for symbol in symbols)
        raise UserError(
            f"the model's tensors fit together at no sizes that were tried, with {ranges}; check the shapes"
        )
    return found


def _ever_further(wanted: Sizes) -> Iterator[Sizes]:
    """Each search looks only near its wishes, so where ranges are wide, others follow from smaller and greater ones."""
    wishes = {x: min(max(n, x.least), x.most) for x, n in wanted.items()}
    yield wishes
    while any(n - x.least > _SECOND_TRIES**2 for x, n in wishes.items()):
        yield (wishes := {x: x.least + (n - x.least) // _SECOND_TRIES for x, n in wishes.items()})
    if any(x.most - x.least > _SECOND_TRIES**2 for x in wishes):
        yield {x: x.most for x in wishes}
