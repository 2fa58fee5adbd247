"""Kernels that only move whole runs of bytes: slices and concatenations, which a view can replace."""

import functools
import itertools
from dataclasses import dataclass, replace

import numpy as np

from tilewright.cache import cached
from tilewright.tensor import INDEX, Dag, Expr, Load, Op, Opcode, Tensor, Workload, axes_in, rewrite, walk
from tilewright.tensor.evaluate import evaluate

_MOST_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Run:
    """`bytes` of the output at `offset`, which are those of input number `source` at `source_offset`."""

    source: int
    source_offset: int
    offset: int
    bytes: int


@functools.lru_cache(maxsize=4096)
def copied_runs(workload: Workload) -> tuple[Run, ...]:
    """The output as at most one run from each input, or nothing if the kernel does more than that."""
    return _runs(workload) if can_be_runs(workload.dag) else ()


@cached
def _runs(workload: Workload) -> tuple[Run, ...]:
    """The kernel is evaluated on its elements' own addresses, so layouts and fused reshapes need no special case."""
    dag = workload.dag
    # One unused address between inputs keeps a run from crossing from one to the next.
    starts = [0, *itertools.accumulate(tensor.size + 1 for tensor in dag.inputs)]
    addresses = [
        tensor.storage.restore(np.arange(start, start + tensor.size, dtype=np.int32), tensor.shape)
        for tensor, start in zip(dag.inputs, starts, strict=False)
    ]
    moved = dag.outputs[0].storage.store(evaluate(_on_addresses(dag), addresses)[0]).ravel()
    edges = [0, *(np.flatnonzero(np.diff(moved) != 1) + 1), moved.size]
    if len(edges) - 1 > len(dag.inputs):
        return ()
    width, runs = dag.outputs[0].dtype.bytes, []
    for begin, end in itertools.pairwise(map(int, edges)):
        source = int(np.searchsorted(starts, moved[begin], side="right")) - 1
        runs.append(Run(source, (int(moved[begin]) - starts[source]) * width, begin * width, (end - begin) * width))
    return tuple(runs)


def can_be_runs(dag: Dag) -> bool:
    """In some layouts."""
    if len(dag.outputs) != 1 or not dag.inputs or not all(only_moves(stage.body) for stage in dag.stages):
        return False
    is_small = sum(x.size for x in dag.tensors) <= _MOST_ELEMENTS
    return is_small and not dag.symbols and not any(x.constant for x in dag.inputs)


def only_moves(body: object) -> bool:
    match body:
        case Load(indices=indices):
            return not any(isinstance(node, Load) or _is_checked(node) for node in walk(indices))
        case Op(Opcode.SELECT | Opcode.PICK, (choice, *options)):
            by_position = axes_in(choice) and not any(isinstance(node, Load) for node in walk([choice]))
            return bool(by_position) and all(map(only_moves, options))
    return False


def _is_checked(node: Expr) -> bool:
    return isinstance(node, Op) and node.code is Opcode.CHECKED


def _on_addresses(dag: Dag) -> Dag:
    """The same moves, with int32 for data."""

    def retyped(node: Expr) -> Expr:
        if isinstance(node, Load):
            return replace(node, dtype=INDEX)
        if isinstance(node, Op) and node.code in (Opcode.SELECT, Opcode.PICK):
            return replace(node, dtype=node.args[1].dtype)
        return node

    def change(_: Tensor, tensor: Tensor) -> Tensor:
        return replace(tensor.with_expressions(rewrite(tensor.expressions(), retyped)), dtypes=(INDEX,))

    return dag.rebuilt(change)
