"""Building and running C programs as a user of an export would."""

import io
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.processes import PATIENCE
from tests.systems import require_linux

PROGRAMS = Path(__file__).with_name("programs")
ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu")
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def attempt(program, *arguments, **options):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    return subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, timeout=PATIENCE, **options)


def run(program, *arguments, **options):
    """Its output, if it succeeds."""
    result = attempt(program, *arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(source, output, *libraries, flags=(), compiler="cc"):
    """A program that is linked with these files of packages."""
    require_linux("links as Linux does")
    paths = [flag for library in libraries for flag in ("-I", library.parent, f"-Wl,-rpath,{library.parent}")]
    run(compiler, *STRICT, *flags, source, *libraries, *paths, "-pthread", "-lm", "-o", output)
    return output


def run_fenced(package, inputs, shapes=None):
    """The first model's outputs, with pools of exactly the stated size that start as NaNs. See programs/fenced.c."""
    manifest = json.loads((package / "manifest.json").read_bytes())
    model, program = manifest["models"][0], build(PROGRAMS / "fenced.c", package.with_name("fenced"), flags=["-O1"])
    shapes = shapes or [tensor["shape"] for tensor in model["outputs"]]
    outputs = [np.empty(shape, tensor["dtype"]) for shape, tensor in zip(shapes, model["outputs"], strict=True)]
    words = [package / manifest["library"], f"{model['name']}_reset", f"{model['name']}_run"]
    words += [f"{kind}{array.nbytes}" for kind, arrays in (("i", inputs), ("o", outputs)) for array in arrays]
    words += [f"p{pool['bytes']}" for pool in manifest["pools"]]
    given = b"".join(array.tobytes() for array in inputs)
    printed = subprocess.run(
        [program, *words], input=given, stdout=subprocess.PIPE, timeout=PATIENCE, check=True
    ).stdout
    assert printed[: len(printed) // 2] == printed[len(printed) // 2 :]
    stream = io.BytesIO(printed)
    return [np.frombuffer(stream.read(array.nbytes), array.dtype).reshape(array.shape) for array in outputs]
