"""What a model's entry function does, as steps that read and write data which have no addresses yet."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from tilewright.codegen.kernel import LoweredKernel
from tilewright.errors import UserError
from tilewright.graph import Kernel, KernelGraph, Value, initial_name
from tilewright.lowering.packing import Packing
from tilewright.memory.copies import Run, copied_runs
from tilewright.tensor import Dag, Workload
from tilewright.variants.variant import variant

Kind = Literal["input", "output", "activation", "scratch", "constant", "state"]


@dataclass(frozen=True)
class Constant:
    """It says how it is made, so that planning needs none of its bytes. Equal ones have the same bytes."""

    sources: tuple[str, ...]
    """The digests of the model's own constants that it is made from."""
    bytes: int
    recipe: str | None = None
    """The text of the workload that computes it from them. Without one, it is its only source."""
    packing: Packing | None = None


def constants_of(kernel: LoweredKernel, digests: Sequence[str]) -> list[Constant]:
    """Its constant arguments, from the digests of its workload's constant inputs."""
    return [replace(made, sources=tuple(digests[n] for n in inputs)) for inputs, made in _recipes(kernel)]


@functools.lru_cache(maxsize=256)
def _recipes(kernel: LoweredKernel) -> list[tuple[list[int], Constant]]:
    parts = variant(kernel.workload, kernel.variant).parts
    prepared = [(part.preparation.inputs, tensor) for part in parts for tensor in part.preparation.outputs]
    buffers, found = [buffer for buffer in kernel.function.parameters if buffer.role == "constant"], []
    for blob, buffer in zip(kernel.blobs, buffers, strict=True):
        given, tensor = prepared[blob.source]
        inputs = tuple(x for x in given if x is tensor or Dag(given, (tensor,)).consumers.get(x))
        recipe = None if tensor in given else Workload.of(Dag(inputs, (tensor,))).text
        packing = blob.packing and blob.packing.simplified(tensor.size)
        found.append(([given.index(x) for x in inputs], Constant((), buffer.bytes, recipe, packing)))
    return found


@dataclass(frozen=True, eq=False)
class LoweredModel:
    """`kernels` may be incomplete: a missing one has no scratch and unpacked constants."""

    name: str
    graph: KernelGraph
    kernels: Mapping[Workload, LoweredKernel]
    versions: tuple["LoweredModel", ...] = ()
    """The same model for each of the target's further versions."""
    faulty: tuple[str, ...] = ()
    """The hashes of workloads whose kernels have failed. A constant that one of them would make is stored."""


@dataclass(frozen=True, eq=False)
class Datum:
    """Some bytes with a name. Those of kind "input" and "output" are the caller's."""

    name: str
    kind: Kind
    bytes: int
    constant: Constant | None = field(default=None, repr=False)


@dataclass(frozen=True, eq=False)
class Step:
    """A call of a kernel, whose arguments are `reads`, `writes` and `scratch`; or, with no kernel, one copy."""

    name: str
    reads: tuple[Datum, ...]
    writes: tuple[Datum, ...]
    scratch: Datum | None = None
    guard: Datum | None = None
    kernel: Kernel | None = None
    built: LoweredKernel | None = None
    nodes: tuple[str, ...] = ()
    varying: Value | None = None
    """The input or output that is copied, if its size varies. The step then reads the caller's sizes too, if any."""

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

    def __init__(self) -> None:
        self._data: dict[Constant, Datum] = {}
        self.names: dict[Datum, dict[str, None]] = {}

    def intern(self, name: str, constant: Constant) -> Datum:
        datum = self._data.setdefault(constant, Datum(name, "constant", constant.bytes, constant))
        self.names.setdefault(datum, {})[name] = None
        return datum


