"""The order of kernels that keeps the fewest bytes live at once.

    a = big(x); b = big(x); c = small(a); d = small(b)    becomes    a = big(x); c = small(a); b = big(x); d = small(b)

A beam search over sets of finished kernels. It is exact for graphs whose sets of one size all fit in the beam.
"""

import heapq
from dataclasses import dataclass, replace

from tilewright.graph.kernels import KernelGraph

_WORK = 20_000  # Partial orders kept, summed over all steps.
_MOST_CHOICES = 16  # Ready kernels tried from each partial order, earliest first.


@dataclass(frozen=True, slots=True)
class _Partial:
    peak: int
    live: int
    done: int
    """One bit for each finished kernel."""
    ready: tuple[int, ...]
    history: "tuple[int, _Partial] | None"


def lowest_peak_order(graph: KernelGraph) -> KernelGraph:
    """The graph itself, unless another order has a lower peak."""
    flow = _Flow(graph)
    given = flow.start
    had_choice = False
    for number in range(len(graph.kernels)):
        had_choice |= len(given.ready) > 1
        given = flow.after(given, number)
    if not had_choice or given.peak <= flow.unavoidable:
        return graph
    beam, width = [flow.start], max(1, min(256, _WORK // len(graph.kernels)))
    for _ in graph.kernels:
        best: dict[int, _Partial] = {}
        for partial in beam:
            for step in (flow.after(partial, number) for number in partial.ready[:_MOST_CHOICES]):
                if step.peak < best.get(step.done, given).peak:
                    best[step.done] = step
        if not best:
            return graph
        beam = heapq.nsmallest(width, best.values(), key=lambda p: (max(p.peak, flow.unavoidable), p.live))
    order, history = [], beam[0].history
    while history:
        order.append(graph.kernels[history[0]])
        history = history[1].history
    return replace(graph, kernels=tuple(reversed(order)))


class _Flow:
    """Which kernels wait for which, and how many bytes each claims and releases."""

    def __init__(self, graph: KernelGraph) -> None:
        def stored(name: str) -> str:
            return stored(graph.views[name]) if name in graph.views else name

        model, kernels = graph.graph, graph.kernels
        writer = {name: number for number, kernel in enumerate(kernels) for name in kernel.outputs}
        outputs, kept = set(map(stored, model.results)), {stored(state.updated) for state in model.states}
        self.bytes = {name: 0 if name in outputs else model.values[name].bytes for name in writer}
        self.users = dict.fromkeys(writer, 0)
        self.waits_for = [0] * len(kernels)
        self.followers: list[set[int]] = [set() for _ in kernels]
        self.claims = [sum(self.bytes[name] for name in kernel.outputs) for kernel in kernels]
        self.releasable: list[set[str]] = []
        self.unavoidable = 0
        for number, kernel in enumerate(kernels):
            reads = {stored(name) for name in (*kernel.inputs, kernel.guard) if name is not None} & writer.keys()
            for name in reads:
                self.users[name] |= 1 << number
                self.waits_for[number] |= 1 << writer[name]
                self.followers[writer[name]].add(number)
            self.releasable.append({*reads, *kernel.outputs} - kept)
            self.unavoidable = max(self.unavoidable, self.claims[number] + sum(self.bytes[name] for name in reads))
        self.start = _Partial(0, 0, 0, tuple(n for n, waits in enumerate(self.waits_for) if not waits), None)

    def after(self, partial: _Partial, number: int) -> _Partial:
        done, live = partial.done | 1 << number, partial.live + self.claims[number]
        released = sum(self.bytes[name] for name in self.releasable[number] if not self.users[name] & ~done)
        woken = [follower for follower in self.followers[number] if not self.waits_for[follower] & ~done]
        ready = tuple(sorted([*woken, *(other for other in partial.ready if other != number)]))
        return _Partial(max(partial.peak, live), live - released, done, ready, (number, partial))
