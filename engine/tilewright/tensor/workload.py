"""A computation's identity: its DAG under canonical names, as JSON, and the hash of that JSON."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tilewright.errors import UserError
from tilewright.tensor import expr
from tilewright.tensor.dag import Dag
from tilewright.tensor.dtype import DType
from tilewright.tensor.forms import form_text
from tilewright.tensor.layout import Layout
from tilewright.tensor.sizes import Size, Symbol, size_at, size_from_json, size_to_json


@dataclass(frozen=True)
class Workload:
    """Equal computations are equal workloads, whatever their tensors and axes were called."""

    text: str
    """The canonical JSON."""
    notes: tuple[tuple[str, str | None], ...] = field(default=(), compare=False)
    """Each tensor's label and custom rule, which are no part of the identity."""

    @staticmethod
    def of(dag: Dag) -> "Workload":
        text = json.dumps(_Writer(dag).document(), separators=(",", ":"))
        return Workload(text, tuple((tensor.label or tensor.name, tensor.rule) for tensor in dag.tensors))

    @cached_property
    def hash(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()[:32]

    @cached_property
    def form(self) -> str:
        """The key of its records: the hash, but equal for quantised workloads that differ only in their numbers."""
        return hashlib.sha256(form_text(self.text).encode()).hexdigest()[:32]

    @cached_property
    def dag(self) -> Dag:
        """The computation, with the canonical names that schedule steps use."""
        try:
            return _Reader(self.notes).dag(json.loads(self.text))
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            raise UserError(f"workload {self.hash} is damaged: {error!r}") from error

    def __reduce__(self) -> tuple[Any, ...]:
        return Workload, (self.text, self.notes)


class _Writer:
    """Numbers tensors and axes by position, and writes each distinct expression of a tensor once."""

    def __init__(self, dag: Dag) -> None:
        self.dag = dag
        self.numbers = {tensor: number for number, tensor in enumerate(dag.tensors)}
        self.steps = {t.axes[0]: number for t, number in self.numbers.items() if isinstance(t.body, expr.Scan)}
        held = {tensor.symbol: number for tensor, number in self.numbers.items() if tensor.symbol}
        self.symbols = {symbol: Size.of(replace(symbol, name=_size_name(number))) for symbol, number in held.items()}

    def document(self) -> dict[str, Any]:
        return {
            "tensors": [self._tensor(tensor) for tensor in self.dag.tensors],
            "outputs": [self.numbers[tensor] for tensor in self.dag.outputs],
        }

    def _tensor(self, tensor: expr.Tensor) -> dict[str, Any]:
        entry: dict[str, Any] = {"shape": list(map(self._size, tensor.shape)), "dtypes": tensor.dtypes}
        if symbol := tensor.symbol:
            entry["range"] = [symbol.least, symbol.typical, symbol.most]
            entry |= {"often_least": True} if symbol.is_often_least else {}
            entry["margins"] = sorted(map(self._size, tensor.margins), key=str)
        if tensor.constant:
            entry["constant"] = True
        if tensor.sensitive:
            entry["sensitive"] = True
        if not tensor.storage.is_plain:
            entry["layout"] = [tensor.storage.order, tensor.storage.blocked, tensor.storage.block]
        roots, axes = tensor.expressions(), tensor.axes
        match tensor.body:
            case None:
                return entry
            case expr.Earlier():
                return {**entry, "kind": "earlier"}
            case expr.Reduce(over, _, identity, combine):
                entry |= {"kind": "reduce", "over": [self._size(axis.length) for axis in over]}
                roots, axes = (*roots, *identity, *combine), (*axes, *over)
            case expr.Scatter(axes=over, combine=merge):
                entry |= {"kind": "scatter", "over": [self._size(axis.length) for axis in over]}
                entry |= {"in_place": True} if tensor.is_in_place else {}
                roots, axes = (*roots, merge), (*axes, *over)
            case expr.Scan(earlier=earlier):
                entry |= {"kind": "scan", "earlier": self.numbers[earlier]}
            case _:
                entry["kind"] = "map"
        rows: dict[tuple[Any, ...], int] = {}
        places: dict[expr.Expr, int] = {}
        for node in expr.walk(roots):
            row = (*self._head(node, axes), *(places[child] for child in node.children()))
            places[node] = rows.setdefault(row, len(rows))
        return {**entry, "nodes": list(rows), "roots": [places[root] for root in roots]}

    def _size(self, size: int) -> Any:
        return size_to_json(size_at(size, self.symbols)) if isinstance(size, Size) else size

    def _head(self, node: expr.Expr, axes: tuple[expr.Axis, ...]) -> tuple[Any, ...]:
        match node:
            case expr.Const(value, dtype):
                return "const", dtype, float(value).hex() if dtype.is_float else int(value)
            case expr.Axis(name):
                if node in self.steps:
                    return "step", self.steps[node]
                if node not in axes:
                    raise UserError(f"axis '{name}' is used outside the computation or reduction that it belongs to")
                return "axis", axes.index(node)
            case expr.SizeOf(size):
                return "size", json.dumps(self._size(size), separators=(",", ":"))
            case expr.Partial(side, index, dtype):
                return "partial", dtype, side, index
            case expr.Load(tensor, _, index):
                return "load", self.numbers[tensor], index
            case expr.Op(code, _, dtype):
                return code, dtype
        raise TypeError(f"cannot store {node!r}")


def axis_names(count: int, letters: str = "ijklmnop") -> list[str]:
    return [letters[d] if d < len(letters) else f"{letters[0]}{d}" for d in range(count)]


def _size_name(number: int) -> str:
    return f"size{number}"


class _Reader:
    def __init__(self, notes: tuple[tuple[str, str | None], ...]) -> None:
        self.notes = notes
        self.tensors: list[expr.Tensor] = []
        self.axes: list[tuple[expr.Axis, ...]] = []
        self.symbols: dict[str, Symbol] = {}

    def _size(self, form: Any) -> int:
        return size_from_json(form, self.symbols)

    def _named_axes(self, lengths: list[Any], letters: str = "ijklmnop") -> tuple[expr.Axis, ...]:
        return tuple(map(expr.Axis.over, axis_names(len(lengths), letters), map(self._size, lengths)))

    def dag(self, document: dict[str, Any]) -> Dag:
        for number, entry in enumerate(document["tensors"]):
            if "range" in entry:
                least, typical, most = map(int, entry["range"])
                self.symbols[_size_name(number)] = Symbol(
                    _size_name(number), least, most, typical, "often_least" in entry
                )
        self.axes = [self._named_axes(entry["shape"]) for entry in document["tensors"]]
        for number, entry in enumerate(document["tensors"]):
            if entry.get("kind") == "scan":
                self.axes[number] = (replace(self.axes[number][0], name="step"), *self.axes[number][1:])
        for number, entry in enumerate(document["tensors"]):
            body = self._body(entry, self.axes[number])
            order, blocked, block = entry.get("layout", (None, None, 1))
            label, rule = self.notes[number] if self.notes else ("", None)
            symbol = self.symbols.get(_size_name(number))
            self.tensors.append(
                expr.Tensor(
                    symbol.name if symbol else f"{role_of(body, 'constant' in entry)}{number}",
                    tuple(axis.length for axis in self.axes[number]),
                    tuple(DType(name) for name in entry["dtypes"]),
                    self.axes[number] if "nodes" in entry else (),
                    body,
                    "constant" in entry,
                    None if order is None else Layout(tuple(order), blocked, block),
                    label,
                    rule,
                    "sensitive" in entry,
                    symbol,
                    tuple(map(self._size, entry.get("margins", ()))),
                )
            )
        inputs = tuple(tensor for tensor in self.tensors if tensor.body is None)
        return Dag(inputs, tuple(self.tensors[number] for number in document["outputs"]))

    def _body(self, entry: dict[str, Any], axes: tuple[expr.Axis, ...]) -> expr.Body | None:
        if "nodes" not in entry:
            return expr.Earlier() if "kind" in entry else None
        over = self._named_axes(entry.get("over", []), "rstuvw")
        nodes: list[expr.Expr] = []
        for row in entry["nodes"]:
            nodes.append(self._node(row, (*axes, *over), nodes))
        roots, fields = tuple(nodes[place] for place in entry["roots"]), len(entry["dtypes"])
        match entry["kind"]:
            case "reduce":
                identity = tuple(root for root in roots[fields : 2 * fields] if isinstance(root, expr.Const))
                return expr.Reduce(over, roots[:fields], identity, roots[2 * fields :])
            case "scatter":
                return expr.Scatter(roots[0], over, roots[2:-1], roots[1], roots[-1], "in_place" in entry)
            case "scan":
                return expr.Scan(roots, self.tensors[entry["earlier"]])
        value: expr.Expr = roots[0]
        return value

    def _node(self, row: list[Any], axes: tuple[expr.Axis, ...], nodes: list[expr.Expr]) -> expr.Expr:
        match row:
            case ["const", dtype, value]:
                return expr.as_expr(float.fromhex(value) if isinstance(value, str) else value, DType(dtype))
            case ["axis", position]:
                return axes[int(position)]
            case ["size", form]:
                return expr.as_expr(self._size(json.loads(form)))
            case ["step", scan]:
                return self.axes[int(scan)][0]
            case ["partial", dtype, side, index]:
                return expr.Partial(side, index, DType(dtype))
            case ["load", number, index, *indices]:
                return self.tensors[int(number)].load([nodes[place] for place in indices], index)
        code, dtype, *args = row
        return expr.Op(expr.Opcode(code), tuple(nodes[place] for place in args), DType(dtype))


def role_of(body: expr.Body | None, constant: bool) -> str:
    """The word that a tensor's canonical name starts with."""
    match body:
        case None:
            return "const" if constant else "in"
        case expr.Reduce():
            return {expr.Opcode.ADD: "sum", expr.Opcode.MAX: "max", expr.Opcode.MIN: "min", None: "fold"}.get(
                body.code, "fold"
            )
        case expr.Op(expr.Opcode.SELECT, (_, expr.Load(), expr.Const())):
            return "pad"
        case expr.Load():
            return "copy"
        case expr.Expr():
            return "map"
    return type(body).__name__.lower()
