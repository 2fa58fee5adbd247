"""The lines of one C function while it is being written, and the names in it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.codegen.c.dialect import Dialect
from tilewright.lowering.ir import Buffer
from tilewright.schedule.affine import Affine, Atom, Quotient
from tilewright.tensor.expr import Axis


class Text:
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
        return f"{re.sub('[^A-Za-z0-9]+', '_', stem).strip('_')[:40]}_{self._count}"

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
        lift = max(-(atom.inner.bounds[0] // atom.divisor), 0)  # C rounds a negative quotient the other way
        inner = self.affine(atom.inner + lift * atom.divisor)
        if isinstance(atom, Quotient):
            return f"(({inner}) / {atom.divisor}{f' - {lift}' if lift else ''})"
        return f"(({inner}) % {atom.divisor})"
