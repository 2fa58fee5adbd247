"""The lowering pipeline, from top to bottom."""

import pkgutil
from collections.abc import Callable
from functools import partial

from tilewright.errors import IllegalStep
from tilewright.intrinsics import INTRINSICS
from tilewright.lowering.borders import separate_borders
from tilewright.lowering.flatten import Flattening
from tilewright.lowering.ir import Function
from tilewright.lowering.limits import limit_loops
from tilewright.lowering.nesting import nested
from tilewright.lowering.remainders import separate_remainders
from tilewright.lowering.rolling import roll_large_tiles
from tilewright.lowering.rounding import with_results_rounded
from tilewright.lowering.scratch import place_buffers
from tilewright.lowering.short_tiles import overlap_short_tiles
from tilewright.lowering.specialise import specialise
from tilewright.lowering.verifier import verified, verify_last
from tilewright.lowering.whole_vectors import fillings
from tilewright.schedule import State
from tilewright.schedule.nests import nests
from tilewright.targets import VECTOR_BYTES, Target
from tilewright.tensor.fixing import margins_of

PASSES = (
    place_buffers,
    roll_large_tiles,
    specialise,
    separate_remainders,
    separate_borders,
    overlap_short_tiles,
    limit_loops,
)


def lower(state: State, target: Target) -> Function:
    _check_target(state, target)
    bound = nests(with_results_rounded(state), in_blocks=True)
    flat = Flattening(bound, fillings(bound) if target.backend.wide_vectors and state.origin.symbols else {})
    body = nested(flat, target)
    # A GPU's launches are all queued at once, so one may follow a test of its sizes that has failed.
    sizes, margins = flat.sizes(body, trusted=not target.backend.launches), margins_of(state.origin)
    blobs, alignment = tuple(flat.blobs.values()), VECTOR_BYTES if target.gpu else 4 if target.aligned_only else 1
    function = Function(flat.parameters, body, blobs, sizes=sizes, margins=margins, alignment=alignment)
    passes: Callable[[Function, Flattening, Target], Function] = pkgutil.resolve_name(target.backend.passes)
    return passes(verified(function, nested), flat, target)


def run_passes(function: Function, _: Flattening, target: Target) -> Function:
    """Those of a CPU or a small core."""
    checks = []
    for lowering_pass in PASSES:
        function = lowering_pass(function, target)
        checks.append(partial(verified, function, lowering_pass))
    verify_last(checks)
    return function


def _check_target(state: State, target: Target) -> None:
    for stage in state.stages:
        if stage.has_loops and stage.intrinsic is not None and not INTRINSICS[stage.intrinsic].runs_on(target):
            raise IllegalStep(f"{stage.name} uses {stage.intrinsic}, an instruction that {target.name} does not have")
        for loop in stage.loops:
            if stage.has_loops and loop.annotation.is_binding and not target.backend.launches:
                raise IllegalStep(f"{loop.name} of {stage.name} is bound to {loop.annotation}, which needs a GPU")
