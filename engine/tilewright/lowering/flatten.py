"""From tensors and axes to flat buffers and loop indices.

a[i, r] * w[r, j]   ->   in0[i.0*384 + i.1*64 + r] * const1[j.0*1024 + r*16 + j.1]
"""

import functools
from collections.abc import Mapping, Sequence

from tilewright.lowering.arithmetic import collect_offsets, expand_arithmetic, fold_conditions, holds
from tilewright.lowering.editing import axes_used
from tilewright.lowering.ir import Block, Buffer, If, Index, Prefetch, Read, Role, Store, every
from tilewright.lowering.packing import Blob, packed_reads
from tilewright.lowering.whole_vectors import Filling
from tilewright.schedule import Affine, Nest, Nests, Parameter
from tilewright.tensor import (
    COMPARISONS,
    INDEX,
    Const,
    Expr,
    Load,
    Op,
    Opcode,
    Scan,
    Symbol,
    Tensor,
    bounds_of,
    rewrite,
    te,
)
from tilewright.tensor.fixing import margins_of, valid_sizes


class Flattening:
    """The buffers of one kernel, and its expressions in terms of them."""

    def __init__(self, bound: Nests, fillings: Mapping[str, Filling]) -> None:
        self.bound, self.fillings = bound, fillings
        self.buffers: dict[str, tuple[Buffer, ...]] = {}
        """For each tensor, one for each field."""
        self.packed: dict[tuple[str, Load], Read] = {}
        self.blobs: dict[Buffer, Blob] = {}
        dag = bound.state.origin
        for tensor in dag.inputs:
            buffer = _argument(tensor, "constant" if tensor.constant else "input")
            self.buffers[tensor.name] = (buffer,)
        self._add_blobs([tensor for tensor in dag.inputs if tensor.constant])
        for name, nest in bound.stages.items():
            tensor, size = nest.stage.tensor, bound.storage[name].size
            names = [name] if len(tensor.dtypes) == 1 else [f"{name}.{field}" for field in range(len(tensor.dtypes))]
            fields = zip(names, tensor.dtypes, strict=True)
            own = tuple(Buffer(label, dtype, size, "intermediate", nest.stage.scope) for label, dtype in fields)
            self.buffers[name] = (_argument(tensor, "output"),) if bound.state.is_output(name) else own
            if isinstance(tensor.body, Scan):
                self.buffers[tensor.body.earlier.name] = self.buffers[name]

    def _add_blobs(self, constants: Sequence[Tensor]) -> None:
        packed = packed_reads(self.bound)
        for source, tensor in enumerate(constants):
            reads = {key: read for key, read in packed.items() if key[1].tensor.name == tensor.name}
            if not reads:
                self.blobs[self.buffers[tensor.name][0]] = Blob(source, None)
            for number, (key, read) in enumerate(reads.items()):
                buffer = Buffer(f"{tensor.name}.packed{number or ''}", tensor.dtype, read.packing.size, "constant")
                self.blobs[buffer] = Blob(source, read.packing)
                self.packed[key] = Read.at(buffer, read.offset)

    @property
    def parameters(self) -> tuple[Buffer, ...]:
        dag = self.bound.state.origin
        inputs = (self.buffers[tensor.name][0] for tensor in dag.inputs if not tensor.constant)
        return (*inputs, *self.blobs, *(self.buffers[tensor.name][0] for tensor in dag.outputs))

    def sizes(self, body: Block, *, trusted: bool) -> dict[Parameter, Expr]:
        """Those that the body uses, from the inputs that hold their symbols.

        Unless they are `trusted`, sizes at which the kernel is not defined give way to some at which it is.
        """
        dag = self.bound.state.origin
        holders = {x.symbol: self.buffers[x.name][0] for x in dag.inputs if x.symbol}
        held: dict[Symbol, Expr] = {x: Read.at(buffer, Affine()) for x, buffer in holders.items()}
        if not held:
            return {}
        if not trusted:
            ranges = ((value >= x.least) & (value <= x.most) for x, value in held.items())
            valid = te.all_of([*ranges, *(te.size_from(x, held.__getitem__) >= 0 for x in margins_of(dag))])
            least = valid_sizes(dag, {x: x.least for x in held})
            held = {x: te.select(valid, value, least[x]) for x, value in held.items()}
        used = [axes_used(store.nodes) for store in every(Store, body)]
        used += [x.condition.axes for x in every(If, body)] + [x.byte.axes for x in every(Prefetch, body)]
        parameters = sorted({x for axes in used for x in axes if isinstance(x, Parameter)}, key=lambda x: x.name)
        values = rewrite([te.size_from(x.size, held.__getitem__) for x in parameters], expand_arithmetic)
        return dict(zip(parameters, values, strict=True))

    def guards(self, nest: Nest) -> Sequence[Affine]:
        filling = self.fillings.get(nest.stage.name)
        return [*map(filling.loosened, nest.guards)] if filling else nest.guards

    def elements(self, nest: Nest) -> tuple[Read, ...]:
        """What the stage's statement writes."""
        offset = self.bound.storage[nest.stage.name].offset(nest.index)
        return tuple(Read.at(buffer, offset) for buffer in self.buffers[nest.stage.name])

    def expressions(self, nest: Nest, roots: Sequence[Expr]) -> tuple[Expr, ...]:
        filling = self.fillings.get(nest.stage.name)

        def loaded(node: Load) -> Expr:
            if (nest.stage.name, node) in self.packed:
                return self.packed[nest.stage.name, node]
            return self._unless_empty(node, self._read(node, [nest.forms(i) or flat(i) for i in node.indices]))

        @functools.cache
        def flat(node: Expr) -> Expr:
            if (affine := nest.forms(node)) is not None:
                return _index(affine)
            if isinstance(node, Load):
                if filling and node in filling.masked:
                    return fold_conditions(te.select(holds(filling.guard), loaded(node), Const(0, node.dtype)))
                return loaded(node)
            if isinstance(node, Op) and node.code in COMPARISONS:
                left, right = map(nest.forms, node.args)
                if left is not None and right is not None:
                    return _compared(node.code, right - left)
            return fold_conditions(node.with_children(tuple(map(flat, node.children()))))

        return rewrite([flat(root) for root in roots], lambda node: expand_arithmetic(collect_offsets(node)))

    def element(self, nest: Nest, load: Expr) -> Read:
        """Where a scatter stores, in a tensor that is not empty."""
        (read,) = self.expressions(nest, [load])
        return next(node for node in (read, *read.children()) if isinstance(node, Read))

    def _unless_empty(self, load: Load, read: Expr) -> Expr:
        """An index that fails its check becomes 0, which an empty tensor lacks. The check is still made."""
        if not isinstance(read, Read) or read.dynamic is None or bounds_of(count := load.tensor.count)[0] > 0:
            return read
        return te.select(holds(Affine.of_size(count) - 1), read, read.dynamic.astype(read.dtype))

    def _read(self, load: Load, indices: Sequence[Affine | Expr]) -> Expr:
        buffer, storage = self.buffers[load.tensor.name][load.field], self.bound.storage[load.tensor.name]
        if load.tensor.size == 0:
            return Const(0, load.dtype)
        dynamic = None
        for dimension, index in enumerate(indices):
            if isinstance(index, Expr):
                block, stride = storage.block, _index(Affine.of_size(storage.stride(dimension)))
                term = index // block * stride + index % block if dimension == storage.blocked else index * stride
                dynamic = term if dynamic is None else dynamic + term
        offset = storage.offset([index if isinstance(index, Affine) else None for index in indices])
        return Read(buffer, offset, dynamic, load.dtype)


def _argument(tensor: Tensor, role: Role) -> Buffer:
    length = tensor.count if tensor.varies else None
    return Buffer(tensor.name, tensor.dtype, tensor.size, role, length=length, is_in_place=tensor.is_in_place)


def _index(affine: Affine) -> Expr:
    return Index(affine) if affine.terms else Const(affine.const, INDEX)


def _compared(code: Opcode, difference: Affine) -> Expr:
    """`left CODE right`, given `right - left`."""
    if code in (Opcode.LT, Opcode.LE):
        return holds(difference - 1 if code is Opcode.LT else difference)
    if code is Opcode.EQ:
        return fold_conditions(holds(difference) & holds(difference * -1))
    return fold_conditions(holds(difference - 1) | holds(difference * -1 - 1))
