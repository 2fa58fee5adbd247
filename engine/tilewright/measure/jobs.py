"""What a worker does for a `Runner`, and what it keeps from one job to the next.

A job that needs something which the worker lacks says so, and never makes it: no kernel is charged for that.
"""

import functools
import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.build.objects import compiled
from tilewright.build.weights import packed_for
from tilewright.cache import cache_key
from tilewright.codegen.kernel import BuiltKernel, build_kernel
from tilewright.codegen.link import kernel_symbol
from tilewright.devices.device import Bench, Device, Loaded, LoadedProgram, Peaks, Program
from tilewright.devices.native import Placed
from tilewright.measure.cases import Case, Constants, cases_at, harsh_cases, make_case
from tilewright.measure.harsh import NON_FINITE
from tilewright.measure.judge import Judge
from tilewright.measure.other_sizes import checked_sizes, timed_sizes
from tilewright.measure.paired import Outcome, compare, compare_over_sizes, settle
from tilewright.schedule import Schedule
from tilewright.targets import Target
from tilewright.tensor import Array, Workload
from tilewright.variants.variant import variant

_MOST_ELEMENTS = 1 << 17
"""For a library, a sample of a larger output is judged."""
_KEPT_BYTES = 250 << 20
_ALWAYS_KEPT = 8
"""A case and its harsh ones, and two rivals, each with its constants transformed and packed."""
_CODE_BYTES = 1 << 20
"""What a loaded kernel is taken to hold besides its weights."""


@dataclass(frozen=True)
class Setup:
    device: Device
    target: Target
    threads: int


@dataclass(frozen=True)
class Site:
    """A subject on a device."""

    setup: Setup
    workload: Workload
    digest: str
    for_library: bool = False
    brief: bool = False
    """Only one harsh case is run."""


@dataclass(frozen=True)
class Compiled:
    symbol: str
    code: str
    """Equal for schedules that gave the same machine code."""
    weights: str
    """Equal for schedules whose weights are packed alike."""
    looks_at_data: bool
    scratch_bytes: int
    constant_bytes: int
    build_seconds: float
    build_cpu_seconds: float
    load_seconds: float
    """The transforming and packing of its weights, which an export repeats."""


class Missing(Exception):
    """Its arguments are the job that makes what the worker lacks, and which one of those it is."""


class Wrong(Exception):
    """A kernel's run did not agree with the reference."""


@dataclass(frozen=True)
class _Held:
    kernel: BuiltKernel
    weights: Placed
    loaded: Loaded
    compiled: Compiled


_kept: dict[tuple[object, ...], tuple[Any, int]] = {}
"""By site, job and name, each thing with its bytes. What was used longest ago comes first."""
_programs: list[LoadedProgram] = []


@functools.cache
def bench_of(setup: Setup) -> Bench:
    return setup.device.open(setup.target, setup.threads)


def open_device(setup: Setup) -> None:
    bench_of(setup)


def peaks(setup: Setup) -> Peaks | None:
    return bench_of(setup).peaks()


def load_case(site: Site, constants: Constants) -> None:
    most, key = (_MOST_ELEMENTS, "") if site.for_library else (None, cache_key("reference", site.digest))
    case = make_case(site.workload, constants, most, key)
    judge = Judge(case, site.setup.target.precision)
    _keep((site, load_case, None), (case, judge), case.bytes + _stored_bytes(judge))


def load_harsh(site: Site, apart: bool) -> None:
    ordinary = _case(site)[0]
    cases = list(harsh_cases(ordinary, apart=apart and not site.brief))
    sizes = checked_sizes(site.workload.dag, ordinary.sizes) if ordinary.sizes else []
    if site.brief:
        cases, sizes = sorted(cases, key=lambda case: NON_FINITE not in case.harshness)[:1], sizes[:2]
    judges = [Judge(case, site.setup.target.precision) for case in (*cases, *cases_at(ordinary, sizes))]
    _keep((site, load_harsh, apart), judges, 2 * sum(map(_stored_bytes, judges)))


def load_timed(site: Site, _: None) -> None:
    """The further sizes at which it is timed."""
    case = _case(site)[0]
    cases = cases_at(case, timed_sizes(site.workload.dag, case.sizes))
    judges = [Judge(other, site.setup.target.precision) for other in cases]
    _keep((site, load_timed, None), judges, 2 * sum(map(_stored_bytes, judges)))


def load(site: Site, code: Schedule | BuiltKernel, lasting: bool) -> Compiled:
    """All that comes before a run. Only a `lasting` schedule is worth a place in the cache."""
    (case, judge), setup = _case(site), site.setup
    symbol = code.symbol if isinstance(code, BuiltKernel) else kernel_symbol(site.workload, code, setup.target)
    if isinstance(code, Schedule) and (site, load, symbol) in _kept:
        return _held(site, symbol).compiled
    start, cpu_start = time.monotonic(), time.thread_time()
    if isinstance(code, Schedule):
        place = (site.workload, code, setup.target)
        code = compiled(*place) if lasting else build_kernel(*place, symbol)
    building = time.monotonic() - start, time.thread_time() - cpu_start
    name = _digest(repr((code.variant, code.blobs)).encode())
    weights, load_seconds = _weights(site, case, code, name)
    facts = Compiled(
        symbol,
        _digest(code.object.replace(symbol.encode(), b"") + repr(code.blobs).encode()),
        name,
        code.function.detour is not None,
        code.function.scratch_for(setup.threads),
        sum(blob.nbytes for blob in weights.blobs),
        *building,
        load_seconds,
    )
    loaded = bench_of(setup).load(code, weights, judge.tensors)
    _keep((site, load, symbol), _Held(code, weights, loaded, facts), _CODE_BYTES)
    return _held(site, symbol).compiled


