"""The layout and the folding of graphs, which need no window."""

from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright_app.studio.graph.layout import LONGEST_ROUTED_EDGE, place
from tilewright_app.studio.graph.repeats import find_repeats


@st.composite
def graphs(draw):
    sizes = draw(st.lists(st.tuples(st.integers(20, 200), st.integers(20, 90)), max_size=25))
    pairs = list(combinations(range(len(sizes)), 2))
    return sizes, draw(st.lists(st.sampled_from(pairs), max_size=50, unique=True)) if pairs else []


@settings(deadline=None, derandomize=True)
@given(graphs())
def test_boxes_never_overlap_and_edges_lead_down_from_box_to_box(graph):
    sizes, edges = graph
    placement = place(sizes, edges)
    boxes = [(x, y, x + w, y + h) for (x, y), (w, h) in zip(placement.corners, sizes, strict=True)]
    for a, b in combinations(boxes, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]
    assert all(boxes[source][3] < boxes[reader][1] for source, reader in edges)
    for (source, reader), (start, *_, end) in placement.routes.items():
        assert (start[1], end[1]) == (boxes[source][3], boxes[reader][1])
        assert boxes[source][0] < start[0] < boxes[source][2] and boxes[reader][0] < end[0] < boxes[reader][2]


def test_only_a_long_edge_is_left_to_stubs():
    count = LONGEST_ROUTED_EDGE + 2
    short = [(n, n + 1) for n in range(count - 1)] + [(0, 5)]
    assert set(place([(50, 20)] * count, [*short, (0, count - 1)]).routes) == set(short)


def test_the_longest_run_of_equal_blocks_folds():
    found = find_repeats("x" + "aaaab" * 6 + "y" + "cd" * 3)
    assert [(repeat.start, repeat.period, repeat.count) for repeat in found] == [(1, 5, 6), (32, 2, 3)]
