"""The arithmetic that a model runs in, and the error that a precision below float32 adds to its outputs."""

import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from tilewright.api.running import run_once
from tilewright.build.contents import Contents
from tilewright.errors import UserError
from tilewright.graph import Graph, evaluate_graph
from tilewright.graph.operators.packed import INT8, has_packed_product
from tilewright.tensor import Array, DType

HOW_TO_QUANTIZE = "make an int8 model with: tilewright quantize MODEL --samples SAMPLES --output OUT.onnx"

_EVALUATED_FLOPS_PER_SECOND = 4e9
_LINKING_SECONDS = 1.0
_OVERFLOW = float(np.finfo(np.float32).max)
"""The size of a difference that is not finite."""
_QUANTISED = (DType.INT8, DType.UINT8, DType.INT16, DType.UINT16)
_own_types = WeakKeyDictionary[Graph, str]()


def precision_name(graph: Graph, precision: str) -> str:
    """A machine's precision is that of floats. A quantised model goes by the integers that do most of its work."""
    if graph not in _own_types:
        work = Counter[str]()
        for node in graph.nodes:
            types = [value.dtype for value in map(graph.values.__getitem__, node.inputs) if value.data is None]
            work[next((str(dtype) for dtype in _QUANTISED if dtype in types), "")] += node.dag.flops
        _own_types[graph] = max(work, key=work.__getitem__, default="")
    if own := _own_types[graph]:
        return own if precision == "float32" else f"{own} and {precision}"
    return precision


def warn_of_idle_precision(graph: Graph, precision: str) -> None:
    if precision == INT8 and not any(has_packed_product(node.dag) for node in graph.nodes):
        cause = f"precision int8 changes nothing in '{graph.name}', which has no weights that are quantised by block"
        warnings.warn(f"{cause}; {HOW_TO_QUANTIZE}", stacklevel=2)


def refuse_idle_precision(graphs: Sequence[Graph], precision: str | None) -> None:
    """Whoever asks for int8 must not get floats alone."""
    is_packed = (has_packed_product(node.dag) for graph in graphs for node in graph.nodes)
    if precision == INT8 and not any(is_packed) and all(precision_name(x, "float32") == "float32" for x in graphs):
        raise UserError(f"'{graphs[0].name}' is a float model, and int8 needs samples of its inputs; {HOW_TO_QUANTIZE}")


def added_error(graph: Graph, contents: Contents, cc: str | None, inputs: Sequence[Array]) -> float | None:
    """The library's largest difference from the graph in its own types, as a share of an output's largest value.

    Where there are float outputs, only they count: an index that changes at a tie has no size.
    None if the library cannot run on this machine.
    """
    try:
        found = run_once(contents, cc, inputs)
    except UserError:
        return None
    pairs = [(found[name], exact) for name, exact in zip(graph.outputs, evaluate_graph(graph, inputs), strict=True)]
    floats = [pair for pair in pairs if DType.of(pair[1]).is_float]
    return max((_share(*(array.astype(np.float64) for array in pair)) for pair in floats or pairs), default=0.0)


def measuring_seconds(graph: Graph) -> float:
    """About how long `added_error` takes."""
    return _LINKING_SECONDS + sum(node.dag.flops for node in graph.nodes) / _EVALUATED_FLOPS_PER_SECOND


def error_text(precision: str, error: float | None, inputs: Path | None = None) -> str:
    if error is None:
        return f"The error that {precision} adds is not measured, because the library cannot run here."
    given = inputs.name if inputs else "random inputs"
    return f"On {given}, {precision} changes the outputs by up to {error:.2g} of their largest value."


def _share(found: Array, exact: Array) -> float:
    finite = np.isfinite(exact)
    gaps = np.nan_to_num(np.abs(found[finite] - exact[finite]), nan=_OVERFLOW, posinf=_OVERFLOW)
    return float(gaps.max(initial=0) / (np.abs(exact[finite]).max(initial=0) or 1))
