"""Loop IR as the statements of a C function. Every loop runs on the calling thread."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tilewright.codegen.c.dialect import Dialect
from tilewright.lowering.ir import (
    Allocate,
    Block,
    Buffer,
    For,
    Function,
    Holds,
    If,
    Index,
    Read,
    Statement,
    Store,
    may_fail,
)
from tilewright.schedule import Affine, Atom, Parameter, Product, Quotient, Remainder
from tilewright.tensor import INDEX, Axis, Const, DType, Expr, Op, Opcode, walk

_LONGEST = 100
_WRAPPING = {Opcode.ADD: "+", Opcode.SUB: "-", Opcode.MUL: "*", Opcode.SHL: "<<"}
_INFIX = _WRAPPING | {Opcode.DIV: "/", Opcode.REM: "%", Opcode.SHR: ">>", Opcode.AND: "&", Opcode.OR: "|"}
_INFIX |= {Opcode.XOR: "^", Opcode.LT: "<", Opcode.LE: "<=", Opcode.EQ: "==", Opcode.NE: "!="}
_FUNCTIONS = {Opcode.ABS: "fabs", Opcode.SQRT: "sqrt", Opcode.FLOOR: "floor", Opcode.CEIL: "ceil"}
_FUNCTIONS |= {Opcode.ROUND: "rint", Opcode.TRUNC: "trunc"}


class Text:
    """The lines of one C function while it is being written, and the names in it."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.lines: list[str] = []
        self._depth = 1
        self._names: dict[Buffer | Axis, str] = {}
        self._count = 0

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def braces(self, heading: str = "") -> Iterator[None]:
        self.line(f"{heading} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def fresh(self, stem: str = "t") -> str:
        """The number keeps a name apart from every other, and from the language's own."""
        self._count += 1
        word = re.sub("[^A-Za-z0-9]+", "_", stem).strip("_")[:40]
        return f"{'n' * word[:1].isdigit()}{word}_{self._count}"

    def name(self, thing: Buffer | Axis) -> str:
        if thing not in self._names:
            self._names[thing] = self.fresh(thing.name)
        return self._names[thing]

    def affine(self, affine: Affine) -> str:
        words = [self._atom(atom) + ("" if n == 1 else f" * {n}") for atom, n in affine.terms.items()]
        return " + ".join([*words, str(affine.const)] if affine.const or not words else words).replace("+ -", "- ")

    def helpers(self) -> list[str]:
        """The definitions that the lines need."""
        return [text for name, text in self.dialect.helpers.items() if any(name in line for line in self.lines)]

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Axis):
            return self.name(atom)
        if isinstance(atom, Product):
            return f"{self._atom(*atom.inner.terms)} * {self.name(atom.by)}"
        if not isinstance(atom.divisor, int):
            return self._by_size(atom, atom.divisor)
        lift = max(-(atom.inner.bounds[0] // atom.divisor), 0)  # C rounds a negative quotient the other way
        inner = self.affine(atom.inner + lift * atom.divisor)
        if isinstance(atom, Quotient):
            return f"(({inner}) / {atom.divisor}{f' - {lift}' if lift else ''})"
        return f"(({inner}) % {atom.divisor})"

    def _by_size(self, atom: Quotient | Remainder, size: Parameter) -> str:
        top, name = f"({self.affine(atom.inner)})", self.name(size)
        by = name if size.first > 0 else f"({name} > 0 ? {name} : 1)"
        if isinstance(atom, Quotient):
            return f"({top} / {by}{f' - ({top} % {by} < 0)' * (atom.inner.bounds[0] < 0)})"
        return f"(({top} % {by} + {by}) % {by})" if atom.inner.bounds[0] < 0 else f"({top} % {by})"


class Expressions:
    """Those of one statement. A node used twice, or with a long text, gets a variable. A failed check sets `status`."""

    def __init__(self, text: Text, roots: Sequence[Expr]) -> None:
        self.text, self.types = text, text.dialect.types
        self._uses = Counter([*roots, *(child for node in walk(roots) for child in node.children())])
        self._known: dict[Expr, str] = {}

    def value(self, node: Expr) -> str:
        if node not in self._known:
            spelt = self._spelt(node)
            named = not isinstance(node, Const) and (self._uses[node] > 1 or len(spelt) > _LONGEST)
            self._known[node] = self._named(spelt, node.dtype) if named else spelt
        return self._known[node]

    def variable(self, node: Expr) -> str:
        """The value, computed by now, under a name that costs nothing to repeat."""
        spelt = self.value(node)
        self._known[node] = spelt if isinstance(node, Const) else self._named(spelt, node.dtype)
        return self._known[node]

    def element(self, read: Read) -> str:
        moving = "" if read.dynamic is None else f" + {self.value(read.dynamic)}"
        return f"{self.text.name(read.buffer)}[{self.text.affine(read.offset)}{moving}]"

    def _named(self, spelt: str, dtype: DType) -> str:
        if spelt.isidentifier():
            return spelt
        name = self.text.fresh()
        self.text.line(f"const {self.types[dtype]} {name} = {spelt};")
        return name

    def _spelt(self, node: Expr) -> str:
        match node:
            case Const(value, dtype):
                return self._literal(value, dtype)
            case Index(affine):
                return f"({self.text.affine(affine)})"
            case Holds(affine):
                return f"({self.text.affine(affine)} >= 0)"
            case Read():
                return f"({self.element(node)} != 0)" if node.dtype is DType.BOOL else self.element(node)
            case Op(Opcode.SELECT, (condition, chosen, otherwise)):
                return self._select(condition, chosen, otherwise)
            case Op(Opcode.PICK, (index, *options, last)):
                position = self.variable(index)
                cases = "".join(f"{position} == {n} ? {self.value(option)} : " for n, option in enumerate(options))
                return f"({cases}{self.value(last)})"
            case Op(Opcode.CHECKED, (index, extent)):
                unsigned = f"({self.types[DType.UINT64]})"
                end = f"{int(extent.value)}u" if isinstance(extent, Const) else unsigned + self.variable(extent)
                inside = f"{unsigned}{self.variable(index)} < {end}"
                self.text.line(f"status |= !({inside});")
                return f"({inside} ? ({self.types[DType.INT32]}){self.variable(index)} : 0)"
            case Op(Opcode.MIN | Opcode.MAX as code, args, dtype):
                a, b = map(self.variable, args)
                is_nan = f" || {a} != {a}" if dtype.is_float else ""
                return f"({a} {'<' if code is Opcode.MIN else '>'} {b}{is_nan} ? {a} : {b})"
            case Op(Opcode.ROUNDED_MUL, args, dtype):
                product, name = " * ".join(map(self.value, args)), self.text.fresh()
                self.text.line(f"{self.text.dialect.rounding} {self.types[dtype]} {name} = {product};")
                return name
            case Op(Opcode.CAST, (source,), goal):
                return self._cast(self.value(source), source.dtype, goal)
            case Op(Opcode.BITCAST, (source,), goal):
                types = {"source": self.types[source.dtype], "goal": self.types[goal]}
                return self.text.dialect.bitcast.format(value=self.value(source), **types)
            case Op(_, args) if args[0].dtype.is_float:
                return self._float_operation(node)
            case Op():
                return self._integer_operation(node)
        raise TypeError(f"{node!r} is not loop IR")

    def _select(self, condition: Expr, *sides: Expr) -> str:
        """Each side is computed in its own branch, unless neither can fault or fail."""
        test = self.value(condition)
        if not any(may_fail(node) for node in walk(sides) if node not in self._known):
            return f"({test} ? {self.value(sides[0])} : {self.value(sides[1])})"
        name, known = self.text.fresh(), self._known
        self.text.line(f"{self.types[sides[0].dtype]} {name};")
        for heading, side in zip((f"if ({test})", "else"), sides, strict=True):
            self._known = dict(known)
            with self.text.braces(heading):
                self.text.line(f"{name} = {self.value(side)};")
        self._known = known
        return name

    def _float_operation(self, node: Op) -> str:
        args = [self.value(arg) for arg in node.args]
        if node.code in _INFIX:
            return f"({args[0]} {_INFIX[node.code]} {args[1]})"
        if node.code is Opcode.NEG:
            return f"(-{args[0]})"
        return f"{_FUNCTIONS[node.code]}{self.text.dialect.single_suffix * (node.dtype is DType.FLOAT32)}({args[0]})"

    def _integer_operation(self, node: Op) -> str:
        """Signed overflow is undefined in C, so whatever may wrap is done unsigned."""
        source, own = node.args[0].dtype, self.types[node.dtype]
        unsigned = self.types[DType.UINT64 if source.bits > 32 else DType.UINT32]
        if node.code in _INFIX:
            a, b = map(self.value, node.args)
            widened = f"({unsigned})" if node.code in _WRAPPING else ""
            return f"({own})({widened}{a} {_INFIX[node.code]} {widened}{b})"
        a = self.variable(node.args[0])
        negated = f"({own})(0u - ({unsigned}){a})"
        match node.code:
            case Opcode.NOT:
                return f"(!{a})" if source is DType.BOOL else f"({own})~{a}"
            case Opcode.NEG:
                return negated
            case Opcode.ABS:
                return f"({a} < 0 ? {negated} : {a})" if source.is_signed else a
            case Opcode.CLZ:
                return f"({own})(tw_leading_zeros(({self.types[DType(f'uint{source.bits}')]}){a}) - {64 - source.bits})"
        raise TypeError(f"{node.code} of {source} is not loop IR")

    def _cast(self, value: str, source: DType, goal: DType) -> str:
        if DType.FLOAT16 in (source, goal):
            return f"tw_{'from' if source is DType.FLOAT16 else 'to'}_half({value})"
        if goal is DType.BOOL:
            return f"({value} != 0)"
        by_way_of = f"({self.types[DType.INT32]})" if source.is_float and goal.bits < 32 else ""
        return f"({self.types[goal]}){by_way_of}{value}"

    def _literal(self, value: float, dtype: DType) -> str:
        if dtype.is_half:
            return str(np.asarray(value, dtype.numpy).view(np.uint16))
        if dtype.is_float and not math.isfinite(value):
            return f"({self.types[dtype]})({'NAN' if math.isnan(value) else '-INFINITY' if value < 0 else 'INFINITY'})"
        if dtype.is_float:
            spelt = repr(float(value)) if dtype is DType.FLOAT64 else f"{np.float32(value)!s}f"
        else:
            suffix = "u" * (dtype.bits >= 32 and not dtype.is_signed)
            suffix += self.text.dialect.long_suffix * (dtype.bits > 32)
            is_lowest = dtype.is_signed and value == dtype.lowest  # its magnitude has no literal of this type
            spelt = f"{int(value) + 1}{suffix} - 1" if is_lowest else f"{int(value)}{suffix}"
        return f"({spelt})" if spelt.startswith("-") else spelt


class Statements:
    def __init__(self, dialect: Dialect) -> None:
        self.text, self.types = Text(dialect), dialect.types
        self.declared: set[Buffer] = set()
        """Buffers that the function's opening has declared. The others become arrays where they are allocated."""

    def block(self, block: Block) -> None:
        for statement in block:
            self.statement(statement)

    def statement(self, statement: Statement) -> None:
        text = self.text
        match statement:
            case Store():
                self._store(statement)
            case For(var, start, stop, annotation, body, limits=limits):
                if annotation.is_static and text.dialect.unroll:
                    text.line(text.dialect.unroll)
                name = text.name(var)
                going = " && ".join(f"{name} < {end}" for end in (stop, *map(text.affine, limits)))
                with text.braces(f"for ({self.types[INDEX]} {name} = {start}; {going}; {name}++)"):
                    self.block(body)
            case If(condition, then, otherwise):
                with text.braces(f"if ({text.affine(condition)} >= 0)"):
                    self.block(then)
                if otherwise:
                    with text.braces("else"):
                        self.block(otherwise)
            case Allocate(buffers, body):
                with text.braces():
                    for buffer in buffers:
                        if buffer not in self.declared:
                            text.line(f"{self.types[buffer.dtype]} {text.name(buffer)}[{max(buffer.size, 1)}];")
                    self.block(body)

    def pointer(self, buffer: Buffer, address: str, space: str = "") -> None:
        """Declares the buffer as a pointer."""
        kind = f"{space}{'const ' * (buffer.role in ('input', 'constant'))}{self.types[buffer.dtype]} *"
        self.text.line(f"{kind}const {self.text.name(buffer)} = ({kind})({address});")
        self.declared.add(buffer)

    def sizes(self, function: Function) -> None:
        """Declares those that vary. It follows the pointers."""
        expressions = Expressions(self.text, list(function.sizes.values()))
        for parameter, value in function.sizes.items():
            spelt, name = expressions.value(value), self.text.name(parameter)
            self.text.line(f"const {self.types[INDEX]} {name} = {spelt}; (void){name};")

    def _store(self, store: Store) -> None:
        expressions = Expressions(self.text, store.computed)
        several = len(store.targets) > 1
        values = [expressions.variable(value) if several else expressions.value(value) for value in store.values]
        for target, value in zip(store.targets, values, strict=True):
            self.text.line(f"{expressions.element(target)} = {value};")
