"""A board as data: a TOML file, built in or the user's, that names its port and its memories."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any

from tilewright.devices.device import Unit
from tilewright.errors import UserError
from tilewright.targets import Target, parse_toml, read_table
from tilewright.text_file import read_text

FORMAT = 1
BOARDS = Path(str(resources.files("tilewright_resources") / "boards"))


@dataclass(frozen=True)
class Region:
    bytes: int
    start: int = 0


@dataclass(frozen=True)
class Emulator:
    command: tuple[str, ...]
    """QEMU, with the options that choose the machine and make its counter follow instructions."""
    cpus: tuple[str, ...] = ()
    """`--device qemu` takes this board for a target with one of these CPUs, or else architectures."""


@dataclass(frozen=True)
class Board:
    name: str
    target: str
    """A built-in target or a profile's file: the core that the firmware is built for."""
    sources: tuple[str, ...]
    flash: Region
    ram: Region
    arena: Region | None = None
    """Where kernels and their data go, if not in all the RAM that the monitor leaves."""
    stack_bytes: int = 4096
    baud: int = 115200
    unit: Unit = "cycles"
    ticks_per_unit: float = 1.0
    flags: tuple[str, ...] = ()
    """For the C compiler."""
    qemu: Emulator | None = None


def board_names() -> list[str]:
    return sorted(file.stem for file in BOARDS.glob("*.toml"))


def load_board(name_or_path: str) -> Board:
    """The files that it names are found beside it, and come back as whole paths."""
    path = BOARDS / f"{name_or_path}.toml" if name_or_path in board_names() else Path(name_or_path)
    try:
        return _board(parse_toml(read_text(path), FORMAT), path.resolve())
    except OSError as error:
        raise UserError(
            f"board '{path}' is neither built in nor a readable file ({error.strerror}); "
            f"give a TOML file or one of {', '.join(board_names())}"
        ) from error
    except UserError as error:
        raise UserError(f"board '{path}': {error}") from error


def require_core(board: str, core: str, triple: str, features: Sequence[str], target: Target) -> None:
    """The board has the target `core`, with this triple and these features. Code for a lesser one may run on it."""
    same_family = triple[:5] == target.triple[:5] and target.system == "none"
    lacking = [feature[1:] for feature in target.features if feature[0] == "+" and feature not in features]
    lacking += ["Thumb-2"] * (target.is_thumb2 and replace(target, triple=triple).is_thumb1)
    if not same_family or lacking:
        why = f", which lacks {', '.join(lacking)}" if same_family else ""
        raise UserError(
            f"{board} cannot run code for target '{target.name}': it is built for {core}{why}; give --target {core}"
        )


def _board(table: dict[str, Any], path: Path) -> Board:
    for key in sorted({"target", "sources", "flash", "ram"} - table.keys()):
        raise UserError(f"'{key}' is missing; add it")
    board: Board = read_table(Board, {"name": path.stem} | table, "")
    if not re.fullmatch(r"[^\x00-\x1f]{1,64}", board.name):
        raise UserError(f"name = {board.name!r} must be one line of up to 64 characters")
    if board.stack_bytes % 16:
        raise UserError(f"stack_bytes = {board.stack_bytes} must be a multiple of 16")
    sources = [path.parent / source for source in board.sources]
    for source in sources:
        if not source.is_file():
            raise UserError(f"its source '{source}' does not exist; paths start at the board's own folder")
    profile = path.parent / board.target
    target = str(profile) if profile.is_file() else board.target
    flags = (f"-I{path.parent / flag[2:]}" if flag.startswith("-I") and flag[2:] else flag for flag in board.flags)
    return replace(board, sources=tuple(map(str, sources)), target=target, flags=tuple(flags))
