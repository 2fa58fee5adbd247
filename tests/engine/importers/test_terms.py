"""Conditions on sizes in a model's metadata hold exactly where Python says that they do."""

import math

import onnx
import pytest

from tests.small_models import write_text
from tilewright.errors import UserError
from tilewright.graph import given_sizes
from tilewright.importers.load import declared_inputs, load_graph
from tilewright.importers.shapes import proposed_ranges, proposed_shapes


def stating(folder, **metadata):
    model = onnx.load(path := write_text(folder / "m.onnx", "(float[a, b] x) => (float[a, b] y) { y = Relu(x) }"))
    onnx.helper.set_model_props(model, {f"tilewright.{key.replace('_', '.')}": x for key, x in metadata.items()})
    onnx.save(model, path)
    return path


def is_taken(function, *arguments):
    try:
        function(*arguments)
    except UserError:
        return False
    return True


@pytest.mark.parametrize(
    "claim",
    [
        "a % 2 == 0",
        "a * b != 6",
        "a > 2 and b <= 3",
        "not (a < 2 or b >= a)",
        "max(a, 3) == min(b, 4)",
        "(1 + a) // 2 == -1 + b",
        "a ** 2 != 9223372036854775807",
        "math.trunc(1.5 * float(a)) >= a",
    ],
)
def test_a_condition_holds_where_python_finds_it_true(tmp_path, claim):
    path = stating(tmp_path, range_a="1..4", range_b="1..4", condition_0=claim)
    ranged = load_graph(path)
    for a, b in ((a, b) for a in range(1, 5) for b in range(1, 5)):
        expected = eval(claim, {"a": a, "b": b, "math": math})
        assert is_taken(given_sizes, ranged, {"x": (a, b)}) == is_taken(load_graph, path, {"x": (a, b)}) == expected


def test_a_condition_in_floats_must_hold_over_the_whole_range(tmp_path):
    with pytest.raises(UserError, match="give one size"):
        load_graph(stating(tmp_path, range_a="1..4", range_b="1..4", condition_0="a / b > 0.5"))


def test_proposals_keep_within_the_files_ranges(tmp_path):
    inputs = declared_inputs(stating(tmp_path, range_a="3..5", range_b="200.."))
    assert proposed_shapes(inputs, {}) == {"x": (3, 200)}
    assert proposed_ranges(inputs, {}) == {"x": (range(3, 6), 200)}
