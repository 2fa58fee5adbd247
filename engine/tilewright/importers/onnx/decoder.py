"""Reading an ONNX model as a decoder: its pasts become caches, and the library supplies what follows from them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph import Context, Graph
from tilewright.graph.cache_views import with_caches_read_in_place
from tilewright.graph.caches import Caches
from tilewright.graph.last_position import with_last_position
from tilewright.graph.operators import filled
from tilewright.importers.onnx.pasts import Pasts, branch_of, find_pasts
from tilewright.importers.onnx.structure import reads
from tilewright.importers.onnx.translation import Scope, as_tensor
from tilewright.importers.onnx.translator import Translator
from tilewright.importers.refusals import AlreadyRefused
from tilewright.importers.shapes import DeclaredInput, Extents, Shapes, extents_text, size_names
from tilewright.tensor import Expr, Shape, Tensor, symbols_in, te, usual

_USUAL_PROMPT = 128
_TOKENS = ("input_ids", "decoder_input_ids", "inputs_embeds")

Supply = Callable[[DeclaredInput, int, int, int], Tensor]
"""An input's tensor, from the sizes of the batch, the new tokens and the filled positions."""


def _shape(item: DeclaredInput, *last: int) -> Shape:
    """With as many dimensions as it is declared to have."""
    rank = len(last) if item.dimensions is None else len(item.dimensions)
    return (*[1] * (rank - len(last)), *last[max(len(last) - rank, 0) :])


def _mask(item: DeclaredInput, batch: int, tokens: int, length: int) -> Tensor:
    """A flag for each key; or for each token and key, a flag or a term of its score."""
    if len(item.dimensions or ()) < 3:
        return filled(_shape(item, batch, length), 1, item.dtype)
    seen, hidden = (0, item.dtype.lowest) if item.dtype.is_float else (1, 0)

    def causal(*i: Expr) -> Expr:
        return te.select(i[-1] <= i[-2] + (length - tokens), te.const(seen, item.dtype), te.const(hidden, item.dtype))

    return te.compute((batch, *_shape(item, tokens, length)[1:]), causal, "mask")


def _positions(item: DeclaredInput, batch: int, tokens: int, length: int) -> Tensor:
    return te.compute(
        _shape(item, batch, tokens), lambda *i: (i[-1] + (length - tokens)).astype(item.dtype), "position"
    )


SUPPLIED: dict[str, Supply] = {
    "attention_mask": _mask,
    "decoder_attention_mask": _mask,
    "position_ids": _positions,
    "cache_position": _positions,
    "seqlens_k": lambda item, batch, _, length: filled(_shape(item, batch), length - 1, item.dtype),
    "total_sequence_length": lambda item, _, __, length: filled(_shape(item, 1), length, item.dtype),
    "num_logits_to_keep": lambda item, *_: filled(_shape(item, 1), 1, item.dtype),
}


def inputs_kept_by(pasts: Pasts) -> set[str]:
    """The names of those that a decoder's caller does not give."""
    return {*pasts.growing, *pasts.steady, *SUPPLIED, *(pasts.switch.input if pasts.switch else ())}


def tokens_input(inputs: Sequence[DeclaredInput]) -> DeclaredInput:
    """Of those that the caller gives, the one whose second dimension counts the new tokens."""
    suited = [item for item in inputs if item.dimensions is None or len(item.dimensions) > 1]
    if not suited:
        raise UnsupportedModel("--context needs an input of tokens, whose shape starts with (batch, tokens)")
    return min(suited, key=lambda item: (item.name not in _TOKENS, not item.dtype.is_integer))


def _token_shapes(item: DeclaredInput, shapes: Shapes, positions: int) -> Shapes:
    """By default, one sequence that takes up to the whole context at once."""
    if item.name in shapes:
        if any(isinstance(x, range) for k, x in enumerate(shapes[item.name]) if k != 1):
            raise UserError(f"with --context, only the tokens of '{item.name}' may vary; give its batch one size")
        if shapes[item.name][:1] == (0,):
            raise UserError(f"'{item.name}' cannot have a batch of 0 with --context; give it at least one sequence")
        for count in shapes[item.name][1:2]:
            if not 1 <= min(ends := count or [0] if isinstance(count, range) else [count]) <= max(ends) <= positions:
                raise UserError(f"'{item.name}' cannot have {extents_text([count])} tokens with --context {positions}")
        return shapes
    declared = item.dimensions or ("batch", "tokens")
    if not all(isinstance(d, int) for d in declared[2:]):
        return shapes
    return {**shapes, item.name: with_any_tokens(item, [d if isinstance(d, int) else 1 for d in declared], positions)}


def with_any_tokens(item: DeclaredInput, shape: Sequence[int | range], positions: int) -> Extents:
    """The shape with a range for its tokens, unless the file fixes their number."""
    is_fixed = len(shape) < 2 or bool(item.dimensions and isinstance(item.dimensions[1], int))
    return tuple(shape) if is_fixed else (shape[0], range(1, positions + 1), *shape[2:])


