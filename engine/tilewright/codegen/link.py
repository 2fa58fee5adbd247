"""Compiling C and linking objects: with the ziglang wheel, or with the user's own compiler."""

import contextlib
import ctypes
import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

import ziglang

from tilewright.codegen import windows
from tilewright.codegen.bare_objects import for_any_firmware
from tilewright.codegen.tool_cache import cached_file, is_cached, zig_libraries
from tilewright.errors import UserError
from tilewright.limits import limit_met
from tilewright.programs import NO_WINDOW, ending, words_of
from tilewright.targets import Target, host_target
from tilewright.targets.coherence import toolchain_fault
from tilewright.temporary import keeping, temporary_folder
from tilewright.tensor import Workload

if TYPE_CHECKING:
    from tilewright.schedule.schedule import Schedule

RUNTIME = Path(str(resources.files("tilewright_resources") / "runtime"))
"""The C runtime's sources. Every compilation can include its headers."""
NO_RUNTIME = "-rtlib=none"

_ZIG = str(Path(ziglang.__file__).with_name("zig.exe" if os.name == "nt" else "zig"))
# Unwind tables would pull GCC's unwinder and malloc into a firmware, and its linker warns of enums of another size.
_BARE_METAL = ["-ffreestanding", "-fno-unwind-tables", "-fno-asynchronous-unwind-tables", "-fshort-enums"]
_WEB_STACK_BYTES = 1 << 20


class ToolFailed(UserError):
    """The compiler, linker or archiver could not be started, or reported an error."""


def kernel_symbol(workload: Workload, schedule: "Schedule", target: Target) -> str:
    """A name that only equal code has, so that static libraries with a kernel in common link into one program."""
    machine = [target.isa, target.precision, *["aligned"] * target.aligned_only]
    identity = json.dumps([workload.hash, schedule.to_json(), *machine], sort_keys=True)
    return f"tw_kernel_{hashlib.sha256(identity.encode()).hexdigest()[:20]}"


def object_files(objects: Mapping[str, bytes], folder: Path) -> list[Path]:
    """A file for each symbol, so that a linker takes code that two static libraries have from only one."""
    for symbol, code in objects.items():
        (folder / f"{symbol}.o").write_bytes(code)
    return [folder / f"{symbol}.o" for symbol in objects]


def import_library_of(shared: str) -> str:
    """The file that a Windows program links in place of this DLL."""
    return f"{shared.removesuffix('.dll')}.lib"


