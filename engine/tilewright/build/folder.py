"""Putting a package in place, whole or not at all, and never over a file that Tilewright did not write.

A manifest lists its package's files with their digests. Only a file that still has its digest is ever replaced.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from tilewright.build.manifest import FORMAT, Manifest
from tilewright.errors import UserError
from tilewright.temporary import removed_afterwards, temporary_name
from tilewright.whole_file import move

MANIFEST = "manifest.json"
# While files are being exchanged there is no manifest. These two say whose the files are, if the process is killed.
_LEAVING, _ARRIVING = ".manifest.leaving", ".manifest.arriving"


@contextmanager
def staging_area(folder: Path) -> Iterator[Path]:
    """A temporary folder from which files can be renamed into `folder`. Failures to write become UserErrors."""
    try:
        if folder.exists() and not folder.is_dir():
            raise UserError(f"cannot export to '{folder}', which is a file; choose a folder")
        inside = folder.resolve() / temporary_name()
        beside = inside.parent.with_name(inside.name) if inside.parent.name else inside
        beside.parent.mkdir(parents=True, exist_ok=True)
        with removed_afterwards(inside, beside):
            staging = inside if folder.exists() else beside
            staging.mkdir(0o700 if os.name == "posix" else 0o777)  # On Windows its files would stay private for good.
            # Beside the folder if files can be renamed from there, so that it never holds half a package.
            with suppress(OSError):
                staging = staging.rename(beside)
            yield staging
    except OSError as error:
        raise UserError(f"cannot export to '{folder}': {error.strerror}; mend that or choose another folder") from error


def require_free(folder: Path, names: Sequence[str]) -> set[str]:
    """Refuses a folder in which something else has one of these names. Returns the files of the package in it."""
    ours = _our_files(folder) if folder.exists() else set()
    if foreign := [name for name in (*names, MANIFEST) if name not in ours and _is_taken(folder, name)]:
        raise UserError(
            f"exporting to '{folder}' would replace {', '.join(foreign)}, which Tilewright did not write or which "
            "changed since; move that away or choose another folder"
        )
    return ours


def _is_taken(folder: Path, name: str) -> bool:
    """By anything, or by a file or a link in the place of one of its folders."""
    above = [folder / parent for parent in Path(name).parents[:-1]]
    return os.path.lexists(folder / name) or any(path.is_symlink() or path.is_file() for path in above)


def publish(files: Sequence[Path], manifest: Manifest, folder: Path) -> Manifest:
    """Move files from the staging area to `folder`, with the manifest that lists them, which is returned.

    The first lies at the top, and the others may lie in folders.
    """
    staging, known = files[0].parent, manifest.get("files", {})
    package, names = staging / "package", [file.relative_to(staging).as_posix() for file in files]
    manifest = manifest | {"files": known | digests_of(staging, [name for name in names if name not in known])}
    for name in names:
        _move(staging / name, package / name)
    (package / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", "utf-8", newline="\n")
    if folder.exists():
        _exchange(package, names, folder)
    else:
        move(package, folder)
    return manifest


def _exchange(package: Path, names: list[str], folder: Path) -> None:
    ours = require_free(folder, names)
    aside = package.with_name("replaced")
    aside.mkdir()
    shutil.copyfile(package / MANIFEST, aside / _ARRIVING)
    moves = [(folder / MANIFEST, folder / _LEAVING)] if MANIFEST in ours else []
    moves += [(folder / name, aside / name) for name in sorted(ours - {MANIFEST})]
    moves += [(aside / _ARRIVING, folder / _ARRIVING)]
    moves += [(package / name, folder / name) for name in (*names, MANIFEST)]
    done = []
    try:
        for source, destination in moves:
            _move(source, destination)
            done.append((source, destination))
    except BaseException:
        for source, destination in reversed(done):
            move(destination, source)
        raise
    for name in (_LEAVING, _ARRIVING):
        (folder / name).unlink(missing_ok=True)
    for parent in (parent for name in ours for parent in Path(name).parents[:-1]):
        with suppress(OSError):  # unless it is empty
            (folder / parent).rmdir()


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    move(source, destination)


def _our_files(folder: Path) -> set[str]:
    def is_present(name: str) -> bool:
        """As a plain file, which no link or ".." leads to."""
        path = root / name
        return os.path.isfile(path) and path.resolve() == path and path.is_relative_to(root)  # noqa: PTH113

    root, ours = folder.resolve(), set()
    for record in filter(is_present, (MANIFEST, _LEAVING, _ARRIVING)):
        listed = _listed_files(folder / record)
        digests = digests_of(folder, list(filter(is_present, listed)))
        ours |= {name for name, digest in digests.items() if digest == listed[name]}
        ours |= {MANIFEST} if listed and record == MANIFEST else set()
    return ours


def _listed_files(path: Path) -> dict[str, str]:
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return {}
    match document:
        case {"format": int(version), "tilewright": str(), "files": dict(files)} if version <= FORMAT:
            return files
    return {}


def digests_of(folder: Path, names: Sequence[str]) -> dict[str, str]:
    with ThreadPoolExecutor(2) as threads:
        return dict(zip(names, threads.map(_digest, (folder / name for name in names)), strict=True))


def _digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
