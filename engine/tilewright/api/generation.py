"""How fast a decoder reads a prompt and then gives tokens, beside what the memory would allow."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.api.arrays import sizes_of
from tilewright.api.model import OpenModel
from tilewright.api.streams import at_tokens, token_range
from tilewright.graph import Graph, KernelGraph, holder_of
from tilewright.graph.caches import bytes_per_position
from tilewright.tensor import Array, at_sizes


@dataclass(frozen=True)
class CacheSize:
    positions: int
    bytes_per_position: int
    fixed_bytes: int
    """An encoder's keys and values, which take the same room at any length."""

    @staticmethod
    def of(graph: Graph) -> "CacheSize | None":
        if (context := graph.context) is None:
            return None
        fixed = sum(graph.values[x.current].bytes for x in graph.caches if x.current not in context.caches)
        return CacheSize(context.filled.most, bytes_per_position(graph), fixed)

    def bytes_at(self, positions: int) -> int:
        return self.fixed_bytes + positions * self.bytes_per_position


@dataclass(frozen=True)
class Generation:
    """Rates are in tokens a second, by each runtime's name. Tilewright's come first."""

    prompt_tokens: int
    prompt: Mapping[str, float]
    decoding: Mapping[str, float]
    """Right after the prompt."""
    bytes_per_token: int
    """The least that decoding one moves: its weights, and the filled part of the caches."""
    memory_limit: float | None
    """The rate of decoding at which those bytes would take all the bandwidth that the memory has shown."""

    @property
    def share_of_bandwidth(self) -> float | None:
        return next(iter(self.decoding.values())) / self.memory_limit if self.memory_limit else None


def prompt_and_step(graph: Graph, inputs: Sequence[Array]) -> tuple[list[Array], list[Array]] | None:
    """The inputs of a prompt that leaves room for one more call, and of that call. None if there is no such pair."""
    if (context := graph.context) is None:
        return None
    counts, known = token_range(graph), inputs[graph.inputs.index(context.tokens)].shape[1]
    if (length := min(known, context.filled.most - counts[0])) not in counts:
        return None
    return at_tokens(graph, inputs, range(length)), at_tokens(graph, inputs, range(counts[0]))


def tokens_in(graph: Graph, inputs: Sequence[Array]) -> int:
    """Of each sequence."""
    return int(inputs[graph.inputs.index(graph.context.tokens)].shape[1]) if graph.context else 0


def generation_of(
    model: OpenModel, inputs: Sequence[Array], prompts: Mapping[str, float], steps: Mapping[str, float]
) -> Generation:
    """From each runtime's seconds for a call on the inputs, and for the step of `prompt_and_step`."""
    graph, calls, cache = model.graph, prompt_and_step(model.graph, inputs), CacheSize.of(model.graph)
    assert graph.context is not None and calls is not None and cache is not None
    batch, (before, step) = len(inputs[graph.inputs.index(graph.context.tokens)]), (tokens_in(graph, x) for x in calls)
    sizes = {**graph.typical_sizes(), **sizes_of(graph, calls[1]), graph.context.filled: before + step}
    moved = _traffic(model.schedule().kernels, {holder_of(x): n for x, n in sizes.items()})
    moved = (moved + cache.bytes_at(before + step)) // (batch * step)
    peaks, tokens = model.context.peaks(), tokens_in(graph, inputs)
    return Generation(
        tokens,
        {name: batch * tokens / seconds for name, seconds in prompts.items()},
        {name: batch * step / seconds for name, seconds in steps.items()},
        moved,
        peaks.bandwidths[-1] / moved if peaks and peaks.bandwidths else None,
    )


def _traffic(kernels: KernelGraph, sizes: Mapping[str, int]) -> int:
    """Of all but attention, whose own count would take a key once for each head that shares it."""
    total, caches = 0, {state.updated for state in kernels.graph.caches}
    for kernel in (kernel for kernel in kernels.kernels if kernel.guard is None and caches.isdisjoint(kernel.inputs)):
        held = zip(kernel.inputs, kernel.workload.dag.inputs, strict=True)
        total += at_sizes(kernel.workload.dag, {x.symbol: sizes[name] for name, x in held if x.symbol}).bytes
    return total