@dataclass(frozen=True)
class Toolset:
    """The tools for one target. `cc` is the command of the user's compiler, which takes GCC's flags."""

    target: Target
    cc: str | None = None

    def shared_name(self, name: str) -> str:
        return {"windows": f"{name}.dll", "macos": f"lib{name}.dylib"}.get(self.target.system, f"lib{name}.so")

    def compile(self, source: Path, output: Path, flags: Sequence[str] = ()) -> None:
        """C for the architecture's oldest CPU, or for the exact core of a microcontroller."""
        common = ["-std=gnu11", "-O2", "-g0", "-fno-stack-protector"]
        paths = ["-I", str(RUNTIME), "-c", _relative(source, output.parent), "-o", output.name]
        _run([*self._c_compiler, *common, *self._placement, *flags, *paths], output.parent)

    def cached_object(self, source: Path, flags: Sequence[str] = ()) -> Path:
        """The object of a C file that includes only system and runtime headers, compiled once for each user."""

        def build() -> bytes:
            with temporary_folder() as folder:
                (folder / source.name).write_bytes(source.read_bytes())
                self.compile(folder / source.name, folder / "compiled.o", flags)
                return (folder / "compiled.o").read_bytes()

        return cached_file(f"{source.stem}-{self._digest(source, flags)}.o", build)

    def stack_probe(self) -> Path:
        """The one object beyond the C library that a kernel for x86-64 Windows may need."""
        return self.cached_object(RUNTIME / "windows" / "probe.c")

    def shared_library(self, objects: Sequence[Path], output: Path) -> None:
        """A DLL gets its import library beside it."""
        if self.target.system == "windows":
            windows.require_loadable(objects)
        if self._is_windows_by_zig:
            self._link_for_windows(objects, output, "-dll", "-noentry", f"-implib:{import_library_of(output.name)}")
            return
        system_flags = {
            "linux": [f"-Wl,-soname,{output.name}", "-Wl,-z,defs", "-Wl,-z,noexecstack", "-Wl,--gc-sections", "-s"],
            # The padding is room for an app's own install name and signature.
            "macos": [f"-Wl,-install_name,@rpath/{output.name}", "-Wl,-headerpad_max_install_names", "-Wl,-dead_strip"],
            "windows": [f"-Wl,--out-implib,{import_library_of(output.name)}", "-Wl,--no-insert-timestamp", "-s"],
        }.get(self.target.system, [])
        libraries = ["-Wl,--as-needed", "-lm", "-pthread"] if self.cc and self.target.system == "linux" else []
        command = [*self.compiler, "-shared", "-O2", *system_flags, "-o", output.name]
        if self.cc:
            self._link([*command, _response_file(objects, output), *libraries], output.parent)
            return
        if self.target.system != "linux" or len(objects) == 1:
            command.append(_response_file(objects, output))
        else:  # Zig would hold every object open at once. The last, which may have weights, is not copied.
            command.append(_relative(objects[-1], output.parent))
            self.static_library(objects[:-1], archive := output.with_name(f"{output.name}.rest.a"))
            command += ["-Wl,--whole-archive", archive.name, "-Wl,--no-whole-archive"]
        self._link_sparingly(command, output.parent)

    def module(self, objects: Sequence[Path], output: Path, flags: Sequence[str] = ()) -> None:
        """Of WebAssembly. It has no C library, and exports the functions that are not hidden."""
        common = ["--no-entry", "--export-dynamic", "--strip-all", "--compress-relocations", "--threads=1"]
        common += ["--stack-first", "-z", f"stack-size={_WEB_STACK_BYTES}"]
        _run([_ZIG, "wasm-ld", *common, *flags, "-o", output.name, _response_file(objects, output)], output.parent)

    def executable(self, objects: Sequence[Path], output: Path, flags: Sequence[str] = ()) -> None:
        """A static program. On a microcontroller it gets memcpy and the soft-float routines, but no start-up code."""
        libraries = ["-nostartfiles", "-lm"] if self.cc and self.target.system == "none" else []
        command = [*self.compiler, "-O2", "-static", "-Wl,--gc-sections", *flags, "-o", output.name]
        command += [_response_file(objects, output), *libraries]
        may_spare = self.target.system == "none" and not is_cached(self._libraries_name(command))
        link = self._link_sparingly if may_spare else self._link
        link(command, output.parent)

    def program(self, objects: Sequence[Path], output: Path) -> None:
        """One that uses the system's C library, and finds a shared library among `objects` beside itself."""
        if self._is_windows_by_zig:
            return self._link_for_windows(objects, output, "-subsystem:console", "-entry:mainCRTStartup")
        beside = {"linux": ["-Wl,-rpath,$ORIGIN", "-lm", "-s"], "macos": ["-Wl,-rpath,@loader_path"]}
        command = [*self.compiler, "-O2", "-o", output.name, _response_file(objects, output)]
        return self._link_sparingly([*command, *beside.get(self.target.system, [])], output.parent)

    def static_library(self, objects: Sequence[Path], output: Path) -> None:
        kind = {"macos": "darwin", "windows": "coff"}.get(self.target.system, "gnu")
        if (self.target.architecture, self.target.system) == ("x86_64", "windows"):
            objects = [self.stack_probe(), *objects]
        if self.target.system == "none":
            objects = [_bare_copy(path, output.parent) for path in objects]
        output.unlink(missing_ok=True)
        _run([_ZIG, "ar", f"--format={kind}", "qcsD", output.name, _response_file(objects, output)], output.parent)

    def _link_sparingly(self, command: Sequence[str], folder: Path) -> None:
        """Zig takes many seconds to build its compiler runtime, which few programs call."""
        if not self.cc and NO_RUNTIME not in command:
            try:
                return self._link([*command, NO_RUNTIME], folder)
            except ToolFailed as failure:
                if "undefined symbol" not in str(failure):
                    raise
        return self._link(command, folder)

    def _link(self, command: Sequence[str], folder: Path) -> None:
        with zig_libraries(self._libraries_name(command), folder / "zig-libraries") as libraries:
            _run(command, folder, libraries)

    def _libraries_name(self, command: Sequence[str]) -> str:
        """Links that do without Zig's runtime keep their libraries apart, so they never wait for it or unpack it."""
        identity = json.dumps([self.compiler, Path(_ZIG).stat().st_size, *{NO_RUNTIME} & {*command}]).encode()
        return f"zig-{hashlib.sha256(identity).hexdigest()[:20]}.zip"

    def _link_for_windows(self, objects: Sequence[Path], output: Path, *flags: str) -> None:
        support = [str(self.cached_object(RUNTIME / "windows" / name)) for name in windows.SUPPORT]
        inputs = [_response_file(objects, output), "-start-lib", *support, "-end-lib"]
        inputs += [str(_system_import_library(dll)) for dll in windows.DLLS]
        _run([_ZIG, *windows.LINKER, *flags, f"-out:{output.name}", *inputs], output.parent)

    @property
    def _is_windows_by_zig(self) -> bool:
        return not self.cc and self.target.toolchain.zig_target == "x86_64-windows-gnu"

    @property
    def _c_compiler(self) -> list[str]:
        return [_ZIG, *windows.COMPILER, *self.target.toolchain.zig_flags] if self._is_windows_by_zig else self.compiler

    @property
    def _placement(self) -> list[str]:
        if self.target.system == "windows":  # MinGW's form of these flags' work is foreign to Microsoft's linker.
            return []
        apart = ["-fvisibility=hidden", "-ffunction-sections", "-fdata-sections"]
        apart += ["-mno-unaligned-access"] * self.target.aligned_only
        return [*apart, *(_BARE_METAL if self.target.system in ("none", "web") else ["-fPIC"])]

    @property
    def compiler(self) -> list[str]:
        toolchain = self.target.toolchain
        if fault := toolchain_fault(self.target, own_cc=bool(self.cc)):
            raise ToolFailed(f"target '{self.target.name}': {fault}")
        if self.cc:
            command = words_of(self.cc)
            program = os.path.abspath(command[0]) if Path(command[0]).is_file() else command[0]  # noqa: PTH100
            return [program, *command[1:], *toolchain.cc_flags]
        if not toolchain.zig_target:
            raise ToolFailed(f"target '{self.target.name}' names no toolchain; set toolchain.zig_target or give --cc")
        return [_ZIG, "cc", "-target", toolchain.zig_target, *toolchain.zig_flags, "-fno-sanitize=all"]

    def _digest(self, source: Path, flags: Sequence[str]) -> str:
        identity = [self._c_compiler, flags, self._placement, self.target.triple, Path(_ZIG).stat().st_size]
        parts = [json.dumps(identity).encode(), *(path.read_bytes() for path in (source, *sorted(RUNTIME.glob("*.h"))))]
        return hashlib.sha256(b"\0".join(parts)).hexdigest()[:20]


