"""A model's file, fed from call to call as its library feeds itself: with its states, its caches and their masks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from tilewright.api.options import Source
from tilewright.errors import UserError
from tilewright.graph import Graph
from tilewright.importers.onnx.decoder import SUPPLIED
from tilewright.importers.onnx.file import open_model
from tilewright.importers.onnx.pasts import Pasts, find_pasts
from tilewright.importers.onnx.reader import onnx_inputs
from tilewright.importers.references import OnnxSession, Reference, reference_for
from tilewright.importers.shapes import DeclaredInput
from tilewright.tensor import Array, Dag, Size
from tilewright.tensor.evaluate import evaluate


def file_inputs(source: Source, graph: Graph, given: Mapping[str, Array], length: int = 0) -> dict[str, Array]:
    """All that the file takes, from what the library does. States are as at first, and caches hold `length` zeros."""
    inputs = {**given, **{x.current: x.initial for x in graph.states if x.current in source.states.values()}}
    if graph.context is None:
        return inputs
    if source.cut_inputs:
        raise UserError("another runtime runs a decoder only from its own inputs; leave out --cut-input")
    pasts, declared = _decoder_in(source.path, source.path.stat().st_mtime_ns)
    batch, tokens = given[graph.context.tokens].shape[:2]
    for item in (item for item in declared if item.name not in inputs):
        if past := pasts.growing.get(item.name) or pasts.steady.get(item.name):
            held = graph.values.get(item.name)
            shape = list(held.shape) if held else [d if isinstance(d, int) else batch for d in item.dimensions or ()]
            if item.name in pasts.growing or not length:
                shape[past.axis] = length
            else:
                shape[past.axis] = _encoded_length(graph, given, shape[past.axis])
            inputs[item.name] = np.zeros(shape, item.dtype.numpy)
        elif supply := SUPPLIED.get(item.name):
            (inputs[item.name],) = evaluate(Dag((), (supply(item, batch, tokens, length + tokens),)), [])
        elif pasts.switch and item.name in pasts.switch.input:
            inputs[item.name] = np.full([1] * len(item.dimensions or ()), length > 0, item.dtype.numpy)
    return inputs


def _encoded_length(graph: Graph, given: Mapping[str, Array], room: int) -> int:
    """That of the encoder's states, which are the largest of the other inputs."""
    others = (x for name, x in given.items() if graph.context and name != graph.context.tokens and x.ndim > 2)
    return int(max(others, key=np.size, default=np.empty((0, room))).shape[1])


@lru_cache(maxsize=2)
def _decoder_in(path: Path, _changed: int) -> tuple[Pasts, Sequence[DeclaredInput]]:
    file = open_model(path)
    return find_pasts(file.model.graph), onnx_inputs(file)


class Stream:
    """The other runtime's side of a series of calls."""

    def __init__(self, source: Source, graph: Graph) -> None:
        self._source, self._graph, self._length = source, graph, 0
        self._kept: dict[str, Array] = {}
        self._session = OnnxSession(source.path, graph.outputs) if graph.context else None

    @property
    def name(self) -> str:
        return self._session.name if self._session else ""

    def run(self, given: Mapping[str, Array]) -> Reference:
        source, graph = self._source, self._graph
        inputs, feeds = file_inputs(source, graph, given, self._length) | self._kept, dict(source.states)
        if self._session and graph.context:
            found = self._session.run(inputs)
            pasts, _ = _decoder_in(source.path, source.path.stat().st_mtime_ns)
            kept = pasts.growing if self._length else pasts.growing | pasts.steady
            feeds |= {past.present: name for name, past in kept.items()}
            self._length += given[graph.context.tokens].shape[1]
        else:
            wanted = {name: graph.values[name] for name in (*graph.outputs, *feeds)}
            found = reference_for(source.path, inputs, wanted, source.signature)
        self._kept |= {name: found.tensors[output] for output, name in feeds.items()}
        return replace(found, tensors={name: found.tensors[name] for name in graph.outputs if name in found.tensors})


def token_range(graph: Graph) -> range:
    """How many tokens a call of a decoder may bring."""
    assert graph.context is not None
    count = graph.values[graph.context.tokens].shape[1]
    least, most = (count.symbols[0].least, count.symbols[0].most) if isinstance(count, Size) else (count, count)
    return range(least, most + 1)


def at_tokens(graph: Graph, inputs: Sequence[Array], places: range) -> list[Array]:
    """A decoder's inputs for some of their tokens. Beyond their end, they start again."""
    assert graph.context is not None
    tokens, found = graph.values[graph.context.tokens].shape[1], []
    for name, array in zip(graph.inputs, inputs, strict=True):
        shape = graph.values[name].shape
        axes = [k for k, n in enumerate(shape) if n == tokens] if isinstance(tokens, Size) else []
        for axis in axes or [1] * (name == graph.context.tokens):
            array = np.take(array, places, axis, mode="wrap")
        found.append(array)
    return found
