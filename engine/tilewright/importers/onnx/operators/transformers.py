"""The attention and embedding operators that ONNX Runtime's transformer optimiser and model builder write."""

import math
import operator as python
from collections.abc import Callable, Collection, Sequence

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph.operators import Quantized, broadcast_load, broadcast_shape, matmul, softmax, total
from tilewright.graph.operators.elementwise import cast, elementwise
from tilewright.graph.operators.gather import gather
from tilewright.graph.operators.movement import Run, concatenate, filled, reshape, split, stack, take_along, transpose
from tilewright.importers.onnx.call import Call, operator
from tilewright.importers.onnx.operators.microsoft import plus
from tilewright.importers.onnx.operators.normalization import layer_normalization
from tilewright.importers.onnx.operators.quantization import MICROSOFT, real_product, zero_point
from tilewright.tensor import (
    DType,
    Expr,
    Tensor,
    require_equal,
    require_same,
    te,
)

Scoring = Callable[[Expr, Expr, Expr, Expr], Expr]
"""What enters the softmax, from a score, its batch, its query and its key."""

_MASKED = ("num_heads", "scale", "mask_filter_value", "unidirectional")


def check_form(call: Call, inputs: int, attributes: Collection[str]) -> None:
    """These operators gain options without a new version, so any that is in use and not known here is refused."""
    others = [f"input {k}" for k in range(inputs, len(call.inputs)) if call.optional(k)]
    for name, item in call.attributes.items():
        if name not in attributes and (item.i or item.f or item.ints or item.s not in (b"", b"NONE")):
            others.append(f"attribute '{name}'")
    if others:
        raise UnsupportedModel(f"it is not supported with its {' and '.join(others)}; export the model unoptimised")


def in_heads(x: Tensor, count: int) -> Tensor:
    """(batch, head, token, feature), from that or from (batch, token, hidden)."""
    if x.rank == 4 and require_equal(x.shape[1], count):
        return x
    if x.rank != 3:
        raise UnsupportedModel(f"it cannot take {count} heads from the shape {list(x.shape)}")
    return transpose(reshape(x, (*x.shape[:2], count, -1)), [0, 2, 1, 3])


def merged_heads(x: Tensor) -> Tensor:
    return reshape(transpose(x, [0, 2, 1, 3]), (x.shape[0], x.shape[2], x.shape[1] * x.shape[3]))


def _attended(call: Call, operands: Sequence[Tensor], bias: Tensor | None, scoring: Scoring) -> Tensor:
    """From queries, keys and values in heads. Neighbouring heads of the queries may share one of the others."""
    queries, keys, values = operands
    (batch, heads, tokens, depth), (_, groups, length, _) = queries.shape, keys.shape
    scale, shape = call.real("scale", 0) or 1 / math.sqrt(depth), (batch, heads, tokens, length)
    if heads % groups or (bias and not require_same(broadcast_shape(bias.shape, shape), shape)):
        raise UserError(f"its keys or its bias do not fit scores of shape {list(shape)}")
    grouped = call.emit(reshape(queries, (batch, groups, -1, depth)), "queries")
    products = reshape(call.emit(matmul(grouped, keys, transpose_b=True), "products"), shape)

    def score(b: Expr, head: Expr, query: Expr, key: Expr) -> Expr:
        scored = scoring(products[b, head, query, key] * scale, b, query, key)
        return scored + broadcast_load(bias, (b, head, query, key), shape) if bias else scored

    shares = call.emit(softmax(call.emit(te.compute(shape, score, "score"), "scores"), [3]), "shares")
    sums = call.emit(cast(matmul(reshape(shares, (batch, groups, -1, length)), values), values.dtype), "sums")
    return merged_heads(reshape(sums, (batch, heads, tokens, -1)))


