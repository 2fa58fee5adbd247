"""What a model's entry function does, as steps that read and write data which have no addresses yet."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from tilewright.codegen.kernel import BuiltKernel
from tilewright.codegen.ptx.memory import VECTOR_BYTES
from tilewright.graph.kernels import Kernel, KernelGraph
from tilewright.memory.copies import Run, copied_runs
from tilewright.tensor.dtype import Array
from tilewright.tensor.workload import Workload

Kind = Literal["input", "output", "activation", "scratch", "constant", "state"]

_PACKING_THREADS = 4


@dataclass(frozen=True, eq=False)
class CompiledModel:
    """For planning alone, `kernels` may be incomplete: a missing one has no scratch and unpacked constants."""

    name: str
    graph: KernelGraph
    kernels: Mapping[Workload, BuiltKernel]


@dataclass(frozen=True, eq=False)
class Datum:
    """Some bytes with a name. Those of kind "input" and "output" are the caller's."""

    name: str
    kind: Kind
    bytes: int
    data: Array | None = field(default=None, repr=False)
    """A constant's bytes."""


@dataclass(frozen=True, eq=False)
class Step:
    """A call of a kernel, whose arguments are `reads`, `writes` and `scratch`; or, with no kernel, one copy."""

    name: str
    reads: tuple[Datum, ...]
    writes: tuple[Datum, ...]
    scratch: Datum | None = None
    guard: Datum | None = None
    kernel: Kernel | None = None
    built: BuiltKernel | None = None
    nodes: tuple[str, ...] = ()

    @property
    def arguments(self) -> tuple[Datum, ...]:
        return (*self.reads, *self.writes, *([self.scratch] if self.scratch else []))

    @property
    def touched(self) -> tuple[Datum, ...]:
        return (*self.arguments, *([self.guard] if self.guard else []))


class Nesting:
    """Which data lie inside which others."""

    def __init__(self, parents: Mapping[Datum, tuple[Datum, int]] | None = None) -> None:
        self.parents = dict(parents or {})

    def put(self, inner: Datum, outer: Datum, offset: int = 0) -> None:
        self.parents[inner] = (outer, offset)

    def locate(self, datum: Datum) -> tuple[Datum, int]:
        """The outermost datum, and the offset in it."""
        path, offset = [], 0
        while datum in self.parents:
            path.append((datum, offset))
            datum, step = self.parents[datum]
            offset += step
        for inner, below in path:
            self.parents[inner] = (datum, offset - below)
        return datum, offset

    def root(self, datum: Datum) -> Datum:
        return self.locate(datum)[0]


class Constants:
    """Constants as their kernels want them, each stored once, whichever models and kernels use it."""

    def __init__(self, models: Sequence[CompiledModel]) -> None:
        self._by_digest: dict[bytes, Datum] = {}
        self.names: dict[Datum, dict[str, None]] = {}
        calls = [(model, kernel) for model in models for kernel in model.graph.kernels]
        with ThreadPoolExecutor(_PACKING_THREADS) as threads:
            packed = threads.map(lambda call: [(name, *_digested(x)) for name, x in _blobs(*call)], calls)
            self._arguments = {
                call: [self._intern(*blob) for blob in own] for call, own in zip(calls, packed, strict=True)
            }

    def of(self, model: CompiledModel, kernel: Kernel) -> list[Datum]:
        """The constant arguments of one call."""
        return self._arguments[model, kernel]

    def intern(self, name: str, array: Array) -> Datum:
        return self._intern(name, *_digested(array))

    def _intern(self, name: str, data: Array, digest: bytes) -> Datum:
        datum = self._by_digest.setdefault(digest, Datum(name, "constant", data.size, data))
        self.names.setdefault(datum, {})[name] = None
        return datum


def _data_of(graph: KernelGraph, name: str) -> Array:
    """The elements of a constant value, or of a view of one."""
    value = graph.graph.values[name]
    return value.data if value.data is not None else _data_of(graph, graph.views[name]).reshape(value.shape)


def _blobs(model: CompiledModel, kernel: Kernel) -> list[tuple[str, Array]]:
    pairs = zip(kernel.inputs, kernel.workload.dag.inputs, strict=True)
    arrays = [_data_of(model.graph, name).reshape(tensor.shape) if tensor.constant else None for name, tensor in pairs]
    if built := model.kernels.get(kernel.workload):
        return [(f"{kernel.name}:constant{n}", blob) for n, blob in enumerate(built.constants(arrays))]
    return [(name, array) for name, array in zip(kernel.inputs, arrays, strict=True) if array is not None]


def _digested(array: Array) -> tuple[Array, bytes]:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return data, hashlib.sha256(data.data).digest()