class Program:
    """Of a model's outline. `pooled` names the values that the user has pinned to a pool, which inputs and outputs
    otherwise never are in.

    With `as_views`, slices and concatenations of whole runs become views, and their kernels are left out. Its
    `versions` work on the same `states`.
    """

    def __init__(
        self,
        model: LoweredModel,
        threads: int,
        constants: Constants,
        pooled: Collection[str],
        *,
        as_views: bool,
        states: tuple[Datum, ...] = (),
    ) -> None:
        self.model, self._threads, self._constants, self._pooled = model, threads, constants, pooled
        graph = model.graph.graph
        self.values = graph.values
        self.steps: list[Step] = []
        self.reset: list[Step] = []
        self.views = Nesting()
        self.inputs = tuple(Datum(name, "input", graph.values[name].bytes) for name in graph.arguments)
        self.outputs = tuple(Datum(name, "output", graph.values[name].bytes) for name in graph.results)
        self.states: tuple[Datum, ...] = states or tuple(
            Datum(s.current, "state", graph.values[s.current].bytes) for s in graph.states
        )
        self.pooled: dict[Datum, Datum] = {}
        """For each input or output that has a place in a pool, the datum there."""
        self._data = {datum.name: datum for datum in (*self.inputs, *self.states)}
        self._take_inputs()
        for kernel in model.graph.kernels:
            if not (as_views and self._replace_by_views(kernel)):
                self._call(kernel)
        self._give_outputs()
        self._update_states()
        if model.versions and self.pooled:
            raise UserError(
                f"'{next(iter(self.pooled)).name}' cannot be pinned to a pool in a library for several CPUs, since "
                "each version would put it elsewhere; unpin it, or export for one CPU"
            )
        self.versions = [
            Program(version, threads, constants, pooled, as_views=as_views, states=self.states)
            for version in model.versions
        ]

    @property
    def constants(self) -> set[Datum]:
        """The outermost ones that it reads."""
        roots = (self.views.root(datum) for step in (*self.steps, *self.reset) for datum in step.touched)
        return {root for root in roots if root.constant}

    def _value(self, name: str) -> Datum:
        if name not in self._data:
            value, source = self.values[name], self.model.graph.views.get(name)
            if source is None and value.digest:
                self._data[name] = self._constants.intern(name, self._as_given(name))
            else:
                self._data[name] = Datum(name, "activation", value.bytes)
            if source is not None:
                self.views.put(self._data[name], self._value(source))
        return self._data[name]

    def _as_given(self, name: str) -> Constant:
        """A constant value, or a view of one."""
        value = self.values[name]
        return Constant((value.digest,), value.bytes) if value.digest else self._as_given(self.model.graph.views[name])

    def _copy(self, source: Datum, destination: Datum, kernel: Kernel | None = None) -> None:
        if destination.bytes:
            name, nodes = (kernel.name, kernel.nodes) if kernel else (f"copy to {destination.name}", ())
            self.steps.append(Step(name, (source,), (destination,), guard=self._guard(kernel), nodes=nodes))

    def _pass(self, source: Datum, destination: Datum, value: Value) -> None:
        """A copy from or to the caller, who may own only as many bytes as this call's sizes need."""
        if not value.varies:
            self._copy(source, destination)
        elif destination.bytes:
            reads = (source, *self.inputs[len(self.model.graph.graph.inputs) :])
            self.steps.append(Step(f"copy to {destination.name}", reads, (destination,), varying=value))

    def _guard(self, kernel: Kernel | None) -> Datum | None:
        return None if kernel is None or kernel.guard is None else self._value(kernel.guard)

    def _take_inputs(self) -> None:
        for given in self.inputs:
            if given.name in self._pooled:
                self._data[given.name] = self.pooled[given] = Datum(given.name, "activation", given.bytes)
                self._pass(given, self.pooled[given], self.values[given.name])

    def _call(self, kernel: Kernel) -> None:
        built = self.model.kernels.get(kernel.workload)
        pairs = list(zip(kernel.inputs, kernel.workload.dag.inputs, strict=True))
        reads = [self._value(name) for name, tensor in pairs if not tensor.constant]
        named = [(name, self._as_given(name)) for name, tensor in pairs if tensor.constant]
        if built:
            made = constants_of(built, [given.sources[0] for _, given in named])
            named = [(f"{kernel.name}:constant{n}", constant) for n, constant in enumerate(made)]
        reads += [self._constants.intern(name, constant) for name, constant in named]
        size = built.function.scratch_for(self._threads) if built else 0
        writes = tuple(map(self._value, kernel.outputs))
        if kernel.overwrites:
            self.views.put(writes[0], self._value(kernel.overwrites))
        scratch = Datum(f"{kernel.name}:scratch", "scratch", size)
        self.steps.append(
            Step(kernel.name, tuple(reads), writes, scratch, self._guard(kernel), kernel, built, kernel.nodes)
        )

    def _replace_by_views(self, kernel: Kernel) -> bool:
        runs = copied_runs(kernel.workload)
        if not runs or any(self.values[name].digest for name in kernel.inputs):
            return False
        built = self.model.kernels.get(kernel.workload)
        if built and any(n % built.function.alignment for run in runs for n in (run.offset, run.source_offset)):
            return False
        if built and built.function.launches and kernel.guard:
            return False  # on a GPU, only kernels heed a guard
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
            self._pass(value, wanted, self.values[wanted.name])
            if wanted.name in self._pooled and self.views.root(value).kind == "activation":
                self.pooled[wanted] = value

    def _update_states(self) -> None:
        """A state's next value may be another's present one, so those are set aside before any is replaced."""
        updates = []
        for state, datum in zip(self.model.graph.graph.states, self.states, strict=True):
            if state.axis is not None:
                continue
            first = self._value(initial_name(state))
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


def by_version(programs: Sequence[Program]) -> list[tuple[Program, ...]]:
    """A library's programs, and then those of each further version."""
    return [tuple(programs), *zip(*(program.versions for program in programs), strict=True)]


def in_all_versions(programs: Sequence[Program]) -> list[Program]:
    return [program for version in by_version(programs) for program in version]
