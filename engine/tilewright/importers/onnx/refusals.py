"""Why operators are not supported, and one message for all the nodes that are not."""

from collections import defaultdict
from dataclasses import dataclass, field

from tilewright.errors import UnsupportedModel

DATA_DEPENDENT = "the shape of its result depends on the data"
DATA_DEPENDENT_OPERATORS = ("NonZero", "NonMaxSuppression", "Unique", "Compress", "ImageDecoder")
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


class AlreadyRefused(Exception):
    """Something that this node needs has been refused, and the cause is on the list."""


@dataclass
class Refusals:
    places: dict[tuple[str, str], dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    """For each kind of thing and cause, the names of those that have it."""
    cut: dict[str, None] = field(default_factory=dict)
    """The last tensors that can be computed before the refused nodes."""

    def add(self, kind: str, name: str, cause: str) -> None:
        self.places[kind, cause][name] = None

    def check(self) -> None:
        if not self.places:
            return
        lines = [f"  {kind} {', '.join(map(repr, names))}: {cause}" for (kind, cause), names in self.places.items()]
        if self.cut:
            lines.append(
                f"To compile what comes before, cut the model with its outputs at {', '.join(map(repr, self.cut))}."
            )
        raise UnsupportedModel("\n".join(["cannot compile this model:", *lines]))
