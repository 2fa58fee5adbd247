"""What was open comes back at the next start, however the last one ended."""

import contextlib
import json
import tomllib
from dataclasses import replace

import pytest
from PySide6.QtCore import Qt

from tests import processes
from tests.app.cli.test_build import write_project
from tests.app.studio.driver import Studio, click
from tests.app.studio.test_projects import answer, open_project, press, said
from tests.kills import assert_all_end, descendants
from tests.small_models import write_dense
from tilewright.api.options import Machine, Source
from tilewright.targets import Pool, load_target

WORK = """
import dataclasses, sys
from pathlib import Path
from PySide6.QtWidgets import QApplication
from tests.app.studio.driver import Studio, pause, wait_until
from tests.app.studio.test_projects import open_project, reshape
from tilewright.api.projects.session import read_session
from tilewright.targets import Pool, load_target
application, studio = QApplication([]), Studio()
model, project, rules = map(Path, sys.argv[1:])
open_project(studio, project)
reshape(studio, "7x48")
workspace = studio.open_with_usual_shapes(model)
workspace.controls.use_target(dataclasses.replace(load_target("x86-64-v3"), pools=(Pool("sram", limit=99999),)))
workspace.document.change_machine(device="local", threads=2)
workspace.load_rules(rules)
source = dataclasses.replace(workspace.document.source, shapes={"x": (3, 48)}, typical={}, cut_outputs=("y",))
workspace.document.open(dataclasses.replace(source, schedule_rules={"MatMul": "mine"}))
studio.settle()
print("ready", flush=True)
pause(900)
"""

CRASH = """
import os
from PySide6.QtWidgets import QApplication
from tests.app.studio.driver import Studio
from tilewright.service import handlers
handlers.read_graph = lambda _: os.kill(os.getpid(), 9)
application, studio = QApplication([]), Studio()
studio.settle()
"""


@pytest.fixture
def again(alone):
    """It starts the studio once more. The fixture's own window is closed, and checks for leaks."""
    alone.close()

    @contextlib.contextmanager
    def started():
        with contextlib.closing(Studio()) as studio:
            studio.settle()
            yield studio

    return started


def test_all_that_was_set_up_comes_back_after_a_kill_and_changed_rules_are_asked_about(again, tmp_path):
    model, project, ran = write_dense(tmp_path / "m.onnx", "batch"), write_project(tmp_path / "p"), tmp_path / "ran"
    (rules := tmp_path / "rules.py").write_text("")
    with processes.start(*processes.PYTHON, WORK, model, project, rules) as first:
        assert first.stdout.readline() == "ready\n", first.communicate()
        children = descendants(first)
        first.kill()
    assert_all_end(children)
    with again() as studio:
        own, loose = studio.window.workspaces
        assert studio.window.workspace is loose and loose.document.is_open
        assert loose.document.source == Source(model, {"x": (3, 48)}, (), ("y",), {"MatMul": "mine"})
        target = replace(load_target("x86-64-v3"), pools=(Pool("sram", limit=99999),))
        assert loose.document.machine == Machine(target, "local", 2, None, (rules,))
        studio.window.bring_forward(own)
        assert studio.window.isWindowModified() and "5x48" in project.read_text()
        press(studio, Qt.Key.Key_S)
        assert "7x48" in project.read_text()
        press(studio, Qt.Key.Key_W)
    rules.write_text(f"open({str(ran)!r}, 'w').close()")
    with again() as studio:
        assert len(studio.window.workspaces) == 1 and str(rules) in said(studio) and not ran.exists()
        answer(studio, "Run")
        assert ran.exists()


def test_a_project_that_was_never_agreed_to_is_asked_about_again(again, tmp_path):
    project = write_project(tmp_path / "p", 'rules = "rules.py"')
    project.with_name("rules.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with again() as studio:
        open_project(studio, project).document.change_machine(threads=2)
    with again() as studio:
        assert "rules.py" in said(studio) and not (tmp_path / "ran").exists()
        answer(studio, "Open without")
    with again() as studio:
        press(studio, Qt.Key.Key_S)
    assert tomllib.loads(project.read_text()).items() >= {"rules": "rules.py", "threads": 2}.items()
    assert not (tmp_path / "ran").exists()


def test_a_model_that_ends_the_start_is_left_closed_at_the_next(again, dense):
    with again() as studio:
        studio.drop(dense)
    assert processes.run(*processes.PYTHON, CRASH).returncode == -9
    with again() as studio:
        assert not studio.window.workspaces and "left that closed" in said(studio)
    with again() as studio:
        click(studio.window.welcome.notice.buttons["Open it again"])
        studio.settle()
        assert studio.window.workspace.document.is_open


def test_a_damaged_note_or_a_project_that_has_gone_does_not_stop_the_start(again, data_folder, tmp_path):
    gone = {"format": 1, "restoring": False, "front": 0, "open": [{"project": str(tmp_path / "a.tilewright")}, 7]}
    for text, told in (('{"format": 1, "op', ""), (json.dumps(gone), "no such project")):
        (data_folder / "session.json").write_text(text)
        with again() as studio:
            assert not studio.window.workspaces and told in said(studio)


def test_what_the_command_names_opens_beside_what_came_back(again, tmp_path):
    model, project = write_dense(tmp_path / "m.onnx", "batch"), write_project(tmp_path / "p")
    with again() as studio:
        shapes = studio.open_with_usual_shapes(model).document.source.shapes
    with again() as studio:
        studio.window.machine = Machine("cortex-m4")
        studio.window.open_given([Source(model), Source(project)])
        studio.settle()
        loose, own = (workspace.document for workspace in studio.window.workspaces)
        assert (loose.source.shapes, loose.target.name, own.target.name) == (shapes, "cortex-m4", "host")
