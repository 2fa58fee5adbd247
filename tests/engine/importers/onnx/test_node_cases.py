"""The `onnx` package's node cases: all of them in the evaluator, and a fixed sample in compiled code."""

import os
import zlib
from collections import Counter
from dataclasses import replace

from tests.engine.importers.onnx.node_cases import PASSED, REFUSED, WRONG, all_cases, loosened_faults, outcome
from tilewright.graph.evaluate import evaluate_graph
from tilewright.importers.onnx.file import ModelFile
from tilewright.importers.onnx.reader import check_supported, with_lengths
from tilewright.onnx_backend import flattened, regrouped, translated


def evaluated(model, inputs):
    file = ModelFile(model)
    check_supported(file)
    arrays, lengths = flattened(file, {f"arr_{k}": item for k, item in enumerate(inputs)})
    translator, graph = translated(with_lengths(file, lengths), arrays)
    held = [translator.outputs[item.name] for item in model.graph.output]
    return regrouped(held, evaluate_graph(graph, list(arrays.values())))


def tally(outcomes):
    assert {name: result for name, result in outcomes.items() if result[0] not in (PASSED, REFUSED)} == {}
    return Counter(kind for kind, _ in outcomes.values())


def test_every_case_is_right_or_refused_in_the_evaluator():
    assert tally({case.name: outcome(case, evaluated) for case in all_cases()})[PASSED] >= 2007


def test_a_fixed_sample_is_right_or_refused_in_compiled_code():
    sample = [case for case in all_cases() if zlib.crc32(case.name.encode()) % 32 == 0]
    counts = tally({case.name: outcome(case) for case in sample})
    assert counts == tally({case.name: outcome(case, evaluated) for case in sample})
    assert counts[PASSED] > 3 * counts[REFUSED]


def test_with_a_range_for_each_dimension_a_case_is_right_or_refused():
    """A sample. TILEWRIGHT_LOOSENED_EVERY=1 takes all."""
    every = int(os.environ.get("TILEWRIGHT_LOOSENED_EVERY", 16))
    sample = [case for case in all_cases() if "expanded" not in case.name][::every]
    found = {case.name: loosened_faults(case, apart=k % 2, least=int(k % 3 > 0)) for k, case in enumerate(sample)}
    assert {name: faults for name, faults in found.items() if faults} == {}
    assert sum(faults is not None for faults in found.values()) > len(sample) / 2


def test_a_wrong_result_is_noticed():
    case = next(case for case in all_cases() if case.name == "test_abs")
    spoilt = replace(case, data_sets=[(inputs, [1.01 * outputs[0]]) for inputs, outputs in case.data_sets])
    assert outcome(spoilt, evaluated)[0] == WRONG
