"""Checks a compiled model against ONNX Runtime or LiteRT, and finds the first node that differs.

The kernels under test are the very ones that an export would hold: they are linked a second time, with what each one
writes kept as an output. Fusion and schedules stay as they are, so a fault in either cannot hide.
The other runtime rounds too, so a small difference is put to the model in float64.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from tilewright.api.arrays import sizes_of
from tilewright.api.draws import reference_with_draws
from tilewright.api.options import Source
from tilewright.api.running import PastBound, Runner, run_once, runner_of
from tilewright.api.sequences import EXACT_DIVERGENCE, ROUNDED_DIVERGENCE, Divergence, Pair, decoded, repeated
from tilewright.api.streams import Stream
from tilewright.build.contents import Contents
from tilewright.errors import UserError
from tilewright.graph import RANDOM_STATE, Graph, Node, evaluate_values
from tilewright.graph.integers import ROUNDED
from tilewright.graph.trial_sizes import Choice, named, sizes_across, sizes_text, usual_inputs
from tilewright.targets import Target
from tilewright.tensor import Array, DType, Expr, Tensor, at_sizes, operations, size_at
from tilewright.tensor.evaluate import evaluate

QUANTISED_TOLERANCE = 0.1

_NOISE = 1e-6
"""Float differences below this never count, since a result near zero may be the rest of much larger terms."""
_FLOAT32 = 1e-4
_DRIFT = 10
"""Over a series of calls, a state may carry rounding errors on until they are so many tolerances."""
_SMALL = 100
"""Float64 decides a difference of up to so many tolerances."""
_SPREAD = 8
"""Sums in another order leave a float32 result up to so many times as far from float64."""
_ROUNDED_OTHERWISE = ("FULLY_CONNECTED", "LOGISTIC", "TANH", "SOFTMAX")
"""Integer operators that LiteRT rounds differently from TFLite Micro, which Tilewright follows."""


@dataclass(frozen=True)
class Difference:
    node: str
    op_type: str
    tensor: str
    error: float
    """The largest difference, as a share of the reference's largest magnitude. Infinite for a wrong NaN or shape."""
    agrees: bool
    float64_error: float | None = None
    """The same from the model in float64, if that was asked to decide."""
    reference_float64_error: float | None = None
    """How far the reference itself is from float64."""


@dataclass(frozen=True)
class SizeVerdict:
    """On the outputs at one choice of sizes."""

    sizes: Mapping[str, int]
    error: float | None
    """The largest of any output. None if nothing was compared."""
    agrees: bool
    remark: str = ""


@dataclass(frozen=True)
class Comparison:
    reference: str
    """The runtime's name and version."""
    tolerance: float
    outputs: tuple[Difference, ...]
    nodes: tuple[Difference, ...]
    """Every tensor that both sides hold, in the order of the graph."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """Where the model has ranges, those that `outputs` and `nodes` are of."""
    over_range: tuple[SizeVerdict, ...] = ()
    """If the inputs were made up, each choice of sizes that was tried."""
    divergence: Divergence | None = None
    """Of a decoder's logits."""

    @property
    def agrees(self) -> bool:
        return all(output.agrees for output in self.outputs) and all(row.agrees for row in self.over_range)

    @property
    def first(self) -> Difference | None:
        """Where a model whose outputs differ first goes wrong."""
        agree = all(output.agrees for output in self.outputs)
        return None if agree else next(row for row in (*self.nodes, *self.outputs) if not row.agrees)

    @property
    def verdict(self) -> str:
        if self.divergence:
            others = (x for x in self.outputs if not x.agrees and self.divergence.agrees)
            rest = "".join(f" '{x.tensor}' differs by {x.error:.2g} of its largest value." for x in others)
            return f"{'Agrees with' if self.agrees else 'Differs from'} {self.reference}: {self.divergence}.{rest}"
        if self.first is None and (failed := next((row for row in self.over_range if not row.agrees), None)):
            return f"Differs from {self.reference} with {sizes_text(failed.sizes)}: {failed.remark}"
        compared = [row.error for row in self.over_range if row.error is not None]
        text = self._finding + f" That is with {sizes_text(self.sizes)}." * bool(self.sizes)
        if self.agrees and compared:
            within = f", to within {max(compared):.2g}" * (max(compared) <= self.tolerance)
            text += f" They agree at {len(compared)} sizes across the range{within}."
        return text

    @property
    def _finding(self) -> str:
        worst = max((output.error for output in self.outputs), default=0)
        if (first := self.first) is None:
            beyond = [output for output in self.outputs if output.error > self.tolerance]
            if decided := self._float64_finding:
                return f"Agrees with {self.reference} but for rounding: the outputs differ by {worst:.2g}.{decided}"
            if faint := ", ".join(f"'{output.tensor}'" for output in beyond):
                return (
                    f"Agrees with {self.reference}, but in {faint} only to within {_NOISE:g}, since every value there "
                    "is near zero. Inputs like the model's real ones would tell more."
                )
            return f"Agrees with {self.reference}: the outputs differ by at most {worst:.2g} of their largest value."
        return (
            f"Differs from {self.reference} by {worst:.2g} of the largest output, where {self.tolerance:g} is allowed. "
            f"The first node that differs is '{first.node}' ({first.op_type}), by {first.error:.2g}."
            f"{self._float64_finding}"
        )

    @property
    def _float64_finding(self) -> str:
        decided = [output for output in self.outputs if output.float64_error is not None]
        if (row := max(decided, key=lambda output: (not output.agrees, output.error), default=None)) is None:
            return ""
        return (
            f" In '{row.tensor}', Tilewright is {row.float64_error:.2g} from the model in float64, "
            f"and {self.reference} is {row.reference_float64_error:.2g} from it."
        )


