"""The table of kernels: where the model's time goes."""

from PySide6.QtCore import QPoint, Qt, Signal

from tilewright.api.figures import KernelFigures
from tilewright_app.studio.document import Document
from tilewright_app.studio.names import place_name
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.widgets.controls import Line
from tilewright_app.studio.widgets.table import Column, Table
from tilewright_app.units import brief_label, figure, percent

SHARE_COLUMN, SPEED_COLUMN = 4, 7
PLACE: Column[KernelFigures] = Column(
    "At node",
    lambda f: f.kernels[0],
    tip="The first of the model's kernels that is this computation",
    is_name=True,
    brief=lambda f: place_name(f.kernels[0]),
)


class KernelsPanel(Panel):
    title = "Kernels"
    menu_asked = Signal(QPoint)
    loops_asked = Signal()

    def __init__(self, document: Document) -> None:
        super().__init__()
        self.document, time = document, document.brief_time
        columns: list[Column[KernelFigures]] = [
            Column("Kernel", lambda f: f.label, brief=lambda f: brief_label(f.label)),
            PLACE,
            Column("Shape", lambda f: f.shape, whole=True),
            Column("Count", lambda f: f.count, str, "How many of the model's kernels are this very computation"),
            Column("Share", lambda f: f.share, percent, "Of the model's time, all calls together", bar=True),
            Column("First", lambda f: f.first_seconds, time, "The first schedule's time", document.unit, minor=True),
            Column(
                "Best",
                lambda f: f.seconds,
                time,
                "One call with the schedule that an export would use. Grey is an estimate, or another release's time",
                unit=document.unit,
                tint=lambda f: "text" if f.measured else "muted",
            ),
            Column(
                "GFLOP/s",
                self._speed,
                figure,
                "Of the plain algorithm's operations, whichever algorithm runs",
                minor=True,
            ),
            Column("Peak", self._share_of_peak, percent, "Of the peak, after what Winograd or a dot product saves"),
            Column("Trials", lambda f: f.trials, "{:,}".format),
            Column("Algorithm", lambda f: f.schedule.variant),
            Column(
                "Rule", lambda f: f"pinned · {f.rule}" if f.pinned else f.rule, tip="What made the schedule", minor=True
            ),
        ]
        self.table = Table(self.title, columns, lambda f: f.workload.hash, "This model computes nothing.")
        self.table.sort_by(SHARE_COLUMN, descending=True)
        self.finding = Line(indent=6)
        self.tools.addWidget(self.finding)
        self.set_body(self.table, self.table, {"kernels": self.table})
        self.table.picked.connect(lambda figures: document.select_workload(figures.workload.hash))
        self.table.opened.connect(self.loops_asked)
        self.table.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.table.customContextMenuRequested.connect(
            lambda at: self.menu_asked.emit(self.table.viewport().mapToGlobal(at))
        )
        self.watch(self._fill, document.figures_changed)
        self.watch(self._follow, document.figures_changed, document.selection_changed)

    def _speed(self, figures: KernelFigures) -> float | None:
        return figures.flops / figures.seconds / self.document.rates.scale or None

    def _share_of_peak(self, figures: KernelFigures) -> float | None:
        return figures.share_of_peak if figures.flops and not figures.beyond_peak else None

    def _fill(self) -> None:
        if self.document.figures is None:
            self.show_placeholder("Fusing the nodes into kernels, and choosing first schedules…")
        else:
            self.show_body()
            self.table.retitle(SPEED_COLUMN, self.document.rates.flops)
            self.table.set_rows(list(self.document.figures.workloads.values()))

    def _follow(self) -> None:
        figures = self.document.kernel_figures
        self.table.choose(figures and figures.workload.hash)
        self.finding.say(f"{figures.label}: {figures.finding}" if figures else "")
