"""Each kernel under the machine's roofline, beside what holds it back in plain words."""

from collections.abc import Sequence

from tilewright.api.figures import KernelFigures, ModelFigures
from tilewright_app.studio.document import Document
from tilewright_app.studio.panels.kernels import PLACE
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.theme import colours
from tilewright_app.studio.widgets.controls import Line, plain_tip, split
from tilewright_app.studio.widgets.plot import Plot
from tilewright_app.studio.widgets.table import Column, Table
from tilewright_app.units import counted, figure, percent

LEGEND = (
    "A dot is a kernel, and a larger one takes more of the model's time. No kernel can rise above the roof, "
    "and one whose data lie further off stays under that dashed slope. "
    "Its arithmetic is counted after what Winograd or a narrow dot product saves."
)


class RooflinePanel(Panel):
    title = "Roofline"

    def __init__(self, document: Document) -> None:
        super().__init__()
        self.document = document
        self.peaks = Line(indent=6)
        self.roof: list[tuple[float, float]] = []
        self.plot = Plot(self.title, "{:g}".format, "{:g}".format, logarithmic=True)
        columns: list[Column[KernelFigures]] = [
            PLACE,
            Column("Share", lambda f: f.share, percent, "Of the model's time"),
            Column("Finding", lambda f: f.finding, whole=True),
        ]
        self.findings = Table("Findings", columns, lambda f: f.workload.hash)
        self.findings.sort_by(1, descending=True)
        self.tools.addWidget(self.peaks)
        body = split((self.plot, 1), (self.findings, 1))
        self.set_body(body, self.findings, {"roofline": self.plot, "findings": self.findings})
        for signal in (self.plot.picked, self.findings.picked):
            signal.connect(lambda figures: document.select_workload(figures.workload.hash))
        self.watch(self._draw, document.figures_changed, document.selection_changed)

    def _draw(self) -> None:
        model, selected, rates = self.document.figures, self.document.kernel_figures, self.document.rates
        if model is None:
            self.show_placeholder("The roofline appears once the kernels are planned.")
            return
        self.show_body()
        origin = "Measured peaks" if model.peaks_measured else "The profile's nominal peaks"
        peak, bandwidth = (figure(rate / rates.scale) for rate in (model.peak_flops, model.bandwidths[-1]))
        threaded = self.document.target is not None and self.document.target.backend.in_process
        threads = f" on {counted(model.key.threads, 'thread')}" if threaded else ""
        self.peaks.say(f"{origin}{threads}: {peak} {rates.flops}, and {bandwidth} {rates.bytes} from memory")
        self.plot.title.say(f"{rates.flops} against operations a byte")
        self.plot.title.setToolTip(plain_tip(LEGEND))
        points = {
            f: (f.arithmetic / f.bytes, f.arithmetic / f.seconds / rates.scale)
            for f in model.workloads.values()
            if f.arithmetic and f.bytes
        }
        self._draw_roofs(model, list(points.values()))
        for name, colour, is_selected in (("kernels", colours().nth(1), False), ("selected", colours().accent, True)):
            part = [f for f in points if (f is selected) == is_selected]
            self.plot.draw_points(
                name,
                [points[f] for f in part],
                colour,
                keys=part,
                size=[round(6 + 22 * f.share**0.5) for f in part],
                describe=lambda f: plain_tip(f"{f.label} {f.shape}\n{f.finding}"),
            )
        self.findings.set_rows(list(model.workloads.values()))
        self.findings.choose(selected and selected.workload.hash)

    def _draw_roofs(self, model: ModelFigures, points: Sequence[tuple[float, float]]) -> None:
        """The roof of the fastest cache, and under it a dashed slope for each slower one and for memory."""
        peak, *bandwidths = (rate / self.document.rates.scale for rate in (model.peak_flops, *model.bandwidths))
        names = [*(f"L{level}" if len(bandwidths) > 2 else "cache" for level in range(1, len(bandwidths))), "memory"]
        across = [*(peak / bandwidth for bandwidth in bandwidths), *(x for x, _ in points)]
        left, right, fastest = min(across) / 3, max(across) * 2, max(bandwidths)
        self.roof = [(left, left * fastest), (peak / fastest, peak), (right, peak)]
        self.plot.draw_line("roof", self.roof, colours().line)
        self.plot.draw_text("peak", self.roof[-1], "peak", (1, 1))
        self.plot.erase("level")
        for level, (name, bandwidth) in enumerate(zip(names, bandwidths, strict=True), 1):
            if name != "memory" and bandwidth < 1.1 * bandwidths[-1]:
                continue
            if bandwidth < fastest:
                slope = [(left, left * bandwidth), (peak / bandwidth, peak)]
                self.plot.draw_line(f"level slope {level}", slope, colours().line, dashed=True)
            # Each name is further up its slope, so that those of equally fast caches stay apart.
            x = left * (peak / bandwidth / left) ** (level / (len(names) + 1))
            self.plot.draw_text(f"level {level}", (x, x * bandwidth), name, (0.5, 0.5))
        speeds = [left * min(bandwidths), peak, *(y for _, y in points)]
        self.plot.set_range((left, right), (min(speeds) / 1.6, max(speeds) * 1.6))
