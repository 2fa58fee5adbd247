"""A file's graph, built anew from the parts that are known to be data.

PyTorch's loader calls any function that a node names, evaluates formulas and guards as Python, imports the modules that
a tree of arguments names, and writes names into code that it then runs. So nothing is copied as it is, and nothing is
merely checked: each name is replaced, each number is made again, and each other text must be on a list.
"""

import ast
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright.errors import UnsupportedModel
from tilewright.importers.pytorch.naming import Names, Opened, output_names

TRUST = "if you trust the file, give torch.export.load(FILE) to tilewright.load"

_OPERATOR = re.compile(r"torch\.ops\.(aten|prims|quantized_decomposed)\.(\w+)\.(\w+)", re.ASCII)
_WITH_SUBGRAPHS = "cond while_loop scan map_impl invoke_subgraph wrap_with_set_grad_enabled wrap_with_autocast"
_VMAP = "_add_batch_dim _remove_batch_dim _vmap_increment_nesting _vmap_decrement_nesting lazy_load_decompositions"
_TAKING_WORDS = {
    *(f"torch.ops.higher_order.{name}" for name in _WITH_SUBGRAPHS.split()),
    *(f"torch._functorch.predispatch.{name}" for name in _VMAP.split()),
}
_ARITHMETIC = "add sub mul truediv floordiv mod pow neg pos abs eq ne lt le gt ge and_ or_ not_ lshift rshift"
_ON_SIZES = {
    *(f"_operator.{name}" for name in _ARITHMETIC.split()),
    *(f"math.{name}" for name in ("ceil", "floor", "trunc")),
    *(f"torch.sym_{name}" for name in ("int", "float", "ite", "max", "min", "not", "sum")),
    "torch._sym_sqrt",
}
_CHOICES = {
    *("approximate", "equation", "indexing", "interpolation", "mode", "norm", "ord", "p", "pad_mode", "padding"),
    *("padding_side", "reduce", "rounding_mode", "side", "UPLO"),
}
"""The arguments that may be text. The few operators that name a file or print have others."""

_SYMBOL = r"[a-z]{1,3}\d{1,6}"
_FUNCTIONS = re.compile(
    "Integer|Rational|Add|Mul|Pow|Abs|Max|Min|Mod|floor|ceiling|And|Or|Not|Eq|Ne|Equality|Unequality|Piecewise"
    "|ExprCondPair|(Strict)?(Greater|Less)Than|(Floor|Clean|Ceil|FloatTrue|IntTrue)Div|PythonMod|ModularIndexing|Where"
    "|(Ceil|Floor|Trunc|Round)ToInt|(Trunc)?ToFloat|RoundDecimal|[LR]Shift|PowByNatural|FloatPow|Identity"
    "|OpaqueUnaryFn_(sqrt|log2)|BitwiseFn_bitwise_(and|or)|IsNonOverlappingAndDenseIndicator"
)
_QUOTED = {"Symbol": _SYMBOL, "Float": r"[-+]?[\d.]+(e[-+]?\d{1,3})?"}
_ASSUMPTIONS = {"integer", "real", "positive", "nonnegative", "precision"}
_LEAF: dict[str, Any] = {"type": None, "context": None, "children_spec": []}
_NO_KEYWORDS = {"type": "builtins.dict", "context": "[]"}
_PLAIN = ("as_none", "as_int", "as_float", "as_bool", "as_string")
_WEIGHTS = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}


@dataclass(frozen=True)
class Screened:
    program: dict[str, Any]
    """In the form of the file's JSON."""
    names: Names
    operators: set[tuple[str, ...]]
    """The namespace, name and overload of each, which the caller must still find among PyTorch's tensor operators."""
    constants: set[str]
    """The weights that do not belong in a state dictionary."""


