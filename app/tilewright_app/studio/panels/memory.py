"""The memory plan: its map, what is live at the cursor, why each buffer is where it is, and planners compared."""

from functools import partial

from PySide6.QtCore import QPoint, Qt, Signal
from PySide6.QtWidgets import QMenu

from tilewright.memory.plan import Buffer, MemoryPlan
from tilewright.service import commands
from tilewright_app.studio.document import Document
from tilewright_app.studio.names import brief_name, place_name, with_brief_names
from tilewright_app.studio.panels.memory_map import MemoryMap
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.widgets.controls import (
    Line,
    action,
    column,
    holding,
    label,
    menu_button,
    search_field,
    split,
)
from tilewright_app.studio.widgets.table import Column, Table
from tilewright_app.units import duration, size

EXACT_BUDGETS = (2, 10, 60)
BUFFERS_LISTED = 300
ENDS_TIP = "Keep the inputs and outputs in the workspace. The header then has a function for the address of each."


class MemoryPanel(Panel):
    title = "Memory"
    pools_asked = Signal()

    def __init__(self, document: Document) -> None:
        super().__init__()
        self.document = document
        self.map, self.rival = MemoryMap(), MemoryMap()
        self.filter = search_field("Filter buffers")
        self.filter.setMaximumWidth(170)
        self.summary = Line(indent=6)
        self.cursor_title, self._own_title, self._rival_title = (Line(role="muted", indent=8) for _ in range(3))
        self.why = label(wrap=True)
        self.why.setMinimumWidth(60)
        columns: list[Column[Buffer]] = [
            Column("Buffer", lambda b: b.name, is_name=True, brief=lambda b: brief_name(b.name)),
            Column("Pool", lambda b: f"{b.pool}, pinned" if b.pinned else b.pool),
            Column("Size", lambda b: b.bytes, size, unit="bytes"),
        ]
        self.table = Table("Buffers", columns, lambda b: b.name, "No buffer is live here.")
        self.table.sort_by(2, descending=True)
        self._step: int | None = None
        self._followed: str | None = None
        self._arrange()
        for picture in (self.map, self.rival):
            picture.buffer_picked.connect(document.select_buffer)
            picture.step_picked.connect(self._move_cursor)
            picture.dropped.connect(self.pin)
        for view in (self.map, self.table):
            view.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
            view.customContextMenuRequested.connect(lambda at, view=view: self._offer_pools(view.mapToGlobal(at)))
        self.table.picked.connect(lambda buffer: document.select(buffer=buffer.name))
        self.watch(self._fill, document.memory_changed, self.comparing.toggled)
        self.watch(self._follow, document.memory_changed, document.selection_changed, self.filter.textChanged)

    def _arrange(self) -> None:
        self.planners = QMenu(self)
        self.planners.addAction(action(self, "Greedy, at once", self.document.plan_memory))
        for seconds in EXACT_BUDGETS:
            self.planners.addAction(action(self, f"Exact, for up to {seconds} s", partial(self._plan_exactly, seconds)))
        self.planners.addSeparator()
        self.comparing = action(self, "Show planners side by side", self._compare)
        self.comparing.setCheckable(True)
        self.planners.addAction(self.comparing)
        for widget in (self.summary, self.filter, menu_button(self.planners, "Planner")):
            self.tools.addWidget(widget)
        self.to_peak = action(self, "Peak", self._go_to_peak, tip="Move the cursor to where the most memory is live")
        self.tools.addAction(self.to_peak)
        self.tools.addAction(action(self, "Pools…", self.pools_asked.emit, tip="Edit the target's pools and limits"))
        self.holding_ends = action(self, "Inputs and outputs", self._pin_ends, tip=ENDS_TIP)
        self.holding_ends.setCheckable(True)
        self.tools.addAction(self.holding_ends)
        self.why.setContentsMargins(8, 6, 8, 6)
        self._rival_side = holding(column(self._rival_title, self.rival, spacing=0))
        self._details = holding(column(self.cursor_title, self.table, self.why, spacing=0))
        self._own_side = holding(column(self._own_title, self.map, spacing=0))
        for picture in (self.map, self.rival):
            picture.setSizePolicy(self.table.sizePolicy())
        body = split((self._own_side, 5), (self._rival_side, 5), (self._details, 3))
        self.set_body(body, self.map, {"memory map": self.map, "buffers": self.table})

    def pin(self, buffer: Buffer, pool: str | None) -> None:
        self.document.plans.clear()
        self.document.send(commands.PinBuffer(self.document.number, buffer.name, pool))

    def _pin_ends(self) -> None:
        """To the pool that holds the most."""
        if (plan := self.document.memory) and (graph := self.document.graph):
            fullest = max((x for x in plan.pools if x.pool.kind == "workspace"), key=lambda usage: usage.bytes)
            pool = fullest.pool.name if self.holding_ends.isChecked() else None
            self.document.plans.clear()
            for name in (*graph.inputs, *graph.outputs, *(() if pool else ("inputs", "outputs"))):
                self.document.send(commands.PinBuffer(self.document.number, name, pool))

    def _plan_exactly(self, seconds: float) -> None:
        self.comparing.setChecked(True)
        self.document.plan_memory(seconds)

    def _compare(self) -> None:
        if self.comparing.isChecked() and len(self.document.plans) < 2:
            self.document.plan_memory(0 if "exact" in self.document.plans else EXACT_BUDGETS[0])

    def _fill(self) -> None:
        plan = self.document.memory
        if plan is None:
            self.show_placeholder("Planning the memory…")
            return
        self.show_body()
        rival = next((other for other in self.document.plans.values() if other is not plan), None)
        is_comparing = self.comparing.isChecked() and rival is not None
        pinned, graph = {name for x in plan.buffers if x.pinned for name in x.holds}, self.document.graph
        self.holding_ends.setChecked(bool(graph and pinned.intersection((*graph.inputs, *graph.outputs))))
        self.map.set_plan(plan)
        self.rival.set_plan(rival or plan)
        self.summary.say("" if is_comparing else _summary(plan))
        self._own_title.say(_summary(plan))
        self._rival_title.say(_summary(rival or plan))
        self._own_title.setVisible(is_comparing)
        self._rival_side.setVisible(is_comparing)
        self._details.setVisible(not is_comparing or self.width() > 1300)
        if plan.shortfall:
            exact = partial(self._plan_exactly, EXACT_BUDGETS[1])
            self.notice.warn(plan.shortfall, {"Plan exactly": exact, "Edit pools…": self.pools_asked.emit})
        else:
            self.notice.hide()

    def _follow(self) -> None:
        plan, selection, text = self.document.memory, self.document.selection, self.filter.text().casefold()
        if plan is None:
            return
        if selection.kernel != self._followed or self._step is None or self._step >= len(plan.steps):
            self._followed = selection.kernel
            self._step = next((n for n, moment in enumerate(plan.steps) if moment.name == selection.kernel), None)

        def matches(buffer: Buffer) -> bool:
            return any(text in word.casefold() for word in (buffer.name, buffer.kind, buffer.pool, *buffer.holds))

        for picture in (self.map, self.rival):
            picture.step, picture.selected, picture.matches = self._step, selection.buffer, matches
            picture.update()
        if text or self._step is None:
            listed = [buffer for buffer in plan.buffers if matches(buffer)]
            self.cursor_title.say(f"{len(listed):,} of {len(plan.buffers):,} buffers")
        else:
            listed = [b for b in plan.buffers if b.lower <= self._step < b.upper and b.kind != "constant"]
            live = size(sum(buffer.bytes for buffer in listed))
            self.cursor_title.say(f"{live} live in kernel {self._step + 1}, {place_name(plan.steps[self._step].name)}")
        self.table.set_rows(sorted(listed, key=lambda buffer: -buffer.bytes)[:BUFFERS_LISTED])
        self.table.choose(selection.buffer)
        buffer = self._selected()
        self.why.setText(_explanation(buffer) if buffer else "Select a buffer to see why it is where it is.")

    def _selected(self) -> Buffer | None:
        buffers = self.document.memory.buffers if self.document.memory else ()
        return next((buffer for buffer in buffers if buffer.name == self.document.selection.buffer), None)

    def _move_cursor(self, step: int) -> None:
        plan, links = self.document.memory, self.document.links
        if plan and links and 0 <= step < len(plan.steps):
            if plan.steps[step].name in links.kernels:
                self.document.select_kernel(plan.steps[step].name)
            self._step, self._followed = step, self.document.selection.kernel
            self.invalidate(self._follow)

    def _go_to_peak(self) -> None:
        if plan := self.document.memory:
            pools = (usage for usage in plan.pools if usage.pool.kind == "workspace")
            self._move_cursor(max(pools, key=lambda usage: (usage.excess, usage.bytes)).peak_step)

    def _offer_pools(self, at: QPoint) -> None:
        if self.document.memory is None or (buffer := self._selected()) is None:
            return
        menu, pools = QMenu(self), [usage.pool for usage in self.document.memory.pools]
        menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        kind = next(pool.kind for pool in pools if pool.name == buffer.pool)
        for pool in (pool for pool in pools if pool.kind == ("constant" if kind == "prepared" else kind)):
            menu.addAction(action(menu, f"Pin to {pool.name}", partial(self.pin, buffer, pool.name)))
        if buffer.pinned:
            menu.addAction(action(menu, "Unpin", partial(self.pin, buffer, None)))
        menu.popup(at)


def _summary(plan: MemoryPlan) -> str:
    has_speeds = any(usage.delay_seconds for usage in plan.pools)
    stalls = f" · about {duration(plan.stall_seconds)} of stalls" * has_speeds
    delay = f"Slow pools add {duration(plan.delay_seconds)} · " if plan.delay_seconds > 0 else ""
    return f"{delay}{plan.planner.capitalize()} plan, made in {duration(plan.seconds)}{stalls}"


def _explanation(buffer: Buffer) -> str:
    sharing = f", shared by {len(buffer.holds)} tensors" if len(buffer.holds) > 1 else ""
    life = (
        f"kernels {buffer.lower + 1} to {buffer.upper}" if buffer.upper - buffer.lower > 1 else f"kernel {buffer.upper}"
    )
    reason = with_brief_names(buffer.reason[:1].upper() + buffer.reason[1:])
    return f"{buffer.bytes:,} bytes at offset {buffer.offset:,}, live in {life}{sharing}. {reason}"
