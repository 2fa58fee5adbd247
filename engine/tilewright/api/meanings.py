"""What the dimensions of a model's tensors stand for.

Some stages settle it: a convolution has rows and channels, a dense layer features, and attention tokens and heads. Any
other dimension takes the meaning of the nearest that its indices tie it to, or has none.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.api.ties import Dimension, Ties, Whole, alike, windows
from tilewright.graph import Graph, Node
from tilewright.tensor import (
    Axis,
    Contraction,
    Op,
    Opcode,
    Reduce,
    Scan,
    Tensor,
    axes_in,
    is_constant,
    is_heavy,
    producers,
    walk,
)

_SPACE = {1: ("position",), 2: ("row", "column"), 3: ("depth", "row", "column")}
_SIDES = ("matrix row", "matrix column")
_DENSE = {
    *("Gemm", "MatMul", "MatMulInteger", "QLinearMatMul", "LSTM", "GRU", "RNN", "LinearClassifier", "LinearRegressor"),
    *("FusedGemm", "FusedMatMul", "QGemm", "MatMulNBits", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "Attention"),
    *("FULLY_CONNECTED", "BATCH_MATMUL", "UNIDIRECTIONAL_SEQUENCE_LSTM", "UNIDIRECTIONAL_SEQUENCE_RNN"),
}
"""Operators whose products with constants are layers. A Fourier transform or a resize may be such a product too."""
_CHANNELS_FIRST = {"ConvTranspose", "GlobalAveragePool", "GlobalMaxPool", "InstanceNormalization", "DepthToSpace"}
_CHANNELS_LAST = {"TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "DEPTH_TO_SPACE"}
"""Operators whose specification fixes the layout of their result, although no window shows it."""
_SOFTMAX = frozenset({Opcode.EXP, Opcode.ADD})
_LONGEST_SOFTMAX = 96
"""Stages between attention's two products."""


class Meaning(NamedTuple):
    noun: str
    qualifier: str = ""
    """Holds only beside the stage that settles it: one convolution's output channels are the next one's input."""
    holds_in: Collection[str] = ()
    """Further nodes in which the qualifier holds."""
    is_vague: bool = False
    """Any other meaning says more, and this one does not reach beyond its kernel."""

    def __str__(self) -> str:
        return f"{self.qualifier} {self.noun}".lstrip()


_HEAD_FEATURE = Meaning("head feature")


class Placed(NamedTuple):
    """A tensor of a node's DAG."""

    node: Node
    tensor: Tensor


@dataclass(frozen=True)
class _Attention:
    scores: Placed
    mixture: Placed
    nodes: frozenset[str]


def joined(meanings: Iterable[str]) -> str:
    """Of a dimension that runs over several others."""
    return " × ".join(dict.fromkeys(word for meaning in meanings for word in meaning.split(" × ")))