def screened(program: Any) -> Screened:
    """A file of another structure raises KeyError, TypeError, ValueError or the like."""
    module, screen = program["graph_module"], _Screen()
    graph, signature = module["graph"], module["signature"]
    pairs = list(zip(graph["inputs"], signature["input_specs"], strict=True))
    inputs = [(value, spec) for value, spec in pairs if _only(value)[0] not in _PLAIN]
    pairs_out = list(zip(graph["outputs"], signature["output_specs"], strict=True))
    outputs = [(value, spec) for value, spec in pairs_out if _only(value)[0] not in _PLAIN]
    input_specs = [screen.input_spec(spec) for _, spec in inputs]
    output_specs = [screen.output_spec(spec) for _, spec in outputs]
    given = [_name_in(value) for value, spec in inputs if "user_input" in spec]
    results = [value for value, spec in pairs_out if "user_output" in spec]
    labels = zip(_output_names(module), results, strict=True)
    names = Names(
        given,
        [label for label, value in labels if _only(value)[0] not in _PLAIN],
        list(map(str, program.get("guards_code", ()))),
        [_name_in(value) for value, spec in pairs if "user_input" in spec or "constant_input" in spec],
        {new: old for old, new in screen.weights.items()},
    )
    if not names.outputs:
        raise UnsupportedModel("it returns no tensor; export a module that returns its results")
    call = {
        "inputs": [],
        "outputs": [],
        "in_spec": json.dumps([1, _tuple([_tuple([_LEAF] * len(given)), _tuple([]) | _NO_KEYWORDS])]),
        "out_spec": json.dumps([1, _tuple([_LEAF] * len(names.outputs))]),
        "forward_arg_names": list(map(screen.name, given)),
    }
    ends = {"inputs": [value for value, _ in inputs], "outputs": [value for value, _ in outputs]}
    rebuilt = {
        "graph_module": {
            "graph": screen.graph(graph | ends),
            "signature": {"input_specs": input_specs, "output_specs": output_specs},
            "module_call_graph": [{"fqn": "", "signature": call}],
        },
        "opset_version": {},
        "range_constraints": {
            _matching(rf"({_SYMBOL}|\d{{1,9}})( ?[-+*] ?({_SYMBOL}|\d{{1,9}}))*", key, "formula"): {
                end: _optional(int, ends[end]) for end in ("min_val", "max_val")
            }
            for key, ends in program["range_constraints"].items()
        },
        "schema_version": {part: int(program["schema_version"][part]) for part in ("major", "minor")},
        "verifiers": ["TRAINING"],
    }
    return Screened(rebuilt, names, screen.operators, screen.constants)


class _Screen:
    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self.weights: dict[str, str] = {}
        self.constants: set[str] = set()
        self.operators: set[tuple[str, ...]] = set()

    def name(self, name: str) -> str:
        return self._names.setdefault(name, f"v{len(self._names)}x")

    def _weight(self, name: str) -> str:
        return self.weights.setdefault(str(name), f"w{len(self.weights)}x")

    def _named(self, value: Any) -> dict[str, str]:
        return {"name": self.name(value["name"])}

    def input_spec(self, spec: Any) -> dict[str, Any]:
        kind, own = _only(spec)
        if kind == "user_input":
            return {kind: {"arg": self._argument(own["arg"])}}
        if kind not in _WEIGHTS:
            raise _refusal(f"an input of the kind {kind!r}, which is no tensor")
        made: dict[str, Any] = {"arg": self._named(own["arg"]), _WEIGHTS[kind]: self._weight(own[_WEIGHTS[kind]])}
        if kind == "buffer":
            made["persistent"] = True
        if kind == "tensor_constant":
            self.constants.add(made[_WEIGHTS[kind]])
        return {kind: made}

    def output_spec(self, spec: Any) -> dict[str, Any]:
        kind, own = _only(spec)
        if kind == "user_output":
            return {kind: {"arg": self._argument(own["arg"])}}
        if kind == "user_input_mutation":
            return {kind: {"arg": self._named(own["arg"]), "user_input_name": self.name(own["user_input_name"])}}
        if kind not in ("buffer_mutation", "parameter_mutation"):
            raise UnsupportedModel(f"it has an output of the kind {kind!r}; export the model for inference")
        key = kind.replace("mutation", "name")
        return {kind: {"arg": self._named(own["arg"]), key: self._weight(own[key])}}

    def graph(self, graph: Any) -> dict[str, Any]:
        values: dict[str, Callable[[Any], Any]] = {"tensor_values": _tensor}
        values |= dict.fromkeys(("sym_int_values", "sym_bool_values", "sym_float_values"), _symbolic)
        return {
            "inputs": list(map(self._argument, graph["inputs"])),
            "outputs": list(map(self._argument, graph["outputs"])),
            "nodes": list(map(self._node, graph["nodes"])),
            "is_single_tensor_return": bool(graph.get("is_single_tensor_return")),
            **{key: {self.name(k): make(x) for k, x in graph.get(key, {}).items()} for key, make in values.items()},
        }

    def _node(self, node: Any) -> dict[str, Any]:
        if found := _OPERATOR.fullmatch(target := node["target"]):
            self.operators.add(found.groups())
        elif target not in _TAKING_WORDS | _ON_SIZES:
            raise _refusal(f"a call of {target!r}, which is none of PyTorch's own tensor operators")

        def given(item: Any) -> dict[str, Any]:
            label, (kind, value) = _matching(r"([A-Za-z_]\w*)?", item["name"], "name"), _only(item["arg"])
            if kind != "as_string":
                made = self._argument(item["arg"])
            elif label in ("assert_msg", "msg"):
                made = {kind: ""}
            elif found and label in _CHOICES:
                made = {kind: _matching(r"[\w.,> -]*", value, "text")}
            elif target in _TAKING_WORDS:
                made = {kind: _matching(r"\w*", value, "text")}
            else:
                raise _refusal(f"a call of {target!r} that takes the text {value!r}")
            if label and target.startswith("torch.ops.higher_order") and item.get("kind") != 1:
                raise _refusal(f"a call of {target!r} with the keyword {label!r}")
            return {"name": label, "arg": made, "kind": _optional(int, item.get("kind"))}

        return {
            "target": target,
            "inputs": list(map(given, node["inputs"])),
            "outputs": list(map(self._argument, node["outputs"])),
            "metadata": {},
            "is_hop_single_tensor_return": _optional(bool, node.get("is_hop_single_tensor_return")),
            "name": _optional(self.name, node.get("name") or None),
        }

    def _argument(self, argument: Any) -> dict[str, Any]:
        kind, value = _only(argument)
        make = self._maker(kind) or self._maker(kind.removesuffix("s"), listed=True)
        if make is None:
            raise _refusal(f"an argument of the kind {kind!r}")
        return {kind: make(value)}

    def _maker(self, kind: str, *, listed: bool = False) -> Callable[[Any], Any] | None:
        make: Callable[[Any], Any]
        match kind:
            case "as_none" | "as_bool":
                make = bool
            case "as_int" | "as_scalar_type" | "as_memory_format" | "as_layout":
                make = int
            case "as_float":
                make = float
            case "as_int_list":
                make = lambda value: list(map(int, value))  # noqa: E731
            case "as_complex":
                make = lambda value: {part: float(value[part]) for part in ("real", "imag")}  # noqa: E731
            case "as_device":
                make = _device
            case "as_name":
                make = self.name
            case "as_tensor":
                make = self._named
            case "as_sym_int" | "as_sym_bool" | "as_sym_float" | "as_optional_tensor":
                make = self._argument
            case "as_graph":
                make = lambda value: self._named(value) | {"graph": self.graph(value["graph"])}  # noqa: E731
            case _:
                return None
        return (lambda values: list(map(make, values))) if listed else make


