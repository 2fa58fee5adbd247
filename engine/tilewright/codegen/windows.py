"""Zig's Clang and LLD as they build for x86-64 Windows.

`zig cc` would first spend minutes on MinGW's C runtime. What is built here needs only two DLLs that are part of
Windows 10, and the few lines in `runtime/windows`.
"""

from collections.abc import Sequence
from pathlib import Path

import ziglang

from tilewright.errors import UserError

DLLS = ("kernel32", "ucrtbase")
SUPPORT = ("probe.c", "printing.c", "start.c")
MOST_BYTES = 0x7700_0000
"""Windows loads no larger image, though linkers write one."""

_LIB = Path(ziglang.__file__).with_name("lib")
_MINGW = _LIB / "libc" / "mingw"

COMPILER = [
    *("clang", "--no-default-config", "-target", "x86_64-w64-windows-gnu", "-nostdinc", "-fno-auto-import"),
    *("-isystem", str(_LIB / "include"), "-isystem", str(_LIB / "libc" / "include" / "any-windows-any")),
    *("-D__MSVCRT_VERSION__=0xE00", "-D_WIN32_WINNT=0x0A00"),
]
LINKER = ["lld-link", "-lldmingw", "--rsp-quoting=posix", "-nodefaultlib", "-auto-import:no", "-opt:ref", "-Brepro"]


def require_loadable(objects: Sequence[Path]) -> None:
    if (size := sum(path.stat().st_size for path in objects)) > MOST_BYTES:
        raise UserError(
            f"the DLL would have {size:,} bytes, and Windows loads at most {MOST_BYTES:,}; "
            "make the weights smaller with `tilewright quantize`, or cut the graph"
        )


def import_library_steps(dll: str) -> list[list[str]]:
    """They write `DLL.lib`, from MinGW's list of what it exports."""
    exports = _MINGW / "lib-common" / f"{dll}.def.in"
    return [
        [*COMPILER, "-E", "-P", "-w", "-I", str(_MINGW / "def-include"), "-x", "c", str(exports), "-o", f"{dll}.def"],
        ["dlltool", "-m", "i386:x86-64", "-d", f"{dll}.def", "-l", f"{dll}.lib"],
    ]
