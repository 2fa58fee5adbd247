"""Races exported libraries against ONNX Runtime, OpenVINO and ncnn: python -m tests.benchmarks.race --help

Each runtime has its own process, and they take short turns, so that all meet the same noise. A ratio is the median
over the turns of the peer's time over Tilewright's. The peers are not among Tilewright's dependencies:

    uv pip install --no-deps openvino ncnn
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from tabulate import tabulate

from tests.benchmarks.architectures import FAMILIES
from tests.benchmarks.avx2_only import keep_to_avx2
from tests.benchmarks.models import FOLDER, shape_flags
from tests.benchmarks.peers import RUNTIMES
from tests.benchmarks.wider import WIDER, entered

OURS, UNTUNED, OTHER, OTHER_UNTUNED = "tilewright", "untuned", "other checkout", "other, untuned"
PEERS = {"float32": ["onnxruntime", "openvino", "ncnn"], "bf16": ["onnxruntime", "openvino-bf16"]}
PEERS["int8"] = ["onnxruntime", "openvino"]
TOLERANCES = {"float32": 1e-4, "bf16": 0.05, "int8": 0.1}
TURN_SECONDS = 0.25
SETTLING_SECONDS = 0.1
"""An idle thread pool spins for a while before it sleeps."""


def serve(runtime, source, inputs, threads, avx2_only, pipe):
    """Sends the outputs, and then the median time of one turn whenever it is asked."""
    try:
        if avx2_only and runtime != OURS:
            keep_to_avx2()
        run = RUNTIMES[runtime](source, inputs, threads)
        pipe.send([np.array(output) for output in run()])
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")
        return
    while pipe.recv():
        run()
        times, end = [], time.perf_counter() + TURN_SECONDS
        while len(times) < 3 or time.perf_counter() < end:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        pipe.send(statistics.median(times))


@contextlib.contextmanager
def contestant(runtime, source, inputs, threads, avx2_only):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    arguments = (runtime, str(source), inputs, threads, avx2_only, theirs)
    process = context.Process(target=serve, args=arguments, daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def error_between(outputs, expected, least_scale=1e-30):
    """The largest difference, as a share of the largest output."""
    pairs = [(np.float64(a).ravel(), np.float64(b).ravel()) for a, b in zip(outputs, expected, strict=True)]
    return max(float(np.abs(a - b).max() / max(np.abs(b).max(), least_scale)) for a, b in pairs)


def race(sources, inputs, threads, turns, *, avx2_only=False):
    """Each runtime's outputs, and its time in each turn. A peer that cannot run the model is left out."""
    with contextlib.ExitStack() as stack:
        pipes, outputs = {}, {}
        for name, (runtime, source) in sources.items():
            pipe = stack.enter_context(contestant(runtime, source, inputs, threads, avx2_only))
            if isinstance(reply := pipe.recv(), list):
                pipes[name], outputs[name] = pipe, reply
            elif runtime == OURS:
                raise SystemExit(f"the exported library failed: {reply}")
            else:
                print(f"{name} is left out: {reply[:200]}", file=sys.stderr)
        times, names = {name: [] for name in pipes}, list(pipes)
        for turn in range(turns):
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                time.sleep(SETTLING_SECONDS if threads > 1 else 0)
                pipes[name].send(True)
                times[name].append(pipes[name].recv())
    return outputs, times


def lead(times, ours, theirs):
    return statistics.median(b / a for a, b in zip(times[ours], times[theirs], strict=True))


def tilewright(*arguments, checkout=None):
    """Runs a command, from this checkout unless given another, and returns how long it took.

    Another's folder `site-packages` may hold the dependencies of which it needs other versions.
    """
    roots = [str(checkout / root) for root in ("engine", "app", "resources", "site-packages")] if checkout else []
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(roots)} if roots else None
    command, start = [sys.executable, "-m", "tilewright_app", *map(str, arguments)], time.monotonic()
    subprocess.run(command, check=True, stdout=sys.stderr, env=environment)
    return time.monotonic() - start