def _masking(call: Call, mask: Tensor | None, queries: Tensor, keys: Tensor) -> Scoring:
    """A mask holds each sequence's end, its end and its start, a flag for each key, or one for each query and key."""
    (batch, _, tokens, _), length = queries.shape, keys.shape[2]
    forms = [(batch,), (2 * batch,), (batch, length), (batch, tokens, length)]
    if mask and mask.shape not in forms and not any(require_same(mask.shape, form) for form in forms):
        raise UnsupportedModel(f"its mask has shape {list(mask.shape)}, which is none of {list(map(list, forms))}")

    def scoring(score: Expr, b: Expr, query: Expr, key: Expr) -> Expr:
        if mask:
            seen = key < mask[b] if mask.rank == 1 else mask[*(b, query)[: mask.rank - 1], key] > 0
            seen = seen & (key >= mask[b + batch]) if mask.shape == forms[1] else seen
            score = te.select(seen, score, score + call.real("mask_filter_value", -10_000))
        return te.select(key <= query + (length - tokens), score, -math.inf) if call.flag("unidirectional") else score

    return scoring


def _self_attention(
    call: Call, products: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    projected = call.emit(products, "projected")
    sizes = call.integers("qkv_hidden_sizes", ()) or [projected.shape[-1] // 3] * 3
    queries, *cache = (in_heads(part, call.integer("num_heads")) for part in split(projected, -1, sizes))
    if past:
        earlier = [reshape(part, past.shape[1:]) for part in split(past, 0, [1, 1])]
        cache = [concatenate(pair, 2) for pair in zip(earlier, cache, strict=True)]
    keys, values = (call.emit(part, "cache") for part in cache)
    result = _attended(call, (queries, keys, values), bias, _masking(call, mask, queries, keys))
    return [result, stack([keys, values], 0)] if call.wants(1) else [result]


@operator("Attention", domain=MICROSOFT)
def _attention(call: Call) -> list[Tensor]:
    check_form(call, 6, (*_MASKED, "qkv_hidden_sizes"))
    products = cast(plus(matmul(call[0], call[1]), call.optional(2)), call[0].dtype)
    return _self_attention(call, products, call.optional(3), call.optional(4), call.optional(5))


@operator("QAttention", domain=MICROSOFT)
def _quantized_attention(call: Call) -> list[Tensor]:
    check_form(call, 9, _MASKED)
    x, weights = (Quantized(call[k], call[k + 3], zero_point(call, k + 6)) for k in (0, 1))
    products = cast(plus(real_product(x, weights), call[2]), call[2].dtype)
    return _self_attention(call, products, call.optional(5), call.optional(8), None)


@operator("MultiHeadAttention", domain=MICROSOFT)
def _multi_head_attention(call: Call) -> list[Tensor]:
    check_form(call, 8, _MASKED)
    if call.optional(2) is None:
        raise UnsupportedModel("it is not supported with packed keys and values; export the model unoptimised")
    parts = [call[k] for k in range(3)]
    if call.optional(3):  # keys and values that come in heads have their bias already
        sizes = [x.shape[-1] * (x.shape[1] if x.rank == 4 else 1) for x in parts]
        pairs = zip(parts, split(call[3], 0, sizes), strict=True)
        parts = [cast(plus(x, bias if x.rank == 3 else None), x.dtype) for x, bias in pairs]
    queries, *cache = (in_heads(part, call.integer("num_heads")) for part in parts)
    if call.optional(6):
        cache = [call.joined([call[6 + k], part], 2) for k, part in enumerate(cache)]
    keys, values = (call.emit(part, "cache") for part in cache)
    scoring = _masking(call, call.optional(4), queries, keys)
    return [_attended(call, (queries, keys, values), call.optional(5), scoring), keys, values]


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def _embed_layer_normalization(call: Call) -> list[Tensor]:
    check_form(call, 9, ("epsilon", "mask_index_type"))
    (batch, tokens), dtype = call[0].shape, call[2].dtype
    places = gather(call[3], call[8], 0) if call.optional(8) else take_along(call[3], 0, Run(tokens))
    segments = gather(call[4], call[1], 0) if call.optional(1) else None
    summed = call.emit(plus(elementwise(python.add, gather(call[2], call[0], 0), places), segments), "sum")
    result = layer_normalization(summed, call[5], call[6], -1, call.real("epsilon", 1e-12), dtype)[0]
    ends = filled([batch], 0, DType.INT32)
    if call.optional(7):
        ends = total(elementwise(lambda flag: flag.equal(1), call[7], dtype=DType.INT32), [1], keep=False)
    return [result, ends, cast(summed, dtype)]
