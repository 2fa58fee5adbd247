""".pt2 files, against what PyTorch computes. One file takes the whole way, through the converter's own process."""

import io
import json
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

import tilewright
from tests import processes
from tests.pytorch_files import (
    convert_in_process,
    members_of,
    module_of,
    pytorch,
    saved,
    tagger,
    tagger_inputs,
    write_members,
    write_tagger,
)
from tilewright.errors import UserError
from tilewright.importers.load import load_graph
from tilewright.importers.onnx.file import onnx_path, open_model
from tilewright.importers.shapes import MissingShapes
from tilewright.quantizing.preparing import self_contained


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """As a GPU would have saved it."""
    members = members_of(write_tagger(path := tmp_path_factory.mktemp("program") / "tag ger.pt2"))
    for name in (name for name in members if name.endswith(".json")):
        text = json.dumps(members[name])
        members[name] = json.loads(text.replace('"type": "cpu", "index": null', '"type": "cuda", "index": 1'))
    assert "cuda" in json.dumps(members["models/model.json"])
    return write_members(path, members)


@pytest.fixture
def in_process(monkeypatch):
    convert_in_process(monkeypatch)


def assert_close(actual, expected, tolerance=1e-5):
    expected = expected.detach().double().numpy()
    assert actual.shape == expected.shape
    assert np.abs(actual.astype("f8") - expected).max() <= tolerance * np.abs(expected).max()


def test_a_file_is_one_library_for_its_ranges_and_agrees_with_pytorch(program):
    module = tagger()
    with tilewright.load(program, threads=1) as model:
        assert {name: shape for name, (shape, _) in model.inputs.items()} == dict.fromkeys(
            ("ids", "mask"), (range(1, 5), range(3, 13))
        )
        for ids, mask in (tagger_inputs(*sizes) for sizes in ((1, 3), (4, 12), (3, 7))):
            actual, expected = model.run(ids=ids, mask=mask), module(ids, 3, mask=mask)
            assert list(actual) == ["scores", "more_0", "more_1"]
            for own, theirs in zip(actual.values(), (expected["scores"], *expected["more"]), strict=True):
                assert_close(own, theirs)
        assert model.check({"ids": ids, "mask": mask}).agrees
    described = tilewright.describe(program, tensor="norm.running_mean")
    assert (described["shape"], tilewright.describe(program)["format"]) == ([4], "PyTorch")


def test_sizes_outside_the_files_ranges_are_refused(program):
    assert load_graph(program, {"ids": (1, range(4, 9))}).name == "tag ger"
    for shape in ((5, 3), (1, 2), (1, range(3, 14))):
        with pytest.raises(UserError, match=r"tag ger.pt2: input 'ids' has shape \(ids_0=1..4, ids_1=3..12\)"):
            load_graph(program, {"ids": shape})


def test_a_copy_builds_in_a_project_with_neither_pytorch_nor_a_converter(program, tmp_path):
    onnx_path(program)
    shutil.copy(program, tmp_path / "copy.bin")
    project = 'format = 1\nthreads = 1\noutput = "out"\n[[models]]\npath = "copy.bin"\nshape = ["ids=1x3"]\n'
    (tmp_path / "app.tilewright").write_text(project)
    script = f"""import sys, tilewright
from tilewright.importers.pytorch import conversion
conversion._convert = sys.exit
tilewright.build_project({str(tmp_path / "app.tilewright")!r})
assert not {{"torch", "onnxscript", "sympy"}} & sys.modules.keys()"""
    result = processes.run(*processes.PYTHON, script)
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "out" / "manifest.json").read_text())["models"]


def test_a_refusal_and_a_crash_come_back_from_the_converter(program, tmp_path, monkeypatch):
    members = members_of(program)
    members["models/model.json"]["schema_version"]["major"] = 9
    with pytest.raises(UserError, match=r"new.pt2: PyTorch 2\..* version 9 of the format.*export it again"):
        load_graph(path := write_members(tmp_path / "new.pt2", members))
    start = subprocess.Popen
    failing = [sys.executable, "-c", "raise MemoryError('no room')"]
    monkeypatch.setattr(subprocess, "Popen", lambda words, **x: start(failing if "-m" in words else words, **x))
    with pytest.raises(UserError, match=r"PyTorch ended .*no room"):
        load_graph(path)


def test_buffers_are_state_and_sizes_keep_to_the_branch_that_was_traced(in_process, tmp_path):
    torch = pytorch()

    def forward(self, x, y, z):
        self.total.mul_(0.5).add_(x[::2] @ y[1:])
        self.calls += 1
        self.unread.zero_()
        return self.total * self.calls + (z.sum() if z.shape[0] % 3 == 0 else z.max())

    module = module_of(forward, total=torch.ones(2), calls=torch.tensor(2), unread=torch.ones(1))
    half = torch.export.Dim("half", min=2, max=6)
    sizes = ({0: 2 * half}, {0: half + 1}, {0: torch.export.Dim.DYNAMIC})
    path = saved(tmp_path / "sums.pt2", module, *map(torch.randn, (8, 5, 6)), dynamic_shapes=sizes)
    with pytest.raises(MissingShapes, match=r"input 'z' has dynamic shape \(z_0=2..\); give --shape z="):
        load_graph(path)
    with pytest.raises(UserError, match="exported for sizes where z_0 % 3 == 0"):
        load_graph(path, {"z": (4,)})
    with tilewright.load(path, shapes={"z": [range(3, 10)]}, threads=1) as model:
        calls = [list(map(torch.randn, sizes)) for sizes in ((4, 3, 3), (12, 7, 9), (6, 4, 6))]
        expected = [module(*inputs) for inputs in calls]
        for inputs, result in zip(calls, expected, strict=True):
            (actual,) = model.run(*inputs).values()
            assert_close(actual, result)
        with pytest.raises(UserError, match="a call changes its buffer"):
            self_contained(open_model(path))
        model.reset()
        assert_close(model.run(*calls[0])["output"], expected[0])
        for wrong in ((4, 3, 4), (5, 3, 3), (4, 4, 3)):
            with pytest.raises(UserError):
                model.run(*map(torch.randn, wrong))


