"""The stored tensors that a call changes, as a PyTorch module changes its buffers. Each becomes a state."""

from collections.abc import Mapping
from operator import methodcaller
from typing import NamedTuple

from tilewright.errors import UserError
from tilewright.graph import Value
from tilewright.graph.operators.elementwise import elementwise
from tilewright.importers.onnx.translation import Scope
from tilewright.importers.onnx.translator import Translator
from tilewright.tensor import Array, Tensor


class Buffer(NamedTuple):
    state: Value
    initial: Array
    successor: str


def held_buffers(translator: Translator, scope: Scope, successors: Mapping[str, str]) -> list[Buffer]:
    stored, buffers = {tensor.name: tensor for tensor in translator.file.model.graph.initializer}, []
    for name in successors:
        if name not in stored:
            raise UserError(f"its metadata names the state '{name}', which it does not store; convert the model again")
        initial = translator.file.array(stored[name])
        buffers.append(Buffer(state := translator.builder.state(name, initial), initial, successors[name]))
        scope.bindings[name] = translator.builder.read(state)
    return buffers


def update_buffers(translator: Translator, scope: Scope, buffers: list[Buffer]) -> None:
    builder = translator.builder
    for state, initial, successor in buffers:
        last = translator.read(scope, successor)
        if not isinstance(last, Tensor) or last.shape != state.shape:
            raise UserError(f"the buffer '{state.name}' changes its shape in a call; make it an input and an output")
        copy = elementwise(methodcaller("astype", state.dtype), last, name="copy")
        builder.update(state, builder.source(builder.emit(f"{state.name}/kept", "Identity", copy)), initial)
