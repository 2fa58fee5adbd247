"""What a model opens on: how fast it is beside the usual runtime, whether it agrees and fits, and what to do next."""

import re

from PySide6.QtCore import QSignalBlocker, Signal
from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QCheckBox, QFrame, QLineEdit

from tilewright.api.footprint import Usage
from tilewright.api.generation import CacheSize
from tilewright.api.overview import Overview
from tilewright.api.race import SizeTimings
from tilewright.api.sizes import sizes_note, sizes_text
from tilewright_app import verdicts
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.surveying import Surveying
from tilewright_app.studio.theme import code_font, colours
from tilewright_app.studio.widgets.bars import Bars, Part, Stack
from tilewright_app.studio.widgets.controls import (
    Line,
    button,
    column,
    holding,
    label,
    plain_tip,
    row,
    scrolling,
    set_role,
)
from tilewright_app.studio.widgets.plot import Plot
from tilewright_app.units import counted, percent, size
from tilewright_app.verdicts import Verdict

STEPS = {
    "memory": "Make it fit",
    "check": "Find where they differ",
    "device": "Choose a device…",
    "tune": "Tune the model",
    "profile": "Profile the model",
    "export": "Export the library…",
    "save": "Save the project",
    "library": "Show the library",
}
TO_SAVE = "The library is exported. A project keeps your choices, and builds it again with no display."
ALL_DONE = "The library is exported and the project is saved. Your program can call it now."
KINDS_SHOWN = 6
_FIGURE = re.compile(r"(\d) (?=(?:[KMG]i)?B\b)")
"""A size stays on one line with its unit."""
MARKS = {"good": "✓ ", "warning": "! ", "bad": "✗ ", "": ""}


class Card(QFrame):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.setObjectName("card")
        self.name, self.value = label(name, "muted"), label(scale=1.3)
        self.meter, self.detail = Stack(name, 5, legend=False), label(role="muted", wrap=True)
        self.meter.hide()
        layout = column(self.name, self.value, self.meter, self.detail, None, spacing=3)
        layout.setContentsMargins(12, 8, 12, 8)
        self.setLayout(layout)

    def say(self, verdict: Verdict, tip: str = "") -> None:
        self.value.setText(MARKS[verdict.tone] + verdict.title)
        set_role(self.value, verdict.tone)
        self.detail.setText(_FIGURE.sub("\\1\N{NO-BREAK SPACE}", verdict.detail))
        self.setToolTip(plain_tip(tip))

    def show_usage(self, name: str, usage: Usage) -> None:
        verdict = verdicts.memory(usage)
        trouble = f"{verdict.detail} " * (usage.fit in ("tight", "over"))
        way_out = f" {verdicts.beyond_pools(name)}" * (usage.fit == "tight")
        self.say(verdict._replace(detail=trouble + verdicts.parts(usage)), verdict.detail + way_out)
        self.meter.whole = usage.limit or 0
        self.meter.show_parts([Part("In use", usage.bytes, verdict.title, colours().named(verdict.tone or "accent"))])
        self.meter.setVisible(usage.limit is not None)


