"""Test data for a workload, and the outputs that the NumPy evaluator gives for it.

Constants are the model's own, since scales, shifts and tables mean nothing at random. Other inputs are drawn from one
recipe after another, until the outputs are finite and varied enough to show a fault. Harsh cases are made
from that ordinary one, which alone is timed.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilewright.cache import recall, remember
from tilewright.errors import IndexOutOfRange, UserError
from tilewright.measure.harsh import harsh_inputs
from tilewright.tensor import (
    Array,
    Const,
    Dag,
    Evaluation,
    Op,
    Opcode,
    Parts,
    Points,
    Sizes,
    Tensor,
    Workload,
    at_sizes,
    valid_sizes,
    walk,
)
from tilewright.tensor.parts import is_divisible, parts_read, sample_of
from tilewright.tensor.slack import magnitudes

Arrays = Sequence[Array]
Constants = Sequence[Array | None]
"""One entry for each input of a workload: a constant's data in its logical shape, a typical size, or None."""

_HARSH_SAMPLE = 1 << 12
_GOOD_ENOUGH = 1.25
_SECONDS_FOR_RECIPES = 1.0


@dataclass(frozen=True, eq=False)
class Case:
    """Arrays have their logical shapes, but where there are `parts`, `expected` holds only the outputs' parts."""

    workload: Workload
    dag: Dag
    """The workload's, at the sizes among the inputs."""
    inputs: Arrays
    expected: Arrays
    parts: Parts
    scales: Sequence[float]
    """The largest finite magnitude of each output on ordinary inputs."""
    harshness: str = ""
    """What the inputs have that ordinary ones lack."""
    evaluation: list[Evaluation] = field(default_factory=list)
    """That of a harsh case, until its first judging takes it to trace the slack."""

    @property
    def sizes(self) -> Sizes:
        return _sizes_among(self.workload, self.inputs)

    @property
    def constants(self) -> list[Array]:
        return [array for tensor, array in zip(self.workload.dag.inputs, self.inputs, strict=True) if tensor.constant]

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in (*self.inputs, *self.expected))


@dataclass(frozen=True)
class _Recipe:
    floats: tuple[float, float]
    narrow: tuple[float, float]
    """For integers of 8 and 16 bits, as shares of their range."""
    wide: tuple[int, int]


_RECIPES = (
    _Recipe((-1.5, 1.5), (0, 1), (0, 1000)),
    _Recipe((0.05, 0.95), (0, 0.125), (0, 2)),
    _Recipe((1.05, 2), (0.47, 0.53), (-30000, 30000)),
    _Recipe((-0.1, 0.1), (0.5, 0.51), (1, 4)),
    _Recipe((0, 0.01), (0, 0.01), (0, 1)),
)


def make_case(workload: Workload, constants: Constants, most: int | None = None, key: str = "") -> Case:
    """The same case in every process. With a `key` for the cache, only the first computes the reference.

    Of an output with more than the `most` elements, it has a sample.
    """
    sizes = valid_sizes(workload.dag, _sizes_among(workload, constants))
    dag, rng = at_sizes(workload.dag, sizes), np.random.default_rng(0)
    parts = _sample(dag, most) if most and any(tensor.size > most for tensor in dag.outputs) else {}
    given = [None if data is None else _telling(data, rng) for data in _with_sizes(workload, constants, sizes)]
    if found := recall(key) if key else None:
        number, expected = found
        inputs: Arrays = _inputs(dag, given, number)
    else:
        number, inputs, expected = _best_recipe(dag, given, parts)
        if key:
            remember(key, (number, expected))
    return Case(workload, dag, inputs, expected, parts, [float(magnitudes(x).max(initial=0)) for x in expected])


def cases_at(case: Case, choices: Iterable[Sizes]) -> Iterator[Case]:
    """At other sizes, where some data keeps the kernel's indices in range. Only a sample of each is judged."""
    workload = case.workload
    constants = [x if tensor.constant else None for tensor, x in zip(case.dag.inputs, case.inputs, strict=True)]
    for sizes in choices:
        with contextlib.suppress(IndexOutOfRange):
            yield make_case(workload, _with_sizes(workload, constants, sizes), _HARSH_SAMPLE)


def _sizes_among(workload: Workload, data: Constants) -> Sizes:
    held = zip(workload.dag.inputs, data, strict=True)
    return {tensor.symbol: int(size) for tensor, size in held if tensor.symbol and size is not None}


