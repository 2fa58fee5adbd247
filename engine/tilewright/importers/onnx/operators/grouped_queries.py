"""The rotary embedding and the attention with grouped heads that ONNX Runtime's model builder writes."""

import math
from typing import NamedTuple

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph.caches import BLOCK, Caches
from tilewright.graph.operators import broadcast_shape
from tilewright.graph.operators.attention import grouped_attention
from tilewright.graph.operators.elementwise import cast, elementwise, widened
from tilewright.graph.operators.gather import gather
from tilewright.graph.operators.indexing import broadcast_index, put
from tilewright.graph.operators.movement import Run, concatenate, filled, reshape, split, take_along, transpose
from tilewright.importers.onnx.call import Call, operator
from tilewright.importers.onnx.operators.quantization import MICROSOFT
from tilewright.importers.onnx.operators.transformers import check_form, in_heads, merged_heads
from tilewright.tensor import (
    INDEX,
    DType,
    Expr,
    Operand,
    Tensor,
    as_expr,
    greatest_of,
    least_of,
    require_at_least,
    require_same,
    room_for,
    te,
)

_ATTRIBUTES: tuple[str, ...] = (
    "num_heads",
    "kv_num_heads",
    "scale",
    "softcap",
    "local_window_size",
    "do_rotary",
    "rotary_interleaved",
)
_ATTRIBUTES += ("causal", "smooth_softmax")
_PASTS, _LASTS, _TOTAL, _COS, _SIN, _POSITIONS, _BIAS, _SINKS = (3, 4), 5, 6, 7, 8, 9, 10, 11


