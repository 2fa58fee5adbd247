"""Races one library for a range of sizes, at each of several: python -m tests.benchmarks.ranges --help

The method is that of `tests.benchmarks.race`. OpenVINO races twice: with the shapes left open, as a user with a range
would run it, and compiled anew for each size.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
from tabulate import tabulate

from tests.benchmarks.models import model_file, model_inputs, shape_flags
from tests.benchmarks.race import OURS, error_between, lead, race, tilewright

ONE_SIZE = "one size"
SENTENCES = ["1x8", "1x13", "1x17", "1x31", "1x65", "1x128", "1x251", "1x512", "3x23", "8x9", "8x61"]


def inputs_at(path, size):
    """`size` is the shape of every input."""
    shape = tuple(map(int, size.split("x")))
    return {name: np.resize(array, shape) for name, array in model_inputs(path, max(shape)).items()}


def library(path, flags, budget, threads, folder):
    if not folder.exists():
        command = ["tune", "--budget", budget, "--export"] if budget else ["export", "--output"]
        tilewright(*command, folder, path, *flags, "--threads", threads, "--db", folder.with_suffix(".db"))
    return OURS, folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="minilm", help="a benchmark model by name, or an ONNX file")
    parser.add_argument("--shape", default="input_ids=1..8x1..512")
    parser.add_argument("--sizes", nargs="+", default=SENTENCES, help="each is the shape of every input")
    parser.add_argument("--fixed", nargs="*", default=["1x17", "1x128"], help="sizes that get a library of their own")
    parser.add_argument("--budget", type=float, default=180, help="seconds of tuning for the range; 0 for none")
    parser.add_argument("--fixed-budget", type=float, default=60, help="and for each library of one size")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--peers", nargs="+", default=["onnxruntime", "openvino-open", "openvino"])
    parser.add_argument("--keep", type=Path, help="a folder for the libraries, in which those that exist are reused")
    options = parser.parse_args()
    path, threads, rows = model_file(options.model), options.threads, []
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch)).mkdir(exist_ok=True)
        ours = library(path, ["--shape", options.shape], options.budget, threads, folder / "range")
        for size in options.sizes:
            inputs, sources = inputs_at(path, size), {OURS: ours, **{peer: (peer, path) for peer in options.peers}}
            if size in options.fixed:
                sources[ONE_SIZE] = library(path, shape_flags(inputs), options.fixed_budget, threads, folder / size)
            outputs, times = race(sources, inputs, threads, options.turns)
            leads = [f"{lead(times, OURS, x):.2f}×" if x in times else "" for x in (*options.peers, ONE_SIZE)]
            error = error_between(outputs[OURS], outputs[options.peers[0]])
            rows.append([size, f"{1e3 * statistics.median(times[OURS]):.2f}", *leads, f"{error:.1e}"])
        largest = max(file.stat().st_size for file in ours[1].iterdir())
    print(tabulate(rows, ["Size", "ms", *options.peers, ONE_SIZE, "Error"], "github", disable_numparse=True))
    print(f"The library is {largest / path.stat().st_size:.3f} times the size of the file.")


if __name__ == "__main__":
    main()
