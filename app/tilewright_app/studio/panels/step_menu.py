"""The menu of steps for the selected loop and stage. What is illegal is there too, greyed, with its reason."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from PySide6.QtWidgets import QMenu, QWidgetAction

from tilewright.api.suggestions import Suggestion, suggestions
from tilewright.schedule.schedule import step_text
from tilewright_app.studio.dialogs.step import StepDialog
from tilewright_app.studio.editing import Editing
from tilewright_app.studio.names import loop_title, stage_title
from tilewright_app.studio.widgets.controls import action, label, plain_title

NOTE_COLUMNS = 56


def add_steps(menu: QMenu, editing: Editing) -> None:
    """Each group is a submenu: its legal steps first, then one line for each reason that rules out the others."""
    inspection, selection, target = editing.inspection, editing.document.selection, editing.document.target
    if inspection is None or target is None or selection.stage is None or selection.stage not in inspection.state:
        menu.addAction("Select a loop or a stage first").setEnabled(False)
        return
    stage = inspection.state[selection.stage]
    loop = selection.loop if stage.has_loops and any(x.name == selection.loop for x in stage.loops) else None
    legend, title = inspection.legend, stage_title(inspection.legend, stage.name)
    _add_note(menu, f"Loop {loop_title(legend, stage.name, loop)} of {title}" if loop else f"Stage {title}")
    groups: dict[str, list[Suggestion]] = defaultdict(list)
    for suggestion in suggestions(inspection.state, stage.name, loop, target):
        groups[suggestion.group].append(suggestion)
    for group, members in groups.items():
        if group == "Place the stage":
            menu.addSeparator()
        is_possible = any(not member.refusal for member in members)
        submenu = menu.addMenu(group if is_possible else f"{group}\tnot here")
        _fill(submenu, members, editing)
        if group == "Split" and is_possible and loop:
            text = f"Split({stage.name!r}, {loop!r}, (2, 4))"
            submenu.addAction(action(menu, "By other factors…", partial(_write_step, menu, editing, text)))
    menu.addSeparator()
    menu.addAction(action(menu, "Write a step…", partial(_write_step, menu, editing, "")))


def _fill(menu: QMenu, members: Sequence[Suggestion], editing: Editing) -> None:
    menu.setToolTipsVisible(True)
    refused: dict[str, list[str]] = defaultdict(list)
    for member in members:
        if member.refusal:
            refused[member.refusal].append(member.title)
        else:
            title = f"{member.title}\t{hint}" if (hint := _hint(editing, member)) else member.title
            menu.addAction(action(menu, title, partial(editing.apply, member.step), tip=step_text(member.step)))
    menu.addSeparator()
    for reason, titles in refused.items():
        subject = titles[0] if len(titles) == 1 else f"{titles[0]} and {len(titles) - 1} more"
        _add_note(menu, f"{subject}: {reason}")


def _hint(editing: Editing, suggestion: Suggestion) -> str:
    """The loop or stage that a title names, in the model's words."""
    if editing.inspection is None or suggestion.names is None:
        return ""
    legend, (stage, loop) = editing.inspection.legend, suggestion.names
    return legend.loop(stage, loop) if loop else " ".join(stage_title(legend, stage).partition(" · ")[2].split())


def _add_note(menu: QMenu, text: str) -> None:
    """An entry that cannot be chosen, whose text wraps."""
    note, entry = label(textwrap.fill(text, NOTE_COLUMNS), "muted"), QWidgetAction(menu)
    note.setContentsMargins(12, 4, 12, 4)
    entry.setText(plain_title(text))
    entry.setDefaultWidget(note)
    entry.setEnabled(False)
    menu.addAction(entry)


def _write_step(menu: QMenu, editing: Editing, text: str) -> None:
    StepDialog(menu.parentWidget(), editing, len(editing.schedule.steps), text).open()
