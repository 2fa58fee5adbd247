"""Turns a model's kernels into a program that a device can time, in the order and the memory that an export has."""

from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.codegen.kernel import BuiltKernel
from tilewright.devices.device import Call, Program
from tilewright.devices.native import aligned
from tilewright.graph import KernelGraph, Value, data_by_digest
from tilewright.measure.subjects import constants_of, size_data
from tilewright.memory.planning import lay_out
from tilewright.memory.program import Datum, LoweredModel
from tilewright.planning.context import Context
from tilewright.tensor import Array, Sizes, Workload, size_at


def program_of(context: Context, kernels: KernelGraph, options: Mapping[Workload, Sequence[BuiltKernel]]) -> Program:
    layout = lay_out([LoweredModel(kernels.graph.name, kernels, {})], context.target, context.threads)
    (source,), given = layout.programs, data_by_digest(kernels.graph)
    starts: dict[object, int] = {}
    size = 0
    extents = {usage.pool: usage.bytes for usage in layout.plan.pools if usage.pool.kind != "constant"}
    contents: list[tuple[int, Array]] = []

    def offset(datum: Datum) -> int:
        nonlocal size
        if not datum.bytes:
            return 0
        root, within = layout.nesting.locate(datum)
        owner, within = (root, within) if root.kind == "constant" else layout.address(datum)
        if owner not in starts:
            starts[owner] = size
            size += aligned(owner.bytes if isinstance(owner, Datum) else extents[owner])
            if root.constant:
                contents.append((starts[owner], given[root.constant.sources[0]]))
        return starts[owner] + within

    # Made-up data would find no detections and speak no frames, so kernels read typical sizes that none writes.
    sizes = {}
    for name, data in size_data(kernels).items():
        if data.size:
            sizes[name], size = size, size + aligned(data.nbytes)
            contents.append((sizes[name], data))
    typical, calls = kernels.graph.typical_sizes(), []
    for step in source.steps:
        if kernel := step.kernel:
            moving = sum(not tensor.constant for tensor in kernel.workload.dag.inputs)
            inputs = tuple(sizes[x.name] if x.name in sizes else offset(x) for x in step.reads[:moving])
            outputs = tuple(map(offset, step.writes))
            guard = offset(step.guard) if step.guard else None
            calls.append(Call(tuple(options[kernel.workload]), constants_of(kernels, kernel), inputs, outputs, guard))
    contents += [(offset(x), _ordinary_input(kernels.graph.values[x.name], typical)) for x in source.inputs if x.bytes]
    return Program(tuple(calls), size, tuple(contents))


def _ordinary_input(value: Value, sizes: Sizes) -> Array:
    """Integers may be indices or masks, for which 1 is the safest guess."""
    shape = [size_at(extent, sizes) for extent in value.shape]
    data = np.random.default_rng(0).random(shape) if value.dtype.is_float else np.ones(shape)
    return np.asarray(data).astype(value.dtype.numpy)
