"""What the studio proposes, keeps and says about a model's shapes, device and precision."""

import shutil

import pytest
from PySide6.QtCore import Qt

from tests.app.studio.driver import CONTROL, click, click_row, pick, type_into, wait_until
from tests.app.studio.models import write_inputs, write_quantised
from tilewright.records.database import Records
from tilewright.schedule import Schedule
from tilewright_app.studio.dialogs.profile import ProfileDialog
from tilewright_app.studio.dialogs.shapes import ShapesDialog

needs_qemu = pytest.mark.skipif(not shutil.which("qemu-system-arm"), reason="needs qemu-system-arm")


def shapes_in(dialog):
    return {name: field.text() for name, field in dialog.shapes.items()}


def test_the_proposed_shapes_agree_and_follow_an_edit(studio, tmp_path):
    declared = {
        "input_ids": ("batch", "sequence"),
        "attention_mask": ("batch", "past_sequence + sequence"),
        "past_0": (2, "batch", 3, "past_sequence", 4),
    }
    workspace = studio.drop(write_inputs(tmp_path / "decoder.onnx", **declared))
    dialog = studio.dialog(ShapesDialog)
    assert shapes_in(dialog) == {"input_ids": "1x1", "attention_mask": "1x128", "past_0": "2x1x3x127x4"}
    type_into(dialog.shapes["input_ids"], "5x3")
    assert shapes_in(dialog) == {"input_ids": "5x3", "attention_mask": "5x130", "past_0": "2x5x3x127x4"}
    click(dialog.confirm)
    studio.settle()
    assert workspace.document.graph.values["past_0"].shape == (2, 5, 3, 127, 4)


def pools_of(workspace):
    return [(pool.name, pool.limit) for pool in workspace.document.target.pools]


def limit_the_workspace(studio):
    studio.choose("&Model", "Edit the target profile…")
    dialog = studio.dialog(ProfileDialog)
    type_into(dialog.entries["name"], "sram")
    type_into(dialog.entries["limit"], "64 KiB")
    click(dialog.confirm)
    studio.settle()


@needs_qemu
@pytest.mark.parametrize(("target", "afterwards"), [("host", "cortex-m4"), ("cortex-m4", "cortex-m4")])
def test_edited_pools_stay_when_a_device_is_chosen(studio, dense, target, afterwards):
    workspace = studio.open(dense)
    pick(workspace.controls.target, target)
    studio.settle()
    limit_the_workspace(studio)
    pick(workspace.controls.device, "qemu")
    studio.settle()
    assert (workspace.document.target.name, pools_of(workspace)) == (afterwards, [("sram", 65536)])

    for device, name in (("qemu", "cortex-m4"), ("local", "host")):
        studio.press(Qt.Key.Key_D, CONTROL)
        studio.settle()
        panel = studio.window.tabs.currentWidget()
        click_row(panel.table, [entry.name for entry in panel.table.rows].index(device))
        click(panel.use)
        studio.settle()
        assert (workspace.document.target.name, pools_of(workspace)) == (name, [("sram", 65536)])


def test_an_edited_profile_stays_on_offer_after_another_target(studio, dense):
    workspace = studio.open(dense)
    limit_the_workspace(studio)
    for target, pools in (("aarch64-linux", []), ("host, edited", [("sram", 65536)])):
        pick(workspace.controls.target, target)
        studio.settle()
        assert pools_of(workspace) == pools


@needs_qemu
def test_the_automatic_device_of_a_microcontroller_is_qemu_and_predictions_are_counts(studio, dense):
    workspace = studio.open(dense)
    pick(workspace.controls.target, "cortex-m4")
    studio.settle()
    assert workspace.controls.device.currentText() == "automatic"
    studio.tune_until(lambda: workspace.tuning.trials or not workspace.tuning.running)
    assert "QEMU" in workspace.tuning.trials[0].key.device
    table = workspace.search.trials
    wait_until(lambda: table.rows)
    titles, *_, first = table.cells()
    measured, predicted = (first[titles.index(f"{title} (instructions)")] for title in ("Time", "Predicted"))
    assert measured / 10 < predicted < measured * 10


def rules_stored(studio, workspace):
    with Records(studio.db) as records:
        return [trial.rule for trial in records.trials() if trial.workload == workspace.document.kernel.workload]


@pytest.mark.parametrize("pinning", [False, True])
def test_a_schedule_that_is_only_looked_at_keeps_its_rule(studio, dense, pinning):
    workspace = studio.open(dense)
    rule, tree = workspace.document.kernel_figures.rule, studio.show(workspace.loops).tree
    if pinning:
        studio.press(Qt.Key.Key_P, CONTROL)
        studio.settle()
    click_row(tree, 0)
    studio.settle()
    assert rules_stored(studio, workspace) == [rule]
    assert "hand" not in workspace.loops.verdict.text()


def test_undoing_an_edit_does_not_make_the_first_schedule_a_hand_edit(studio, dense):
    workspace = studio.open(dense)
    rule = workspace.document.kernel_figures.rule
    workspace.editing.change(Schedule())
    studio.settle()
    studio.press(Qt.Key.Key_Z, CONTROL)
    studio.settle()
    assert rules_stored(studio, workspace) == ["hand", rule]


def test_the_precision_of_a_quantised_model_is_int8(studio, dense, tmp_path):
    assert "float32" in studio.open(dense).document.machine_text
    workspace = studio.open(write_quantised(tmp_path / "quantised.onnx"))
    assert workspace.controls.precision.isVisible() and workspace.controls.precision.currentText() == "int8"
    assert workspace.document.machine_text == "host, int8, 1 thread"
