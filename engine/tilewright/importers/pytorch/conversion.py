"""The ONNX model of a .pt2 file. Another process makes it, once for each content, so this one never loads PyTorch."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

from tilewright.cache import cache_key, kept_folder
from tilewright.errors import UserError
from tilewright.extras import how_to_install
from tilewright.importers.pytorch import converter
from tilewright.programs import NO_WINDOW, crash

_PACKAGES = ("torch", "onnxscript", "onnx_ir")
_OLDEST_TORCH = (2, 13)

_converted: dict[str, Path] = {}


def require_extra() -> None:
    importlib.invalidate_caches()  # It may have been installed while the studio was open.
    if not all(map(importlib.util.find_spec, _PACKAGES)):
        raise UserError(f"reading a PyTorch model needs the extra 'torch'; {how_to_install('torch')}")
    version = importlib.metadata.version("torch")
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TORCH:
        raise UserError(
            f"reading a PyTorch model needs PyTorch {'.'.join(map(str, _OLDEST_TORCH))} or later, which the extra "
            f"'torch' has, and this is {version}; {how_to_install('torch')}"
        )


def converted(path: Path) -> Path:
    facts = path.stat()
    key = _key(path.absolute(), facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)
    if key not in _converted or not _converted[key].exists():
        folder = kept_folder(key, functools.partial(_convert, path))
        _converted[key] = folder / converter.MODEL
        for warning in json.loads((folder / converter.REPORT).read_text())["warnings"]:
            warnings.warn(f"{path}: {warning}", stacklevel=1)
    return _converted[key]


@functools.lru_cache
def _key(path: Path, *_version: int) -> str:
    require_extra()
    with path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").digest()
    here = Path(__file__).parent
    source = [x.read_bytes() for x in (*sorted(here.glob("[!.]*.py")), here.parent / "terms.py")]
    return cache_key("pytorch", content, *source, *map(importlib.metadata.version, _PACKAGES))


def _convert(path: Path, folder: Path) -> None:
    command = [sys.executable, "-P", "-m", converter.__name__, str(path.absolute()), str(folder)]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,  # It ends when this is closed.
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        creationflags=NO_WINDOW,
    ) as process:
        assert process.stdout is not None
        last_words = process.stdout.read().decode(errors="replace").strip().rpartition("\n")[2]
        status = process.wait()
    if status:
        cause = f"{crash(status)}, as when memory runs out" if crash(status) else last_words
        raise UserError(f"PyTorch ended while it converted the model ({cause}); try torch.onnx.export yourself")
    if refusal := json.loads((folder / converter.REPORT).read_text()).get("refusal"):
        raise UserError(refusal)
