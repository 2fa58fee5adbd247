"""The attention and embedding operators that ONNX Runtime's transformer optimiser and model builder write."""

import math
import operator as python
from collections.abc import Callable, Collection, Sequence

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph.operators import Quantized, broadcast_load, broadcast_shape, matmul, softmax, total
from tilewright.graph.operators.elementwise import cast, elementwise, widened
from tilewright.graph.operators.gather import gather
from tilewright.graph.operators.indexing import put
from tilewright.graph.operators.movement import Run, concatenate, filled, reshape, split, stack, take_along, transpose
from tilewright.importers.onnx.call import Call, operator
from tilewright.importers.onnx.operators.microsoft import plus
from tilewright.importers.onnx.operators.normalization import layer_normalization
from tilewright.importers.onnx.operators.quantization import MICROSOFT, real_product, zero_point
from tilewright.tensor import (
    INDEX,
    DType,
    Expr,
    Tensor,
    greatest_of,
    least_of,
    require_equal,
    require_same,
    room_for,
    te,
)

Scoring = Callable[[Expr, Expr, Expr, Expr], Expr]
"""What enters the softmax, from a score, its batch, its query and its key."""

_MASKED = ("num_heads", "scale", "mask_filter_value", "unidirectional")


def _check_form(call: Call, inputs: int, attributes: Collection[str]) -> None:
    """These operators gain options without a new version, so any that is in use and not known here is refused."""
    others = [f"input {k}" for k in range(inputs, len(call.inputs)) if call.optional(k)]
    for name, item in call.attributes.items():
        if name not in attributes and (item.i or item.f or item.ints or item.s not in (b"", b"NONE")):
            others.append(f"attribute '{name}'")
    if others:
        raise UnsupportedModel(f"it is not supported with its {' and '.join(others)}; export the model unoptimised")


def _heads(x: Tensor, count: int) -> Tensor:
    """(batch, head, token, feature), from that or from (batch, token, hidden)."""
    if x.rank == 4 and require_equal(x.shape[1], count):
        return x
    if x.rank != 3:
        raise UnsupportedModel(f"it cannot take {count} heads from the shape {list(x.shape)}")
    return transpose(reshape(x, (*x.shape[:2], count, -1)), [0, 2, 1, 3])


def _merged(x: Tensor) -> Tensor:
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
    return _merged(reshape(sums, (batch, heads, tokens, -1)))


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
    queries, *cache = (_heads(part, call.integer("num_heads")) for part in split(projected, -1, sizes))
    if past:
        earlier = [reshape(part, past.shape[1:]) for part in split(past, 0, [1, 1])]
        cache = [concatenate(pair, 2) for pair in zip(earlier, cache, strict=True)]
    keys, values = (call.emit(part, "cache") for part in cache)
    result = _attended(call, (queries, keys, values), bias, _masking(call, mask, queries, keys))
    return [result, stack([keys, values], 0)] if call.wants(1) else [result]


@operator("Attention", domain=MICROSOFT)
def _attention(call: Call) -> list[Tensor]:
    _check_form(call, 6, (*_MASKED, "qkv_hidden_sizes"))
    products = cast(plus(matmul(call[0], call[1]), call.optional(2)), call[0].dtype)
    return _self_attention(call, products, call.optional(3), call.optional(4), call.optional(5))


@operator("QAttention", domain=MICROSOFT)
def _quantized_attention(call: Call) -> list[Tensor]:
    _check_form(call, 9, _MASKED)
    x, weights = (Quantized(call[k], call[k + 3], zero_point(call, k + 6)) for k in (0, 1))
    products = cast(plus(real_product(x, weights), call[2]), call[2].dtype)
    return _self_attention(call, products, call.optional(5), call.optional(8), None)


@operator("MultiHeadAttention", domain=MICROSOFT)
def _multi_head_attention(call: Call) -> list[Tensor]:
    _check_form(call, 8, _MASKED)
    if call.optional(2) is None:
        raise UnsupportedModel("it is not supported with packed keys and values; export the model unoptimised")
    parts = [call[k] for k in range(3)]
    if call.optional(3):  # keys and values that come in heads have their bias already
        sizes = [x.shape[-1] * (x.shape[1] if x.rank == 4 else 1) for x in parts]
        pairs = zip(parts, split(call[3], 0, sizes), strict=True)
        parts = [cast(plus(x, bias if x.rank == 3 else None), x.dtype) for x, bias in pairs]
    queries, *cache = (_heads(part, call.integer("num_heads")) for part in parts)
    if call.optional(6):
        cache = [concatenate([call[6 + k], part], 2) for k, part in enumerate(cache)]
    keys, values = (call.emit(part, "cache") for part in cache)
    scoring = _masking(call, call.optional(4), queries, keys)
    return [_attended(call, (queries, keys, values), call.optional(5), scoring), keys, values]


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, half: int, *, interleaved: bool) -> Tensor:
    """Heads whose first `half` pairs of features are turned by the angles of their tokens' positions."""
    fits = require_same(positions.shape, (x.shape[0], x.shape[2])) and require_same(cos.shape, sin.shape)
    if not fits or half > cos.shape[1]:
        raise UserError(f"its positions or its tables do not fit heads of shape {list(x.shape)}")
    cos, sin = (gather(table, positions, 0) for table in (cos, sin))
    turning, kept = split(x, 3, [2 * half, x.shape[3] - 2 * half])
    order = -1 if interleaved else 1
    pairs = reshape(turning, (*x.shape[:3], *(2, half)[::order]))

    def value(b: Expr, head: Expr, token: Expr, *rest: Expr) -> Expr:
        side, pair = rest[::order]
        first, second = (widened(pairs[b, head, token, *(k, pair)[::order]]) for k in (0, 1))
        c, s = cos[b, token, pair], sin[b, token, pair]
        return te.select(side < 1, first * c - second * s, second * c + first * s).astype(x.dtype)

    return concatenate([reshape(te.compute(pairs.shape, value, "rotate"), turning.shape), kept], 3)


