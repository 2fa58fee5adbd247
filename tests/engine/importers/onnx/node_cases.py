"""Runs the `onnx` package's node cases through compiled code, and writes the operator table.

python -m tests.engine.importers.onnx.node_cases             # all of them; rewrites docs/operators.md
python -m tests.engine.importers.onnx.node_cases 'conv|pool' # some; writes nothing
"""

import copy
import functools
import multiprocessing
import re
import sys
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from tests.engine.importers import loosened
from tilewright import UnsupportedModel, onnx_backend
from tilewright.importers.onnx.call import OPERATORS
from tilewright.importers.onnx.file import ModelFile
from tilewright.importers.onnx.reader import check_supported, read_onnx
from tilewright.importers.refusals import MISFIT

PAGE = Path(__file__).resolve().parents[4] / "docs" / "operators.md"
PASSED, REFUSED, WRONG, CRASHED = "passed", "refused", "wrong", "crashed"

NOISY_EXPECTATIONS = {"test_dft_inverse": 1e-6, "test_dft_inverse_opset19": 1e-6}
"""Absolute tolerances for cases that store 1.9e-7, the noise of a float32 FFT, where the exact result is 0."""
DRAWN = re.compile(r"test_(bernoulli.*|training_dropout(_default)?(_mask)?)")
"""Cases that store one draw of NumPy's generator, which no runtime repeats."""


@functools.cache
def all_cases():
    with warnings.catch_warnings(action="ignore"):
        return sorted(collect_testcases(None), key=lambda case: case.name)


def compiled(model, inputs):
    return onnx_backend.run_model(model, list(inputs))


def outcome(case, run=compiled):
    """One of the four outcomes, and its detail."""
    try:
        for inputs, outputs in case.data_sets:
            for actual, expected in zip(run(case.model, inputs), outputs, strict=True):
                _compare(case, actual, expected)
    except UnsupportedModel as error:
        return CRASHED if MISFIT in str(error) else REFUSED, str(error)
    except AssertionError as error:
        return WRONG, str(error)
    except Exception as error:
        return CRASHED, repr(error)
    return PASSED, ""


def loosened_faults(case, *, apart, least=1):
    """With a range for each dimension of its inputs. None if it has none, or is refused."""
    inputs, model = case.data_sets[0][0], copy.deepcopy(case.model)
    if not all(item.type.HasField("tensor_type") for item in model.graph.input):
        return None
    arrays = {item.name: as_array(x) for item, x in zip(model.graph.input, inputs, strict=True)}
    try:
        check_supported(ModelFile(model))
        translator, _ = onnx_backend.translated(ModelFile(model), arrays)
        for name in [name for name, array in arrays.items() if name in translator.consulted or not array.size]:
            model.graph.initializer.append(onnx.numpy_helper.from_array(arrays.pop(name), name))
        shapes = {name: array.shape for name, array in arrays.items()}
        labels = loosened.labels_of(shapes, apart=apart)
        for item in model.graph.input:
            for dimension, label in zip(item.type.tensor_type.shape.dim, labels.get(item.name, ()), strict=False):
                dimension.dim_param = label
        graph = read_onnx(file := ModelFile(model), loosened.ranges_of(shapes, least))
    except UnsupportedModel as error:
        return [str(error)] if MISFIT in str(error) else None
    if not graph.given:
        return None

    def fixed_graph(others):
        return read_onnx(file, {name: array.shape for name, array in zip(arrays, others, strict=True)})

    return list(loosened.faults(graph, fixed_graph, loosened.other_inputs(list(arrays.values()), least)))


def as_array(item):
    return onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else np.asarray(item)


