"""Wine, in a prefix that is ready at once: setting up a whole one takes ten seconds and 700 MB."""

import contextlib
import shutil
import subprocess
from pathlib import Path

import pytest

DLLS = Path("/usr/lib/x86_64-linux-gnu/wine/x86_64-windows")


@contextlib.contextmanager
def bare_prefix(folder):
    """It has Wine's own DLLs and no registry, which is enough for a console program. Its server ends with it."""
    if not (shutil.which("wine") and DLLS.is_dir()):
        pytest.skip("Debian's wine64 is not installed")
    (system := folder / "drive_c" / "windows" / "system32").mkdir(parents=True)
    for dll in DLLS.iterdir():
        (system / dll.name).symlink_to(dll)
    (folder / ".update-timestamp").write_text("disable")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WINEPREFIX", str(folder))
        patch.setenv("WINEDEBUG", "-all")
        patch.setenv("WINEDLLOVERRIDES", "winedbg.exe,winemenubuilder.exe=")
        try:
            # Its services start now, so that they hold no pipe of a test's.
            subprocess.run(["wineserver", "--persistent=60"], check=True, **_SILENT)
            subprocess.run(["wine", "hostname"], check=False, **_SILENT)
            yield
        finally:
            subprocess.run(["wineserver", "--kill"], check=False)


_SILENT = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
