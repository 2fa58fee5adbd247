"""Quantising a model's file for a machine. Every call blocks, and a `report` that raises cancels it."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import MappingProxyType

from onnx import ModelProto

from tilewright.api.examples import model_path
from tilewright.api.options import Machine, Source
from tilewright.api.proposals import USUAL_BOUND
from tilewright.api.samples import GivenSamples, ImageSettings, Samples
from tilewright.api.session import Session, target_of
from tilewright.api.sources import declared_inputs, read_graph
from tilewright.errors import UserError
from tilewright.graph import Graph, SizeWishes
from tilewright.graph.integers import float_causes, floats_text
from tilewright.importers.agreement import read_in_agreement
from tilewright.importers.load import Format, files_beside, model_format
from tilewright.importers.onnx.file import ModelFile, open_model
from tilewright.importers.onnx.reader import onnx_inputs, read_onnx
from tilewright.importers.onnx.structure import every_node
from tilewright.importers.shapes import DeclaredInput, MissingShapes, Shapes, fixed_shapes
from tilewright.planning.adapting import adapted
from tilewright.planning.context import Context
from tilewright.planning.costs import costs_of, latency_of
from tilewright.planning.picks import assemble
from tilewright.planning.pipeline import Report, silent
from tilewright.quantizing.calibrating import spread_over
from tilewright.quantizing.images import NOT_STATED
from tilewright.quantizing.preparing import cut, self_contained
from tilewright.quantizing.quantizer import Quantizer, Timing, check_choice
from tilewright.quantizing.results import CurvePoint, Figures, LayerChoice, Port, Precision, Quantization
from tilewright.quantizing.runtime import require_runtime
from tilewright.tensor import Size
from tilewright.whole_file import whole_file

__all__ = [
    "Calibrated",
    "CurvePoint",
    "Figures",
    "LayerChoice",
    "Port",
    "Precision",
    "Quantization",
    "QuantizedModel",
    "quantize",
    "require_new_file",
]

_NO_PINS: Mapping[str, str] = MappingProxyType({})
_SHAPE_SAMPLES = 9


@dataclass(frozen=True, eq=False)
class QuantizedModel:
    result: Quantization
    source: Source
    _model: ModelProto = field(repr=False)

    def write(self, path: Path) -> None:
        """Refuses a model that is over its budget."""
        require_new_file(path, self.source)
        if not (result := self.result).within_budget:
            cause = (
                "with these pins" if any(layer.pinned for layer in result.layers) else "with integer inputs and outputs"
            )
            raise UserError(
                f"{self.source.path}: {cause}, its least error is {result.error:.2g}, which is over the budget of "
                f"{result.max_error:g}, so nothing was written; accept that with --max-error {result.error * 1.1:.2g}"
            )
        with whole_file(path) as stream:
            stream.write(self._model.SerializeToString())


class Calibrated:
    """A float model that has seen its samples, which takes the time. One thread at a time may use it."""

    def __init__(
        self,
        session: Session,
        source: Source,
        machine: Machine,
        samples: GivenSamples,
        images: ImageSettings = NOT_STATED,
        report: Report = silent,
    ) -> None:
        require_runtime()
        self.source, target = source, target_of(replace(machine, precision="float32"))
        model, numbers, self._remarks = float_model(source)
        inputs = onnx_inputs(ModelFile(model))
        shapes = {name: shape for name, shape in source.shapes.items() if name in {item.name for item in inputs}}
        self.samples = Samples(samples, inputs, images, shapes if source.cut_inputs else source.shapes)
        context = session.context(replace(machine, precision="float32"), source.path.stem, recalling=True)
        wishes = SizeWishes(source.typical, {"": USUAL_BOUND, **source.max_sizes})
        reading = context, _shapes_to_time(inputs, shapes, self.samples), wishes
        timer = partial(_timing, *reading)
        self._graph = partial(_graph_of, *reading) if target.has_soft_floats else None
        with naming(source.path, self.samples.name):
            self._quantizer = Quantizer(model, numbers, self.samples, target, timer, report)

    def choose(
        self, max_error: float | None = None, layers: Mapping[str, str] = _NO_PINS, report: Report = silent
    ) -> QuantizedModel:
        """`layers` pins some, by name, to "int8", "int16" or "float". None is the default budget."""
        with naming(self.source.path, self.samples.name):
            result, model = self._quantizer.choose(max_error, layers, report)
        # Layers that the budget leaves in float have a warning of their own.
        is_whole = all(layer.precision != "float" for layer in result.layers)
        causes = float_causes(self._graph(model)) if self._graph and is_whole else {}
        remarks = (*result.warnings, *self._remarks, *(floats_text(*item) for item in causes.items()))
        return QuantizedModel(replace(result, warnings=remarks), self.source, model)


def quantize(
    path: Path | str,
    samples: GivenSamples,
    output: Path | str,
    *,
    max_error: float | None = None,
    layers: Mapping[str, str] | None = None,
    target: Path | str = "host",
    device: str | None = None,
    threads: int | None = None,
    db: Path | str | None = None,
    shapes: Mapping[str, Sequence[int | range]] | None = None,
    typical: Mapping[str, Sequence[int]] | None = None,
    cut_inputs: Sequence[str] = (),
    cut_outputs: Sequence[str] = (),
    signature: str | None = None,
    resize: str | None = None,
    channels: str | None = None,
    normalize: str | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Quantization:
    """Writes a float model as an int8 one, as `tilewright quantize` does, and returns the report."""
    fixed, usual = ({name: tuple(shape) for name, shape in (given or {}).items()} for given in (shapes, typical))
    source = Source(model_path(path), fixed, tuple(cut_inputs), tuple(cut_outputs), signature=signature)
    source, images = replace(source, typical=usual), ImageSettings(resize, channels, normalize, mean, std)  # type: ignore[arg-type]
    check_choice(max_error, layers or {})
    require_new_file(Path(output), source, Path(samples) if isinstance(samples, str | Path) else None)
    with Session(db, create=False) as session:
        calibrated = Calibrated(session, source, Machine(str(target), device, threads), samples, images)
        quantized = calibrated.choose(max_error, layers or {})
    quantized.write(Path(output))
    for warning in quantized.result.warnings:
        warnings.warn(warning, stacklevel=2)
    return quantized.result


def require_new_file(output: Path, source: Source, samples: Path | None = None) -> None:
    if output.is_dir():
        raise UserError(f"'{output}' is a folder; name the file to write, such as {output / 'model_int8.onnx'}")
    if output.suffix.lower() in (".tflite", ".pt2", ".npz", ".npy", ".tilewright"):
        raise UserError(f"'{output}' would hold an ONNX model; name it {output.with_suffix('.onnx').name}")
    if output.exists() and source.path.is_file():
        read = [source.path, *files_beside(source.path), *filter(None, [samples])]
        if any(file.exists() and output.samefile(file) for file in read):
            raise UserError(f"'{output}' is read to make the quantised model, and would be lost; name another file")


def float_model(source: Source) -> tuple[ModelProto, dict[str, int], list[str]]:
    """The part that was asked for, the number that each node has in its file, and what the user must be told."""
    declared_inputs(source.path, source.signature)
    if model_format(source.path) is Format.TFLITE:
        from tilewright.quantizing.tflite import onnx_of_tflite  # Its bindings take a tenth of a second to load.

        return onnx_of_tflite(source.path, source.shapes, source.cut_inputs, source.cut_outputs, source.signature)
    with naming(source.path):
        if model_format(source.path) is not Format.ONNX:
            raise UserError("only ONNX and TFLite files can be quantised")
        model = self_contained(open_model(source.path))
    numbers = {node.name: number for number, node in enumerate(every_node(model.graph))}
    if source.cut_inputs or source.cut_outputs:
        cut(model, _cut_inputs(source) if source.cut_inputs else onnx_inputs(ModelFile(model)), source.cut_outputs)
    return model, numbers, []


def _cut_inputs(source: Source) -> list[DeclaredInput]:
    graph = read_graph(source)
    return [
        DeclaredInput(x.name, x.dtype, tuple(str(n) if isinstance(n, Size) else n for n in x.shape))
        for x in map(graph.values.__getitem__, graph.inputs)
    ]


def _shapes_to_time(inputs: Sequence[DeclaredInput], given: Shapes, samples: Samples) -> Shapes:
    """Those that were given, or else a middling sample's."""
    try:
        return fixed_shapes(inputs, given)
    except MissingShapes:
        some = spread_over(samples, _SHAPE_SAMPLES)
        return sorted(map(some.shapes_of, range(len(some))), key=lambda shapes: list(shapes.values()))[len(some) // 2]


def _graph_of(context: Context, shapes: Shapes, wishes: SizeWishes, model: ModelProto) -> Graph:
    return adapted(read_in_agreement(partial(read_onnx, ModelFile(model), shapes, (), ()), wishes), context.target)


def _timing(context: Context, shapes: Shapes, wishes: SizeWishes, model: ModelProto, report: Report) -> Timing:
    """Each kernel's time is its record on the device, or else the cost model's."""
    report("Timing the layers", 0, 0)
    graph = _graph_of(context, shapes, wishes, model)
    plan = assemble(context, graph, partial(report, "Timing the layers"))
    names, costs = [node.name for node in every_node(model.graph)], costs_of(context, plan)
    nodes, times = {node.name: node for node in (*graph.nodes, *plan.kernels.graph.nodes)}, dict[str, float]()
    for kernel in plan.kernels.kernels:
        work = Counter[str]()
        for node in (nodes[name] for name in kernel.nodes if name in nodes):
            work[names[node.origin] if node.origin is not None else ""] += node.dag.flops or 1
        for name, own in work.items():
            times[name] = times.get(name, 0.0) + costs[kernel.workload] * own / work.total()
    latency = latency_of(context, plan)
    return Timing(latency.value, times, latency.unit, latency.device is not None, sum(x.dag.flops for x in graph.nodes))


@contextmanager
def naming(path: Path, samples: str | None = None) -> Iterator[None]:
    """Puts the model's path before any fault that is not the samples'."""
    try:
        yield
    except UserError as error:
        if not (samples and str(error).startswith((samples, "sample "))):
            error.args = (f"{path}: {error}",)
        raise
