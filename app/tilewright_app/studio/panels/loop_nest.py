"""The selected kernel's loops, the steps that made them, and the tools for hand tuning."""

from dataclasses import replace
from functools import partial

from PySide6.QtCore import QPoint, QSignalBlocker, Qt, Signal
from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QFrame, QListWidget, QMenu, QScrollArea

from tilewright.api.inspection import Inspection
from tilewright.api.suggestions import moved, variant_names
from tilewright.schedule.schedule import Schedule, step_text
from tilewright.schedule.stage import Site
from tilewright_app.studio.dialogs.step import StepDialog
from tilewright_app.studio.listing import Listing
from tilewright_app.studio.names import brief_name, place_name, stage_title
from tilewright_app.studio.panels.coverage import Coverage
from tilewright_app.studio.panels.launches import Launches
from tilewright_app.studio.panels.loop_tree import LoopTree
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.panels.step_menu import add_steps
from tilewright_app.studio.theme import colours
from tilewright_app.studio.widgets.controls import Line, action, column, holding, label, menu_button, plain_tip, split
from tilewright_app.units import brief_label, counted

WIDEST_PLACE = 150


class LoopNestPanel(Panel):
    title = "Loop nest"
    rule_asked = Signal()

    def __init__(self, listing: Listing) -> None:
        super().__init__()
        editing = listing.editing
        self.listing, self.editing, self.document = listing, editing, editing.document
        self.tree, self.launches, self.coverage, self.steps = LoopTree(), Launches(), Coverage(), QListWidget()
        self.subject, self.verdict = label(role="heading"), Line(indent=6)
        self.subject.setIndent(6)
        self._steps_title, self._tile_title = Line(role="muted", indent=8), label(role="muted", wrap=True)
        self._tile_title.setContentsMargins(8, 3, 8, 3)
        self.remark = Line(role="muted", indent=8)
        self._add_tools()
        self._add_steps()
        tiles = QScrollArea(widgetResizable=True)
        tiles.setFrameShape(QFrame.Shape.NoFrame)
        tiles.setWidget(self.coverage)
        upper, lower = column(self._tile_title, tiles, spacing=0), column(self._steps_title, self.steps, spacing=0)
        side = split((holding(upper), 1), (holding(lower), 1), vertical=True)
        body = split((holding(column(self.tree, self.launches, self.remark, spacing=0)), 11), (side, 4))
        self.set_body(body, self.tree, {"loop nest": self.tree, "tiles": self.coverage})
        self.launches.picked.connect(lambda launch: editing.select_stage(launch.stage))
        self.tree.picked.connect(editing.select_stage)
        self.tree.approached.connect(editing.warm_up)
        self.tree.dragged.connect(self._reorder)
        self.tree.customContextMenuRequested.connect(lambda at: self.offer_steps(self.tree.viewport().mapToGlobal(at)))
        self.tree.itemActivated.connect(self._offer_steps_at_item)
        editing.refused.connect(lambda reason: self.notice.warn(f"Not changed: {reason}"))
        editing.inspected.connect(self.notice.hide)
        editing.changed.connect(self._update_tools)
        self.watch(self._fill, editing.inspected, self.document.target_changed)
        self.watch(self._follow, editing.inspected, self.document.target_changed, self.document.selection_changed)
        self.watch(self._show_launches, editing.inspected, self.document.figures_changed, listing.changed)
        self._update_tools()

    def _add_tools(self) -> None:
        editing = self.editing
        self.undo = action(self, "Undo", partial(editing.move, -1), "undo", "Ctrl+Z")
        self.redo = action(self, "Redo", partial(editing.move, 1), "redo", "Ctrl+Shift+Z")
        self.best = action(self, "Show the best schedule", editing.show_best, "trophy-outline", "Ctrl+B")
        self.pin = action(self, "Pin for export", editing.toggle_pin, "pin-outline", "Ctrl+P")
        self.seed = action(self, "Seed the search", self._seed, "sprout-outline")
        self.copy = action(self, "Copy as Python", self._copy, "language-python", "Ctrl+Shift+C")
        self.single = action(self, "Show loops that run once", lambda: self._refill())
        self.pin.setCheckable(True)
        self.single.setCheckable(True)
        self.commands = [self.undo, self.redo, self.best, self.pin, self.seed, self.copy]
        self.step_menu = QMenu(self)
        self.step_menu.aboutToShow.connect(self._fill_menu)
        self.step_menu.aboutToShow.connect(editing.warm_up)
        change = menu_button(self.step_menu, "Change")
        change.setToolTip("Apply a step to the selected loop or stage (Enter)")
        self.tools.addWidget(self.subject)
        self.tools.addWidget(self.verdict)
        self.tools.addWidget(change)
        self.tools.addSeparator()
        self.tools.addActions(self.commands)

    def _add_steps(self) -> None:
        self.steps.setAccessibleName("Steps")
        self.steps.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.steps.setContextMenuPolicy(Qt.ContextMenuPolicy.ActionsContextMenu)
        self.steps.itemActivated.connect(self._edit_step)
        self.steps.currentRowChanged.connect(self._step_picked)
        for entry in (
            action(self.steps, "Edit the step…", self._edit_step, keys="F2"),
            action(self.steps, "Remove the step", partial(self._shift_step, 0), keys="Del"),
            action(self.steps, "Move the step up", partial(self._shift_step, -1), keys="Alt+Up"),
            action(self.steps, "Move the step down", partial(self._shift_step, 1), keys="Alt+Down"),
            action(self.steps, "Remove all steps after it", self._cut_steps, keys="Shift+Del"),
        ):
            entry.setShortcutContext(Qt.ShortcutContext.WidgetShortcut)

    def offer_steps(self, at: QPoint) -> None:
        self.step_menu.popup(at)

    def _offer_steps_at_item(self) -> None:
        self.offer_steps(self.tree.viewport().mapToGlobal(self.tree.visualRect(self.tree.currentIndex()).bottomLeft()))

    def _fill_menu(self) -> None:
        menu = self.step_menu
        for old in menu.findChildren(QMenu):
            old.deleteLater()
        menu.clear()
        add_steps(menu, self.editing)
        if kernel := self.document.kernel:
            menu.addAction(action(menu, "Set a schedule rule…", self.rule_asked.emit))
            fresh = menu.addMenu("Start again, with no steps")
            for name in variant_names(kernel.workload, self.document.target):
                fresh.addAction(action(fresh, name, partial(self.editing.change, Schedule(name))))
        menu.addAction(self.single)

    def _update_tools(self) -> None:
        editing, figures = self.editing, self.document.kernel_figures
        name = self.document.selection.kernel or ""
        place = self.fontMetrics().elidedText(place_name(name), Qt.TextElideMode.ElideLeft, WIDEST_PLACE)
        self.subject.setText(f"{brief_label(figures.label)} · {' '.join(place.splitlines())}" if figures else "")
        self.subject.setToolTip(plain_tip(f"{figures.label}\n{name}" if figures else ""))
        self.verdict.say(*editing.verdict())
        self.undo.setEnabled(editing.draft.can_move(-1))
        self.redo.setEnabled(editing.draft.can_move(1))
        self.best.setEnabled(editing.draft.schedule is not None)
        self.pin.setChecked(editing.is_pinned)
        for entry in (self.pin, self.seed, self.copy):
            entry.setEnabled(figures is not None)

    def _refill(self) -> None:
        self.invalidate(self._fill)
        self.invalidate(self._follow)

    def _fill(self) -> None:
        inspection, target = self.editing.inspection, self.document.target
        if inspection is None or target is None:
            self.show_placeholder(self.editing.absence("its loops"))
            return
        self.show_body()
        self.tree.show_nest(inspection, target, with_single=self.single.isChecked())
        steps, row = inspection.schedule.steps, self.steps.currentRow()
        grew = len(steps) == self.steps.count() + 1
        self._steps_title.say(f"{counted(len(steps), 'step')} · {inspection.schedule.variant}")
        with QSignalBlocker(self.steps):
            self.steps.clear()
            self.steps.addItems([f"{number:>2}  {step_text(step)}" for number, step in enumerate(steps, 1)])
            for number, step in enumerate(steps):
                about = inspection.legend.source(step.stage) if step.stage in inspection.state else ""
                tip = [step_text(step), about, "Double-click to edit; Del removes"]
                self.steps.item(number).setToolTip(plain_tip("\n".join(filter(None, tip))))
            self.steps.setCurrentRow(len(steps) - 1 if grew else min(row, len(steps) - 1))

    def _show_launches(self) -> None:
        is_gpu = self.document.target is not None and self.document.target.gpu is not None
        if is_gpu:
            self.listing.ask()
        self.launches.show_launches(self.listing.launches if is_gpu else ())

    def _follow(self) -> None:
        selection, inspection = self.document.selection, self.editing.inspection
        if inspection is None:
            return
        stage = selection.stage if selection.stage is not None and selection.stage in inspection.state else None
        self.tree.choose(stage and inspection.host(stage), selection.loop)
        self.remark.say(self._remark(inspection, stage))
        for number, step in enumerate(inspection.schedule.steps):
            is_related = selection.stage in (None, step.stage)
            self.steps.item(number).setForeground(colours().text if is_related else colours().muted)
        own = [number for number, step in enumerate(inspection.schedule.steps) if step.stage == selection.stage]
        if own and self.steps.currentRow() not in own:
            self.steps.scrollToItem(self.steps.item(own[0]), self.steps.ScrollHint.PositionAtTop)
        site = Site(selection.stage or "", selection.loop or "")
        if site not in inspection.working_sets:
            self._tile_title.setText("Tile")
            self.coverage.show_tiles(())
            return
        self._tile_title.setText(f"One iteration of {site.loop} touches")
        self.coverage.show_tiles(inspection.tiles(site), inspection.legend)

    def _remark(self, inspection: Inspection, stage: str | None) -> str:
        """Where the selected stage came from, or why the selected node has none."""
        node, legend = self.document.selection.node, inspection.legend
        if node and node not in inspection.kernel.nodes and inspection.kernel is self.document.kernel:
            return f"'{brief_name(node)}' runs no code: it gives a new shape to a tensor of this kernel"
        if stage is None or stage not in legend.origins:
            return ""
        origin, host = legend.origins[stage], inspection.host(stage)
        source = f"{origin.op_type} '{brief_name(origin.node)}'"
        if inspection.state[stage].is_placeholder:
            return f"{stage_title(legend, stage)} is an input of {source}"
        return f"{stage} comes from {source}" + f", and is inlined into {host}" * (host != stage)

    def _reorder(self, stage: str, loop: str, to: str) -> None:
        if self.editing.inspection:
            self.editing.apply(moved(self.editing.inspection.state[stage], loop, to))

    def _step_picked(self, row: int) -> None:
        if row >= 0 and self.editing.inspection:
            step = self.editing.inspection.schedule.steps[row]
            self.editing.select_stage(step.stage, getattr(step, "loop", None))

    def _edit_step(self) -> None:
        if 0 <= (row := self.steps.currentRow()) < len(self.editing.schedule.steps):
            StepDialog(self, self.editing, row, step_text(self.editing.schedule.steps[row])).open()

    def _shift_step(self, by: int) -> None:
        """Moves the current step, or with 0 removes it."""
        row, steps = self.steps.currentRow(), list(self.editing.schedule.steps)
        if 0 <= row < len(steps) and 0 <= row + by < len(steps):
            step = steps.pop(row)
            steps[row + by : row + by] = [step] if by else []
            if self.editing.change(replace(self.editing.schedule, steps=tuple(steps))):
                self.steps.setCurrentRow(row + by)

    def _cut_steps(self) -> None:
        schedule = self.editing.schedule
        self.editing.change(replace(schedule, steps=schedule.steps[: self.steps.currentRow() + 1]))

    def _seed(self) -> None:
        self.editing.seed()
        self.notice.tell("The search will start from this schedule too.")

    def _copy(self) -> None:
        QGuiApplication.clipboard().setText(self.editing.schedule.to_python())
        self.notice.tell("The schedule is on the clipboard, as Python.")
