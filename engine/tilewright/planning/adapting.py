"""A file's graph as a target computes it: in its arithmetic, with narrow layers joined and no idle channels."""

import hashlib
import json
from dataclasses import replace

from tilewright.graph import Graph, Node
from tilewright.graph.channels import without_idle_channels
from tilewright.graph.exact_halves import with_exact_halves
from tilewright.graph.integers import with_integers_alone
from tilewright.graph.siblings import with_siblings_joined
from tilewright.targets import Target
from tilewright.targets.target import WARP
from tilewright.tensor import DType, Size
from tilewright.tensor.sizes import size_to_json
from tilewright.variants.dots import rests_on_neighbours

_WORD_BYTES = 4


def adapted(graph: Graph, target: Target) -> Graph:
    """Integers come first, so that they are the same whichever channels a target keeps."""
    whole = with_integers_alone(graph) if target.backend.fixed_point else graph

    def is_grouped(node: Node) -> bool:
        return rests_on_neighbours(node.dag, [whole.values[name].data for name in node.inputs], target)

    narrow = without_idle_channels(whole, channel_multiple(target), is_grouped)
    narrow = with_exact_halves(narrow, _widened_cheaply(target))
    narrow = with_siblings_joined(narrow, target.lanes(4)) if target.backend.wide_vectors else narrow
    return whole if narrow is whole else replace(narrow, identity=model_identity(whole))


def _widened_cheaply(target: Target) -> list[DType]:
    """Bfloat16 takes only a shift."""
    converts = target.has("f16c") or target.architecture == "aarch64"
    return [DType.FLOAT16, DType.BFLOAT16] if converts else [DType.BFLOAT16]


def channel_multiple(target: Target) -> int:
    """Channels fill a warp, a tile of two vectors, or the word that a scalar core loads its bytes in."""
    return WARP if target.gpu else max(2 * target.lanes(_WORD_BYTES), _WORD_BYTES)


def model_identity(graph: Graph) -> str:
    """Equal for graphs of one structure and shapes, whatever their files are called."""
    if graph.identity:
        return graph.identity
    nodes = [
        (node.op_type, node.inputs, [(name, graph.values[name].shape) for name in node.outputs]) for node in graph.nodes
    ]
    inputs = [(graph.values[name].shape, graph.values[name].dtype) for name in graph.inputs]
    return hashlib.sha256(json.dumps([inputs, nodes, graph.outputs], default=_written).encode()).hexdigest()[:32]


def _written(size: int) -> object:
    return (
        [size_to_json(size), [(x.least, x.typical, x.most) for x in size.symbols]]
        if isinstance(size, Size)
        else int(size)
    )
