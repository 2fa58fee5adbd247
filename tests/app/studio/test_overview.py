"""The overview fills in by itself and is never stale; a profile's findings lead on; no kernel is above the peak."""

import re
from dataclasses import replace

import numpy as np
import onnx
import pytest
from PySide6.QtCore import QPoint, Qt
from PySide6.QtGui import QGuiApplication

from tests.app.studio.driver import CONTROL, click, click_row, pick, type_into, wait_until
from tests.small_models import write_dense, write_long_running
from tilewright.api import advice
from tilewright.api.race import PEERS
from tilewright.records.database import Records
from tilewright.records.entries import OK, Trial
from tilewright.schedule.schedule import Schedule
from tilewright_app.studio.dialogs.export import ExportDialog
from tilewright_app.studio.dialogs.limits import LimitsDialog
from tilewright_resources.examples.network import Network


def measured(studio, workspace):
    """The headline, once the measuring has ended."""
    wait_until(lambda: not workspace.surveying.is_measuring and not workspace.tuning.running)
    studio.settle()
    assert not workspace.surveying.problem
    return workspace.overview.headline.text()


def test_it_fills_in_by_itself_and_leads_from_tuning_to_an_export(studio, tmp_path):
    workspace = studio.open(write_long_running(tmp_path / "waves.onnx"))
    panel, surveying = workspace.overview, workspace.surveying
    assert panel.is_shown and panel.headline.text().startswith("About ") and "estimate" in panel.detail.text()
    click(panel.automatic, QPoint(8, panel.automatic.height() // 2))
    assert measured(studio, workspace).endswith("s fast as ONNX Runtime") and panel.outputs.value.text() == "✓ Agree"
    assert [part.name for part in panel.bars.parts] == ["Tilewright", "ONNX Runtime"]
    first = surveying.overview

    workspace.controls.seconds.setValue(600)
    click(panel.step)
    assert workspace.tuning.running and surveying.overview is None
    wait_until(lambda: workspace.document.figures.measured)
    assert workspace.search.is_shown and "ONNX Runtime" not in workspace.controls.latency.text()
    click(workspace.controls.stop)
    assert measured(studio, workspace).endswith("s fast as ONNX Runtime") and panel.is_shown
    assert surveying.overview is not first and workspace.document.time(first.latency) in panel.detail.text()
    assert f"{surveying.overview.speedup:.2f}× ONNX Runtime" in workspace.controls.latency.text()

    for speedup, step in ((0.5, "Profile the model"), (2, "Export the library…")):
        surveying.overview = replace(surveying.overview, rival_latency=speedup * surveying.overview.latency)
        surveying.changed.emit()
        studio.settle()
        assert panel.step.text() == step
    workspace.tuning.saving = 0.25
    assert workspace.tuning.summary.endswith(" s · 25% less time")
    click(panel.step)
    type_into(studio.dialog(ExportDialog).folder, str(tmp_path / "library"))
    click(studio.dialog(ExportDialog).confirm)
    studio.settle()

    assert studio.show(panel).step.text() == "Save the project"
    click(panel.step)
    studio.give_file(tmp_path / "waves.tilewright")
    studio.settle()
    assert (tmp_path / "waves.tilewright").exists() and panel.step.text() == "Show the library"
    click(panel.step)
    assert workspace.library.is_shown


def test_a_model_opens_on_its_overview_whatever_view_the_last_had_in_front(studio, dense, convolutions):
    studio.open(convolutions)
    studio.press(Qt.Key.Key_H, CONTROL)
    assert studio.window.workspace.history.is_shown
    panel = studio.open(dense).overview
    assert panel.is_shown and panel.flash.name.text() == "Library, without its code"


def test_ram_and_flash_are_two_fields_and_a_model_that_cannot_fit_leads_back_to_them(studio, convolutions):
    workspace = studio.open(convolutions)
    panel = workspace.overview
    pick(workspace.controls.target, "cortex-m4")
    studio.settle()
    assert re.fullmatch(r"About [\d,]+,000 instructions a run", panel.headline.text())
    click(panel.limits)
    dialog = studio.dialog(LimitsDialog)
    type_into(dialog.entries["ram_bytes"], "100")
    type_into(dialog.entries["flash_bytes"], "plenty")
    click(dialog.confirm)
    assert dialog.problem.text().startswith("Flash cannot be 'plenty'")
    type_into(dialog.entries["flash_bytes"], "256 KB")
    click(dialog.confirm)
    studio.settle()
    assert re.fullmatch("✗ .* of 100 B", panel.ram.value.text()) and not workspace.notice.isVisible()
    assert re.fullmatch(r"\d.* of 256 KiB", panel.flash.value.text()), "no mark while the code is not counted"
    assert panel.limits.isVisible()

    click(panel.step)
    studio.settle()
    assert workspace.tradeoff.notice.message.text().startswith("No plan fits")
    click(workspace.tradeoff.notice.buttons["Change the limits…"])
    dialog = studio.dialog(LimitsDialog)
    assert [entry.text() for entry in dialog.entries.values()] == ["100", "256 KiB"]
    type_into(dialog.entries["ram_bytes"], "64k")
    click(dialog.confirm)
    studio.settle()
    assert not workspace.tradeoff.notice.isVisible() and "Should fit" in studio.show(panel).ram.toolTip()


def test_a_pin_or_another_target_takes_the_measured_figures_away(studio, dense, monkeypatch):
    monkeypatch.setitem(PEERS, "onnxruntime", replace(PEERS["onnxruntime"], module="no_such_runtime"))
    workspace = studio.open(dense)
    panel, surveying = workspace.overview, workspace.surveying
    click(panel.again)
    assert not measured(studio, workspace).startswith("About") and "is not installed" in panel.detail.text()
    click(panel.copy)
    assert "onnxruntime" in QGuiApplication.clipboard().text() and panel.outputs.value.text() == "Not compared"

    studio.show(workspace.loops)
    workspace.editing.change(Schedule())
    studio.settle()
    studio.press(Qt.Key.Key_P, CONTROL)
    studio.settle()
    assert surveying.overview.basis != "library" and [*surveying.overview.figures.schedules.values()] == [Schedule()]

    pick(workspace.controls.target, "aarch64-linux")
    assert surveying.overview is None
    studio.show(panel)
    assert panel.headline.text().startswith("About ") and "cannot run aarch64-linux" in panel.detail.text()


def test_a_finding_tunes_its_kernel_and_the_profile_then_goes(studio, convolutions, monkeypatch):
    monkeypatch.setattr(advice, "_REACHABLE", 1e3)  # so that every kernel has room, however fast this machine is
    monkeypatch.setattr("tilewright.api.figures._OVERHEAD_CYCLES", 0)
    workspace = studio.open(convolutions)
    panel = studio.show(workspace.profile)
    click(panel.start)
    studio.settle()
    assert sorted(call.name for call in panel.table.rows) == sorted(workspace.document.links.kernels)
    click_row(panel.table, 3)
    assert workspace.document.selection.kernel == panel.table.rows[3].name
    stakes = [row.finding.at_stake for row in panel.findings]
    assert stakes == sorted(stakes, reverse=True)

    row = next(row for row in panel.findings if row.finding.action == "tune_kernel")
    workspace.controls.seconds.setValue(600)
    click(row.button)
    wait_until(lambda: row.finding.workload in {trial.workload.hash for trial in workspace.tuning.trials})
    click(workspace.controls.stop)
    studio.settle()
    assert workspace.document.kernel.workload.hash == row.finding.workload
    assert panel.profile is None and "has changed" in panel.placeholder.text()


@pytest.mark.parametrize(
    ("variant", "speed", "share"),
    [("winograd 2x2", 1.5, 1.5 * 16 / 36), ("winograd 4x4", 3, 3 * 36 / 144), ("direct", 500, 1)],
)
def test_no_kernel_is_shown_above_the_peak_or_the_roof(studio, tmp_path, variant, speed, share):
    """`speed` is the plain algorithm's operations over the peak. The last is faster than the peaks allow at all."""
    net, channels = Network("filter"), {"direct": 32, "winograd 2x2": 48, "winograd 4x4": 64}[variant]
    net.conv(net.input("image", (1, channels, 16, 16)), (channels, channels), 3)
    onnx.save(net.finish("y", (1, channels, 16, 16)), tmp_path / "filter.onnx")
    workspace = studio.open(tmp_path / "filter.onnx")
    figures = workspace.document.figures
    (kernel,), seconds = figures.workloads.values(), 2 * 9 * channels**2 * 16**2 / (speed * figures.peak_flops)
    with Records(studio.db) as records:
        records.add(Trial(kernel.workload, figures.key, Schedule(variant).to_json(), OK, seconds))
    studio.press(Qt.Key.Key_R, CONTROL)
    table = studio.show(workspace.kernels).table
    click_row(table, 0)
    cells = {column.title: table.topLevelItem(0).text(n).strip() for n, column in enumerate(table.columns)}
    assert (cells["Algorithm"], cells["Peak"]) == (variant, f"{share:.0%}" if share < 1 else "–")
    assert ("faster than the" in table.rows[0].finding) == (share == 1)
    assert table.rows[0].share_of_peak == pytest.approx(share)

    studio.press(Qt.Key.Key_9, CONTROL)
    studio.settle()
    ((x,), (y,)), roof = workspace.roofline.plot.items["selected"].getData(), np.log10(workspace.roofline.roof)
    assert y <= np.interp(x, *roof.T) + 1e-9


@pytest.mark.usefixtures("impatient")
def test_a_search_with_nothing_more_to_gain_ends_early_and_says_so(studio, tmp_path):
    workspace = studio.open(write_dense(tmp_path / "dense.onnx"))
    workspace.controls.seconds.setValue(600)
    click(workspace.overview.step)
    wait_until(lambda: not workspace.tuning.running)
    assert "ended early" in studio.show(workspace.search).summary.text()