def _with_sizes(workload: Workload, data: Constants, sizes: Sizes) -> Constants:
    held = zip(workload.dag.inputs, data, strict=True)
    return [np.array(sizes[tensor.symbol], np.int32) if tensor.symbol else own for tensor, own in held]


def harsh_cases(case: Case, *, apart: bool = False) -> Iterator[Case]:
    """Those that keep the kernel's indices in range."""
    dag = case.dag
    parts = _sample(dag, _HARSH_SAMPLE)
    for harshness, inputs in harsh_inputs(dag, case.inputs, parts, apart=apart):
        with contextlib.suppress(UserError):
            found = Evaluation(dag, inputs, parts, quick=True)
            yield Case(case.workload, dag, inputs, found.outputs, parts, case.scales, harshness, [found])


def _sample(dag: Dag, most: int) -> dict[Tensor, Points]:
    """Nothing, if the DAG can only be computed whole."""
    return parts_read(dag, {t: sample_of(t.shape, most) for t in dag.outputs}) if is_divisible(dag) else {}


def _telling(constant: Array, rng: np.random.Generator) -> Array:
    """Weights that are all zero would hide a fault from the next model that shares the kernel."""
    if constant.dtype.kind == "f" and not constant.any():
        return rng.uniform(0, 0.1, constant.shape).astype(constant.dtype)
    return constant


def _best_recipe(dag: Dag, given: Constants, parts: Parts) -> tuple[int, Arrays, Arrays]:
    deadline = time.thread_time() + _SECONDS_FOR_RECIPES
    best: tuple[float, int, Arrays, Arrays] | None = None
    for number in range(len(_RECIPES)):
        try:
            outputs = Evaluation(dag, inputs := _inputs(dag, given, number), parts, quick=True).outputs
        except IndexOutOfRange:
            continue
        score = min(map(_informativeness, outputs))
        if best is None or score > best[0]:
            best = (score, number, inputs, outputs)
        if best[0] >= _GOOD_ENOUGH or (best[0] > 1 and time.thread_time() > deadline):
            break
    if best is None:
        raise IndexOutOfRange("no test data was found that keeps this kernel's indices in range")
    return best[1:]


def _informativeness(output: Array) -> float:
    """Below 1, the share of finite values. Above it, the share that differs from the commonest value."""
    finite = float(np.isfinite(output).mean()) if output.size else 1.0
    if finite < 1:
        return finite
    if output.size < 4:
        return 2.0
    sample = output.reshape(-1)[np.random.default_rng(0).integers(0, output.size, 512)]
    return 2 - float(np.unique(sample.astype(np.float64), return_counts=True)[1].max()) / sample.size


def _inputs(dag: Dag, given: Constants, number: int) -> tuple[Array, ...]:
    rng, bound = np.random.default_rng(number), _index_bound(dag)
    return tuple(
        _drawn(tensor, _RECIPES[number], bound, rng) if data is None else data.reshape(tensor.shape)
        for tensor, data in zip(dag.inputs, given, strict=True)
    )


def _index_bound(dag: Dag) -> int | None:
    """The smallest dimension that data indexes."""
    nodes = (node for stage in dag.stages for node in walk(stage.expressions()))
    limits = (node.args[1] for node in nodes if isinstance(node, Op) and node.code is Opcode.CHECKED)
    return min((int(limit.value) for limit in limits if isinstance(limit, Const)), default=None)


def _drawn(tensor: Tensor, recipe: _Recipe, index_bound: int | None, rng: np.random.Generator) -> Array:
    dtype = tensor.dtype
    if dtype.is_float:
        least, most = recipe.floats
        return np.asarray(rng.random(tensor.shape, np.float32) * (most - least) + least, dtype.numpy)
    if not dtype.is_integer:
        return np.asarray(rng.random(tensor.shape) < 0.5)
    if dtype.bytes <= 2:
        low, high = (int(dtype.lowest + share * (1 << dtype.bits)) for share in recipe.narrow)
    else:
        low, high = max(recipe.wide[0], int(dtype.lowest)), recipe.wide[1]
    if index_bound is not None and (dtype.bytes > 2 or recipe is not _RECIPES[0]):
        low, high = 0, max(1, min(index_bound, recipe.wide[1], int(dtype.highest)))
    return np.asarray(rng.integers(low, high, tensor.shape)).astype(dtype.numpy)
