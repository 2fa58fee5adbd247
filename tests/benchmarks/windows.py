"""Tilewright itself under Wine, from tuning to export, and its exports as MinGW and CMake build them.

    python -m tests.benchmarks.windows FOLDER [MODEL] [--budget SECONDS]

FOLDER keeps a Windows Python with this checkout's wheel, and Wine's prefix: 2 GB. It needs wine, micromamba, uv, cmake
and x86_64-w64-mingw32-gcc. Each step prints `ok` or its output, and any failure makes the exit status 1.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.processes import ROOT, TILEWRIGHT

MINGW = "x86_64-w64-mingw32-gcc"
WORKERS = """
import os, sys
from tilewright.workers.pool import Workers
with Workers(1) as workers:
    assert workers.call(os.getpid) == workers.slots()[0].worker.pid
    assert workers.call(eval, "__import__('sys').prefix") == sys.prefix != sys.base_prefix
"""
TRIALS = """
import sqlite3
counts = dict(sqlite3.connect("data/records.db").execute("SELECT status, count(*) FROM trials GROUP BY status"))
print(counts)
assert counts["ok"] >= 64, "too few to train the cost model; give a larger --budget"
"""
LOADER = """
import os, shutil, sys, numpy as np
sys.path.insert(0, "out")
from net_loader import Library
with Library() as library:
    model = library.model()
    assert all(np.isfinite(y).all() for y in model.run_list([np.zeros(x["shape"], x["dtype"]) for x in model.inputs]))
os.rename("out/net.dll", "net.dll")
shutil.copy("net.dll", "out")
os.remove("net.dll")  # It has been unloaded.
"""


def prepared(folder):
    """The command of a venv's Python, which on Windows is a launcher."""
    base, venv = folder / "winpy", folder / "venv"
    overrides = "ucrtbase=n,b;mscoree,mshtml,winedbg.exe,winemenubuilder.exe="  # NumPy needs Microsoft's C library.
    os.environ.update(WINEPREFIX=str(folder / "prefix"), WINEDEBUG="-all", WINEDLLOVERRIDES=overrides)
    install = ["uv", "pip", "install", "-q", "--python-platform", "windows", "--python-version", "3.11"]
    install += ["--target", base / "Lib" / "site-packages", "--reinstall-package", "tilewright"]
    steps = {
        base: ["micromamba", "create", "-qy", "-p", base, "--platform", "win-64", "-c", "conda-forge", "python=3.11"],
        folder / "prefix": ["wine", "winecfg", "-v", "win10"],
        venv: ["wine", base / "python.exe", "-m", "venv", "--without-pip", "--system-site-packages", f"Z:{venv}"],
    }
    for command in [*(step for made, step in steps.items() if not made.exists()), [*install, f"{ROOT}[onnxruntime]"]]:
        done = subprocess.run(command, input=b"", capture_output=True, check=False)  # Wine's Python needs pipes.
        assert not done.returncode, done.stderr.decode(errors="replace")
    # Else each step would start Wine's services, and wait for them to close its pipes.
    for command in (["wineserver", "--persistent=60"], ["wine", "hostname"]):
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=False)
    return ["wine", venv / "Scripts" / "python.exe"]


def checks(python, model, budget):
    """Each is a command, with what it must print."""
    there, named = [*python, "-m", "tilewright_app"], ["--name", "net", "--threads", "2"]
    cmake = ["cmake", "-DCMAKE_SYSTEM_NAME=Windows", f"-DCMAKE_C_COMPILER={MINGW}", "-S", "out", "-B", "built"]
    crossing = [*TILEWRIGHT, "export", model, *named, "--target", "windows-x86-64"]
    return {
        "workers": ([*python, "-c", WORKERS], ""),
        "tune": ([*there, "tune", model, *named, "--budget", budget, "--export", "out"], "net.dll"),
        "trials": ([sys.executable, "-c", TRIALS], ""),
        "checks": (["cat", "out/report.md"], "kernels checked on this computer"),
        "selftest": ([*there, "selftest", "out"], "passed on this computer"),
        "loader": ([*python, "-c", LOADER], ""),
        "again": ([*there, "export", model, *named, "--output", "out"], "net.dll"),
        "check": ([*there, "check", model], ""),
        "profile": ([*there, "profile", model], ""),
        "cmake": (cmake, ""),
        "cmake-build": (["cmake", "--build", "built"], ""),
        "cmake-selftest": (["wine", "built/selftest.exe"], "passed"),
        "static": ([MINGW, "-Wall", "-Werror", "out/selftest.c", "out/net_static.lib", "-o", "static.exe"], ""),
        "static-selftest": (["wine", "static.exe"], "passed"),
        "cc": ([*crossing, "--cc", MINGW, "--output", "cc"], ""),
        "cc-selftest": ([*TILEWRIGHT, "selftest", "cc", "--cc", MINGW], "passed under Wine"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("model", nargs="?", default="example:cnn")
    parser.add_argument("--budget", default="150")
    options, failed = parser.parse_args(), False
    python = prepared(options.folder)
    with tempfile.TemporaryDirectory(prefix="a user's ü ", dir=options.folder) as place:
        model = Path(shutil.copy(options.model, place)).name if Path(options.model).exists() else options.model
        own = {"TILEWRIGHT_DATA": "data", "TILEWRIGHT_CACHE": "cache", "TILEWRIGHT_FAULT_LOG": "faults"}
        for name, (command, wanted) in checks(python, model, options.budget).items():
            unset = ("PYTHONPATH", "PYTHONPYCACHEPREFIX") if command[0] == "wine" else ()
            variables = {key: value for key, value in os.environ.items() if key not in unset} | own
            done = subprocess.run(command, cwd=place, env=variables, input=b"", capture_output=True, check=False)
            faults = b"".join(log.read_bytes() for log in Path(place).glob("faults"))
            said = (done.stdout + done.stderr + faults).decode(errors="replace")
            is_ok = not done.returncode and not faults and wanted in said
            print(
                f"{name}: {'ok' if is_ok else 'FAILED'}\n{said * (not is_ok or name == 'trials')}".strip(), flush=True
            )
            failed |= not is_ok
    sys.exit(failed)


if __name__ == "__main__":
    main()
