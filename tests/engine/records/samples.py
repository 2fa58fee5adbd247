"""Small records for the tests to store."""

from tilewright.records.entries import OK, Key, Pin, Run, StoredPlan, Trial
from tilewright.tensor import te
from tilewright.tensor.dag import Dag
from tilewright.tensor.workload import Workload

KEY = Key("x86_64/znver3/0", "a processor", 2)


def doubling(length=8, name="x"):
    x = te.placeholder((length,), name=name)
    return Workload.of(Dag((x,), (te.compute((length,), lambda i: x[i] * 2, f"twice_{name}"),)))


def trial(seconds, workload=None, key=KEY, **fields):
    fields = {"status": OK, "schedule": {"variant": "direct", "steps": [], "tag": seconds}} | fields
    return Trial(workload or doubling(), key, seconds=seconds, **fields)


def fill(records):
    """One or more of everything, under names that would break a careless query."""
    run = records.begin_run(Run("modèle'); DROP TABLE trials; --.onnx", "host", KEY, 10.0))
    records.register(doubling(), "Mul 8")
    records.add(trial(0.002, run=run.id, rule="tiling", choices={"tile": [4, 2]}, scratch_bytes=64, compiler="1"))
    records.add(trial(0.001, run=run.id, predicted=0.0015, details={"repeats": 3}))
    records.add(trial(None, doubling(16), status="wrong", error="differs at [3]"))
    records.end_run(run, 0.002, 0.001)
    records.add_plan(StoredPlan("graph", KEY, {"layout": "plain"}, 0.001))
    records.pin(Pin(doubling(), KEY, {"variant": "direct", "steps": []}))
    records.pin(Pin(doubling(16), KEY, {"variant": "direct", "steps": []}, seed=True))
