"""Whether a kernel's outputs agree with the reference."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tilewright.devices.device import Ran, Tensors
from tilewright.graph.operators.packed import INT8
from tilewright.measure.cases import Case
from tilewright.measure.harsh import ZEROS
from tilewright.tensor import Array, Evaluation, Parts
from tilewright.tensor.parts import is_divisible, parts_read
from tilewright.tensor.slack import distance, slack_of

_TOLERANCES = {"float32": 1e-4, "tf32": 5e-3, "fp16": 5e-3, "float16": 5e-3, "bf16": 3e-2, "bfloat16": 3e-2}
"""As a share of the largest output on ordinary inputs."""

_SUSPECTS = 8
_MOST_TRACED = 1 << 14
"""The slack of a larger output is worked out only around the elements that are furthest off, and a few others."""


class Judge:
    """An element is wrong if it is beyond both the tolerance, which integers lack, and its own slack.

    Where the inputs have zero regions, an element with no slack has no tolerance either.
    """

    def __init__(self, case: Case, precision: str = "float32") -> None:
        self._case, self._dag = case, case.dag
        names = {precision, "float32", *(dtype.value for stage in self._dag.stages for dtype in stage.dtypes)}
        self._share = max(_TOLERANCES.get(name, 0) for name in names)
        # A workload states its own rounding to int8, so that precision leaves nothing open.
        self._coarseness = 0 if precision in ("float32", INT8) else _TOLERANCES[precision]
        self._slacks: list[Array] = []

    @cached_property
    def tensors(self) -> Tensors:
        """The expected outputs are zero outside the case's sample."""
        given, expected = zip(self._dag.inputs, self._case.inputs, strict=True), []
        for tensor, array in zip(self._dag.outputs, self._case.expected, strict=True):
            if array.shape != tensor.shape:
                sample, array = array, tensor.storage.restore(np.zeros(tensor.size, array.dtype), tensor.shape)
                array[np.ix_(*self._case.parts[tensor])] = sample
            expected.append(tensor.storage.store(array).reshape(-1))
        return Tensors([t.storage.store(array) for t, array in given if not t.constant], expected, self._case.bytes)

    def verdict(self, ran: Ran) -> str:
        """What is wrong with a run on `tensors`. Empty if nothing is."""
        outputs = zip(ran.outputs, self._dag.outputs, strict=True)
        return ran.mishap or self.fault([x.view(tensor.dtype.numpy) for x, tensor in outputs])

    def fault(self, outputs: Sequence[Array]) -> str:
        """What is wrong with these outputs, given flat and in their stored layouts. Empty if nothing is."""
        faults = (self._fault(number, stored) for number, stored in enumerate(outputs))
        fault = next(filter(None, faults), "")
        case = self._case
        case.evaluation.clear()
        if fault and case.sizes:
            fault = f"at the sizes {', '.join(map(str, case.sizes.values()))}, {fault}"
        return f"on inputs with {case.harshness}, {fault}" if fault and case.harshness else fault

    def _fault(self, number: int, stored: Array) -> str:
        case, tensor = self._case, self._dag.outputs[number]
        points, expected, whole = case.parts.get(tensor), case.expected[number], self.tensors.expected[number]
        tolerance = self._share * case.scales[number] if tensor.dtype.is_float else 0
        if not case.parts and (np.array_equal(stored, whole) or distance(stored, whole).max(initial=0) <= tolerance):
            return ""
        found = tensor.storage.restore(stored, tensor.shape)
        found = found[np.ix_(*points)] if points and expected.size < found.size else found
        gaps = distance(found, expected)
        exacting = ZEROS in case.harshness and bool(case.parts)
        wrong = gaps > (0 if exacting else tolerance)
        if wrong.any():
            slack = self._slack(number, gaps, wrong)
            wrong &= (gaps > slack) & ((gaps > tolerance) | (slack == 0))
        if wrong.any():
            place = np.unravel_index(np.where(wrong, gaps, 0).argmax(), gaps.shape)
            indices = [int(points[d][i] if points else i) for d, i in enumerate(place)]
            return (
                f"elements of {tensor.name} differ from the reference: "
                f"element {indices} is {found[place]!s}, not {expected[place]!s}"
            )
        # A NaN that a kernel computes may have the poison's bits, so this tells only where there should be none.
        is_telling = tensor.dtype.is_float and not case.harshness and not np.isnan(expected).any()
        if is_telling and expected.size < stored.size and (stored.view(f"i{stored.itemsize}") == -1).any():
            return f"some elements of {tensor.name} were never written"
        return ""

    def _slack(self, number: int, gaps: Array, suspect: Array) -> Array:
        case, output = self._case, self._dag.outputs[number]
        if gaps.size <= _MOST_TRACED or not is_divisible(self._dag) or case.harshness:
            self._slacks = self._slacks or self._traced(case.parts, *case.evaluation)
            return self._slacks[number]
        places = np.flatnonzero(suspect)
        worst = places[np.argsort(gaps.reshape(-1)[places])[-_SUSPECTS:]]
        chosen = np.unravel_index([*worst, *places[:: -(-places.size // _SUSPECTS)]], gaps.shape)
        held = case.parts.get(output) or tuple(map(np.arange, output.shape))
        wanted = {tensor: tuple(np.zeros(1, int) for _ in tensor.shape) for tensor in self._dag.outputs}
        wanted[output] = tuple(indices[np.unique(own)] for indices, own in zip(held, chosen, strict=True))
        parts = parts_read(self._dag, wanted)
        slack = np.full(output.shape, np.inf, np.float32)
        slack[np.ix_(*parts[output])] = self._traced(parts)[number]
        return slack[np.ix_(*held)] if case.parts else slack

    def _traced(self, parts: Parts, made: Evaluation | None = None) -> list[Array]:
        return slack_of(made or Evaluation(self._dag, self._case.inputs, parts, quick=True), self._coarseness)
