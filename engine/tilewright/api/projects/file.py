"""A project as its two files state it. Reading one runs nothing that it names."""

import hashlib
import json
import os
import re
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tilewright.api.flags import FLAGS, Settings
from tilewright.api.options import Held, Machine, Recipe, Source
from tilewright.api.projects.keys import (
    BACKSLASHES,
    OF_A_MODEL,
    Misstated,
    Table,
    read_keys,
    read_model_path,
    require_known,
    tidy_path,
)
from tilewright.api.projects.lock import Lock, lock_path, parse_lock
from tilewright.api.projects.text import line_of
from tilewright.api.session import target_of
from tilewright.api.settings import Warn, functions_of, machine_of, recipe_of, settings_of
from tilewright.devices.cpu import obstacle
from tilewright.devices.gpu.driver import NAMES
from tilewright.errors import UserError
from tilewright.planning.kept import Kept
from tilewright.targets import Target, Toolchain, parse_toml, target_names
from tilewright.targets.profiles import FORMAT as PROFILE_FORMAT
from tilewright.text_file import decoded, read_text
from tilewright.whole_file import whole_file

FORMAT = 1
SUFFIX = ".tilewright"


class ChangedOnDisk(UserError):
    """Another program has written a project since it was read."""


@dataclass(frozen=True)
class Function:
    source: Source
    held: Held
    entry: int | None = None
    """Which of the file's models it comes from."""
    recipe: Recipe = field(default_factory=Recipe)

    @property
    def settings(self) -> dict[str, Any]:
        return settings_of(self.source) | {"pins": dict(self.held.pins)} | settings_of(self.recipe)


@dataclass(frozen=True)
class Setup:
    """A library, as a project gives it or as the studio shows it."""

    machine: Machine
    functions: tuple[Function, ...]
    name: str | None = None
    folder: Path | None = None
    package: str | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """Those that are not a model's."""
        return settings_of(self.machine) | {"name": self.name, "folder": self.folder, "package": self.package}


