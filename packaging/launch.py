"""The bundle's program. It is also its own worker, since there is no Python to start one with."""

import os
import sys
from pathlib import Path

# The bundle's own libraries are loaded by now, and must not reach the user's compiler, ssh or QEMU.
if sys.platform == "linux":
    os.environ["LD_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH_ORIG", "")
if sys.platform == "win32":  # Of the two programs there, workers need the one with standard streams.
    sys.executable = str(Path(sys.executable).with_name("tilewright.exe"))

if sys.argv[1:] == ["--worker"]:
    from tilewright.workers.serve import main
else:
    from tilewright_app.cli import main

main()
