"""Why operators are not supported, and one message for all the nodes that are not."""

import difflib
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from tilewright.errors import UnsupportedModel, UserError

DATA_DEPENDENT = "the shape of its result depends on the data"
DATA_DEPENDENT_OPERATORS = ("NonZero", "NonMaxSuppression", "Unique", "Compress", "ImageDecoder")
MISFIT = "its inputs and attributes do not fit together"
RANDOM = "its result is random"


def cause_of(op_type: str) -> str:
    """Why an operator that has no definition has none."""
    if op_type in DATA_DEPENDENT_OPERATORS:
        return DATA_DEPENDENT
    if op_type.startswith("Random") or op_type in ("Bernoulli", "Multinomial"):
        return RANDOM
    if op_type.startswith(("String", "Regex")):
        return "strings are not supported"
    if "Sequence" in op_type or op_type == "Optional":
        return "sequences and optionals are not supported"
    return "the operator is not supported"


def check_cut_names(wanted: Sequence[str], names: Collection[str]) -> None:
    for name in wanted:
        if not name or name not in names:
            near = ", ".join(map(repr, difflib.get_close_matches(name, names)))
            raise UserError(f"there is no tensor '{name}' to cut at" + (f"; similar names are {near}" if near else ""))


class UnsupportedNodes(UnsupportedModel):
    """`cut_outputs` are tensors at which the model can be cut so that it compiles."""

    def __init__(self, message: str, cut_outputs: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.cut_outputs = tuple(cut_outputs)


class AlreadyRefused(Exception):
    """Something that this node needs has been refused, and the cause is on the list."""


@dataclass
class Refusals:
    places: dict[tuple[str, str], dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    """For each kind of thing and cause, the names of those that have it, with the first place of each."""
    cut: dict[str, None] = field(default_factory=dict)
    """The last tensors that can be computed before the refused nodes."""

    def add(self, kind: str, name: str, cause: str, place: str = "") -> None:
        self.places[kind, cause].setdefault(name, place + name)

    def check(self) -> None:
        if not self.places:
            return
        lines = [
            f"  {kind} {', '.join(map(repr, names.values()))}: {cause}" for (kind, cause), names in self.places.items()
        ]
        if self.cut:
            lines.append(
                f"To compile what comes before, cut the model with its outputs at {', '.join(map(repr, self.cut))}."
            )
        raise UnsupportedNodes("\n".join(["cannot compile this model:", *lines]), list(self.cut))
