"""Tensor expressions as text for people to read."""

from collections import Counter
from collections.abc import Callable, Sequence

from tilewright.tensor.expr import (
    Axis,
    Const,
    Expr,
    Load,
    Op,
    Opcode,
    Partial,
    Reduce,
    Scan,
    Scatter,
    SizeOf,
    Tensor,
    walk,
)

_INFIX = {
    Opcode.MUL: ("*", 7),
    Opcode.DIV: ("/", 7),
    Opcode.FLOORDIV: ("//", 7),
    Opcode.FLOORMOD: ("%", 7),
    Opcode.ADD: ("+", 6),
    Opcode.SUB: ("-", 6),
    Opcode.SHL: ("<<", 5),
    Opcode.SHR: (">>", 5),
    Opcode.LT: ("<", 4),
    Opcode.LE: ("<=", 4),
    Opcode.EQ: ("==", 4),
    Opcode.NE: ("!=", 4),
    Opcode.AND: ("&", 3),
    Opcode.XOR: ("^", 2),
    Opcode.OR: ("|", 1),
}
_TIGHTEST = 9
_LONGEST_REPEAT = 40

Describe = Callable[[Expr, Sequence[str]], str]
"""The text of a node that is no plain operation, from the texts of its children."""


def expression_text(roots: Sequence[Expr], describe: Describe | None = None) -> str:
    """The expressions, with long repeated parts named once after 'where'."""
    nodes = list(walk(roots))
    uses = Counter([*roots, *(child for node in nodes for child in node.children())])
    texts: dict[Expr, tuple[str, int]] = {}
    named: list[str] = []
    for node in nodes:
        text, strength = _text(node, [texts[child] for child in node.children()], describe)
        if uses[node] > 1 and len(text) > _LONGEST_REPEAT:
            named.append(f"t{len(named)} = {text}")
            text, strength = f"t{len(named) - 1}", _TIGHTEST
        texts[node] = text, strength
    return ", ".join(texts[root][0] for root in roots) + (f" where {'; '.join(named)}" if named else "")


def stage_text(tensor: Tensor) -> str:
    """The tensor's definition in one line."""
    element = f"{tensor.name}[{', '.join(axis.name for axis in tensor.axes)}]"
    match tensor.body:
        case Expr() as value:
            return f"{element} = {expression_text([value])}"
        case Scan(values):
            return f"{element} = {expression_text(values)}"
        case Reduce(values=values, code=Opcode.ADD):
            return f"{element} += {expression_text(values)}"
        case Reduce(values=values, code=code):
            return f"{element} = {code or 'combine'}({element}, {expression_text(values)})"
        case Scatter(base, _, indices, value):
            update = f"{tensor.name}[{expression_text(indices)}] takes {expression_text([value])}"
            return f"{element} = {expression_text([base])}; then {update}"
    return repr(tensor)


def _text(node: Expr, children: Sequence[tuple[str, int]], describe: Describe | None) -> tuple[str, int]:
    words = [text for text, _ in children]
    match node:
        case Const(value, dtype):
            return (f"{value:.7g}" if dtype.is_float else str(value)), _TIGHTEST
        case Axis(name):
            return name, _TIGHTEST
        case SizeOf(size):
            return (str(size) if str(size).isidentifier() else f"({size})"), _TIGHTEST
        case Partial(side, field):
            return f"{'ab'[side]}{field}", _TIGHTEST
        case Load(tensor, _, field):
            return f"{tensor.name}{f'.{field}' if len(tensor.dtypes) > 1 else ''}[{', '.join(words)}]", _TIGHTEST
        case Op(code) if code in _INFIX:
            sign, strength = _INFIX[code]
            left, right = (t if s >= strength + side else f"({t})" for side, (t, s) in enumerate(children))
            if code is Opcode.ADD and right.startswith("-") and children[1][1] == _TIGHTEST:
                sign, right = "-", right[1:]
            return f"{left} {sign} {right}", strength
        case Op(code, _, dtype):
            return f"{dtype if code is Opcode.CAST else code}({', '.join(words)})", _TIGHTEST
    return (describe(node, words) if describe else repr(node)), _TIGHTEST


def shape_text(shape: Sequence[int | str | range]) -> str:
    """For people. A formula among several dimensions is in brackets."""

    def word(extent: int | str | range) -> str:
        if isinstance(extent, range):
            return f"{extent[0]}..{extent[-1]}"
        is_formula = not isinstance(extent, str) and not str(extent).replace("_", "").isalnum()
        return f"({extent})" if is_formula and len(shape) > 1 else str(extent)

    return "×".join(map(word, shape)) or "scalar"