class Meanings:
    """Looks only at the nodes near those that it is asked about."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = {node.name: node for node in graph.nodes}
        self.makers = {name: node for node in graph.nodes for name in node.outputs}
        self._readers: dict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for name in node.inputs:
                self._readers[name].append(node)
        self._ties: dict[str, Ties] = {}
        self._settled: dict[str, dict[Dimension, Meaning]] = {}
        self._unsettled: set[Dimension] = set()

    def of(self, placed: Placed, kernel: Sequence[str]) -> list[str]:
        """For each dimension, and then each reducing axis. `kernel` has the nodes that are computed with it."""
        key, node, count = _key(*placed), placed.node.name, placed.tensor.rank + len(placed.tensor.reduce_axes)
        return [self._word(Dimension(key, position), node, kernel) for position in range(count)]

    def source(self, placed: Placed) -> Placed | None:
        """What computes one of a node's inputs."""
        key = _key(*placed)
        maker = self.makers.get(key) if isinstance(key, str) else None
        return Placed(maker, maker.dag.outputs[maker.outputs.index(key)]) if maker else None

    def _word(self, dimension: Dimension, node: str, kernel: Sequence[str]) -> str:
        for nodes in ((node,), kernel[: kernel.index(node) + 1], kernel):
            if found := next((x for x in self._found(dimension, nodes) if not x.is_vague), None):
                return str(found)
        if found := self._nearest(dimension):
            return str(found) if node in found.holds_in else found.noun
        if axis := self._ties_of(self.nodes[node]).taps.get(dimension):
            return f"window over {noun}s" if (noun := self._noun(axis, ())) in ("channel", "feature") else ""
        return self._noun(dimension, ()) or next(map(str, self._found(dimension, kernel)), "")

    def _found(self, start: Dimension, nodes: Collection[str] | None) -> Iterator[Meaning]:
        for dimension, ties in self._alike(start, nodes):
            if meaning := self._settled_in(self.nodes[ties.owner]).get(dimension):
                yield meaning

    def _nearest(self, start: Dimension) -> Meaning | None:
        if start in self._unsettled:
            return None
        found = next((meaning for meaning in self._found(start, None) if not meaning.is_vague), None)
        if found is None:
            self._unsettled.update(dimension for dimension, _ in self._alike(start, None))
        return found

    def _noun(self, start: Dimension, passed: tuple[Whole, ...]) -> str:
        """Also through reshapes: a whole is all its parts, and a part is only that."""
        if found := self._nearest(start):
            return found.noun
        wholes = [(d, whole) for d, whole in self._wholes(start) if whole not in passed][:4] if len(passed) < 2 else []
        for dimension, whole in wholes:
            if whole.dimension == dimension:
                parts = [self._noun(part, (*passed, whole)) for part in whole.parts]
                if all(parts) and not any(part.startswith("part of") for part in parts):
                    return joined(parts)
        nouns = (self._nearest(whole.dimension) for dimension, whole in wholes if whole.dimension != dimension)
        return next((f"part of {found.noun}" for found in nouns if found), "")

    def _wholes(self, start: Dimension) -> list[tuple[Dimension, Whole]]:
        return [(d, whole) for d, ties in self._alike(start, None) for whole in ties.wholes.get(d, ())]

    def _alike(self, start: Dimension, nodes: Collection[str] | None) -> Iterator[tuple[Dimension, Ties]]:
        def ties_at(key: Hashable) -> Iterator[Ties]:
            return (self._ties_of(node) for node in self._around(key) if nodes is None or node.name in nodes)

        return alike(start, ties_at)

    def _around(self, key: Hashable) -> list[Node]:
        if isinstance(key, Placed):
            return [key.node]
        assert isinstance(key, str)
        return [*([self.makers[key]] if key in self.makers else []), *self._readers.get(key, ())[:16]]

    def _ties_of(self, node: Node) -> Ties:
        if node.name not in self._ties:
            ties = Ties(node.name)
            for stage in node.dag.stages:
                ties.add(stage, lambda tensor: _key(node, tensor))
            self._ties[node.name] = ties
        return self._ties[node.name]

    def _settled_in(self, node: Node) -> dict[Dimension, Meaning]:
        if node.name not in self._settled:
            found: dict[Dimension, Meaning] = {}
            for stage in node.dag.stages:
                placed = Placed(node, stage)
                axes = _of_windows(stage) or self._of_product(placed) or _by_specification(placed)
                found |= {_dimension(placed, axis): meaning for axis, meaning in axes.items()}
            self._settled[node.name] = found
        return self._settled[node.name]

    def _of_product(self, placed: Placed) -> dict[Axis, Meaning]:
        stage = placed.tensor
        if (product := _product(stage)) is None:
            return {stage.axes[0]: Meaning("step", is_vague=True)} if isinstance(stage.body, Scan) else {}
        data, weights = axes_in(product.data), axes_in(product.weights)
        rows, columns = (
            [x for x in stage.axes if x in a and x not in b] for a, b in ((data, weights), (weights, data))
        )
        if not columns:
            return {}
        found = dict.fromkeys(stage.reduce_axes, Meaning("inner dimension", is_vague=True))
        for axes, noun in zip(sorted((rows[-1:], columns[-1:]), key=lambda x: _places(stage, x)), _SIDES, strict=True):
            found |= dict.fromkeys(axes, Meaning(noun, is_vague=True))
        if product.has_constant_weights and placed.node.op_type in _DENSE:
            found |= dict.fromkeys(stage.reduce_axes, Meaning("feature", "input"))
            found[columns[-1]] = Meaning("feature", "output")
        elif attention := self._attention(placed):
            found |= self._of_attention(placed, attention, [*rows[-1:], *columns[-1:]])
        return found

    def _attention(self, placed: Placed) -> _Attention | None:
        """Two products of data with data, and between them a softmax."""
        if not _is_of_data(placed.tensor):
            return None
        if found := self._product_beyond(placed, self._before):
            return _Attention(found[0], placed, found[1])
        found = self._product_beyond(placed, self._after)
        return found and _Attention(placed, *found)

    def _product_beyond(
        self, start: Placed, step: Callable[[Placed], Iterable[Placed]]
    ) -> tuple[Placed, frozenset[str]] | None:
        reached = [(start, frozenset[Opcode](), frozenset([start.node.name]))]
        known = {reached[0][:2]}
        for placed, passed, nodes in reached:
            for other in step(placed) if len(reached) < _LONGEST_SOFTMAX else ():
                way = nodes | {other.node.name}
                if passed == _SOFTMAX and _is_of_data(other.tensor):
                    return other, way
                codes = passed | _softening(other)
                if _product(other.tensor) is None and (other, codes) not in known:
                    known.add((other, codes))
                    reached.append((other, codes, way))
        return None

    def _before(self, placed: Placed) -> Iterator[Placed]:
        for tensor in producers(placed.tensor):
            own = Placed(placed.node, tensor)
            if found := own if tensor.is_computed else self.source(own):
                yield found

    def _after(self, placed: Placed) -> Iterator[Placed]:
        node, key = placed.node, _key(*placed)
        yield from (Placed(node, stage) for stage in node.dag.consumers[placed.tensor])
        for reader in self._readers.get(key, ()) if isinstance(key, str) else ():
            stages = reader.dag.consumers[reader.dag.inputs[reader.inputs.index(key)]]
            yield from (Placed(reader, stage) for stage in stages)

    def _of_attention(self, placed: Placed, attention: _Attention, sides: Sequence[Axis]) -> dict[Axis, Meaning]:
        """The keys are what the second product sums over, and the queries what else it has of the first."""
        stage, nodes = placed.tensor, attention.nodes
        other = attention.mixture if placed == attention.scores else attention.scores
        keys = _dimension(attention.mixture, attention.mixture.tensor.reduce_axes[-1])

        def reached(axis: Axis) -> list[Dimension]:
            return [d for d, _ in self._alike(_dimension(placed, axis), nodes) if d.tensor == _key(*other)]

        query, key = Meaning("token", "query", nodes), Meaning("token", "key", nodes)
        found = dict.fromkeys(stage.reduce_axes, _HEAD_FEATURE if placed == attention.scores else key)
        for axis in sides:
            ends = reached(axis)
            if placed == attention.scores:
                found |= {axis: key if ends[0] == keys else query} if ends else {}
            else:
                found[axis] = query if ends and ends[0].position < other.tensor.rank else _HEAD_FEATURE
        features = {w for x, m in found.items() if m is _HEAD_FEATURE for _, w in self._wholes(_dimension(placed, x))}
        for axis in (axis for axis in stage.axes if axis not in sides):
            if any(whole in features and d in whole.parts for d, whole in self._wholes(_dimension(placed, axis))):
                found[axis] = Meaning("head")
        if Meaning("head") in found.values() and stage.rank == 4:
            found.setdefault(stage.axes[0], Meaning("batch"))
        return found


