"""Races `wasm32` exports against onnxruntime-web in Node, on one thread: python -m tests.benchmarks.web --help

Each runtime has its own process, with V8's usual settings, and they take short turns. A time includes the copies of
inputs and outputs. The peer is not among Tilewright's dependencies:

    npm install --prefix FOLDER onnxruntime-web
"""

import argparse
import base64
import contextlib
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import onnx
from tabulate import tabulate

from tests.benchmarks.models import FOLDER, model_file, model_inputs, shape_flags
from tests.benchmarks.race import OURS, error_between, lead, tilewright
from tests.conftest import SHARED
from tests.engine.back_ends.web.chromium import in_chromium
from tilewright.devices.cpu import cpu_identity

PEER = "onnxruntime-web"
RUNNER = Path(__file__).with_name("web_runner.mjs")
IN_A_PAGE = """
    import { load } from "./model.mjs";
    const model = await load(), given = await (await fetch("inputs.json")).json();
    const bytes = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer;
    const inputs = model.inputs.map(({ name, Type }) => new Type(bytes(given.find((x) => x.name === name).data)));
    const results = model.run(inputs);
    export default model.outputs.map(({ name }) => Array.from(results[name], Number));
"""


def race(places, model, inputs_file, turns):
    """What each runtime said first, and its time in each turn."""
    with contextlib.ExitStack() as stack:
        nodes, firsts = {}, {}
        for name, place in places.items():
            command = ["node", RUNNER, name, place, model, inputs_file]
            node = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            nodes[name], firsts[name] = stack.enter_context(node), json.loads(node.stdout.readline())
        times = {name: [] for name in nodes}
        for turn in range(turns):
            for name in list(nodes)[:: -1 if turn % 2 else 1]:
                print(file=nodes[name].stdin, flush=True)
                times[name].append(float(nodes[name].stdout.readline()))
    return firsts, times


def weight_bytes(path):
    """Of the constants that the file's nodes read."""
    graph = onnx.load(path).graph
    read = {name for node in graph.node for name in node.input}
    return sum(onnx.numpy_helper.to_array(x).nbytes for x in graph.initializer if x.name in read)


def contest(name, options, folder):
    """A row of the table, and the larger of the errors."""
    path, library = model_file(name, options.folder), folder / "library"
    inputs = model_inputs(path)
    common = [path, *shape_flags(inputs), "--target", "wasm32", "--db", options.db or folder / "records.db"]
    if options.budget:
        tilewright("tune", "--budget", options.budget, *common)
    tilewright("export", "--output", library, "--name", "model", *common)
    given = [
        {"name": key, "dtype": x.dtype.name, "shape": x.shape, "data": base64.b64encode(x.tobytes()).decode()}
        for key, x in inputs.items()
    ]
    (library / "inputs.json").write_text(json.dumps(given))
    places = {OURS: library / "model.mjs", PEER: options.peer.resolve() / "package.json"}
    firsts, times = race(places, path, library / "inputs.json", options.turns)
    found = [firsts[OURS]["outputs"], *([in_chromium(library, IN_A_PAGE)] if options.chromium else [])]
    errors = [error_between(outputs, firsts[PEER]["outputs"]) for outputs in found]
    beyond = sum((library / f"model.{suffix}").stat().st_size for suffix in ("wasm", "mjs")) - weight_bytes(path)
    row = [path.stem, *(f"{1e3 * statistics.median(x):.2f}" for x in times.values()), f"{lead(times, OURS, PEER):.2f}×"]
    row += [" / ".join(f"{1e3 * x['first']:.0f}" for x in firsts.values()), f"{beyond / 1000:.0f}"]
    return [*row, " / ".join(f"{error:.1e}" for error in errors)], max(errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    models = [str(SHARED / "models" / "ultraface_rfb_320.onnx"), "mobilenet_v2"]
    parser.add_argument("--peer", type=Path, required=True, metavar="FOLDER", help=f"where {PEER} is installed")
    parser.add_argument("--models", nargs="+", default=models, help="benchmark models by name, or ONNX files")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where the benchmark models are kept")
    parser.add_argument("--budget", type=float, default=60, help="seconds of tuning; 0 exports with no new trial")
    parser.add_argument("--db", type=Path, help="records to start from and add to; by default there are none")
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--tolerance", type=float, default=1e-4, help="against the peer, of the largest output")
    parser.add_argument("--chromium", action="store_true", help="also compare the outputs in Chromium")
    options, results = parser.parse_args(), []
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            results.append(contest(name, options, Path(folder)))
    heads = ["Model", "Tilewright ms", f"{PEER} ms", "Lead", "Load and first run ms", "kB beyond the weights", "Error"]
    node = subprocess.check_output(["node", "--version"], text=True).strip()
    print(f"{cpu_identity()}, Node {node}, budget {options.budget:g} s\n")
    print(tabulate([row for row, _ in results], heads, "github", disable_numparse=True))
    if wrong := [row[0] for row, error in results if not error <= options.tolerance]:
        raise SystemExit(f"the outputs of {', '.join(wrong)} disagree with the peer's")


if __name__ == "__main__":
    main()