class OverviewPanel(Panel):
    title = "Overview"
    step_asked = Signal(str)
    limits_asked = Signal()

    def __init__(self, surveying: Surveying) -> None:
        super().__init__()
        self.surveying, self.document = surveying, surveying.document
        self._is_saved = False
        self.status = Line(role="muted", indent=6)
        self.automatic = QCheckBox("Measure automatically")
        self.automatic.setToolTip("Whenever the model or its schedules have changed, and nothing else is running")
        self.automatic.toggled.connect(surveying.set_automatic)
        self.again = button("Measure", surveying.measure, "refresh")
        for widget in (self.status, self.automatic, label(" "), self.again):
            self.tools.addWidget(widget)
        self.headline, self.detail = label(scale=1.9, wrap=True), label(role="muted", wrap=True)
        self.bars = Bars("Latencies")
        self.command = QLineEdit(readOnly=True)
        self.command.setAccessibleName("The command that installs it")
        self.command.setFont(code_font())
        self.copy = button("Copy", lambda: QGuiApplication.clipboard().setText(self.command.text()), "content-copy")
        self.install = holding(row(self.command, self.copy))
        self.outputs, self.flash, self.ram = Card("Outputs, on random inputs"), Card("Library"), Card("RAM")
        self.tokens, self.cache = Card("Decoding"), Card("Cache")
        self.decoder = holding(row(self.tokens, self.cache, spacing=10))
        self.layers_title, self.layers = label(role="muted"), Stack("Time by kind of layer", 12)
        self.plot = Plot("Latency against size", "{:,.0f}".format, self.document.brief_time, logarithmic=True)
        self.plot.setMinimumHeight(230)
        self.plot.hide()
        self.reason = label(wrap=True)
        self.step = button("", self._take_step, primary=True)
        self.limits = button("Set the limits…", self.limits_asked.emit)
        self._arrange()
        self.watch(self._draw, surveying.changed)

    def _arrange(self) -> None:
        step = QFrame()
        step.setObjectName("step")
        step.setLayout(column(label("Next", "muted"), self.reason, None, self.step, margin=12, spacing=6))
        top = row(column(self.headline, self.detail, self.bars, self.install, None, spacing=5), step, spacing=18)
        cards = row(self.outputs, self.flash, self.ram, spacing=10)
        for layout, shares in ((top, (2, 1)), (cards, (1, 1, 1))):
            for number, share in enumerate(shares):
                layout.setStretch(number, share)
        self.tools.insertWidget(self.tools.actions()[1], self.limits)
        self._limits_place = self.tools.actions()[1]
        layers = column(self.layers_title, self.layers, spacing=5)
        layout = column(top, self.decoder, cards, self.plot, layers, None, spacing=16)
        layout.setContentsMargins(18, 8, 18, 10)
        self.sheet = holding(layout)
        self.set_body(scrolling(self.sheet), self.again, {"overview": self.sheet})

    def set_saved(self, is_saved: bool) -> None:
        """Whether a project's file has the model as it is now."""
        if is_saved != self._is_saved:
            self._is_saved = is_saved
            self.invalidate(self._draw)

    def _next_step(self, overview: Overview) -> tuple[str, str]:
        step = overview.next_step
        if step.action == "export" and self.surveying.is_exported:
            return ("library", ALL_DONE) if self._is_saved else ("save", TO_SAVE)
        return step.action, step.reason

    def _take_step(self) -> None:
        if overview := self.surveying.overview:
            self.step_asked.emit(self._next_step(overview)[0])

    def _draw(self) -> None:
        surveying, overview = self.surveying, self.surveying.overview
        with QSignalBlocker(self.automatic):
            self.automatic.setChecked(surveying.is_automatic)
        self.status.say(f"{surveying.activity}…" if surveying.activity else self.document.machine_text)
        if surveying.problem != self.notice.message.text():
            ways = {"Read it again": self.document.open} if self.document.is_outdated else {}
            self.notice.warn(surveying.problem, ways)
            self.notice.setVisible(bool(surveying.problem))
        is_bare = bool(self.document.target and self.document.target.system == "none")
        self._limits_place.setVisible(is_bare)
        if overview is None:
            self.show_placeholder(self._waiting_text())
            return
        self.show_body()
        self._draw_speed(overview)
        is_pending = not overview.comparison and not overview.no_comparison
        waiting = Verdict("…" if surveying.is_measuring else "Not compared", f"To be compared with {overview.rival}'s.")
        self.outputs.say(waiting if is_pending else verdicts.agreement(overview))
        footprint = overview.footprint
        file = f", from a library of {size(footprint.library_bytes)}" if footprint.library_bytes else ""
        if "code" in footprint.flash.parts:
            self.flash.name.setText(f"Flash{file}" if is_bare else "Library")
        else:
            self.flash.name.setText(f"{'Flash' if is_bare else 'Library'}, without its code")
        self.flash.show_usage("Flash", footprint.flash)
        self.ram.show_usage("RAM", footprint.ram)
        self._draw_decoder(overview)
        self._draw_range(overview)
        self._draw_layers(overview)
        step, reason = self._next_step(overview)
        self.reason.setText(reason)
        self.step.setText(STEPS[step])

    def _waiting_text(self) -> str:
        if not self.surveying.tuning.running:
            return "There is no overview of this model." if self.surveying.problem else "Planning the model…"
        before = self.surveying.before_tuning
        known = f"\nBefore this run: {verdicts.speed(before).title}." if before else ""
        return f"The model is being tuned, and is measured when that ends.{known}"

    def _draw_speed(self, overview: Overview) -> None:
        verdict, before, time = verdicts.speed(overview), self.surveying.before_tuning, self.document.time
        detail = verdict.detail
        if overview.basis == "library" and before and before.basis == "library":
            detail += f" Before tuning it took {time(before.latency)}."
        elif overview.basis != "library" and not (overview.obstacle or overview.no_rival):
            then = "It is being timed" if self.surveying.is_measuring else "Press Measure to time it"
            detail += f" {then} beside {overview.rival}."
        if self.document.graph:
            detail = f"{detail} {sizes_note(self.document.graph)}".strip()
        self.headline.setText(verdict.title)
        set_role(self.headline, verdict.tone or ("" if overview.basis != "estimate" else "muted"))
        self.detail.setText(detail + f" This command adds {overview.rival}:" * bool(overview.install))
        theirs = overview.rival_latency
        ours = Part("Tilewright", overview.latency, time(overview.latency), colours().accent)
        self.bars.show_parts([ours, Part(overview.rival, theirs, time(theirs), colours().line)] if theirs else [])
        self.command.setText(overview.install)
        self.command.setCursorPosition(0)
        self.install.setVisible(bool(overview.install))

    def _draw_decoder(self, overview: Overview) -> None:
        cache, rates = CacheSize.of(self.document.graph) if self.document.graph else None, overview.generation
        self.decoder.setVisible(cache is not None)
        if cache:
            self.tokens.say(verdicts.token_rates(rates, overview.rival) if rates else Verdict("Not timed", ""))
            self.cache.say(Verdict(size(cache.bytes_at(cache.positions)), verdicts.cache_text(cache)))

    def _draw_range(self, overview: Overview) -> None:
        points, time = [point for point in overview.over_range if point.ours and point.extent], self.document.time
        self.plot.setVisible(bool(points))
        self.plot.erase("")
        if not points:
            return

        def describe(point: SizeTimings) -> str:
            theirs = f"\n{overview.rival}: {time(point.theirs)}" if point.theirs else ""
            return plain_tip(f"{sizes_text(point.sizes)}\nTilewright: {time(point.ours or 0)}{theirs}")

        points.sort(key=lambda point: point.extent)
        title = f"Latency against {' × '.join(points[0].sizes)}"
        self.plot.title.say(title + f": Tilewright in colour, {overview.rival} in grey" * bool(points[0].theirs))
        for name, colour in (("theirs", colours().muted), ("ours", colours().accent)):
            if timed := [point for point in points if getattr(point, name)]:
                places = [(point.extent, getattr(point, name)) for point in timed]
                self.plot.draw_line(f"{name} line", places, colour)
                self.plot.draw_points(name, places, colour, keys=timed, size=8, describe=describe, solid=True)
        for number, point in enumerate(points):
            if point.speedup:
                place = point.extent, min(point.ours or 0, point.theirs or 0)
                self.plot.draw_text(f"lead {number}", place, f"{point.speedup:.2f}×", (0.5, -0.1))
        times = [own for point in points for own in (point.ours, point.theirs) if own]
        self.plot.set_range((points[0].extent / 1.2, points[-1].extent * 1.2), (min(times) / 2.5, max(times) * 1.2))

    def _draw_layers(self, overview: Overview) -> None:
        is_timed = overview.basis == "library" and overview.unit == "seconds"
        is_guess = not is_timed and not overview.figures.measured
        self.layers_title.setText("Where the time goes" + ", as estimated" * is_guess)
        shown = [layer for layer in overview.layers[:KINDS_SHOWN] if layer.share >= 0.005]
        parts = [Part(x.kind, x.share, percent(x.share), colours().nth(n)) for n, x in enumerate(shown)]
        if (rest := sum(layer.share for layer in overview.layers[len(shown) :])) >= 0.0005:
            parts.append(Part("Other", rest, percent(rest), colours().line))
        self.layers.show_parts(parts)
        lines = (f"{x.kind}: {self.document.time(x.time)} in {counted(x.calls, 'call')}" for x in overview.layers)
        self.layers.setToolTip(plain_tip("\n".join(lines)))
