"""Any steps that lowering accepts leave the result unchanged on a GPU, and the rule schedules any DAG.

A long run: `python -m tests.engine.back_ends.gpu.test_random_bindings opencl|cuda FIRST_SEED COUNT`,
and then `--rules`, `--ranges`, both or neither.
"""

import contextlib
import os
import random
import subprocess
import sys
import traceback
from functools import partial
from unittest import mock

import pytest

from tests.engine.back_ends.gpu.kit import local_target, run_built_on_gpu
from tests.engine.schedule import test_random_steps
from tests.engine.schedule.random_programs import random_workload, varying_workload, with_random_steps
from tests.processes import PATIENCE, ROOT
from tilewright.errors import IllegalStep
from tilewright.lowering import verifier
from tilewright.lowering.ir import For
from tilewright.lowering.pipeline import lower
from tilewright.planning.space import Space
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.steps import CacheRead, CacheWrite, ComputeAt
from tilewright.tensor.dag import points
from tilewright.variants.variant import variant_names

ANNOTATIONS = (
    ("thread.x",) * 4 + ("thread.y", "block.x") * 2 + ("thread.z", "block.y", "vthread", "unroll", "vectorize")
)
MISCOMPILED_BY_POCL = {8, 25}
"""PoCL 3.1 gets these wrong when it loops over a block's threads, but not when it copies the code for each."""
MOST_TRIPS = 3000
"""Random steps leave much to one thread, which the mock driver runs slowly."""

small_ranges = partial(varying_workload, most_elements=3000)


def check(workload, schedule, target, seed):
    test_random_steps.check(workload, schedule, target, seed, partial(run_built_on_gpu, target))


def small_workload(rng, draw):
    while sum(map(points, (workload := draw(rng)).dag.stages)) > 1000:
        pass
    return workload


def trips(block):
    """How many statements one thread runs."""
    total = 0
    for statement in block:
        inner = trips(getattr(statement, "body", getattr(statement, "then", ()))) or 1
        alone = isinstance(statement, For) and not statement.annotation.is_binding
        total += inner * statement.stop if alone else inner
    return total


def with_shared_cache(state, rng):
    stage = rng.choice([stage for stage in state.stages if stage.has_loops])
    source = rng.choice([stage.name, *stage.sources, *stage.sources])
    state = state.apply(
        CacheWrite(source, "shared") if source == stage.name else CacheRead(source, (stage.name,), "shared")
    )
    return state.apply(ComputeAt(f"{source}.shared", stage.name, rng.choice(state[stage.name].loops).name))


@mock.patch.object(verifier, "ENABLED", False)  # The schedule that is kept is verified when it is built.
def stepped(seed, target, draw=random_workload):
    """Of each run of random steps, as much is kept as lowering accepts."""
    rng = random.Random(seed)
    workload = small_workload(rng, draw)
    state = Schedule().state(workload)
    for _ in range(3):
        with contextlib.suppress(IllegalStep, IndexError):
            proposed = with_random_steps(
                with_shared_cache(state, rng) if rng.random() < 0.5 else state, rng, ANNOTATIONS
            )
            for step in proposed.steps[len(state.steps) :]:
                with contextlib.suppress(IllegalStep):
                    if trips(lower(later := state.apply(step), target).body) <= MOST_TRIPS:
                        state = later
    return workload, Schedule(steps=state.steps), target


def sketched(seed, target, draw=random_workload):
    rng = random.Random(seed)
    workload = draw(rng)
    choices = {"variant": variant_names(workload, target)[-1]}
    return workload, Space(workload, target, 1).realise(choices, rng if seed % 3 else None).schedule, target


def test_random_bindings_keep_the_result(target):
    annotations = set()
    for seed in sorted(set(range(29)) - (MISCOMPILED_BY_POCL if target.gpu.api == "opencl" else set())):
        check(*(case := stepped(seed, target)), seed)
        annotations |= {loop.annotation for stage in case[1].state(case[0]).stages for loop in stage.loops}
    assert annotations >= set(ANNOTATIONS)


@pytest.mark.parametrize("seed", sorted(MISCOMPILED_BY_POCL))
def test_the_other_seeds_are_right_when_pocl_copies_threads(seed):
    local_target("opencl")
    command = [sys.executable, "-m", "tests.engine.back_ends.gpu.test_random_bindings", "opencl", str(seed), "1"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"POCL_WORK_GROUP_METHOD": "repl"}, check=True, timeout=PATIENCE)


def test_the_rule_schedules_any_dag(target):
    for seed in range(24):
        check(*sketched(seed, target), seed)


@pytest.mark.parametrize("schedule", [stepped, sketched])
def test_one_kernel_is_right_at_every_size(target, schedule):
    for seed in range(4):
        check(*schedule(seed, target, small_ranges), seed)


if __name__ == "__main__":
    verifier.ENABLED = True
    local, (first, count), failed = local_target(sys.argv[1]), map(int, sys.argv[2:4]), []
    draw = small_ranges if "--ranges" in sys.argv else random_workload
    for seed in range(first, first + count):
        try:
            check(*(sketched if "--rules" in sys.argv else stepped)(seed, local, draw), seed)
        except Exception:
            failed.append(seed)
            print(f"seed {seed}:", traceback.format_exc(limit=-3), flush=True)
    print(f"{count} programs, {len(failed)} wrong: {failed}")
    sys.exit(bool(failed))
