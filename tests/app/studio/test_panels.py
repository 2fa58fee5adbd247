"""Records, memory pools, checks, rules and devices."""

import json
import shutil
import time
from importlib.resources import files

import numpy as np
import pytest
from PySide6.QtCore import Qt
from PySide6.QtTest import QTest

from tests.app.studio.driver import CONTROL, click, click_row, drag, entries, pick, type_into, wait_until
from tests.app.studio.models import write_padded
from tests.small_models import dense_input, write_dense
from tilewright.records.database import Records
from tilewright.records.entries import Trial
from tilewright.schedule.schedule import Schedule
from tilewright.service import handlers
from tilewright.targets.profiles import load_target
from tilewright_app.studio.dialogs.compare import CompareDialog
from tilewright_app.studio.dialogs.profile import ProfileDialog
from tilewright_app.studio.dialogs.source import RuleDialog


def time_two_schedules(studio, workspace):
    for schedule in (workspace.editing.schedule, Schedule()):
        workspace.editing.change(schedule)
        studio.settle()


def test_trials_are_filtered_shown_and_compared(studio, dense):
    workspace = studio.open(dense)
    time_two_schedules(studio, workspace)
    records = studio.show(workspace.records)
    pick(records.scope, "The selected kernel")
    pick(records.order, "Oldest first")
    studio.settle()
    first, second = records.table.rows
    assert first.id < second.id

    click_row(records.table, 0)
    studio.settle()
    assert workspace.editing.inspection.schedule == Schedule.from_json(first.schedule)
    click_row(records.table, 1, CONTROL)
    click(records.compare)
    left, right = (view.toPlainText() for view in studio.dialog(CompareDialog).views)
    assert "vectorize" in left and "vectorize" not in right
    assert left.count("\n") == right.count("\n")

    pick(records.status, "Failed")
    studio.settle()
    assert not records.table.rows


def test_exported_records_are_imported_by_a_drop(studio, dense, tmp_path):
    workspace = studio.open(dense)
    time_two_schedules(studio, workspace)
    records, path = studio.show(workspace.records), tmp_path / "mine.json"
    pick(records.scope, "The selected kernel")
    entries(records.tools)["Export…"].trigger()
    studio.give_file(path)
    studio.settle()
    document = json.loads(path.read_text())
    assert len(document["trials"]) == 2
    document["trials"][0]["created"] -= 1000
    document["trials"][0]["seconds"] = 1e-9
    path.write_text(json.dumps(document))

    studio.drop(path)
    studio.settle()
    assert records.notice.message.text().startswith("Imported 1 trial;")
    assert studio.show(workspace.kernels).table.rows[0].seconds == 1e-9


def test_another_releases_times_are_marked_and_its_best_schedule_is_timed_again(studio, dense):
    workspace = studio.open(dense)
    (kernel,) = workspace.kernels.table.rows
    with Records(studio.db) as records:
        key = workspace.document.figures.key
        old = records.add(Trial(kernel.workload, key, Schedule().to_json(), "ok", 1e-12, compiler="1"))
    studio.empty()
    workspace = studio.open(dense)
    table = studio.show(workspace.records).table
    shown = table.topLevelItem([trial.id for trial in table.rows].index(old.id))
    assert "stale · correct" in [shown.text(n).strip() for n in range(table.columnCount())]
    assert workspace.kernels.table.rows[0].stale and workspace.controls.latency.text().startswith("about ")
    assert studio.show(workspace.overview).reason.text().startswith("Another release timed")
    workspace.editing.warm_up()
    studio.settle()
    (kernel,) = studio.show(workspace.kernels).table.rows
    assert (kernel.schedule, kernel.stale, kernel.measured) == (Schedule(), False, True)
    assert kernel.seconds > 1e-12


def edit_pools(studio, *pools):
    """Gives the profile's editor these workspace pools, each a name and a limit."""
    studio.choose("&Model", "Edit the target profile…")
    dialog = studio.dialog(ProfileDialog)
    for number, (name, limit) in enumerate(pools):
        if number:
            click(dialog.add)
        type_into(dialog.entries["name"], name)
        type_into(dialog.entries["limit"], limit)
    return dialog


