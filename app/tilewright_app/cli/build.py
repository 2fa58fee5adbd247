"""`tilewright build`."""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from tilewright.api.projects.build import Build
from tilewright.api.projects.file import Project
from tilewright.api.projects.trust import Program, agree
from tilewright_app.cli import INTERRUPTED, options
from tilewright_app.cli.export import show_export
from tilewright_app.cli.output import note, show_json, warn
from tilewright_app.cli.progress import ProgressBar
from tilewright_app.cli.summaries import machine_text
from tilewright_app.cli.tune import follow, trials_text


@click.command("build")
@click.argument("path", metavar="FILE", type=options.PATH)
@options.flag("budget")
@click.option("--update", is_flag=True, help="Take the best schedules that the records hold into the project.")
@click.option("--trust", is_flag=True, help="Run the rule files, commands and devices that the project names.")
@options.flag("output")
@options.database
@options.as_json
@click.pass_obj
def command(
    started: float,
    /,
    path: Path,
    budget: float | None,
    update: bool,
    trust: bool,
    folder: Path | None,
    db: Path | None,
    as_json: bool,
) -> None:
    """Export a project's library, with the schedules that FILE.lock keeps. With a budget, tune first."""
    project = Project.read(path)

    def consent(programs: Sequence[Program]) -> bool:
        return trust or _ask(project.path, programs)

    with Build(project, budget, update, folder, db, consent, warn) as build:
        with ProgressBar() as progress:
            search = build.search(started)
            statuses = follow(search, progress) if search else None
            if search and search.ends[-1].reason == "stopped":
                note("Every finished trial is kept. Build with --budget to go on, or with --update to use them.")
                raise click.exceptions.Exit(INTERRUPTED)
            manifest = build.export(progress)
        picks = [pick for plan in build.plans for pick in plan.picks.values()]
        tuned = f"{sum(pick.recorded is not None for pick in picks)} of {len(picks)} kernels are tuned"
        note(f"{trials_text(statuses)}; {tuned} for {machine_text(build.models[0])}" if statuses else tuned)
        if not (search or update) and build.is_behind:
            note("Your records hold other schedules than the project; --update takes them.")
    if as_json:
        show_json(manifest)
    else:
        show_export(build.folder, manifest)


def _ask(project: Path, programs: Sequence[Program]) -> bool:
    """Only a person at a terminal can agree."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    note(f"{project} would run, with all your rights:")
    for program in programs:
        note(f"  {program.text}")
    if agreed := click.confirm("Run that, now and for as long as it stays the same?", err=True):
        agree(programs, project)
    return agreed