def _compare(case, actual, expected):
    """As ONNX's own runner does."""
    if expected is None or isinstance(expected, list):
        assert type(actual) is type(expected) and len(actual or ()) == len(expected or ())
        for pair in zip(actual or (), expected or (), strict=True):
            _compare(case, *pair)
        return
    expected = as_array(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (actual.shape, actual.dtype)
    if DRAWN.fullmatch(case.name):
        both = (actual != 0) & (expected != 0)
        assert both.any() and not actual.all()
        np.testing.assert_allclose(actual[both].astype(float), expected[both].astype(float), rtol=case.rtol)
    elif expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
    else:
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        atol = NOISY_EXPECTATIONS.get(case.name, case.atol)
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=rtol, atol=atol)


def _outcomes(cases):
    """In a child process, so that a case that kills it is reported like any other."""
    pending = list(cases)[::-1]
    while pending:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            while pending:
                case = pending.pop()
                try:
                    yield case, child.submit(outcome, case).result()
                except BrokenProcessPool:
                    yield case, (CRASHED, "the process died")
                    break


def _operator_of(case, by_name):
    """A case that spells a function out counts for that function."""
    nodes = by_name.get(re.sub(r"_expanded.*", "", case.name), case).model.graph.node
    return next((node for node in reversed(nodes) if node.op_type != "Constant"), nodes[-1]).op_type


def page(results):
    by_name, counts = {case.name: case for case, _ in results}, defaultdict(Counter)
    for case, (kind, _) in results:
        counts[_operator_of(case, by_name)][kind] += 1
    totals = sum(counts.values(), Counter())
    lines = [
        "# ONNX operators",
        "",
        f"Of the {len(results):,} node cases of onnx {onnx.__version__}, run through compiled code, "
        f"{totals[PASSED]:,} pass,",
        f"{totals[REFUSED]:,} raise `UnsupportedModel`, {totals[WRONG]} are wrong and {totals[CRASHED]} crash. "
        "This command runs them and writes this page:",
        "",
        "```\npython -m tests.engine.importers.onnx.node_cases\n```",
        "",
        "Each case is held to its own tolerance, and integers must be exact. The exceptions are",
        f"{' and '.join(f'`{name}`' for name in NOISY_EXPECTATIONS)}, which get an absolute 1e-6 in place of 1e-7:",
        "they store the rounding noise of a float32 FFT where the exact result is 0.",
        "The 10 cases of Bernoulli and of Dropout in training mode store one draw of NumPy's generator, so they are",
        "compared only where both draws keep an element.",
        "",
        "A *function* is expanded into other operators, as the specification defines it.",
        "[Sizes](sizes.md) tells how a result whose size depends on the data is bounded.",
        "Each operator also takes [ranges of sizes](models.md#operators-over-a-range).",
        "[Models](models.md) explains what is refused, and why.",
        "",
        "| Operator | Form | Cases passed | Refused |",
        "|---|---|--:|--:|",
    ]
    schemas = {s.name: s for s in onnx.defs.get_all_schemas() if s.domain == "" or s.name in counts}
    for name, schema in sorted(schemas.items()):
        form = (
            "direct" if (schema.domain, name) in OPERATORS else "function" if counts[name][PASSED] else "not supported"
        )
        lines.append(
            f"| {f'{schema.domain}.{name}'.lstrip('.')} | {form} | {counts[name][PASSED]} | {counts[name][REFUSED]} |"
        )
    others = sorted(name for domain, name in OPERATORS if name not in schemas or schemas[name].domain != domain)
    return "\n".join([*lines, "", "## Other operators", "", ", ".join(others) + ".", ""])


def main(pattern=""):
    results = []
    for case, (kind, detail) in _outcomes(case for case in all_cases() if re.search(pattern, case.name)):
        results.append((case, (kind, detail)))
        if kind in (WRONG, CRASHED):
            print(kind, case.name, " ".join(detail.split())[:300], flush=True)
    totals = Counter(kind for _, (kind, _) in results)
    print(dict(totals))
    if not pattern:
        PAGE.write_text(page(results), "utf-8")
    return 1 if totals[WRONG] or totals[CRASHED] else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
