"""Running a model's first kernels in patches, so that the large maps between them never exist whole.

a = f(x); b = g(a)    ->    b0 = g(f(x[0:26])); b1 = g(f(x[23:48])); b = concatenate(b0, b1)

A patch is a band of whole rows, so the planner makes views of the slices and of the concatenation. Rows that two
patches need are computed twice.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.graph.bands import Band, cropped, needed_bands
from tilewright.graph.kernels import Kernel, KernelGraph
from tilewright.graph.operators import concatenate, put, take_along
from tilewright.tensor import Dag, Tensor, Workload

_COUNTS = (2, 3, 4, 6, 8, 12, 16)
_MOST_KERNELS = 16
_MOST_EXTRA_WORK = 1.0
_LEAST_SAVING = 0.1

_Bands = dict[str, Band | None]
"""The rows of each value that one patch needs; None for all of them."""


@dataclass(frozen=True)
class Patching:
    """The first `depth` kernels run `count` times."""

    depth: int
    count: int
    peak_bytes: int
    """An estimate, which leaves out scratch and takes each result to overwrite an input that dies."""
    extra_work: float
    """The operations that are repeated, as a share of the model's."""


def patchings(graph: KernelGraph) -> list[Patching]:
    """From no patches onwards, each with more work and a clearly lower peak than the one before."""
    sizes = _sizes(graph)
    peaks = _peaks(graph, graph.kernels, sizes)
    found, rest = [Patching(0, 1, max(peaks, default=0), 0.0)], max(peaks, default=0)
    for depth in _cuts(graph):
        later = max(peaks[depth:], default=0)
        if later <= (1 - _LEAST_SAVING) * found[0].peak_bytes and (later < rest or _shrinks(graph, depth)):
            rest = later
            found += [x for count in _COUNTS if (x := _estimated(graph, depth, count, later))]
    front = found[:1]
    for patching in sorted(found[1:], key=lambda x: (x.extra_work, x.peak_bytes, x.count)):
        saves = patching.peak_bytes <= (1 - _LEAST_SAVING) * front[-1].peak_bytes
        if saves and patching.extra_work <= _MOST_EXTRA_WORK:
            front.append(patching)
    return front


def in_patches(graph: KernelGraph, patching: Patching) -> KernelGraph:
    if not patching.depth:
        return graph
    early, last = graph.kernels[: patching.depth], graph.kernels[patching.depth - 1]
    patches, (result,) = _patches(early, patching.count), last.workload.dag.outputs
    builder = _Builder(graph)
    parts = tuple(builder.add_patch(early, bands, number) for number, bands in enumerate(patches, 1))
    inputs = tuple(Tensor(name, builder.values[name].shape, result.dtypes, layout=result.layout) for name in parts)
    joined = replace(concatenate(inputs, _rows_of(result)), layout=result.layout)
    builder.add(replace(last, name=f"{last.name} (joined)", nodes=(), inputs=parts), Dag(inputs, (joined,)))
    kernels = (*builder.kernels, *graph.kernels[patching.depth :])
    return replace(graph, graph=replace(graph.graph, values=builder.values), kernels=kernels, whole=graph)


class _Builder:
    def __init__(self, graph: KernelGraph) -> None:
        self.values = dict(graph.graph.values)
        self.kernels: list[Kernel] = []
        self._workloads = {kernel.workload: kernel.workload for kernel in graph.kernels}

    def add(self, kernel: Kernel, dag: Dag) -> None:
        workload = Workload.of(dag)
        self.kernels.append(replace(kernel, workload=self._workloads.setdefault(workload, workload)))

    def add_patch(self, kernels: Sequence[Kernel], bands: _Bands, number: int) -> str:
        """Returns the name of the patch's result."""
        held: dict[str, tuple[str, Band]] = {}
        for kernel in kernels:
            dag, (output,), name = kernel.workload.dag, kernel.outputs, f"{kernel.name} (patch {number})"
            band = bands[output]
            assert band is not None
            needs = needed_bands(dag, band)
            inputs = tuple(
                self._rows(
                    replace(kernel, name=f"{name} input {place}"), tensor, needs[tensor], *held.get(x, (x, None))
                )
                for place, (x, tensor) in enumerate(zip(kernel.inputs, dag.inputs, strict=True))
            )
            dag = cropped(dag, needs)
            held[output] = self._value(output, dag.outputs[0]), band
            self.add(replace(kernel, name=name, inputs=inputs, outputs=(held[output][0],)), dag)
        return held[kernels[-1].outputs[0]][0]

    def _rows(self, reader: Kernel, tensor: Tensor, wanted: Band | None, name: str, stored: Band | None) -> str:
        """A value with just the wanted rows of one that has the stored ones."""
        if wanted is None:
            return name
        stored = stored or Band(wanted.dimension, 0, tensor.shape[wanted.dimension])
        if wanted == stored:
            return name
        source = replace(tensor, shape=put(tensor.shape, stored.dimension, stored.rows))
        rows = range(wanted.start - stored.start, wanted.stop - stored.start)
        part = replace(take_along(source, wanted.dimension, rows), layout=tensor.layout)
        output = self._value(name, part)
        self.add(replace(reader, nodes=(), inputs=(name,), outputs=(output,)), Dag((source,), (part,)))
        return output

    def _value(self, whole: str, part: Tensor) -> str:
        name = next(name for n in itertools.count(1) if (name := f"{whole} (part {n})") not in self.values)
        self.values[name] = replace(self.values[whole], name=name, shape=part.shape, data=None)
        return name


