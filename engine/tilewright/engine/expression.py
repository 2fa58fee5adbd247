"""A user's own tensor expression, as a graph of one node."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright.engine.bounds import check_bounds
from tilewright.errors import UserError
from tilewright.graph.model import Graph, Node, Value
from tilewright.tensor.dag import Dag
from tilewright.tensor.dtype import Array
from tilewright.tensor.expr import Tensor


def graph_of(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], constants: Mapping[Tensor, Array], name: str
) -> Graph:
    """Values take their tensors' names, with a number where names repeat."""
    given = (*inputs, *constants)
    _check(given, outputs)
    flagged = Dag(given, tuple(outputs)).rebuilt(
        lambda old, new: replace(new, constant=old in constants) if old.body is None else new
    )
    values: dict[str, Value] = {}
    for tensor in (*given, *outputs):
        names = (f"{tensor.name}_{n}" if n else tensor.name for n in itertools.count())
        unique = next(candidate for candidate in names if candidate not in values)
        data = _data(tensor, constants[tensor]) if tensor in constants else None
        values[unique] = Value(unique, tensor.shape, tensor.dtype, data)
    held = {tensor: value.data for tensor, value in zip(given, values.values(), strict=False) if value.data is not None}
    check_bounds(Dag(given, tuple(outputs)), held)
    reads, writes = tuple(values)[: len(given)], tuple(values)[len(given) :]
    return Graph(name, values, (Node(name, "Expression", reads, writes, flagged),), reads[: len(inputs)], writes)


def _check(given: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    for tensor in given:
        if not isinstance(tensor, Tensor) or tensor.body is not None:
            raise UserError(f"{tensor!r} cannot be an input or a constant; make one with te.placeholder")
    for tensor in outputs:
        if not isinstance(tensor, Tensor) or not tensor.is_computed or len(tensor.dtypes) != 1:
            raise UserError(f"{tensor!r} cannot be an output; make one with te.compute, of a single value")
    if not outputs or len({*given, *outputs}) < len(given) + len(outputs):
        raise UserError("give at least one output, and name each input, constant and output once")


def _data(tensor: Tensor, array: Array) -> Array:
    data = np.array(array, tensor.dtype.numpy, order="C")
    if data.shape != tensor.shape:
        raise UserError(f"constant '{tensor.name}' has shape {tensor.shape}, but its data has shape {data.shape}")
    return data