@pytest.mark.parametrize("version", ["2.7", "2.8"])
def test_the_pickled_weights_of_older_versions_are_read(in_process, tmp_path, monkeypatch, version):
    """The older file also has bfloat16 weights, and stands for one so large that they go beside the ONNX model."""
    torch = pytorch()
    dtype = torch.bfloat16 if version == "2.7" else torch.float32
    module, x = torch.nn.Linear(64, 8).to(dtype), torch.randn(2, 64).to(dtype)
    members = members_of(saved(tmp_path / "new.pt2", module, x))
    torch.save(dict(module.named_parameters()), weights := io.BytesIO())
    graph = members["models/model.json"]
    if version == "2.7":
        old = {"serialized_exported_program.json": graph, "serialized_state_dict.pt": weights.getvalue()}
    else:
        old = {"archive_format": b"pt2", "models/model.json": graph, "data/weights/model.pt": weights.getvalue()}
        monkeypatch.setattr("tilewright.importers.pytorch.exporter.MOST_INLINE_BYTES", 0)
    path = write_members(tmp_path / "old.pt2", old, "" if version == "2.7" else "old/")
    with tilewright.load(path, threads=1) as model:
        given = x.float().numpy().astype(ml_dtypes.bfloat16 if version == "2.7" else "f4")
        assert_close(model.run(given)["output"], module(x), 1e-2 if version == "2.7" else 1e-5)
        if version == "2.8":
            assert onnx.load(onnx_path(path), load_external_data=False).graph.initializer[0].external_data
            assert model.check().agrees


def test_a_norm_in_training_mode_is_refused_since_the_exporter_would_change_it(in_process, tmp_path):
    torch = pytorch()
    with pytest.raises(UserError, match=r"training mode.*model.eval\(\)"):
        load_graph(saved(tmp_path / "norm.pt2", torch.nn.BatchNorm1d(2), torch.randn(3, 2)))


def test_a_module_is_read_for_inference_and_left_as_it_was(tmp_path):
    torch = pytorch()

    def forward(self, x, mask):
        self.calls += 1
        return self.drop(self.norm(x)) * mask, (x * 1e-9 + 1e-9).sqrt()

    nn = torch.nn
    module = module_of(forward, norm=nn.BatchNorm1d(3), drop=nn.Dropout(), idle=nn.ReLU().eval(), calls=torch.zeros(1))
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    example = {"x": torch.rand(1, 3), "mask": np.ones((1, 3), "f4")}
    with tilewright.load(module, example, shapes={"x": (range(1, 6), 3)}, threads=1) as model:
        assert [part.training for part in module.modules()] == [True, True, True, False]
        assert all(torch.equal(before[name], tensor) for name, tensor in module.state_dict().items())
        x, mask = torch.rand(5, 3), torch.rand(5, 3)
        for actual, expected in zip(model.run(x, mask).values(), module.eval()(x, mask), strict=True):
            assert_close(actual, expected)
        assert model.export(tmp_path / "out")["models"][0]["name"].lower() == "net"


def test_a_program_in_memory_keeps_the_names_of_its_dimensions_and_warns_of_dropout():
    torch = pytorch()
    sizes = ({0: torch.export.Dim("batch", max=3), 1: torch.export.Dim("tokens")},)
    program = torch.export.export(torch.nn.Dropout(), (torch.ones(2, 5),), dynamic_shapes=sizes)
    asked = r"^model: input 'input' has dynamic shape \(batch=1..3, tokens=1..\)"
    with pytest.warns(UserWarning, match="dropout is random"), pytest.raises(MissingShapes, match=asked):
        tilewright.load(program)


def test_what_the_exporter_assumes_of_sizes_is_a_condition():
    """It fixes an adaptive pool's windows at the example's."""
    torch = pytorch()
    with pytest.raises(UserError, match="exported for sizes where input_2"):
        tilewright.load(torch.nn.AdaptiveAvgPool2d(2), torch.ones(1, 1, 8, 8), shapes={"input": (1, 1, 6, 8)})


def test_what_cannot_be_exported_is_explained():
    torch = pytorch()
    branching = module_of(lambda self, x: x if x.sum() > 0 else -x)
    for arguments, cause in (
        ((branching,), "Net needs example inputs"),
        ((branching, torch.ones(2)), "PyTorch cannot export Net: .*data-dependent"),
        (({"weight": torch.ones(2)},), "a dict cannot be exported"),
        (("example:cnn", torch.ones(2)), "for a file, give shapes="),
    ):
        with pytest.raises(UserError, match=cause):
            tilewright.load(*arguments)
    assert branching.training
