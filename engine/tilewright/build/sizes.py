"""Sizes that vary, as C: what a library works out of them, and what its header tells a caller."""

from collections.abc import Mapping
from typing import Any

from tilewright.graph import Graph, Value
from tilewright.tensor import Size, Symbol, bounds_of, symbols_in
from tilewright.tensor.sizes import size_from_json, size_to_json

STATUSES = {"size": "TW_BAD_SIZE", "bound": "TW_OVER_BOUND", "context": "TW_CONTEXT_FULL"}
"""By a kernel's `failure`. It returns TW_INDEX_OUT_OF_RANGE whatever is wrong."""


def formula(form: Any, sizes: Mapping[str, str]) -> str:
    """Of a size in the manifest's form, given the C of each named one."""
    if not isinstance(form, list):
        return f"(ptrdiff_t){sizes[form]}" if isinstance(form, str) else str(form)
    operands = [formula(part, sizes) for part in form[1:]]
    if function := {"//": "tw_size_floor", "max": "tw_size_max"}.get(form[0]):
        return f"{function}({', '.join(operands)})"
    return f"({f' {form[0]} '.join(operands)})"


def names_in(form: Any) -> list[str]:
    if isinstance(form, list):
        return [name for part in form[1:] for name in names_in(part)]
    return [form] if isinstance(form, str) else []


def owned_bytes(graph: Graph, value: Value, given: str) -> str:
    """The bytes that a caller has for a tensor, from its array of sizes. It cannot foresee those from data."""

    def extent(n: int) -> str:
        most, is_foreseen = bounds_of(n)[1], isinstance(n, Size) and {*symbols_in([n])} <= {*graph.given}
        return f"tw_size_within({_of_given(graph, n, given)}, {most})" if is_foreseen else str(most)

    return " * ".join([f"(size_t){value.dtype.bytes}", *map(extent, value.shape)])


def are_valid(graph: Graph, given: str) -> str:
    ranges = [f"{given}[{n}] >= {x.least} && {given}[{n}] <= {x.most}" for n, x in enumerate(graph.given)]
    return " && ".join([*ranges, *(f"{_of_given(graph, x.margin, given)} >= 0" for x in graph.conditions)])


def _of_given(graph: Graph, size: int, given: str) -> str:
    return formula(size_to_json(size), {symbol.name: f"{given}[{n}]" for n, symbol in enumerate(graph.given)})


def shape_words(model: Mapping[str, Any], tensor: Mapping[str, Any]) -> str:
    """A manifest's tensor's shape, for people."""
    listed = [size for kind in ("given", "found") for size in model.get("sizes", {}).get(kind, ())]
    symbols = {x["name"]: Symbol(x["member"], x["least"], x["most"], x["most"]) for x in listed}
    return str([size_from_json(form, symbols) for form in tensor.get("dimensions", tensor["shape"])])
