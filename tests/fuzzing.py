"""Hypothesis strategies that damage a valid JSON document a little, which reaches further than random JSON does."""

import copy

from hypothesis import strategies as st

ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=4,
)


def _places(node):
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _places(node[key])


@st.composite
def mutated(draw, document):
    """The document with up to three of its values removed, replaced at random, or replaced by others of its own."""
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(1, 3))):
        if not (places := list(_places(document))):
            break
        pick = st.integers(0, len(places) - 1).map(places.__getitem__)
        parent, key = draw(pick)
        match draw(st.sampled_from(["remove", "random", "own"])):
            case "remove":
                del parent[key]
            case "random":
                parent[key] = draw(ANY_JSON)
            case "own":
                other, other_key = draw(pick)
                parent[key] = copy.deepcopy(other[other_key])
    return document
