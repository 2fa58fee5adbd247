"""Random graphs as compiled libraries, against ONNX Runtime. Every fourth has random layouts and schedules.

Each of fixed shapes runs a second time with a NaN in its input, which must reach the same outputs in both. Each whose
sizes vary is compiled once, and runs at its least, its greatest and two awkward sizes.

python -m tests.engine.test_random_graphs [KIND] FIRST_SEED COUNT    # the long form

A KIND is ranges, for sizes that vary; pruned, for filters of zeros; or branching or branching-ranges, for channels
that are split and joined.
"""

import random
import sys
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest

from tests.engine.importers.onnx.models import in_onnxruntime
from tests.engine.random_branches import random_branching_case, random_ranged_branching_case
from tests.engine.random_graphs import random_case
from tests.engine.random_pruned import random_pruned_case
from tests.engine.random_ranges import random_ranged_case
from tests.engine.sampled import THREADS, compile_untuned, load_models, sampled_model
from tilewright.graph.channels import without_idle_channels
from tilewright.graph.evaluate import evaluate_values
from tilewright.lowering import verifier
from tilewright.targets.host import host_target

TOLERANCE = 1e-4
AGREES, DECIDED = "agrees", "float64 sides with Tilewright"
LOOSE_WITH_NAN = {"Cast", "MaxPool", "ReduceMax", "ReduceMin", "ReduceLogSumExp", "Resize"}
"""What these make of a NaN is not specified, or in ONNX Runtime depends on where it lies or on a zero weight."""
BATCH = 20
"""Graphs in one library, which share the time that linking takes."""
EMPTY_WHERE_TUNED = (27, 256)
"""Seeds of graphs with a stage that is empty at the sizes for which schedules are chosen."""


def float64_outputs(graph, inputs):
    """The outputs of a first call with float64 in place of float32, which decide between two results that are close."""
    arrays = evaluate_values(graph, dict(zip(graph.inputs, inputs, strict=True)), in_float64=True)
    return [arrays[name] for name in graph.outputs]


def compiled(seed, graph):
    model = sampled_model(graph, random.Random(seed)) if seed % 4 == 3 else compile_untuned(graph)
    return replace(model, name=f"graph{seed}")


def error(actual, expected):
    """As a share of the largest expected value, or of 1."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return np.inf
    with np.errstate(invalid="ignore"):
        apart = np.where(np.isclose(actual, expected, 0, 0, equal_nan=True), 0, np.abs(actual - expected))
    return np.nan_to_num(apart, nan=np.inf).max(initial=0) / np.abs(expected[np.isfinite(expected)]).max(initial=1)


def with_a_hole(seed, inputs):
    first, *others = inputs
    holed = first.copy()
    holed.flat[seed % holed.size] = np.nan
    return [holed, *others]


def verdict(case, graph, model, inputs):
    ours, theirs = model.run_list(inputs), in_onnxruntime(case.model, dict(zip(graph.inputs, inputs, strict=True)))
    if (apart := max(map(error, ours, theirs))) <= TOLERANCE:
        return AGREES
    own, other = (max(map(error, results, float64_outputs(graph, inputs))) for results in (ours, theirs))
    # The graph in float64 is Tilewright's reading of the file, so it may decide only a small difference.
    return DECIDED if apart < 100 * TOLERANCE and own < other else f"off by {apart:.1e}"


def verdicts(seeds, drawn=random_case):
    cases = {seed: drawn(seed) for seed in seeds}
    graphs = {seed: without_idle_channels(case.graph(), 1 + seed % 4) for seed, case in cases.items()}
    with load_models([compiled(*item) for item in graphs.items()], host_target(), THREADS) as library:
        for seed, case in cases.items():
            judge = partial(verdict, case, graphs[seed], library.model(f"graph{seed}"))
            found = judge(inputs := list(case.inputs.values()))
            if found == AGREES and LOOSE_WITH_NAN.isdisjoint(node.op_type for node in case.model.graph.node):
                found = judge(with_a_hole(seed, inputs)).replace("off by", "with a NaN, off by")
            yield (
                found if found in (AGREES, DECIDED) else f"seed {seed} is {found}:\n{onnx.printer.to_text(case.model)}"
            )


def ranged_verdicts(seeds, drawn=random_ranged_case):
    cases = {seed: drawn(seed) for seed in seeds}
    graphs = {seed: case.graph() for seed, case in cases.items()}
    with load_models([compiled(*item) for item in graphs.items()], host_target(), THREADS) as library:
        for seed, case in cases.items():
            judge = partial(verdict, case, graphs[seed], library.model(f"graph{seed}"))
            found = {judge(case.inputs(sizes)): sizes for sizes in case.sizes()}
            wrong = [f"{text} at {sizes}" for text, sizes in found.items() if text not in (AGREES, DECIDED)]
            yield f"seed {seed} is {wrong[0]}:\n{onnx.printer.to_text(case.model)}" if wrong else max(found)


def test_random_graphs_agree_with_onnx_runtime_over_their_ranges():
    assert set(ranged_verdicts([*range(10), *EMPTY_WHERE_TUNED])) <= {AGREES, DECIDED}


@pytest.mark.parametrize("first", range(0, 60, BATCH))
def test_random_graphs_agree_with_onnx_runtime(first):
    assert set(verdicts(range(first, first + BATCH))) <= {AGREES, DECIDED}


def test_random_pruned_networks_agree_with_onnx_runtime():
    assert set(verdicts(range(6), random_pruned_case)) <= {AGREES, DECIDED}


def test_random_networks_that_split_and_join_agree_with_onnx_runtime():
    assert set(verdicts([5, 11], random_branching_case)) <= {AGREES, DECIDED}


if __name__ == "__main__":
    verifier.ENABLED = True
    start, count = map(int, sys.argv[-2:])
    judged = {
        "ranges": ranged_verdicts,
        "pruned": partial(verdicts, drawn=random_pruned_case),
        "branching": partial(verdicts, drawn=random_branching_case),
        "branching-ranges": partial(ranged_verdicts, drawn=random_ranged_branching_case),
    }.get(sys.argv[1], verdicts)
    tally = Counter()
    for first in range(start, start + count, BATCH):
        for found in judged(range(first, min(first + BATCH, start + count))):
            tally[found if found in (AGREES, DECIDED) else "wrong"] += 1
            if found not in (AGREES, DECIDED):
                print(found, flush=True)
    print(f"{count} graphs: {dict(tally)}")
    sys.exit(tally["wrong"] > 0)
