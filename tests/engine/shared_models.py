"""Runs the models in ../shared as libraries: untuned, after a short tune, and scheduled at random.

python -m tests.engine.shared_models [--budget SECONDS] [PATTERN]
"""

import argparse
import json
import random
import re
import sys
import tempfile
from pathlib import Path

import numpy as np

import tilewright
from tests.conftest import SHARED
from tests.engine.sampled import sampled_library
from tilewright.importers.load import declared_inputs, load_graph
from tilewright.records.database import Records
from tilewright_resources.loader import Library

FLOAT32_TOLERANCE = 1e-4
TOLERANCES = {"squeezenet_fp16": 1e-2}
"""Shares of an output's largest value."""
NOISE = 3e-7
"""The stored outputs come from a sigmoid that is this far off, which shows in an output whose every score is tiny."""
STEPS = {"mlperf_ad_int8": 2}
"""How far TFLite Micro itself is from LiteRT, whose outputs are stored."""


def model_files(folder):
    return sorted(path for path in folder.iterdir() if path.suffix in (".onnx", ".tflite"))


def arrays(path, kind):
    with np.load(path.with_suffix(f".{kind}.npz")) as stored:
        return [stored[name] for name in stored.files]


def shapes_of(path):
    return {item.name: array.shape for item, array in zip(declared_inputs(path), arrays(path, "in"), strict=True)}


def tolerance_of(path):
    if path.parent.name in ("faults", "sized", "decoders"):
        return json.loads(path.with_name("manifest.json").read_text())[path.name]["tolerance"]
    return TOLERANCES.get(path.stem, FLOAT32_TOLERANCE)


def check(path, model):
    """Asserts that a loaded model gives the stored outputs, and returns the largest relative difference."""
    worst = 0.0
    for actual, expected in zip(model.run_list(arrays(path, "in")), arrays(path, "out"), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind != "f":
            np.testing.assert_allclose(actual, expected.astype(float), 0, STEPS.get(path.stem, 0))
            continue
        finite, actual, expected = np.isfinite(expected), actual.astype(float), expected.astype(float)
        largest = np.abs(expected[finite]).max(initial=0)
        tolerance = tolerance_of(path)
        largest = max(largest, NOISE / (tolerance or 1))
        np.testing.assert_allclose(actual, expected, 0, tolerance * largest)
        worst = max(worst, np.abs(actual[finite] - expected[finite]).max(initial=0) / largest)
    if path.with_suffix(".tflm.npz").exists():
        for given, expected in zip(*arrays(path, "tflm"), strict=True):
            np.testing.assert_array_equal(model.run_list([given])[0].ravel(), expected)
    return worst


def check_export(path, model, folder):
    model.export(folder)
    with Library(folder) as library:
        return check(path, library.model())


def check_sampled(path):
    with sampled_library(load_graph(path, shapes_of(path)), random.Random(path.name)) as library:
        return check(path, library.model())


def trials_in(db):
    with Records(db) as records:
        return records.count()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--budget", type=float, default=10, help="seconds of tuning for each model")
    parser.add_argument("pattern", nargs="?", default="")
    options, failures = parser.parse_args(), 0
    paths = [path for name in ("models", "edge", "faults", "sized") for path in model_files(SHARED / name)]
    for path in (path for path in paths if re.search(options.pattern, path.as_posix())):
        with (
            tempfile.TemporaryDirectory() as name,
            tilewright.load(path, shapes=shapes_of(path), db=Path(name, "db")) as model,
        ):
            try:
                untuned = check_export(path, model, Path(name, "untuned"))
                model.tune(options.budget)
                tuned = check_export(path, model, Path(name, "tuned"))
                print(
                    f"{path.name}: differs by {untuned:.1e} untuned, {tuned:.1e} after {trials_in(Path(name, 'db'))} "
                    f"trials, and {check_sampled(path):.1e} at random",
                    flush=True,
                )
            except AssertionError as error:
                failures += 1
                print(f"{path.name}: WRONG {error}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
