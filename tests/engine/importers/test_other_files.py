"""A file of weights or of code gets the lines that convert it, and is never unpickled."""

import pickle
import textwrap
from pathlib import Path

import pytest

from tests.pytorch_files import pytorch, write_members
from tilewright.errors import UserError
from tilewright.importers.load import load_graph
from tilewright.importers.pytorch.archive import is_program


def advice(path):
    with pytest.raises(UserError) as caught:
        load_graph(path)
    return str(caught.value)


def lines_in(message):
    return textwrap.dedent("\n".join(line for line in message.splitlines() if line.startswith("    ")))


@pytest.mark.parametrize(
    ("name", "contents", "call"),
    [
        ("it's {a}.pt", {"data.pkl": b""}, "torch.export.save"),
        ("pytorch_model.bin", {"data.pkl": b""}, "weights_only=True"),
        ("last.ckpt", {"data.pkl": b""}, "['state_dict']"),
        ("tarred.pth", b"././@PaxHeader", "torch.export.save"),
        ("script.pt", {"data.pkl": b"", "constants.pkl": b""}, "torch.jit.load"),
        ("renamed.pt2", {"data.pkl": b""}, "renamed-exported.pt2"),
        ("model.safetensors", b'\x10\0\0\0\0\0\0\0{"weight": {}}  ', "safetensors.torch.load_model"),
        ("model.keras", {"config.json": b""}, "model.export"),
        ("model.h5", b"\x89HDF\r\n\x1a\n", "model.export"),
    ],
)
def test_the_lines_are_python_and_name_the_file(tmp_path, name, contents, call):
    path = tmp_path / name
    write_members(path, contents) if isinstance(contents, dict) else path.write_bytes(contents)
    compile(lines := lines_in(advice(path)), name, "exec")
    assert call in lines and repr(str(path)) in lines


def test_a_pickle_is_not_loaded(tmp_path):
    marking = type("Marking", (), {"__reduce__": lambda _: (Path.touch, (tmp_path / "marker",))})
    (path := tmp_path / "model.pth").write_bytes(pickle.dumps(marking()))
    assert "torch.export" in advice(path) and not (tmp_path / "marker").exists()


def test_a_truncated_program_is_called_so(tmp_path):
    path = write_members(tmp_path / "model.pt2", {"archive_format": b"pt2"})
    path.write_bytes(path.read_bytes()[:-30])
    assert "truncated" in advice(path)


def test_the_lines_for_a_state_dictionary_work(tmp_path):
    torch = pytorch()
    torch.save(torch.nn.PReLU().state_dict(), path := tmp_path / "model.pth")
    exec(lines_in(advice(path)), {"YourModel": torch.nn.PReLU})
    assert is_program(tmp_path / "model.pt2")
