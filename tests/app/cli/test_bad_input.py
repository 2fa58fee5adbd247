"""Each fault gives exit 2 and a message that names the thing and the way out."""

import numpy as np
import onnx
import pytest

from tests.small_models import dense_input
from tilewright_app.cli.options import byte_count, seconds
from tilewright_resources.examples.network import Network


@pytest.mark.parametrize("command", ["inspect", "tune", "bench", "check", "plan", "studio"])
def test_a_missing_model_is_named(tilewright, tmp_path, command, data_folder):
    assert "gone.onnx: there is no such file" in tilewright.refusal(command, tmp_path / "gone.onnx")
    assert not data_folder.exists()


def test_the_faults_of_several_files_make_one_message(tilewright, dense, tmp_path):
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "half.onnx").write_bytes(dense.read_bytes()[:4000])
    message = tilewright.refusal("export", tmp_path / "empty.onnx", dense, tmp_path / "half.onnx", "-o", tmp_path / "o")
    assert "empty.onnx" in message
    assert "half.onnx" in message
    assert not (tmp_path / "o").exists()


def test_every_unsupported_operator_is_listed_and_no_name_reaches_the_terminal_raw(tilewright, tmp_path):
    net = Network("odd")
    net.scope = "\x1b[2J[bold]"
    x = net.input("x", (4,))
    net.node("Add", net.node("Frobnicate", x), net.node("Quux", x))
    onnx.save(net.finish("y", (4,)), tmp_path / "odd.onnx")
    message = tilewright.refusal("inspect", tmp_path / "odd.onnx")
    assert all(part in message for part in ("odd.onnx", "Frobnicate", "Quux", "\\x1b[2J[bold]"))


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ([], "give --shape x=1x48"),
        (["--shape", "2x48"], "INPUT=1x128"),
        (["--shape", "x=2,48"], "--shape x=1x128"),
        (["--shape", "x=-1x48"], "whole numbers"),
        (["--shape", "x=2x49"], "(batch, 48)"),
        (["--shape", "X=2x48"], "the inputs are 'x'"),
        (["--shape", "x=2x48", "--shape", "x=3x48"], "twice"),
        (["--shape", "x=2x48", "--target", "z80"], "cortex-m4"),
        (["--shape", "x=2x48", "--device", "toaster"], "local"),
        (["--shape", "x=2x48", "--precision", "fp4"], "float32"),
        (["--shape", "x=2x48", "--threads", "0"], "--threads"),
        (["--shape", "x=2x48", "--threads", "2", "--target", "cortex-m4"], "from 1 to 1"),
    ],
)
def test_a_wrong_option_is_explained(tilewright, dynamic, options, told):
    assert told in tilewright.refusal("inspect", dynamic, *options)


def test_lists_of_shapes_must_be_equally_long(tilewright, dynamic, tmp_path):
    lists = ["--shape", "a=1,2", "--shape", "b=1,2,3"]
    assert "'a' has 2 and 'b' has 3" in tilewright.refusal("export", dynamic, "-o", tmp_path / "o", *lists)


@pytest.mark.parametrize(
    ("arrays", "told"),
    [
        ({"input": dense_input()}, "The model's inputs are 'x'"),
        ({"x": dense_input().astype(np.float64)}, "must be float32, not float64"),
        ({"x": dense_input(3)}, "(24, 48)"),
    ],
)
def test_wrong_inputs_are_explained_and_no_output_is_written(tilewright, dense, tmp_path, arrays, told):
    np.savez(tmp_path / "in.npz", **arrays)
    assert told in tilewright.refusal("run", dense, "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz")
    assert not (tmp_path / "out.npz").exists()


def test_run_never_writes_over_what_it_reads(tilewright, dense, tmp_path):
    np.savez(tmp_path / "in.npz", dense_input())
    for file in (tmp_path / "in.npz", dense):
        assert "another file" in tilewright.refusal("run", dense, "--inputs", tmp_path / "in.npz", "--outputs", file)


def test_a_target_that_cannot_run_here_is_refused_before_any_work(tilewright, dense):
    assert "--device" in tilewright.refusal("tune", dense, "--target", "aarch64-linux")
    assert "export it" in tilewright.refusal("bench", dense, "--target", "cortex-m4")


def test_an_export_folder_that_is_a_file_is_refused_before_the_budget_is_spent(tilewright, dense, data_folder):
    assert "which is a file" in tilewright.refusal("tune", dense, "--budget", "1h", "--export", dense)
    assert not data_folder.exists()


def test_a_mistyped_command_gets_a_suggestion(tilewright):
    assert "did you mean 'tune'" in tilewright.refusal("tnue", "model.onnx")


def test_the_studio_says_when_there_is_no_display(tilewright, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"):
        monkeypatch.delenv(name, raising=False)
    assert "needs a display" in tilewright.refusal()


def test_times_and_sizes_take_units():
    assert [seconds(text) for text in ("90", "0.5", "1e1", "2 s", "3m", "8H")] == [90, 0.5, 10, 2, 180, 28800]
    assert [byte_count(text) for text in ("1048576", "1_000", "16k", "1 MiB")] == [1048576, 1000, 16384, 1048576]


@pytest.mark.parametrize("text", ["", "0", "-1", "nan", "inf", "1,5", "soon"])
def test_a_budget_is_a_time_above_zero(tilewright, dense, text):
    assert "write seconds as 60" in tilewright.refusal("tune", dense, f"--budget={text}")
