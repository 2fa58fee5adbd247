"""The code that a schedule gives: loop IR, LLVM IR and assembly, linked to the loops."""

from PySide6.QtWidgets import QTabBar

from tilewright.codegen.annotation import CodeLine, annotated
from tilewright.engine import commands, events
from tilewright.schedule.stage import Site
from tilewright_app.studio.editing import Editing
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.theme import blend, colours
from tilewright_app.studio.widgets.code import CodeView
from tilewright_app.studio.widgets.controls import Line, action, column, holding
from tilewright_app.units import counted

LANGUAGES = {"Loop IR": "python", "LLVM IR": "llvm", "Assembly": "gas", "PTX": "ptx", "OpenCL C": "c"}


class CodePanel(Panel):
    title = "Code"

    def __init__(self, editing: Editing) -> None:
        super().__init__()
        self.editing, self.document = editing, editing.document
        self.listings: dict[str, list[CodeLine]] = {}
        self._request: commands.ListCode | None = None
        self._asked_for: object = None
        self.forms, self.text = QTabBar(), CodeView(self.title)
        self.spills, self.place = Line(), Line(role="muted")
        for title in LANGUAGES:
            self.forms.addTab(title)
        self.spills.setContentsMargins(12, 0, 0, 0)
        self.place.setContentsMargins(8, 3, 8, 3)
        self.next_spill = action(self, "Go to the next spill", self._go_to_spill, "alert-outline")
        self.tools.addWidget(self.forms)
        self.tools.addWidget(self.spills)
        self.tools.addAction(self.next_spill)
        self.set_body(holding(column(self.text, self.place, spacing=0)), self.text, {"code": self.text})
        self.text.picked.connect(self._pick)
        self.watch(self._ask, editing.inspected, self.document.figures_changed)
        self.watch(self._show, self.document.selection_changed, self.forms.currentChanged)

    @property
    def lines(self) -> list[CodeLine]:
        return self.listings.get(self.forms.tabText(self.forms.currentIndex()), [])

    def _ask(self) -> None:
        inspection = self.editing.inspection
        if inspection is None:
            self.show_placeholder("Select a kernel to see its code.")
        elif (inspection, self.document.target) != self._asked_for:
            self._asked_for = inspection, self.document.target
            self._request = commands.ListCode(self.document.number, inspection.workload, inspection.schedule)
            self.spills.say("Compiling…", "muted")
            self.document.send(self._request, self._receive)

    def _receive(self, event: events.Event) -> None:
        if event.command is not self._request:
            return
        if isinstance(event, events.CodeListed):
            self.document.client.background.run(self, "annotate", lambda: annotated(event.listing), self._annotated)
        elif isinstance(event, events.Failed):
            self.listings = {}
            self.spills.say("")
            self.show_placeholder(f"This schedule does not compile: {event.message}\nUndo goes back to the last one.")

    def _annotated(self, listings: dict[str, list[CodeLine]]) -> None:
        self.listings = listings
        widths = [line.spilt_bytes for line in listings["Assembly"] if line.spilt_bytes]
        vectors = sum(width >= 16 for width in widths)
        self.next_spill.setVisible(bool(widths))
        if vectors:
            self.spills.say(f"{counted(vectors, 'vector spill')} in innermost loops: try a smaller tile", "bad")
        elif widths:
            self.spills.say(f"{counted(len(widths), 'scalar spill')} in innermost loops", "warning")
        else:
            self.spills.say("No register spills in innermost loops", "good")
        self.show_body()
        self.invalidate(self._show)

    def _show(self) -> None:
        c, lines, selection = colours(), self.lines, self.document.selection
        self.text.set_code("\n".join(x.text for x in lines), LANGUAGES[self.forms.tabText(self.forms.currentIndex())])
        sites = dict.fromkeys(line.site for line in lines if line.site)
        tints = {site: blend(c.surface, c.nth(1 + number % 3), 0.07) for number, site in enumerate(sites)}
        wanted = {site for site in sites if self._is_selected(site)}
        chosen = {number for number, line in enumerate(lines) if line.site in wanted}
        shades = {n: c.selected if n in chosen else tints[line.site] for n, line in enumerate(lines) if line.site}
        self.text.shade(shades | {n: blend(c.surface, c.bad, 0.3) for n, line in enumerate(lines) if line.spilt_bytes})
        self.text.reveal(chosen)
        subject = f"loop {selection.loop} of {selection.stage}" if selection.loop else selection.stage
        if subject and chosen:
            self.place.say(f"{counted(len(chosen), 'line')} in {subject}")
        else:
            self.place.say(f"No code of its own for {subject}" if subject else "Click a line to select its loop")

    def _is_selected(self, site: Site) -> bool:
        """A loop's lines are those inside it; an unrolled one has only those of the nearest real loop round it."""
        selection, inspection = self.document.selection, self.editing.inspection
        nests = inspection.nests.stages if inspection else {}
        if site.stage not in nests or selection.stage is None or selection.stage not in nests:
            return False
        own = [Site(x.stage, x.name) for x in (*nests[selection.stage].outer, *nests[selection.stage].loops)]
        selected = Site(selection.stage, selection.loop or "")
        if selected not in own:
            return site.stage == selection.stage
        around = [Site(x.stage, x.name) for x in (*nests[site.stage].outer, *nests[site.stage].loops)]
        if selected in around[: around.index(site) + 1 if site in around else None]:
            return True
        present = {line.site for line in self.lines}
        return present.isdisjoint(own[own.index(selected) :]) and [site] == [s for s in own if s in present][-1:]

    def _pick(self, number: int) -> None:
        if number < len(self.lines) and (site := self.lines[number].site):
            self.editing.select_stage(site.stage, site.loop or None)

    def _go_to_spill(self) -> None:
        self.forms.setCurrentIndex(len(LANGUAGES) - 1)
        self._show()
        spills = [number for number, line in enumerate(self.lines) if line.spilt_bytes]
        self.text.go_to(next((n for n in spills if n > self.text.textCursor().blockNumber()), spills[0]))