def test_a_buffer_dragged_to_another_pool_is_pinned_there(studio, convolutions, tmp_path):
    workspace = studio.open(convolutions)
    edit_pools(studio, ("near", "64 KiB"), ("far", "1 MiB")).save(tmp_path / "board.toml")
    studio.settle()
    assert {pool.name: pool.limit for pool in load_target(tmp_path / "board.toml").pools}["near"] == 65536

    picture = studio.show(workspace.memory).map
    areas = {usage.pool.name: (usage, area) for usage, area in picture.areas()}
    buffer = next(buffer for buffer in picture.plan.buffers if buffer.kind == "activation")
    other = "far" if buffer.pool == "near" else "near"
    drag(picture, picture.box_of(buffer, *areas[buffer.pool]).center().toPoint(), areas[other][1].center().toPoint())
    studio.settle()
    (moved,) = [b for b in workspace.document.memory.buffers if b.name == buffer.name]
    assert (moved.pool, moved.pinned) == (other, True)

    pick(workspace.controls.target, "host")
    studio.settle()
    assert not workspace.notice.isVisible()
    assert not any(buffer.pinned for buffer in workspace.document.memory.buffers)


def search_until_stopped(_context, _plan, progress):
    """A real search may be over before the click. Reporting ends a job that has been stopped."""
    while True:
        progress(0, 1)
        time.sleep(0.02)


def test_a_point_of_latency_against_ram_is_picked(studio, tmp_path, monkeypatch):
    workspace = studio.open(write_padded(tmp_path / "padded.onnx"))
    panel = studio.show(workspace.tradeoff)
    with monkeypatch.context() as patch:
        patch.setattr(handlers, "tradeoffs", search_until_stopped)
        click(panel.find_plans)
        wait_until(lambda: workspace.document.stoppable and workspace.controls.stop.isVisible())
        click(workspace.controls.stop)
        studio.settle()
    assert not panel.points and panel.find_plans.isEnabled() and not workspace.controls.stop.isVisible()

    click(panel.find_plans)
    studio.settle()
    fastest, *_, smallest = panel.table.rows
    assert smallest.bytes < fastest.bytes and smallest.latency > fastest.latency
    click_row(panel.table, len(panel.points) - 1)
    studio.settle()
    click(panel.use)
    studio.settle()
    assert workspace.document.memory.bytes_of("workspace") <= smallest.bytes
    assert panel.table.rows[0] == fastest


def test_a_pool_that_is_too_small_names_its_shortfall(studio, convolutions):
    workspace = studio.open(convolutions)
    studio.show(workspace.code)
    dialog = edit_pools(studio, ("tiny", "plenty"))
    click(dialog.confirm)
    assert "plenty" in dialog.problem.text()
    type_into(dialog.entries["limit"], "100")
    click(dialog.confirm)
    studio.settle()
    assert "pool 'tiny' is" in workspace.notice.message.text() and workspace.notice.isVisible()
    click(workspace.notice.buttons["Show the memory"])
    assert workspace.memory.is_shown


def test_planners_are_shown_side_by_side(studio, convolutions):
    memory = studio.show(studio.open(convolutions).memory)
    entries(memory.planners)["Exact, for up to 2 s"].trigger()
    studio.settle()
    assert memory.rival.isVisible()
    assert (memory.map.plan.planner, memory.rival.plan.planner) == ("exact", "greedy")


def test_a_dropped_profile_becomes_the_target(studio, dense, tmp_path):
    workspace, path = studio.open(dense), tmp_path / "Mine.TOML"
    path.write_bytes((files("tilewright_resources") / "targets" / "aarch64-linux.toml").read_bytes())
    studio.drop(path)
    studio.settle()
    assert workspace.controls.target.currentText() == "Mine.TOML"
    code = studio.show(workspace.code)
    assert any("fmla" in line.text for line in code.listing.forms["Assembly"])


