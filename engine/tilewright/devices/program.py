"""A whole model as a list of kernel calls on one block of memory, for timing kernels in their context."""

from dataclasses import dataclass

from tilewright.codegen.kernel import BuiltKernel
from tilewright.tensor.dtype import Array


@dataclass(frozen=True, eq=False)
class Call:
    """Tensors are given as offsets into the program's memory."""

    options: tuple[BuiltKernel, ...]
    """Kernels of one workload, any of which can make the call."""
    constants: tuple[Array | None, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    guard: int | None = None


@dataclass(frozen=True, eq=False)
class Program:
    calls: tuple[Call, ...]
    bytes: int
    contents: tuple[tuple[int, Array], ...]
    """What the memory holds before the first call, by offset."""
