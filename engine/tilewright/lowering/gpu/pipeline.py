"""The GPU's passes, from top to bottom. Each statement at the root of a kernel becomes one launch."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from tilewright.errors import IllegalStep
from tilewright.intrinsics import INTRINSICS
from tilewright.lowering import verifier
from tilewright.lowering.accesses import accesses_in
from tilewright.lowering.editing import mapped, substituted, written
from tilewright.lowering.flatten import Flattening
from tilewright.lowering.gpu.barriers import insert_barriers
from tilewright.lowering.gpu.bindings import Bindings, check_bindings, check_launch, registers
from tilewright.lowering.gpu.fragments import spread_fragments
from tilewright.lowering.gpu.guards import choose_writers, drop_guards, hoist_guards, idle_spare_threads, sink_guards
from tilewright.lowering.gpu.overlap import overlap_fetches
from tilewright.lowering.gpu.reductions import reduce_across_threads
from tilewright.lowering.gpu.vthreads import interleave_vthreads
from tilewright.lowering.ir import Allocate, Block, Buffer, For, Function, Launch, Place, Statement, Store, every
from tilewright.lowering.limits import with_limits
from tilewright.schedule import Affine, Nest, Scope
from tilewright.targets import Target, rounded_up

PASSES: tuple[Callable[[Block, Bindings], Block], ...] = (
    sink_guards,
    drop_guards,
    choose_writers,
    spread_fragments,
    reduce_across_threads,
    interleave_vthreads,
    hoist_guards,
    idle_spare_threads,
    overlap_fetches,
    insert_barriers,
)


def run_passes(function: Function, flat: Flattening, target: Target) -> Function:
    bound, gpu = flat.bound, target.gpu
    assert gpu is not None
    for nest in bound.stages.values():
        check_bindings(nest)
        if (name := nest.stage.intrinsic) and (precision := INTRINSICS[name].precision) != target.precision:
            raise IllegalStep(f"{nest.stage.name} uses {name}, which needs --precision {precision}")
    owners = {buffer: nest for name, nest in bound.stages.items() for buffer in flat.buffers[name]}
    between = [b for b, nest in owners.items() if nest.stage.site is None and b.role == "intermediate"]
    bodies: dict[Bindings, Block] = {Bindings(bound, x, owners, gpu): (x,) for x in _roots(function.body, owners)}
    results: dict[Callable[..., Block], Mapping[Bindings, Block]] = {}
    for lowering_pass in PASSES:
        bodies = results[lowering_pass] = {launch: lowering_pass(body, launch) for launch, body in bodies.items()}
    launches = tuple(_launch(launch, body) for launch, body in bodies.items())
    if function.sizes:  # Last, since a launch is judged by the conditions that this takes away.
        launches = tuple(replace(launch, body=with_limits(launch.body)) for launch in launches)
        results[with_limits] = {bindings: launch.body for bindings, launch in zip(bodies, launches, strict=True)}
    _verify(function, tuple(between), results)
    places, end = {}, 0
    for buffer in (*between, *(buffer for launch in launches for buffer in launch.placed)):
        places[buffer] = Place(per_thread=False, offset=end)
        end += rounded_up(buffer.bytes, target.alignment)
    body = tuple(statement for launch in launches for statement in launch.body)
    return replace(function, body=body, places=places, scratch_bytes=end, launches=launches)


def _roots(block: Block, owners: dict[Buffer, Nest]) -> Iterator[Statement]:
    for statement in block:
        nest = owners.get(statement.buffers[0]) if isinstance(statement, Allocate) else None
        if isinstance(statement, Allocate) and nest is not None and nest.stage.site is None:
            yield from _roots(statement.body, owners)
        else:
            yield statement


def _launch(launch: Bindings, body: Block) -> Launch:
    gpu = launch.gpu
    allocated = dict.fromkeys(buffer for x in every(Allocate, body) for buffer in x.buffers)
    stage = list(every(Store, (launch.statement,)))[-1].stage
    result = Launch(stage, launch.axes, body, tuple(filter(launch.is_common, allocated)), ())
    if math.prod(result.blocks) == 1 and result.shared_bytes > gpu.shared_bytes:
        # A lone block, such as a scan's, can share through scratch memory what the schedule has not put on the chip.
        placed = tuple(buffer for buffer in result.shared if buffer.scope is not Scope.SHARED)
        result = replace(result, shared=tuple(b for b in result.shared if b not in placed), placed=placed)
    if math.prod(result.blocks + result.threads) == 1 and registers(result) > gpu.registers_for(1):
        # So can a lone thread keep its arrays there, and loops as they are written always run.
        result = replace(result, placed=(*result.placed, *(b for b in allocated if not launch.is_common(b))))
    check_launch(result, gpu, launch.varying)
    return result


def _verify(
    function: Function, between: tuple[Buffer, ...], results: Mapping[Callable[..., Block], Mapping[Bindings, Block]]
) -> None:
    """`results` are those of each pass. They are looked at last, since a schedule that is refused means nothing."""
    before: Mapping[Bindings, Block] = {}
    careless, idled, checks = set[str](), False, []
    for after, bodies in results.items() if verifier.ENABLED else ():
        idled |= (idles := inspect.unwrap(after) is idle_spare_threads)
        if after is drop_guards:
            pairs = zip(*(accesses_in(sum(x.values(), ())) for x in (before, bodies)), strict=True)
            careless = {new.store.stage for old, new in pairs if old.conditions != new.conditions}
        if bodies != before or idles:
            grids = (_over_grid(x, body if idled else idle_spare_threads(body, x)) for x, body in bodies.items())
            shared = [x for launch, body in bodies.items() for x in written(body) if launch.is_common(x)]
            whole = replace(function, body=(Allocate(between, tuple(grids)),))
            checks.append(partial(verifier.verified, whole, after, shared, careless))
        before = bodies
    verifier.verify_last(checks)


def _over_grid(launch: Bindings, body: Block) -> Statement:
    """Shows the verifier what a launch means: loops over the grid, in which each bound loop runs once."""
    loops = (x for x in every(For, body) if x.annotation in launch.axes)
    body = substituted(body, {loop.var: Affine.of(launch.axes[loop.annotation]) for loop in loops})
    body = mapped(body, For, lambda x: x.body if x.annotation in launch.axes else (x,))
    for dimension, axis in reversed(launch.axes.items()):
        body = (For(axis, 0, axis.extent, dimension, body, "", ""),)
    return body[0]