def _counts(extent: int, tokens: int) -> bool:
    """Whether it is the number of new tokens, perhaps in a form that hides this."""
    return extent == tokens or not {*symbols_in([tokens])}.isdisjoint(symbols_in([extent]))


class Decoder:
    """Its steps come in this order, around the translation of the model's nodes."""

    def __init__(self, translator: Translator, positions: int, declared: Sequence[DeclaredInput]) -> None:
        self._translator, self._builder, self._positions = translator, translator.builder, positions
        self.pasts = find_pasts(translator.file.model.graph)
        if not self.pasts.growing:
            raise UserError(
                "--context finds no input that the model appends new tokens to and gives back; export the decoder with "
                "its past keys and values, or pair a state of fixed size with --state OUTPUT=INPUT"
            )
        if positions < 2:
            raise UserError(f"a context has at least 2 positions, not {positions}; give a larger --context")
        kept = inputs_kept_by(self.pasts)
        self._kept = [item for item in declared if item.name in kept]
        self.given = [item for item in declared if item.name not in kept]
        self._tokens = tokens_input(self.given)

    def shapes(self, shapes: Shapes) -> Shapes:
        for item in (item for item in self._kept if item.name in shapes):
            raise UserError(f"with --context, the library supplies '{item.name}'; leave out its --shape")
        name, wishes = self._tokens.name, self._builder.wishes
        shapes = _token_shapes(self._tokens, shapes, self._positions)
        if name in shapes and name not in wishes.typical:
            prompt = min(_USUAL_PROMPT, self._positions // 2)
            typical = tuple(min(max(prompt, x[0]), x[-1]) if isinstance(x, range) else x for x in shapes[name])
            wishes = replace(wishes, typical={**wishes.typical, name: typical})
        self._builder.wishes = replace(wishes, often_least=size_names(self._tokens, 2)[1])
        return shapes

    def bind(self, scope: Scope, shapes: Mapping[str, Shape]) -> None:
        """Gives the kept inputs their tensors, once the others have theirs."""
        builder, (batch, tokens) = self._builder, shapes[self._tokens.name][:2]
        typical = usual(tokens) + min(_USUAL_PROMPT, self._positions) // 2
        caches = self._translator.caches = Caches(builder, tokens, self._positions, typical)
        for item in self._kept:
            with builder.operator(item.name):
                caches.require_order()
                if past := self.pasts.growing.get(item.name):
                    stated = (
                        d if isinstance(d, int) else 1 if k else batch for k, d in enumerate(item.dimensions or ())
                    )
                    shape = tuple(caches.past if k == past.axis else n for k, n in enumerate(stated))
                    scope.bindings[item.name] = caches.stand_in(item.name, shape, item.dtype)
                elif supply := SUPPLIED.get(item.name):
                    scope.bindings[item.name] = builder.emit(
                        item.name, "Context", supply(item, batch, tokens, caches.filled)
                    )
                elif item.name not in self.pasts.steady:
                    scope.bindings[item.name] = builder.table(np.ones(_shape(item, 1), item.dtype.numpy), item.name)
        if self.pasts.steady:
            self._bind_steady(scope, caches)

    def _bind_steady(self, scope: Scope, caches: Caches) -> None:
        """The first call computes them as the branch without a past does, and every call then takes the other."""
        translator, switch = self._translator, self.pasts.switch
        assert switch is not None
        if (branch := branch_of(switch, "else")) is None:
            return
        inner = {outer: item.name for outer, item in zip(switch.output, branch.output, strict=False)}
        wanted = {name: inner.get(past.present, "") for name, past in self.pasts.steady.items()}
        translator.run(translator.file.model.graph.node, scope, list(reads(switch)))
        with self._builder.guarded(caches.is_first):
            own = translator.inner_scope(branch, scope, "first")
            translator.run(branch.node, own, list(wanted.values()))
        for name, past in self.pasts.steady.items():
            try:
                made = translator.read(own, wanted[name])
            except AlreadyRefused:
                continue
            if made is None:
                raise UnsupportedModel(f"its branch without a past does not compute '{past.present}'")
            with self._builder.operator(name):
                scope.bindings[name] = caches.kept(name, as_tensor(made), past.axis)

    def finished(self, graph: Graph) -> Graph:
        caches = self._translator.caches
        assert caches is not None
        caches.check_unread(graph)
        graph = with_caches_read_in_place(graph)
        if self.pasts.switch:  # Its branch with a past may have been traced for one token, which needs no causal mask.
            graph = caches.with_later_keys_hidden(graph)
        shapes = {name: graph.values[name].shape for name in graph.outputs}
        by_token = [x for x, shape in shapes.items() if len(shape) > 2 and _counts(shape[1], caches.tokens)]
        suited = [x for x, shape in shapes.items() if x == "logits" or (len(shape) == 3 and x in by_token)]
        logits = min(suited, key=lambda name: name != "logits", default=None)
        if logits and logits in by_token:
            graph = with_last_position(graph, logits, caches.tokens)
        (symbol,) = symbols_in([caches.filled])
        rewinds = not self._translator.file.terms.states
        return replace(graph, context=Context(symbol, self._tokens.name, logits, tuple(caches.grown), rewinds))
