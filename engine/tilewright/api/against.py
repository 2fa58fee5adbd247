"""One model's library beside another's, over many samples: as a quantised model beside the float one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from tilewright.api.arrays import inputs_for
from tilewright.api.comparison import QUANTISED_TOLERANCE, usual_tolerance
from tilewright.api.model import OpenModel
from tilewright.api.options import Machine, Source
from tilewright.api.session import Session
from tilewright.api.sources import declared_inputs, read_graph, signatures_of
from tilewright.errors import UserError
from tilewright.graph import Graph, Value
from tilewright.importers.shapes import DeclaredInput, Extents
from tilewright.planning.pipeline import Report, silent
from tilewright.quantizing.agreement import Agreement, Tally
from tilewright.quantizing.images import NOT_STATED, ImageSettings
from tilewright.quantizing.samples import GivenSamples, Sample, Samples
from tilewright.tensor import Array, DType, Shape


@dataclass(frozen=True)
class Likeness:
    reference: str
    """The other model's file."""
    samples: int
    tolerance: float
    outputs: tuple[Agreement, ...]
    worst_sample: str
    """Where the output with the largest error differs most."""

    @property
    def error(self) -> float:
        return self._worst.error

    @property
    def cosine(self) -> float | None:
        return min((output.cosine for output in self.outputs if output.cosine is not None), default=None)

    @property
    def top1(self) -> float | None:
        return min((output.top1 for output in self.outputs if output.top1 is not None), default=None)

    @property
    def agrees(self) -> bool:
        return self.error <= self.tolerance

    @property
    def verdict(self) -> str:
        count = f"{self.samples:,} sample{'s' * (self.samples != 1)}"
        digits = next((n for n in range(2, 7) if f"{self.error:.{n}g}" != f"{self.tolerance:g}"), 2)
        size = f"the error is {self.error:.{digits}g}, where {self.tolerance:g} is allowed"
        if self.agrees:
            return f"Agrees with {self.reference} on {count}: {size}."
        cause = size if np.isfinite(self.error) else "a NaN or an infinity differs"
        return f"Differs from {self.reference} on {count}: in '{self._worst.name}' {cause}. Worst: {self.worst_sample}."

    @property
    def _worst(self) -> Agreement:
        return _worst(self.outputs)


def _worst(outputs: Sequence[Agreement]) -> Agreement:
    """Beside outputs that are measures, an index does not count: it may change at a tie."""
    return max([output for output in outputs if output.cosine is not None] or outputs, key=lambda x: x.error)


def check_against(
    session: Session,
    source: Source,
    machine: Machine,
    other: Source,
    given: GivenSamples,
    images: ImageSettings = NOT_STATED,
    tolerance: float | None = None,
    report: Report = silent,
) -> Likeness:
    """The other model is the reference, and runs on this computer in its own types. Each sample starts afresh."""
    if source.cut_inputs:
        raise UserError("samples are of a whole model's inputs, so --against does not go with --cut-input")
    if source.signature and source.signature in signatures_of(other.path):
        other = replace(other, signature=source.signature)
    other = replace(other, cut_outputs=source.cut_outputs, max_sizes=source.max_sizes)
    ours, theirs = (declared_inputs(x.path, x.signature) for x in (source, other))
    names = _paired([x.name for x in ours], [x.name for x in theirs], "inputs", other)
    pairs = [(item, next(x for x in theirs if x.name == names[item.name])) for item in ours]
    samples = _samples(given, pairs, source, other, images)
    tallies: dict[str, Tally] = {}
    done, allowed = 0, 0.0
    for indices, graph, reference in _graphs(samples, source, other, names):
        outputs = _paired(graph.outputs, reference.outputs, "outputs", other)
        model = OpenModel(graph, session.context(machine, graph.name, recalling=True), machine, source)
        plain = Machine(threads=machine.threads, cc=machine.cc if machine.target == "host" else None)
        beside = OpenModel(reference, session.context(plain, reference.name), plain, other)
        allowed = max(allowed, _tolerance(model), _tolerance(beside))
        with closing(model.runner(report)) as runner, closing(beside.runner(report)) as rival:
            for index in indices:
                report("Comparing", done, len(samples))
                sample, done = samples[index], done + 1
                try:
                    fed = _fed(sample, graph, reference, names)
                    runner.reset()
                    rival.reset()
                    actual, expected = runner.run(fed[0]), rival.run(fed[1])
                except UserError as error:
                    raise UserError(f"{samples.name_of(index)}: {error}") from error
                for name, twin in outputs.items():
                    found = _real(actual[name], graph.values[name]), _real(expected[twin], reference.values[twin])
                    _require_comparable(name, *found, graph.values[name].varies or reference.values[twin].varies)
                    tallies.setdefault(name, Tally(name)).add(*found, index)
    if not (rows := tuple(tally.agreement for tally in tallies.values())):
        raise UserError(f"{source.path} has no outputs to compare")
    allowed = allowed if tolerance is None else tolerance
    return Likeness(other.path.name, len(samples), allowed, rows, samples.name_of(_worst(rows).worst))


def _paired(ours: Sequence[str], theirs: Sequence[str], what: str, other: Source) -> dict[str, str]:
    """By name where that is possible, and otherwise by position."""
    if len(ours) != len(theirs):
        raise UserError(f"the model has the {what} {list(ours)}, and {other.path} has {list(theirs)}; give its like")
    left = iter(name for name in theirs if name not in ours)
    return {name: name if name in theirs else next(left) for name in ours}


