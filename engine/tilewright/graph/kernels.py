"""A model after fusion and the choice of layouts: the kernels that run, in order."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.graph.model import Failure, Graph
from tilewright.tensor import Workload


@dataclass(frozen=True, eq=False)
class Kernel:
    """One call of generated code. `inputs` and `outputs` name the values that stand for its DAG's, in order."""

    name: str
    nodes: tuple[str, ...]
    workload: Workload
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    guard: str | None = None
    failure: Failure = "index"
    overwrites: str | None = None
    """The state in whose memory it makes its one output, by storing only what is new."""


@dataclass(frozen=True, eq=False)
class KernelGraph:
    """`graph.values` describes every value that a kernel names. Inputs, outputs and states are row-major, but for
    caches."""

    graph: Graph
    kernels: tuple[Kernel, ...]
    views: Mapping[str, str]
    """Values that no kernel writes, because they are another value's bytes under a new shape."""
    layout: str
    """The layout policy that was applied."""
    whole: "KernelGraph | None" = None
    """If the first kernels run in patches, the graph in which they do not."""
