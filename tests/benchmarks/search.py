"""Measures the search itself: python -m tests.benchmarks.search --help

policies  tunes with evolutionary search and with random choice on one budget, and races the results
run       tunes with the command line: candidates a minute, time to the first trial, peak memory, budget kept
depth     gives each of the heaviest kernels the whole budget, and sets its best so far beside its roofline
edit      times hand edits of the heaviest kernel, at rest and during a run
"""

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
from tabulate import tabulate

from tests.benchmarks.models import FOLDER, model_file, model_inputs, shape_flags
from tests.benchmarks.race import OURS, lead, race
from tests.benchmarks.random_search import at_random
from tests.engine.sampled import contents_of
from tilewright.build.package import export_package
from tilewright.devices.cpu import cpu_identity
from tilewright.importers.load import load_graph
from tilewright.measure.runner import Runner
from tilewright.measure.subjects import subjects
from tilewright.memory.program import LoweredModel
from tilewright.planning.building import build_checked
from tilewright.planning.context import Context
from tilewright.planning.picks import assemble
from tilewright.planning.space import Space
from tilewright.records.database import Records
from tilewright.schedule import Schedule
from tilewright.targets.profiles import load_target
from tilewright.tuning import hand_edits, roofline
from tilewright.tuning.events import Improved
from tilewright.tuning.rounds import Options
from tilewright.tuning.run import Tuning
from tilewright.workers.pool import Workers

DEPTHS = (1, 10, 30, 100, 300, 1000)


@contextlib.contextmanager
def fresh_context(threads):
    with tempfile.TemporaryDirectory() as folder, Records(Path(folder, "records.db")) as records, Workers() as workers:
        yield Context(workers, records, load_target("host"), threads)


def graph_of(path):
    return load_graph(path, shapes={name: array.shape for name, array in model_inputs(path).items()})


def policies(path, threads, options):
    """Both policies start from the analytic model's first schedules, and draw from the same space."""
    graph, sources, trials = graph_of(path), {}, {"untuned": 0}
    with tempfile.TemporaryDirectory() as folder:
        for policy in ("untuned", "random", "evolution"):
            with fresh_context(threads) as context:
                if policy != "untuned":
                    baseline = at_random if policy == "random" else None
                    *_, finished = Tuning(context, graph, Options(options.budget, baseline=baseline, seed=0)).events()
                    trials[policy] = finished.trials
                plan = assemble(context, graph)
                model = LoweredModel("model", plan.kernels, {k.workload: k for k, _ in build_checked(context, plan)})
                export_package(contents_of([model], context.target, threads), Path(folder, policy), "model")
            sources[policy] = (OURS, Path(folder, policy))
        _, times = race(sources, model_inputs(path), threads, 21)
    row = {f"{name} ms (trials)": f"{1e3 * statistics.median(times[name]):.2f} ({trials[name]})" for name in times}
    yield row | {f"Evolution over {name}": f"{lead(times, 'evolution', name):.3f}×" for name in ("random", "untuned")}


