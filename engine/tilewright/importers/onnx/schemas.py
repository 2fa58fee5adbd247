"""What the ONNX specification says of an operator at an opset: version, defaults, arity, types and function body."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, defs

from tilewright.errors import UnsupportedModel, UserError
from tilewright.importers.onnx.translation import Held
from tilewright.tensor import DType, Size, Tensor

OLDEST_OPSET, NEWEST_OPSET = 7, 29


@dataclass(frozen=True)
class Signature:
    """Operators outside the specification have only their opset."""

    version: int
    schema: Any = None
    """An `OpSchema`, whose type stubs lack its functions."""
    defaults: Mapping[str, AttributeProto] = field(default_factory=dict)
    kinds: Sequence[Sequence[str]] = ()
    """For each input, which of float, int and bool it may be."""

    def check(self, inputs: Sequence[Held | None]) -> None:
        if self.schema and not self.schema.min_input <= len(inputs) <= self.schema.max_input:
            raise UserError(f"version {self.version} of the operator does not take {len(inputs)} inputs")
        for k, (tensor, kinds) in enumerate(zip(inputs, self.kinds, strict=False)):
            if isinstance(tensor, Tensor) and not any(kind in tensor.dtype for kind in kinds):
                raise UserError(f"its input {k} cannot have type {tensor.dtype}")

    @property
    def is_function(self) -> bool:
        return bool(self.schema and (self.schema.has_function or self.schema.has_context_dependent_function))

    def function(self, node: NodeProto, inputs: Sequence[Tensor | None], opset: int) -> FunctionProto:
        """The operator's definition in terms of others."""
        if self.schema.has_function:
            version = _nearest(self.schema.function_opset_versions, opset)
            body = self.schema.get_function_with_opset_version(version)
        else:
            version = _nearest(self.schema.context_dependent_function_opset_versions, opset)
            types = [_type_of(tensor).SerializeToString() for tensor in inputs]
            body = self.schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        if not body:
            raise UnsupportedModel("the specification defines no function for these inputs and attributes")
        function: FunctionProto = FunctionProto.FromString(body)
        return function


@cache
def signature(domain: str, op_type: str, opset: int) -> Signature:
    """An operator that came after the opset is read as its first version: optimisers write such files."""
    if not defs.has(op_type, domain):
        return Signature(opset)
    if not defs.has(op_type, opset, domain):
        first = next(later for later in count(opset) if defs.has(op_type, later, domain))
        return signature(domain, op_type, first)
    schema = defs.get_schema(op_type, opset, domain)
    if domain == "" and (schema.since_version > NEWEST_OPSET or opset > defs.onnx_opset_version()):
        raise UnsupportedModel(f"opset {opset} is too new; export the model at opset {NEWEST_OPSET} or below")
    if domain == "" and opset < OLDEST_OPSET and schema.since_version != defs.get_schema(op_type, 7).since_version:
        raise UnsupportedModel(f"opset {opset} is too old; raise it to {OLDEST_OPSET} with onnx.version_converter")
    defaults = {name: item.default_value for name, item in schema.attributes.items() if item.default_value.type}
    allowed = [" ".join(item.types).replace("double", "float") for item in schema.inputs]
    kinds = [[kind for kind in ("float", "int", DType.BOOL) if kind in types] for types in allowed]
    return Signature(schema.since_version, schema, defaults, kinds)


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_of(tensor: Tensor | None) -> onnx.TypeProto:
    if tensor is None:
        return onnx.TypeProto()
    shape = [str(extent) if isinstance(extent, Size) else extent for extent in tensor.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype.numpy), shape)
