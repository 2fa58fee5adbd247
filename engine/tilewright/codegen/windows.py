"""Zig's Clang and LLD as they build for x86-64 Windows: the arguments of each.

`zig cc` would first spend minutes on MinGW's C runtime. What is built here needs only two DLLs that are part of
Windows 10, and the few lines in `runtime/windows`.
"""

from pathlib import Path

import ziglang

DLLS = ("kernel32", "ucrtbase")
SUPPORT = ("probe.c", "printing.c", "start.c")

_LIB = Path(ziglang.__file__).with_name("lib")
_MINGW = _LIB / "libc" / "mingw"

COMPILER = [
    *("clang", "--no-default-config", "-target", "x86_64-w64-windows-gnu", "-nostdinc", "-fno-auto-import"),
    *("-isystem", str(_LIB / "include"), "-isystem", str(_LIB / "libc" / "include" / "any-windows-any")),
    *("-D__MSVCRT_VERSION__=0xE00", "-D_WIN32_WINNT=0x0A00"),
]
LINKER = ["lld-link", "-lldmingw", "--rsp-quoting=posix", "-nodefaultlib", "-auto-import:no", "-opt:ref", "-Brepro"]


def import_library_steps(dll: str) -> list[list[str]]:
    """They write `DLL.lib`, from MinGW's list of what it exports."""
    exports = _MINGW / "lib-common" / f"{dll}.def.in"
    return [
        [*COMPILER, "-E", "-P", "-w", "-I", str(_MINGW / "def-include"), "-x", "c", str(exports), "-o", f"{dll}.def"],
        ["dlltool", "-m", "i386:x86-64", "-d", f"{dll}.def", "-l", f"{dll}.lib"],
    ]