class Project:
    def __init__(self, path: Path, data: bytes, lock_data: bytes) -> None:
        self.path, self.data, self.lock_data = path, data, lock_data
        self.text = _decoded(data, path)
        self.table = self._parsed()
        with self.placed():
            require_known(self.table, ["format", *FLAGS, "pools", "models"])
            self.settings = read_keys(self.table, path.parent)
            tables = self._model_tables()
            self.folder: Path = self.settings.get("folder", path.parent / "out")
            if holds(self.folder, path):
                raise Misstated('output holds the project itself; give it a folder of its own, as "out"', "output")
        self.models = [self._model(table, number) for number, table in enumerate(tables)]
        self.lock = parse_lock(_decoded(lock_data, lock_path(path)), lock_path(path))

    @staticmethod
    def read(path: Path) -> "Project":
        path = tidy_path(path)
        if not path.is_file():
            raise UserError(f"{path}: there is no such project file; check the path")
        if path.suffix.lower() in (".onnx", ".tflite", ".pt2"):
            raise UserError(f"{path}: this is a model, not a project; export it, or save it as a project in the studio")
        return Project(path, *files_of(path))

    def place(self, *keys: str | int) -> str:
        return f"{self.path}, line {line_of(self.text, keys)}"

    @contextmanager
    def placed(self, *keys: str | int) -> Iterator[None]:
        """Tells a fault with the line of these keys."""
        try:
            yield
        except UserError as error:
            inner = error.keys if isinstance(error, Misstated) else ()
            raise UserError(f"{self.place(*keys, *inner)}: {error}") from error

    def setup(self, warn: Warn, since: float, *, afresh: bool = False) -> Setup:
        """What the file leaves open is as the lock has it, unless it is to be chosen `afresh`."""
        for number, (path, _) in enumerate(self.models):
            if not path.exists():
                raise UserError(f"{self.place('models', number, 'path')}: there is no file '{path}'; mend the path")
        try:
            found = functions_of(self.models, self.settings, warn)
        except UserError as error:
            raise UserError(f"{self._place_of(error)}: {error}") from error
        functions: list[Function] = []
        for entry, sources in enumerate(found):
            settings = {**self.settings, **self.models[entry][1]}
            pins, recipe = settings.get("pins", {}), recipe_of(settings)
            for source in (x for x in sources if all(x != earlier.source for earlier in functions)):
                at, plans = len(functions), self.lock.plans
                functions.append(Function(source, Held((*plans[at:], *plans[:at]), pins, since), entry, recipe))
        machine = machine_of(self.settings) if afresh else self._as_locked(warn)
        return Setup(machine, tuple(functions), self.settings.get("name"), self.folder, self.settings.get("package"))

    @property
    def foreign(self) -> str | None:
        """Why this computer cannot run the code of the one that the lock was made on."""
        kept = self._computer
        return obstacle(kept) if kept and not kept.gpu else None

    def locking(self, target: Target, plans: Sequence[Kept]) -> Lock:
        """Plans for other instruction sets, and tuned ones for other threads, stay for when the project goes back."""

        def stays(old: Kept) -> bool:
            threads = {x.key.threads for x in plans if (x.key.isa, x.key.precision) == (old.key.isa, old.key.precision)}
            return not threads or (old.key.threads not in threads and old.is_tuned)

        others = filter(stays, self.lock.plans)
        asked, is_local = self._asked()
        computer = replace(target, pools=(), precision="float32", toolchain=Toolchain()) if is_local else None
        return Lock(asked, computer, (*plans, *others))

    def require_unchanged(self) -> None:
        """A file that has gone may be written again."""
        now = files_of(self.path)
        for path, read, found in zip((self.path, lock_path(self.path)), (self.data, self.lock_data), now, strict=True):
            if found and found != read:
                raise ChangedOnDisk(f"{path} has changed since it was opened, so it was not overwritten")

    def _place_of(self, error: UserError) -> str:
        """The model that fails in this way by itself, or else what the models share."""
        for number, model in enumerate(self.models):
            try:
                functions_of([model], {}, lambda _: None)
            except UserError as own:
                if str(own) == str(error):
                    return self.place("models", number, "shape")
        return self.place(next((key for key in ("shape", "typical", "signature") if key in self.table), "models"))

    @property
    def _computer(self) -> Target | None:
        return self.lock.computer if self._asked() == (self.lock.asked, True) else None

    def _as_locked(self, warn: Warn) -> Machine:
        machine = machine_of(self.settings)
        if reason := self.foreign:
            warn(
                f"{self.path.name} was built for another computer, whose code cannot run here: {reason}. This library "
                "is for this one. Name a target such as x86-64-v3 to get the same one everywhere"
            )
        elif kept := self._computer:
            here = target_of(Machine(machine.target))
            # A lock may describe a processor, and never brings commands.
            kept = replace(kept, name=here.name, pools=here.pools, toolchain=here.toolchain, precision=here.precision)
            machine = machine if kept == here else replace(machine, target=kept)
        if machine.threads is None and self._asked()[0] == self.lock.asked:
            isa = target_of(Machine(machine.target)).isa
            return replace(machine, threads=next((x.key.threads for x in self.lock.plans if x.key.isa == isa), None))
        return machine

    def _asked(self) -> tuple[str, bool]:
        """A digest of the stated target and threads, and whether that target is whichever computer reads it."""
        stated = self.table.get("target", "host")
        if isinstance(stated, str) and stated not in target_names():
            file = read_keys({"target": stated}, self.path.parent)["target"]
            stated = parse_toml(read_text(Path(file)), PROFILE_FORMAT)
        text = json.dumps([stated, self.table.get("threads")], sort_keys=True, default=str)
        is_local = stated.get("base") == "host" if isinstance(stated, dict) else stated in ("host", *NAMES)
        return hashlib.sha256(text.encode()).hexdigest()[:16], is_local

    def _parsed(self) -> dict[str, Any]:
        try:
            table = tomllib.loads(self.text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            found = re.fullmatch(r"(.*) \(at (?:line (\d+), .*|end of document)\)", str(error), re.DOTALL)
            lines = self.text.rstrip().split("\n")
            line = int(found[2] or len(lines)) if found else 1
            way_out = f"; {BACKSLASHES}" * ("\\" in "".join(lines[line - 1 : line]))
            cause = found[1] if found else error
            raise UserError(f"{self.path}, line {line}: not valid TOML: {cause}{way_out}") from error
        if type(version := table.get("format", FORMAT)) is not int or version != FORMAT:
            is_newer = type(version) is int and version > FORMAT
            way_out = "it is from a newer Tilewright, so update this one" if is_newer else f"write format = {FORMAT}"
            cause = f"its format is {version!r}, and this release reads format {FORMAT}"
            raise UserError(f"{self.place('format')}: {cause}; {way_out}")
        return table

    def _model_tables(self) -> list[Table]:
        tables = self.table.get("models")
        if not (isinstance(tables, list) and tables and all(isinstance(table, dict) for table in tables)):
            raise Misstated('it lists no models; write [[models]] and below it path = "model.onnx" for each', "models")
        return tables

    def _model(self, table: Table, number: int) -> tuple[Path, Settings]:
        with self.placed("models", number):
            require_known(table, ["path", *OF_A_MODEL])
            return read_model_path(table.get("path"), self.path.parent), read_keys(table, self.path.parent)


def holds(folder: Path, project: Path) -> bool:
    return project.parent.resolve().is_relative_to(folder.resolve())


def files_of(project: Path) -> tuple[bytes, bytes]:
    """The project's bytes and its lock's. A file that is not there is empty."""
    try:
        data, lock_data = (path.read_bytes() if path.exists() else b"" for path in (project, lock_path(project)))
    except OSError as error:
        raise UserError(f"cannot read '{error.filename}': {error.strerror}") from error
    return data, lock_data


def write_files(files: dict[Path, bytes]) -> None:
    """Each is replaced whole, and keeps its permissions. If one is read-only, none is."""
    changed = {path: data for path, data in files.items() if not path.exists() or path.read_bytes() != data}
    for path in (path for path in changed if path.exists() and not os.access(path, os.W_OK)):
        raise UserError(f"cannot write '{path}': it is read-only; mend that or choose another place")
    for path, data in changed.items():
        with whole_file(path) as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
            if path.exists():
                Path(stream.name).chmod(path.stat().st_mode & 0o777)


def _decoded(data: bytes, path: Path) -> str:
    try:
        return decoded(data)
    except UserError as error:
        raise UserError(f"{path}, {error}") from error
