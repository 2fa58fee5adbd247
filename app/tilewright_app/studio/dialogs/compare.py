"""Two schedules side by side, with the lines that differ marked."""

from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QDialog, QDialogButtonBox, QWidget

from tilewright.api.inspection import loop_lines
from tilewright.errors import UserError
from tilewright.records.entries import OK, Trial
from tilewright.schedule.printing import without_single_loops
from tilewright.schedule.schedule import Schedule, step_text
from tilewright.tensor.workload import Workload
from tilewright_app.studio.theme import blend, colours
from tilewright_app.studio.widgets.code import CodeView
from tilewright_app.studio.widgets.controls import Line, column, row
from tilewright_app.units import cost


@dataclass(frozen=True)
class Side:
    heading: str
    workload: Workload
    schedule: Any
    """As it is stored, since it may no longer be readable."""

    @staticmethod
    def of(trial: Trial) -> "Side":
        time = trial_time(trial) + " (stale)" * trial.is_stale
        return Side(f"Trial {trial.id} · {time} · rule {trial.rule}", trial.workload, trial.schedule)


class CompareDialog(QDialog):
    def __init__(self, parent: QWidget, title: str, left: Side, right: Side) -> None:
        super().__init__(parent)
        self.setWindowTitle(title)
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.resize(parent.window().size() * 0.85)
        self.views = CodeView("First schedule"), CodeView("Second schedule")
        sides, changed = aligned(_lines(left), _lines(right))
        columns = []
        for view, other, own, side in zip(self.views, self.views[::-1], (left, right), sides, strict=True):
            view.set_code("\n".join(side), "python")
            view.shade(dict.fromkeys(changed, blend(colours().surface, colours().nth(1), 0.2)))
            view.verticalScrollBar().valueChanged.connect(other.verticalScrollBar().setValue)
            columns.append(column(Line(own.heading, "heading"), view))
        buttons = QDialogButtonBox(QDialogButtonBox.StandardButton.Close)
        buttons.rejected.connect(self.reject)
        self.setLayout(column(row(*columns), buttons, margin=10))


def trial_time(trial: Trial) -> str:
    is_timed = trial.status == OK and trial.seconds is not None
    return cost(trial.seconds or 0, trial_unit(trial)) if is_timed else trial.status


def trial_unit(trial: Trial) -> str:
    return str(trial.details.get("unit", "seconds"))


def aligned(left: list[str], right: list[str]) -> tuple[tuple[list[str], list[str]], list[int]]:
    """Both texts padded so that equal lines face each other, and the numbers of the lines that differ."""
    sides: tuple[list[str], list[str]] = ([], [])
    changed: list[int] = []
    matcher = SequenceMatcher(None, [line.strip() for line in left], [line.strip() for line in right], autojunk=False)
    for tag, a0, a1, b0, b1 in matcher.get_opcodes():
        height = max(a1 - a0, b1 - b0)
        if tag != "equal":
            changed += range(len(sides[0]), len(sides[0]) + height)
        for side, part in zip(sides, (left[a0:a1], right[b0:b1]), strict=True):
            side += part + [""] * (height - len(part))
    return sides, changed


def _lines(side: Side) -> list[str]:
    try:
        schedule = Schedule.from_json(side.schedule)
        loops = ["  " * x.depth + x.text for x in without_single_loops(loop_lines(side.workload, schedule))]
    except UserError as error:
        return [f"# This schedule no longer replays: {error}"]
    return [f"# Loops of the variant {schedule.variant}", *loops, "", "# Steps", *map(step_text, schedule.steps)]
