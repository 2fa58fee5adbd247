"""What a PyTorch program states and ONNX has no place for. The converted model carries it in its metadata:

tilewright.range.batch      1..8
tilewright.condition.0      tokens % 4 == 0
tilewright.state.total      total.next
"""

import ast
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from tilewright.errors import UserError
from tilewright.importers.shapes import UNBOUNDED
from tilewright.tensor import Size, bounds_of, size_at, symbols_in
from tilewright.tensor.conditions import require, require_equal
from tilewright.tensor.sizes import Undecided, greatest_of, least_of

_PREFIX = "tilewright."
_MOST_TRIES = 1 << 16
_SIGNS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda a, b: a**b if abs(b) <= 8 and abs(a) < 2**64 else math.pow(a, b),
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc", "sqrt")},
    **dict.fromkeys(("float", "torch.sym_float"), float),
    **dict.fromkeys(("max", "torch.sym_max"), lambda *sizes: reduce(_greater, sizes)),
    **dict.fromkeys(("min", "torch.sym_min"), lambda *sizes: -reduce(_greater, (-n for n in sizes))),
    **{"abs": abs, "int": int, "round": round, "torch._sym_sqrt": math.sqrt},
}


@dataclass(frozen=True)
class Terms:
    ranges: Mapping[str, range]
    """By the names of dimensions."""
    conditions: Sequence[str]
    """Comparisons of those, as Python writes them."""
    states: Mapping[str, str]
    """For each stored tensor that a call changes, the output that is its next value."""

    def metadata(self) -> dict[str, str]:
        ends = {name: f"{x.start}..{x[-1] if x.stop < UNBOUNDED else ''}" for name, x in self.ranges.items()}
        kinds: dict[str, Mapping[Any, str]] = {"range": ends, "condition": dict(enumerate(self.conditions))}
        kinds["state"] = self.states
        return {f"{_PREFIX}{kind}.{key}": text for kind, texts in kinds.items() for key, text in texts.items()}

    @staticmethod
    def of(metadata: Mapping[str, str]) -> "Terms":
        def entries(kind: str) -> dict[str, str]:
            start = f"{_PREFIX}{kind}."
            return {key.removeprefix(start): text for key, text in metadata.items() if str(key).startswith(start)}

        ranges = {}
        for name, text in entries("range").items():
            least, _, most = str(text).partition("..")
            if not (least.isdecimal() and (most or "0").isdecimal() and int(least) <= int(most or UNBOUNDED - 1)):
                raise UserError(f"its metadata gives '{name}' the range '{text}'; write it as 1..8")
            ranges[name] = range(int(least), int(most) + 1 if most else UNBOUNDED)
        return Terms(ranges, list(entries("condition").values()), entries("state"))

    def require(self, sizes: Mapping[str, int]) -> None:
        """States each condition to the graph that is being built. Those of inputs that were cut away are left out."""
        for text in self.conditions:
            try:
                claim = ast.parse(text, mode="eval").body
                named = {node.id for node in ast.walk(claim) if isinstance(node, ast.Name)} & self.ranges.keys()
                is_met = not named <= sizes.keys() or _required(claim, text, {name: sizes[name] for name in named})
            except (SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
                raise UserError(f"the model assumes that {text[:200]}, which cannot be worked out") from error
            if not is_met:
                raise UserError(f"the model was exported for sizes where {text}; give such sizes, or export it again")


def _required(claim: ast.expr, text: str, sizes: Mapping[str, int]) -> bool:
    if not (symbols := symbols_in(sizes.values())):
        return bool(_margin(claim, sizes) >= 0)
    try:
        if isinstance(claim, ast.Compare) and [type(sign) for sign in claim.ops] == [ast.Eq]:
            return require_equal(_whole(_value(claim.left, sizes)), _whole(_value(claim.comparators[0], sizes)))
        return require(_whole(_margin(claim, sizes)), text)
    except (Undecided, TypeError):  # It works in floats, so only trying every size can tell.
        spans = [range(x.least, x.most + 1) for x in symbols]
        choices = (dict(zip(symbols, own, strict=True)) for own in itertools.product(*spans))
        tried = (_margin(claim, {name: size_at(n, own) for name, n in sizes.items()}) >= 0 for own in choices)
        if math.prod(map(len, spans)) > _MOST_TRIES or not all(tried):
            raise UserError(f"the model assumes that {text}; give one size, or a range where that holds") from None
        return True


def _margin(claim: ast.expr, sizes: Mapping[str, int]) -> Any:
    """Negative where the claim is false."""
    match claim:
        case ast.Constant(bool(holds)):
            return holds - 1
        case ast.UnaryOp(ast.Not(), inner):
            return -1 - _margin(inner, sizes)
        case ast.BoolOp(sign, parts):
            return reduce(greatest_of if isinstance(sign, ast.Or) else least_of, (_margin(x, sizes) for x in parts))
        case ast.Compare(left, [sign], [right]):
            gap = _value(left, sizes) - _value(right, sizes)
            gap = (gap > 0) - (gap < 0) if isinstance(gap, float) else gap
            if isinstance(sign, ast.NotEq) and not bounds_of(gap)[0] <= 0 <= bounds_of(gap)[1]:
                return 0
            signed = {ast.GtE: gap, ast.Gt: gap - 1, ast.LtE: -gap, ast.Lt: -gap - 1}
            return (signed | {ast.Eq: -abs(gap), ast.NotEq: abs(gap) - 1})[type(sign)]
    raise ValueError(claim)


def _value(node: ast.expr, sizes: Mapping[str, int]) -> Any:
    match node:
        case ast.Constant(int(number) | float(number)):
            return number
        case ast.Name(name):
            return sizes[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand, sizes)
        case ast.BinOp(left, sign, right):
            return _SIGNS[type(sign)](_value(left, sizes), _value(right, sizes))
        case ast.IfExp(test, one, other):
            return _value(one if _margin(test, sizes) >= 0 else other, sizes)
        case ast.Call(function, arguments, []):
            return _FUNCTIONS[ast.unparse(function)](*(_value(x, sizes) for x in arguments))
    raise ValueError(node)


def _greater(a: Any, b: Any) -> Any:
    return greatest_of(_whole(a), _whole(b)) if isinstance(a, Size) or isinstance(b, Size) else max(a, b)


def _whole(number: Any) -> int:
    if not isinstance(number, int | Size):
        raise TypeError(number)
    return number