def random_inputs(graph: Graph, seed: int = 0, sizes: Choice | None = None) -> list[Array]:
    """By default at the typical sizes. Integers of 32 bits or more are 0 or 1, which any index or mask may be.

    A decoder's tokens are any of its vocabulary.
    """
    rng, arrays = np.random.default_rng(seed), []
    for value in usual_inputs(graph, sizes or graph.valid_sizes()):
        dtype = value.dtype
        low, high = (0, 1) if dtype.bytes > 2 or dtype.is_float else (int(dtype.lowest), int(dtype.highest))
        drawn = rng.standard_normal(value.shape) if dtype.is_float else rng.integers(low, high + 1, value.shape)
        if (context := graph.context) and context.logits and value.name == context.tokens and dtype.is_integer:
            drawn = rng.integers(
                0, min(graph.values[context.logits].largest_shape[-1], int(dtype.highest)), value.shape
            )
        arrays.append(
            np.asarray(drawn if value.usual is None else np.full(value.shape, value.usual)).astype(dtype.numpy)
        )
    return arrays


def compare(
    source: Source, graph: Graph, contents: Contents, cc: str | None, inputs: Sequence[Array], tolerance: float | None
) -> Comparison:
    """`graph` is the one that was read from `source`, before partitioning."""
    if graph.context:
        with closing(runner_of(contents, cc)) as runner:
            return compare_decoder(source, graph, contents.target, runner, inputs, tolerance)
    run, written = partial(run_once, contents, cc, inputs), partial(_written, contents, cc, inputs)
    found = _compared(source, graph, contents.target, inputs, tolerance, run, written)
    if not source.states or not found.agrees or RANDOM_STATE in graph.values:
        return found
    with closing(runner_of(contents, cc)) as runner:
        later = _over_calls(graph, list(repeated(source, graph, runner, inputs)), _DRIFT * found.tolerance)
    return replace(found, outputs=later)


def compare_decoder(
    source: Source, graph: Graph, target: Target, runner: Runner, inputs: Sequence[Array], tolerance: float | None
) -> Comparison:
    """Over a sequence. The tolerance is the mean KL divergence that is allowed."""
    assert graph.context is not None
    stream, logits, share = Stream(source, graph), graph.context.logits, usual_tolerance(graph, target)
    calls, is_rounded = list(decoded(stream, graph, runner, inputs)), share > _DRIFT * _FLOAT32
    rows = _over_calls(graph, calls, _DRIFT * share if tolerance is None or logits else tolerance)
    if logits is None:
        return Comparison(stream.name, share, rows, ())
    allowed = (ROUNDED_DIVERGENCE if is_rounded else EXACT_DIVERGENCE) if tolerance is None else tolerance
    found = Divergence.of([ours[logits] for ours, _ in calls], [theirs[logits] for _, theirs in calls], allowed)
    is_decisive = is_rounded or tolerance is not None
    rows = tuple(
        replace(x, agrees=found.agrees and (x.agrees or is_decisive)) if x.tensor == logits else x for x in rows
    )
    return Comparison(stream.name, allowed, rows, (), divergence=found)


def _over_calls(graph: Graph, calls: Sequence[Pair], tolerance: float) -> tuple[Difference, ...]:
    """Each output, with all its calls taken together."""
    makers, rows = {name: node for node in graph.nodes for name in node.outputs}, []
    for name in (name for name in graph.outputs if name in calls[0][1]):
        ours, theirs = (np.concatenate([x[side][name].ravel() for x in calls if name in x[0]]) for side in (0, 1))
        rows.append(_difference(makers.get(name), name, ours, theirs, tolerance))
    return tuple(rows)