class Program:
    """`pooled` names the values that the user has pinned to a pool, which inputs and outputs otherwise never are in.

    With `as_views`, slices and concatenations of whole runs become views, and their kernels are left out.
    """

    def __init__(
        self, model: CompiledModel, threads: int, constants: Constants, pooled: Collection[str], *, as_views: bool
    ) -> None:
        self.model, self._threads, self._constants, self._pooled = model, threads, constants, pooled
        graph = self._graph = model.graph.graph
        self.steps: list[Step] = []
        self.reset: list[Step] = []
        self.views = Nesting()
        self.inputs = tuple(Datum(name, "input", graph.values[name].bytes) for name in graph.inputs)
        self.outputs = tuple(Datum(name, "output", graph.values[name].bytes) for name in graph.outputs)
        self.states = tuple(Datum(s.current, "state", graph.values[s.current].bytes) for s in graph.states)
        self.pooled: dict[Datum, Datum] = {}
        """For each input or output that has a place in a pool, the datum there."""
        self._values = {datum.name: datum for datum in (*self.inputs, *self.states)}
        self._take_inputs()
        for kernel in model.graph.kernels:
            if not (as_views and self._replace_by_views(kernel)):
                self._call(kernel)
        self._give_outputs()
        self._update_states()

    def _value(self, name: str) -> Datum:
        if name not in self._values:
            value, source = self._graph.values[name], self.model.graph.views.get(name)
            if source is None and value.data is not None:
                self._values[name] = self._constants.intern(name, value.data)
            else:
                self._values[name] = Datum(name, "activation", value.bytes)
            if source is not None:
                self.views.put(self._values[name], self._value(source))
        return self._values[name]

    def _copy(self, source: Datum, destination: Datum, kernel: Kernel | None = None) -> None:
        if destination.bytes:
            name, nodes = (kernel.name, kernel.nodes) if kernel else (f"copy to {destination.name}", ())
            self.steps.append(Step(name, (source,), (destination,), guard=self._guard(kernel), nodes=nodes))

    def _guard(self, kernel: Kernel | None) -> Datum | None:
        return None if kernel is None or kernel.guard is None else self._value(kernel.guard)

    def _take_inputs(self) -> None:
        for given in self.inputs:
            if given.name in self._pooled:
                self._values[given.name] = self.pooled[given] = Datum(given.name, "activation", given.bytes)
                self._copy(given, self.pooled[given])

    def _call(self, kernel: Kernel) -> None:
        built = self.model.kernels.get(kernel.workload)
        pairs = list(zip(kernel.inputs, kernel.workload.dag.inputs, strict=True))
        reads = [
            self._constants.intern(name, tensor.storage.store(_data_of(self.model.graph, name).reshape(tensor.shape)))
            if self._graph.values[name].data is not None
            else self._value(name)
            for name, tensor in pairs
            if not tensor.constant
        ]
        reads += self._constants.of(self.model, kernel)
        size = built.scratch_bytes + self._threads * built.thread_scratch_bytes if built else 0
        writes = tuple(map(self._value, kernel.outputs))
        scratch = Datum(f"{kernel.name}:scratch", "scratch", size)
        self.steps.append(
            Step(kernel.name, tuple(reads), writes, scratch, self._guard(kernel), kernel, built, kernel.nodes)
        )

    def _replace_by_views(self, kernel: Kernel) -> bool:
        runs = copied_runs(kernel.workload)
        if not runs or any(self._graph.values[name].data is not None for name in kernel.inputs):
            return False
        built = self.model.kernels.get(kernel.workload)
        misaligned = any(offset % VECTOR_BYTES for run in runs for offset in (run.offset, run.source_offset))
        if built and built.function.launches and (misaligned or kernel.guard):
            return False  # a GPU loads aligned vectors, and only its kernels heed a guard
        sources, result = [self._value(name) for name in kernel.inputs], self._value(kernel.outputs[0])
        if len(runs) == 1:
            self.views.put(result, sources[runs[0].source], runs[0].source_offset)
            return True
        if not any(self._can_move(sources[run.source], run.bytes) for run in runs):
            return False
        for run in runs:
            self._join(sources[run.source], run, result, kernel)
        return True

    def _join(self, source: Datum, run: Run, result: Datum, kernel: Kernel) -> None:
        """Have one part of a concatenation computed where it belongs, or else copy it there."""
        if self._can_move(source, run.bytes):
            self.views.put(self.views.root(source), result, run.offset)
            return
        part, place = (Datum(datum.name, "activation", run.bytes) for datum in (source, result))
        self.views.put(part, source, run.source_offset)
        self.views.put(place, result, run.offset)
        self._copy(part, place, kernel)

    def _can_move(self, datum: Datum, size: int) -> bool:
        """Whether these bytes are the whole of an activation that can still be given any address."""
        root = self.views.root(datum)
        return root.kind == "activation" and root.bytes == size and not {root.name, datum.name} & {*self._pooled}

    def _give_outputs(self) -> None:
        for wanted in self.outputs:
            value = self._value(wanted.name)
            if self._can_move(value, wanted.bytes):
                self.views.put(self.views.root(value), wanted)
                continue
            self._copy(value, wanted)
            if wanted.name in self._pooled and self.views.root(value).kind == "activation":
                self.pooled[wanted] = value

    def _update_states(self) -> None:
        """A state's next value may be another's present one, so those are set aside before any is replaced."""
        updates = []
        for state, datum in zip(self._graph.states, self.states, strict=True):
            initial = np.broadcast_to(state.initial, self._graph.values[state.current].shape)
            first = self._constants.intern(f"{datum.name}:initial", initial)
            self.reset += [Step(f"reset {datum.name}", (first,), (datum,))] if datum.bytes else []
            source = self._value(state.updated)
            if self.views.root(source) is datum:
                continue
            if self.views.root(source).kind == "state":
                kept = Datum(f"{datum.name}:next", "activation", datum.bytes)
                self._copy(source, kept)
                source = kept
            updates.append((source, datum))
        for source, datum in updates:
            self._copy(source, datum)
