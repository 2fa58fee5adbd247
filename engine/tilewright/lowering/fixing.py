"""Loop IR whose sizes vary, at one choice of them: what a call with those sizes does.

for i in 0..min(64, n):                      for i in 0..5:
  if n*m - 1 - j >= 0:              ->         if 14 - j >= 0:
    out[i*m + j] = ...                           out[i*3 + j] = ...
"""

from dataclasses import replace

from tilewright.lowering.editing import guarded, mapped, rewritten, substituted
from tilewright.lowering.ir import Block, For, Function, If, Index, Read
from tilewright.schedule import Affine
from tilewright.tensor import INDEX, Axis, Const, Expr, size_at, symbols_in
from tilewright.tensor.conditions import Sizes, nearest_sizes


def telling_sizes(function: Function) -> list[Sizes]:
    """Those of its calls that differ most: the least, the greatest, odd ones, and each symbol alone at its least."""
    lengths = (buffer.length for buffer in function.parameters if buffer.length is not None)
    symbols = symbols_in([*(parameter.size for parameter in function.sizes), *lengths, *function.margins])
    odd = {symbol: (symbol.least + symbol.most) // 3 | 1 for symbol in symbols}
    wishes = [{x: x.least for x in symbols}, {x: x.most for x in symbols}, odd, *(odd | {x: x.least} for x in symbols)]
    found = (nearest_sizes(wish, function.margins) for wish in wishes)
    return list({tuple(sizes.values()): sizes for sizes in found}.values())


def function_at(function: Function, sizes: Sizes) -> Function:
    """Its arguments have just the elements that exist in such a call."""
    values: dict[Axis, Affine] = {x: Affine(const=size_at(x.size, sizes)) for x in function.sizes}
    lengths = {buffer: size_at(buffer.length, sizes) for buffer in function.parameters if buffer.length is not None}
    dense = {buffer: replace(buffer, size=length, length=None) for buffer, length in lengths.items()}

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read) and node.buffer in dense:
            return replace(node, buffer=dense[node.buffer])
        return Const(node.affine.const, INDEX) if isinstance(node, Index) and not node.affine.terms else node

    def ended(loop: For) -> Block:
        limits = [limit.substituted(values) for limit in loop.limits]
        stop = min([loop.stop, *(limit.bounds[1] for limit in limits)])
        body = guarded([limit - 1 - Affine.of(loop.var) for limit in limits if limit.terms], loop.body)
        return (replace(loop, stop=stop, body=body, limits=()),) if stop > loop.start else ()

    def decided(branch: If) -> Block:
        least, most = branch.condition.bounds
        return branch.then if least >= 0 else branch.otherwise if most < 0 else (branch,)

    body = mapped(substituted(mapped(function.body, For, ended), values), If, decided)
    parameters = tuple(dense.get(buffer, buffer) for buffer in function.parameters)
    return replace(function, parameters=parameters, body=rewritten(body, rule), sizes={}, margins=())
