"""Lowering a schedule together with the guard of its variant, and the direct code that runs when the guard fails.

No search tunes those two: the guard is a hundredth of the work, and ordinary data never takes the detour.
"""

from dataclasses import replace
from functools import lru_cache
from itertools import compress

from tilewright.codegen.link import kernel_symbol
from tilewright.errors import IllegalStep
from tilewright.lowering.ir import Allocate, Buffer, Detour, For, Function, Part, every
from tilewright.lowering.pipeline import lower
from tilewright.rules import cpu
from tilewright.rules.draft import Chooser, Draft
from tilewright.schedule import Annotation, Schedule, State
from tilewright.targets import Target
from tilewright.tensor import Dag, Workload, as_usual
from tilewright.variants.variant import Variant, variant

_THREADS = 4
"""A schedule does not say for how many threads it was made, and blocks for this many serve others well enough."""


def lower_kernel(workload: Workload, schedule: Schedule, target: Target) -> Function:
    chosen = variant(workload, schedule.variant)
    if chosen.guard and target.backend.launches:
        raise IllegalStep(f"the variant '{chosen.name}' tests its data before it runs, which only a CPU can")
    main = lower(schedule.state(workload), target)
    if not (chosen.guard and chosen.direct):
        return main
    threads = _THREADS if any(loop.annotation is Annotation.PARALLEL for loop in every(For, main.body)) else 1
    return _joined(chosen, main, target, threads)


def _joined(chosen: Variant, main: Function, target: Target, threads: int) -> Function:
    """One function with the constants of all three, in the order of `Variant.constants`, and scratch for any."""
    inputs, constants, outputs = (_having(role, main) for role in ("input", "constant", "output"))
    blobs, first, calls = list(main.blobs), len(chosen.preparation.outputs), []
    for part in chosen.parts[1:]:
        is_guard = part is chosen.guard
        workload, read = _workload(part.dag, is_guard=is_guard)
        symbol, lowered = _by_rule(workload, target, threads, is_guard=is_guard)
        own = _having("constant", lowered)
        calls.append((symbol, lowered, [*compress(inputs, read), *own, *outputs * (not is_guard)]))
        constants += own
        blobs += [replace(blob, source=first + blob.source) for blob in lowered.blobs]
        first += len(part.preparation.outputs)
    parameters = (*inputs, *constants, *outputs)
    guard, direct = (Part(symbol, called, tuple(map(parameters.index, given))) for symbol, called, given in calls)
    functions = main, guard.function, direct.function
    return replace(
        main,
        parameters=parameters,
        blobs=tuple(blobs),
        scratch_bytes=max(x.scratch_bytes for x in functions),
        thread_scratch_bytes=max(x.thread_scratch_bytes for x in functions),
        detour=Detour(guard, direct),
    )


def _having(role: str, function: Function) -> list[Buffer]:
    return [x for x in function.parameters if x.role == role]


@lru_cache(maxsize=256)
def _workload(dag: Dag, *, is_guard: bool) -> tuple[Workload, list[bool]]:
    """And which inputs it takes. Convolutions that differ only in what follows them have one guard."""
    read = [not is_guard or tensor.constant or bool(tensor.symbol or dag.consumers[tensor]) for tensor in dag.inputs]
    return Workload.of(Dag(tuple(compress(dag.inputs, read)), dag.outputs)), read


@lru_cache(maxsize=128)
def _by_rule(workload: Workload, target: Target, threads: int, *, is_guard: bool) -> tuple[str, Function]:
    # Unrolled sums would take half as long again to compile, to gain nothing in a guard and 2% in a detour.
    rolled = {f"{stage.name}.unroll": 1 for stage in workload.dag.stages}
    choose = Chooser({"fusion": "none" if is_guard else "rows", **rolled})
    state = cpu.sketch(Draft(State.of(as_usual(workload.dag)), target, choose), threads, frozenset())
    state = State.of(workload.dag).apply(*state.steps) if workload.dag.symbols else state
    symbol, lowered = kernel_symbol(workload, Schedule(steps=state.steps), target), lower(state, target)
    if not is_guard:
        return f"{symbol}_direct", lowered
    *parameters, verdict = lowered.parameters  # Only its status is wanted, so this stays on the stack.
    return f"{symbol}_guard", replace(lowered, parameters=tuple(parameters), body=(Allocate((verdict,), lowered.body),))
