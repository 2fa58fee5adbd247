"""Small float models with the faults of trained ones, and the oracle: ONNX Runtime with its optimisations off."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper

from tilewright.importers.onnx.file import ModelFile
from tilewright.importers.onnx.reader import onnx_inputs
from tilewright.quantizing.preparing import self_contained
from tilewright.quantizing.quantizer import Quantizer, Timing
from tilewright.quantizing.samples import Samples
from tilewright.targets import load_target
from tilewright_resources.examples.network import Network

VNNI_LIKE, AVX2, NO_FPU = "aarch64-linux-dotprod", "x86-64-v3", "rv32imac"


def silent(*_):
    pass


def timer(costs):
    """A layer takes its cost, by default 1, in int8; twice that in 16 bits, and four times in float."""

    def timing(model, _):
        makers = {node.output[0]: node for node in model.graph.node}
        stored = {tensor.name: tensor.data_type for tensor in model.graph.initializer}

        def factor(node):
            if (maker := makers.get(node.input[0])) is None or maker.op_type != "DequantizeLinear":
                return 4
            return 2 if stored[maker.input[2]] == onnx.TensorProto.INT16 else 1

        layers = (node for node in model.graph.node if node.op_type in ("Conv", "Gemm", "MatMul"))
        times = {node.name: costs.get(node.name, 1) * factor(node) for node in layers}
        return Timing(sum(times.values()), times, "cycles", False, 1e10)

    return timing


def quantizer(model, samples, target=VNNI_LIKE, costs=None, report=silent):
    model = self_contained(file := model if isinstance(model, ModelFile) else ModelFile(model))
    return Quantizer(model, {}, Samples(samples, onnx_inputs(file)), load_target(target), timer(costs or {}), report)


def quantized(model, samples, target=VNNI_LIKE, max_error=None, pins=None, costs=None):
    result, made = quantizer(model, samples, target, costs).choose(max_error, pins or {}, silent)
    onnx.checker.check_model(made, full_check=True)
    assert {x.domain for x in made.graph.node} == {""}
    return result, made


def outputs(model, samples, ports=(), *, optimised=False):
    """Each output over all samples, as real numbers."""
    options, ports = onnxruntime.SessionOptions(), {port.name: port for port in ports}
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)

    def stored(name, x):
        if (port := ports.get(name)) is None:
            return x
        limits = np.iinfo(port.dtype)
        return np.clip(np.rint(x / port.scale) + port.zero_point, limits.min, limits.max).astype(port.dtype)

    rows = [session.run(None, {name: stored(name, x) for name, x in sample.items()}) for sample in samples]
    found = {
        x.name: np.concatenate([np.float64(row[k]).ravel() for row in rows]) for k, x in enumerate(model.graph.output)
    }
    return {name: (x - ports[name].zero_point) * ports[name].scale if name in ports else x for name, x in found.items()}


def error(made, model, samples, ports=(), **options):
    found, exact = outputs(made, samples, ports, **options), outputs(model, samples)
    return max(np.linalg.norm(found[name] - x) / np.linalg.norm(x) for name, x in exact.items())


def stored_arrays(model, dtype):
    arrays = map(numpy_helper.to_array, model.graph.initializer)
    return [array for array in arrays if array.dtype == dtype and array.any()]


def pictures(count, seed=0, size=12):
    """Smooth, as photographs are, and of differing contrast."""
    random = np.random.default_rng(seed)
    noise = random.normal(size=(count, 1, 3, size, size)).cumsum(3).cumsum(4) / size
    return [{"x": np.float32(x * random.uniform(0.5, 1.5))} for x in noise]


def rows(count, width=32, seed=0):
    return [{"x": x} for x in np.float32(np.random.default_rng(seed).normal(size=(count, 4, width)))]


def residual_cnn():
    net = Network("residual")
    x = net.node("Relu", net.conv(net.input("x", (1, 3, 12, 12)), (3, 16), 3))
    x = net.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    for _ in range(2):
        y = net.conv(net.node("Relu", net.conv(x, (16, 16), 3)), (16, 16), 1)
        x = net.node("Relu", net.node("Add", y, net.conv(x, (16, 16), 1) if _ else x))
    return net.classifier(x, 16, 10)


def mobile_cnn():
    """Batch normalisation has left the depthwise layer's channels hundreds of times apart, as it does in MobileNets."""
    net, random = Network("mobile"), np.random.default_rng(0)
    x, gains = net.input("x", (1, 3, 12, 12)), np.exp(random.uniform(-3, 3, (32, 1, 1, 1)))
    x = net.node("Conv", x, net.constant(random.normal(size=(32, 3, 1, 1)) * gains))
    x = net.node("Mul", x, net.node("HardSigmoid", x, alpha=1 / 6))
    x = net.node("Conv", x, net.constant(random.normal(size=(32, 1, 3, 3)) / gains), group=32, pads=[1] * 4)
    net.conv(net.node("Relu", x), (32, 8), 1)
    return net.finish("y", (1, 8, 12, 12))


def encoder():
    """A transformer's block, whose normalisation blows up two channels that its weights then all but ignore."""
    net, gains = Network("encoder"), np.where(np.arange(32) % 16 == 3, 60, 1)
    ids = net.input("ids", ("batch", "sequence"), onnx.TensorProto.INT64)
    x = net.node("Gather", net.weights((200, 32), 1), ids)
    normal, random = net.node("LayerNormalization", x, net.constant(gains)), np.random.default_rng(0)
    q, k, v = (
        net.node("MatMul", normal, net.constant(random.normal(size=(32, 32)) / 6 / gains[:, None])) for _ in "qkv"
    )
    scores = net.node("MatMul", net.node("Mul", q, net.constant(0.2)), net.node("Transpose", k, perm=[0, 2, 1]))
    net.dense(net.node("Add", net.node("MatMul", net.node("Softmax", scores), v), v), 32, 32)
    return net.finish("y", ("batch", "sequence", 32))


def sentences(count, seed=0):
    random = np.random.default_rng(seed)
    return [{"ids": random.integers(0, 200, (1, random.integers(3, 20)))} for _ in range(count)]


def fragile():
    """The middle layer takes the small differences of large inputs. 8-bit activations lose them, and 16 do not."""
    net, eye = Network("fragile"), np.eye(32)
    x = net.node("Tanh", net.dense(net.input("x", (4, 32)), 32, 32))
    common = net.node("Mul", net.node("ReduceSum", x, net.constant([1], np.int64)), net.constant(10))
    x = net.node("MatMul", net.node("Add", x, common), net.constant(eye - np.roll(eye, 1, 0)))
    net.dense(net.node("Tanh", x), 32, 16)
    model = net.finish("y", (4, 16))
    return model, [node.name for node in model.graph.node if node.op_type == "MatMul"]


def parsed(graph, opset=18, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> model {graph}')
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    return model


def matrix(*shape, seed=0):
    return np.float32(np.random.default_rng(seed).normal(size=shape) / np.sqrt(shape[0]))
