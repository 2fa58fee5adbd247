"""The model graph, its operators, and the passes that turn it into kernels."""

from tilewright.graph.builder import GraphBuilder
from tilewright.graph.evaluate import evaluate_graph, evaluate_values, given_sizes
from tilewright.graph.kernels import Kernel, KernelGraph
from tilewright.graph.layouts import LAYOUTS, is_reshape, output_layout
from tilewright.graph.limits import (
    MAX_ELEMENTS,
    MAX_FOLDED_BYTES,
    MAX_ITERATIONS,
    MAX_NESTING,
    MAX_NODES,
    MAX_RANK,
    LimitExceeded,
    check_shape,
)
from tilewright.graph.model import (
    CONTEXT_LENGTH,
    FOUND_SIZES,
    GIVEN_SIZES,
    RANDOM_STATE,
    Context,
    Graph,
    Node,
    Quantization,
    Value,
    holder_of,
)
from tilewright.graph.outline import data_by_digest, digest_of, initial_name
from tilewright.graph.pruning import dag_of, pruned
from tilewright.graph.size_ledger import NO_WISHES, SizeWishes
