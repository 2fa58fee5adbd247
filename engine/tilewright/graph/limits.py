"""How large a model may be. Each limit lies above what real models need, and is checked before the work is done."""

from collections.abc import Sequence
from math import prod

from tilewright.errors import UnsupportedModel
from tilewright.graph.size_ledger import NO_BOUND
from tilewright.tensor import require_at_least, room_for, symbols_in

MAX_NODES = 200_000
"""Nodes, counted after functions are expanded and loops unrolled."""
MAX_NESTING = 64
"""Subgraphs and function calls inside one another."""
MAX_ITERATIONS = 4096
"""Iterations of one unrolled loop."""
MAX_RANK = 16
MAX_ELEMENTS = 2**31 - 1
"""Elements of one tensor: indices have 32 bits."""
MAX_FOLDED_BYTES = 2**30
"""All folded constants together, beyond `FOLDED_GROWTH` times the stored ones."""
FOLDED_GROWTH = 16
MAX_FOLDED_POINTS = 2**34
"""The innermost statements that folding one node may take."""


class LimitExceeded(UnsupportedModel):
    """The model is past one of the stated limits, so reading it stops at once."""


class BoundTooWide(LimitExceeded):
    """A tensor would be too large at the bounds of its sizes."""


def check_shape(what: str, shape: Sequence[int]) -> None:
    if len(shape) > MAX_RANK:
        raise LimitExceeded(f"{what} has {len(shape)} dimensions; the limit is {MAX_RANK}")
    if not all(require_at_least(extent, 0) for extent in shape):
        raise UnsupportedModel(f"{what} would have the negative shape {list(shape)}; check the input shapes")
    if prod(max(int(room_for(extent)), 1) for extent in shape) <= MAX_ELEMENTS:
        return
    text, symbols = (
        f"{what} has shape {list(shape)}; the limit is {MAX_ELEMENTS:,} elements a tensor",
        symbols_in(shape),
    )
    if not symbols:
        raise LimitExceeded(text)
    if all(symbol.most != NO_BOUND for symbol in symbols):
        ends = " and ".join(f"'{symbol}' may be {symbol.most:,}" for symbol in symbols)
        raise BoundTooWide(f"{text}, and {ends}; narrow a range of --shape, or bound a node with --max-size NODE=N")
