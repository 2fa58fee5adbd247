"""Measures how the cost of a model, from its file to an exported library, grows with its nodes and with its weights.

python tests/benchmarks/import_scaling.py [LAYERSxWIDTH ...]
"""

import multiprocessing
import os
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import tilewright

MODELS = ["200x8", "2000x8", "20000x8", "10x512", "10x1620", "10x5120"]
"""Layers of two nodes each, and their width."""


def write(path, layers, width):
    nodes, weights = [], []
    for k in range(layers):
        nodes += [
            helper.make_node("MatMul", [f"x{k}", f"w{k}"], [f"p{k}"]),
            helper.make_node("Relu", [f"p{k}"], [f"x{k + 1}"]),
        ]
        weights.append(numpy_helper.from_array(np.full((width, width), k, np.float32), f"w{k}"))
    first, last = (helper.make_tensor_value_info(f"x{k}", TensorProto.FLOAT, [1, width]) for k in (0, layers))
    model = helper.make_model(helper.make_graph(nodes, "chain", [first], [last], weights))
    onnx.save(model, path, save_as_external_data=True)


def measure(path):
    """CPU seconds, workers and linker included, and how far this process's peak memory rose."""

    def usage():
        return sum(os.times()[:4]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    load, before = tilewright.load, usage()
    with load(path, threads=1, db=path.with_name("records.db")) as model:
        model.export(path.with_name("library"))
    return [now - then for now, then in zip(usage(), before, strict=True)]


def in_child(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        return child.submit(function, *arguments).result()


def main(models):
    print("| Nodes | Weights, MB | CPU seconds | Added memory, MB |\n|--:|--:|--:|--:|")
    for layers, width in (map(int, model.split("x")) for model in models):
        with tempfile.TemporaryDirectory() as folder:
            in_child(write, Path(folder, "model.onnx"), layers, width)  # a child inherits its parent's peak
            seconds, peak = in_child(measure, Path(folder, "model.onnx"))
        print(
            f"| {2 * layers:,} | {4 * layers * width**2 / 1e6:,.1f} | {seconds:.1f} | {peak / 1e6:,.0f} |", flush=True
        )


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
