"""The jobs that compile, check and time kernels in a worker, and what the worker remembers between them."""

import functools
import hashlib
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from tilewright.codegen.kernel import BuiltKernel, build_kernel
from tilewright.codegen.link import kernel_symbol
from tilewright.devices.cases import Case, Constants, make_case
from tilewright.devices.device import Bench, Device, Loaded, LoadedProgram, Peaks
from tilewright.devices.duel import duel, settle
from tilewright.devices.program import Program
from tilewright.devices.worker import shared_folder
from tilewright.graph.variants import variant
from tilewright.schedule.schedule import Schedule
from tilewright.targets.target import Target
from tilewright.tensor.dtype import Array
from tilewright.tensor.workload import Workload

_CASE_BYTES = 200 << 20
_KERNEL_BYTES = 320 << 20
_CODE_BYTES = 1 << 20
"""What a loaded kernel is taken to hold besides its weights."""


@dataclass(frozen=True)
class Setup:
    device: Device
    target: Target
    threads: int


@dataclass(frozen=True)
class Compiled:
    code: str
    """Equal for schedules that gave the same machine code."""
    scratch_bytes: int
    constant_bytes: int
    build_seconds: float
    load_seconds: float
    """The transforming and packing of its weights, which an export repeats."""


@dataclass(frozen=True)
class Measurement:
    fault: str = ""
    cost: float = 0.0
    """In the device's unit; but beside an incumbent, as a multiple of the incumbent's cost."""
    incumbent: float | None = None
    """The incumbent's cost just now, if it ran often enough to say."""
    turns: int = 1
    winner: BuiltKernel | None = None


class CaseMissing(Exception):
    """The worker needs `load_case` first."""


@dataclass(eq=False)
class _Held:
    kernel: BuiltKernel
    loaded: Loaded
    compiled: Compiled

    @property
    def bytes(self) -> int:
        return self.compiled.constant_bytes + _CODE_BYTES


_benches: dict[Setup, Bench] = {}
_cases: OrderedDict[object, Case] = OrderedDict()
_kernels: OrderedDict[object, _Held] = OrderedDict()
_programs: list[LoadedProgram] = []

_Kept = TypeVar("_Kept", Case, _Held)


def build(workload: Workload, schedule: Schedule, target: Target) -> BuiltKernel:
    return build_kernel(workload, schedule, target, kernel_symbol(workload, schedule, target))


def open_device(setup: Setup) -> None:
    _bench(setup)


def peaks(setup: Setup) -> Peaks | None:
    return _bench(setup).peaks()


def load_case(workload: Workload, constants: Constants) -> None:
    _remember(_cases, workload, make_case(workload, constants, shared_folder()), _CASE_BYTES)


def prepare(setup: Setup, workload: Workload, schedule: Schedule) -> Compiled:
    """All that comes before timing, so that `measure` has only to run the kernel."""
    return _held(setup, workload, schedule).compiled


def check(setup: Setup, workload: Workload, schedule: Schedule) -> str:
    return _held(setup, workload, schedule).loaded.check().fault


def measure(
    setup: Setup, workload: Workload, schedule: Schedule, incumbent: Schedule | None, footprint: int
) -> Measurement:
    ours = _held(setup, workload, schedule)
    verdict = ours.loaded.check()
    if verdict.fault:
        result = Measurement(verdict.fault)
    elif setup.device.exact:
        result = Measurement(cost=verdict.cost, winner=ours.kernel)
    elif incumbent is None:
        result = Measurement(cost=settle(lambda: ours.loaded.time(footprint)), winner=ours.kernel)
    else:
        theirs = _held(setup, workload, incumbent)
        outcome = duel(lambda: ours.loaded.time(footprint), lambda: theirs.loaded.time(footprint), verdict.cost)
        winner = ours.kernel if outcome.ratio < 1 else None
        result = Measurement("", outcome.ratio, outcome.incumbent, outcome.turns, winner)
    if incumbent not in (None, schedule):
        _kernels.pop((setup, workload, incumbent if result.winner else schedule), None)
    return result


def load_program(setup: Setup, program: Program) -> None:
    """Programs are numbered in the order of loading. They take the memory that single kernels had."""
    _kernels.clear()
    _cases.clear()
    _transformed.cache_clear()
    _programs.append(_bench(setup).load_program(program))


def time_program(number: int, picks: Sequence[int], runs: int) -> list[float]:
    """The cost of each call. Of several runs, the first only warms the caches, and the fastest other one counts."""
    results = [_programs[number].time(picks) for _ in range(runs)]
    return min(results[1:] or results, key=sum)


def drop_programs() -> None:
    _programs.clear()


def _bench(setup: Setup) -> Bench:
    if setup not in _benches:
        _benches[setup] = setup.device.open(setup.target, setup.threads)
    return _benches[setup]


def _held(setup: Setup, workload: Workload, schedule: Schedule) -> _Held:
    key = (setup, workload, schedule)
    if workload not in _cases:
        raise CaseMissing
    case = _remember(_cases, workload, _cases[workload], _CASE_BYTES)
    return _remember(_kernels, key, _kernels.get(key) or _load(setup, case, schedule), _KERNEL_BYTES)


def _load(setup: Setup, case: Case, schedule: Schedule) -> _Held:
    bench, start = _bench(setup), time.monotonic()
    kernel = build(case.workload, schedule, setup.target)
    build_seconds = time.monotonic() - start
    constants, transform_seconds = _transformed(case, schedule.variant)
    start = time.monotonic()
    blobs = kernel.packed(constants)
    load_seconds = transform_seconds + time.monotonic() - start
    code = hashlib.sha256(kernel.object.replace(kernel.symbol.encode(), b"")).hexdigest()[:16]
    scratch = kernel.scratch_bytes + setup.threads * kernel.thread_scratch_bytes
    compiled = Compiled(code, scratch, sum(blob.nbytes for blob in blobs), build_seconds, load_seconds)
    return _Held(kernel, bench.load(kernel, blobs, case), compiled)


@functools.lru_cache(maxsize=3)
def _transformed(case: Case, name: str) -> tuple[list[Array], float]:
    """A variant's constants, which all its schedules share, and the seconds that they took."""
    start = time.monotonic()
    return variant(case.workload, name).constants(case.constants), time.monotonic() - start


def _remember(kept: OrderedDict[object, _Kept], key: object, value: _Kept, most_bytes: int) -> _Kept:
    """Forgets what was used longest ago, but never the two that a duel needs."""
    kept[key] = value
    kept.move_to_end(key)
    while len(kept) > 2 and sum(entry.bytes for entry in kept.values()) > most_bytes:
        _, oldest = kept.popitem(last=False)
        if isinstance(oldest, Case):
            for name in [name for name in _kernels if isinstance(name, tuple) and name[1] == oldest.workload]:
                del _kernels[name]
    return value
