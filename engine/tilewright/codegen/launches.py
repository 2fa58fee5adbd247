"""How a GPU kernel is started: the same for both APIs, and for a trial as for an exported library.

All data lies in one block of device memory. A launch takes the offsets of the kernel's arguments and scratch, then that
of the status word, which it sets if an index is out of range, then that of its guard, or 0 if it has none.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.lowering.gpu.bindings import registers
from tilewright.lowering.ir import Function, Launch
from tilewright.targets import WARP, Gpu, rounded_up

STATUS_OFFSET = 0
STATUS_OFFSETS = {"index": STATUS_OFFSET, "size": 4, "bound": 8}
"""A library has a status word for each of a kernel's kinds of `failure`."""
FIRST_OFFSET = 256
"""Where data may start."""


@dataclass(frozen=True)
class Command:
    """A launch; or, with no `entry`, a copy to `offsets[0]` from `offsets[1]` of `offsets[2]` bytes."""

    symbol: str
    entry: str
    blocks: tuple[int, ...]
    threads: tuple[int, ...]
    offsets: tuple[int, ...]


@dataclass(frozen=True)
class LaunchFacts:
    stage: str
    blocks: tuple[int, ...]
    threads: tuple[int, ...]
    shared_bytes: int
    registers: int
    """For each thread, by estimate."""
    occupancy: float
    """The share of a multiprocessor's threads that such blocks could keep resident."""
    limited_by: str

    @staticmethod
    def of(launch: Launch, gpu: Gpu) -> "LaunchFacts":
        threads, each = math.prod(launch.threads), registers(launch)
        room = gpu.resident(threads, launch.shared_bytes, each)
        limit = min(room, key=room.__getitem__)
        occupancy = room[limit] * rounded_up(threads, WARP) / gpu.resident_threads
        return LaunchFacts(launch.stage, launch.blocks, launch.threads, launch.shared_bytes, each, occupancy, limit)

    @property
    def text(self) -> str:
        blocks, threads = ("×".join(str(n) for n in sizes if n > 1) or "1" for sizes in (self.blocks, self.threads))
        return (
            f"{self.stage}: {blocks} blocks of {threads} threads, {self.shared_bytes:,} bytes of shared memory, about "
            f"{self.registers} registers; occupancy {self.occupancy:.0%}, limited by {self.limited_by}"
        )


def entry_name(symbol: str, number: int) -> str:
    return f"{symbol}_{number}"


def commands(
    function: Function, symbol: str, offsets: Sequence[int], guard: int = 0, status: int = STATUS_OFFSET
) -> list[Command]:
    return [
        Command(symbol, entry_name(symbol, number), launch.blocks, launch.threads, (*offsets, status, guard))
        for number, launch in enumerate(function.launches)
    ]


def aligned(size: int) -> int:
    """To the start of a line of the GPU's cache."""
    return rounded_up(size, FIRST_OFFSET)
