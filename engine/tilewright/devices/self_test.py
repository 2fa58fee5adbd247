"""Runs the self-test of an exported package where its code can run: here, on a board, or under an emulator."""

import os
import re
import shutil
import struct
import subprocess
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from tilewright.build.manifest import Manifest, linked_file
from tilewright.build.web import script_names
from tilewright.codegen.link import Toolset
from tilewright.devices.boards.bench import BoardBench
from tilewright.devices.boards.board import BOARDS
from tilewright.devices.boards.firmware import MONITOR, statically_linked
from tilewright.devices.boards.image import link_files
from tilewright.devices.boards.monitor import Monitor
from tilewright.devices.catalogue import find_device, kind_of
from tilewright.devices.cpu import obstacle
from tilewright.devices.node.process import node_program
from tilewright.devices.stand_ins import emulator_for
from tilewright.errors import UserError
from tilewright.programs import NO_WINDOW, crash
from tilewright.targets import Target, host_target, rounded_up
from tilewright.temporary import temporary_folder
from tilewright.workers.worker import WorkerLost

SECONDS = 900
_LOG_BYTES = 2048
_MOST_COST = 1e12
"""More than a monitor's timer holds."""


@dataclass(frozen=True)
class SelfTest:
    passed: bool
    where: str
    """Such as "on this computer"."""
    output: str

    @property
    def verdict(self) -> str:
        return f"The self-test {'passed' if self.passed else 'failed'} {self.where}."


def run_self_test(folder: Path, manifest: Manifest, target: Target, device: str | None, cc: str | None) -> SelfTest:
    """Raises UserError, with the reason, if nothing runs the target's code. The folder is only read."""
    with temporary_folder(runnable=True) as scratch:
        if device and kind_of(device).monitored:
            return _on_a_board(folder, manifest, target, device, scratch)
        if target.system == "web":
            find_device(device, target)
            return _outcome([node_program(), str(folder / script_names(manifest["name"])["selftest"])], "in Node")
        if target.source:
            program = _program(folder, manifest, Toolset(host_target()), scratch)
            return _outcome([str(program)], "as C, compiled for this computer")
        if target.system == "none":
            return _on_a_board(folder, manifest, target, "qemu", scratch)
        if target.gpu or not obstacle(target):
            where = f"on {find_device(None, target).identity}" if target.gpu else "on this computer"
            return _outcome([str(_program(folder, manifest, Toolset(target, cc), scratch))], where)
        if target.system == "windows":
            return _outcome(
                [_wine(target), str(_program(folder, manifest, Toolset(target, cc), scratch))], "under Wine"
            )
        emulator, tools = emulator_for(target), Toolset(statically_linked(target))
        tools.executable(_objects(folder, manifest["static_library"], tools, scratch), scratch / "selftest", ["-s"])
        return _outcome([emulator, "-cpu", "max", str(scratch / "selftest")], f"under {emulator}")


def _objects(folder: Path, library: str, tools: Toolset, scratch: Path, flags: Sequence[str] = ()) -> list[Path]:
    """The test, and the library in a form that links."""
    tools.compile(folder / "selftest.c", scratch / "selftest.o", flags)
    if not library.endswith(".c"):
        return [scratch / "selftest.o", Path(shutil.copy(folder / library, scratch))]
    tools.compile(folder / library, scratch / "library.o", ["-fno-strict-aliasing", *flags])
    return [scratch / "selftest.o", scratch / "library.o"]


def _program(folder: Path, manifest: Manifest, tools: Toolset, scratch: Path) -> Path:
    program = scratch / ("selftest.exe" if tools.target.system == "windows" else "selftest")
    if "import_library" in manifest:
        shutil.copy(folder / manifest["library"], scratch)
    tools.program(_objects(folder, linked_file(manifest), tools, scratch), program)
    return program


def _wine(target: Target) -> str:
    if reason := obstacle(target, kernels_only=True):
        raise UserError(reason)
    if not shutil.which("wine"):
        raise UserError("wine is not on the PATH; install it, or run this command on Windows")
    return "wine"


def _outcome(command: Sequence[str], where: str) -> SelfTest:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=SECONDS,
            check=False,
            env={"WINEDEBUG": "-all", **os.environ},
            creationflags=NO_WINDOW,
            encoding="utf-8",
            errors="replace",
        )
    except subprocess.TimeoutExpired:
        return SelfTest(False, where, f"It had not ended after {SECONDS} s.")
    ending = f"It crashed: {cause}" if (cause := crash(done.returncode)) else ""
    return SelfTest(not done.returncode, where, (done.stdout + done.stderr + ending).strip())


def _on_a_board(folder: Path, manifest: Manifest, target: Target, name: str, scratch: Path) -> SelfTest:
    """In the monitor's arena, after the bytes that take what it prints."""
    with closing(find_device(name, target)) as device:
        bench = device.open(target, 1)
        assert isinstance(bench, BoardBench)
        with closing(bench.connection) as connection:
            tools, greeting = Toolset(bench.target), connection.greeting
            tools.compile(MONITOR / "self_test.c", scratch / "caller.o", [f"-DLOG_BYTES={_LOG_BYTES}"])
            flags = ["-I", str(BOARDS / "bare"), "-Dmain=tw_self_test_main"]
            files = [scratch / "caller.o", *_objects(folder, manifest["static_library"], tools, scratch, flags)]
            address = rounded_up(greeting.arena_address + _LOG_BYTES, bench.code_alignment)
            image = link_files(files, "tw_call_self_test", bench.target, address)
            start = image.address - greeting.arena_address
            if (needed := start + len(image.data)) > greeting.arena_bytes:
                raise UserError(
                    f"with its weights and code the self-test needs {needed:,} bytes of RAM, and the monitor on "
                    f"{greeting.board} has {greeting.arena_bytes:,}; build selftest.c into your own firmware"
                )

            def test(monitor: Monitor) -> tuple[bool, str]:
                monitor.ensure(start, image.data)
                monitor.fill(0, _LOG_BYTES, 0)
                ran = monitor.run(image.entry - greeting.arena_address, [0], range(0), _MOST_COST, SECONDS)
                return not ran.status, _printed(monitor.fetch(0, _LOG_BYTES))

            try:
                passed, output = connection.attempt(test)
            except WorkerLost as lost:
                passed, output = False, f"It did not run to its end: {lost}"
    return SelfTest(passed, f"under QEMU's {greeting.board}" if name.startswith("qemu") else f"on {name}", output)


def _printed(log: bytes) -> str:
    def number(found: re.Match[str]) -> str:
        return format(struct.unpack("<d", bytes.fromhex(found[1]))[0], ".9g")

    return re.sub(r"<([0-9a-f]{16})>", number, log.rstrip(b"\0").decode(errors="replace")).strip()
