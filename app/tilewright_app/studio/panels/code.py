"""The code that a schedule gives: loop IR, LLVM IR and assembly, linked to the loops."""

import re
from functools import partial

from PySide6.QtWidgets import QTabBar

from tilewright.api.listing import CodeLine
from tilewright.schedule.stage import Site
from tilewright_app.studio.listing import Listing
from tilewright_app.studio.names import loop_title, stage_title
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.theme import blend, colours
from tilewright_app.studio.widgets.code import CodeView, load_lexers
from tilewright_app.studio.widgets.controls import Line, action, column, holding
from tilewright_app.units import counted

LEXERS = {"Loop IR": "python", "LLVM IR": "llvm", "Assembly": "gas", "PTX": "ptx"}
INSTRUCTION = re.compile(r"\s+((?:@\S+\s+)?[a-z]\S*)\s*(.*?)\s*((?:#|//|@) .*)?")


def in_columns(line: str) -> str:
    """LLVM parts the fields of an instruction by tabs, which long mnemonics overrun."""
    found = INSTRUCTION.fullmatch(line)
    return f"    {found[1].expandtabs(1):<17} {found[2]:<34} {found[3] or ''}".rstrip() if found else line.expandtabs(4)


class CodePanel(Panel):
    title = "Code"

    def __init__(self, listing: Listing) -> None:
        super().__init__()
        self.listing, self.editing, self.document = listing, listing.editing, listing.document
        self.forms, self.text = QTabBar(), CodeView(self.title)
        self.forms.setAccessibleName("Language")
        self.finding, self.place = Line(), Line(role="muted", indent=8)
        self.finding.setContentsMargins(12, 0, 0, 0)
        self.next_spill = action(self, "Next spill", self._go_to_spill, tip="Show the next spill in the assembly")
        self.tools.addWidget(self.forms)
        self.tools.addWidget(self.finding)
        self.tools.addAction(self.next_spill)
        self.set_body(holding(column(self.text, self.place, spacing=0)), self.text, {"code": self.text})
        self.text.picked.connect(self._pick)
        self.document.target_changed.connect(self._load_lexers)
        self.watch(listing.ask, self.editing.inspected, self.document.figures_changed)
        self.watch(self._fill, listing.changed, self.editing.inspected)
        self.watch(self._show, listing.changed, self.document.selection_changed, self.forms.currentChanged)

    @property
    def language(self) -> str:
        return self.forms.tabText(self.forms.currentIndex())

    @property
    def lines(self) -> list[CodeLine]:
        return self.listing.forms.get(self.language, [])

    def _load_lexers(self) -> None:
        self.document.client.background.run(self, "lexers", partial(load_lexers, LEXERS.values()), lambda _: None)

    def _fill(self) -> None:
        listing = self.listing
        if self.editing.inspection is None:
            self.show_placeholder(self.editing.absence("its code"))
        elif listing.problem:
            self.show_placeholder(f"This schedule does not compile: {listing.problem}\nUndo goes back to the last one.")
        elif listing.forms:
            self.show_body()
            self._offer(list(listing.forms))
        widths = [line.spilt_bytes for line in listing.forms.get("Assembly", ()) if line.spilt_bytes]
        self.next_spill.setVisible(bool(widths))
        self.finding.say(*self._finding(widths))

    def _offer(self, languages: list[str]) -> None:
        """With another target, the view stays on the final code if it was there."""
        if languages != [self.forms.tabText(number) for number in range(self.forms.count())]:
            chosen = self.language or languages[0]
            while self.forms.count():
                self.forms.removeTab(0)
            for language in languages:
                self.forms.addTab(language)
            self.forms.setCurrentIndex(languages.index(chosen if chosen in languages else languages[-1]))

    def _finding(self, spills: list[int]) -> tuple[str, str]:
        if self.listing.is_compiling:
            return "Compiling…", "muted"
        if "Assembly" not in self.listing.forms:  # a GPU's driver allocates the registers
            return "\n".join(launch.text for launch in self.listing.launches), "muted"
        if vectors := sum(width >= 16 for width in spills):
            return f"{counted(vectors, 'vector spill')} in innermost loops: try a smaller tile", "bad"
        if spills:
            return f"{counted(len(spills), 'scalar spill')} in innermost loops", "warning"
        return "No register spills in innermost loops", "good"

    def _show(self) -> None:
        c, lines, selection = colours(), self.lines, self.document.selection
        texts = (in_columns(x.text) if self.language in ("Assembly", "PTX") else x.text for x in lines)
        self.text.set_code("\n".join(texts), LEXERS.get(self.language, "c"))
        sites = dict.fromkeys(line.site for line in lines if line.site)
        tints = {site: blend(c.surface, c.nth(1 + number % 3), 0.07) for number, site in enumerate(sites)}
        wanted = {site for site in sites if self._is_selected(site)}
        chosen = {number for number, line in enumerate(lines) if line.site in wanted}
        shades = {n: c.selected if n in chosen else tints[line.site] for n, line in enumerate(lines) if line.site}
        self.text.shade(shades | {n: blend(c.surface, c.bad, 0.3) for n, line in enumerate(lines) if line.spilt_bytes})
        self.text.reveal(chosen)
        subject, inspection = selection.stage, self.editing.inspection
        if inspection and selection.stage is not None and selection.stage in inspection.state:
            subject = stage_title(inspection.legend, selection.stage)
            if selection.loop:
                subject = f"loop {loop_title(inspection.legend, selection.stage, selection.loop)} of {subject}"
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
        self.forms.setCurrentIndex(self.forms.count() - 1)
        self._show()
        spills = [number for number, line in enumerate(self.lines) if line.spilt_bytes]
        self.text.go_to(next((n for n in spills if n > self.text.textCursor().blockNumber()), spills[0]))
