"""A graph of kernels without its weights and nodes: small enough to send to a worker, and to be a key in the cache."""

import hashlib
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from tilewright.graph.kernels import KernelGraph
from tilewright.graph.model import Graph, Recipe, StateVariable, Value
from tilewright.tensor import Array, Dag, Workload, bytes_of, te

_digests: weakref.WeakKeyDictionary[Value | StateVariable, str] = weakref.WeakKeyDictionary()
_hashing = threading.Lock()


def outline(kernels: KernelGraph) -> KernelGraph:
    """Each constant has a digest for its data. A state's first contents are the constant `initial_name`."""
    graph = kernels.graph
    if any(value.digest for value in graph.values.values()):
        return kernels
    held = _constants(graph)
    with _hashing, ThreadPoolExecutor() as threads:
        new = [owner for owner in held if owner not in _digests]
        _digests.update(zip(new, threads.map(digest_of, [held[owner] for owner in new]), strict=True))

    def bare(value: Value) -> Value:
        return replace(value, data=None, digest=_digests[value]) if value in held else value

    values = {name: bare(value) for name, value in graph.values.items()}
    recipes = [Recipe(bare(x.result), x.workload, tuple(map(bare, x.sources))) for x in graph.recipes]
    for state in (state for state in graph.states if state in held):
        values[initial_name(state)] = first = replace(values[state.current], data=None, digest=_digests[state])
        recipes += [] if bytes_of(state.initial).any() else [_zeros(first)]
    states = tuple(replace(state, initial=np.zeros(0)) for state in graph.states)
    graph = replace(graph, name="", values=values, nodes=(), states=states, recipes=tuple(recipes))
    return replace(kernels, graph=graph, whole=None)


def _zeros(value: Value) -> Recipe:
    return Recipe(value, Workload.of(Dag((), (te.compute((value.size,), lambda _: te.const(0, value.dtype)),))), ())


def initial_name(state: StateVariable) -> str:
    return f"{state.current}:initial"


def data_by_digest(graph: Graph) -> dict[str, Array]:
    """What the digests of its outline stand for."""
    return {_digests.get(owner) or digest_of(data): data for owner, data in _constants(graph).items()}


def digest_of(array: Array) -> str:
    return hashlib.sha256(bytes_of(array).data).hexdigest()


def _constants(graph: Graph) -> dict[Value | StateVariable, Array]:
    values = (*graph.values.values(), *(value for x in graph.recipes for value in (x.result, *x.sources)))
    held: dict[Value | StateVariable, Array] = {v: v.data for v in values if v.data is not None}
    states = (state for state in graph.states if state.axis is None)
    return held | {state: np.broadcast_to(state.initial, graph.values[state.current].shape) for state in states}
