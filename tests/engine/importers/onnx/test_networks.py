"""Random networks under every layout and schedules from all over the search space, against ONNX Runtime.

TILEWRIGHT_NETWORKS=0:500 pytest tests/engine/importers/onnx/test_networks.py    # a deeper run
"""

import os

import pytest

from tests.engine.importers.onnx.generated import Draw
from tests.engine.importers.onnx.networks import random_network

SEEDS = range(*map(int, os.environ.get("TILEWRIGHT_NETWORKS", "0:6").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_network_is_right_under_any_schedule(seed):
    draw = Draw(seed)
    case = random_network(draw)
    case.check(case.evaluated())
    case.check(case.scheduled_at_random(draw))
