"""Running one kernel on an emulated microcontroller, with poison around every buffer."""

import shutil

import pytest

from tests.engine.kernels import run_built, run_kernel
from tilewright.devices.boards.image import link_kernel
from tilewright.devices.boards.qemu import Qemu, board_for
from tilewright.targets.profiles import load_target

TARGETS = ("cortex-m4", "cortex-m55", "rv32imac")


class SmallCore:
    def __init__(self, name):
        self.target = load_target(name)
        if not shutil.which(emulator := board_for(self.target).qemu.command[0]):
            pytest.skip(f"{emulator} is not installed")
        self._connection = Qemu().open(self.target, 1).connection
        self.kernel = self.instructions = None
        """Of the last run."""

    def close(self):
        self._connection.close()

    def run(self, workload, schedule, inputs):
        return run_kernel(workload, schedule, inputs, self.target, self._call)

    def run_built(self, kernel, inputs):
        return run_built(kernel, inputs, self._call)

    def _call(self, kernel, block, parts):
        arena, code = self._connection.greeting.arena_address, -(-block.nbytes // 4096) * 4096
        image = link_kernel(tuple(kernel.objects.items()), kernel.symbol, self.target, arena + code)
        places = [part.ctypes.data - block.ctypes.data for part in parts]

        def work(monitor):
            monitor.store(0, block.tobytes())
            monitor.store(image.address - arena, image.data)
            return monitor.run(image.entry - arena, places, range(0), 1e9, 300), monitor.fetch(0, block.nbytes)

        ran, block.data[:] = self._connection.attempt(work)
        assert ran.status == 0
        self.kernel, self.instructions = kernel, int(ran.cost)
