"""`tilewright history`."""

from collections.abc import Sequence
from typing import Any

import click

from tilewright.api.history_comparison import Differences, compare
from tilewright.api.history_entries import Entry
from tilewright.api.model import go_back
from tilewright_app import history_texts as texts
from tilewright_app.cli import options
from tilewright_app.cli.output import note, say, show_json, show_table
from tilewright_app.cli.request import Request
from tilewright_app.units import brief_label, counted

_NUMBER = click.IntRange(0)


@click.command("history")
@click.argument("path", metavar="MODEL")
@click.option("--compare", "pair", type=_NUMBER, nargs=2, metavar="A B", help="Compare two; 0 is the present plan.")
@click.option("--go-back", "number", type=click.IntRange(1), metavar="N", help="Have exports use this entry's plan.")
@click.option("--leave", is_flag=True, help="Have exports use the best schedules again.")
@options.model
@options.as_json
def command(
    path: str, pair: tuple[int, int] | None, number: int | None, leave: bool, as_json: bool, **given: Any
) -> None:
    """List a model's runs and exports on every device, compare two, or go back to one."""
    if sum(map(bool, (pair, number, leave))) > 1:
        raise click.UsageError("give only one of --compare, --go-back and --leave")
    request = Request(**given)
    with request.opened(*request.functions([path])) as (models, _):
        history = models[0].history
        if pair:
            differences = compare(history, *map(history.entry, pair))
        elif number:
            go_back(models, entry := history.entry(number))
            note(f"Exports for {entry.target} now have the plan of {entry.title}, until --leave or the next tuning.")
        elif leave:
            left = [model.history.leave(everywhere=True) for model in models]
            note("Exports have the best schedules again." if any(left) else "The model had not gone back.")
        entries = history.entries()
    if as_json:
        show_json(differences.to_json() if pair else [entry.to_json() for entry in entries])
    elif pair:
        _show_differences(differences)
    elif entries:
        _show_entries(entries)
    else:
        say(f"'{models[0].graph.name}' has not been tuned or exported at these shapes.")


def _show_entries(entries: Sequence[Entry]) -> None:
    rows = [
        [
            *(str(x.number), texts.when(x.created), texts.what(x), x.target, texts.device(x), str(x.threads)),
            *(texts.latency(x), texts.bytes_text(x.library_bytes), str(x.folder or "")),
        ]
        for x in entries
    ]
    show_table([">Entry", "When", "What", "Target", "Device", ">Threads", ">Time", ">Library", "Folder"], rows)


def _show_differences(differences: Differences) -> None:
    first, second = differences.first, differences.second
    titles = [f">{entry.title.capitalize()}" for entry in (first, second)]
    show_table(["", *titles], texts.facts(differences))
    say(f"\n{differences.verdict}")
    rows = [
        [
            *(x.names[0].partition(";")[0], brief_label(x.label), x.shape, counted(len(x.names), "call"), x.what),
            *(texts.choice_time(x.first, first), texts.choice_time(x.second, second), texts.change_cost(x, first.unit)),
        ]
        for x in differences.changes
    ]
    if rows:
        say()
        show_table(["At node", "Kernel", "Shape", ">Calls", "Differs in", *titles, ">Change"], rows)
