"""A model's sizes that vary, as the command line and the studio show them."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright.graph import Graph
from tilewright.graph.trial_sizes import named, sizes_across, sizes_text
from tilewright.tensor import Shape, Size, bounds_of, size_at, symbols_in
from tilewright.tensor.printing import shape_text
from tilewright.tensor.sizes import size_to_json

__all__ = ["SizeRow", "brief_shape", "named", "shape_json", "size_rows", "sizes_across", "sizes_note", "sizes_text"]

_LONGEST_WORD = 6


class SizeRow(NamedTuple):
    name: str
    least: int
    most: int
    typical: int
    from_data: bool


def size_rows(graph: Graph) -> list[SizeRow]:
    symbols = (*graph.given, *graph.bounded)
    typical = graph.typical_sizes() if symbols else {}
    return [SizeRow(x.name, x.least, x.most, typical.get(x, x.typical), x not in graph.given) for x in symbols]


def sizes_note(graph: Graph) -> str:
    """What a model's figures are true of. Empty if its shapes are fixed."""
    if not (rows := size_rows(graph)):
        return ""
    typical = sizes_text({row.name: row.typical for row in rows if not row.from_data}) or "the typical sizes"
    return f"Work and times are for {typical}; memory is for the greatest sizes."


def brief_shape(graph: Graph, shape: Shape) -> str:
    """With each size's name cut to its first word, or the start of a long one, unless that would name two."""
    if not (symbols := symbols_in(shape)):
        return shape_text(shape)
    words = {x: next(iter(re.findall(r"[^\W_]+", x.name)), x.name) for x in (*graph.given, *symbols)}
    short = {x: word if len(word) <= _LONGEST_WORD else word[:3] for x, word in words.items()}
    named = {x: Size.of(replace(x, name=short[x])) for x in symbols if [*short.values()].count(short[x]) == 1}
    return shape_text([size_at(extent, named) for extent in shape]).replace(" ", "")


def shape_json(shape: Shape) -> dict[str, Any]:
    """As the manifest has it."""
    most = [bounds_of(extent)[1] for extent in shape]
    return {"shape": most} | ({} if most == list(shape) else {"dimensions": list(map(size_to_json, shape))})
