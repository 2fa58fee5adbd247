"""A model's history in words, for the studio and the command line alike."""

from collections.abc import Callable
from datetime import datetime

from tilewright.api.history_comparison import Change, Choice, Differences
from tilewright.api.history_entries import Entry
from tilewright_app.units import cost, size


def when(moment: float) -> str:
    try:
        return datetime.fromtimestamp(moment).strftime("%Y-%m-%d %H:%M")
    except (OverflowError, OSError, ValueError):  # as imported records may have
        return "–"


def what(entry: Entry) -> str:
    kind = entry.kind if entry.plan else "unfinished run"
    return ", ".join([kind, *["imported"] * entry.imported, *["in use"] * entry.in_use])


def latency(entry: Entry) -> str:
    return _time(entry.latency, entry.measured, entry.unit)


def device(entry: Entry) -> str:
    return entry.device.partition(" (")[0] or "–"


def facts(differences: Differences) -> list[tuple[str, str, str]]:
    """Each fact's name, and what it is in the first and in the second."""
    rows: dict[str, Callable[[Entry], str]] = {
        "Time": latency,
        "Library": lambda entry: bytes_text(entry.library_bytes),
        "Workspace": lambda entry: bytes_text(entry.workspace_bytes),
        "Weights": lambda entry: bytes_text(entry.constant_bytes),
        "Target": lambda entry: entry.target + f", {entry.precision}" * (entry.precision != "float32"),
        "Threads": lambda entry: str(entry.threads),
        "Device": device,
    }
    return [(name, text(differences.first), text(differences.second)) for name, text in rows.items()]


def choice_time(choice: Choice | None, entry: Entry) -> str:
    return _time(choice.time, choice.measured, entry.unit) if choice else "–"


def change_cost(change: Change, unit: str) -> str:
    return "–" if change.cost is None else f"{'−' if change.cost < 0 else '+'}{cost(abs(change.cost), unit)}"


def bytes_text(count: int | None) -> str:
    return "–" if count is None else size(count)


def _time(amount: float | None, measured: bool, unit: str) -> str:
    return "~" * (not measured) + cost(amount, unit) if amount else "–"
