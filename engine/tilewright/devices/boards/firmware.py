"""Builds the monitor: as firmware for a board, and as the runner for Linux."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from string import Template

from tilewright.codegen.link import RUNTIME, Toolset
from tilewright.codegen.tool_cache import cached_file
from tilewright.devices.boards.board import BOARDS, Board
from tilewright.devices.device import Unit
from tilewright.errors import UserError
from tilewright.targets import Target
from tilewright.temporary import temporary_folder

MONITOR = BOARDS / "monitor"
_COMMON = (MONITOR / "monitor.c", MONITOR / "frames.c")
_HOSTED_RUNTIME = ("cores.c", "host.c", "pages.c", "program.c", "threads.c")
_UART_PAYLOAD_BYTES = 1024
_PIPE_PAYLOAD_BYTES = 1 << 16


def build_firmware(board: Board, target: Target, *, cc: str | None = None, semihosted: bool = False) -> bytes:
    """An ELF file. A `semihosted` one talks on an emulator's standard input and output, and not on the UART."""
    flags = [
        _description_flag(board.name, target, board.unit, board.ticks_per_unit),
        "-fomit-frame-pointer",  # as in kernels, from whose cost that of an empty function is taken
        f"-DTW_BAUD={board.baud}",
        f"-DTW_PAYLOAD_BYTES={_PIPE_PAYLOAD_BYTES if semihosted else _UART_PAYLOAD_BYTES}",
        *(["-DTW_SEMIHOSTING"] if semihosted else []),
        *board.flags,
    ]
    sources = [_start_up_source(target), *map(Path, board.sources), *_COMMON]
    return _build(Toolset(target, cc), sources, flags, _linker_script(board))


def statically_linked(target: Target) -> Target:
    """The same Linux machine, with a C library that links into a program whole."""
    zig_target = "arm-linux-musleabihf" if target.architecture == "armv7" else f"{target.architecture}-linux-musl"
    return replace(target, toolchain=replace(target.toolchain, zig_target=zig_target))


def linux_runner(target: Target) -> Path:
    """The monitor as a static program for any CPU of the target's architecture."""
    name, triple = f"{target.architecture} Linux", f"{target.architecture}-unknown-linux-musl"
    generic = statically_linked(Target(name, "cpu", triple, "generic", toolchain=target.toolchain))
    flags = [_description_flag(name, generic, "seconds", 1e8), f"-DTW_PAYLOAD_BYTES={_PIPE_PAYLOAD_BYTES}"]
    sources = [MONITOR / "start_linux.c", *_COMMON, *(RUNTIME / name for name in _HOSTED_RUNTIME)]
    return _cached("runner", generic, sources, lambda: _build(Toolset(generic), sources, flags))


def emulator_firmware(board: Board, target: Target) -> Path:
    identity = (board, target.triple, target.cpu, target.features, target.toolchain)
    return _cached("monitor", identity, board.sources, lambda: build_firmware(board, target, semihosted=True))


def _start_up_source(target: Target) -> Path:
    for family in ("thumb", "riscv32"):
        if target.architecture.startswith(family) and target.system == "none":
            return MONITOR / f"start_{family}.c"
    raise UserError(f"the monitor runs on Cortex-M and RV32, and target '{target.name}' is {target.triple}")


def _linker_script(board: Board) -> str:
    flash, ram, arena = board.flash, board.ram, board.arena
    return Template((MONITOR / "firmware.ld.in").read_text("utf-8")).substitute(
        flash_start=hex(flash.start),
        flash_bytes=flash.bytes,
        ram_start=hex(ram.start),
        ram_bytes=ram.bytes,
        stack_bytes=board.stack_bytes,
        arena_start=hex(arena.start) if arena else "tw_bss_end",
        arena_end=hex((arena or ram).start + (arena or ram).bytes),
    )


def _description_flag(name: str, target: Target, unit: Unit, ticks_per_unit: float) -> str:
    """Defines what the monitor's greeting says."""
    core = {"target": target.name, "triple": target.triple, "cpu": target.cpu, "features": target.features}
    text = json.dumps({"board": name, **core, "unit": unit, "ticks_per_unit": ticks_per_unit}, separators=(",", ":"))
    return f"-DTW_DESCRIPTION={json.dumps(text)}"


def _build(tools: Toolset, sources: Sequence[Path], flags: Sequence[str], script: str = "") -> bytes:
    with temporary_folder() as folder:
        objects = [folder / f"{number}.o" for number in range(len(sources))]
        for source, output in zip(sources, objects, strict=True):
            tools.compile(source, output, ["-I", str(MONITOR), *flags])
        (folder / "program.ld").write_text(script, "utf-8")
        # With pages of the usual size, the ELF header would be loaded too, over a boot loader that lies below.
        placed = ["-Wl,-T,program.ld", "-Wl,-e,tw_start", "-Wl,-z,max-page-size=16"]
        tools.executable(objects, folder / "program.elf", placed if script else ["-s"])
        return (folder / "program.elf").read_bytes()


def _cached(kind: str, identity: object, sources: Sequence[str | Path], build: Callable[[], bytes]) -> Path:
    """The file of a program that depends only on `identity`, these sources and the monitor's, built once a user."""
    files = [*map(Path, sources), *sorted(MONITOR.iterdir()), *sorted(RUNTIME.glob("*.h"))]
    digest = hashlib.sha256(b"\0".join([repr(identity).encode(), *(file.read_bytes() for file in files)]))
    return cached_file(f"{kind}-{digest.hexdigest()[:20]}", build)
