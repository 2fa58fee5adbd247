"""Steps come from other people's records, so any JSON must replay or be refused."""

from hypothesis import given, settings

from tests.fuzzing import mutated
from tilewright.errors import UserError
from tilewright.schedule.nests import nests
from tilewright.schedule.schedule import Schedule
from tilewright.tensor import te
from tilewright.tensor.dag import Dag
from tilewright.tensor.workload import Workload

STEPS = [
    ["compute_inline", "map2"],
    ["compute_root", "map2"],
    ["rfactor", "sum3", "s"],
    ["cache_write", "map4", "local"],
    ["cache_read", "in0", ["map2"], "local"],
    ["split", "map4", "i", [2, 3]],
    ["follow_split", "sum3", "i", "map4", "i", 1],
    ["reorder", "map4", ["i.0", "j", "i.1", "i.2"]],
    ["follow_fused_split", "map2", "i", "map4", ["i"], 1],
    ["fuse", "sum3", ["i.0", "i.1"]],
    ["compute_at", "map4.local", "map4", "j"],
    ["annotation", "map4", "i.2", "vectorize"],
    ["pragma", "map4", "auto_unroll", 16],
    ["storage_align", "map2", "i", 8, 1],
]


def workload():
    a, b = te.placeholder((13, 6, 4)), te.placeholder((6, 4, 10), constant=True)
    r, s = te.axis(6), te.axis(4)
    doubled = te.compute(a.shape, lambda i, j, k: a[i, j, k] * 2)
    product = te.compute((13, 10), lambda i, j: te.sum(doubled[i, r, s] * b[r, s, j], (r, s)))
    return Workload.of(Dag((a, b), (te.compute((13, 10), lambda i, j: te.maximum(product[i, j], 0)),)))


WORKLOAD = workload()
DOCUMENT = {"variant": "direct", "steps": STEPS}


def test_the_undamaged_steps_replay():
    assert len(Schedule.from_json(DOCUMENT).state(WORKLOAD).steps) == len(STEPS)


@settings(max_examples=1000, deadline=None, derandomize=True)
@given(mutated(DOCUMENT))
def test_damaged_steps_replay_or_are_refused_with_a_reason(document):
    try:
        schedule = Schedule.from_json(document)
        state = schedule.state(WORKLOAD)
        nests(state)
    except UserError as error:
        assert str(error)
    else:
        assert schedule.to_json()["steps"] == document["steps"]
