"""ResNet and MiniLM as PyTorch's users write them, with the weights of the benchmark's ONNX files."""

import onnx
import torch
from onnx import helper, numpy_helper
from torch.nn import functional

_HEADS, _EPSILON = 12, 1e-12
_WARM_UPS = 5


def peers(path, inputs, precision, device="cuda"):
    """By name, the ways to run the model: a function, and the tensors that it takes."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    graph, dtype = onnx.load(path).graph, torch.float16 if precision == "fp16" else torch.float32

    def placed(array, order=torch.contiguous_format):
        tensor = torch.tensor(array, device=device, dtype=dtype if array.dtype.kind == "f" else None)
        return tensor.contiguous(memory_format=order) if tensor.ndim == 4 else tensor

    arrays = {constant.name: numpy_helper.to_array(constant) for constant in graph.initializer}
    if "input_ids" in inputs:
        return {"attention": (_bert(graph, {k: placed(x) for k, x in arrays.items()}), [*map(placed, inputs.values())])}
    return {
        name: (_resnet(graph, {k: placed(x, order) for k, x in arrays.items()}), [placed(inputs["input"], order)])
        for name, order in (("NCHW", torch.contiguous_format), ("channels last", torch.channels_last))
    }


class Captured:
    """A model as one CUDA graph."""

    def __init__(self, function, tensors, inputs):
        self._function, self._tensors, self._graph = function, tensors, torch.cuda.CUDAGraph()
        self._inputs = [torch.from_numpy(array) for array in inputs.values()]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UPS):  # cuDNN picks its algorithms here
                function(*tensors)
        torch.cuda.synchronize()
        with torch.cuda.graph(self._graph):
            self._output = function(*tensors)
        self.queue, self.wait = self._graph.replay, torch.cuda.synchronize

    def from_host(self):
        for tensor, given in zip(self._tensors, self._inputs, strict=True):
            tensor.copy_(given, non_blocking=True)
        self._graph.replay()
        return [self._output.cpu().numpy()]


def _resnet(graph, weights):
    """BatchNorm is already folded into the convolutions."""
    operators = {
        "Conv": lambda x, w, b, strides, pads, group, **_: functional.conv2d(x, w, b, strides, pads[:2], 1, group),
        "MaxPool": lambda x, kernel_shape, strides, pads: functional.max_pool2d(x, kernel_shape, strides, pads[:2]),
        "GlobalAveragePool": lambda x: functional.adaptive_avg_pool2d(x, 1),
        "Flatten": lambda x: x.flatten(1),
        "Gemm": lambda x, w, b, **_: functional.linear(x, w, b),
        "Relu": torch.relu_,
        "Add": torch.add,
    }
    nodes = [(node, {x.name: helper.get_attribute_value(x) for x in node.attribute}) for node in graph.node]

    def run(image):
        values = weights | {"input": image}
        for node, attributes in nodes:
            values[node.output[0]] = operators[node.op_type](*(values[name] for name in node.input), **attributes)
        return values["output"]

    return run


def _bert(graph, weights):
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in weights:
            layer = node.name.removesuffix("/MatMul").strip("/").replace("/", ".")
            weights[f"{layer}.weight"] = weights.pop(node.input[1]).T.contiguous()
    layers = sorted(name.removesuffix(".intermediate.dense.bias") for name in weights if "intermediate.dense.b" in name)

    def linear(x, name):
        return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x, name):
        scale, shift = weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"]
        return functional.layer_norm(x, scale.shape, scale, shift, _EPSILON)

    def run(ids, mask, types):
        x = functional.embedding(ids, weights["embeddings.word_embeddings.weight"])
        x = x + functional.embedding(types, weights["embeddings.token_type_embeddings.weight"])
        x = norm(x + weights["embeddings.position_embeddings.weight"][: ids.shape[1]], "embeddings")
        hidden = (1 - mask[:, None, None].to(x.dtype)) * torch.finfo(x.dtype).min
        for layer in layers:
            parts = (linear(x, f"{layer}.attention.self.{part}") for part in ("query", "key", "value"))
            heads = (part.unflatten(2, (_HEADS, -1)).transpose(1, 2) for part in parts)
            mixed = functional.scaled_dot_product_attention(*heads, attn_mask=hidden).transpose(1, 2).flatten(2)
            x = norm(x + linear(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
            wide = functional.gelu(linear(x, f"{layer}.intermediate.dense"))
            x = norm(x + linear(wide, f"{layer}.output.dense"), f"{layer}.output")
        return x

    return run
