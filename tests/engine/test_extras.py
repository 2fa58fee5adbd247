"""The command that adds an extra, for each way in which Tilewright may have been installed."""

import json
import shlex
import sys
from importlib import metadata

import pytest

from tilewright.extras import how_to_install, install_command


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Pretends to an installation from `project`, or from a wheel, and gives the command's words."""
    (project := tmp_path / "my café").mkdir()
    (project / "pyproject.toml").touch()

    def install(environment, maker, origin):
        (info := project / environment / "tilewright-1.dist-info").mkdir(parents=True)
        needs = "Requires-Dist: numpy\nRequires-Dist: ai-edge-litert<3,>=2.4; extra == 'litert'\n"
        (info / "METADATA").write_text(f"Name: tilewright\n{needs}Requires-Dist: pyserial; extra == 'serial'\n")
        (info / "direct_url.json").write_text(json.dumps({"url": project.as_uri(), **origin}))
        (info.parent / "pyvenv.cfg").write_text(f"home = /usr/bin\n{maker} = 1.0\n")
        monkeypatch.setattr(metadata, "distribution", lambda _: metadata.PathDistribution(info))
        monkeypatch.setattr(sys, "prefix", str(info.parent))
        words = shlex.split(install_command("litert"))
        return " ".join(word.replace(str(project), "PROJECT").replace(sys.executable, "PYTHON") for word in words)

    return install


@pytest.mark.parametrize(
    ("environment", "maker", "origin", "command"),
    [
        (".venv", "uv", {"dir_info": {"editable": True}}, "uv sync --project PROJECT --inexact --extra litert"),
        ("tool", "uv", {"dir_info": {}}, "uv pip install --python PYTHON PROJECT[litert]"),
        (".venv", "version", {"dir_info": {"editable": True}}, "PYTHON -m pip install -e PROJECT[litert]"),
        ("own", "version", {"archive_info": {}}, "PYTHON -m pip install ai-edge-litert<3,>=2.4"),
    ],
)
def test_the_command_never_asks_pypi_for_tilewright(install, environment, maker, origin, command):
    assert install(environment, maker, origin) == command


def test_nothing_can_be_added_to_the_bundle(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert not install_command("litert") and "bundle" in how_to_install("litert")
