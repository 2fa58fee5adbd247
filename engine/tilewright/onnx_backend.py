"""Tilewright as an `onnx.backend.base.Backend`. Models run as compiled code, with untuned schedules on one thread.

import tilewright.onnx_backend as backend
(y,) = backend.prepare(model).run([x])
"""

import contextlib
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper
from onnx.backend import base

from tilewright.api.arrays import inputs_for
from tilewright.api.running import PastBound, Runner
from tilewright.build.package import load_library
from tilewright.errors import UserError
from tilewright.graph import Graph, SizeWishes
from tilewright.graph.found import with_bounds
from tilewright.importers.array_files import by_name
from tilewright.importers.onnx.file import ModelFile
from tilewright.importers.onnx.reader import check_supported, sequence_inputs, translate, true_inputs, with_lengths
from tilewright.importers.onnx.translation import Held, Members, Nothing, member_name
from tilewright.importers.onnx.translator import Translator
from tilewright.planning.context import Context
from tilewright.planning.pipeline import Member, Planner, checked_contents
from tilewright.records.database import Records
from tilewright.targets import host_target
from tilewright.tensor import Array
from tilewright.workers.pool import NoWorkers

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_WORKERS = NoWorkers()


@dataclass(frozen=True, eq=False)
class _Program:
    graph: Graph
    runner: Runner
    fixed: Mapping[str, Array]
    """The inputs that decided a shape, and so hold for this program only."""
    lengths: Mapping[str, int | None]
    outputs: Mapping[str, Held]

    def run(self, arrays: Mapping[str, Array]) -> list[Array]:
        results = self.runner.run(inputs_for(self.graph, arrays))
        return [results[name] for name in self.graph.outputs]

    def serves(self, arrays: Mapping[str, Array], lengths: Mapping[str, int | None]) -> bool:
        if lengths != self.lengths:
            return False
        shapes = all(arrays[name].shape == self.graph.values[name].shape for name in self.graph.inputs)
        return shapes and all(np.array_equal(arrays[name], data) for name, data in self.fixed.items())


class _Prepared(base.BackendRep):
    """Compiles when it is run, and again whenever the shapes change or a size passes its bound."""

    def __init__(self, model: ModelProto) -> None:
        self._file = ModelFile(model)
        self._program: _Program | None = None
        check_supported(self._file)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """A sequence is a list, and an empty optional is None."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            inputs = {f"arr_{position}": array for position, array in enumerate(listed)}
        arrays, lengths = flattened(self._file, inputs)
        results, names = None, [item.name for item in self._file.model.graph.output]
        if self._program is not None and self._program.serves(arrays, lengths):
            with contextlib.suppress(PastBound):
                results = self._program.run(arrays)
        if self._program is None or results is None:
            self._program = self._compiled(arrays, lengths)
            results = self._program.run(arrays)
        grouped = regrouped([self._program.outputs[name] for name in names], results)
        outputs: tuple[Any, ...] = base.namedtupledict("Outputs", names)(*grouped)
        return outputs

    def _compiled(self, arrays: Mapping[str, Array], lengths: Mapping[str, int | None]) -> _Program:
        translator, graph = translated(with_lengths(self._file, lengths), arrays)
        runner = _loaded(graph)
        fixed = {name: arrays[name].copy() for name in translator.consulted}
        program = _Program(graph, runner, fixed, lengths, translator.outputs)
        weakref.finalize(program, runner.close)
        return program


def translated(file: ModelFile, arrays: Mapping[str, Array]) -> tuple[Translator, Graph]:
    """The model for these inputs, and for those like them."""

    def read(wishes: SizeWishes) -> tuple[Translator, Graph]:
        translator = Translator(file, "model", arrays, wishes)
        return translator, translate(translator, {name: array.shape for name, array in arrays.items()})

    return with_bounds(read, SizeWishes(samples=arrays))


def flattened(file: ModelFile, inputs: Mapping[str, Any]) -> tuple[dict[str, Array], dict[str, int | None]]:
    """The tensors among the inputs, and the lengths of the sequences. An empty optional has the length None."""
    arrays, lengths = dict[str, Array](), dict[str, int | None]()
    sequences = sequence_inputs(file)
    for name, item in by_name(inputs, [item.name for item in true_inputs(file)]).items():
        if item is None:
            lengths[name] = None
        elif name in sequences:
            lengths[name] = len(item)
            arrays |= {member_name(name, k): _array(member) for k, member in enumerate(item)}
        else:
            arrays[name] = _array(item)
    return arrays, lengths


def regrouped(outputs: Sequence[Held], arrays: Sequence[Array]) -> list[Any]:
    supply = iter(arrays)

    def one(held: Held) -> Any:
        if isinstance(held, Members):
            return [next(supply) for _ in held.tensors]
        return None if isinstance(held, Nothing) else next(supply)

    return list(map(one, outputs))


def _loaded(graph: Graph) -> Runner:
    """Planned, compiled and checked in this process, for this CPU and one thread."""
    with Records.in_memory() as records:
        planner = Planner(Context(_WORKERS, records, host_target(), 1), graph)
        return Runner(load_library(checked_contents([Member(graph.name, planner)])[0]))


def _array(item: Any) -> Array:
    return onnx.numpy_helper.to_array(item) if isinstance(item, TensorProto) else np.asarray(item)


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0].upper() == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """False if the model is refused whatever its inputs are."""
        try:
            cls.prepare(model, device)
        except UserError:
            return False
        return True

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
        if not cls.supports_device(device):
            raise UserError(f"the ONNX backend runs on the device 'CPU', not '{device}'")
        return _Prepared(model)

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        names = list(filter(None, node.input))
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        arrays = {name: _array(item) for name, item in given.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", declared, results), opset_imports=[opset])
        return cls.run_model(model, arrays, device)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
