"""What a project would run on this computer, and whether the user has agreed to exactly that."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tilewright.api.options import Machine
from tilewright.api.session import target_of
from tilewright.devices.boards.board import board_names, load_board
from tilewright.errors import UserError
from tilewright.programs import command_text, words_of
from tilewright.records.connection import data_folder
from tilewright.targets import Target, Toolchain, load_target, target_names

_OWN_DEVICES = (None, "local", "cuda", "opencl", "node", "qemu")
_CHOOSES_A_CPU = re.compile(r"-m(?!llvm)[\w=+.-]+")
_ZIG_TARGET = re.compile(r"[\w.-]*")


@dataclass(frozen=True)
class Program:
    field: str
    """Of the machine."""
    text: str
    digest: str
    """Of the text, and of the files that it names."""


def programs(machine: Machine) -> list[Program]:
    return list(_programs(machine))


def unagreed(found: Iterable[Program], project: Path | None) -> list[Program]:
    """An agreement holds for one project's file, or with None for models that are in no project."""
    return [program for program in found if not _receipt(program, project).is_file()]


def agree(found: Iterable[Program], project: Path | None) -> None:
    """If it cannot be stored, the user is only asked again."""
    for program in unagreed(found, project):
        with contextlib.suppress(OSError):
            (receipt := _receipt(program, project)).parent.mkdir(parents=True, exist_ok=True)
            receipt.write_text(f"{project or ''}\n{program.text}\n", "utf-8", errors="replace")


def without(machine: Machine, found: Iterable[Program]) -> Machine:
    for name in {program.field for program in found}:
        if name == "target":
            target = target_of(Machine(machine.target))
            machine = replace(machine, target=replace(target, toolchain=_harmless(target.toolchain)))
        else:
            machine = replace(machine, **{name: getattr(Machine(), name)})
    return machine


def _programs(machine: Machine) -> Iterator[Program]:
    for path in machine.rule_files:
        yield _program("rule_files", f"the Python file {path}", [str(path)])
    if machine.cc:
        words = []
        with contextlib.suppress(ValueError):
            words = words_of(machine.cc)
        yield _program("cc", f"the command {machine.cc}", words)
    if machine.device not in (*_OWN_DEVICES, *(f"qemu:{name}" for name in board_names())):
        yield _device(machine.device or "")
    with contextlib.suppress(UserError):  # What cannot be read runs nothing.
        target = machine.target if isinstance(machine.target, Target) else load_target(machine.target)
        if (tools := target.toolchain) != _harmless(tools):
            words = [tools.zig_target, *tools.zig_flags, *tools.cc_flags]
            yield _program("target", f"the C compiler, with the target's own flags {command_text(words)}", words)


def _device(name: str) -> Program:
    text, files = f"the device {name}", [name.partition(":")[2]] * name.startswith("qemu:")
    with contextlib.suppress(UserError):
        for board in map(load_board, list(files)):
            files += [board.target, *board.sources]
            text += f", which is the command {command_text(list(board.qemu.command))}" if board.qemu else ""
    return _program("device", text, files)


def _harmless(tools: Toolchain) -> Toolchain:
    """Other flags can have a compiler load a plug-in, or start any program as its linker."""
    if any(tools == load_target(name).toolchain for name in target_names()):
        return tools
    zig_flags, cc_flags = (tuple(filter(_CHOOSES_A_CPU.fullmatch, own)) for own in (tools.zig_flags, tools.cc_flags))
    zig_target = tools.zig_target if _ZIG_TARGET.fullmatch(tools.zig_target) else ""
    return replace(tools, zig_target=zig_target, zig_flags=zig_flags, cc_flags=cc_flags)


def _program(field: str, text: str, words: Iterable[str]) -> Program:
    contents = []
    for word in words:
        with contextlib.suppress(OSError, ValueError):
            if (path := Path(word)).is_file():
                with path.open("rb") as stream:
                    contents.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return Program(field, text, hashlib.sha256(json.dumps([text, contents]).encode()).hexdigest())


def _receipt(program: Program, project: Path | None) -> Path:
    name = hashlib.sha256(json.dumps([str(project and project.resolve()), program.digest]).encode()).hexdigest()
    return data_folder() / "agreed" / name[:32]
