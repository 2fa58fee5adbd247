"""A module or an ExportedProgram that the user holds, as an ONNX file. It is their own code, so nothing is screened."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from tilewright.errors import UnsupportedModel, UserError
from tilewright.importers.pytorch.exporter import explained, write_onnx
from tilewright.importers.pytorch.naming import Names, Opened, output_names
from tilewright.importers.shapes import Shapes


def written(model: Any, example_inputs: Any, dynamic_shapes: Any, shapes: Shapes, folder: Path) -> Path:
    """Without `dynamic_shapes`, the dimensions of a module that vary are those in which `shapes` has a range."""
    if isinstance(model, torch.export.ExportedProgram):
        if example_inputs is not None or dynamic_shapes is not None:
            raise UserError("an ExportedProgram has its inputs and dynamic shapes; give them only with an nn.Module")
        write_onnx(model, _names(model), path := folder / "model.onnx")
        return path
    name = type(model).__name__
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise UserError(f"a {name} cannot be exported; give the nn.Module itself, or an ExportedProgram")
    if example_inputs is None:
        raise UserError(f"{name} needs example inputs, as in tilewright.load(module, (torch.randn(1, 3, 224, 224),))")
    # PyTorch takes a tensor that is given twice for one input.
    given = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), _arguments(example_inputs))
    positional, named = pytree.tree_map_only(np.ndarray, torch.tensor, given)
    with _evaluating(model):
        with explained(f"PyTorch cannot export {name}"):
            varying = _varying(model, positional, named, shapes) if dynamic_shapes is None else dynamic_shapes
            program = torch.export.export(model, positional, named, dynamic_shapes=varying, strict=False)
        write_onnx(program, _names(program), path := folder / (re.sub(r"\W", "_", name) + ".onnx"))
    return path


def _arguments(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(example, Mapping):
        return (), dict(example)
    return tuple(example) if isinstance(example, tuple | list) else (example,), {}


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        if any(modes.values()):
            model.eval()
        yield
    finally:
        if modes[model]:
            model.train()
        for module, mode in modes.items():
            module.training = mode


def _varying(model: Any, positional: tuple[Any, ...], named: dict[str, Any], shapes: Shapes) -> Any:
    """What must equal a dimension that was asked for has to vary with it, and only tracing can tell which that is.

    The examples are changed in place.
    """
    arguments = inspect.signature(model.forward).bind(*positional, **named).arguments
    leaves = [(_words(path), x) for path, x in pytree.tree_leaves_with_path(arguments) if isinstance(x, torch.Tensor)]
    asked = {
        (id(tensor), axis): (axis, size)
        for words, tensor in leaves
        for axis, (size, wish) in enumerate(zip(tensor.shape, _shape_for(words, shapes), strict=False))
        if wish != size
    }
    if not asked:
        return None
    collection, dim = torch.export.ShapesCollection(), torch.export.Dim
    alike = {*asked.values(), *((None, size) for _, size in asked.values() if size > 1)}
    for words, tensor in leaves:
        is_free = not _shape_for(words, shapes)
        collection[tensor] = varying = {
            axis: dim.DYNAMIC if (id(tensor), axis) in asked else dim.AUTO
            for axis, size in enumerate(tensor.shape)
            if (id(tensor), axis) in asked or (is_free and alike & {(axis, size), (None, size)})
        }
        # A dimension whose example is 1 would be taken to be 1 always.
        tensor.data = tensor.repeat([1 + (axis in varying and size == 1) for axis, size in enumerate(tensor.shape)])
    return collection


def _words(path: Any) -> list[str]:
    return re.findall(r"\w+", pytree.keystr(path).lower())


def _shape_for(words: list[str], shapes: Shapes) -> Any:
    return shapes.get("_".join(words)) or shapes.get("_".join(words[1:]), ())


def _names(program: Any) -> Names:
    def opened(node: Any) -> Opened:
        return None if node.is_leaf() else (getattr(node.context, "_fields", node.context), node.children())

    signature = program.graph_signature
    inputs = [spec.arg for spec in signature.input_specs if spec.kind is InputKind.USER_INPUT]
    results = [spec.arg for spec in signature.output_specs if spec.kind is OutputKind.USER_OUTPUT]
    labels = zip(output_names(program.call_spec.out_spec, opened), results, strict=True)
    if not (outputs := [label for label, result in labels if not isinstance(result, ConstantArgument)]):
        raise UnsupportedModel("the model returns no tensor; export a module that returns its results")
    tensors = [x.name for x in inputs if not isinstance(x, ConstantArgument)]
    return Names(tensors, outputs, program._guards_code, [x.name for x in inputs])
