"""The window's own life: closing, and what it remembers."""

import signal
import sys

import psutil
import pytest
from PySide6.QtCore import Qt

from tests import processes
from tests.app.studio.driver import CONTROL, Studio, click, wait_until
from tilewright.records.database import Records
from tilewright_app.studio.theme import colours


def test_closing_in_mid_run_loses_nothing_and_leaves_nothing(alone, convolutions):
    """The fixture checks that no thread or process is left."""
    others = set(psutil.Process().children(recursive=True))
    tuning = alone.open(convolutions).tuning
    alone.start_tuning(600)
    wait_until(lambda: len(tuning.trials) >= 2)
    assert tuning.running and set(psutil.Process().children(recursive=True)) - others
    seen = {trial.id for trial in tuning.trials}
    alone.press(Qt.Key.Key_Q, CONTROL)
    assert not alone.window.isVisible()
    assert seen <= alone.stored()


def test_the_layout_theme_and_recent_files_are_there_next_time(alone, dense):
    light = colours().surface
    alone.open(dense).docks.docks["Roofline"].close()
    alone.choose("&View", "Theme", "Dark")
    alone.close()

    again = Studio(db=alone.db)
    try:
        assert colours().surface.lightness() < 64 < light.lightness()
        (recent,) = again.window.welcome.recent
        click(recent)
        again.settle()
        docks = again.window.workspace.docks.docks
        assert docks["Roofline"].isHidden() and not docks["Memory"].isHidden()
        again.choose("&View", "Reset the layout")
        assert not docks["Roofline"].isHidden()
    finally:
        again.close()


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_the_command_opens_a_model_and_ends_cleanly_on_ctrl_c(qapp, dense, tmp_path):
    db = tmp_path / "records.db"
    with processes.start(*processes.TILEWRIGHT, dense, "--db", db) as process:
        try:
            wait_until(lambda: db.exists() or process.poll() is not None, every=0.1)
            family = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=processes.PATIENCE)
    assert process.returncode == 0 and "Traceback" not in errors, errors
    assert not psutil.wait_procs(family, timeout=processes.PATIENCE)[1]
    with Records(db) as records:
        assert records.count() == 0


FINDER = """
import sys
from PySide6.QtGui import QFileOpenEvent
from tilewright_app.studio import main

def show(window, source):
    print(source.path.name)
    window.close()

app = main.Application([])
main.Window.open = show
for file in (sys.argv[1], "dropped.onnx"):
    main.QTimer.singleShot(0, lambda file=file: app.sendEvent(app, QFileOpenEvent(file)))
main.run()
"""


def test_a_file_that_the_finder_hands_over_is_opened_unless_it_was_an_argument():
    done = processes.run(*processes.PYTHON, FINDER, "given.onnx")
    assert (done.stdout, done.returncode) == ("dropped.onnx\n", 0), done.stderr
