"""`tilewright tune`."""

import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import click

from tilewright.api.figures import ModelFigures
from tilewright.api.library_process import why_not_here
from tilewright.api.model import export_models, function_names, hold_pins, require_exportable
from tilewright.api.precision import measuring_seconds
from tilewright.api.race import peer_of
from tilewright.api.search import Search
from tilewright.api.session import target_of
from tilewright.api.sizes import sizes_text
from tilewright.records.entries import OK
from tilewright.tuning import events
from tilewright_app.cli import INTERRUPTED, options
from tilewright_app.cli.export import show_export
from tilewright_app.cli.output import note, say, show_json, warn
from tilewright_app.cli.progress import ProgressBar
from tilewright_app.cli.request import Request
from tilewright_app.cli.summaries import figures_json, machine_json, machine_text, show_error, show_kernels
from tilewright_app.units import cost, counted

_KERNELS_SHOWN = 10


@click.command("tune")
@click.argument("path", metavar="MODEL")
@click.option("--budget", type=options.seconds, default=60, metavar="SECONDS", help="Wall-clock time. [default: 60]")
@click.option("--export", "folder", type=options.PATH, metavar="DIR", help="Export a library, within the budget.")
@options.library
@options.pins
@options.model
@options.rules
@options.compiler
@options.as_json
@click.pass_obj
def command(
    started: float,
    /,
    path: str,
    budget: float,
    folder: Path | None,
    name: str | None,
    package: str | None,
    pins: dict[str, str],
    as_json: bool,
    **given: Any,
) -> None:
    """Search for faster schedules. Each trial is stored as it ends: Ctrl-C loses nothing, and a later run resumes."""
    request = Request(**given)
    sources = request.functions([path])
    if folder:
        require_exportable(folder, name or sources[0].path.stem, target_of(request.machine), package)
    elif package:
        raise click.UsageError("--package is for an export; give --export too")
    with request.opened(*sources, tuning=True) as (models, progress):
        hold_pins(models, name, pins, progress)
        budget -= min(sum(measuring_seconds(model.graph) for model in models if model.is_rounded), budget / 2)
        search = Search(models, budget, {}, started, exporting=bool(folder))
        statuses = follow(search, progress)
        ends = search.ends
        stopped = ends[-1].reason == "stopped"
        figures = [m.figures(end.plan, measuring_peaks=not stopped) for m, end in zip(models, ends, strict=False)]
        manifest = export_models(models, folder, name, progress, package=package) if folder and not stopped else None
        if manifest:
            errors = [entry.get("added_error") for entry in manifest["models"]]
        else:
            errors = [m.error_meter(None, progress)() if m.is_rounded and not stopped else None for m in models]
    first, names, elapsed = models[0], function_names(models, name), time.monotonic() - started
    if as_json:
        results = [
            {"name": own, "first_latency": end.run.first_seconds, "added_error": error} | figures_json(found)
            for own, end, found, error in zip(names, ends, figures, errors, strict=False)
        ]
        course = {"elapsed": elapsed, "reason": ends[-1].reason, "trials": statuses.total(), "statuses": statuses}
        show_json(machine_json(first) | course | {"models": results, "export": str(folder) if manifest else None})
    else:
        say(f"{trials_text(statuses)} in {elapsed:.0f} s{', then stopped' * stopped}, on {machine_text(first)}")
        for own, end, found, error in zip(names, ends, figures, errors, strict=False):
            _show_model(own, end, found)
            if not (stopped or manifest):
                show_error(first.target.precision, error)
        if folder and manifest:
            show_export(folder, manifest)
        if not stopped and not why_not_here(first) and first.target.backend.in_process:
            say(f"\n`tilewright overview` shows its lead over {peer_of(sources[0]).title}.")
    if stopped:
        note("Every finished trial is kept. Run `tilewright tune` to go on, or `tilewright export` to use them.")
        raise click.exceptions.Exit(INTERRUPTED)


def follow(search: Search, progress: ProgressBar) -> Counter[str]:
    """How many trials ended with each status."""
    statuses, unit = Counter[str](), search.models[0].unit
    with _signals_caught() as caught, closing(search.events()) as told:
        for event in told:
            if caught:
                search.steer(stopped=True)
            match event:
                case events.TrialEnded(trial):
                    statuses[trial.status] += 1
                case events.Progress(elapsed, budget, activity, _, seconds):
                    latency = "" if seconds is None else f", {cost(seconds, unit)}"
                    detail = f"{elapsed:.0f} of {budget:.0f} s, {counted(statuses.total(), 'trial')}{latency}"
                    progress(activity, elapsed, budget, detail)
                case events.Notice(message):
                    warn(message)
    if search.is_settled:
        note("The search ended early, since no kernel had more to gain.")
    return statuses


@contextmanager
def _signals_caught() -> Iterator[list[int]]:
    """The first Ctrl-C or SIGTERM is only noted, so that the run can store its plan. A second ends it at once."""
    caught: list[int] = []

    def handle(number: int, _frame: object) -> None:
        if caught:
            raise KeyboardInterrupt
        caught.append(number)

    usual = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield caught
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


def trials_text(statuses: Counter[str]) -> str:
    failures = ", ".join(f"{count} {status}" for status, count in statuses.items() if status != OK)
    return counted(statuses.total(), "trial") + (f" ({failures})" if failures else "")


def _show_model(name: str, end: events.Finished, figures: ModelFigures) -> None:
    text = f"{name}: {cost(figures.latency, figures.unit)}" + ("" if figures.measured else ", partly estimated")
    text += f" with {sizes_text(figures.sizes)}" * bool(figures.sizes)
    if end.run.first_seconds and end.run.best_seconds:
        text += f"; {end.run.first_seconds / end.run.best_seconds:.2f}× as fast as before this run"
    say(f"\n{text}")
    show_kernels(figures, _KERNELS_SHOWN)
    if len(figures.workloads) > _KERNELS_SHOWN:
        say(f"and {len(figures.workloads) - _KERNELS_SHOWN} more, which `tilewright inspect` lists")
