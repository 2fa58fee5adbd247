"""A loop state as indented lines, each tied to the stage and loop that it shows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.schedule.nests import Nest, Nests, nests
from tilewright.schedule.stage import Annotation, Site
from tilewright.schedule.state import State
from tilewright.tensor import stage_text


@dataclass(frozen=True)
class Line:
    depth: int
    stage: str
    loop: str | None
    """None for the stage's statement."""
    text: str
    extent: int | None = None
    """The loop's."""


def lines(bound: Nests) -> list[Line]:
    return [line for nest in bound.stages.values() if nest.stage.site is None for line in _lines(bound, nest, 0)]


def without_single_loops(text: Sequence[Line]) -> list[Line]:
    """Leaves out the loops that run once, and moves what is inside them outwards."""
    kept: list[Line] = []
    dropped: list[int] = []
    for line in text:
        dropped = [depth for depth in dropped if depth < line.depth]
        if line.extent == 1:
            dropped.append(line.depth)
        else:
            kept.append(replace(line, depth=line.depth - len(dropped)))
    return kept


def state_text(state: State) -> str:
    return "\n".join("  " * line.depth + line.text for line in lines(nests(state)))


def _lines(bound: Nests, nest: Nest, depth: int) -> Iterator[Line]:
    name = nest.stage.name
    for loop in nest.loops:
        word = "for" if loop.annotation is Annotation.NONE else loop.annotation
        yield Line(depth, name, loop.name, f"{word} {loop.name} in {loop.extent}:", loop.extent)
        depth += 1
        for guest in bound.state.attached.get(Site(name, loop.name), ()):
            yield from _lines(bound, bound.stages[guest], depth)
    yield Line(depth, name, None, stage_text(nest.stage.tensor))
