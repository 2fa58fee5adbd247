"""Sizes to propose for dynamic dimensions, which agree with each other and with those that the user has given.

A dimension's name, its place and its input's name say what it is: a batch, a sequence, a picture's side, a decoder's
past. One name has one size, and so have the nameless dimensions of one kind.
"""

import ast
import operator
import re
from collections.abc import Callable, Mapping, Sequence

from tilewright.tensor import Shape

Dimensions = Sequence[int | str]

_SIZES = {"batch": 1, "sequence": 128, "height": 224, "width": 224, "channels": 3, "samples": 16000}
_SIZES |= {"encoded": 128, "new": 1, "past": 127}
"""A decoder's usual step adds one token to its past."""
_AUDIO_FRAME = {"sequence": 512}
"""A model that is told its sample rate hears a stream, a frame at a time."""
_RANGES = {"batch": range(1, 9), "sequence": range(1, 513), "samples": range(1600, 160_001)}
_RANGES |= {"height": range(32, 1089), "width": range(32, 1921)}

_BY_NAME = {
    "batch": r"batch|^(n|b|bs)$",
    "total": r"total|past.*\+|\+.*past",
    "encoded": r"encoder",
    "past": r"past|cache",
    "channels": r"channel|^c$",
    "height": r"height|^h$|rows",
    "width": r"width|^w$|cols|columns",
    "samples": r"sample",
    "sequence": r"seq|len|time|token|frame|step|^t$",
}
_NAMELESS = re.compile(r"\?|None|unk__\d+")
_SAMPLE_RATE = re.compile(r"sr|sampl(e|ing)_rate")
_WAVEFORM = re.compile(r"input_values|audio|wav(eform)?|pcm")
_PAST_INPUT = re.compile(r"past|key_value|(k|v|kv|key|value)_cache|cache_(k|v)", re.IGNORECASE)
_RECURRENT_INPUT = re.compile(r"state(?!s)|^hidden$|^(initial_)?[hc]_?(\d|in)?$", re.IGNORECASE)
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}


def usual_shapes(inputs: Mapping[str, Dimensions], given: Mapping[str, Sequence[int]]) -> dict[str, Shape]:
    """A shape for each input. Where those that are `given` disagree on a named dimension, the last one holds."""
    kinds = _kinds(inputs)
    given = {name: shape for name, shape in given.items() if name in inputs and len(shape) == len(inputs[name])}
    stated = [pair for name, shape in given.items() for pair in zip(inputs[name], kinds[name], shape, strict=True)]
    named = {d: size for d, _, size in stated if _is_named(d)}
    of_kind = _SIZES | (_AUDIO_FRAME if any(map(_SAMPLE_RATE.fullmatch, inputs)) else {})
    of_kind |= {kind: size for _, kind, size in stated}
    if "total" in of_kind and all(kind != "past" for _, kind, _ in stated):
        of_kind["past"] = max(0, of_kind["total"] - of_kind["new"])
    of_kind.setdefault("total", of_kind["past"] + of_kind["new"])
    every = [pair for name in inputs for pair in zip(inputs[name], kinds[name], strict=True) if _is_named(pair[0])]
    sizes = {d: of_kind[kind] for d, kind in every} | named
    worked_out = {d: _value(str(d), sizes) for d, kind in every if kind != "total" and d not in named}
    sizes |= {d: size for d, size in worked_out.items() if size}

    def shape_of(name: str) -> Shape:
        own = given.get(name) or [of_kind.get(kind, 0) for kind in kinds[name]]
        return tuple(d if isinstance(d, int) else sizes.get(d, n) for d, n in zip(inputs[name], own, strict=True))

    return {name: shape_of(name) for name in inputs}


def usual_ranges(inputs: Mapping[str, Dimensions], *, batches: bool) -> dict[str, list[range | None]]:
    """None for a dimension that is best left at one size, as are those that follow from each other in a decoder."""
    kinds, ranges = _kinds(inputs), dict(_RANGES)
    every = {kind for own in kinds.values() for kind in own}
    names = {d: 1 for dimensions in inputs.values() for d in dimensions if _is_named(d) and str(d).isidentifier()}
    if any(_is_named(d) and d not in names and _value(str(d), names) for own in inputs.values() for d in own):
        ranges = {"batch": _RANGES["batch"]}
    if any(map(_SAMPLE_RATE.fullmatch, inputs)):
        ranges.pop("sequence", None)
    if not batches or every & {"height", "width", "past"}:
        del ranges["batch"]
    return {name: [ranges.get(kind) for kind in kinds[name]] for name in inputs}


def _is_named(dimension: int | str) -> bool:
    return isinstance(dimension, str) and not _NAMELESS.fullmatch(dimension)


def _kinds(inputs: Mapping[str, Dimensions]) -> dict[str, list[str]]:
    """What each dynamic dimension is. A name has the kind of its first place, unless it is first in some input."""
    is_decoder = any(_PAST_INPUT.search(name) and len(dimensions) > 2 for name, dimensions in inputs.items())
    leading = {dimensions[0] for dimensions in inputs.values() if len(dimensions) > 1}
    known: dict[int | str, str] = {}

    def kind_of(name: str, place: int, dimension: int | str) -> str:
        if isinstance(dimension, int):
            return ""
        said = next((kind for kind, words in _BY_NAME.items() if re.search(words, dimension.lower())), None)
        placed = "batch" if _is_named(dimension) and dimension in leading else _placed(name, inputs[name], place)
        kind = said or ("sequence" if len(inputs) == len(inputs[name]) == 1 else placed)
        if kind == "sequence" and _WAVEFORM.fullmatch(name) and place == len(inputs[name]) - 1 < 2:
            kind = "samples"
        if is_decoder and kind == "sequence":
            kind = _in_a_decoder(name)
        return known.setdefault(dimension, kind) if _is_named(dimension) else kind

    masks_last = sorted(inputs, key=lambda name: "mask" in name.lower())
    return {name: [kind_of(name, *pair) for pair in enumerate(inputs[name])] for name in masks_last}


def _placed(name: str, dimensions: Dimensions, place: int) -> str:
    is_past, is_stacked = _PAST_INPUT.search(name), isinstance(dimensions[0], int)
    if place == 0 or (place == 1 and is_stacked and is_past and len(dimensions) == 5):
        return "batch"
    if place == 1 and len(dimensions) == 3 and _RECURRENT_INPUT.search(name) and is_stacked:
        return "batch"
    if len(dimensions) == 4 and not is_past and "mask" not in name.lower():
        is_channels_last = dimensions[3] in (1, 3, 4) and isinstance(dimensions[1], str)
        return (("height", "width", "channels") if is_channels_last else ("channels", "height", "width"))[place - 1]
    return "sequence"


def _in_a_decoder(name: str) -> str:
    if "encoder" in name.lower():
        return "encoded"
    return "past" if _PAST_INPUT.search(name) else "total" if "mask" in name.lower() else "new"


def _value(text: str, sizes: Mapping[int | str, int]) -> int | None:
    """Of a dimension that is named by a formula, such as `2*s0 + 1`."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.Name(id=name):
                return sizes[name]
            case ast.BinOp(left=left, op=operation, right=right):
                return _OPERATORS[type(operation)](value(left), value(right))
        raise ValueError(text)

    try:
        return max(0, value(ast.parse(text, mode="eval").body))
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError):
        return None