def compare_over_range(
    source: Source, graph: Graph, contents: Contents, cc: str | None, tolerance: float | None
) -> Comparison:
    """On made-up inputs. Node by node at the typical sizes, or else at the least at which the outputs differ."""
    if not graph.given or graph.context:
        return compare(source, graph, contents, cc, random_inputs(graph), tolerance)
    choices = sizes_across(graph)
    with closing(runner_of(contents, cc)) as runner:
        rows = [_verdict_at(source, graph, contents.target, runner, sizes, tolerance) for sizes in choices]
    compared = [(sizes, row) for sizes, row in zip(choices, rows, strict=True) if row.error is not None]
    shown, _ = min(
        compared, key=lambda x: (x[1].agrees, x[1].agrees and x[0] != graph.valid_sizes()), default=(None, 0)
    )
    found = compare(source, graph, contents, cc, random_inputs(graph, sizes=shown), tolerance)
    return replace(found, over_range=tuple(rows))


def _verdict_at(
    source: Source, graph: Graph, target: Target, runner: Runner, sizes: Choice, tolerance: float | None
) -> SizeVerdict:
    """The library may refuse only what passes a bound, or what the other runtime refuses too."""
    inputs, failure = random_inputs(graph, sizes=sizes), None
    runner.reset()
    try:
        results = runner.run(inputs)
    except UserError as error:
        results, failure = {}, error
    try:
        found = compare_outputs(source, graph, target, inputs, results, tolerance)
    except UserError as error:
        return SizeVerdict(named(sizes), None, True, str(error))
    if failure:
        return SizeVerdict(named(sizes), None, isinstance(failure, PastBound), str(failure))
    return SizeVerdict(named(sizes), max((row.error for row in found.outputs), default=0), found.agrees)


def compare_outputs(
    source: Source,
    graph: Graph,
    target: Target,
    inputs: Sequence[Array],
    results: Mapping[str, Array],
    tolerance: float | None = None,
) -> Comparison:
    """The same verdict on a library's results, for far less work, but with no `nodes`."""
    given, wanted = dict(zip(graph.inputs, inputs, strict=True)), {name: graph.values[name] for name in graph.outputs}
    reference = reference_with_draws(source, graph, given, wanted)
    allowed = usual_tolerance(graph, target) if tolerance is None else tolerance
    makers, theirs = {name: node for node in graph.nodes for name in node.outputs}, reference.tensors
    rows = [
        _difference(makers.get(name), name, results[name], theirs[name], allowed) for name in results if name in theirs
    ]
    if all(row.agrees for row in rows):
        return Comparison(reference.name, allowed, tuple(rows), (), named(sizes_of(graph, inputs)))
    return _compared(source, graph, target, inputs, tolerance, lambda: results, None)


def _compared(
    source: Source,
    graph: Graph,
    target: Target,
    inputs: Sequence[Array],
    tolerance: float | None,
    run: Callable[[], Mapping[str, Array]],
    written: Callable[[], Mapping[str, Array]] | None,
) -> Comparison:
    given = dict(zip(graph.inputs, inputs, strict=True))
    makers = {name: node for node in graph.nodes for name in node.outputs}
    wanted = {name: graph.values[name] for name in (*graph.outputs, *makers)}
    reference = reference_with_draws(source, graph, given, wanted)
    allowed, theirs = usual_tolerance(graph, target) if tolerance is None else tolerance, dict(reference.tensors)
    theirs |= {name: value.kept_of(theirs[name]) for name, value in wanted.items() if name in theirs}

    def differences(actual: Mapping[str, Array]) -> list[Difference]:
        found = []
        for name in filter(theirs.__contains__, actual):
            ours, other = actual[name], theirs[name]
            row = _difference(makers.get(name), name, ours, other, allowed)
            found.append(_decided(row, ours, other, exact[name], allowed) if exact and is_small(row) else row)
        return found

    def is_small(row: Difference) -> bool:
        return not row.agrees and row.error <= _SMALL * allowed and graph.values[row.tensor].dtype is DType.FLOAT32

    results, exact, sizes = run(), dict[str, Array](), sizes_of(graph, inputs)
    if any(map(is_small, differences(results))) and _is_read_alike(graph, given | theirs, sizes, allowed):
        exact = evaluate_values(graph, given, in_float64=True)
    if written is None:
        return Comparison(reference.name, allowed, tuple(differences(results)), (), named(sizes))
    outputs, kept = differences(results), written()
    rows = differences({name: kept[name] for name in makers if name in kept})
    if not all(row.agrees for row in outputs):
        # Values inside a fused kernel are never stored, so the evaluator speaks for them.
        evaluated = evaluate_values(graph, given)
        inner = [name for name, node in makers.items() if name not in kept and node.guard is None]
        rows += differences({name: evaluated[name] for name in inner})
    order = {name: place for place, name in enumerate(makers)}
    nodes = tuple(sorted(rows, key=lambda row: order[row.tensor]))
    return Comparison(reference.name, allowed, tuple(outputs), nodes, named(sizes))


