"""Checks a model that keeps a state over a series of calls, in which an error of one call reaches the next."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.api.options import Source
from tilewright.api.running import Runner
from tilewright.api.streams import Stream, at_tokens, token_range
from tilewright.graph import Graph
from tilewright.tensor import Array

_POSITIONS, _MOST_POSITIONS = 32, 128
"""A decoder is compared at so many: the first number at least, and more where the user has given more tokens."""
_CHUNK, _CHUNK_AT = 3, 4
"""At this step the library takes several tokens at once, and the other runtime takes them one by one."""
_CALLS = 8
EXACT_DIVERGENCE, ROUNDED_DIVERGENCE = 1e-6, 0.01
_LEAST_AGREEMENT, _NEAR_TIES = 0.75, 0.01
"""Below this share of the allowed divergence, other choices come only from ties."""

Pair = tuple[Mapping[str, Array], Mapping[str, Array]]
"""The library's outputs of one call, and the other runtime's."""


@dataclass(frozen=True)
class Divergence:
    """Between the distributions of the next token, in nats."""

    positions: int
    mean: float
    largest: float
    top1: float
    """The share of positions at which both favour the same token."""
    allowed: float
    """Of the mean."""

    @staticmethod
    def of(ours: Sequence[Array], theirs: Sequence[Array], allowed: float) -> "Divergence":
        """From the logits at each position."""
        q, p = (_log_shares(np.concatenate([x.reshape(-1, x.shape[-1]) for x in side])) for side in (ours, theirs))
        with np.errstate(invalid="ignore"):
            each = np.where(p == -np.inf, 0, np.exp(p) * (p - q)).sum(axis=1)
        each = np.where(np.isnan(each), np.inf, np.maximum(each, 0))
        top1 = float(np.mean(p.argmax(axis=1) == q.argmax(axis=1)))
        return Divergence(len(ours), float(each.mean()), float(each.max()), top1, allowed)

    @property
    def agrees(self) -> bool:
        return self.mean <= self.allowed and (self.top1 >= _LEAST_AGREEMENT or self.mean <= _NEAR_TIES * self.allowed)

    def __str__(self) -> str:
        return (
            f"over {self.positions} positions the mean KL divergence is {self.mean:.2g}, where {self.allowed:g} is "
            f"allowed, and the likeliest token is the same at {self.top1:.0%} of them"
        )


def _log_shares(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def repeated(source: Source, graph: Graph, runner: Runner, inputs: Sequence[Array]) -> Iterator[Pair]:
    """Calls of a streaming model on the same inputs."""
    stream = Stream(source, graph)
    runner.reset()
    for _ in range(_CALLS):
        yield runner.run(inputs), stream.run(dict(zip(graph.inputs, inputs, strict=True))).tensors


def decoded(stream: Stream, graph: Graph, runner: Runner, inputs: Sequence[Array]) -> Iterator[Pair]:
    """Half the tokens as a prompt and the rest singly; and after those, the tokens that the other runtime favours."""
    context, counts = graph.context, token_range(graph)
    assert context is not None
    place = graph.inputs.index(context.tokens)
    known, step = inputs[place].shape[1], counts[0]
    prompt = min(max(known // 2, known - _MOST_POSITIONS * step, step), counts[-1])
    start, favoured = 0, None
    runner.reset()
    for number in range(max(_POSITIONS, 1 + (known - prompt) // step)):
        count = prompt if number == 0 else _CHUNK if number == _CHUNK_AT and step == 1 and _CHUNK in counts else step
        if start + count > context.filled.most:
            return
        parts = []
        for first in range(start, start + count, step if number else count):
            parts.append(at_tokens(graph, inputs, range(first, first + (step if number else count))))
            if first >= known and favoured is not None:
                parts[-1][place][:] = favoured
            theirs = dict(stream.run(dict(zip(graph.inputs, parts[-1], strict=True))).tensors)
            if context.logits and theirs[context.logits].ndim > 2:
                theirs[context.logits] = theirs[context.logits][:, -1:]
            if context.logits and inputs[place].dtype.kind in "iu" and inputs[place].ndim == 2:
                favoured = theirs[context.logits].argmax(axis=-1).reshape(-1, 1)
        whole = at_tokens(graph, inputs, range(start, start + count))
        whole[place] = np.concatenate([part[place] for part in parts], axis=1)
        ours, start = runner.run(whole), start + count
        yield {name: x for name, x in ours.items() if name == context.logits or len(parts) == 1}, theirs