def export(path, inputs, threads, options, folder, checkout=None, flags=()):
    common = [path, *shape_flags(inputs), *flags, "--threads", threads, "--target", options.target]
    common += ["--precision", options.precision, "--db", (None if checkout else options.db) or folder / "records.db"]
    command = ["tune", "--budget", options.budget, "--export"] if options.budget else ["export", "--output"]
    return tilewright(*command, folder / "library", *common, checkout=checkout)


def seconds_at_peak(path, inputs, threads, target):
    """How long the model's arithmetic takes at the measured FMA peak, with direct convolutions."""
    from tilewright.devices.cpu import LocalCpu
    from tilewright.importers.load import load_graph
    from tilewright.measure import jobs
    from tilewright.targets.profiles import load_target
    from tilewright.workers.pool import Workers

    graph = load_graph(path, shapes={name: array.shape for name, array in inputs.items()})
    with Workers() as workers, (slot := workers.slots(threads)[0]).timing():
        peaks = slot.call(jobs.peaks, jobs.Setup(LocalCpu(), load_target(target), threads), timeout=120)
    return sum(node.dag.flops for node in graph.nodes) / peaks.flops


def libraries(path, inputs, entrant, threads, options, folder):
    """Ours, tuned and untuned, and the other checkout's where it can compile the model. And how long ours took."""
    untuned = argparse.Namespace(**vars(options) | {"budget": 0, "db": None})
    wanted = {OURS: (options, None)} | ({UNTUNED: (untuned, None)} if options.budget or options.db else {})
    if checkout := options.against and options.against.resolve():
        wanted |= {OTHER: (options, checkout)} if options.budget and not options.against_untuned else {}
        wanted |= {OTHER_UNTUNED: (untuned, checkout)}
    found, took = {}, {}
    for name, (own, checkout) in wanted.items():
        try:
            took[name] = export(path, inputs, threads, own, folder / name, checkout, entrant.flags)
            found[name] = folder / name / "library"
        except subprocess.CalledProcessError:
            if not checkout:
                raise
            print(f"{name} is left out: it does not compile this model", file=sys.stderr)
    return found, took[OURS]


def contest(name, threads, options):
    path, inputs, entrant = entered(name, options.folder, options.tokens)
    with tempfile.TemporaryDirectory() as folder:
        built, took = libraries(path, inputs, entrant, threads, options, Path(folder))
        sources = {name: (OURS, library) for name, library in built.items()} | {x: (x, path) for x in options.peers}
        outputs, times = race(sources, inputs, threads, options.turns, avx2_only=options.target == "x86-64-v3")
        library = built[OURS] / json.loads((built[OURS] / "manifest.json").read_bytes())["library"]
        size = library.stat().st_size / path.stat().st_size
    others, peers = [name for name in times if name != OURS], [peer for peer in options.peers if peer in times]
    medians = {runtime: statistics.median(turns) for runtime, turns in times.items()}
    tolerance = max(0.1 if "int8" in path.stem else TOLERANCES[options.precision], entrant.tolerance)
    is_fixed = "--max-size" not in entrant.flags  # Otherwise its arithmetic depends on the data.
    peak = seconds_at_peak(path, inputs, threads, options.target) if is_fixed else None
    return {
        "model": path.stem,
        "threads": threads,
        "budget": options.budget,
        "command_seconds": took,
        "seconds": medians,
        "leads": {name: lead(times, OURS, name) for name in others},
        "precision": options.precision,
        "error": error_between(outputs[OURS], outputs[peers[0]], entrant.least_scale) if peers else None,
        "peer_errors": {peer: error_between(outputs[peer], outputs[peers[0]]) for peer in peers[1:]},
        "tolerance": options.tolerance or tolerance,
        "share_of_peak": peak and peak / medians[OURS],
        "library_over_file": size,
    }


