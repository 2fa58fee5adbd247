"""Moving records between databases as JSON. Importing checks everything, runs nothing, and merges all or nothing."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from tilewright.errors import UserError
from tilewright.records.database import EVERY_TRIAL, Records
from tilewright.records.entries import OK, PRIVATE, Key, Pin, Run, StoredPlan, Trial, TrialFilter
from tilewright.tensor import Workload
from tilewright.whole_file import whole_file

KIND = "tilewright records"
FORMAT = 1
_OPENING = f'{{"kind": "{KIND}"'.encode()

Entry = dict[str, Any]
_NUMBER = (int, float)
_MAYBE_NUMBER = (int, float, type(None))
_JSON = (dict, list)
_MOST = dict.fromkeys(("created", "started", "ended"), 3e10)
"""Dates that every system can print."""
_KEY = {"isa": str, "device": str, "threads": int, "precision": str}
_FIELDS: dict[str, dict[str, Any]] = {
    "workloads": {"hash": str, "label": str, "text": str},
    "runs": {"id": int, "model": str, "target": str, "budget": _NUMBER, "started": _NUMBER, **_KEY}
    | {"ended": _MAYBE_NUMBER, "first_seconds": _MAYBE_NUMBER, "best_seconds": _MAYBE_NUMBER},
    "trials": {"workload": str, "run": (int, type(None)), **_KEY, "status": str, "seconds": _MAYBE_NUMBER}
    | {"predicted": _MAYBE_NUMBER, "error": str, "rule": str, "scratch_bytes": int, "compiler": str}
    | {"created": _NUMBER, "schedule": _JSON, "choices": dict, "details": dict},
    "plans": {"model": str, **_KEY, "seconds": _MAYBE_NUMBER, "created": _NUMBER, "document": _JSON},
    "pins": {"workload": str, **_KEY, "seed": bool, "schedule": _JSON},
}


@dataclass(frozen=True)
class Moved:
    workloads: int
    trials: int
    duplicates: int = 0
    """Trials that the database already had."""


def entry_of(value: Run | Trial | StoredPlan | Pin, section: str) -> Entry:
    fields = vars(value) | vars(value.key)
    if isinstance(value, Trial | Pin):
        fields["workload"] = value.workload.hash
    return {name: fields[name] for name in _FIELDS[section]}


def export_records(records: Records, path: Path, matching: TrialFilter = EVERY_TRIAL) -> Moved:
    """Writes the file whole or not at all. Plans and pins go only with an export of everything."""
    with whole_file(path) as stream:
        is_taken = path.is_file() and path.stat().st_size
        if is_taken and (_is_own_file(records, path) or not _start_of(path).startswith(_OPENING)):
            raise UserError(f"'{path}' exists and is not a records export; it is untouched. Choose another name")
        return _write(records, stream, matching)


def import_records(records: Records, path: Path) -> Moved:
    """Merges a file that `export_records` wrote, or another database. Local pins win over the file's."""
    try:
        if _is_own_file(records, path):
            raise UserError(f"'{path}' is the database in use; name another one to import")
        if _start_of(path).startswith(b"SQLite format 3"):
            with Records(path) as other:
                return _merge(records, _sections(other, EVERY_TRIAL))
        document = json.loads(path.read_bytes())
        _check_format(document, path)
        return _merge(records, {name: _checked(document, name) for name in _FIELDS})
    except OSError as error:
        raise UserError(f"cannot read '{path}': {error.strerror}") from error
    except (ValueError, OverflowError, RecursionError) as error:
        raise UserError(f"'{path}' is damaged: {error}. Nothing was imported; export the records again") from error


def _is_own_file(records: Records, path: Path) -> bool:
    """Merely opening and closing the database's file would drop this process's locks on it."""
    return records.path.exists() and path.samefile(records.path)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(200)


def _sections(records: Records, matching: TrialFilter) -> dict[str, Iterable[Entry]]:
    """Read in this order, each entry finds what it refers to, even while another program adds trials."""
    everything = matching == EVERY_TRIAL
    trials = records.trials(matching)
    pins = records.pins() if everything else []
    labels = records.labels()
    workloads = records.workloads() if everything else {trial.workload for trial in records.trials(matching)}
    return {
        "workloads": [
            {"hash": workload.hash, "label": labels.get(workload.hash, ""), "text": workload.text}
            for workload in sorted(workloads, key=lambda workload: workload.hash)
        ],
        "runs": [entry_of(run, "runs") for run in reversed(records.runs())],
        "trials": (entry_of(trial, "trials") for trial in trials),
        "plans": [entry_of(_shareable(plan), "plans") for plan in (records.plans() if everything else [])],
        "pins": [entry_of(pin, "pins") for pin in pins],
    }


