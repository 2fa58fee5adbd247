"""Names for a program's outputs, which PyTorch calls only after the operators that make them.

{"logits": a, "hidden": (b, c)}  ->  logits, hidden_0, hidden_1          (a, b)  ->  output_0, output_1
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

Opened = tuple[Any, Sequence[Any]] | None
"""Of a container in a tree: what it says of its keys, and its members. A leaf is None."""


@dataclass(frozen=True)
class Names:
    """What the user calls the parts of a program."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    """Like the inputs, in order, and without those that are plain Python values."""
    guards: Sequence[str]
    """Python's text for what the program assumes of its inputs' sizes. It is parsed, and never run."""
    arguments: Sequence[str]
    """Every input, the plain values too, for the guards that count them."""
    weights: dict[str, str] = field(default_factory=dict)
    """By the names that the program has for them, if those are others."""


def output_names(tree: Any, opened: Callable[[Any], Opened]) -> list[str]:
    def paths(node: Any) -> Iterator[tuple[int | str, ...]]:
        if (container := opened(node)) is None:
            yield ()
            return
        for key, member in zip(_keys(container[0], len(container[1])), container[1], strict=True):
            yield from ((key, *rest) for rest in paths(member))

    found = [path if path and isinstance(path[0], str) else ("output", *path) for path in paths(tree)]
    return ["_".join(map(str, path)) for path in found]


def free_name(name: str, taken: Collection[str | None]) -> str:
    return next(x for x in (f"{name}_{n}" if n else name for n in count()) if x not in taken)


def _keys(context: Any, length: int) -> Sequence[int | str]:
    """A dictionary lists its keys, and a dataclass lists such a list."""
    for keys in (context, *context) if isinstance(context, list | tuple) else ():
        if isinstance(keys, list | tuple) and len(keys) == length and all(isinstance(x, str) and x for x in keys):
            return keys
    return range(length)