@functools.cache
def native_library(source: Path) -> ctypes.CDLL:
    """A C file, built for this machine and loaded."""
    tools = Toolset(host_target())
    compiled = tools.cached_object(source, ["-fvisibility=default"])
    name = tools.shared_name(compiled.stem)

    def build() -> bytes:
        with temporary_folder() as folder:
            tools.shared_library([compiled], folder / name)
            return (folder / name).read_bytes()

    with temporary_folder(runnable=True) as folder:
        return ctypes.CDLL(str(shutil.copyfile(cached_file(name, build), folder / name)))


def _system_import_library(dll: str) -> Path:
    def build() -> bytes:
        with temporary_folder() as folder:
            for step in windows.import_library_steps(dll):
                _run([_ZIG, *step], folder)
            return (folder / f"{dll}.lib").read_bytes()

    return cached_file(f"{dll}-{Path(_ZIG).stat().st_size}.lib", build)


def _bare_copy(path: Path, folder: Path) -> Path:
    (folder / path.name).write_bytes(for_any_firmware(path.read_bytes()))
    return folder / path.name


def _relative(path: Path, folder: Path) -> str:
    """Tools record the paths that they are given, and the bytes of a library must not depend on where it was built."""
    return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()


def _response_file(objects: Sequence[Path], output: Path) -> str:
    """A large model has more kernels than a command line can name."""
    lines = [json.dumps(_relative(path, output.parent), ensure_ascii=False) for path in objects]
    output.with_name(f"{output.name}.inputs").write_text("\n".join(lines), "utf-8")
    return f"@{output.name}.inputs"


def _run(command: Sequence[str], folder: Path, libraries: Path | None = None) -> None:
    name, report = Path(command[0]).name, _failure(command, folder, libraries)
    if report and limit_met(report):
        # Zig and its linker take threads, files and memory for each processor that they see.
        with _on_one_processor():
            report = _failure(command, folder, libraries)
    if cause := limit_met(report):
        raise ToolFailed(f"{name} failed, as {cause}")
    if re.search("NoSpaceLeft|No space left|DiskQuota|quota exceeded", report):
        raise ToolFailed(f"{name} found the disk full in '{folder.parent}'; free some space there")
    if report:
        raise ToolFailed(f"{name} failed in '{folder}': {report[-2000:]}")


def _failure(command: Sequence[str], folder: Path, libraries: Path | None) -> str:
    """Empty if the command succeeds."""
    # Zig keeps a copy of all that it compiles, weights included, in its local cache: that one goes with the folder.
    local = (folder / "zig-cache").absolute()
    caches = {"ZIG_GLOBAL_CACHE_DIR": str((libraries or local).absolute()), "ZIG_LOCAL_CACHE_DIR": str(local)}
    try:
        result = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | caches,
            pass_fds=keeping(folder),
            capture_output=True,
            check=False,
            creationflags=NO_WINDOW,
        )
    except OSError as error:
        if limit_met(str(error)):
            return str(error)
        raise ToolFailed(f"cannot run the compiler '{command[0]}': {error.strerror}; check --cc") from error
    code, said = result.returncode, (result.stderr or result.stdout).decode(errors="replace").strip()
    return f"{said} ({ending(code)})".strip() if code else ""


@contextlib.contextmanager
def _on_one_processor() -> Iterator[None]:
    """For this thread and the programs that it starts, on Linux."""
    if not hasattr(os, "sched_getaffinity"):
        yield
        return
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