def run(site: Site, symbol: str) -> float:
    """The cost of one run on ordinary inputs. Raises Wrong."""
    return _checked(site, _held(site, symbol).loaded, _case(site)[1])


def run_and_time(site: Site, symbol: str, rival: str | None, footprint: int) -> Outcome | float:
    """How it does in turns with its rival, or without one its cost. Raises Wrong."""
    ours, theirs = _held(site, symbol), _held(site, rival) if rival else None
    judges: list[Judge] = _recall(site, load_timed, None) if theirs and site.workload.dag.symbols else []
    cost = run(site, symbol)
    if theirs is None:
        return settle(lambda: ours.loaded.time(footprint))
    if not judges:
        return compare(lambda: ours.loaded.time(footprint), lambda: theirs.loaded.time(footprint), cost)
    bench = bench_of(site.setup)
    own, other = ([bench.load(x.kernel, x.weights, judge.tensors) for judge in judges] for x in (ours, theirs))
    for loaded, judge in zip(own, judges, strict=True):
        _checked(site, loaded, judge)
    sides = [ours.loaded, *own], [theirs.loaded, *other]
    return compare_over_sizes(*([functools.partial(x.time, footprint) for x in side] for side in sides))


def run_harsh(site: Site, symbol: str) -> tuple[bool, bool]:
    """Whether ordinary outputs are judged by a sample, and whether there were harsh inputs. Raises Wrong."""
    held = _held(site, symbol)
    judges: list[Judge] = _recall(site, load_harsh, held.compiled.looks_at_data)
    for judge in judges:
        _checked(site, bench_of(site.setup).load(held.kernel, held.weights, judge.tensors), judge)
    return bool(_case(site)[0].parts), bool(judges)


def kernel_of(site: Site, symbol: str) -> BuiltKernel:
    return _held(site, symbol).kernel


def load_program(setup: Setup, program: Program) -> None:
    """Programs are numbered in the order of loading."""
    _programs.append(bench_of(setup).load_program(program))


def time_program(number: int, picks: Sequence[int], runs: int) -> list[float]:
    """The cost of each call. Of several runs, the first only warms the caches, and the fastest other one counts."""
    results = [_programs[number].time(picks) for _ in range(runs)]
    return min(results[1:] or results, key=sum)


def forget(site: Site, symbol: str | None) -> None:
    """All of the site's, or one kernel, with its weights unless another has them too."""
    if symbol is None:
        for key in [key for key in _kept if key[0] == site]:
            del _kept[key]
    elif gone := _kept.pop((site, load, symbol), None):
        held: _Held = gone[0]
        if not any(isinstance(other, _Held) and other.weights is held.weights for other, _ in _kept.values()):
            del _kept[site, _weights, held.compiled.weights]


def forget_all() -> None:
    _kept.clear()
    _programs.clear()


def _checked(site: Site, loaded: Loaded, judge: Judge) -> float:
    ran = loaded.run()
    if fault := judge.verdict(ran):
        bench_of(site.setup).recover()
        raise Wrong(fault)
    return ran.cost


def _weights(site: Site, case: Case, kernel: BuiltKernel, name: str) -> tuple[Placed, float]:
    """With the seconds that they took. Most mutations change neither how they are transformed nor how packed."""
    if (site, _weights, name) not in _kept:
        if site.for_library:  # The library then finds them in the cache.
            weights, seconds = Placed(packed_for(kernel, case.constants)), 0.0
        else:
            (constants, seconds), start = _transformed(site, case, kernel.variant), time.monotonic()
            weights, seconds = Placed(kernel.packed(constants)), seconds + time.monotonic() - start
        _keep((site, _weights, name), (weights, seconds), weights.block.nbytes)
    found: tuple[Placed, float] = _recall(site, _weights, name)
    return found


def _transformed(site: Site, case: Case, name: str) -> tuple[list[Array], float]:
    if (site, _transformed, name) not in _kept:
        start, constants = time.monotonic(), variant(site.workload, name).constants(case.constants)
        own = (x.nbytes for x in constants if not any(x is given for given in case.constants))
        _keep((site, _transformed, name), (constants, time.monotonic() - start), sum(own))
    found: tuple[list[Array], float] = _recall(site, _transformed, name)
    return found


def _case(site: Site) -> tuple[Case, Judge]:
    found: tuple[Case, Judge] = _recall(site, load_case, None)
    return found


def _held(site: Site, symbol: str) -> _Held:
    """Its weights and its case count as used after it, so that they are forgotten only when it has been."""
    held: _Held = _recall(site, load, symbol)
    _recall(site, _weights, held.compiled.weights)
    _case(site)
    return held


def _recall(*key: object) -> Any:
    if (entry := _kept.pop(key, None)) is None:
        raise Missing(*key[1:])
    _kept[key] = entry
    return entry[0]


def _keep(key: tuple[object, ...], thing: object, size: int) -> None:
    _kept.pop(key, None)
    _kept[key] = thing, size
    excess = sum(size for _, size in _kept.values()) - _KEPT_BYTES
    while excess > 0 and len(_kept) > _ALWAYS_KEPT:
        excess -= _kept.pop(next(iter(_kept)))[1]


def _stored_bytes(judge: Judge) -> int:
    return sum(array.nbytes for array in (*judge.tensors.inputs, *judge.tensors.expected))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
