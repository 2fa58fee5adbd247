"""Workloads as they sit in their model, which is how they are checked and timed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright.cache import cache_key
from tilewright.graph import GIVEN_SIZES, Kernel, KernelGraph, holder_of
from tilewright.graph.outline import outline
from tilewright.measure.cases import Constants
from tilewright.tensor import Array, Dag, Workload


@dataclass(frozen=True, eq=False)
class Subject:
    """A workload as it sits in its model."""

    workload: Workload
    label: str
    constants: Constants
    footprint: int
    """The bytes that one inference touches, which decide how cold the weights are."""
    digests: Sequence[str | None] = ()
    """Of its constants, where they are known."""

    @cached_property
    def digest(self) -> str:
        """Equal for one workload with the same weights, in any model."""
        return cache_key("subject", self.workload.text, *(self.digests or self.constants))


def subjects(kernels: KernelGraph) -> dict[Workload, Subject]:
    operators = {node.name: node.op_type for node in kernels.graph.nodes}
    dags, values = [kernel.workload.dag for kernel in kernels.kernels], outline(kernels).graph.values
    footprint = sum(dag.bytes - moving_bytes(dag) for dag in dags) + max(map(moving_bytes, dags), default=0)
    found, sizes = dict[Workload, Subject](), size_data(kernels)
    for kernel in (kernel for kernel in kernels.kernels if kernel.workload not in found):
        label = "+".join(dict.fromkeys(operators.get(name, name) for name in kernel.nodes))
        digests = [values[kernels.views.get(name, name)].digest for name in kernel.inputs]
        given = [sizes.get(name, x) for name, x in zip(kernel.inputs, constants_of(kernels, kernel), strict=True)]
        found[kernel.workload] = Subject(kernel.workload, label, given, footprint, digests)
    return found


def size_data(kernels: KernelGraph) -> dict[str, Array]:
    """What the values that hold sizes hold in a typical call, and those that the nodes which test them read."""
    graph = kernels.graph
    sizes = graph.typical_sizes()
    data = {holder_of(symbol): np.array(size, np.int32) for symbol, size in sizes.items()}
    data |= {x.inputs[0]: data[x.outputs[0]] for x in kernels.kernels if x.outputs[0] in data}
    return data | {GIVEN_SIZES: np.array([sizes[symbol] for symbol in graph.given], np.int32)}


def constants_of(kernels: KernelGraph, kernel: Kernel) -> tuple[Array | None, ...]:
    def data(name: str) -> Array:
        held = kernels.graph.values[name].data
        return data(kernels.views[name]) if held is None else held

    pairs = zip(kernel.inputs, kernel.workload.dag.inputs, strict=True)
    return tuple(data(name).reshape(tensor.shape) if tensor.constant else None for name, tensor in pairs)


def moving_bytes(dag: Dag) -> int:
    """The part of the least memory traffic that is not constants."""
    return min(dag.bytes, sum(tensor.usual_bytes for tensor in (*dag.inputs, *dag.outputs) if not tensor.constant))
