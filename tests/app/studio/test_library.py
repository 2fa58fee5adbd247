"""After an export: the files, the lines that call the library, and its self-test."""

import shutil
import subprocess
import sys

import pytest
from PySide6.QtGui import QGuiApplication

from tests.app.studio.driver import click, pick, type_into
from tilewright_app.studio.dialogs.export import ExportDialog
from tilewright_app.units import size


def test_an_export_shows_its_files_and_lines_and_tests_itself(studio, dense, tmp_path):
    library, folder = studio.open(dense).library, tmp_path / "my library"
    assert not library.test.isEnabled()
    studio.export(folder)
    assert library.is_shown
    items = map(library.files.topLevelItem, range(library.files.topLevelItemCount()))
    shown = {item.text(0).strip(): item.text(1).strip() for item in items}
    assert shown == {path.name: size(path.stat().st_size) for path in folder.iterdir()}

    click(library.copy)
    assert "dense_run(&inputs, &outputs, &pools)" in QGuiApplication.clipboard().text()
    click(library.language, library.language.tabRect(1).center())
    click(library.copy)
    subprocess.run([sys.executable, "-c", QGuiApplication.clipboard().text()], check=True, capture_output=True)

    click(library.test)
    assert not library.test.isEnabled()
    studio.settle()
    assert "passed on this computer" in library.notice.message.text()
    (folder / "selftest.c").write_text((folder / "selftest.c").read_text().replace("_crc() !=", "_crc() =="))
    click(library.test)
    studio.settle()
    assert "failed" in library.notice.message.text() and "weights are damaged" in library.notice.message.text()


def test_a_microcontrollers_export_may_be_a_package_with_its_input_in_the_pool(studio, dense, tmp_path):
    workspace = studio.open(dense)
    pick(workspace.controls.target, "cortex-m4")
    studio.settle()
    studio.show(workspace.memory).holding_ends.trigger()
    studio.settle()
    assert workspace.memory.holding_ends.isChecked()
    click(workspace.controls.export)
    dialog = studio.dialog(ExportDialog)
    type_into(dialog.folder, str(tmp_path / "out"))
    pick(dialog.package, "Arduino")
    click(dialog.confirm)
    studio.settle()
    assert "dense_input_x(&pools)" in (tmp_path / "out/examples/RunModel/RunModel.ino").read_text()
    assert "dense_input_x(&pools)" in workspace.library.code.toPlainText()


@pytest.mark.skipif(not shutil.which("node"), reason="Node is not installed")
def test_an_export_for_the_browser_shows_javascript_and_tests_itself_in_node(studio, dense, tmp_path):
    workspace = studio.open(dense)
    pick(workspace.controls.target, "wasm32")
    studio.settle()
    studio.export(tmp_path / "out")
    click(workspace.library.copy)
    lines = QGuiApplication.clipboard().text().encode()
    assert b", 40 ] 0" in subprocess.check_output(["node", "--input-type=module"], input=lines, cwd=tmp_path / "out")
    click(workspace.library.test)
    studio.settle()
    assert "passed in Node" in workspace.library.notice.message.text()


def test_a_self_test_that_cannot_run_says_why(studio, dense, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")  # and so no emulator
    workspace = studio.open(dense)
    pick(workspace.controls.target, "rv32imac")
    studio.settle()
    studio.export(tmp_path / "out")
    click(workspace.library.test)
    studio.settle()
    assert "qemu-system-riscv32 is not on the PATH" in workspace.library.notice.message.text()
    assert workspace.library.test.isEnabled()
