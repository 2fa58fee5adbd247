"""What each step does to the loops. That none changes the result is in `test_random_steps.py`."""

from tests.engine.schedule.examples import dense
from tilewright import (
    Annotate,
    CacheRead,
    CacheWrite,
    ComputeAt,
    ComputeInline,
    ComputeRoot,
    FollowFusedSplit,
    FollowSplit,
    Fuse,
    Pragma,
    Reorder,
    Rfactor,
    Split,
    StorageAlign,
)
from tilewright.schedule.nests import nests
from tilewright.schedule.printing import state_text
from tilewright.schedule.stage import Site


def loops(state, stage):
    return [(loop.name, loop.extent) for loop in nests(state).stages[stage].loops]


def test_a_step_leaves_the_state_before_it_unchanged():
    before = dense()
    text = state_text(before)
    after = before.apply(Split("sum3", "i", (4,)))
    assert (state_text(before), before.steps, after.steps) == (text, (), (Split("sum3", "i", (4,)),))


def test_tiles_need_not_divide_the_extent():
    assert loops(dense().apply(Split("map4", "i", (2, 3))), "map4") == [("i.0", 3), ("i.1", 2), ("i.2", 3), ("j", 10)]


def test_loops_remember_their_kind_and_where_they_came_from():
    state = dense().apply(Split("sum3", "r", (8,)), Fuse("sum3", ("j", "r.0")))
    found = [(loop.name, loop.kind, loop.origins) for loop in state["sum3"].loops]
    assert found == [("i", "spatial", ()), ("(j*r.0)", "mixed", ("j", "r.0")), ("r.1", "reduce", ("r",))]


def test_following_splits_take_their_factors_from_the_source():
    state = dense().apply(Split("map4", "i", (2, 3)), Split("map4", "j", (1, 5)))
    assert loops(state.apply(FollowSplit("sum3", "i", "map4", "i", 1)), "sum3")[:2] == [("i.0", 3), ("i.1", 6)]
    fused = state.apply(Fuse("map2", ("i", "j")), FollowFusedSplit("map2", "(i*j)", "map4", ("i", "j"), 1))
    assert loops(fused, "map2") == [("(i*j).0", 21), ("(i*j).1", 15)]


def test_reorder_leaves_the_loops_that_it_does_not_name():
    assert [name for name, _ in loops(dense().apply(Reorder("sum3", ("r", "i"))), "sum3")] == ["r", "j", "i"]


def test_an_attached_stage_computes_and_stores_only_its_part():
    state = dense().apply(Split("map4", "i", (4,)), ComputeAt("sum3", "map4", "i.0"), ComputeAt("map2", "sum3", "i"))
    assert loops(state, "sum3") == [("i", 4), ("j", 10), ("r", 24)]
    assert [nests(state).storage[name].size for name in ("sum3", "map2")] == [40, 24]
    assert state.attached == {Site("map4", "i.0"): ("sum3",), Site("sum3", "i"): ("map2",)}


def test_a_run_of_fused_positions_is_not_widened_to_whole_rows():
    steps = Fuse("map4", ("i", "j")), Split("map4", "(i*j)", (7,)), Fuse("sum3", ("i", "j"))
    assert loops(dense().apply(*steps, ComputeAt("sum3", "map4", "(i*j).0")), "sum3") == [("(i*j)", 7), ("r", 24)]


def test_an_attached_stage_follows_its_loop_through_a_split():
    state = dense().apply(ComputeAt("sum3", "map4", "i"), Split("map4", "i", (4,)))
    assert state["sum3"].site == Site("map4", "i.1")


def test_compute_root_undoes_inlining():
    inlined = dense().apply(ComputeInline("map2"))
    assert list(nests(inlined).stages) == ["sum3", "map4"]
    assert state_text(inlined.apply(ComputeRoot("map2"))) == state_text(dense())


def test_caches_and_rfactor_add_stages_in_order():
    steps = CacheRead("const1", ("sum3",)), CacheWrite("map4"), Split("sum3", "r", (8,)), Rfactor("sum3", "r.1")
    state = dense().apply(*steps)
    assert list(nests(state).stages) == ["map2", "const1.local", "sum3.rf", "sum3", "map4.local", "map4"]
    assert loops(state, "sum3.rf") == [("i", 13), ("j", 10), ("f", 8), ("r0", 3)]


def test_an_intermediate_is_stored_in_the_order_of_its_loops_and_padded_on_request():
    turned = dense().apply(Reorder("map2", ("j", "i")))
    assert nests(turned).storage["map2"].strides == (1, 13)
    assert nests(turned.apply(StorageAlign("map2", "j", 8, 1))).storage["map2"].strides == (1, 17)


def test_automatic_unrolling_stops_at_its_limit():
    state = dense().apply(Split("sum3", "r", (3, 4)), Pragma("sum3", "auto_unroll", 16))
    assert [loop.annotation for loop in nests(state).stages["sum3"].loops] == [*["none"] * 3, "unroll", "unroll"]


def test_a_state_prints_as_a_loop_nest():
    state = dense().apply(ComputeInline("map2"), ComputeAt("sum3", "map4", "i"), Annotate("map4", "j", "vectorize"))
    assert state_text(state).splitlines() == [
        "for i in 13:",
        "  for i in 1:",
        "    for j in 10:",
        "      for r in 24:",
        "        sum3[i, j] += map2[i, r] * const1[r, j]",
        "  vectorize j in 10:",
        "    map4[i, j] = max(sum3[i, j], 0)",
    ]
