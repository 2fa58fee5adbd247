"""`overview` and `profile`, in words."""

import shutil

import pytest

from tests.app.studio.models import write_convolutions
from tests.small_models import write_dense

BRIEFLY = ("--budget", 0.01, "--threads", 1)


def test_the_overview_answers_each_question(tilewright, dense):
    text = tilewright("overview", dense, *BRIEFLY).stdout
    assert "as fast as ONNX Runtime: " in text and "Agree" in text and "Next: tilewright tune." in text
    assert "Inputs 4.50 KiB, outputs 3.75 KiB" in text and "Matrix products" in text


@pytest.mark.skipif(not shutil.which("qemu-system-arm"), reason="needs qemu-system-arm")
def test_a_microcontroller_is_counted_on_qemu_with_no_device_named(tilewright, tmp_path):
    model = write_dense(tmp_path / "dense.onnx", 2)
    overview, profile = (tilewright.json(name, model, "--target", "cortex-m4") for name in ("overview", "profile"))
    assert (overview["basis"], overview["agrees"], overview["next_step"]["action"]) == ("library", True, "tune")
    assert overview["unit"] == profile["unit"] == "instructions"
    assert 2 * 48 * 40 < profile["total"] <= overview["latency"]


def test_without_qemu_source_for_another_processor_has_estimates_and_no_profile(tilewright, dense, monkeypatch):
    monkeypatch.setattr("tilewright.planning.context.emulator", lambda _: None)
    text = tilewright("overview", dense, "--target", "portable-c").stdout
    assert "This is an estimate." in text and "does not run on this computer" in text and "as fast as" not in text
    assert "Not counted: what your compiler makes differently" in text
    assert "needs a device" in tilewright.refusal("profile", dense, "--target", "portable-c")


def test_a_profile_has_each_call_of_a_repeated_kernel(tilewright, tmp_path):
    path = write_convolutions(tmp_path / "convolutions.onnx")
    found, kernels = (
        tilewright.json("profile", path, *BRIEFLY),
        tilewright.json("inspect", path, *BRIEFLY[2:])["kernels"],
    )
    expected = {name: kernel["workload"] for kernel in kernels for name in kernel["names"]}
    assert {call["name"]: call["workload"] for call in found["calls"]} == expected and found["in_model"]
    assert abs(sum(call["share"] for call in found["calls"]) - 1) < 1e-9
    assert "inside the whole model" in tilewright("profile", path, *BRIEFLY).stdout
