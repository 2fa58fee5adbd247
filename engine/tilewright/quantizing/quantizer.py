"""How a float model becomes a quantised one, from top to bottom."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real

import numpy as np
from onnx import ModelProto

from tilewright.errors import UserError
from tilewright.importers.onnx.structure import every_node, subgraphs
from tilewright.quantizing.accuracy import Accuracy, after_selection, compared, default_budget, judged_tensors, spreads
from tilewright.quantizing.budget import Option, Stop, estimates, fitted
from tilewright.quantizing.calibrating import CLIPPING_COSTS, Calibration, spread_over
from tilewright.quantizing.layers import PRODUCTS, Layer, Level, with_layers
from tilewright.quantizing.network import Network
from tilewright.quantizing.observing import Report, observe, tensors_over
from tilewright.quantizing.parts import small_parts, with_parts
from tilewright.quantizing.placing import Style
from tilewright.quantizing.preparing import finished, half_ports, prepared
from tilewright.quantizing.results import PRECISIONS, CurvePoint, Figures, LayerChoice, Quantization
from tilewright.quantizing.runtime import Runner
from tilewright.quantizing.samples import Samples
from tilewright.quantizing.smoothing import smoothed
from tilewright.quantizing.writing import Written
from tilewright.targets import Target
from tilewright.tensor import Shape

LEAST_SAMPLES, ENOUGH_SAMPLES = 4, 16
_SMOOTHING_SAMPLES, _CONFIRMING_SAMPLES = 64, 24
_HELD_OUT, _HELD_OUT_WORK, _HELD_OUT_BYTES = (8, 256), 2e11, 16 << 20
_PROBES, _PROBE_WORK, _PROBE_BYTES = (2, 32), 1e12, 64 << 20
"""The least and the most samples for a job, and the operations and memory that it may take beyond the least."""
_FULL_WEIGHTS_TIME = 1.5
"""Over that of narrow ones."""
_LEAST_GAIN = 0.05
"""Of a layer's time. One that gains nothing itself still spares its neighbours wider tensors."""
_WORTH_OF_SIZE = 0.1
"""All of a model's bytes weigh as much as this share of its time."""


@dataclass(frozen=True)
class Timing:
    """A model's time on the target."""

    total: float
    by_node: Mapping[str, float]
    """Each kernel's time is shared among its nodes by their arithmetic."""
    unit: str
    measured: bool
    work: float
    """Its operations."""


Timer = Callable[[ModelProto, Report], Timing]


