"""Writing a project: only the keys that have changed, and never over a file that cannot be read."""

import filecmp
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomlkit

from tilewright.api.flags import FLAGS
from tilewright.api.options import Machine, Source
from tilewright.api.projects.file import FORMAT, Function, Project, Setup, files_of, holds, write_files
from tilewright.api.projects.keys import OF_A_MODEL, Table, path_text, pool_tables, read_keys, write_keys
from tilewright.api.projects.lock import lock_path, lock_text, parse_lock
from tilewright.api.projects.text import change, editing, insert_table, remove_table
from tilewright.api.session import target_of
from tilewright.api.sources import further_sources, signatures_of
from tilewright.errors import UserError
from tilewright.importers.load import files_beside
from tilewright.targets import Target, target_names
from tilewright.text_file import decoded
from tilewright.whole_file import whole_file

_BLANK = f"# Build it with `tilewright build`. Paths are relative to this file.\nformat = {FORMAT}\n"


def save(
    path: Path, now: Setup, earlier: tuple[Project, Setup] | None = None, *, overwrite: bool = False
) -> tuple[Project, Setup]:
    """`earlier` is the project as it was opened. The first plan that each function holds goes into the lock."""
    old, before = earlier or (None, Setup(Machine(), ()))
    _require_replaceable(path)
    if old and old.path == path and not overwrite:
        old.require_unchanged()
    folder, data = path.parent, bytearray(old.data if old else b"")
    if now.folder is None or holds(now.folder, path):
        now = replace(now, folder=before.folder or folder / f"{path.stem}-library")
    with editing(data, old.text if old else _BLANK) as document:
        if old and old.path.parent != folder:
            _rebase(document, old, folder)
        change(document, *_own_keys(before, now, folder, is_new=old is None))
        functions = _change_models(document, before.functions, now.functions, folder)
    unlocked = Project(path, bytes(data), old.lock_data if old else b"")
    firsts = [plan for function in now.functions for plan in function.held.plans[:1]]
    plans = [plan for at, plan in enumerate(firsts) if all(plan is not earlier for earlier in firsts[:at])]
    lock_data = lock_text(unlocked.locking(target_of(Machine(now.machine.target)), plans)).encode()
    # A lock says what it was made for, so it does no harm beside the earlier project if the process ends between.
    write_files({lock_path(path): lock_data, path: bytes(data)})
    saved = Project(path, bytes(data), lock_data)
    return saved, replace(now, functions=functions, folder=saved.folder)


def outside(setup: Setup, folder: Path) -> list[Path]:
    """The models, and the profile, that a copy of the folder would lack."""
    paths, target = [function.source.path for function in setup.functions], setup.machine.target
    paths += [Path(target)] if isinstance(target, str) and target not in target_names() else []
    beyond = [path for path in dict.fromkeys(paths) if not path.parent.resolve().is_relative_to(folder.resolve())]
    return [path for path in beyond if not path_text(path, folder).startswith("example:")]


def gather(paths: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Copies the files into the folder, each model with its external data. Returns the new places."""
    try:
        copies = [(own, folder / own.relative_to(path.parent)) for path in paths for own in (path, *files_beside(path))]
        for source, copy in copies:
            taken = copy if copy.exists() else next(first for first, other in copies if other == copy)
            if not filecmp.cmp(source, taken, shallow=False):
                raise UserError(f"cannot copy '{source}', since another file takes the place '{copy}'; rename one")
        for source, copy in (pair for pair in copies if not pair[1].exists()):
            with source.open("rb") as original, whole_file(copy) as stream:
                shutil.copyfileobj(original, stream)
    except OSError as error:
        raise UserError(f"cannot copy '{error.filename}': {error.strerror}") from error
    return {path: folder / path.name for path in paths}


def _require_replaceable(path: Path) -> None:
    data, lock_data = files_of(path)
    try:
        if data:
            Project(path, data, lock_data)
        else:
            parse_lock(decoded(lock_data), lock_path(path))
    except UserError as error:
        raise UserError(f"{error}. It was not overwritten") from error


def _own_keys(before: Setup, now: Setup, folder: Path, *, is_new: bool) -> tuple[Table, Table]:
    """The keys that are not a model's, as they were and as they are."""
    old, new = (write_keys(x.settings, folder) for x in (before, now))
    new = {"name": now.name, "target": "host"} | new if is_new and now.name else new
    if now.machine.target == before.machine.target:
        return _without_target(old), new if is_new else _without_target(new)
    target, earlier = now.machine.target, target_of(Machine(before.machine.target))
    if not is_new and isinstance(target, Target) and replace(earlier, pools=target.pools) == target:
        return _without_target(old), _without_target(new) | {"pools": pool_tables(target)}
    return old | {"target": None, "pools": None}, {"target": "host"} | new


def _without_target(keys: Table) -> Table:
    return {key: value for key, value in keys.items() if key not in ("target", "pools")}


def _rebase(document: Any, old: Project, folder: Path) -> None:
    """Its paths lead to the same files from another folder. Its library goes into that folder."""
    for key, value in old.table.items():
        if key in FLAGS and key != "output" and not isinstance(value, dict):
            settings = read_keys({key: value}, old.path.parent)
            change(document, write_keys(settings, old.path.parent), write_keys(settings, folder))
    for table, (path, own) in zip(document["models"], old.models, strict=True):
        change(table, {"path": table["path"]}, {"path": path_text(path, folder)})
        change(table, write_keys(own, old.path.parent), write_keys(own, folder))


def _change_models(
    document: Any, before: Sequence[Function], now: Sequence[Function], folder: Path
) -> tuple[Function, ...]:
    """A table stays as it is while its functions do. Otherwise each gets its own. Returns them with their tables."""

    def stated(functions: Sequence[Function], entry: int | None) -> list[object]:
        return [(x.source, dict(x.held.pins), x.recipe) for x in functions if x.entry == entry]

    tables = document.setdefault("models", tomlkit.aot())
    entries = list(range(len(tables)))
    changed = [entry for entry in (*entries, None) if stated(before, entry) != stated(now, entry)]
    if changed and (shared := [key for key in OF_A_MODEL if key in document]):
        change(document, dict.fromkeys(shared), {})
        changed = [*entries, None]
    placed, at = list[Function](), 0
    for entry in (*entries, None):
        own = [function for function in now if function.entry == entry]
        if entry not in changed:
            placed, at = placed + [replace(function, entry=at) for function in own], at + 1
            continue
        if entry is not None and not own:
            remove_table(tables, at)
        for number, function in enumerate(own):
            keys = _model_keys(function, folder)
            if entry is not None and not number:
                change(tables[at], _as_written(tables[at].unwrap(), folder), keys)
            else:
                insert_table(tables, at, keys)
            placed, at = [*placed, replace(function, source=replace(function.source, listed=()), entry=at)], at + 1
    return tuple(placed)


def _as_written(table: Table, folder: Path) -> Table:
    """So that a value which a person spelt another way does not count as changed."""
    return dict.fromkeys(table) | {"path": table["path"]} | write_keys(read_keys(table, folder), folder)


def _model_keys(function: Function, folder: Path) -> Table:
    source = _alone(function.source)
    return {"path": path_text(source.path, folder)} | write_keys(replace(function, source=source).settings, folder)


def _alone(source: Source) -> Source:
    """Stated so that it brings no further signatures with it."""
    return replace(source, signature=signatures_of(source.path)[0] or None) if further_sources(source) else source
