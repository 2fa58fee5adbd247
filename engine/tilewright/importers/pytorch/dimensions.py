"""A program's dynamic dimensions as a model's terms: their names, their ranges, and what else it assumes of them."""

import ast
import re
import warnings
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from tilewright.importers.pytorch.naming import Names, free_name
from tilewright.importers.shapes import UNBOUNDED

_ORDERS = (sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge)
_SIZE = re.compile(r"L((?:\[[^]]+\]|\.\w+)+?)\.size\(\)\[(\d+)\]")


def mend_sizes(program: Any) -> None:
    """PyTorch's loader takes a derived dimension, such as 2*k, for a symbol, and its exporter then fails."""
    shapes = (getattr(node.meta.get("val"), "shape", ()) for node in program.graph.find_nodes(op="placeholder"))
    for size in (size for shape in shapes for size in shape if isinstance(size, torch.SymInt)):
        formula, known = size.node.expr, size.node.shape_env
        for key in [key for key in known.var_to_range if not key.is_Symbol]:
            del known.var_to_range[key]
        if len(roots := formula.free_symbols - known.backed_var_to_val.keys()) == 1 and size.node.hint is not None:
            for value in sympy.solve(formula - size.node.hint, root := roots.pop())[:1]:
                known.add_backed_var_to_val(root, value)


def _is_general_case(guard: Any) -> bool:
    """Operators ask whether a size is 1, or equals another, for strides and short cuts. The long way holds anyway."""
    if isinstance(guard, sympy.Or):
        return any(map(_is_general_case, guard.args))
    if isinstance(guard, sympy.And):
        return all(map(_is_general_case, guard.args))
    if not isinstance(guard, _ORDERS):
        return isinstance(guard, sympy.Ne)
    from_two = {x: sympy.Dummy(integer=True, nonnegative=True) + 2 for x in guard.free_symbols}
    gap = sympy.expand((guard.gts - guard.lts).xreplace(from_two))
    return bool(gap.is_positive if isinstance(guard, sympy.Lt | sympy.Gt) else gap.is_nonnegative)


class Dimensions:
    def __init__(self, program: Any, names: Names) -> None:
        self._program, self._names = program, names
        user_inputs = set(filter(lambda x: isinstance(x, str), program.graph_signature.user_inputs))
        values = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in user_inputs]
        self._known: Any = None
        """PyTorch's table of symbols."""
        self.labels: dict[Any, str] = {}
        """By the formula of each dimension that varies."""
        self.shapes: dict[str, list[int | str]] = {
            name: [self._label(size, f"{name}_{axis}") for axis, size in enumerate(getattr(value, "shape", ()))]
            for name, value in zip(names.inputs, values, strict=True)
        }

    def _label(self, size: Any, fallback: str) -> int | str:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        formula, known = size.node.expr, size.node.shape_env
        self._known = known
        if formula not in self.labels:
            # A program that has been saved no longer knows what the user called its dimensions.
            called = (known.source_name_to_debug_name.get(x.name, "") for x in known.var_to_sources.get(formula, ()))
            label = next((x for x in called if x.isidentifier()), re.sub(r"\W|^(?=\d)", "_", fallback))
            self.labels[formula] = free_name(label, self.labels.values())
        return self.labels[formula]

    def ranges(self) -> dict[str, range]:
        stated, found = self._program.range_constraints, {}
        for formula, label in self.labels.items():
            ends = stated.get(formula) or torch.utils._sympy.value_ranges.bound_sympy(formula, stated)
            found[label] = range(int(max(ends.lower, 1)), int(min(ends.upper + 1, UNBOUNDED)))
        return found

    def conditions(self) -> list[str]:
        return list(dict.fromkeys([*self._derived(), *self._asserted(), *self._guards()]))

    def _derived(self) -> Iterator[str]:
        """A dimension may be a multiple of another, plus a number. That other need be no input's."""
        roots = {x: sympy.Symbol(label, integer=True) for x, label in self.labels.items() if x.is_Symbol}
        for formula, label in self.labels.items():
            if formula.is_Symbol:
                continue
            if formula.free_symbols <= roots.keys():
                yield f"{label} == {PythonPrinter().doprint(formula.xreplace(roots))}"
            elif len(formula.free_symbols) == 1 and (line := formula.as_poly()) and line.degree() == 1:
                (step, start), own = line.all_coeffs(), sympy.Symbol(label, integer=True)
                roots[line.gen] = torch.utils._sympy.functions.FloorDiv(own - start, step)
                if step != 1:
                    yield f"{label} % {step} == {start % step}"

    def _asserted(self) -> Iterator[str]:
        """The exporter drops the graph's own assertions, and may assume more: a pool's windows divide its input."""
        labels = {x: sympy.Symbol(label, integer=True) for x, label in self.labels.items() if x.is_Symbol}
        nodes = self._program.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default)
        values = (node.args[0].meta["val"] for node in nodes if isinstance(node.args[0], torch.fx.Node))
        claims = [value.node.expr for value in values if isinstance(value, torch.SymBool)]
        guards = [self._known.replace(x.expr) for x in self._known.guards] if self._known else []
        # PyTorch orders strides as if no size were below 2, and the result holds for those that are.
        raised = {x: sympy.Symbol(f"max({label}, 2)", integer=True) for x, label in labels.items()}
        pairs = [(x, raised if isinstance(x, _ORDERS) else labels) for x in guards if not _is_general_case(x)]
        for claim, names in (*((x, labels) for x in claims), *pairs):
            if set() < claim.free_symbols <= labels.keys():
                yield ast.unparse(ast.parse(PythonPrinter().doprint(claim.xreplace(names))))

    def _guards(self) -> Iterator[str]:
        """Such as the test of an `if` on a size, of which the graph has only one branch."""
        for guard in self._names.guards:
            if ".stride()" in guard or ".storage_offset()" in guard:
                continue  # Our inputs are dense.
            try:
                text = ast.unparse(ast.parse(_SIZE.sub(self._size_in, guard), mode="eval"))
            except (LookupError, SyntaxError, ValueError):
                text = "L["
            if "L[" in text:
                warnings.warn(f"the program assumes that {guard[:200]}, which its library does not test", stacklevel=1)
            else:
                yield text

    def _size_in(self, found: re.Match[str]) -> str:
        """L['d']['q'][0] is the input that PyTorch calls d_q_0, and L['kwargs']['x'] is x."""
        parts = re.findall(r"\w+", found[1].lower())
        if parts[0] == "flat_args":
            parts = [self._names.arguments[int(parts[1])]]
        known = [name for name in ("_".join(parts), "_".join(parts[1:])) if name in self.shapes]
        return str(self.shapes[known[0]][int(found[2])])