def _samples(
    given: GivenSamples,
    pairs: Sequence[tuple[DeclaredInput, DeclaredInput]],
    source: Source,
    other: Source,
    images: ImageSettings,
) -> Samples:
    """Real numbers. Only if both models take narrow integers may they be the integers that the first one stores."""
    real, stored = [], []
    for item, twin in pairs:
        shapes = item.dimensions or (), twin.dimensions or ()
        if not all(shapes):
            dimensions = twin.dimensions if item.dimensions is None else item.dimensions
        elif len(shapes[0]) != len(shapes[1]) or any(
            type(a) is type(b) is int and a != b for a, b in zip(*shapes, strict=True)
        ):
            raise UserError(f"input '{item.name}' is {item.describe()}, but {twin.describe()} in {other.path}")
        else:
            dimensions = tuple(b if isinstance(b, int) else a for a, b in zip(*shapes, strict=True))
        wide = next((x.dtype for x in (twin, item) if not _is_narrow(x.dtype)), None)
        real.append(DeclaredInput(item.name, wide or DType.FLOAT32, dimensions))
        stored.append(DeclaredInput(item.name, wide or item.dtype, dimensions))
    given = list(given) if isinstance(given, Iterator) else given
    try:
        return Samples(given, real, images, source.shapes)
    except UserError:
        if stored == real:
            raise
        return Samples(given, stored, images, source.shapes)


def _graphs(
    samples: Samples, source: Source, other: Source, names: Mapping[str, str]
) -> Iterator[tuple[Sequence[int], Graph, Graph]]:
    """One pair for the range of the samples' sizes. Models that take no range get a pair for each size."""
    groups: dict[tuple[Shape, ...], list[int]] = defaultdict(list)
    for index in range(len(samples)):
        groups[tuple(samples.shapes_of(index).values())].append(index)

    def read(shapes: Sequence[Extents], first: int) -> tuple[Graph, Graph]:
        sample = samples[first]
        ours = replace(source, shapes=dict(zip(names, shapes, strict=True)), typical={})
        theirs = replace(other, shapes=dict(zip(names.values(), shapes, strict=True)))
        return read_graph(ours, sample), read_graph(theirs, {names[name]: x for name, x in sample.items()})

    if len(groups) > 1:
        try:
            spans = [tuple(map(_span, zip(*shapes, strict=True))) for shapes in zip(*groups, strict=True)]
            whole = read(spans, 0)
        except (UserError, ValueError):
            pass
        else:
            yield range(len(samples)), *whole
            return
    for shapes, indices in groups.items():
        yield indices, *read(shapes, indices[0])


def _span(sizes: Sequence[int]) -> int | range:
    return range(min(sizes), max(sizes) + 1) if len(set(sizes)) > 1 else sizes[0]


def _fed(sample: Sample, graph: Graph, reference: Graph, names: Mapping[str, str]) -> list[list[Array]]:
    real = {name: _real(array, graph.values[name]) for name, array in sample.items()}
    sides = (graph, real), (reference, {names[name]: array for name, array in real.items()})
    return [inputs_for(own, {n: _stored(x, own, n) for n, x in arrays.items()}) for own, arrays in sides]


def _real(array: Array, value: Value) -> Array:
    if value.quantization and array.dtype == value.dtype.numpy:
        return (array.astype(np.float32) - value.quantization.zero_point) * np.float32(value.quantization.scale)
    return array


def _stored(array: Array, graph: Graph, name: str) -> Array:
    dtype, scaling = graph.values[name].dtype, graph.values[name].quantization
    if scaling:
        steps = np.rint(array.astype(np.float32) / np.float32(scaling.scale)) + scaling.zero_point
        return np.asarray(steps.clip(dtype.lowest, dtype.highest), dtype.numpy)
    with np.errstate(all="ignore"):
        stored = array.astype(dtype.numpy)
    if not dtype.is_float and (stored != array).any() and _is_read(graph, name):
        raise UserError(f"input '{name}' is {dtype} with no scale, which cannot hold this data")
    return stored


def _is_read(graph: Graph, name: str) -> bool:
    """An input that nothing reads has no scale to find, and needs none."""
    return name in graph.outputs or any(name in node.inputs for node in graph.nodes)


def _require_comparable(name: str, actual: Array, expected: Array, varies: bool) -> None:
    if not varies and actual.squeeze().shape != expected.squeeze().shape:
        raise UserError(f"output '{name}' has shape {actual.shape}, but {expected.shape} in the other model")
    types = DType.of(actual), DType.of(expected)
    if any(map(_is_narrow, types)) and any(dtype.is_float for dtype in types):
        raise UserError(f"output '{name}' is {types[0]} and {types[1]} in the two models, and no scale relates them")


def _is_narrow(dtype: DType) -> bool:
    return dtype.is_integer and dtype.bytes <= 2


def _tolerance(model: OpenModel) -> float:
    """Integers alone are exact beside the same file, but not beside another model."""
    ends = (model.graph.values[name] for name in (*model.graph.inputs, *model.graph.outputs))
    return QUANTISED_TOLERANCE if any(x.quantization for x in ends) else usual_tolerance(model.graph, model.target)
