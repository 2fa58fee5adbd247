"""Each kernel under the machine's roofline, beside what holds it back in plain words."""

from tilewright.engine.figures import KernelFigures
from tilewright_app.studio.document import Document
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.theme import colours
from tilewright_app.studio.widgets.controls import Line, plain_tip, split
from tilewright_app.studio.widgets.plot import Plot
from tilewright_app.studio.widgets.table import Column, Table
from tilewright_app.units import counted, figure, percent


class RooflinePanel(Panel):
    title = "Roofline"

    def __init__(self, document: Document) -> None:
        super().__init__()
        self.document = document
        self.peaks = Line()
        self.peaks.setContentsMargins(6, 0, 0, 0)
        title = "GFLOP/s against FLOP a byte; larger dots take more time"
        self.plot = Plot(title, "{:g}".format, "{:g}".format, logarithmic=True)
        columns: list[Column[KernelFigures]] = [
            Column("Kernel", lambda f: f.label),
            Column("Share", lambda f: f.share, percent, "Of the model's time"),
            Column("Finding", lambda f: f.finding),
        ]
        self.findings = Table("Findings", columns, lambda f: f.workload.hash)
        self.findings.sort_by(1, descending=True)
        self.tools.addWidget(self.peaks)
        body = split((self.plot, 9), (self.findings, 11))
        self.set_body(body, self.findings, {"roofline": self.plot, "findings": self.findings})
        for signal in (self.plot.picked, self.findings.picked):
            signal.connect(lambda figures: document.select_workload(figures.workload.hash))
        self.watch(self._draw, document.figures_changed, document.selection_changed)

    def _draw(self) -> None:
        model, selected = self.document.figures, self.document.kernel_figures
        if model is None:
            self.show_placeholder("The roofline appears once the kernels are planned.")
            return
        self.show_body()
        peak, bandwidth = model.peak_flops / 1e9, model.peak_bytes_per_second / 1e9
        origin = "Measured peaks" if model.peaks_measured else "Nominal peaks, from the target's profile,"
        threads = counted(model.key.threads, "thread")
        self.peaks.say(f"{origin} on {threads}: {figure(peak)} GFLOP/s, and {figure(bandwidth)} GB/s from memory")
        kernels = [f for f in model.workloads.values() if f.flops and f.bytes]
        intensities = [peak / bandwidth, *(f.flops / f.bytes for f in kernels)]
        roof = [(x, min(peak, x * bandwidth)) for x in (min(intensities) / 2, peak / bandwidth, max(intensities) * 2)]
        self.plot.draw_line("roof", roof, colours().line)
        for name, colour, is_selected in (("kernels", colours().nth(1), False), ("selected", colours().accent, True)):
            part = [f for f in kernels if (f is selected) == is_selected]
            self.plot.draw_points(
                name,
                [(f.flops / f.bytes, f.gflops) for f in part],
                colour,
                keys=part,
                size=[round(6 + 22 * f.share**0.5) for f in part],
                describe=lambda f: plain_tip(f"{f.label} {f.shape}\n{f.finding}"),
            )
        speeds = [roof[0][1], peak, *(f.gflops for f in kernels)]
        self.plot.set_range((roof[0][0], roof[-1][0]), (min(speeds) / 1.3, max(speeds) * 1.3))
        self.findings.set_rows(list(model.workloads.values()))
        self.findings.choose(selected and selected.workload.hash)
