"""A kernel's stages and loops in the model's words: the node that each stage came from, and what each loop runs over.

Three steps lead there: from the model's nodes to the workload, from that to its variant, and from that to the stages
and loops that a schedule makes. Nothing here changes a name that steps use.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from tilewright.api.meanings import Meanings, Placed, joined
from tilewright.api.ties import Dimension, Ties, Whole, alike
from tilewright.graph import Graph, Kernel, holder_of
from tilewright.schedule import Line, Schedule, State, lines
from tilewright.schedule.nests import nests
from tilewright.schedule.printing import without_single_loops
from tilewright.schedule.stage import Division, Role, Stage
from tilewright.tensor import Axis, Dag, Shape, Size, Symbol, Tensor, Workload, axes_in, producers, size_at
from tilewright.tensor.printing import shape_text
from tilewright.variants.variant import variant

_PARTIAL = "partial result"

_meanings: WeakKeyDictionary[Graph, Meanings] = WeakKeyDictionary()


class Origin(NamedTuple):
    node: str
    op_type: str
    part: str
    """What the stage is to its node, such as `pad` or `input transform`. For an input, the model's name for it."""


class _Known(NamedTuple):
    origin: Origin
    words: Sequence[str]
    """For each dimension, and then each reducing axis."""


@dataclass(frozen=True, eq=False)
class Legend:
    """Both mappings are by stage. A meaning that the model does not settle is empty."""

    state: State
    origins: Mapping[str, Origin]
    words: Mapping[str, Sequence[str]]
    """For each dimension, and then each reducing axis."""
    sizes: Mapping[Symbol, int]
    """The model's own for each of the kernel's sizes that vary."""

    @staticmethod
    def of(graph: Graph, kernel: Kernel, schedule: Schedule, state: State) -> "Legend":
        if graph not in _meanings:
            _meanings[graph] = Meanings(graph)
        known = _of_variant(kernel.workload, schedule.variant, _of_workload(_meanings[graph], kernel))
        bases, words = {tensor.name: tensor for tensor in state.origin.tensors}, dict[str, Sequence[str]]()
        for stage in state.stages:
            if stage.origin in known:
                words[stage.name] = _of_stage(state, stage, bases[stage.origin], known[stage.origin].words)
        origins = {name: known[state[name].origin].origin for name in words}
        return Legend(state, origins, words, _sizes(graph, kernel, state.origin))

    def axes(self, stage: str) -> dict[str, str]:
        """The meaning of each of a computed stage's axes that has one, by its name."""
        tensor = self.state[stage].tensor
        pairs = zip((*tensor.axes, *tensor.reduce_axes), self.words.get(stage, ()), strict=False)
        return {axis.name: word for axis, word in pairs if word}

    def loop(self, stage: str, loop: str) -> str:
        """What it runs over, such as `output channel` or `row × column`."""
        own = self.state[stage]
        if not own.has_loops or all(x.name != loop for x in own.loops):
            return ""
        names, words = own.loop(loop).axes, self.axes(stage)
        moving = [name for name in names if own.tensor.extents.get(name) != 1] or list(names)
        return joined(words.get(name, name) for name in moving) if any(name in words for name in moving) else ""

    def pace(self, stage: str, loop: str) -> int:
        """How far one iteration moves along its axis. 1 for a loop that runs over several."""
        own, pace = self.state[stage], 1
        for relation in reversed(own.relations) if len(own.loop(loop).axes) == 1 else ():
            if isinstance(relation, Division) and loop in relation.parts:
                pace *= math.prod(factor or 1 for factor in relation.factors[relation.parts.index(loop) :])
                loop = relation.whole
        return pace

    def note(self, line: Line) -> str:
        """What to write beside a loop or a statement."""
        if line.loop is None:
            named = [f"{x} is {size}" for x, size in self.sizes.items() if re.search(rf"\b{x}\b", line.text)]
            return "; ".join(filter(None, [self.source(line.stage), *named]))
        word, pace = self.loop(line.stage, line.loop), self.pace(line.stage, line.loop)
        word = f"{word}, by {pace}" if word and pace > 1 and line.extent != 1 else word
        return ", ".join(filter(None, [word, self._end(line.stage, line.loop) * (line.extent != 1)]))

    def shape(self, stage: str) -> Shape:
        """With the model's names for sizes that vary."""
        return tuple(size_at(extent, self.sizes) for extent in self.state[stage].tensor.shape)

    def _end(self, stage: str, loop: str) -> str:
        """Where the outermost loop over a size that varies stops. Its extent is for the greatest."""
        own = self.state[stage]
        axes = {axis.name: axis.length for axis in (*own.tensor.axes, *own.tensor.reduce_axes)}
        outermost = [name for name in axes if next((x.name for x in own.loops if name in x.axes), None) == loop]
        ends = [size_at(axes[name], self.sizes) for name in outermost if isinstance(axes[name], Size)]
        return f"up to {shape_text(ends)}" if ends and own.site is None else ""

    def part(self, stage: str) -> str:
        """What the stage is to its node, and what a step has made of it."""
        role = self.state[stage].role
        parts = [self.origins[stage].part if stage in self.origins else "", "" if role is Role.ORIGINAL else role]
        return ", ".join(filter(None, parts))

    def source(self, stage: str) -> str:
        if (origin := self.origins.get(stage)) is None:
            return ""
        return f"{origin.op_type} '{origin.node}'" + (f": {part}" if (part := self.part(stage)) else "")

    def stages_of(self, node: str) -> list[str]:
        """Those that compute it, inlined or not."""
        computed = (stage.name for stage in self.state.stages if not stage.is_placeholder)
        return [name for name in computed if name in self.origins and self.origins[name].node == node]


