"""Child processes that meet real faults: a disk that fills, a folder that they may not write, little memory."""

import os
import subprocess
import sys
from pathlib import Path

from tests.systems import require_linux

ROOT = Path(__file__).resolve().parents[1]
PYTHON = [sys.executable, "-c"]
PATIENCE = 900
"""Seconds after which something is taken to hang. No load comes near it, and no passing test waits for it."""

TILEWRIGHT = [sys.executable, "-m", "tilewright_app"]

# Root ignores a folder's permissions unless it gives up these rights.
WITHOUT_PRIVILEGE = (
    ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    if hasattr(os, "geteuid") and os.geteuid() == 0
    else []
)


def limited(**limits):
    """A prefix for a command, such as `limited(fsize=4096)`: no file can grow past that size, as on a full disk."""
    require_linux("sets Linux's limits")
    return ["prlimit", *(f"--{name}={value}" for name, value in limits.items())]


def run(*command, timeout=PATIENCE):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, cwd=ROOT)


def start(*command, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(list(map(str, command)), **pipes | {"cwd": ROOT} | options)