def _tensor(meta: Any) -> dict[str, Any]:
    return {
        **{key: int(meta[key]) for key in ("dtype", "layout")},
        **{key: list(map(_symbolic, meta[key])) for key in ("sizes", "strides")},
        "storage_offset": _symbolic(meta["storage_offset"]),
        "requires_grad": False,
        "device": _device(meta["device"]),
    }


def _device(_: Any) -> dict[str, Any]:
    """Whatever it was exported on."""
    return {"type": "cpu", "index": None}


def _symbolic(number: Any) -> dict[str, Any]:
    kind, value = _only(number)
    if kind == "as_expr":
        return {kind: {"expr_str": _formula(value["expr_str"]), "hint": _optional(_symbolic, value.get("hint"))}}
    return {kind: {"as_int": int, "as_float": float, "as_bool": bool}[kind](value)}


def _formula(text: str) -> str:
    """SymPy evaluates it as Python, and any text inside it too."""

    def written(node: ast.expr) -> str:
        match node:
            case ast.Constant(int(number)):
                return repr(number)
            case ast.UnaryOp(ast.USub(), operand):
                return f"-({written(operand)})"
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.FloorDiv() as sign, right):
                signs = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//"}
                return f"({written(left)} {signs[type(sign)]} {written(right)})"
            case ast.Name(name) if re.fullmatch(f"true|false|oo|int_oo|{_SYMBOL}", name, re.ASCII):
                return name
            case ast.Call(ast.Name(name), [ast.Constant(str(quoted))], keywords) if name in _QUOTED:
                facts = [f"{x.arg}={written(x.value)}" for x in keywords if x.arg in _ASSUMPTIONS]
                return f"{name}({', '.join([repr(_matching(_QUOTED[name], quoted, 'formula')), *facts])})"
            case ast.Call(ast.Name(name), arguments, []) if _FUNCTIONS.fullmatch(name):
                return f"{name}({', '.join(map(written, arguments))})"
        raise _refusal(f"the formula {text[:200]!r}")

    return written(ast.parse(text, mode="eval").body)


def _output_names(module: Any) -> list[str]:
    tuples = module.get("treespec_namedtuple_fields", {})

    def opened(node: Any) -> Opened:
        if node["type"] is None:
            return None
        context = node["context"]
        if node["type"] == "collections.namedtuple":
            context = tuples.get(context, {}).get("field_names")
        elif isinstance(context, str) and context.startswith("["):
            context = json.loads(context)
        return context, node["children_spec"]

    return output_names(json.loads(module["module_call_graph"][0]["signature"]["out_spec"])[1], opened)


def _name_in(argument: Any) -> str:
    value = _only(argument)[1]
    return str(value.get("name") or value["as_name"]) if isinstance(value, dict) else ""


def _tuple(members: list[Any]) -> dict[str, Any]:
    return {"type": "builtins.tuple", "context": "null", "children_spec": members}


def _only(union: Any) -> tuple[str, Any]:
    ((kind, value),) = union.items()
    return kind, value


def _optional(make: Callable[[Any], Any], value: Any) -> Any:
    return None if value is None else make(value)


def _matching(pattern: str, text: str, what: str) -> str:
    if not re.fullmatch(pattern, text, re.ASCII):
        raise _refusal(f"the {what} {text[:200]!r}")
    return text


def _refusal(what: str) -> UnsupportedModel:
    return UnsupportedModel(f"it holds {what}. Opening that could run code from the file; {TRUST}")