def legend_of(graph: Graph, kernel: Kernel, schedule: Schedule) -> Legend:
    return Legend.of(graph, kernel, schedule, schedule.state(kernel.workload))


def loops_json(legend: Legend) -> list[dict[str, Any]]:
    def entry(line: Line) -> dict[str, Any]:
        origin = legend.origins.get(line.stage)
        return {
            **{"depth": line.depth, "text": line.text, "stage": line.stage, "loop": line.loop, "extent": line.extent},
            "meaning": legend.loop(line.stage, line.loop or "") or None,
            "node": origin and origin.node,
        }

    return list(map(entry, lines(nests(legend.state))))


def explained(legend: Legend, *, with_single: bool = True) -> str:
    """The loop nest, with a comment on each loop and before each statement."""
    written, text = [], lines(nests(legend.state))
    for line in text if with_single else without_single_loops(text):
        indent, note = "  " * line.depth, " ".join(legend.note(line).splitlines())
        if line.loop is None:
            written += [f"{indent}# {note}"] * bool(note) + [indent + line.text]
        else:
            written.append(f"{indent}{line.text}" + f"  # {note}" * bool(note))
    return "\n".join(written)


def _sizes(graph: Graph, kernel: Kernel, dag: Dag) -> dict[Symbol, int]:
    """A variant numbers its sizes anew, but keeps their order."""
    own = [tensor.symbol for tensor in dag.inputs if tensor.symbol]
    named = {holder_of(symbol): symbol for symbol in (*graph.given, *graph.bounded)} if own else {}
    held = [name for name, tensor in zip(kernel.inputs, kernel.workload.dag.inputs, strict=True) if tensor.symbol]
    pairs = zip(own, held, strict=True) if len(own) == len(held) else ()
    return {symbol: Size.of(named[name]) for symbol, name in pairs if name in named}


def _of_workload(meanings: Meanings, kernel: Kernel) -> dict[str, _Known]:
    """Walks the workload and the nodes' own DAGs in step. Equal kernels share a workload, so it cannot tell."""
    nodes = [name for name in kernel.nodes if name in meanings.nodes]
    if not nodes:
        return {}
    found: dict[str, _Known] = {}
    last = meanings.nodes[nodes[-1]]
    pending = [(a, Placed(last, b)) for a, b in zip(kernel.workload.dag.outputs, last.dag.outputs, strict=False)]
    for tensor, placed in pending:
        source = meanings.source(placed) if placed.tensor.body is None else None
        node, own = placed = source if source and source.node.name in nodes else placed
        if tensor.name in found or tensor.rank != own.rank:
            continue
        is_alike = len(producers(tensor)) == len(producers(own)) and len(tensor.reduce_axes) == len(own.reduce_axes)
        name = node.inputs[node.dag.inputs.index(own)] if own.body is None else own.label or own.name
        is_whole_node = len(node.dag.stages) == 1 and own.is_computed
        origin = Origin(node.name, node.op_type, "" if is_whole_node else name)
        found[tensor.name] = _Known(origin, meanings.of(placed, nodes)[: None if is_alike else tensor.rank])
        if is_alike:
            pending += [(a, Placed(node, b)) for a, b in zip(producers(tensor), producers(own), strict=True)]
        elif own.body is None:  # a stage that states the range of a constant
            pending += [(a, placed) for a in producers(tensor)]
    return found


@lru_cache(maxsize=16)
def _labelled(workload: Workload, name: str) -> Dag:
    """The variant, in which what is left of the workload's tensors has their names as labels."""
    return variant(replace(workload, notes=tuple((_mark(x), None) for x in workload.dag.tensors)), name).dag


def _mark(tensor: Tensor) -> str:
    return f"={tensor.name}"


