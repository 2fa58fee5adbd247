"""An ExportedProgram from a screened graph and an archive's tensors, with no call of `torch.export.load`."""

import functools
import io
import pickle
from typing import Any

import torch
from torch._export.serde import schema, serialize

from tilewright.errors import UnsupportedModel, UserError
from tilewright.importers.pytorch.archive import Archive
from tilewright.importers.pytorch.screening import TRUST, Screened


def rebuilt(archive: Archive, screened: Screened) -> Any:
    _require_operators(screened.operators)
    specs = screened.program["graph_module"]["signature"]["input_specs"]
    parameters = {spec["parameter"]["parameter_name"] for spec in specs if "parameter" in spec}
    tensors = {
        name: torch.nn.Parameter(tensor, requires_grad=False) if name in parameters else tensor
        for name, tensor in _tensors(archive, screened.names.weights).items()
    }
    constants = {name: tensors.pop(name) for name in screened.constants}
    program = serialize._dict_to_dataclass(schema.ExportedProgram, screened.program)
    return serialize.ExportedProgramDeserializer().deserialize(program, tensors, constants)


def _require_operators(operators: set[tuple[str, ...]]) -> None:
    """Those namespaces also hold TorchScript's built-in functions, which the dispatcher does not know."""
    if any(namespace == "quantized_decomposed" for namespace, _, _ in operators):
        pass  # Importing it defines them.
    known = set(torch._C._dispatch_get_all_op_names())
    named = (f"{space}::{name}.{overload}".removesuffix(".default") for space, name, overload in operators)
    if unknown := sorted(set(named) - known):
        raise UnsupportedModel(
            f"PyTorch {torch.__version__} has no tensor operator {', '.join(unknown)}; "
            "install the version that exported the model, or export it again with this one"
        )


def _tensors(archive: Archive, names: dict[str, str]) -> dict[str, Any]:
    pickled, stored = {k: x for data in archive.pickles() for k, x in _unpickled(data).items()}, archive.stored()

    @functools.cache  # Tied weights, and the views of one, share their storage.
    def storage(member: str) -> Any:
        room = torch.empty(archive.size(member), dtype=torch.uint8)
        archive.fill(member, room.numpy().data)
        return room

    def tensor(name: str) -> Any:
        if type(pickled.get(name)) in (torch.Tensor, torch.nn.Parameter):
            return pickled[name].detach()
        if name in pickled or stored[name][1]["use_pickle"]:
            raise UnsupportedModel(f"its weight {name!r} is a pickled object, which could run code; {TRUST}")
        member, meta = stored[name][0], stored[name][1]["tensor_meta"]
        sizes, strides = ([int(n["as_int"]) for n in meta[key]] for key in ("sizes", "strides"))
        dtype = serialize.deserialize_scalar_type(int(meta["dtype"]))
        if 0 in sizes:
            return torch.empty(sizes, dtype=dtype)
        if not archive.size(member):
            raise UserError(f"its weight {name!r} has no data; export the model with its weights, not on 'meta'")
        return storage(member).view(dtype).as_strided(sizes, strides, int(meta["storage_offset"]["as_int"]))

    return {new: tensor(old) for new, old in names.items()}


def _unpickled(data: bytes) -> dict[str, Any]:
    """PyTorch's restricted reader builds only tensors and plain containers."""
    try:
        return dict(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        raise UnsupportedModel(f"its weights are pickled with objects that could run code; {TRUST}") from error
