"""Commands and exit statuses as Windows has them."""

import sys

import pytest

from tilewright import whole_file
from tilewright.programs import ending, own_python, powershell_text, words_of


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["tilewright", "tune", r"C:\nets\a.onnx", "--budget", "60"], r"tilewright tune C:\nets\a.onnx --budget 60"),
        ([r"C:\Program Files\python.exe", "onnx>=1,<2"], r"& 'C:\Program Files\python.exe' 'onnx>=1,<2'"),
        (["x", "$(calc);`n", "it's ’", "", "1kb", "-a.b", "@a"], "x '$(calc);`n' 'it''s ’’' '' '1kb' '-a.b' '@a'"),
    ],
)
def test_powershell_takes_each_word_as_text(words, text):
    assert powershell_text(words) == text


def test_a_command_keeps_its_backslashes_and_loses_its_quotes(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert words_of(r'"C:\my tools\gcc.exe" -IC:\net #1') == [r"C:\my tools\gcc.exe", r"-IC:\net", "#1"]


def test_a_crash_is_named():
    assert [ending(3), ending(0xC0000005)] == ["exit status 3", "Access violation"]


def test_a_worker_is_python_itself_and_not_its_venvs_launcher(monkeypatch):
    for name, value in {"platform": "win32", "executable": "launcher.exe", "_base_executable": "python.exe"}.items():
        monkeypatch.setattr(sys, name, value)
    assert own_python() == ("python.exe", {"__PYVENV_LAUNCHER__": "launcher.exe"})


def test_a_file_that_a_scanner_has_open_is_moved_once_it_is_closed(tmp_path, monkeypatch):
    refusals, replace = [PermissionError()] * 2, type(tmp_path).replace

    def scanned(source, destination):
        if refusals:
            raise refusals.pop()
        return replace(source, destination)

    monkeypatch.setattr(whole_file, "_PAUSES", (0, 0))
    monkeypatch.setattr(type(tmp_path), "replace", scanned)
    with whole_file.whole_file(tmp_path / "file") as stream:
        stream.write(b"whole")
    assert (tmp_path / "file").read_bytes() == b"whole"
