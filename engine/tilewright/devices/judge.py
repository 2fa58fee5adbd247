"""Whether a kernel's outputs agree with the reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright.devices.cases import Case
from tilewright.errors import IndexOutOfRange
from tilewright.tensor.dtype import Array, DType
from tilewright.tensor.evaluate import evaluate
from tilewright.tensor.expr import Expr, Load, Op, Opcode, rewrite, walk

_TOLERANCES = {"float32": 1e-4, "tf32": 5e-3, "fp16": 5e-3, "float16": 5e-3, "bf16": 3e-2, "bfloat16": 3e-2}
"""As a share of the largest output."""

_NUDGE = 1e-5


@dataclass(frozen=True)
class _Gap:
    count: int
    """How many elements are beyond the tolerance."""
    largest: float
    place: int = 0


class Judge:
    """Integers must be equal, and floats close.

    Where floats feed a rounding, a comparison or a cancellation, a legal reordering of a sum can move a few outputs
    further. Such a kernel may differ by about as much as the reference does when its inputs are nudged.
    Integers are nudged where they are dequantised.
    """

    def __init__(self, case: Case, precision: str = "float32") -> None:
        self._case, self._dag = case, case.workload.dag
        self.expected = self._stored(case.expected)
        names = {precision, "float32", *(dtype.value for stage in self._dag.stages for dtype in stage.dtypes)}
        share = max(_TOLERANCES.get(name, 0) for name in names)
        self._tolerances = [share * _largest(array) if DType.of(array).is_float else 0 for array in self.expected]

    def fault(self, outputs: Sequence[Array]) -> str:
        """What is wrong with these outputs, given flat and in their stored layouts. Empty if nothing is."""
        for number, (found, expected) in enumerate(zip(outputs, self.expected, strict=True)):
            gap = _gap(found, expected, self._tolerances[number])
            if gap.count and not self._excuses(number, gap):
                return (
                    f"{gap.count} of {expected.size} elements of {self._dag.outputs[number].name} differ from the "
                    f"reference: element {gap.place} is {found[gap.place]}, not {expected[gap.place]}"
                )
        return ""

    def _excuses(self, number: int, gap: _Gap) -> bool:
        if self._nudged is None:
            return False
        natural = _gap(self._nudged[number], self.expected[number], self._tolerances[number])
        return gap.count <= 2 * natural.count and gap.largest <= 2 * natural.largest and np.isfinite(gap.largest)

    @cached_property
    def _nudged(self) -> list[Array] | None:
        rng, inputs = np.random.default_rng(0), self._case.inputs
        if not any(node.dtype.is_float for stage in self._dag.stages for node in walk(stage.expressions())):
            return None
        dag = self._dag.rebuilt(lambda _, stage: stage.with_expressions(rewrite(stage.expressions(), _nudged_scaling)))
        nudged = [a * rng.uniform(1 - _NUDGE, 1 + _NUDGE, a.shape) if a.dtype.kind == "f" else a for a in inputs]
        try:
            return self._stored(evaluate(dag, nudged))
        except IndexOutOfRange:
            return None

    def _stored(self, outputs: Sequence[Array]) -> list[Array]:
        return [t.storage.store(array).reshape(-1) for t, array in zip(self._dag.outputs, outputs, strict=True)]


def _nudged_scaling(node: Expr) -> Expr:
    match node:
        case Op(Opcode.MUL, (Op(Opcode.CAST, (steps,)), _)) if node.dtype.is_float and steps.dtype.is_integer:
            return node * (1 + _NUDGE) if any(isinstance(x, Load) for x in walk([steps])) else node
    return node


def _largest(array: Array) -> float:
    magnitudes = np.abs(array)
    return float(magnitudes[np.isfinite(magnitudes)].max(initial=0))


def _gap(found: Array, expected: Array, tolerance: float) -> _Gap:
    with np.errstate(invalid="ignore", over="ignore"):
        close = np.abs(found - expected) <= tolerance if tolerance else found == expected
        places = np.flatnonzero(~close)
        ours, theirs = found[places].astype(np.float64), expected[places].astype(np.float64)
        differ = (found[places] != expected[places]) & ~(np.isnan(ours) & np.isnan(theirs))
        distances = np.nan_to_num(np.abs(ours - theirs)[differ], nan=np.inf, posinf=np.inf)
    if not distances.size:
        return _Gap(0, 0.0)
    return _Gap(distances.size, float(distances.max()), int(places[differ][distances.argmax()]))