def table(results, peers):
    def peer_cell(result, peer):
        if peer not in result["leads"]:
            return ""
        error = f", error {result['peer_errors'][peer]:.1e}" if "bf16" in peer and peer in result["peer_errors"] else ""
        return f"{1e3 * result['seconds'][peer]:.2f} ({result['leads'][peer]:.2f}×{error})"

    others = [x for x in (UNTUNED, *peers, OTHER, OTHER_UNTUNED) if any(x in result["leads"] for result in results)]
    rows = [
        [
            result["model"],
            result["threads"],
            f"{1e3 * result['seconds'][OURS]:.2f}",
            *(peer_cell(result, name) for name in others),
            f"{min(leads):.2f}×" if (leads := [x for peer, x in result["leads"].items() if peer in peers]) else "",
            f"{result['share_of_peak']:.0%}" if result["share_of_peak"] else "",
            f"{result['library_over_file']:.2f}",
            "" if result["error"] is None else f"{result['error']:.1e}",
            f"{result['command_seconds']:.0f}",
        ]
        for result in results
    ]
    heads = ["Model", "Threads", "Tilewright ms", *(f"{name} ms" for name in others), "Over the fastest"]
    return tabulate(
        rows, [*heads, "Of FMA peak", "Library ÷ file", "Error", "Command s"], "github", disable_numparse=True
    )


def means(results):
    """The geometric mean of our lead over each other library of Tilewright's."""
    for name in (UNTUNED, OTHER, OTHER_UNTUNED):
        if leads := [result["leads"][name] for result in results if name in result["leads"]]:
            yield f"Over {name}: {statistics.geometric_mean(leads):.3f}× in geometric mean of {len(leads)} rows"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    models = ["resnet18", "resnet50", "mobilenet_v2", "minilm"]
    parser.add_argument("--models", nargs="+", default=models, help="benchmark models by name, or ONNX files")
    parser.add_argument("--wider", action="store_const", dest="models", const=list(WIDER), help=", ".join(WIDER))
    parser.add_argument("--families", action="store_const", dest="models", const=[*FAMILIES], help=", ".join(FAMILIES))
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where the benchmark models are kept")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--budget", type=float, default=180, help="seconds of tuning; 0 exports with no new trial")
    parser.add_argument("--peers", nargs="*", choices=list(RUNTIMES)[1:], help="errors are against the first")
    parser.add_argument("--against", type=Path, help="another checkout, such as a release, whose library also races")
    parser.add_argument("--against-untuned", action="store_true", help="do not also tune the other checkout's")
    parser.add_argument("--precision", default="float32", choices=list(PEERS))
    parser.add_argument("--db", type=Path, help="records to start from and add to; by default there are none")
    parser.add_argument("--target", default="host", help="with x86-64-v3, the peers too are kept to AVX2")
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--tokens", type=int, default=128, help="the size of dynamic dimensions after the first")
    parser.add_argument("--tolerance", type=float, help="against the first peer; by default the precision's")
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    options.peers = PEERS[options.precision] if options.peers is None else options.peers
    os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENBLAS_NUM_THREADS="1")

    from tilewright.devices.cpu import cpu_identity

    results = []
    for name in options.models:
        for threads in options.threads:
            results.append(contest(name, threads, options))
            print(table(results[-1:], options.peers), file=sys.stderr)
            if options.json:
                options.json.write_text(json.dumps({"cpu": cpu_identity(), "results": results}, indent=1))
    print(
        f"{cpu_identity()}, budget {options.budget:g} s\n\n{table(results, options.peers)}\n", *means(results), sep="\n"
    )
    if wrong := [r["model"] for r in results if r["error"] is not None and not r["error"] <= r["tolerance"]]:
        raise SystemExit(f"the outputs of {', '.join(wrong)} disagree with the first peer's")


if __name__ == "__main__":
    main()
