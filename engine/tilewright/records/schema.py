"""The database's tables. A released migration never changes: a new format is a new function at the end."""

from sqlite_utils import Database, Migrations

APPLICATION_ID = int.from_bytes(b"TiWr", "big")
FORMAT = 1

migrations = Migrations("tilewright")

_FORMAT_1 = (
    "CREATE TABLE workloads (id INTEGER PRIMARY KEY, hash TEXT NOT NULL, text TEXT NOT NULL, label TEXT NOT NULL)",
    "CREATE INDEX workloads_by_hash ON workloads (hash)",
    """CREATE TABLE keys (
        id INTEGER PRIMARY KEY, isa TEXT NOT NULL, device TEXT NOT NULL, threads INTEGER NOT NULL,
        precision TEXT NOT NULL, UNIQUE (isa, device, threads, precision))""",
    """CREATE TABLE runs (
        id INTEGER PRIMARY KEY, model TEXT NOT NULL, target TEXT NOT NULL, key INTEGER NOT NULL REFERENCES keys,
        budget REAL NOT NULL, started REAL NOT NULL, ended REAL, first_seconds REAL, best_seconds REAL,
        UNIQUE (key, started, model))""",
    """CREATE TABLE trials (
        id INTEGER PRIMARY KEY, workload INTEGER NOT NULL REFERENCES workloads, key INTEGER NOT NULL REFERENCES keys,
        run INTEGER REFERENCES runs, status TEXT NOT NULL, seconds REAL, predicted REAL, created REAL NOT NULL,
        scratch_bytes INTEGER NOT NULL, digest INTEGER NOT NULL, compiler TEXT NOT NULL, rule TEXT NOT NULL,
        error TEXT NOT NULL, schedule TEXT NOT NULL, choices TEXT NOT NULL, details TEXT NOT NULL,
        UNIQUE (workload, key, digest, created))""",
    "CREATE INDEX trials_fastest ON trials (key, workload, status, seconds, scratch_bytes)",
    "CREATE INDEX trials_latest ON trials (key, workload)",
    # These two hold all that a filter reads, so that browsing never touches the large rows that it leaves out.
    "CREATE INDEX trials_by_age ON trials (id, run, workload, key, status)",
    "CREATE INDEX trials_by_time ON trials (seconds IS NULL, seconds, id, run, workload, key, status)",
    """CREATE TABLE plans (
        id INTEGER PRIMARY KEY, model TEXT NOT NULL, key INTEGER NOT NULL REFERENCES keys, seconds REAL,
        created REAL NOT NULL, document TEXT NOT NULL, UNIQUE (model, key, created))""",
    """CREATE TABLE pins (
        workload INTEGER NOT NULL REFERENCES workloads, key INTEGER NOT NULL REFERENCES keys, seed INTEGER NOT NULL,
        schedule TEXT NOT NULL, UNIQUE (key, workload, seed, schedule))""",
    "CREATE UNIQUE INDEX pins_one_each ON pins (key, workload) WHERE NOT seed",
    """CREATE TABLE buffer_pins (
        model TEXT NOT NULL, target TEXT NOT NULL, buffer TEXT NOT NULL, pool TEXT NOT NULL,
        PRIMARY KEY (model, target, buffer))""",
)

IMPORTED = "CREATE TABLE IF NOT EXISTS imported (kind TEXT NOT NULL, id INTEGER NOT NULL, PRIMARY KEY (kind, id))"
"""The runs and plans that were made elsewhere. It is optional in format 1, and the first import adds it."""

RETURNS = """CREATE TABLE IF NOT EXISTS returns (
    name TEXT NOT NULL, model TEXT NOT NULL, key INTEGER NOT NULL REFERENCES keys, created REAL NOT NULL,
    document TEXT NOT NULL, PRIMARY KEY (name, model, key))"""
"""The earlier plans that the user has gone back to. It is optional too, and the first return adds it."""


@migrations()
def format_1(db: Database) -> None:
    for statement in _FORMAT_1:
        db.execute(statement)
    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
    db.execute("PRAGMA user_version = 1")