def _rotated(x: Tensor, positions: Tensor | int, cos: Tensor, sin: Tensor, half: int, *, interleaved: bool) -> Tensor:
    """Heads whose first `half` pairs of features are turned by the angles of their tokens' positions.

    A number is the first token's position, from which the others count on.
    """
    shape = (x.shape[0], x.shape[2])
    fits = not isinstance(positions, Tensor) or require_same(positions.shape, shape)
    if not fits or not require_same(cos.shape, sin.shape) or half > cos.shape[1]:
        raise UserError(f"its positions or its tables do not fit heads of shape {list(x.shape)}")

    def rows(table: Tensor) -> Tensor:
        if isinstance(positions, Tensor):
            return gather(table, positions, 0)
        return te.compute((*shape, half), lambda _, token, pair: table[token + positions, pair], "angles")

    cos, sin = rows(cos), rows(sin)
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
    check_form(call, 4, ("num_heads", "rotary_embedding_dim", "interleaved", "scale"))
    x, positions, half = call[0], call[1], call.integer("rotary_embedding_dim", 0) // 2 or call[2].shape[1]
    heads = in_heads(x, x.shape[1] if x.rank == 4 else call.integer("num_heads", 0) or x.shape[2] // (2 * half))
    if positions.size == 1:
        shape = (heads.shape[0], heads.shape[2])
        positions = te.compute(shape, lambda _, token: call.scalar(1) + token.astype(call[1].dtype), "position")
    turned = _rotated(heads, positions, call[2], call[3], half, interleaved=call.flag("interleaved"))
    return turned if x.rank == 4 else merged_heads(turned)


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


class _Seen(NamedTuple):
    """What a call's queries attend to."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    starts: Tensor | int
    """The position of the first new token, in each sequence or in all."""


@operator("GroupQueryAttention", domain=MICROSOFT)
def _group_query_attention(call: Call) -> list[Tensor]:
    check_form(call, _SINKS + 1, _ATTRIBUTES)
    if not call.integer("causal", 1):
        raise UnsupportedModel("it is supported only where it is causal; export the model unoptimised")
    counts = [call.integer("num_heads"), *[call.integer("kv_num_heads")] * 2]
    if counts[0] % counts[1]:
        raise UserError(f"its {counts[0]} heads of queries do not make {counts[1]} groups")
    if call.optional(1):
        queries, keys, values = (in_heads(call[k], count) for k, count in enumerate(counts))
    else:
        queries, keys, values = split(in_heads(call[0], sum(counts)), 1, counts)
    if (caches := call.translation.caches) and all(caches.name_of(call.optional(k)) for k in _PASTS):
        seen = _from_caches(call, caches, queries, keys, values)
        return [_attended(call, seen), seen.keys, seen.values]
    (batch, _, tokens, _), room = queries.shape, call[3].shape[2] if call.optional(3) else 0
    longest = call.size(_TOTAL, room + tokens)  # In a cache with room to spare, only the data may tell it.
    starts = _starts(call, batch, tokens, longest)
    if call.flag("do_rotary"):
        positions = _positions(call, queries, starts)
        queries, keys = (call.emit(_turned(call, x, positions, call[_COS], call[_SIN])) for x in (queries, keys))
    pairs, length = zip(_PASTS, (keys, values), strict=True), greatest_of(longest, room)
    presents = [call.emit(_appended(call.optional(k), x, starts, length), "cache") for k, x in pairs]
    keys, values = (take_along(x, 2, Run(longest)) for x in presents)
    return [_attended(call, _Seen(queries, keys, values, starts)), *presents]


def _from_caches(call: Call, caches: Caches, queries: Tensor, keys: Tensor, values: Tensor) -> _Seen:
    """The library knows the lengths that the node's inputs state."""
    caches.require_order()
    if call.flag("do_rotary"):
        tables = [call[_COS], call[_SIN]]
        if not call.optional(_POSITIONS):
            if (known := tables[0].shape[0]) < caches.positions:
                raise UserError(f"its rotary embedding has {known} positions; give at most --context {known}")
            tables = [call.emit(take_along(x, 0, Run(caches.positions)), "angles") for x in tables]
        positions = _positions(call, queries, caches.past)
        queries, keys = (_turned(call, x, positions, *tables) for x in (queries, keys))
    keys, values = (caches.appended(call[k], x, 2) for k, x in zip(_PASTS, (keys, values), strict=True))
    return _Seen(queries, keys, values, caches.past)


def _starts(call: Call, batch: int, tokens: int, longest: int) -> Tensor:
    follows = least_of(abs(longest - tokens), 1)  # a first prompt starts at 0, however it is padded

    def start(last: Expr) -> Expr:
        return last + (1 - tokens) if follows == 1 else (last + (1 - tokens)) * follows

    starts = filled([batch], 0, INDEX) if follows == 0 else elementwise(start, reshape(call[_LASTS], [batch]))
    return call.emit(cast(starts, INDEX), "starts")


def _start(starts: Tensor | int, b: Expr) -> Operand:
    return starts[b] if isinstance(starts, Tensor) else starts


def _positions(call: Call, queries: Tensor, starts: Tensor | int) -> Tensor | int:
    """Each token's, or that of the first where they follow from sizes."""
    (batch, _, tokens, _), given = queries.shape, call.optional(_POSITIONS)
    if given is None and not isinstance(starts, Tensor):
        return starts

    def position(b: Expr, token: Expr) -> Expr:
        if given is None:
            return token + _start(starts, b)
        own = reshape(given, (batch, tokens))
        # As in ONNX Runtime, a first prompt counts on from its first position.
        is_first = as_expr(_start(starts, b)) < 1
        return te.select(is_first, own[0, 0] + token.astype(own.dtype), own[b, token])

    return te.compute((batch, tokens), position, "position")


def _turned(call: Call, x: Tensor, positions: Tensor | int, cos: Tensor, sin: Tensor) -> Tensor:
    return _rotated(x, positions, cos, sin, cos.shape[1], interleaved=call.flag("rotary_interleaved"))


def _attended(call: Call, seen: _Seen) -> Tensor:
    queries, keys, values, starts = seen
    (batch, heads, tokens, depth), (_, groups, length, _) = queries.shape, values.shape
    scale, bias, shape = call.real("scale", 0) or 1 / math.sqrt(depth), call.optional(_BIAS), (batch, heads, tokens)
    cap, window, first = call.real("softcap", 0), call.integer("local_window_size", -1), 0
    if bias and not (
        bias.rank == 4
        and require_same(broadcast_shape(bias.shape[:3], shape), shape)
        and require_at_least(bias.shape[3], length)
    ):
        raise UserError(f"its bias does not fit scores of shape {[*shape, length]}")
    is_windowed = 0 <= window < room_for(length)
    if is_windowed and not isinstance(starts, Tensor):  # Whole blocks before the window are never read.
        first = greatest_of(starts - window + 1, 0) // BLOCK
        keys, values = (_from_block(x, first) for x in (keys, values))

    def scoring(product: Expr, b: Expr, token: Expr, head: Expr, key: Expr) -> Expr:
        key = key if first == 0 else key + first * BLOCK
        score, age = product * scale, token + _start(starts, b) - key
        score = cap * te.tanh(score / cap) if cap > 0 else score
        if bias:
            score += widened(bias[*broadcast_index(bias.shape[:3], (b, head, token), shape), key])
        return te.select((age >= 0) & (age < window) if is_windowed else age >= 0, score, -math.inf)

    sinks = call.optional(_SINKS) or (
        filled([heads], 0, DType.FLOAT32) if call.integer("smooth_softmax", 0) == 1 else None
    )
    grouped = call.emit(transpose(reshape(queries, (batch, groups, -1, tokens, depth)), [0, 1, 3, 2, 4]), "queries")
    result = call.emit(grouped_attention(grouped, keys, values, scoring, sinks and reshape(sinks, [heads])))
    return reshape(result, (batch, tokens, heads * values.shape[3]))


def _from_block(x: Tensor, first: int) -> Tensor:
    length = x.shape[2] - first * BLOCK
    require_at_least(length, 1)
    return te.compute(put(x.shape, 2, length), lambda *i: x[put(i, 2, as_expr(first) * BLOCK + i[2])], "window")
