"""Every TFLite operator against the reference kernels: all cases in the evaluator, and a sample in compiled code.

TILEWRIGHT_COMPILED_EVERY=1 pytest tests/engine/importers/tflite    # compiles them all
"""

import os
import re
import zlib

import numpy as np
import pytest

from tests.engine.importers.tflite import files
from tests.engine.importers.tflite.cases import CASES
from tests.engine.importers.tflite.test_randomness import DRAWING
from tests.engine.sampled import compile_untuned, load_models
from tests.processes import ROOT
from tilewright.graph.evaluate import evaluate_graph
from tilewright.importers.tflite.call import CONVERTERS
from tilewright.importers.tflite.reader import read_tflite
from tilewright.targets.host import host_target

CALLS = 5
COMPILED_EVERY = int(os.environ.get("TILEWRIGHT_COMPILED_EVERY", 24))
NAMES = [name for name, case in CASES.items() if files.micro or case.litert is not None or case.formula]
STATEFUL = ("variables-int8", "IF", "SVDF-int16")


def assert_same(calls, expected, steps=0):
    for actual_outputs, expected_outputs in zip(calls, expected, strict=True):
        for actual, wanted in zip(actual_outputs, expected_outputs, strict=True):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
            limit = 1e-5 * np.abs(wanted).max() if wanted.dtype.kind == "f" else steps
            np.testing.assert_allclose(actual.astype(float), wanted.astype(float), rtol=0, atol=limit)


def check(case, path, run):
    """`run(path, calls)` gives the outputs of a series of calls."""
    rng, data, main = np.random.default_rng(1), files.pack(files.describe(*case.nets)), case.nets[0]
    calls = [[slot.random(rng) for slot in main.inputs] for _ in range(CALLS)]
    path.write_bytes(data)
    actual = run(path, calls)
    assert case.is_found or [array.shape for array in actual[0]] == [slot.shape for slot in main.outputs]
    if case.micro and files.micro:
        assert_same(actual, files.run_micro(data, calls, len(main.outputs)))
    if case.formula:
        assert_same(actual, [[case.formula(*arrays).astype(main.outputs[0].dtype)] for arrays in calls])
    if case.litert is not None:
        assert_same(actual, files.run_litert(data, calls, case.optimized), case.litert)


def evaluated(path, calls):
    graph, states = read_tflite(path, {}), {}
    return [evaluate_graph(graph, arrays, states) for arrays in calls]


def compiled(path, calls):
    """The series runs twice, with a reset in between."""
    with load_models([compile_untuned(read_tflite(path, {}))], host_target(), 1) as library:
        model = library.model()
        first = [model.run_list(arrays) for arrays in calls]
        model.reset()
        np.testing.assert_equal([model.run_list(arrays) for arrays in calls], first)
    return first


@pytest.mark.parametrize("name", NAMES)
def test_operator_agrees_with_the_reference_kernels(name, tmp_path):
    check(CASES[name], tmp_path / "case.tflite", evaluated)


@pytest.mark.parametrize("name", [n for n in NAMES if zlib.crc32(n.encode()) % COMPILED_EVERY == 0 or n in STATEFUL])
def test_compiled_operator_agrees_with_the_reference_kernels(name, tmp_path):
    check(CASES[name], tmp_path / "case.tflite", compiled)


def test_every_operator_has_a_case_and_is_in_the_docs():
    tested = {op.name for case in CASES.values() for net in case.nets for op in net.ops} | DRAWING.keys()
    documented = set(re.findall(r"\w+", (ROOT / "docs" / "tflite.md").read_text("utf-8")))
    documented |= {f"STABLEHLO_{name}" for name in documented}
    assert (CONVERTERS.keys() - tested, tested - documented) == (set(), set())