def _is_read_alike(graph: Graph, theirs: Mapping[str, Array], sizes: Choice, tolerance: float) -> bool:
    """Whether each node without a sum makes the reference's result of the reference's inputs.

    The model in float64 is Tilewright's own reading of the file, so it would side with a misreading.
    """
    known = {name: value.data for name, value in graph.values.items() if value.data is not None} | dict(theirs)
    for node in (node for node in graph.nodes if {*node.symbols} <= {*sizes}):
        counts = {n: math.prod(graph.values[n].shape_at(sizes)) for n in (*node.inputs, *node.outputs)}
        held = all(n in known and known[n].size == count for n, count in counts.items())
        if held and node.guard is None and all(isinstance(stage.body, Expr) for stage in node.dag.stages):
            made = evaluate(at_sizes(node.dag, sizes), [known[name] for name in node.inputs])
            results = zip(node.outputs, made, strict=True)
            if not all(_difference(node, name, ours, known[name], tolerance).agrees for name, ours in results):
                return False
    return True


def _decided(row: Difference, ours: Array, theirs: Array, exact: Array, tolerance: float) -> Difference:
    own, other = (_difference(None, row.tensor, array, exact, tolerance) for array in (ours, theirs))
    agrees = own.agrees or own.error <= _SPREAD * other.error < np.inf
    return replace(row, agrees=agrees, float64_error=own.error, reference_float64_error=other.error)


def _written(contents: Contents, cc: str | None, inputs: Sequence[Array]) -> dict[str, Array]:
    """What each kernel that always runs has written, in its logical layout."""
    (fused,) = contents.graphs
    kernels = [kernel for kernel in fused.kernels if kernel.guard is None]
    tensors = {n: t for k in kernels for n, t in zip(k.outputs, k.workload.dag.outputs, strict=True)}
    if not tensors:
        return {}
    stored, values, written = run_once(contents.with_outputs(tensors), cc, inputs), fused.graph.values, {}
    for kernel in kernels:
        held = zip(kernel.inputs, kernel.workload.dag.inputs, strict=True)
        own = {tensor.symbol: stored[name].item() for name, tensor in held if tensor.symbol}
        for name in kernel.outputs:
            shape = tuple(size_at(extent, own) for extent in tensors[name].shape)
            logical = tensors[name].storage.restore(stored[name].ravel()[: math.prod(shape)], shape)
            written[name] = logical if values[name].varies else logical.reshape(values[name].shape)
    return written


def usual_tolerance(graph: Graph, target: Target) -> float:
    dtypes = {value.dtype for value in graph.values.values() if value.data is None}
    is_fixed = any(ROUNDED in node.attributes for node in graph.nodes)
    rounds_otherwise = is_fixed or any(node.op_type in _ROUNDED_OTHERWISE for node in graph.nodes)
    if not any(dtype.is_float for dtype in dtypes) and not rounds_otherwise:
        return 0.0
    if is_fixed or any(tensor.dtype.is_integer and tensor.dtype.bytes <= 2 for tensor in _rounded(graph)):
        return QUANTISED_TOLERANCE
    if DType.BFLOAT16 in dtypes or target.precision != "float32":
        return 0.05
    return 0.01 if DType.FLOAT16 in dtypes else _FLOAT32


def _rounded(graph: Graph) -> list[Tensor]:
    """Stages that may have been rounded to a whole step, on which two correct runtimes can disagree."""
    return [stage for node in graph.nodes for stage in node.dag.stages if operations(stage)]


def _difference(node: Node | None, name: str, actual: Array, expected: Array, tolerance: float) -> Difference:
    error, agrees = np.inf, False
    if expected.dtype == np.float16:  # between nodes both hold float32, but the reference shows it rounded
        with np.errstate(over="ignore"):
            actual = actual.astype(np.float16)
    if actual.size == expected.size:
        ours, theirs = actual.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
        finite = np.isfinite(ours) & np.isfinite(theirs)
        if np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
            gap, largest = (float(np.abs(x).max(initial=0)) for x in (ours[finite] - theirs[finite], theirs[finite]))
            error = gap / (largest or 1)
            agrees = gap <= (max(tolerance * largest, _NOISE) if _is_measure(actual) else 0)
    return Difference(node.name if node else name, node.op_type if node else "Output", name, error, agrees)


def _is_measure(array: Array) -> bool:
    """Floats and quantised values may be near; indices, counts and truths are right or wrong."""
    dtype = DType.of(array)
    return dtype.is_float or (dtype.is_integer and dtype.bytes <= 2)