def _shareable(plan: StoredPlan) -> StoredPlan:
    if not isinstance(plan.document, dict):
        return plan
    return replace(plan, document={name: part for name, part in plan.document.items() if name != PRIVATE})


def _write(records: Records, stream: BinaryIO, matching: TrialFilter) -> Moved:
    counts = dict.fromkeys(_FIELDS, 0)
    stream.write(_OPENING + f', "format": {FORMAT}'.encode())
    for name, entries in _sections(records, matching).items():
        stream.write(f',\n"{name}": ['.encode())
        for entry in entries:
            stream.write((b",\n" if counts[name] else b"\n") + json.dumps(entry).encode())
            counts[name] += 1
        stream.write(b"]")
    stream.write(b"}\n")
    return Moved(counts["workloads"], counts["trials"])


def _check_format(document: Any, path: Path) -> None:
    if not isinstance(document, dict) or document.get("kind") != KIND or type(document.get("format")) is not int:
        raise UserError(f"'{path}' is not a records file; make one with `tilewright records export`")
    if document["format"] > FORMAT:
        raise UserError(
            f"'{path}' has format {document['format']}, from a newer Tilewright; this one reads up to format {FORMAT}. "
            "Upgrade Tilewright to import it"
        )


def _checked(document: Entry, section: str) -> Iterator[Entry]:
    if not isinstance(document.get(section), list):
        raise ValueError(f"it has no list of {section}")
    for number, entry in enumerate(document[section]):
        if not isinstance(entry, dict):
            raise ValueError(f"{section}[{number}] is not an object")
        for name, types in _FIELDS[section].items():
            value = entry.get(name)
            if not isinstance(value, types) or (isinstance(value, _NUMBER) and not 0 <= value < _MOST.get(name, 2**63)):
                raise ValueError(f"{section}[{number}] has {value!r:.40} as its '{name}'")
        if entry.get("status") == OK and not entry.get("seconds"):
            raise ValueError(f"{section}[{number}] is good but has no time")
        yield {name: entry.get(name) for name in _FIELDS[section]}


def _merge(records: Records, sections: dict[str, Iterable[Entry]]) -> Moved:
    workloads: dict[str, Workload] = {}

    def resolved(section: str) -> Iterator[Entry]:
        for entry in sections[section]:
            entry["key"] = Key(*(entry.pop(name) for name in _KEY))
            if "workload" in entry:
                if entry["workload"] not in workloads:
                    raise ValueError(f"one of its {section} is of workload {entry['workload']:.40}, which it lacks")
                entry["workload"] = workloads[entry["workload"]]
            yield entry

    with records.transaction():
        for entry in sections["workloads"]:
            workloads[entry["hash"]] = _verified(entry)
            records.register(workloads[entry["hash"]], entry["label"])
        runs = {entry["id"]: records.begin_run(Run(**entry, imported=True)).id for entry in resolved("runs")}
        trials = (Trial(**entry) for entry in resolved("trials"))
        added = [records.add(replace(trial, run=runs.get(trial.run))).id != 0 for trial in trials]
        for entry in resolved("plans"):
            records.add_plan(StoredPlan(**entry, imported=True))
        own = {_place(pin) for pin in records.pins() if not pin.seed}
        for pin in (Pin(**entry) for entry in resolved("pins")):
            if pin.seed or _place(pin) not in own:
                records.pin(pin, replacing=False)
    return Moved(len(workloads), sum(added), len(added) - sum(added))


def _place(pin: Pin) -> tuple[Workload, Key]:
    """A pin holds on any number of threads."""
    return pin.workload, replace(pin.key, threads=0)


def _verified(entry: Entry) -> Workload:
    workload = Workload(entry["text"])
    if workload.hash != entry["hash"]:
        raise ValueError(f"workload {entry['hash']:.40} does not match its hash")
    try:
        workload.dag  # noqa: B018 - reading it proves that the text is a computation
    except UserError as error:
        raise ValueError(error) from error
    return workload
