"""What a user is shown of an exported folder is true: the lines compile and run, and the self-test sees damage."""

import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tilewright
from tests.small_models import WEIGHTS, write_dense
from tilewright.api.exported import read_package

AWKWARD = 'it\'s "x"\\ */ é\n'


def write_awkward(path):
    nodes = [helper.make_node("Cast", ["main"], ["number"], to=TensorProto.FLOAT)]
    nodes += [helper.make_node("Add", [AWKWARD, "number"], ["sum"]), helper.make_node("Exp", ["sum"], ["int"])]
    inputs = [
        helper.make_tensor_value_info(AWKWARD, TensorProto.FLOAT, (3,)),
        helper.make_tensor_value_info("main", TensorProto.BOOL, ()),
    ]
    graph = helper.make_graph(nodes, "g", inputs, [helper.make_tensor_value_info("int", TensorProto.FLOAT, (3,))])
    onnx.save(helper.make_model(graph), path)
    return path


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    with tilewright.load(write_awkward(folder / "2 möchte.onnx"), threads=1) as model:
        model.export(folder / "Bob's \\库")
    return read_package(folder / "Bob's \\库")


def test_the_files_are_those_in_the_folder_with_the_library_first(awkward):
    assert {file.name: file.bytes for file in awkward.files} == {
        path.name: path.stat().st_size for path in awkward.folder.iterdir()
    }
    assert awkward.files[0].name == awkward.manifest["library"] and all(file.purpose for file in awkward.files)


def test_the_c_lines_compile_by_their_own_command_and_run(awkward, tmp_path):
    folder = shutil.copytree(awkward.folder, tmp_path / "copy")
    lines = awkward.c_lines(awkward.models[0])
    (folder / "main.c").write_text(lines)
    command = lines.splitlines()[0].strip("/* ").split()
    subprocess.run([*command, "-Wall", "-Werror", "-o", "main"], cwd=folder, check=True)
    subprocess.run(["./main"], cwd=folder, check=True)


def test_the_python_lines_run_from_anywhere(awkward, tmp_path):
    lines = awkward.python_lines(awkward.models[0])
    done = subprocess.run([sys.executable, "-B", "-c", lines], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == f"{np.exp(np.zeros(3, np.float32))}\n"


@pytest.mark.parametrize(
    ("target", "where", "emulator"),
    [
        ("host", "on this computer", None),
        ("portable-c", "as C, compiled for this computer", None),
        ("cortex-m4", "under QEMU's mps2-an386", "qemu-system-arm"),
        ("aarch64-linux", "under qemu-aarch64", "qemu-aarch64"),
    ],
)
def test_the_self_test_passes_and_tells_a_wrong_output(tmp_path, target, where, emulator):
    if emulator and not shutil.which(emulator):
        pytest.skip(f"needs {emulator}")
    with tilewright.load(write_dense(tmp_path / "dense.onnx", 2), target=target, threads=1) as model:
        model.export(folder := tmp_path / "my library")
    before = sorted(folder.iterdir())
    result = tilewright.self_test(folder)
    assert (result.passed, result.where, result.output) == (True, where, "passed")
    assert sorted(folder.iterdir()) == before

    test = folder / "selftest.c"
    test.write_text(test.read_text().replace("known_y[] = {\n", "known_y[] = {\n{7, -2.5},\n"))
    result = tilewright.self_test(folder)
    assert not result.passed
    assert result.output.startswith("dense: y[7] is ") and result.output.endswith(", but should be -2.5\nFAILED")


def test_damaged_weights_fail_and_a_target_that_nothing_runs_gets_the_reason(tmp_path, monkeypatch):
    with tilewright.load(write_dense(tmp_path / "dense.onnx", 2), target="cortex-m4") as model:
        model.export(tmp_path / "out")
    assert read_package(tmp_path / "out").python_lines("dense") is None
    if shutil.which("qemu-system-arm"):
        library = tmp_path / "out" / "libdense.a"
        library.write_bytes(library.read_bytes().replace(WEIGHTS[5, 5].tobytes(), bytes(4)))
        assert "the weights are damaged" in tilewright.self_test(tmp_path / "out").output
    monkeypatch.setenv("PATH", "")
    with pytest.raises(tilewright.UserError, match="cannot run: qemu-system-arm is not on the PATH"):
        tilewright.self_test(tmp_path / "out")
    (tmp_path / "out" / "selftest.c").unlink()
    with pytest.raises(tilewright.UserError, match=r"has lost selftest\.c"):
        tilewright.self_test(tmp_path / "out")
    with pytest.raises(tilewright.UserError, match="holds no exported library"):
        tilewright.self_test(tmp_path)