class Quantizer:
    """Making one calibrates the model and probes its layers. Each choice after that is quick."""

    def __init__(
        self,
        model: ModelProto,
        numbers: Mapping[str, int],
        samples: Samples,
        target: Target,
        timer: Timer,
        report: Report,
    ) -> None:
        """`numbers` are those of the model's nodes in its file."""
        samples.require(LEAST_SAMPLES, "to calibrate with some and to judge with the others")
        self._target, self._timer, self._style, self._numbers = target, timer, Style.of(target), numbers
        self._halves, self._bytes, self._float = half_ports(model), model.ByteSize(), timer(model, report)
        report("Folding constants", 0, 0)
        plain = prepared(model)
        shapes, late = _float_shapes(plain, samples, report), after_selection(plain)
        network, layers = with_layers(plain, {name: shape for name, shape in shapes.items() if name not in late})
        self._judged, self._left_out = judged_tensors(plain, shapes), _left_in_float(network)
        if late & set(plain.outputs):
            self._left_out.append(
                "the error is that of the scores before they are selected, and later layers stay in float"
            )
        if not layers:
            where = "".join(f" ({remark})" for remark in self._left_out)
            raise UserError(f"it has no float32 convolution or matrix product to quantise{where}; use it as it is")
        calibrating, self._held_out = self._split(plain, samples, report)
        expected = list(tensors_over(plain, self._judged, self._held_out, report, "Running the float model"))
        self._with_parts = partial(
            with_parts, parts=small_parts(plain, _float_shapes(plain, self._held_out, report), expected)
        )
        self._expected = list(map(self._with_parts, expected))
        self._calibrating, self._confirming = len(calibrating), spread_over(calibrating, _CONFIRMING_SAMPLES)
        self._plain, self._confirmed = plain, dict[tuple[Level, ...], float]()

        observed = observe(network, layers, (), spread_over(calibrating, _SMOOTHING_SAMPLES), report, fully=False)
        network, self._layers = smoothed(network, layers, observed, adding_nodes=not self._style.everywhere)
        shapes = _float_shapes(network, samples, report)
        self._calibration = Calibration(network, self._layers, set(shapes), self._style, calibrating, report)
        others = [self._calibration.with_clipping_cost(cost, report) for cost in CLIPPING_COSTS[1:]]
        fastest = self._all_at(Level.NARROW)
        trials = [(self._measured(own, fastest, report), own) for own in (self._calibration, *others)]
        accuracy, self._calibration = min(trials, key=lambda trial: trial[0].bound)
        self._accuracies = {tuple(fastest.values()): accuracy}
        self._timings: dict[tuple[Level, ...], Timing] = {}
        self._errors = self._probed(shapes, calibrating, report)

    def choose(
        self, max_error: float | None, pins: Mapping[str, str], report: Report
    ) -> tuple[Quantization, ModelProto]:
        """The fastest model that fits the budget, with the pinned layers at their precisions."""
        check_choice(max_error, pins)
        for name in pins.keys() - self._errors.keys():
            known = ", ".join(f"'{name}'" for name in list(self._errors)[:3])
            raise UserError(f"there is no layer '{name}' to pin; layers go by their nodes' names, such as {known}")
        budget = default_budget(self._expected) if max_error is None else float(max_error)

        def options(*, wide: bool) -> dict[str, list[Option]]:
            return {layer.name: self._options(layer, pins.get(layer.name), wide, report) for layer in self._layers}

        fastest = {name: own[0].level for name, own in options(wide=False).items()}
        stops, place = fitted(
            options(wide=self._style.everywhere or self._bound(fastest, budget, report) > budget),
            lambda stop: self._bound(stop.levels, budget, report),
            budget,
            floats_last=self._style.integer_ports,
        )
        levels = stops[place].levels
        accuracy, timing, written = (
            self._accuracy(levels, report),
            self._timing(levels, report),
            Written(self._calibration, levels),
        )
        model, is_float = finished(written.with_ports(), self._halves), set(levels.values()) == {Level.FLOAT}
        result = Quantization(
            target=self._target.name,
            error=accuracy.error,
            largest_error=accuracy.largest,
            top1_agreement=accuracy.top1,
            max_error=budget,
            within_budget=accuracy.error <= budget or (is_float and not written.ports),
            calibration_samples=self._calibrating,
            held_out_samples=len(self._held_out),
            before=Figures(self._bytes, self._float.total, self._float.measured),
            after=Figures(model.ByteSize(), timing.total, timing.measured),
            unit=timing.unit,
            layers=tuple(self._choice(layer, levels[layer.name], layer.name in pins, report) for layer in self._layers),
            curve=self._curve(stops, place, timing.total),
            integer_ports=tuple(written.ports),
            warnings=(),
        )
        return replace(result, warnings=tuple(self._warnings(result, accuracy))), model

    def _split(self, network: Network, samples: Samples, report: Report) -> tuple[Samples, Samples]:
        """Those that calibrate, and those that judge."""
        outputs = next(tensors_over(network, self._judged, samples, report, "Running the float model"))
        size = sum(getattr(output, "nbytes", 0) for output in outputs.values())
        count = min(
            len(samples) // 4, _affordable(_HELD_OUT, _HELD_OUT_WORK / self._work, _HELD_OUT_BYTES / (size or 1))
        )
        order = np.random.default_rng(0).permutation(len(samples)).tolist()
        return samples.subset(sorted(order[count:])), samples.subset(sorted(order[:count]))

    @property
    def _work(self) -> float:
        return max(self._float.work, 1)

    def _probed(self, shapes: Mapping[str, Shape], samples: Samples, report: Report) -> dict[str, float]:
        """Each layer's error, when it alone is rounded. What comes before it is computed only once.

        Half of the probes are the held-out samples that suffer most, since only new data shows a range to be too small.
        """
        network, errors = self._calibration.network, {}
        kept = {x for layer in self._layers for x in layer.operands} | {
            x for x in shapes if len(network.readers[x]) > 1
        }
        names = list(dict.fromkeys([*network.inputs, *self._judged, *(x for x in shapes if x in kept)]))
        size = sum(4 * math.prod(shapes.get(name, ())) for name in names)
        count = _affordable(_PROBES, _PROBE_WORK / (self._work * len(self._layers)), _PROBE_BYTES / size)
        worst = sorted(self._accuracy(self._all_at(Level.NARROW), report).worst_first[: count // 2])
        chosen = self._held_out.subset(worst), spread_over(samples, count - len(worst))
        probes = [x for some in chosen for x in tensors_over(network, names, some, report, "Running the float model")]
        expected = [self._with_parts({name: probe[name] for name in self._judged}) for probe in probes]
        for number, layer in enumerate(self._layers):
            report("Probing layers", number, len(self._layers))
            levels = {x.name: Level.FLOAT for x in self._layers} | {layer.name: self._first_level(layer)}
            written = Written(self._calibration, levels, whole=False)
            changed = written.rounded_tensors | set(self._judged)
            run = Runner(written.network.part(self._judged, {x: probes[0][x] for x in names if x not in changed}))
            errors[layer.name] = compared(map(self._with_parts, map(run, probes)), expected).error
        return errors

    def _first_level(self, layer: Layer) -> Level:
        if not (self._style.narrow_weights and layer.bias and layer.op_type != "ConvTranspose"):
            return Level.INT8
        is_depthwise = layer.groups > 1 and self._calibration.network.constants[str(layer.weights)].shape[1] < 4
        return Level.INT8 if is_depthwise else Level.NARROW

    def _is_offered(self, layer: Layer) -> bool:
        """Attention's own products gain little on a CPU with wide vectors, and lose much."""
        has_constant = any(name in self._calibration.network.constants for name in layer.operands)
        return bool(layer.weights) or has_constant or not self._target.backend.wide_vectors

    def _all_at(self, level: Level) -> dict[str, Level]:
        return {x.name: max(level, self._first_level(x)) if self._is_offered(x) else Level.FLOAT for x in self._layers}

    def _times(self, layer: Layer, report: Report) -> tuple[float, float]:
        """At its first level, and in float."""
        fast = self._timing(self._all_at(Level.NARROW), report).by_node.get(layer.name, 0.0)
        return fast, self._float.by_node.get(layer.name, fast)

    def _options(self, layer: Layer, pin: str | None, wide: bool, report: Report) -> list[Option]:
        first, (fast, slow) = self._first_level(layer), self._times(layer, report)
        slow = max(slow, fast * (1 + _LEAST_GAIN))
        times = {Level.INT8: min(fast * _FULL_WEIGHTS_TIME, (fast + slow) / 2), first: fast, Level.FLOAT: slow}
        if (wide and not layer.is_table) or pin == "int16":
            own = self._timing(self._all_at(Level.INT16), report).by_node.get(layer.name, slow)
            times[Level.INT16] = max(own, times[Level.INT8] * (1 + _LEAST_GAIN))
        allowed = [pin] if pin else PRECISIONS if self._is_offered(layer) else ["float"]
        shares, weights = (
            self._calibration.noise_shares(layer, first),
            self._calibration.network.constants.get(str(layer.weights)),
        )
        size = _WORTH_OF_SIZE * self._float.total * (0 if weights is None else weights.nbytes) / self._bytes
        return [
            Option(level, self._errors[layer.name] ** 2 * shares[level], time, time + size * (level is Level.FLOAT))
            for level, time in sorted(times.items())
            if level.precision in allowed
        ]

    def _accuracy(self, levels: Mapping[str, Level], report: Report) -> Accuracy:
        if (key := tuple(levels.values())) not in self._accuracies:
            self._accuracies[key] = self._measured(self._calibration, levels, report)
        return self._accuracies[key]

    def _bound(self, levels: Mapping[str, Level], budget: float, report: Report) -> float:
        """A few held-out samples may all be easy ones, so a model that fits must do so on those that calibrated it."""
        bound, key = self._accuracy(levels, report).bound, tuple(levels.values())
        if bound > budget or len(self._held_out) >= _CONFIRMING_SAMPLES:
            return bound
        if key not in self._confirmed:
            found, expected = (
                map(self._with_parts, tensors_over(x, self._judged, self._confirming, report, "Measuring the error"))
                for x in (Written(self._calibration, levels).network, self._plain)
            )
            self._confirmed[key] = compared(found, expected).error
        return max(bound, self._confirmed[key])

    def _measured(self, calibration: Calibration, levels: Mapping[str, Level], report: Report) -> Accuracy:
        network = Written(calibration, levels).network
        found = tensors_over(network, self._judged, self._held_out, report, "Measuring the error")
        return compared(map(self._with_parts, found), self._expected)

    def _timing(self, levels: Mapping[str, Level], report: Report) -> Timing:
        if (key := tuple(levels.values())) not in self._timings:
            model = finished(Written(self._calibration, levels).with_ports(), self._halves)
            self._timings[key] = self._timer(model, report)
        return self._timings[key]

    def _choice(self, layer: Layer, level: Level, pinned: bool, report: Report) -> LayerChoice:
        (fast, slow), bits = self._times(layer, report), (7, 8, 8, 32)[level] if layer.weights else None
        name, gain = layer.name, (slow - fast) * self._is_offered(layer)
        return LayerChoice(
            name, layer.op_type, self._numbers.get(name), level.precision, bits, self._errors[name], gain, pinned
        )

    def _curve(self, stops: Sequence[Stop], place: int, time: float) -> tuple[CurvePoint, ...]:
        """Its times pass through that of the chosen model."""
        keys = [tuple(stop.levels.values()) for stop in stops]
        known = {k: self._accuracies[key].error for k, key in enumerate(keys) if key in self._accuracies}
        factor = time / stops[place].time if stops[place].time else 0.0
        times = [
            min(x.time * factor, time) if k < place else time + x.time - stops[place].time for k, x in enumerate(stops)
        ]
        return tuple(
            CurvePoint(
                times[k], error, k in known, x.changed, x.levels[x.changed].precision if x.changed else None, k == place
            )
            for k, (x, error) in enumerate(zip(stops, estimates(stops, known), strict=True))
        )

    def _warnings(self, result: Quantization, accuracy: Accuracy) -> list[str]:
        found, floats = list(self._left_out), sum(layer.precision == "float" for layer in result.layers)
        if floats == len(result.layers) and not any(map(self._is_offered, self._layers)):
            found.append(f"every layer is left in float, since on {result.target} only those with weights gain by int8")
        elif floats == len(result.layers):
            found.append(f"every layer is left in float, since int8 passes the error budget of {result.max_error:g}")
        elif result.after.time > result.before.time and result.before.measured == result.after.measured:
            found.append(f"on {result.target}, the quantised model is not expected to be faster")
        if floats and self._style.integer_ports:
            found.append(
                f"{floats} of the layers stay in float, which {result.target} computes slowly in software; "
                "a larger --max-error would leave only integers"
            )
        for name, spread in spreads(self._expected).items():
            if accuracy.errors[name] > spread:
                found.append(
                    f"the error of '{name}' is {accuracy.errors[name]:.2g}, and it differs by only {spread:.2g} "
                    f"between samples; if those differences matter, give --max-error {spread / 2:.1g}"
                )
        if (count := result.calibration_samples + result.held_out_samples) < ENOUGH_SAMPLES:
            found.append(f"{count} samples say little about other data; give {ENOUGH_SAMPLES} or more")
        return found


def check_choice(max_error: float | None, pins: Mapping[str, str]) -> None:
    if max_error is not None and not (isinstance(max_error, Real) and 0 <= max_error < math.inf):
        raise UserError(f"the error budget is a share of the outputs' size, such as 0.05, and not {max_error!r}")
    for name, precision in pins.items():
        if precision not in PRECISIONS:
            raise UserError(f"layer '{name}' cannot be pinned to '{precision}'; give {', '.join(PRECISIONS)}")


def _affordable(bounds: tuple[int, int], *limits: float) -> int:
    return max(bounds[0], int(min(bounds[1], *limits)))


def _float_shapes(network: Network, samples: Samples, report: Report) -> dict[str, Shape]:
    """Of the float32 tensors that depend on the inputs' values, on the first sample."""
    varying = network.downstream(network.inputs)
    names = [name for name in (*network.inputs, *network.producers) if name in varying]
    tensors = next(tensors_over(network, names, samples, report, "Running the float model"))
    return {name: x.shape for name, x in tensors.items() if isinstance(x, np.ndarray) and x.dtype == np.float32}


def _left_in_float(network: Network) -> list[str]:
    inner = [x for node in network.nodes for graph in subgraphs(node) for x in every_node(graph)]
    found = ["layers inside branches and loops stay in float"] * any(x.op_type in PRODUCTS for x in inner)
    kinds = {x.op_type for x in (*network.nodes, *inner)} & {"LSTM", "GRU", "RNN", "Einsum", "Attention"}
    return found + [f"{kind} nodes stay in float" for kind in sorted(kinds)]
