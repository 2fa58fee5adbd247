"""The four MLPerf Tiny int8 models on emulated cores, against TFLite Micro with CMSIS-NN.

python -m tests.benchmarks.microcontrollers [--budget SECONDS] [--targets T...] [--models M...] [--keep DIR] [--qdq]

Each model is tuned and exported by the command line. The library is linked into a separate firmware, which runs the
eight inputs of the model's *.tflm.npz from flash. A budget of 0 takes no trial. It exits with 1 if a bar is missed.
With --qdq, each is its float file instead, quantised from those inputs. Its outputs must then be near ONNX Runtime's.
RAM leaves out the input, unless --pin puts it in the workspace. "Stated" is how far the manifest's whole RAM and flash
are from the firmware's.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from tests.conftest import SHARED
from tests.engine.graph.quantized import every_tensor
from tests.firmware import CORES, run_firmware
from tests.processes import TILEWRIGHT
from tilewright.importers.load import load_graph

MODELS = ("kws", "vww", "resnet", "ad")


def by_model(*figures):
    return dict(zip(MODELS, figures, strict=True))


# TFLite Micro 90b983c2 with CMSIS-NN 4ab83cc3 under QEMU: the best of its GCC 12 and clang 22 builds.
PEER_INSTRUCTIONS = {
    "cortex-m4": by_model(7_418_520, 23_429_845, 28_616_925, 573_209),
    "cortex-m55": by_model(1_724_072, 6_134_849, 4_512_542, 63_296),
}
PEER_CODE_BYTES = by_model(54_196, 54_196, 52_000, 27_660)
LEAST_LEAD = {"cortex-m4": by_model(1.25, 1.25, 1.25, 1.0), "cortex-m55": by_model(1.1, 1.1, 1.1, 1.0)}
MOST_RAM_BYTES = by_model(18_000, 52_000, 42_000, 4_000)
MOST_INSTRUCTIONS = {("cortex-m0plus", "kws"): 18_500_000, ("portable-c", "kws"): 11_000_000}
QDQ_STEPS = 25
"""A tenth of the outputs' range, as `check` allows."""

HEADINGS = (
    "Target",
    "Model",
    "Instructions",
    "Lead",
    "RAM",
    "of it, stack",
    "Code",
    "Weights",
    "Stated",
    "Equal",
    "Missed",
)


def tilewright(*arguments):
    done = subprocess.run([*TILEWRIGHT, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    sys.stderr.writelines(line for line in done.stderr.splitlines(keepends=True) if line.startswith("warning"))


def as_qdq(path, inputs, folder):
    """The float form of an int8 file, quantised with integer inputs and outputs; and ONNX Runtime's results."""
    (source,) = (graph := load_graph(path)).inputs
    real, model = graph.values[source].quantization, folder / "model.onnx"
    np.savez(folder / "samples.npz", (inputs.astype(np.float32) - real.zero_point) * np.float32(real.scale))
    given = ["--samples", folder / "samples.npz", "--target", "rv32imac", "--max-error", 10, "--output", model]
    tilewright("quantize", str(path).replace("_int8.tflite", "_float.tflite"), *given)
    written = onnx.load(model)
    (x,), (y,) = written.graph.input, written.graph.output
    return model, [every_tensor(written, {x.name: array}, [y.name])[y.name] for array in inputs]


def measure(target, name, budget, folder, qdq, level, pin):
    path = SHARED / "models" / f"mlperf_{name}_int8.tflite"
    known = np.load(path.with_suffix(".tflm.npz"))
    path, outputs = as_qdq(path, known["inputs"], folder) if qdq else (path, known["outputs"])
    options = [
        "--target",
        target,
        "--db",
        folder / "records.db",
        *["--pin", "inputs=workspace", "--pin", "outputs=workspace"] * pin,
    ]
    if budget:
        tilewright("tune", path, *options, "--device", "qemu", "--budget", budget)
    tilewright("export", path, *options, "--output", folder / "package", "--name", "model")
    result = run_firmware(target, folder / "package", [[x] for x in known["inputs"]], folder, flags=[f"-O{level}"])
    gaps = (x.ravel().astype(int) - y.ravel() for (x,), y in zip(result.outputs, outputs, strict=True))
    return result, [np.abs(gap).max() <= QDQ_STEPS * qdq for gap in gaps]


def row(target, name, result, equal):
    holds, lead = {"outputs": all(equal)}, ""
    if most := MOST_INSTRUCTIONS.get((target, name)):
        holds[f"{most:,} instructions"] = result.instructions <= most
    if target in PEER_INSTRUCTIONS:
        ratio = PEER_INSTRUCTIONS[target][name] / result.instructions
        lead = f"{ratio:.2f}×"
        holds |= {
            f"lead of {LEAST_LEAD[target][name]}×": ratio >= LEAST_LEAD[target][name],
            f"RAM of {MOST_RAM_BYTES[name]:,}": result.ram_bytes <= MOST_RAM_BYTES[name],
            f"code of {PEER_CODE_BYTES[name]:,}": result.code_bytes <= PEER_CODE_BYTES[name],
        }
    if not result.stated["flash"]["is_estimate"]:
        holds["RAM and flash as stated"] = max(map(abs, result.errors)) <= 0.02
    stated = ", ".join(f"{error:+.2%}" for error in result.errors)
    sizes = (f"{size:,}" for size in (result.ram_bytes, result.stack_bytes, result.code_bytes, result.weight_bytes))
    missed = "; ".join(bar for bar, held in holds.items() if not held)
    return target, name, f"{result.instructions:,}", lead, *sizes, stated, f"{sum(equal)} of {len(equal)}", missed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--budget", type=float, default=180)
    parser.add_argument("--targets", nargs="+", choices=CORES, default=["cortex-m4", "cortex-m55", "rv32imac"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument(
        "--keep", type=Path, help="keeps the records, packages and firmware here, and resumes from them"
    )
    parser.add_argument("-O", dest="level", default="2", help="GCC's, which matters to portable-c: -Os, say")
    parser.add_argument("--qdq", action="store_true")
    parser.add_argument("--pin", action="store_true")
    options, missed = parser.parse_args(), False
    print(f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")
    with tempfile.TemporaryDirectory() as temporary:
        for target in options.targets:
            for name in options.models:
                folder = (options.keep or Path(temporary)).resolve() / f"{target}-{name}"
                folder.mkdir(parents=True, exist_ok=True)
                cells = row(
                    target,
                    name,
                    *measure(target, name, options.budget, folder, options.qdq, options.level, options.pin),
                )
                missed |= bool(cells[-1])
                print(f"| {' | '.join(cells)} |", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
