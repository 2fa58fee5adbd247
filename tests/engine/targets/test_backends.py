"""A back end is one object, and nothing else asks which one a target has."""

import ast
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tilewright
import tilewright_app
from tests.engine.kernels import run_kernel
from tilewright.errors import UserError
from tilewright.planning.space import Space
from tilewright.targets.backends import BACKENDS
from tilewright.targets.profiles import parse_profile
from tilewright.tensor import te
from tilewright.tensor.dag import Dag
from tilewright.tensor.workload import Workload

_ENGINE, _APP = Path(tilewright.__file__).parent, Path(tilewright_app.__file__).parent


def _asks_for_the_kind(node: ast.AST) -> bool:
    """Reading a target's `kind`, comparing any `kind` or a back end's name with one, or importing one back end."""
    match node:
        case ast.Attribute(owner, "kind"):
            return re.search(r"target", ast.unparse(owner), re.IGNORECASE) is not None
        case ast.Compare(ast.Attribute(attr="kind") | ast.Attribute(ast.Attribute(attr="backend"), "name")):
            return any(isinstance(x, ast.Constant) and x.value in BACKENDS for x in ast.walk(node))
        case ast.ImportFrom("tilewright.targets.backends", names):
            return any(alias.name != "Backend" for alias in names)
    return False


@pytest.mark.parametrize(
    "line",
    [
        "RULES[context.target.kind]",
        "load_target(name).kind",
        "now.kind in ('mcu', 'gpu')",
        "target.backend.name == 'cpu'",
        "from tilewright.targets.backends import GPU",
    ],
)
def test_each_way_of_asking_is_noticed(line: str) -> None:
    assert any(map(_asks_for_the_kind, ast.walk(ast.parse(line))))


def test_no_module_outside_the_targets_asks_for_a_targets_kind() -> None:
    files = [path for root in (_ENGINE, _APP) for path in root.rglob("*.py") if path.parent != _ENGINE / "targets"]
    texts = {path: text for path in files if re.search(r"\.kind|backend", text := path.read_text("utf-8"))}
    assert texts
    assert not [path for path, text in texts.items() if any(map(_asks_for_the_kind, ast.walk(ast.parse(text))))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('base = "cortex-m4"\nkind = "dsp"', "kind = 'dsp' must be 'cpu' or 'web' or 'mcu' in a profile without a"),
        ('base = "cortex-m4"\nkind = "gpu"', "kind = 'gpu' must be 'cpu' or 'web' or 'mcu' in a profile without a"),
        ('base = "cuda"\nkind = "cpu"', "kind = 'cpu' must be 'gpu' in a profile with a"),
    ],
)
def test_a_profile_must_name_a_back_end_that_suits_it(text: str, message: str) -> None:
    with pytest.raises(UserError, match=message):
        parse_profile(text)


def test_a_new_back_end_is_one_entry(monkeypatch: pytest.MonkeyPatch) -> None:
    mixed = replace(BACKENDS["cpu"], name="mixed", rule=BACKENDS["mcu"].rule, scarce_code=True, stack_bytes=16)
    monkeypatch.setitem(BACKENDS, "mixed", mixed)
    target = parse_profile('base = "host"\nkind = "mixed"')
    a, b, r = te.placeholder((9, 20)), te.placeholder((20, 11)), te.axis(20)
    workload = Workload.of(Dag((a, b), (te.compute((9, 11), lambda i, j: te.sum(a[i, r] * b[r, j], r)),)))
    first = Space(workload, target, 1).first()
    left, right = (np.random.default_rng(0).normal(size=x.shape).astype(np.float32) for x in (a, b))
    assert first.rule == "mcu.tiling"
    np.testing.assert_allclose(run_kernel(workload, first.schedule, [left, right], target)[0], left @ right, atol=1e-4)
