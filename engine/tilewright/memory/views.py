"""The kernels that will become views whatever their schedules are, and so cost nothing."""

from weakref import WeakKeyDictionary

from tilewright.graph import KernelGraph
from tilewright.graph.outline import outline
from tilewright.memory.copies import copied_runs
from tilewright.memory.program import Constants, LoweredModel, Program
from tilewright.targets import Target
from tilewright.tensor import Workload

_found = WeakKeyDictionary[KernelGraph, frozenset[Workload]]()


def never_called(kernels: KernelGraph, target: Target) -> frozenset[Workload]:
    """There are none where memory is limited, since a copy may then need less, or where a view must be aligned."""
    if not target.backend.wide_vectors or target.ram_bytes or any(pool.limit for pool in target.pools):
        return frozenset()
    if kernels not in _found:
        copies = frozenset(kernel.workload for kernel in kernels.kernels if copied_runs(kernel.workload))
        _found[kernels] = copies and copies - _working(kernels)
    return _found[kernels]


def _working(kernels: KernelGraph) -> set[Workload]:
    """Those that are called, or of whose result something still has to be copied."""
    steps = Program(LoweredModel("", outline(kernels), {}), 1, Constants(), (), as_views=True).steps
    names, copied = {step.name for step in steps}, {step.reads[0].name for step in steps if not step.kernel}
    return {kernel.workload for kernel in kernels.kernels if kernel.name in names or kernel.outputs[0] in copied}
