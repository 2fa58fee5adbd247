"""A further worker, which links and times libraries beside the pool's own."""

import contextlib
import os
import sys
import time

import psutil
import pytest

from tests.processes import PATIENCE
from tilewright.workers.pool import Workers
from tilewright.workers.worker import WorkerLost


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
def test_it_ends_with_the_pool_and_so_does_a_program_that_it_started():
    with Workers(1) as workers:
        started = psutil.Process(
            workers.extra().call(os.spawnlp, os.P_NOWAIT, "sleep", "sleep", str(2 * PATIENCE), timeout=60)
        )
    deadline = time.monotonic() + PATIENCE
    with contextlib.suppress(psutil.NoSuchProcess):
        while started.status() != psutil.STATUS_ZOMBIE:  # A container may have nobody to reap it.
            assert time.monotonic() < deadline
            time.sleep(0.01)
    with pytest.raises(WorkerLost, match="closed"):
        workers.extra().call(os.getpid, timeout=60)
