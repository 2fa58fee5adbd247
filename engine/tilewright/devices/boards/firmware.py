"""Builds the monitor for a board."""

import hashlib
import json
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from string import Template

from tilewright.codegen.link import RUNTIME, Toolset, cache_folder
from tilewright.devices.boards.board import BOARDS, Board
from tilewright.devices.device import Unit
from tilewright.errors import UserError
from tilewright.targets.target import Target
from tilewright.whole_file import whole_file

MONITOR = BOARDS / "monitor"
_UART_PAYLOAD_BYTES = 1024
_PIPE_PAYLOAD_BYTES = 1 << 16


def build_firmware(board: Board, target: Target, *, cc: str | None = None, semihosted: bool = False) -> bytes:
    """An ELF file. A `semihosted` one talks on an emulator's standard input and output, and not on the UART."""
    flags = [
        description_flag(board.name, target, board.unit, board.ticks_per_unit),
        f"-DTW_BAUD={board.baud}",
        f"-DTW_PAYLOAD_BYTES={_PIPE_PAYLOAD_BYTES if semihosted else _UART_PAYLOAD_BYTES}",
        *(["-DTW_SEMIHOSTING"] if semihosted else []),
        *board.flags,
    ]
    sources = [start_up_source(target), *map(Path, board.sources), MONITOR / "monitor.c", MONITOR / "frames.c"]
    return build_program(Toolset(target, cc), sources, flags, linker_script(board))


def start_up_source(target: Target) -> Path:
    for family in ("thumb", "riscv32"):
        if target.architecture.startswith(family) and target.system == "none":
            return MONITOR / f"start_{family}.c"
    raise UserError(f"the monitor runs on Cortex-M and RV32, and target '{target.name}' is {target.triple}")


def linker_script(board: Board) -> str:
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


def description_flag(name: str, target: Target, unit: Unit, ticks_per_unit: float) -> str:
    """Defines what the monitor's greeting says."""
    facts = {"board": name, "triple": target.triple, "cpu": target.cpu, "features": target.features}
    text = json.dumps(facts | {"unit": unit, "ticks_per_unit": ticks_per_unit}, separators=(",", ":"))
    return f"-DTW_DESCRIPTION={json.dumps(text)}"


def build_program(tools: Toolset, sources: Sequence[Path], flags: Sequence[str], script: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="tilewright-") as name:
        folder = Path(name)
        objects = [folder / f"{number}.o" for number in range(len(sources))]
        for source, output in zip(sources, objects, strict=True):
            tools.compile(source, output, ["-I", str(MONITOR), *flags])
        (folder / "program.ld").write_text(script, "utf-8")
        tools.executable(objects, folder / "program.elf", ["-Wl,-T,program.ld", "-Wl,-e,tw_start"])
        return (folder / "program.elf").read_bytes()


def cached_program(identity: object, sources: Sequence[str], build: Callable[[], bytes]) -> Path:
    """The file of a program that depends only on `identity`, these sources and the monitor's, built once a user."""
    files = [*map(Path, sources), *sorted(MONITOR.iterdir()), *sorted(RUNTIME.iterdir())]
    digest = hashlib.sha256(b"\0".join([repr(identity).encode(), *(file.read_bytes() for file in files)]))
    path = cache_folder() / f"monitor-{digest.hexdigest()[:20]}.elf"
    if not path.exists():
        program = build()
        with whole_file(path) as stream:
            stream.write(program)
    return path