def _cuts(graph: KernelGraph) -> list[int]:
    """The numbers of leading kernels after which only the last one's result is still needed."""
    model, cuts, made = graph.graph, [], set[str]()
    kept = {graph.views.get(name, name) for name in (*model.results, *(state.updated for state in model.states))}
    for depth, kernel in enumerate(graph.kernels[:_MOST_KERNELS], 1):
        reshaped = any(graph.views.get(name) in made for name in kernel.inputs)
        if kernel.workload.dag.symbols:  # a band has a fixed number of rows
            break
        if kernel.guard or len(kernel.outputs) > 1 or reshaped or not kernel.workload.dag.outputs[0].size:
            break
        later = {graph.views.get(name, name) for x in graph.kernels[depth:] for name in (*x.inputs, x.guard or "")}
        if depth > 1 and made.isdisjoint(later | kept):
            cuts.append(depth)
        made.update(kernel.outputs)
    return cuts


def _shrinks(graph: KernelGraph, depth: int) -> bool:
    """Whether the kernel before the cut writes less than it reads. Its result is whole while the patches run."""
    dag = graph.kernels[depth - 1].workload.dag
    return dag.outputs[0].bytes < sum(tensor.bytes for tensor in dag.inputs if not tensor.constant)


def _rows_of(tensor: Tensor) -> int:
    return next((d for d in tensor.storage.order if tensor.shape[d] > 1), 0)


def _patches(kernels: Sequence[Kernel], count: int) -> list[_Bands]:
    """Nothing, if the result has too few rows, or a part of them needs the whole of a map."""
    (result,) = kernels[-1].workload.dag.outputs
    dimension = _rows_of(result)
    if not result.rank or result.shape[dimension] < count or result.storage.blocked == dimension:
        return []
    rows, patches = result.shape[dimension], []
    for start in range(0, rows, size := -(-rows // count)):
        bands: _Bands = {kernels[-1].outputs[0]: Band(dimension, start, min(start + size, rows))}
        for kernel in reversed(kernels):
            dag, band = kernel.workload.dag, bands.get(kernel.outputs[0])
            needs = needed_bands(dag, band) if band else {}
            if band is None or needs[dag.outputs[0]] is None or dag.outputs[0].storage.blocked == band.dimension:
                return []
            for name, tensor in zip(kernel.inputs, dag.inputs, strict=True):
                read = needs[tensor]
                bands[name] = read and read.joined(bands.get(name, read))
        patches.append(bands)
    return patches if len(patches) == count else []


def _estimated(graph: KernelGraph, depth: int, count: int, later_peak: int) -> Patching | None:
    early, whole = graph.kernels[:depth], _sizes(graph)
    patches, (result,) = _patches(early, count), early[-1].outputs
    peak, work = later_peak, -sum(kernel.workload.dag.flops for kernel in early) * 1.0
    for bands in patches:
        sizes = dict(whole, **{result: 0})
        for kernel in early:
            dag, (name,) = kernel.workload.dag, kernel.outputs
            band = bands[name]
            share = band.rows / dag.outputs[0].shape[band.dimension] if band else 1.0
            sizes[name], work = int(sizes[name] * share), work + share * dag.flops
        peak = max(peak, whole[result] + max(_peaks(graph, early, sizes)))
    total = sum(kernel.workload.dag.flops for kernel in graph.kernels)
    return Patching(depth, count, peak, max(work, 0) / max(total, 1)) if patches else None


def _sizes(graph: KernelGraph) -> dict[str, int]:
    """The bytes that each kernel's results take in the workspace."""
    callers = {graph.views.get(name, name) for name in graph.graph.results}
    return {x: 0 if x in callers else graph.graph.values[x].bytes for kernel in graph.kernels for x in kernel.outputs}


def _peaks(graph: KernelGraph, kernels: Sequence[Kernel], sizes: Mapping[str, int]) -> list[int]:
    """The bytes that are live while each kernel runs."""
    reads = [{graph.views.get(name, name) for name in kernel.inputs} & sizes.keys() for kernel in kernels]
    last_read = {name: number for number, names in enumerate(reads) for name in names}
    live, peaks = 0, []
    for number, kernel in enumerate(kernels):
        written = sum(sizes[name] for name in kernel.outputs)
        dying = [sizes[name] for name in reads[number] if last_read[name] == number]
        peaks.append(live + written - min(written, max(dying, default=0)))
        live += written - sum(dying)
    return peaks
