"""Latency against RAM: plans that are slower but need less workspace, of which the user picks one."""

from dataclasses import dataclass

from PySide6.QtCore import Signal

from tilewright.service import commands, events
from tilewright_app.studio.document import Document
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.theme import colours
from tilewright_app.studio.widgets.controls import Line, button, split
from tilewright_app.studio.widgets.plot import Plot
from tilewright_app.studio.widgets.table import Column, Table
from tilewright_app.units import percent

exact_size = "{:,.0f} B".format
INVITATION = (
    "Slower schedules, and running early layers in patches, can do with less RAM.\n"
    "Find such plans, then pick the one that suits your device."
)


def _round_size(count: float) -> str:
    """In decimal units, since that is where the ticks fall."""
    return f"{count / 1e6:g} MB" if count >= 1e6 else f"{count / 1e3:g} kB" if count else "0"


@dataclass(frozen=True)
class Point:
    bytes: int
    latency: float
    measured: bool


class TradeoffPanel(Panel):
    title = "Trade-off"
    limits_asked = Signal()
    memory_asked = Signal()

    def __init__(self, document: Document) -> None:
        super().__init__()
        self.document = document
        self.points: list[Point] = []
        self._found_for: object = None
        self.find_plans, self.status = button("Find plans", self._find), Line(indent=6)
        self.use = button("Use this plan", self._use, primary=True)
        self.use.setToolTip("Limit the workspace to this plan's size. Tuning and exports then keep to it")
        self.plot = Plot(
            "Latency against workspace; the plan in use in blue",
            _round_size,
            lambda time: document.brief_time(time) if time else "0",
        )
        columns: list[Column[Point]] = [
            Column("Workspace", lambda p: p.bytes, exact_size, unit="bytes"),
            Column(
                "Latency",
                lambda p: p.latency,
                document.time,
                "Grey is an estimate, for kernels that are not yet timed",
                unit=document.unit,
                tint=lambda p: "text" if p.measured else "muted",
            ),
            Column("Slower by", lambda p: p.latency / self.points[0].latency - 1, percent, "Than the fastest plan"),
        ]
        self.table = Table("Plans", columns, lambda p: p.bytes)
        for widget in (self.find_plans, self.status, self.use):
            self.tools.addWidget(widget)
        self.set_body(
            split((self.plot, 3), (self.table, 2)), self.find_plans, {"trade-off": self.plot, "plans": self.table}
        )
        self.plot.picked.connect(self._pick)
        self.table.picked.connect(self._pick)
        self.table.opened.connect(self._use)
        document.opening.connect(self.notice.hide)
        self.watch(self._draw, document.figures_changed, document.memory_changed)

    @property
    def _subject(self) -> object:
        """The plans hold for as long as this stays the same. A new limit does not change it."""
        return self.document.graph, self.document.figures and self.document.figures.key

    def _find(self) -> None:
        self.notice.hide()
        self.find_plans.setEnabled(False)
        self.show_placeholder("Trying smaller and smaller workspaces…")
        self.document.send(commands.FindTradeoffs(self.document.number), self._receive, "Finding plans")

    def _receive(self, event: events.Event) -> None:
        if isinstance(event, events.TradeoffsFound):
            self.points = [Point(count, plan.seconds, plan.measured) for count, plan in event.plans.items()]
            self._found_for = self._subject
            self._tell_if_none_fits()
        if isinstance(event, events.Failed):
            self.notice.warn(event.message)
        if isinstance(event, events.Done | events.Failed):
            self.find_plans.setEnabled(True)
            self.invalidate(self._draw)

    def _tell_if_none_fits(self) -> None:
        pools = [usage.pool for usage in self.document.memory.pools] if self.document.memory else []
        limit = next((pool.limit for pool in pools if pool.kind == "workspace"), None)
        if limit is not None and self.points and (least := min(point.bytes for point in self.points)) > limit:
            message = f"No plan fits: the smallest needs {least:,} bytes of workspace, and the limit is {limit:,}."
            ways = {"Show what takes it": self.memory_asked.emit, "Change the limits…": self.limits_asked.emit}
            self.notice.warn(f"{message} Smaller inputs or a cut would need less.", ways)

    def _pick(self, point: Point) -> None:
        self.table.choose(point.bytes)
        self.invalidate(self._draw)

    def _use(self) -> None:
        if self.document.target and (chosen := self.table.chosen()):
            self.document.change_machine(target=self.document.target.with_workspace_limit(max(1, chosen[0].bytes)))

    def _draw(self) -> None:
        document, c = self.document, colours()
        if self._found_for != self._subject:
            self.points = []
        self.table.set_rows(self.points)
        self.use.setEnabled(bool(self.table.chosen()))
        now = []
        if document.memory and document.figures:
            now.append((document.memory.bytes_of("workspace"), document.figures.seconds))
        self.status.say("".join(f"In use: {count:,} bytes, {document.time(time)}" for count, time in now))
        if not self.points:
            if self.find_plans.isEnabled():
                self.show_placeholder(INVITATION)
            return
        self.show_body()
        places = [(point.bytes, point.latency) for point in self.points]
        self.plot.draw_line("front", places, c.line, dashed=True)
        self.plot.draw_points(
            "plans",
            places,
            c.nth(1),
            keys=self.points,
            size=[20 if point in self.table.chosen() else 12 for point in self.points],
            describe=lambda point: f"{point.bytes:,} bytes, {document.time(point.latency)}",
        )
        self.plot.draw_points("in use", now, c.accent, size=13, solid=True)
        sizes, times = zip(*places, *now, strict=True)
        self.plot.set_range((0, max(1, *sizes) * 1.05), (0, max(times) * 1.1))
