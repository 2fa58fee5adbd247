"""The records: workloads, trials, runs, model plans and pins. Every change is committed before its call returns."""

import hashlib
import json
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any, Self

from tilewright.compiler_digest import compiler_digest
from tilewright.records.connection import Connection, data_folder
from tilewright.records.entries import OK, Key, Order, Pin, Run, StoredPlan, Trial, TrialFilter
from tilewright.records.forms import FormIndex
from tilewright.records.schema import IMPORTED, RETURNS
from tilewright.tensor import Workload

Row = dict[str, Any]

EVERY_TRIAL = TrialFilter()
_ORDERS = {"oldest": "id", "newest": "id DESC", "fastest": "seconds IS NULL, seconds, id"}
_KEY = "(SELECT id FROM keys WHERE isa = ? AND device = ? AND threads = ? AND precision = ?)"
_SAME_CODE = "key IN (SELECT id FROM keys WHERE isa = ? AND precision = ?)"
_BATCH = 1000


class Records(AbstractContextManager["Records"]):
    """A database file, by default the one in the user's data folder. Threads may share it, and so may programs.

    What is asked about a workload is answered from the trials and pins of all that have its form.
    """

    def __init__(self, path: Path | str | None = None, *, create: bool = True) -> None:
        self.path = data_folder() / "records.db" if path is None else Path(path)
        self._connection = Connection(self.path, create=create)
        self._noted, self._forms = 0, FormIndex(self._rows)

    @classmethod
    def in_memory(cls) -> Self:
        return cls(":memory:", create=False)

    @property
    def has_file(self) -> bool:
        """False for a missing file that reads as an empty one."""
        return bool(self._rows("SELECT file FROM pragma_database_list")[0]["file"])

    def close(self) -> None:
        self._connection.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def version(self) -> tuple[int, int]:
        """It changes whenever this program or another writes, but for a note."""
        with self._connection.reading() as db:
            return db.execute("PRAGMA data_version").fetchone()[0], db.conn.total_changes - self._noted

    def transaction(self) -> AbstractContextManager[object]:
        """Makes several changes one: all of them are committed, or none."""
        return self._connection.writing()

    # Workloads

    def register(self, workload: Workload, label: str = "") -> int:
        """The workload's id. Equal computations get the same one, and keep the first label that they were given."""
        with self._connection.writing() as db:
            if rows := self._stored(workload):
                if label and not rows[0]["label"]:
                    db.execute("UPDATE workloads SET label = ? WHERE id = ?", (label, rows[0]["id"]))
                return int(rows[0]["id"])
            return self._insert("workloads", {"hash": workload.hash, "text": workload.text, "label": label})

    def labels(self) -> dict[str, str]:
        """Each workload's label, by its hash."""
        return {row["hash"]: row["label"] for row in self._rows("SELECT hash, label FROM workloads")}

    def workloads(self, key: Key | None = None) -> list[Workload]:
        """Every workload, or those that have a good trial under `key`."""
        if key is None:
            return [Workload(row["text"]) for row in self._rows("SELECT text FROM workloads ORDER BY id")]
        tuned = f"EXISTS (SELECT 1 FROM trials WHERE key = {_KEY} AND workload = workloads.id AND status = '{OK}')"
        return [Workload(row["text"]) for row in self._rows(f"SELECT text FROM workloads WHERE {tuned}", astuple(key))]

    def workloads_of(self, hashes: Collection[str]) -> list[Workload]:
        query = "SELECT text FROM workloads WHERE hash IN (SELECT value FROM json_each(?))"
        return [Workload(row["text"]) for row in self._rows(query, (json.dumps(list(hashes)),))]

    def hashes_like(self, workload: Workload) -> list[str]:
        """Its own hash, and then those of the stored workloads that have its form, newest first."""
        rows = self._rows(f"SELECT hash FROM workloads WHERE id IN ({self._ids_like(workload)}) ORDER BY id DESC")
        return [workload.hash, *(row["hash"] for row in rows)]

    # Trials

    def add(self, trial: Trial) -> Trial:
        """The trial with its id, or with id 0 if this very measurement was stored already."""
        schedule = _text(trial.schedule)
        row = {name: getattr(trial, name) for name in _PLAIN_COLUMNS}
        row |= {"schedule": schedule, "digest": _digest(schedule)}
        row |= {"choices": _text(dict(trial.choices)), "details": _text(dict(trial.details))}
        with self._connection.writing():
            row |= {"workload": self.register(trial.workload), "key": self._key_id(trial.key)}
            return replace(trial, id=self._insert("trials", row))

    def retime(self, trial: Trial, seconds: float) -> Trial:
        """Replaces a trial's time by a more careful one."""
        self._change("UPDATE trials SET seconds = ? WHERE id = ?", (seconds, trial.id))
        return replace(trial, seconds=seconds)

    def best(
        self,
        workload: Workload,
        key: Key,
        count: int = 1,
        *,
        max_scratch: int | None = None,
        current: bool = False,
        not_by: Collection[str] = (),
    ) -> list[Trial]:
        """The fastest good trials that need no more than `max_scratch` bytes, fastest first.

        They are of any compiler, unless they must be `current`, or `not_by` names some.
        """
        where = f"{self._both(workload)} AND status = '{OK}' AND scratch_bytes <= coalesce(?, scratch_bytes)"
        where += " AND compiler = coalesce(?, compiler) AND compiler NOT IN (SELECT value FROM json_each(?))"
        values = (*astuple(key), max_scratch, compiler_digest() if current else None)
        return self._trials(f"{where} ORDER BY seconds LIMIT ?", (*values, json.dumps(list(not_by)), count))

    def latest(self, workload: Workload, key: Key, count: int) -> list[Trial]:
        """The newest trials, failures included."""
        return self._trials(f"{self._both(workload)} ORDER BY id DESC LIMIT ?", (*astuple(key), count))

    def first(self, workload: Workload, key: Key) -> Trial | None:
        """The oldest good trial that is not stale."""
        # The plus keeps SQLite to the index that is in order.
        where = f"{self._both(workload)} AND +status = '{OK}' AND compiler = ? ORDER BY id LIMIT 1"
        return next(iter(self._trials(where, (*astuple(key), compiler_digest()))), None)

    def history(self, workload: Workload, key: Key, schedule: Any) -> list[Trial]:
        """This very schedule's trials on any device and any threads, newest first, and the stale ones last."""
        text = _text(schedule)
        where = f"workload IN ({self._ids_like(workload)}) AND {_SAME_CODE} AND digest = ? AND schedule = ?"
        found = self._trials(where, (key.isa, key.precision, _digest(text), text))
        return sorted(found, key=lambda trial: (trial.is_stale, -trial.created))

    def find(self, workload: Workload, key: Key, schedule: Any) -> Trial | None:
        """The first in the schedule's history that is under this key."""
        return next((trial for trial in self.history(workload, key, schedule) if trial.key == key), None)

    def failure(self, workload: Workload, key: Key, schedule: Any) -> Trial | None:
        """The trial that rules the schedule out under this key.

        The code is the same on any device and any threads, and a race may show on only some. So a wrong result holds
        everywhere, and a crash wherever the schedule has no trial of its own. Another compiler's verdicts hold until
        this one has passed the schedule.
        """
        trials = self.history(workload, key, schedule)
        if any(trial.status == OK and not trial.is_stale for trial in trials):
            trials = [trial for trial in trials if not trial.is_stale]
        wrong, crashed = ([trial for trial in trials if trial.status == status] for status in ("wrong", "crashed"))
        verdict = next(iter([*wrong, *(trial for trial in trials if trial.key == key), *crashed]), None)
        return verdict if verdict and verdict.status != OK else None

    def tried(self, workload: Workload, key: Key) -> int:
        """How many trials the workload has had."""
        return self._count(self._both(workload), astuple(key))

    def trial(self, number: int) -> Trial | None:
        return next(iter(self._trials("id = ?", (number,))), None)

    def count(self, matching: TrialFilter = EVERY_TRIAL) -> int:
        return self._count(*self._condition(matching))

    def page(
        self, matching: TrialFilter = EVERY_TRIAL, offset: int = 0, count: int = 200, order: Order = "newest"
    ) -> list[Trial]:
        where, values = self._condition(matching)
        chosen = f"SELECT id FROM trials WHERE {where} ORDER BY {_ORDERS[order]} LIMIT ? OFFSET ?"
        return self._trials(f"id IN ({chosen}) ORDER BY {_ORDERS[order]}", (*values, count, offset))

    def trials(self, matching: TrialFilter = EVERY_TRIAL) -> Iterator[Trial]:
        """Every trial that matches now, oldest first, read in batches."""
        where, values = self._condition(matching)
        with self._connection.reading() as db:
            numbers = [row[0] for row in db.execute(f"SELECT id FROM trials WHERE {where} ORDER BY id", values)]
        batches = (json.dumps(numbers[start : start + _BATCH]) for start in range(0, len(numbers), _BATCH))
        listed = "id IN (SELECT value FROM json_each(?)) ORDER BY id"
        return (trial for batch in batches for trial in self._trials(listed, (batch,)))

    # Runs

    def begin_run(self, run: Run) -> Run:
        """The run with its id, which its trials carry."""
        with self._connection.writing():
            self._insert_marked("runs", {name: value for name, value in vars(run).items() if name != "id"})
            same = "SELECT id FROM runs WHERE key = ? AND started = ? AND model = ?"
            return replace(run, id=self._rows(same, (self._key_id(run.key), run.started, run.model))[0]["id"])

    def end_run(self, run: Run, first_seconds: float | None, best_seconds: float | None) -> None:
        change = "UPDATE runs SET ended = ?, first_seconds = ?, best_seconds = ? WHERE id = ?"
        self._change(change, (time.time(), first_seconds, best_seconds, run.id))

    def runs(self) -> list[Run]:
        """Newest first."""
        rows = self._rows(f"SELECT *, {self._is_imported('runs')} FROM runs ORDER BY started DESC")
        return [Run(**row) for row in self._resolved(rows)]

    def last_run(self, isa: str, precision: str = "float32", model: str | None = None, home: str = "") -> Run | None:
        """The run that a command follows when it is told no device or threads.

        The model's runs come before those of others, and then one's own before imported ones, of which those on the
        device `home` come first. Only then does age count. Before all comes a plan that it has gone back to.
        """
        for back in self.returns(None, model) if model else ():
            if (back.key.isa, back.key.precision) == (isa, precision):
                return Run(model or "", "", back.key, 0, back.created)
        runs = (run for run in self.runs() if (run.key.isa, run.key.precision) == (isa, precision))
        return min(
            runs, key=lambda r: (r.model != model, r.imported, r.imported and r.key.device != home), default=None
        )

    # Model plans

    def add_plan(self, plan: StoredPlan) -> None:
        self._insert_marked("plans", vars(plan) | {"document": _text(plan.document)})

    def note(self, plan: StoredPlan) -> None:
        """Adds one that no other follows from, so that none is made again for it."""
        with self._connection.writing() as db:
            before = db.conn.total_changes
            self.add_plan(plan)
            self._noted += db.conn.total_changes - before

    def plans(self, model: str | None = None, key: Key | None = None) -> list[StoredPlan]:
        """One's own first, and the newest first: each run ends by comparing its plan with the one before."""
        where, values = ("1", ()) if model is None else ("model = ?", (model,))
        columns = f"model, key, document, seconds, created, {self._is_imported('plans')}"
        rows = self._resolved(self._rows(f"SELECT {columns} FROM plans WHERE {where}", values))
        plans = [StoredPlan(**row) for row in rows if key in (None, row["key"])]
        return sorted(plans, key=lambda plan: (plan.imported, -plan.created))

    def go_back(self, name: str, plan: StoredPlan) -> None:
        """The model of this name has one such plan for each instruction set and precision."""
        with self._connection.writing() as db:
            db.execute(RETURNS)
            self.leave(name, plan)
            row = {"name": name, "model": plan.model, "key": self._key_id(plan.key), "created": plan.created}
            self._insert("returns", row | {"document": _text(plan.document)})

    def leave(self, name: str, plan: StoredPlan) -> None:
        where = "name = ? AND model = ? AND key IN (SELECT id FROM keys WHERE isa = ? AND precision = ?)"
        self._change(f"DELETE FROM returns WHERE {where}", (name, plan.model, plan.key.isa, plan.key.precision))

    def returns(self, model: str | None, name: str) -> list[StoredPlan]:
        """The plans that the models of this name have gone back to, the latest first."""
        if not self._has_table("returns"):
            return []
        query = "SELECT model, key, document, created FROM returns WHERE name = ? AND model = coalesce(?, model)"
        return [StoredPlan(**row) for row in self._resolved(self._rows(f"{query} ORDER BY rowid DESC", (name, model)))]

    # Pins

    def pin(self, pin: Pin, *, replacing: bool = True) -> None:
        """A workload has one pinned schedule under a key, and any number of seeds."""
        with self._connection.writing():
            if replacing and not pin.seed:
                self.unpin(pin.workload, pin.key)
            row = {"workload": self.register(pin.workload), "key": self._key_id(pin.key)}
            self._insert("pins", row | {"seed": pin.seed, "schedule": _text(pin.schedule)})

    def unpin(self, workload: Workload, key: Key, *, seed: bool = False) -> None:
        self._change(f"DELETE FROM pins WHERE {self._both(workload)} AND seed = ?", (*astuple(key), seed))

    def pins(self, key: Key | None = None) -> list[Pin]:
        """Pinned schedules and seeds."""
        where, values = ("1", ()) if key is None else (f"key = {_KEY}", astuple(key))
        rows = self._resolved(self._rows(f"SELECT * FROM pins WHERE {where} ORDER BY rowid", values))
        return [Pin(row["workload"], row["key"], row["schedule"], bool(row["seed"])) for row in rows]

    def pin_buffer(self, model: str, target: str, buffer: str, pool: str | None) -> None:
        """Keeps a model's buffer in a pool, or with None leaves the choice to the planner."""
        if pool is None:
            self._change("DELETE FROM buffer_pins WHERE (model, target, buffer) = (?, ?, ?)", (model, target, buffer))
        else:
            self._change("REPLACE INTO buffer_pins VALUES (?, ?, ?, ?)", (model, target, buffer, pool))

    def buffer_pins(self, model: str, target: str) -> dict[str, str]:
        rows = self._rows("SELECT buffer, pool FROM buffer_pins WHERE model = ? AND target = ?", (model, target))
        return {row["buffer"]: row["pool"] for row in rows}

    # Rows

    def _rows(self, query: str, values: Sequence[Any] = ()) -> list[Row]:
        with self._connection.reading() as db:
            return list(db.query(query, values))

    def _change(self, statement: str, values: Sequence[Any]) -> None:
        with self._connection.writing() as db:
            db.execute(statement, values)

    def _insert(self, table: str, row: Row) -> int:
        """The new row's id, or 0 if the table has it already."""
        statement = f"INSERT INTO {table} ({', '.join(row)}) VALUES (:{', :'.join(row)}) ON CONFLICT DO NOTHING"
        with self._connection.writing() as db:
            cursor = db.execute(statement, row)
            return (cursor.lastrowid or 0) if cursor.rowcount else 0

    def _insert_marked(self, table: str, row: Row) -> None:
        """A row that is here already stays as it is, so one's own does not turn foreign by coming back."""
        imported = row.pop("imported")
        with self._connection.writing() as db:
            number = self._insert(table, row | {"key": self._key_id(row["key"])})
            if number and imported:
                db.execute(IMPORTED)
                self._insert("imported", {"kind": table, "id": number})

    def _is_imported(self, table: str) -> str:
        """A column for a query of this table."""
        if not self._has_table("imported"):
            return "0 AS imported"
        return f"id IN (SELECT id FROM imported WHERE kind = '{table}') AS imported"

    def _has_table(self, name: str) -> bool:
        return bool(self._rows("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)))

    def _stored(self, workload: Workload) -> list[Row]:
        return self._rows("SELECT id, label FROM workloads WHERE hash = ? AND text = ?", (workload.hash, workload.text))

    def _ids_like(self, workload: Workload) -> str:
        """A list for a query."""
        if workload.form == workload.hash:
            return ", ".join(str(row["id"]) for row in self._stored(workload))
        return self._ids_of(workload.form)

    def _ids_of(self, form: str) -> str:
        with self._connection.reading():
            return ", ".join(map(str, self._forms.ids(form)))

    def _both(self, workload: Workload) -> str:
        """A condition that takes the key's values."""
        return f"workload IN ({self._ids_like(workload)}) AND key = {_KEY}"

    def _condition(self, matching: TrialFilter) -> tuple[str, tuple[Any, ...]]:
        return _condition(matching, self._ids_of(matching.workload) if matching.workload else "")

    def _key_id(self, key: Key) -> int:
        return self._insert("keys", vars(key)) or int(self._rows(f"SELECT {_KEY} AS id", astuple(key))[0]["id"])

    def _count(self, where: str, values: Sequence[Any]) -> int:
        return int(self._rows(f"SELECT count(*) AS count FROM trials WHERE {where}", values)[0]["count"])

    def _trials(self, where: str, values: Sequence[Any]) -> list[Trial]:
        columns = ", ".join(("id", "workload", "key", "schedule", "choices", "details", *_PLAIN_COLUMNS))
        rows = self._rows(f"SELECT {columns} FROM trials WHERE {where}", values)
        return [Trial(**row) for row in self._resolved(rows)]

    def _resolved(self, rows: list[Row]) -> list[Row]:
        """The rows with keys and workloads in place of their ids, and JSON decoded."""
        keys = {row.pop("id"): Key(**row) for row in self._rows("SELECT * FROM keys")} if rows else {}
        wanted = json.dumps(list({row["workload"] for row in rows if "workload" in row}))
        found = self._rows("SELECT id, text FROM workloads WHERE id IN (SELECT value FROM json_each(?))", (wanted,))
        workloads = {row["id"]: Workload(row["text"]) for row in found}
        try:
            for row in rows:
                row["key"] = keys[row["key"]]
                if "workload" in row:
                    row["workload"] = workloads[row["workload"]]
                if "imported" in row:
                    row["imported"] = bool(row["imported"])
                row.update({name: json.loads(row[name]) for name in row.keys() & _JSON_COLUMNS})
        except (KeyError, ValueError, TypeError) as error:
            raise self._connection.damaged() from error
        return rows


_JSON_COLUMNS = {"schedule", "choices", "details", "document"}
_PLAIN_COLUMNS = ("run", "status", "seconds", "predicted", "created", "scratch_bytes", "compiler", "rule", "error")


def _text(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=True)


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big", signed=True)


def _condition(matching: TrialFilter, of_form: str) -> tuple[str, tuple[Any, ...]]:
    """A plus keeps SQLite from the indexes that lack the order, for which it would read every matching row."""
    named = f"instr(hash, lower(?)) = 1 OR id IN ({of_form})"
    tests = [
        ("run = ?", matching.run),
        ("run IN (SELECT id FROM runs WHERE instr(lower(model), lower(?)))", matching.model),
        (f"+workload IN (SELECT id FROM workloads WHERE {named})", matching.workload),
        ("+key IN (SELECT id FROM keys WHERE instr(lower(device), lower(?)))", matching.device),
        ("status != ?", OK) if matching.status == "failed" else ("status = ?", matching.status),
    ]
    given = [(test, value) for test, value in tests if value not in (None, "")]
    return " AND ".join(test for test, _ in given) or "1", tuple(value for _, value in given)
