"""The command that adds one of Tilewright's extras to the environment that it runs in. Tilewright is not on PyPI."""

import json
import shlex
import sys
from importlib import metadata
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from tilewright.programs import command_text


def install_command(extra: str) -> str:
    """Empty for the desktop bundle, to which nothing can be added."""
    if getattr(sys, "frozen", False):
        return ""
    own, environment = metadata.distribution("tilewright"), Path(sys.prefix)
    settings = environment / "pyvenv.cfg"
    is_uvs = settings.is_file() and any(line.startswith(b"uv ") for line in settings.read_bytes().splitlines())
    origin = json.loads(own.read_text("direct_url.json") or "{}")
    project = Path(url2pathname(urlparse(origin["url"]).path)) if "dir_info" in origin else None
    pip = ["uv", "pip", "install", "--python", sys.executable] if is_uvs else [sys.executable, "-m", "pip", "install"]
    if project is None or not (project / "pyproject.toml").is_file():
        # What a wheel or a URL was is no longer known to be there, but the extra's own packages are on PyPI.
        needs = (line.partition(";") for line in own.requires or ())
        words = [*pip, *(need.strip() for need, _, marker in needs if extra in shlex.split(marker))]
    elif is_uvs and environment.resolve() == (project / ".venv").resolve():
        words = ["uv", "sync", "--project", str(project), "--inexact", "--extra", extra]
    else:
        words = [*pip, *["-e"] * bool(origin["dir_info"].get("editable")), f"{project}[{extra}]"]
    return command_text(words)


def how_to_install(extra: str) -> str:
    """The end of an error's message."""
    command = install_command(extra)
    return f"install it with: {command}" if command else "the desktop bundle lacks it, so install Tilewright with pip"