def run(path, threads, options):
    with tempfile.TemporaryDirectory() as folder:
        command = ["tune", path, *shape_flags(model_inputs(path)), "--threads", threads, "--budget", options.budget]
        command += ["--db", Path(folder, "records.db"), "--export", Path(folder, "library")]
        started, peak = time.time(), 0
        process = psutil.Popen([sys.executable, "-m", "tilewright_app", *map(str, command)], stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            time.sleep(0.1)
        took = time.time() - started
        if process.returncode:
            raise SystemExit(f"tuning {path} failed")
        with Records(Path(folder, "records.db")) as records:
            trials = list(records.trials())
    distinct = {(trial.workload, trial.details.get("code")) for trial in trials if trial.status == "ok"}
    yield {
        "Command s": f"{took:.1f}",
        "First trial s": f"{trials[0].created - started:.1f}",
        "Distinct timed": len(distinct),
        "A minute": f"{60 * len(distinct) / took:.0f}",
        "Failed": sum(trial.status != "ok" for trial in trials),
        "Peak GB": f"{peak / 1e9:.2f}",
    }


def depth(path, threads, options):
    graph = graph_of(path)
    with fresh_context(threads) as context:
        plan, slot = assemble(context, graph), context.slots()[0]
        calls, known = Counter(kernel.workload for kernel in plan.kernels.kernels), subjects(plan.kernels)
        for workload in sorted(calls, key=lambda w: -calls[w] * plan.picks[w].predicted)[: options.kernels]:
            wanted = Options(options.budget, only=frozenset([workload.hash]), patient=True)
            *_, finished = Tuning(context, graph, wanted).events()
            trials = [t for t in context.records.trials() if t.workload.form == workload.form and t.status == "ok"]
            # Times of different minutes cannot be compared, so the bests are timed again, in turns.
            bests = [min(trials[:count], key=lambda trial: trial.seconds) for count in (*DEPTHS, len(trials))]
            runner = Runner(slot, context.setup, known[workload])
            loaded = {trial.id: runner.load_incumbent(Schedule.from_json(trial.schedule)) for trial in bests}
            with slot.timing():
                turns = [{number: runner.time(x, 60) for number, x in loaded.items()} for _ in range(15)]
            flops = roofline.least_flops(workload, context.target, [bests[-1].schedule["variant"]])
            peaks = context.peaks(slot, again=True)
            floor = roofline.floor(workload, flops, known[workload].footprint, peaks, context.target, threads)
            shares = [f"{floor / min(turn[trial.id] for turn in turns):.0%}" for trial in bests]
            yield {
                "Kernel": known[workload].label,
                **dict(zip([*(f"After {count}" for count in DEPTHS), "At the end"], shares, strict=True)),
                "Trials": len(trials),
                "Ended by": finished.reason,
            }


def edit(path, threads, options):
    graph = graph_of(path)
    with fresh_context(threads) as context:
        workload = max(assemble(context, graph).picks, key=lambda workload: workload.dag.flops)
        space, rng = Space(workload, context.target, threads), random.Random(0)

        def edits(count):
            waits = []
            for schedule in [space.mutate(space.first(), rng).schedule for _ in range(count)]:
                start = time.monotonic()
                hand_edits.measure(context, graph, workload, schedule)
                waits.append(time.monotonic() - start)
                time.sleep(0.5)
            return f"{statistics.median(waits):.2f} / {max(waits):.2f}"

        row = {"First edit s": edits(1).split()[0], "At rest, median / most s": edits(10)}
        tuning, searching = Tuning(context, graph, Options(3600)), threading.Event()
        listener = threading.Thread(target=lambda: [searching.set() for e in tuning.events() if type(e) is Improved])
        listener.start()
        searching.wait(600)
        row["In a run, median / most s"] = edits(20)
        tuning.stop()
        listener.join()
    yield row


def main():
    benchmarks = {function.__name__: function for function in (policies, run, depth, edit)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--models", nargs="+", default=["resnet18"], help="benchmark models by name, or ONNX files")
    parser.add_argument("--folder", type=Path, default=FOLDER, help="where the benchmark models are kept")
    parser.add_argument("--threads", nargs="+", type=int, default=[1])
    parser.add_argument("--budget", type=float, default=60)
    parser.add_argument("--kernels", type=int, default=2, help="how many of each model's, for depth")
    options = parser.parse_args()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    rows = []
    for path in (model_file(name, options.folder) for name in options.models):
        for threads in options.threads:
            for row in benchmarks[options.benchmark](path, threads, options):
                rows.append({"Model": path.stem, "Threads": threads} | row)
                print(rows[-1], file=sys.stderr)
    print(f"{cpu_identity()}, budget {options.budget:g} s\n\n{tabulate(rows, 'keys', 'github', disable_numparse=True)}")


if __name__ == "__main__":
    main()
