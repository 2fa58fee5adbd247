"""What is left of a quantised workload when its scales, zero points and clip bounds are left out.

Those numbers stand in its formulas, where they cost no load. They also decide which shifts and clips a formula has, so
all cheap arithmetic between one value and numbers goes with them:

    clip(round(float(sum[i] + bias[i]) * 0.02) + 3, 0, 255)   ->   sum[i] + bias[i]

Shapes, types, layouts, indices, reductions and the order of the stages all stay, so the same steps schedule both.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, Literal

from tilewright.tensor.expr import Opcode

NARROW_TYPES = ("int8", "int16")
"""The text of a quantised workload has one of these in it."""

_PRODUCTS = frozenset({Opcode.MUL, Opcode.ROUNDED_MUL, Opcode.DIV})
_CHEAP = _PRODUCTS | {Opcode.ADD, Opcode.SUB, Opcode.NEG, Opcode.SHL, Opcode.SHR, Opcode.CAST, Opcode.ROUND}
_CHEAP |= {Opcode.MIN, Opcode.MAX, Opcode.SELECT, Opcode.LT, Opcode.LE}


@dataclass(frozen=True)
class _Term:
    follows: Literal["nothing", "indices", "data"]
    digest: str


def form_text(text: str) -> str:
    """From a workload's canonical JSON, which is itself the form of one that is not quantised."""
    if not any(name in text for name in NARROW_TYPES):
        return text
    try:
        document = json.loads(text)
        return json.dumps([list(map(_without_numbers, document["tensors"])), document["outputs"]])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return text  # It is damaged, which reading its DAG will tell.


def _without_numbers(tensor: dict[str, Any]) -> dict[str, Any]:
    if tensor.get("kind") != "map":
        return tensor
    terms: list[_Term] = []
    for row in tensor["nodes"]:
        start = {"const": 3, "axis": 2, "step": 2, "size": 2, "load": 3}.get(row[0], 2)
        terms.append(_term(row[:start], [terms[place] for place in row[start:]]))
    (root,) = tensor["roots"]
    return tensor | {"nodes": terms[root].digest, "roots": tensor["nodes"][root][0] == "load"}


def _term(head: list[Any], operands: list[_Term]) -> _Term:
    code, varying = head[0], [term for term in operands if term.follows != "nothing"]
    if code == "load":
        return _Term("data", _digest(head, operands))
    if all(term.follows != "data" for term in operands):
        return _Term("indices" if varying or code in ("axis", "step", "size") else "nothing", _digest(head, operands))
    if code in _CHEAP and len(varying if code in _PRODUCTS else set(varying)) == 1:
        return varying[0]
    return _Term("data", _digest([code], varying))


def _digest(head: list[Any], operands: list[_Term]) -> str:
    return hashlib.blake2b(repr([head, *(term.digest for term in operands)]).encode(), digest_size=12).hexdigest()
