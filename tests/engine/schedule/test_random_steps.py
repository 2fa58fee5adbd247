"""Any legal steps leave the result unchanged.

A long run: `python -m tests.engine.schedule.test_random_steps FIRST_SEED COUNT [--rules] [--ranges]`.
"""

import json
import random
import sys
import traceback

import numpy as np
import pytest

from tests.engine.kernels import THREADS, call_fenced, run_built, vector_widths
from tests.engine.schedule.random_programs import random_calls, random_workload, varying_workload, with_random_steps
from tilewright.codegen.kernel import build_kernel
from tilewright.lowering import verifier
from tilewright.planning.space import Space
from tilewright.schedule.schedule import Schedule
from tilewright.tensor.evaluate import evaluate


def _run_here(kernel, inputs):
    return run_built(kernel, inputs, call_fenced)


def check(workload, schedule, target, seed, run=_run_here):
    """One compiled kernel serves every size."""
    kernel = build_kernel(workload, schedule, target, "kernel")
    for inputs in random_calls(workload, seed):
        sizes = [int(x) for x, tensor in zip(inputs, workload.dag.inputs, strict=True) if tensor.symbol]
        for output, expected in zip(run(kernel, inputs), evaluate(workload.dag, inputs), strict=True):
            np.testing.assert_array_equal(output, expected, err_msg=f"seed {seed} at {sizes}\n{schedule.to_python()}")


def stepped(seed, draw=random_workload):
    rng = random.Random(seed)
    workload = draw(rng)
    state = with_random_steps(Schedule().state(workload), rng)
    return workload, Schedule(steps=state.steps), rng.choice(vector_widths())


def sketched(seed, draw=random_workload):
    rng = random.Random(seed)
    workload, target = draw(rng), rng.choice(vector_widths())
    space = Space(workload, target, rng.choice((1, THREADS)))
    candidate = space.realise({"variant": "direct"}, rng if seed % 3 else None)
    return workload, candidate.schedule, target


@pytest.mark.parametrize("first", range(0, 240, 40))
def test_random_steps_keep_the_result(first):
    for seed in range(first, first + 40):
        check(*stepped(seed), seed)


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_the_rules_schedule_any_dag(first):
    for seed in range(first, first + 40):
        check(*sketched(seed), seed)


@pytest.mark.parametrize("schedule", [stepped, sketched])
def test_one_kernel_is_right_at_every_size(schedule):
    for seed in range(16):
        check(*schedule(seed, varying_workload), seed)


def test_any_history_comes_back_from_json_and_from_python():
    for seed in range(150):
        workload, schedule, _ = stepped(seed)
        names = {}
        exec(schedule.to_python(), names)
        for copy in (Schedule.from_json(json.loads(json.dumps(schedule.to_json()))), names["schedule"]):
            assert copy == schedule
            assert [s.loops for s in copy.state(workload).stages] == [s.loops for s in schedule.state(workload).stages]


if __name__ == "__main__":
    verifier.ENABLED = True
    first, count = map(int, sys.argv[1:3])
    failed, draw = [], varying_workload if "--ranges" in sys.argv else random_workload
    for seed in range(first, first + count):
        print(seed, end="\r", file=sys.stderr)
        try:
            check(*(sketched if "--rules" in sys.argv else stepped)(seed, draw), seed)
        except Exception:
            failed.append(seed)
            print(f"seed {seed}:", traceback.format_exc(limit=-3))
    print(f"{count} programs, {len(failed)} wrong: {failed}")
    sys.exit(bool(failed))
