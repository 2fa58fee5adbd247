"""Measures how reading a model grows with its nodes and with its weights, each in a fresh process.

python tests/benchmarks/import_scaling.py
"""

import multiprocessing
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tilewright.importers.load import load_graph

MODELS = [(500, 4), (5_000, 4), (50_000, 4), (10, 512), (10, 1620), (10, 5120)]
"""Layers of two nodes each, and their width."""


def write(path, layers, width):
    nodes, weights = [], []
    for k in range(layers):
        nodes += [
            helper.make_node("MatMul", [f"x{k}", f"w{k}"], [f"p{k}"]),
            helper.make_node("Relu", [f"p{k}"], [f"x{k + 1}"]),
        ]
        weights.append(numpy_helper.from_array(np.ones((width, width), np.float32), f"w{k}"))
    first, last = (helper.make_tensor_value_info(f"x{k}", TensorProto.FLOAT, [1, width]) for k in (0, layers))
    model = helper.make_model(helper.make_graph(nodes, "chain", [first], [last], weights))
    onnx.save(model, path, save_as_external_data=True)


def measure(path):
    """CPU seconds, then the peak of Python's and NumPy's memory in a second reading."""
    start = time.process_time()
    load_graph(path)
    seconds = time.process_time() - start
    tracemalloc.start()
    load_graph(path)
    return seconds, tracemalloc.get_traced_memory()[1]


def main():
    print("| Nodes | Weights, MB | CPU seconds | Peak memory, MB |\n|--:|--:|--:|--:|")
    for layers, width in MODELS:
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child,
        ):
            write(Path(folder) / "model.onnx", layers, width)
            seconds, peak = child.submit(measure, Path(folder) / "model.onnx").result()
        print(
            f"| {2 * layers:,} | {4 * layers * width**2 / 1e6:,.1f} | {seconds:.2f} | {peak / 1e6:,.0f} |", flush=True
        )


if __name__ == "__main__":
    main()
