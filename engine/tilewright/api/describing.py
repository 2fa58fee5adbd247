"""Looking into a model's file: finding a node, a tensor or a weight in it, and each of them as JSON."""

import difflib
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tilewright.api.examples import model_path
from tilewright.errors import UserError
from tilewright.importers.description import Description, Port, Scaling
from tilewright.importers.load import describe_file, weight_statistics
from tilewright.importers.statistics import Statistics

__all__ = [
    "describe",
    "describe_file",
    "find_node",
    "find_tensor",
    "model_json",
    "node_json",
    "scaling_around",
    "statistics_for",
    "tensor_json",
    "weight_behind",
    "weight_statistics",
]

_PASSING_ON = {
    *("Cast", "DequantizeLinear", "QuantizeLinear", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"),
    *("CAST", "DENSIFY", "DEQUANTIZE", "RESHAPE", "TRANSPOSE"),
}
"""Operators through which a weight is still that weight."""


def find_node(description: Description, name: str) -> int:
    """By its own name or an output's, in the main graph first. `#3` is the node of that number."""
    order: list[int] = list(dict.fromkeys([*description.main, *range(len(description.nodes))]))
    names = {description.tensors[k].name: n for n in reversed(order) for k in description.nodes[n].writes}
    names |= {description.nodes[n].name: n for n in reversed(order)}
    if name in names:
        return names[name]
    numbered = {f"#{number}": number for number in order}
    if name not in numbered:
        raise _absent("node", name, names)
    return numbered[name]


def find_tensor(description: Description, name: str) -> int:
    names = {tensor.name: k for k, tensor in reversed(list(enumerate(description.tensors)))} | dict(description.named)
    if name not in names:
        raise _absent("tensor", name, names)
    return names[name]


def _absent(kind: str, name: str, names: Iterable[str]) -> UserError:
    known = sorted(names, key=len)
    near = [other for other in known if name.casefold() in other.casefold()][:3] or difflib.get_close_matches(
        name, known
    )
    way_out = f"similar names are {', '.join(map(repr, near))}" if near else "inspect --nodes lists them"
    return UserError(f"there is no {kind} '{name}'; {way_out}")


def weight_behind(description: Description, tensor: int) -> int | None:
    """The stored tensor that this is, or is converted from."""
    for _ in _PASSING_ON:
        if description.tensors[tensor].storage:
            return tensor
        node = description.nodes[description.producers[tensor]] if tensor in description.producers else None
        if node is None or node.op_type not in _PASSING_ON or not node.reads:
            break
        tensor = node.reads[0]
    return None


def scaling_around(description: Description, tensor: int) -> Scaling | None:
    """Its own; or, for a float in a QDQ model, that of the integers that it is made from or all goes into."""
    maker, readers = description.producers.get(tensor), description.consumers.get(tensor, ())
    near = [tensor]
    if maker is not None and description.nodes[maker].op_type in ("DequantizeLinear", "DEQUANTIZE"):
        near += description.nodes[maker].reads[:1]
    if len(readers) == 1 and (reader := description.nodes[readers[0]]).op_type in ("QuantizeLinear", "QUANTIZE"):
        near += reader.writes[:1] * (reader.reads[0] == tensor)
    return next(filter(None, (description.tensors[k].scaling for k in near)), None)


def statistics_for(path: Path, description: Description, tensors: Iterable[int]) -> dict[int, Statistics | str]:
    """Of the weights behind these tensors, each by its own number; or why it cannot be read."""
    found: dict[int, Statistics | str] = {}
    for weight in dict.fromkeys(weight_behind(description, tensor) for tensor in tensors):
        if weight is not None:
            try:
                found[weight] = weight_statistics(path, weight)
            except UserError as error:
                found[weight] = str(error)
    return found


def describe(
    path: Path | str, *, node: str | None = None, tensor: str | None = None, signature: str | None = None
) -> dict[str, Any]:
    """A model as its file has it, or one of its nodes or tensors. The model need not compile."""
    if node is not None and tensor is not None:
        raise UserError("ask for a node or for a tensor, not for both")
    description = describe_file(path := model_path(path), signature)
    if node is not None:
        own = description.nodes[number := find_node(description, node)]
        return node_json(description, number, statistics_for(path, description, own.reads or own.writes))
    if tensor is not None:
        number = find_tensor(description, tensor)
        return tensor_json(description, number, statistics_for(path, description, [number]))
    return model_json(description)


def model_json(description: Description) -> dict[str, Any]:
    def ends(tensors: Iterable[int]) -> list[dict[str, Any]]:
        return [tensor_json(description, tensor, {}) for tensor in tensors]

    return {
        "format": description.format,
        "properties": dict(description.properties),
        "opsets": dict(description.opsets),
        "metadata": dict(description.metadata),
        "inputs": ends(description.inputs),
        "outputs": ends(description.outputs),
        "nodes": [
            {"number": number, "name": node.name, "op_type": node.op_type, "domain": node.domain}
            for number, node in enumerate(description.nodes)
        ],
    }


def node_json(description: Description, number: int, weights: dict[int, Statistics | str]) -> dict[str, Any]:
    def ports(side: Iterable[Port]) -> list[dict[str, Any] | None]:
        return [None if k is None else {"role": role} | tensor_json(description, k, weights) for role, k in side]

    node = description.nodes[number]
    return {
        "number": number,
        "name": node.name,
        "op_type": node.op_type,
        "domain": node.domain,
        "attributes": dict(node.attributes),
        "metadata": dict(node.notes),
        "inputs": ports(node.inputs),
        "outputs": ports(node.outputs),
        "subgraphs": {name: [description.nodes[n].name for n in body] for name, body in node.bodies.items()},
    }


def tensor_json(description: Description, number: int, weights: dict[int, Statistics | str]) -> dict[str, Any]:
    tensor, producer = description.tensors[number], description.producers.get(number)
    weight: dict[str, Any] | None = None
    if (behind := weight_behind(description, number)) in weights:
        found = weights[behind]
        listed: dict[str, Any] = {"error": found} if isinstance(found, str) else asdict(found)
        weight = {"name": description.tensors[behind].name}
        weight |= {key: list(value) if isinstance(value, tuple) else value for key, value in listed.items()}
    return {
        "name": tensor.name,
        "dtype": tensor.dtype,
        "shape": None if tensor.shape is None else list(tensor.shape),
        "storage": tensor.storage,
        "quantization": tensor.scaling and _scaling_json(description, tensor.scaling),
        "producer": None if producer is None else description.nodes[producer].name,
        "consumers": [description.nodes[n].name for n in description.consumers.get(number, ())],
        "weight": weight,
    }


def _scaling_json(description: Description, scaling: Scaling) -> dict[str, Any]:
    arrays = {"scales": scaling.scales, "zero_points": scaling.zero_points}
    tensors = {"scale_tensor": scaling.scale_tensor, "zero_point_tensor": scaling.zero_point_tensor}
    return {
        **{key: None if array is None else array.reshape(-1).tolist() for key, array in arrays.items()},
        "axis": scaling.axis,
        "block_size": scaling.block_size or None,
        **{key: None if k is None else description.tensors[k].name for key, k in tensors.items()},
    }
