"""The members of a .pt2 file, as data. Its sample inputs, objects and compiled libraries are never read."""

import json
import sys
import zipfile
from pathlib import Path
from typing import Any

from tilewright.errors import UnsupportedModel, UserError

SAVE_AGAIN = "export it again, and save it with torch.export.save"
_SCHEMA = 8
"""The major version of the graph's format."""
_FLAT_PROGRAM = "serialized_exported_program.json"
"""Until PyTorch 2.7, the archive had no folders."""
_KINDS = {"weights": "serialized_state_dict.pt", "constants": "serialized_constants.pt"}
_CHUNK = 16 << 20


def zip_members(path: Path) -> list[str]:
    """There are none in what is no sound zip archive."""
    with path.open("rb") as file:
        try:
            return zipfile.ZipFile(file).namelist() if file.read(4) == b"PK\x03\x04" else []
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            return []


def is_program(path: Path) -> bool:
    """Whether it is an archive of `torch.export`'s, whatever its name."""
    return any(name == _FLAT_PROGRAM or name.partition("/")[2] == "archive_format" for name in zip_members(path))


class Archive:
    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file, self._is_flat = file, _FLAT_PROGRAM in file.namelist()
        self._members = {x.filename if self._is_flat else x.filename.partition("/")[2]: x for x in file.infolist()}
        self._name = "" if self._is_flat else self._program_name()
        if "byteorder" in self._members and self._read("byteorder") != sys.byteorder.encode():
            raise UnsupportedModel("it was saved on a computer of another byte order; export it on one like this")

    def program(self) -> Any:
        """Its JSON, of which nothing is to be trusted yet."""
        found = json.loads(self._read(_FLAT_PROGRAM if self._is_flat else f"models/{self._name}.json"))
        if (major := found["schema_version"]["major"]) != _SCHEMA:
            raise UnsupportedModel(
                f"PyTorch {found.get('torch_version', '2.4 or older')} saved it in version {major} of the format, and "
                f"version {_SCHEMA} is read; export it again with the PyTorch that is installed here"
            )
        return found

    def pickles(self) -> list[bytes]:
        """Until PyTorch 2.8, the tensors were in files of `torch.save`."""
        names = _KINDS.values() if self._is_flat else [f"data/{kind}/{self._name}.pt" for kind in _KINDS]
        return list(filter(None, (self._read(name) for name in names if name in self._members)))

    def stored(self) -> dict[str, tuple[str, Any]]:
        """For each weight or constant, the member that holds its storage, and what the archive says of it."""
        tables = {kind: f"data/{kind}/{self._name}_{kind}_config.json" for kind in _KINDS}
        return {
            name: (f"data/{kind}/{entry['path_name']}", entry)
            for kind, table in tables.items()
            if table in self._members
            for name, entry in json.loads(self._read(table))["config"].items()
        }

    def size(self, member: str) -> int:
        return self._members[member].file_size

    def fill(self, member: str, room: memoryview) -> None:
        with self._file.open(self._members[member]) as stream:
            for start in range(0, len(room), _CHUNK):
                room[start : start + _CHUNK] = stream.read(_CHUNK)

    def _read(self, member: str) -> bytes:
        return self._file.read(self._members[member])

    def _program_name(self) -> str:
        names = [name[7:-5] for name in self._members if name.startswith("models/") and name.endswith(".json")]
        if not names and any(name.startswith("data/aotinductor/") for name in self._members):
            raise UserError(
                "it holds a library that AOTInductor has compiled, and no graph; "
                "save the program itself, with torch.export.save"
            )
        if len(names) > 1 and "model" not in names:
            raise UnsupportedModel(f"it holds the programs {names}; save each in its own file, with torch.export.save")
        if not names:
            raise UserError(f"it holds no program; {SAVE_AGAIN}")
        return "model" if "model" in names else names[0]
