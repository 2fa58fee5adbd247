"""A TFLite file as it is written. Nothing here needs its operators to be supported."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import tflite
from flatbuffers import flexbuffers

from tilewright.errors import UserError
from tilewright.importers.description import (
    Chunks,
    DescribedNode,
    DescribedTensor,
    Description,
    Port,
    Scaling,
    in_chunks,
)
from tilewright.importers.shapes import UNNAMED
from tilewright.importers.tflite.reader import entry_points, subgraph_of
from tilewright.importers.tflite.schema import ABSENT, DAMAGE, FileTensor, Operator, Subgraph, parse
from tilewright.tensor import Array

_LONGEST_TEXT = 4096
_GATES = ("input", "forget", "cell", "output")
_LSTM = (
    "input",
    *(f"{source} to {gate} weights" for source in ("input", "recurrent") for gate in _GATES),
    *(f"cell to {gate} weights" for gate in _GATES if gate != "cell"),
    *(f"{gate} bias" for gate in _GATES),
    *("projection weights", "projection bias", "output state", "cell state"),
    *(f"{gate} norm weights" for gate in _GATES),
)
_ROLES = {
    **dict.fromkeys(("CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), ("input", "weights", "bias")),
    **dict.fromkeys(("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE"), ("output shape", "weights", "input", "bias")),
    **dict.fromkeys(
        ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "ARG_MAX", "ARG_MIN"), ("input", "axes")
    ),
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD"), ("input", "paddings", "value")),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), ("input", "size")),
    **dict.fromkeys(("GATHER", "GATHER_ND"), ("input", "indices")),
    **dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), _LSTM),
    "PRELU": ("input", "alpha"),
    "RESHAPE": ("input", "shape"),
    "SLICE": ("input", "begin", "size"),
    "SPLIT": ("axis", "input"),
    "STRIDED_SLICE": ("input", "begin", "end", "strides"),
    "SVDF": ("input", "feature weights", "time weights", "bias", "state"),
    "TRANSPOSE": ("input", "permutation"),
}
_ENUMERATIONS = {
    "padding": tflite.Padding,
    "fused_activation_function": tflite.ActivationFunctionType,
    "weights_format": tflite.FullyConnectedOptionsWeightsFormat,
    "kernel_type": tflite.LSTMKernelType,
    "mode": tflite.MirrorPadMode,
    **dict.fromkeys(
        ("in_data_type", "out_data_type", "out_type", "output_type", "idx_out_type", "quantized_bias_type"),
        tflite.TensorType,
    ),
}
_BUILTINS = {number: name for name, number in vars(tflite.BuiltinOperator).items() if name.isupper()}


def describe_tflite(data: bytes, signature: str | None) -> Description:
    subgraphs = parse(data)
    chosen, starts = subgraph_of(subgraphs, signature), [0, *accumulate(len(x.tensors) for x in subgraphs)]
    main, properties, versions, metadata = subgraphs[chosen], dict[str, str](), dict[str, int](), dict[str, str]()
    with suppress(*DAMAGE):  # no runtime reads these, so a fault in them keeps nothing else from being shown
        model = tflite.Model.GetRootAs(data)
        properties |= {"producer": _text(model.Description()), "schema version": str(model.Version())}
        for code in map(model.OperatorCodes, range(model.OperatorCodesLength())):
            builtin = _BUILTINS.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "unknown")
            name = _text(code.CustomCode()) if builtin == "CUSTOM" else builtin
            versions[name] = max(versions.get(name, 0), code.Version())
        for entry in map(model.Metadata, range(model.MetadataLength())):
            buffer = model.Buffers(entry.Buffer())
            metadata[_text(entry.Name())] = _shown(buffer.DataAsNumpy().tobytes() if buffer.DataLength() else b"")
    properties["signatures"] = ", ".join(filter(None, entry_points(subgraphs)))
    return Description(
        "TFLite",
        {name: text for name, text in properties.items() if text},
        versions,
        metadata,
        [_node(op, x, start, subgraphs) for x, start in zip(subgraphs, starts, strict=False) for op in x.operators],
        [_tensor(tensor) for subgraph in subgraphs for tensor in subgraph.tensors],
        tuple(operator.number for operator in main.operators),
        tuple(starts[chosen] + k for k in main.inputs),
        tuple(starts[chosen] + k for k in main.outputs),
    )


def tflite_weights(data: bytes, number: int) -> tuple[DescribedTensor, Chunks]:
    tensor = [tensor for subgraph in parse(data) for tensor in subgraph.tensors][number]
    return _tensor(tensor), partial(_chunks, tensor)


def _chunks(tensor: FileTensor) -> Iterator[Array]:
    if tensor.type_name == "string":
        yield _strings(tensor)
    else:
        yield from in_chunks(tensor.contents().view(np.complex64) if tensor.is_complex else tensor.contents())


def _strings(tensor: FileTensor) -> Array:
    """A count, the offset of each string and of the end, and then their bytes."""
    data = tensor.buffer.tobytes()
    try:
        offsets = np.frombuffer(data, "<u4", int.from_bytes(data[:4], "little") + 1, 4).tolist()
    except ValueError as error:
        raise UserError(f"the strings of '{tensor.name}' are damaged; download or convert the model again") from error
    return np.array([_text(data[a : min(b, a + _LONGEST_TEXT)]) for a, b in pairwise(offsets)], object)


def _tensor(tensor: FileTensor) -> DescribedTensor:
    shape = tuple(UNNAMED if free < 0 else n for n, free in zip(tensor.shape, tensor.signature, strict=True))
    storage = "in the file, sparse" if tensor.sparsity else "in the file" if tensor.buffer.size else None
    scaling = None
    if tensor.scales.size:
        axis = None if tensor.scales.size == 1 else tensor.quantized_axis if len(shape) > 1 else 0
        zero_points = tensor.zero_points.copy() if tensor.zero_points.size else np.zeros(1, np.int64)
        scaling = Scaling(tensor.scales.copy(), zero_points, axis)
    return DescribedTensor(tensor.name, tensor.type_name, shape, storage, bool(tensor.is_variable), scaling)


def _node(operator: Operator, owner: Subgraph, start: int, subgraphs: Sequence[Subgraph]) -> DescribedNode:
    def ports(tensors: Sequence[int], roles: Sequence[str], side: str) -> tuple[Port, ...]:
        names = [*roles, *(f"{side} {k}" if len(tensors) > 1 else side for k in range(len(roles), len(tensors)))]
        return tuple(Port(role, None if k == ABSENT else start + k) for role, k in zip(names, tensors, strict=False))

    bodies = {
        name.removesuffix("_index"): tuple(inner.number for inner in subgraphs[k].operators)
        for name, k in operator.options.items()
        if name.endswith("subgraph_index") and 0 <= k < len(subgraphs)
    }
    return DescribedNode(
        owner.tensors[operator.outputs[0]].name if operator.outputs else operator.name.lower(),
        operator.name,
        "" if operator.name in _BUILTINS.values() else "custom",
        {name: _option(name, value) for name, value in operator.options.items()} | _custom(operator.custom_options),
        ports(operator.inputs, _ROLES.get(operator.name, ()), "input"),
        ports(operator.outputs, (), "output"),
        bodies,
    )


def _option(name: str, value: Any) -> Any:
    if name in _ENUMERATIONS and isinstance(value, int):
        return next((word for word, n in vars(_ENUMERATIONS[name]).items() if word.isupper() and n == value), value)
    return _plain(value)


def _custom(options: bytes) -> dict[str, Any]:
    """Most custom operators keep a FlexBuffers map, and the rest bytes of their own."""
    if 0 < len(options) <= _LONGEST_TEXT:
        with suppress(*DAMAGE, KeyError):
            if (root := flexbuffers.GetRoot(options)).IsMap and len(root.AsMap) <= len(options):
                return {key.AsKey: _flexible(root.AsMap[key.AsKey], len(options)) for key in root.AsMap.Keys}
    return {"custom_options": options.hex(" ") if len(options) <= 64 else _shown(options)} if options else {}


def _flexible(value: Any, longest: int, *, nested: bool = False) -> Any:
    """One level of lists, since a damaged buffer may nest without end."""
    if not (value.IsVector or value.IsTypedVector or value.IsFixedTypedVector):
        return _plain(value.Value)
    items = (
        value.AsVector if value.IsVector else value.AsTypedVector if value.IsTypedVector else value.AsFixedTypedVector
    )
    return "…" if nested or len(items) > longest else [_flexible(item, longest, nested=True) for item in items]


def _plain(value: Any) -> Any:
    match value:
        case tuple():
            return list(value)
        case float():
            return float(str(np.float32(value)))
        case bytes() | bytearray():
            return _shown(bytes(value))
    return value if isinstance(value, int | str | None) else str(value)


def _shown(data: bytes) -> str:
    text = data[: _LONGEST_TEXT + 1].rstrip(b"\0").decode(errors="replace")
    is_text = len(data) <= _LONGEST_TEXT and "\ufffd" not in text and "".join(text.split()).isprintable()
    return text if is_text else f"{len(data):,} bytes"


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")
