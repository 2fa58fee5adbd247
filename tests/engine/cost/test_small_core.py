"""A small core's floats are priced by its FPU, and its integers by its DSP instructions."""

from dataclasses import replace

import pytest

from tests.engine.planning.test_space import product
from tilewright.cost.work import estimate
from tilewright.schedule.schedule import Schedule
from tilewright.targets.profiles import load_target

M4, SOFT_M4, RV32 = map(load_target, ("cortex-m4", "cortex-m4-soft", "rv32imac"))


@pytest.mark.parametrize(
    ("soft", "hard"),
    [
        (SOFT_M4, M4),
        (SOFT_M4, replace(SOFT_M4, features=M4.features)),
        (RV32, replace(RV32, features=(*RV32.features, "+f"))),
    ],
)
def test_floats_cost_many_times_more_without_an_fpu(soft, hard):
    state = Schedule().state(product())
    assert estimate(state, soft, 1)[0] > 3 * estimate(state, hard, 1)[0]