def _key(node: Node, tensor: Tensor) -> Hashable:
    """A value's name, by which its maker and its readers all know it; or else the stage itself."""
    for names, tensors in ((node.inputs, node.dag.inputs), (node.outputs, node.dag.outputs)):
        if tensor in tensors:
            return names[tensors.index(tensor)]
    return Placed(node, tensor)


def _dimension(placed: Placed, axis: Axis) -> Dimension:
    return Dimension(_key(*placed), (*placed.tensor.axes, *placed.tensor.reduce_axes).index(axis))


def _places(stage: Tensor, axes: Iterable[Axis]) -> list[int]:
    return [stage.axes.index(axis) for axis in axes]


def _product(stage: Tensor) -> Contraction | None:
    product = Contraction.of(stage)
    return product if product and product.multiplies and is_heavy(stage) and stage.reduce_axes else None


def _is_of_data(stage: Tensor) -> bool:
    product = _product(stage)
    return product is not None and not is_constant(product.weights.tensor) and bool(product.rows or product.columns)


def _softening(placed: Placed) -> frozenset[Opcode]:
    """Its share of a softmax: the exponential, or the sum. A quantised one has a table or fixed-point arithmetic."""
    node, stage = placed
    if node.op_type in ("SOFTMAX", "QLinearSoftmax"):
        return _SOFTMAX
    codes = {x.code for x in walk(stage.expressions()) if isinstance(x, Op)} & {Opcode.EXP}
    is_sum = isinstance(stage.body, Reduce) and stage.body.code is Opcode.ADD
    return frozenset(codes | {Opcode.ADD} if is_sum else codes)


def _of_windows(stage: Tensor) -> dict[Axis, Meaning]:
    """A convolution or a pool: windows side by side, after the batch, with the channels before or after them."""
    sliding, product = windows(stage), _product(stage)
    spatial = [axis for axis in stage.axes if axis in sliding]
    if len(spatial) not in _SPACE or stage.rank != len(spatial) + 2:
        return {}
    is_first, is_last = tuple(spatial) == stage.axes[2:], tuple(spatial) == stage.axes[1:-1]
    if not (is_first or (is_last and (product or len(spatial) > 1))):  # one window in the middle is over channels
        return {}
    found = {stage.axes[0]: Meaning("batch")}
    for axis, noun in zip(spatial, _SPACE[len(spatial)], strict=True):
        found |= {axis: Meaning(noun), sliding[axis]: Meaning(f"{'kernel' if product else 'window'} {noun}")}
    summed = [axis for axis in stage.reduce_axes if axis not in found]
    found[stage.axes[1 if is_first else -1]] = Meaning("channel", "output" if product and summed else "")
    return found | dict.fromkeys(summed, Meaning("channel", "input"))


def _by_specification(placed: Placed) -> dict[Axis, Meaning]:
    node, stage = placed
    space = _SPACE.get(stage.rank - 2)
    if space is None or stage is not node.dag.outputs[0] or node.op_type not in _CHANNELS_FIRST | _CHANNELS_LAST:
        return {}
    nouns = ("batch", "channel", *space) if node.op_type in _CHANNELS_FIRST else ("batch", *space, "channel")
    return dict(zip(stage.axes, map(Meaning, nouns), strict=True))
