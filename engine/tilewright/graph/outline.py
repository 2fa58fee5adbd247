"""A graph of kernels without its weights and nodes: small enough to send to a worker, and to be a key in the cache."""

import hashlib
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from tilewright.graph.kernels import KernelGraph
from tilewright.graph.model import Graph, StateVariable, Value
from tilewright.tensor import Array, bytes_of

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
    values = {name: replace(v, data=None, digest=_digests[v]) if v in held else v for name, v in graph.values.items()}
    for state in (state for state in graph.states if state in held):
        values[initial_name(state)] = replace(values[state.current], data=None, digest=_digests[state])
    states = tuple(replace(state, initial=np.zeros(0)) for state in graph.states)
    return replace(kernels, graph=replace(graph, name="", values=values, nodes=(), states=states), whole=None)


def initial_name(state: StateVariable) -> str:
    return f"{state.current}:initial"


def data_by_digest(graph: Graph) -> dict[str, Array]:
    """What the digests of its outline stand for."""
    return {_digests.get(owner) or digest_of(data): data for owner, data in _constants(graph).items()}


def digest_of(array: Array) -> str:
    return hashlib.sha256(bytes_of(array).data).hexdigest()


def _constants(graph: Graph) -> dict[Value | StateVariable, Array]:
    held: dict[Value | StateVariable, Array] = {v: v.data for v in graph.values.values() if v.data is not None}
    states = (state for state in graph.states if state.axis is None)
    return held | {state: np.broadcast_to(state.initial, graph.values[state.current].shape) for state in states}