def test_a_gpu_shows_its_bindings_launches_and_ptx_with_no_driver(studio, dense):
    workspace = studio.open(dense)
    workspace.editing.change(Schedule())
    pick(workspace.controls.target, "cuda-sm90")
    studio.settle()
    loops = studio.show(workspace.loops)
    threads = [int(line.text.split()[-1][:-1]) for line, _ in loops.tree.lines if line.text.startswith("thread.x")]
    launch = loops.launches.rows[0]
    assert loops.launches.isVisible() and launch.threads[0] == threads[0] and 0 < launch.occupancy <= 1
    code = studio.show(workspace.code)
    click(code.forms, code.forms.tabRect(code.forms.count() - 1).center())
    studio.settle()
    assert code.language == "PTX" and ".entry" in code.text.toPlainText() and "spill" not in code.finding.text()

    pick(workspace.controls.target, "host")
    studio.settle()
    assert code.language == "Assembly" and not studio.show(loops).launches.isVisible()


@pytest.mark.skipif(not shutil.which("qemu-system-arm"), reason="needs qemu-system-arm")
def test_a_device_brings_its_target_and_times_in_its_own_unit(studio, dense):
    workspace = studio.open(dense)
    studio.press(Qt.Key.Key_D, CONTROL)
    studio.settle()
    panel = studio.window.tabs.currentWidget()
    click_row(panel.table, [entry.name for entry in panel.table.rows].index("qemu"))
    click(panel.use)
    studio.settle()
    assert studio.window.workspace is workspace and workspace.document.target.name == "cortex-m4"
    workspace.editing.change(Schedule())
    studio.settle()
    assert "instructions" in workspace.loops.verdict.text()
    assert "Best (instructions)" in next(workspace.kernels.table.cells())

    for box, choice, machine in (
        (workspace.controls.target, "host", ("host", None)),
        (workspace.controls.device, "qemu", ("cortex-m4", "qemu")),
    ):
        pick(box, choice)
        studio.settle()
        assert (workspace.document.target.name, workspace.document.machine.device) == machine


def test_a_check_agrees_and_then_points_to_the_node_that_differs(studio, dense, tmp_path):
    pytest.importorskip("onnxruntime")
    workspace = studio.open(dense)
    check = workspace.check
    np.savez(tmp_path / "mine.npz", x=dense_input(workspace.document.graph.values["x"].shape[0]))
    studio.drop(tmp_path / "mine.npz")
    studio.settle()
    assert check.is_shown and check.verdict.text().startswith("Agrees with")

    # The reference reads the file anew, so that it now runs another model than the one that is open.
    dense.write_bytes(dense.read_bytes().replace(b'"\x04Relu', b'"\x04Tanh'))
    click(check.random)
    studio.settle()
    assert "The first node that differs is 'stem/Relu_1'" in check.verdict.text()
    assert workspace.document.selection.node == "stem/Relu_1"


def test_a_marked_stage_is_tuned_by_a_rule_from_a_file(studio, tmp_path):
    workspace = studio.open(write_dense(tmp_path / "dense.onnx", 12))
    studio.choose("&Model", "Load custom rules…")
    studio.give_file(files("tilewright_resources") / "rules" / "row_panels.py")
    studio.settle()
    studio.choose("&Kernel", "Set a schedule rule…")
    dialog = studio.dialog(RuleDialog)
    pick(dialog.rule, "row_panels")
    click(dialog.confirm)
    studio.settle()
    assert "schedule_rule=row_panels" in studio.show(workspace.dag).heading.text()
    studio.tune_until(lambda: "cpu.row_panels" in {trial.rule for trial in workspace.search.trials.rows})


def test_devices_are_listed_added_and_tested(studio, tmp_path):
    studio.press(Qt.Key.Key_D, CONTROL)
    studio.settle()
    panel = studio.window.tabs.currentWidget()
    click_row(panel.table, [entry.name for entry in panel.table.rows].index("local"))
    click(panel.test)
    studio.settle()
    assert panel.table.chosen()[0].state == "works" and "right result" in panel.log.toPlainText()

    type_into(panel.address, "abacus")
    QTest.keyClick(panel.address, Qt.Key.Key_Return)
    assert "abacus" in panel.notice.message.text() and "abacus" not in panel.entries

    type_into(panel.address, f"serial:{tmp_path / 'unplugged'}")
    QTest.keyClick(panel.address, Qt.Key.Key_Return)
    click(panel.test)
    studio.settle()
    assert panel.table.chosen()[0].state == "failed" and "unplugged" in panel.log.toPlainText()
