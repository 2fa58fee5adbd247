"""The user's devices: those that are found, and those that were added by name, each with its latest tests.

The studio and the command line share the list, as devices.json in the user's data folder.
"""

import json
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from tilewright.api.options import Machine
from tilewright.devices.catalogue import KINDS, kind_of, list_devices
from tilewright.errors import UserError
from tilewright.records.connection import data_folder
from tilewright.targets import Target, load_target, read_table, target_names
from tilewright.whole_file import whole_file

FORMAT = 1
USAGE = ", ".join(kind.usage for kind in KINDS.values())
_TESTS_KEPT = 10


@dataclass(frozen=True)
class Entry:
    name: str
    target: str
    """What it is tested with."""
    added: bool = False
    description: str = ""
    identity: str = ""
    unit: str = ""
    state: Literal["not tested", "works", "failed"] = "not tested"
    log: tuple[str, ...] = ()
    """What happened in each of its latest tests, oldest first."""


def entries() -> list[Entry]:
    """Listing starts nothing, and writes to no device."""
    stored, found = _stored(), []
    for device in list_devices():
        entry = stored.pop(device.name, None) or Entry(device.name, kind_of(device.name).target)
        if device.identity or not entry.identity:  # only a test learns what is on a serial port
            entry = replace(entry, description=device.description, identity=device.identity, unit=device.unit)
        found.append(entry)
    return found + [entry for entry in stored.values() if entry.added]


def names() -> list[str]:
    """Those that need no address, and those that were added. If the list cannot be read, `entries` reports it."""
    found = [name for name, kind in KINDS.items() if not kind.usage.startswith(f"{name}:")]
    with suppress(UserError):
        found += [entry.name for entry in _stored().values() if entry.added]
    return found


def entry_for(name: str) -> Entry:
    """That of a device that is not listed is blank."""
    return _stored().get(name) or Entry(name, kind_of(name).target)


def moved_to(machine: Machine, device: str, target: str) -> Machine:
    """The machine on another device, which runs `target`. A profile of the user's own stays, or else its pools do."""
    chosen: Target | str = target
    if machine.target not in target_names() and target in target_names():
        with suppress(UserError):  # A profile that cannot be read has nothing to keep.
            own = machine.target if isinstance(machine.target, Target) else load_target(machine.target)
            new, has_memory = load_target(target), own.pools or own.ram_bytes or own.flash_bytes
            chosen = machine.target if own.isa == new.isa else _with_pools_of(own, new) if has_memory else target
    return replace(machine, device=device, target=chosen, precision=None, threads=None)


def _with_pools_of(old: Target, new: Target) -> Target:
    """The new processor reaches what the old one did."""
    renamed = dict.fromkeys(set(old.names) - set(new.names), new.name)
    pools = (
        replace(pool, access=tuple(replace(way, target=renamed.get(way.target, way.target)) for way in pool.access))
        for pool in old.pools
    )
    return replace(new, pools=tuple(pools), ram_bytes=old.ram_bytes, flash_bytes=old.flash_bytes)


def add(name: str, target: str | None = None) -> Entry:
    entry = entry_for(name)
    load_target(target or entry.target)
    return _store(replace(entry, added=True, target=_lasting(target or entry.target)))


def forget(name: str) -> None:
    stored = _stored()
    if stored.pop(name, None) is None:
        raise UserError(f"the device '{name}' was never added or tested; `tilewright devices` lists those that were")
    _write(stored)


def note_test(name: str, target: str, works: bool, log: str, **facts: str) -> None:
    """`facts` are the description, identity and unit of a device that answered."""
    entry, text = entry_for(name), f"{time.strftime('%Y-%m-%d %H:%M:%S')}, target {target}\n{log}"
    known: dict[str, Any] = {key: facts.get(key, getattr(entry, key)) for key in ("description", "identity", "unit")}
    target = _lasting(target) if works else entry.target
    log_now = (*entry.log, text)[-_TESTS_KEPT:]
    _store(replace(entry, target=target, state="works" if works else "failed", log=log_now, **known))


def _lasting(target: str) -> str:
    return target if target in target_names() else str(Path(target).resolve())


def _path() -> Path:
    return data_folder() / "devices.json"


def _store(entry: Entry) -> Entry:
    _write(_stored() | {entry.name: entry})
    return entry


def _write(stored: dict[str, Entry]) -> None:
    with whole_file(_path()) as stream:
        stream.write(json.dumps({"format": FORMAT, "devices": list(map(vars, stored.values()))}, indent=1).encode())


def _stored() -> dict[str, Entry]:
    try:
        document = json.loads(_path().read_bytes())
        if document["format"] != FORMAT:
            raise UserError(f"its format is {document['format']!r}, and this release reads format {FORMAT}")
        return {table["name"]: read_table(Entry, table, "devices.") for table in document["devices"]}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, UserError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise UserError(f"cannot read the list of devices '{_path()}': {error}; mend it or delete it") from error
