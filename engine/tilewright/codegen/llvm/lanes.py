"""How many trips of a vectorized loop are written at once, as the lanes of one value."""

from collections.abc import Iterator, Mapping, Sequence

from tilewright.codegen.llvm.quantizing import quantization_in
from tilewright.lowering.ir import For, Holds, Index, Read, Store, every
from tilewright.schedule import Affine, Annotation
from tilewright.targets import Target
from tilewright.tensor import Axis, Const, DType, Expr, Op, Opcode

_LONG_CHAIN, _SIDE_BY_SIDE = 10, (4, 3, 2)
"""So many float operations in a row outlast what a core looks ahead, so it must be given several vectors in turns."""
_VECTORS_OF_ROWS, _VECTORS_OF_CHAINS = 8, 12


def runs_of_lanes(loop: For, target: Target) -> Iterator[range]:
    """The parts of a vectorized loop, each of which is written at once."""
    rest, lanes = range(loop.start, loop.stop), _vector_lanes(loop, target)
    has_several = target.backend.wide_vectors and len(rest) >= 2 * lanes
    counts = _SIDE_BY_SIDE if has_several and (_is_long_chain(loop) or _quantizes(loop, target)) else ()
    while rest:
        width = next((count * lanes for count in counts if count * lanes <= len(rest)), lanes)
        yield rest[:width]
        rest = rest[width:]


def rows_side_by_side(loop: For, target: Target) -> list[Mapping[Axis, Sequence[int]]]:
    """For the unrolled rows of a tile that ends in a long formula, the lanes of each few that are written at once."""
    match loop.body:
        case (For(annotation=Annotation.VECTORIZE) as inner,) if loop.annotation is Annotation.UNROLL:
            rows, columns, lanes = range(loop.start, loop.stop), range(inner.start, inner.stop), target.lanes(4)
            vectors = len(columns) // lanes if len(columns) % lanes == 0 else 0
            if vectors in (1, 2) and _quantizes(inner, target):
                count = _VECTORS_OF_ROWS // vectors
            elif 0 < vectors <= _SIDE_BY_SIDE[0] and _may_overlap(inner, target) and _is_long_chain(inner):
                count = _VECTORS_OF_CHAINS // vectors
            else:
                return []
            few = [rows[start : start + count] for start in range(0, len(rows), count)]
            return [{loop.var: [n for n in x for _ in columns], inner.var: [*columns] * len(x)} for x in few]
    return []


def _plain_store(loop: For) -> Store | None:
    """Its body, if that is one formula of elements that lie in order."""
    if len(loop.body) != 1 or not isinstance(store := loop.body[0], Store) or store.fold:
        return None
    reads = (node for node in store.nodes if isinstance(node, Read))
    in_order = all(read.dynamic is None and _is_in_order(read.offset, loop.var) for read in reads)
    places = (node.affine for node in store.nodes if isinstance(node, Holds | Index))
    return store if in_order and all(loop.var not in place.axes for place in places) else None


def _uses_place(store: Store) -> bool:
    return any(isinstance(node, Holds | Index) for node in store.nodes)


def _quantizes(loop: For, target: Target) -> bool:
    """That is a long chain too, and several vectors of it are narrowed together."""
    if not target.has("avx2") or (store := _plain_store(loop)) is None or _uses_place(store):
        return False
    return not _is_scan(store) and all(map(quantization_in, store.values))


def _is_scan(store: Store) -> bool:
    return any(read.buffer is place.buffer for read in store.loads for place in store.targets)


def _may_overlap(loop: For, target: Target) -> bool:
    """Whether its rows are written in order and are independent, on a core that looks ahead."""
    if not target.backend.in_process or (store := _plain_store(loop)) is None or _is_scan(store):
        return False
    return all(place.dynamic is None and _is_in_order(place.offset, loop.var) for place in store.targets)


def _is_long_chain(loop: For) -> bool:
    """Whether its body is one long formula of words, as an exponential is."""
    if (store := _plain_store(loop)) is None or _uses_place(store):
        return False
    depths: dict[Expr, int] = {}
    for node in store.nodes:
        if node.dtype is not DType.BOOL and node.dtype.bytes != 4:
            return False
        depths[node] = node.dtype.is_float + max((depths[child] for child in node.children()), default=-1)
    return max(depths.values()) >= _LONG_CHAIN


def _is_in_order(offset: Affine, lane: Axis) -> bool:
    return lane not in offset.axes or lane not in (offset - Affine.of(lane)).axes


def _vector_lanes(loop: For, target: Target) -> int:
    """Narrow integers fill a whole register, and so does a copy on a small core."""
    if target.backend.wide_vectors and (store := _plain_store(loop)):
        types = {node.dtype for node in store.nodes if not isinstance(node, Index)}
        if all(dtype.is_integer and dtype.bytes <= 2 for dtype in types):
            return target.lanes(2)
    if target.backend.in_order and target.is_thumb2:
        nodes = [node for store in every(Store, loop.body) for node in store.nodes]
        sizes = [node.dtype.bytes for node in nodes if node.dtype is not DType.BOOL]
        if target.has("dsp") and not target.vector_bits and any(map(widens_bytes, nodes)):
            return 4
        if all(_only_moves(node, target) for node in nodes):
            return max(max(target.vector_bits, 32) // 8 // max(sizes, default=1), 1)
    return target.lanes(4)


def _only_moves(node: Expr, target: Target) -> bool:
    if not isinstance(node, Op):
        return isinstance(node, Read | Const | Holds)
    widens = node.code is Opcode.CAST and node.dtype.is_integer and target.vector_bits > 0
    return widens or node.code is Opcode.SELECT or node.dtype is DType.BOOL


def widens_bytes(node: Expr) -> bool:
    match node:
        case Op(Opcode.CAST, (source,), DType.INT16):
            return source.dtype is DType.INT8
    return False