def _of_variant(workload: Workload, name: str, known: Mapping[str, _Known]) -> dict[str, _Known]:
    """A stage that a variant adds belongs to the sum that it serves, and its indices say what its axes are."""
    dag, ties = _labelled(workload, name), Ties()
    originals = {_mark(x): x for x in workload.dag.tensors if x.name in known}
    kept = {x.label: x for x in dag.tensors if x.label in originals and x.bounds == originals[x.label].bounds}
    owners: dict[Tensor, Tensor] = {}
    settled: dict[Dimension, str] = {}
    for tensor in reversed(dag.tensors):
        served = (owners[reader] for reader in dag.consumers[tensor] if reader in owners)
        if owner := originals.get(tensor.label) or next(served, None):
            owners[tensor] = owner
        if owner and kept.get(tensor.label) is tensor:
            settled |= {Dimension(tensor, k): word for k, word in enumerate(known[owner.name].words[: tensor.rank])}
        if tensor.is_computed:
            ties.add(tensor, lambda tensor: tensor)
    added = _Added(ties, settled)
    for stage, owner in owners.items():
        if stage.reduce_axes and len(words := known[owner.name].words[owner.rank :]) == len(owner.reduce_axes) > 0:
            summed = added.summed(stage, dict(zip(owner.reduce_axes, words, strict=True)))
            settled |= {Dimension(stage, stage.rank + k): word for k, word in enumerate(summed)}
    found = {}
    for tensor, owner in owners.items():
        origin, is_new = known[owner.name].origin, tensor.label not in originals
        origin = origin._replace(part=tensor.label.replace("compute", "converted copy")) if is_new else origin
        count = tensor.rank + len(tensor.reduce_axes)
        found[tensor.name] = _Known(origin, [added.word(Dimension(tensor, k)) for k in range(count)])
    return found


@dataclass
class _Added:
    """The meanings of a variant's own dimensions. A variant cuts a dimension only into tiles."""

    ties: Ties
    settled: dict[Dimension, str]

    def word(self, start: Dimension, passed: tuple[object, ...] = ()) -> str:
        same = [dimension for dimension, _ in alike(start, lambda _: [self.ties])]
        if (word := next((self.settled[d] for d in same if d in self.settled), None)) is not None or len(passed) > 3:
            return word or ""
        wholes = ((d, whole) for d in same for whole in self.ties.wholes.get(d, ()) if whole not in passed)
        if word := next(filter(None, (self._through(d, whole, (*passed, whole)) for d, whole in wholes)), ""):
            return word
        others = (other for d in same for other in self.ties.mixed.get(d, ()) if other not in passed)
        word = next(filter(None, (self.word(other, (*passed, *same[:1])) for other in others)), "")
        return word and f"transformed {_untiled(word)}"

    def _through(self, dimension: Dimension, whole: Whole, passed: tuple[object, ...]) -> str:
        if dimension == whole.dimension:
            parts = [_untiled(self.word(part, passed)) for part in whole.parts]
            return joined(parts) if all(parts) else ""
        word = self.word(whole.dimension, passed)
        return word and f"{_untiled(word)} {'tile' if dimension == whole.parts[0] else 'in tile'}"

    def summed(self, stage: Tensor, original: Mapping[Axis, str]) -> list[str]:
        """A variant keeps the axes of a sum in place and may cut one in two, or keeps some, or joins them."""
        axes, left = stage.reduce_axes, dict(original)
        if len(axes) >= len(original):
            cut = [word for (old, word), new in zip(original.items(), axes, strict=False) if old.extent != new.extent]
            return [*original.values(), *[joined(cut)] * (len(axes) - len(original))]
        found = {}
        for k, axis in enumerate(axes):
            along = self.ties.taps.get(Dimension(stage, stage.rank + k))
            fitting = [old for old in left if old.extent == axis.extent]
            if along and (noun := self.word(along)):
                fitting = [old for old in fitting if left[old].endswith(noun)]
            if len(fitting) == 1 or (fitting and not along):
                found[axis] = left.pop(fitting[0])
        rest = [word for old, word in left.items() if old.extent > 1]
        is_joined = len(axes) == 1 and axes[0].extent >= math.prod(old.extent for old in original) and all(rest)
        return [found.get(axis, joined(rest) if is_joined else "") for axis in axes]


def _untiled(word: str) -> str:
    return word.removeprefix("transformed ").removesuffix(" in tile").removesuffix(" tile")


def _of_stage(state: State, stage: Stage, base: Tensor, words: Sequence[str]) -> list[str]:
    """A cache has the axes of what it holds. Partial results have more, and sum over what is left of the base's."""
    tensor = stage.tensor
    spatial = [*words[: base.rank], *[_PARTIAL] * (tensor.rank - base.rank)]
    if not tensor.reduce_axes:
        return spatial
    if tensor.rank == base.rank or stage.origin in (state[name].origin for name in stage.sources):
        is_total = stage.origin in (state[name].origin for name in stage.sources)
        return spatial + ([_PARTIAL] * len(tensor.reduce_axes) if is_total else list(words[base.rank :]))
    summed = [(_places(base, axis), word) for axis, word in zip(base.reduce_axes, words[base.rank :], strict=True)]
    for axis in tensor.reduce_axes:
        parts = [word for places, word in summed if places and places <= _places(tensor, axis)]
        spatial.append(joined(parts) if all(parts) else "")
    return spatial


def _places(stage: Tensor, axis: Axis) -> set[tuple[int, int]]:
    """The loads, and their dimensions, that the axis moves."""
    indices = (((n, d), index) for n, load in enumerate(stage.loads()) for d, index in enumerate(load.indices))
    return {place for place, index in indices if axis in axes_in(index)}
