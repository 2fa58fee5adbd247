"""Why operators are not supported, and one message for all the nodes that are not."""

import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph import GraphBuilder
from tilewright.graph.found import NEEDS_BOUND, check_bounded_nodes, unbounded_sizes

MISFIT = "its inputs and attributes do not fit together"
STRINGS = "strings are not supported"

Result = TypeVar("Result")

_WIDTH = 200
"""Of a line, in characters."""
_ROOM = 1200
"""For the lines of causes, together."""
_MOST_CAUSES, _MOST_NAMES, _MOST_CUTS = 10, 3, 6
_LONGEST_NAME = 48


def cause_of(domain: str, op_type: str) -> str:
    """Why an operator that has no definition has none."""
    if domain == "com.microsoft.nchwc":
        return "it is laid out for a CPU that the file does not name; save the model at ORT_ENABLE_EXTENDED"
    if op_type.startswith(("String", "Regex")):
        return STRINGS
    return "the operator is not supported"


def check_cut_names(wanted: Sequence[str], names: Collection[str]) -> None:
    for name in wanted:
        if not name or name not in names:
            near = ", ".join(map(repr, difflib.get_close_matches(name, names)))
            raise UserError(f"there is no tensor '{name}' to cut at" + (f"; similar names are {near}" if near else ""))


class UnsupportedNodes(UnsupportedModel):
    """`cut_outputs` are the last tensors before what is refused.

    `causes` has the reason for each node, by its number in the file, and for each input and output, by its name.
    """

    def __init__(
        self, message: str, cut_outputs: Sequence[str] = (), causes: Mapping[int | str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.cut_outputs, self.causes = tuple(cut_outputs), dict(causes or {})


class AlreadyRefused(Exception):
    """Something that this node needs has been refused, and the cause is on the list."""


@dataclass(frozen=True)
class Misfit:
    """A branch that cannot run at these shapes, in any runtime."""

    cause: str


@dataclass
class Refusals:
    places: dict[tuple[str, str], dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    """For each kind of thing and cause, the names of those that have it, with the first place of each."""
    cut: dict[str, None] = field(default_factory=dict)
    """The last tensors that can be computed before the refused nodes."""
    misfits: list[Misfit] = field(default_factory=list)
    subjects: dict[int | str, str] = field(default_factory=dict)
    """The first cause for each node's number, or tensor's name."""

    def add(
        self, kind: str, name: str, cause: str, place: str = "", *, misfit: bool = False, origin: int | None = None
    ) -> None:
        """A node has an `origin`; an input or an output has none."""
        self.subjects.setdefault(name if origin is None else origin, cause)
        self.places[kind, cause].setdefault(name, place + name)
        if misfit:
            self.misfits.append(Misfit(f"{kind} '{_short(name, _LONGEST_NAME)}': {cause}"))

    def add_unbounded(self, builder: GraphBuilder, kind: str = "{}") -> None:
        """Once the model is read. `kind` is how its format speaks of an operator."""
        if not self.places:
            self.cut.clear()  # A bound is all that is missing, if anything is.
        for node in unbounded_sizes(builder):
            self.add(kind.format(node.op_type), node.name, NEEDS_BOUND, origin=node.origin)
        if not self.places:
            check_bounded_nodes(builder)

    def cut_at(self, names: Iterable[str]) -> None:
        self.cut.update(dict.fromkeys(names))

    def of_branch(self, branch: Callable[[], Result]) -> Result | Misfit:
        """What a branch gives. If it does not fit the shapes, nothing in it counts against the model."""
        outer, known, self.places = self.places, len(self.misfits), defaultdict(dict)
        subjects = len(self.subjects)
        try:
            return branch()
        except AlreadyRefused:
            if len(self.misfits) == known:
                raise
            misfit, self.misfits[known:] = self.misfits[known], []
            self.places.clear()
            self.subjects = dict(list(self.subjects.items())[:subjects])
            return misfit
        finally:
            for key, names in self.places.items():
                outer[key] = names | outer[key]
            self.places = outer

    def check(self) -> None:
        """The message fits a screen, and begins with the first causes. The error holds all the tensors to cut at."""
        if not self.places:
            return
        lines: list[str] = []
        for (kind, cause), names in self._grouped().items():
            line = f"  {_short(kind, _LONGEST_NAME)} {_some(names, _MOST_NAMES)}: {_short(cause, _WIDTH)}"
            if len(lines) == _MOST_CAUSES or sum(map(len, lines)) + len(line) > _ROOM:
                break
            lines.append(line)
        if rest := list(self._grouped().items())[len(lines) :]:
            kinds = _short(", ".join(dict.fromkeys(kind for (kind, _), _ in rest)), _WIDTH)
            lines.append(f"  and {sum(len(names) for _, names in rest):,} more: {kinds}")
        if self.cut:
            cuts = _some(list(self.cut), _MOST_CUTS, _WIDTH)
            lines.append(f"To compile what comes before, cut the model with its outputs at {cuts}.")
        raise UnsupportedNodes("\n".join(["cannot compile this model:", *lines]), list(self.cut), self.subjects)

    def _grouped(self) -> dict[tuple[str, str], list[str]]:
        """Causes that differ only in the names and numbers that they quote go under the first of them."""
        first: dict[tuple[str, str], tuple[str, str]] = {}
        groups: dict[tuple[str, str], list[str]] = defaultdict(list)
        for (kind, cause), names in self.places.items():
            groups[first.setdefault((kind, re.sub(r"'.*?'|\d+", "", cause)), (kind, cause))] += names.values()
        return groups


def _short(text: str, most: int) -> str:
    """Both ends are kept, since the names in a deep model share their beginnings."""
    text = " ".join(text.splitlines())
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def _some(names: Sequence[str], most: int, longest: int = _LONGEST_NAME) -> str:
    quoted = [repr(_short(str(name), longest)) for name in names[:most]]
    while len(quoted) > 1 and sum(map(len, quoted)) > 2 * longest:
        quoted.pop()
    return ", ".join(quoted) + (f" and {len(names) - len(quoted):,} more" if len(names) > len(quoted) else "")
