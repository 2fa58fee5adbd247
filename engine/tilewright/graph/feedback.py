"""Keeping an output as the next call's input, inside the library."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tilewright.errors import UserError
from tilewright.graph.model import Graph, StateVariable


def with_outputs_fed_back(graph: Graph, pairs: Mapping[str, str]) -> Graph:
    """`pairs` names an input for each of some outputs. Such an input starts as zero."""
    states = []
    for output, name in pairs.items():
        for side, own, known in (("output", output, graph.outputs), ("input", name, graph.inputs)):
            if own not in known:
                raise UserError(
                    f"--state {output}={name} names no {side} '{own}'; write OUTPUT=INPUT, "
                    f"where the {side}s are {', '.join(map(repr, known))}"
                )
        new, old = graph.values[output], graph.values[name]
        if [*pairs.values()].count(name) > 1:
            raise UserError(f"--state gives input '{name}' two outputs; keep one")
        if new.varies or old.varies:
            raise UserError(
                f"the state {output}={name} varies in size; give it one with --shape, or use --context for a cache"
            )
        if (new.dtype, new.shape) != (old.dtype, old.shape):
            raise UserError(
                f"output '{output}' is {new.dtype}{list(new.shape)}, so it cannot be kept as input '{name}', "
                f"which is {old.dtype}{list(old.shape)}; check the pair and the shapes"
            )
        zero = old.quantization.zero_point if old.quantization else 0
        states.append(StateVariable(name, output, np.full(old.shape, zero, old.dtype.numpy)))
    if not (outputs := tuple(name for name in graph.outputs if name not in pairs)):
        raise UserError("--state keeps all of the model's outputs, which leaves none to give; keep fewer")
    inputs = tuple(name for name in graph.inputs if name not in pairs.values())
    context = graph.context and replace(graph.context, rewinds=False)
    return replace(graph, inputs=inputs, outputs=outputs, states=(*graph.states, *states), context=context)