@operator("RotaryEmbedding", domain=MICROSOFT)
def _rotary_embedding(call: Call) -> Tensor:
    _check_form(call, 4, ("num_heads", "rotary_embedding_dim", "interleaved", "scale"))
    x, positions, half = call[0], call[1], call.integer("rotary_embedding_dim", 0) // 2 or call[2].shape[1]
    heads = _heads(x, x.shape[1] if x.rank == 4 else call.integer("num_heads", 0) or x.shape[2] // (2 * half))
    if positions.size == 1:
        shape = (heads.shape[0], heads.shape[2])
        positions = te.compute(shape, lambda _, token: call.scalar(1) + token.astype(call[1].dtype), "position")
    turned = _rotated(heads, positions, call[2], call[3], half, interleaved=call.flag("interleaved"))
    return turned if x.rank == 4 else _merged(turned)


def _appended(past: Tensor | None, new: Tensor, starts: Tensor, length: int) -> Tensor:
    """A cache that holds each sequence's past up to its start, then the new tokens, then zeros."""
    if past and (past.rank != 4 or not require_same(put(past.shape, 2), put(new.shape, 2))):
        raise UserError(f"a cache of shape {list(past.shape)} does not fit heads of shape {list(new.shape)}")
    shape = (*new.shape[:2], length, new.shape[3])

    def kept(b: Expr, head: Expr, token: Expr, k: Expr) -> Expr:
        assert past is not None
        return te.select((token < past.shape[2]) & (token < starts[b]), past[b, head, token, k], 0)

    def store(b: Expr, head: Expr, token: Expr, k: Expr) -> tuple[tuple[Expr, ...], Expr]:
        return (b, head, te.checked(starts[b] + token, length), k), new[b, head, token, k]

    base = te.compute(shape, kept, "past") if past and past.size else filled(shape, 0, new.dtype)
    return te.scatter(base, new.shape, store)


@operator("GroupQueryAttention", domain=MICROSOFT)
def _group_query_attention(call: Call) -> list[Tensor]:
    known = ("num_heads", "kv_num_heads", "scale", "softcap", "local_window_size", "do_rotary", "rotary_interleaved")
    _check_form(call, 9, (*known, "causal"))
    if not call.integer("causal", 1):
        raise UnsupportedModel("it is supported only where it is causal; export the model unoptimised")
    counts = [call.integer("num_heads"), *[call.integer("kv_num_heads")] * 2]
    if call.optional(1):
        queries, keys, values = (_heads(call[k], count) for k, count in enumerate(counts))
    else:
        queries, keys, values = split(_heads(call[0], sum(counts)), 1, counts)
    (batch, _, tokens, _), longest = queries.shape, call.number(6)
    lasts = reshape(call[5], [batch])
    follows = least_of(abs(longest - tokens), 1)  # a first prompt starts at 0, however it is padded

    def start(last: Expr) -> Expr:
        return last + (1 - tokens) if follows == 1 else (last + (1 - tokens)) * follows

    starts = filled([batch], 0, INDEX) if follows == 0 else elementwise(start, lasts)
    starts = call.emit(cast(starts, INDEX), "starts")
    if call.flag("do_rotary"):
        positions = te.compute((batch, tokens), lambda b, token: starts[b] + token, "position")
        half, interleaved = call[7].shape[1], call.flag("rotary_interleaved")
        queries, keys = (
            call.emit(_rotated(x, positions, call[7], call[8], half, interleaved=interleaved), "rotated")
            for x in (queries, keys)
        )
    length = greatest_of(longest, call[3].shape[2] if call.optional(3) else 0)
    cache = [call.emit(_appended(call.optional(k), x, starts, length), "cache") for k, x in ((3, keys), (4, values))]
    cap, window = call.real("softcap", 0), call.integer("local_window_size", -1)

    def scoring(score: Expr, b: Expr, query: Expr, key: Expr) -> Expr:
        age = starts[b] + query - key
        seen = (age >= 0) & (age < window) if 0 <= window < room_for(length) else age >= 0
        return te.select(seen, cap * te.tanh(score / cap) if cap > 0 else score, -math.inf)

    return [_attended(call, (queries, *(take_along(x, 2, Run(longest)) for x in cache)), None, scoring), *cache]


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def _embed_layer_normalization(call: Call) -> list[Tensor]:
    _check_form(call, 9, ("epsilon", "mask_index_type"))
    (batch, tokens), dtype = call[0].shape, call[2].dtype
    places = gather(call[3], call[8], 0) if call.optional(8) else take_along(call[3], 0, Run(tokens))
    segments = gather(call[4], call[1], 0) if call.optional(1) else None
    summed = call.emit(plus(elementwise(python.add, gather(call[2], call[0], 0), places), segments), "sum")
    result = layer_normalization(summed, call[5], call[6], -1, call.real("epsilon", 1e-12), dtype)[0]
    ends = filled([batch], 0, DType.INT32)
    if call.optional(7):
        ends = total(elementwise(lambda flag: flag.equal(1), call[7], dtype=DType.INT32), [1], keep=False)
    return [result, ends, cast(summed, dtype)]
