"""The process that turns a .pt2 file into ONNX: python -m tilewright.importers.pytorch.converter FILE FOLDER

It leaves the model in the folder, and a report of its warnings or its refusal.
"""

import json
import os
import sys
import threading
import warnings
import zipfile
from pathlib import Path

from tilewright.errors import UserError
from tilewright.importers.pytorch.archive import SAVE_AGAIN, Archive
from tilewright.importers.pytorch.screening import screened

MODEL, REPORT = "model.onnx", "report.json"


def convert(source: Path, folder: Path) -> list[str]:
    """Returns the warnings."""
    try:
        with zipfile.ZipFile(source) as file:
            graph = screened((archive := Archive(file)).program())
            from tilewright.importers.pytorch import exporter, program  # Only now, since PyTorch takes seconds.

            rebuilt = program.rebuilt(archive, graph)
    except (UserError, MemoryError):
        raise
    except ImportError as error:
        raise UserError(f"PyTorch's exporter does not load ({error}); install it again") from error
    except Exception as error:  # A file of another structure can make nearly anything go wrong.
        cause = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2][:300]}"
        raise UserError(f"the program is damaged, or of an unknown version ({cause}); {SAVE_AGAIN}") from error
    with warnings.catch_warnings(record=True, action="ignore") as caught:
        warnings.filterwarnings("always", module="tilewright")
        exporter.write_onnx(rebuilt, graph.names, folder / MODEL)
    return [str(warning.message) for warning in caught]


def _end_with_parent(pipe: int) -> None:
    os.read(pipe, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # On Windows, a DLL that looks at it would wait for that read to end.
    source, folder = map(Path, sys.argv[1:])
    report: dict[str, object]
    try:
        report = {"warnings": convert(source, folder)}
    except UserError as error:
        report = {"refusal": str(error)}
    (folder / REPORT).write_text(json.dumps(report))
    os._exit(0)  # Unloading PyTorch would take another second.
