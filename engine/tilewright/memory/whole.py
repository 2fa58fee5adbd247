"""The caller's tensors, which lie in no pool unless they are pinned, and what they leave of the target's RAM."""

from collections.abc import Mapping
from dataclasses import replace

from tilewright.graph import Graph
from tilewright.targets import Pool, Target


def spelt_out(pins: Mapping[str, str], graphs: Mapping[str, Graph]) -> Mapping[str, str]:
    """A pin of "inputs" or of "outputs" is one of each, unless a value has that name. `graphs` is by model."""
    found, groups = dict[str, str](), set()
    for model, graph in graphs.items():
        for group, names in (("inputs", graph.inputs), ("outputs", graph.outputs)):
            for spelling in (x for x in (group, f"{model}/{group}") if x in pins and group not in graph.values):
                found |= {f"{model}/" * (len(graphs) > 1) + name: pins[spelling] for name in names}
                groups.add(spelling)
    return found | {name: pool for name, pool in pins.items() if name not in groups}


def within_whole(target: Target, graphs: Mapping[str, Graph], pins: Mapping[str, str], stack_bytes: int = 0) -> Target:
    """With its limits for all of RAM and of flash turned into limits of its pools."""
    if not (target.ram_bytes or target.flash_bytes):
        return target
    pins, outside = spelt_out(pins, graphs), stack_bytes
    for model, graph in graphs.items():
        given = (x for x in (*graph.arguments, *graph.results) if x not in pins and f"{model}/{x}" not in pins)
        outside += sum(graph.values[name].bytes for name in (*given, *(state.current for state in graph.states)))

    def narrowed(pool: Pool) -> Pool:
        whole, taken = (target.flash_bytes, 0) if pool.kind == "constant" else (target.ram_bytes, outside)
        return replace(pool, limit=max(0, min(whole - taken, pool.limit or whole))) if whole else pool

    return replace(target, pools=tuple(map(narrowed, target.complete_pools)), ram_bytes=None, flash_bytes=None)
