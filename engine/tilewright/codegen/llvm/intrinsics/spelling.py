"""What a spelling is."""

from collections.abc import Callable

from tilewright.codegen.llvm.writer import Value, Writer

Spelling = Callable[[Writer, Value, Value, Value], Value]
"""Takes the accumulator, then a vector for each of the pattern's inputs with its elements in row-major order."""
