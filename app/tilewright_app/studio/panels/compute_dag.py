"""The selected kernel's compute DAG, beside each stage's expression."""

from collections.abc import Iterator

from PySide6.QtCore import QPoint, Signal

from tilewright.api.legend import Legend
from tilewright.schedule.stage import Stage
from tilewright.schedule.state import State
from tilewright.tensor.printing import stage_text
from tilewright_app.studio.editing import Editing
from tilewright_app.studio.graph.cards import Card, Chip, Diagram, Scene
from tilewright_app.studio.graph.painting import Marks, chip_width
from tilewright_app.studio.graph.view import GraphView
from tilewright_app.studio.names import brief_name, stage_title, with_brief_names
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.theme import colours
from tilewright_app.studio.widgets.code import CodeView
from tilewright_app.studio.widgets.controls import Line, split
from tilewright_app.units import shape_text, size


class ComputeDagPanel(Panel):
    title = "Compute DAG"
    menu_asked = Signal(QPoint)

    def __init__(self, editing: Editing) -> None:
        super().__init__()
        self.editing, self.document = editing, editing.document
        self.view = GraphView(self.title, self._describe)
        self.text = CodeView("Stages", wrap=True)
        self.heading = Line(indent=6)
        self._stage_of_line: list[str] = []
        self.tools.addWidget(self.heading)
        self.set_body(split((self.view, 1), (self.text, 1)), self.view, {"compute DAG": self.view})
        self.view.picked.connect(lambda card, _: editing.select_stage(card.key))
        self.view.menu_asked.connect(self.menu_asked)
        self.text.picked.connect(lambda line: editing.select_stage(self._stage_of_line[line]))
        self.watch(self._fill, editing.inspected, self.document.opening)
        self.watch(self._follow, editing.inspected, self.document.opening, self.document.selection_changed)

    def _fill(self) -> None:
        inspection, figures = self.editing.inspection, self.document.kernel_figures
        if inspection is None or figures is None:
            self.show_placeholder(self.editing.absence("what it computes"))
            return
        self.show_body()
        rules, names = self.document.source.schedule_rules, (figures.workload.hash, figures.workload.form)
        marks = [f"schedule_rule={name}" for place, name in rules.items() if place.startswith(names)]
        self.heading.say(" · ".join([figures.label, figures.shape, inspection.schedule.variant, *marks]))
        self.view.untouched = True
        self.view.set_scene(Scene(stage_diagram(inspection.legend), chip_width))
        lines = [
            (stage.name, line) for stage in inspection.state.stages for line in _definition(inspection.legend, stage)
        ]
        self._stage_of_line = [name for name, _ in lines]
        self.text.set_code("\n".join(line for _, line in lines), "python")

    def _follow(self) -> None:
        stage = self.document.selection.stage
        current = self.view.scene.numbers.get(stage or "")
        self.view.set_marks(Marks(current=current))
        if current is not None:
            self.view.reveal(current)
        lines = [number for number, name in enumerate(self._stage_of_line) if name == stage]
        lines = [number for number in lines if self.text.document().findBlockByNumber(number).text()]
        self.text.shade(dict.fromkeys(lines, colours().selected))
        self.text.reveal(lines[-1:], margin=3)

    def _describe(self, card: Card, _: Chip | None) -> str:
        inspection = self.editing.inspection
        if inspection is None or card.key not in inspection.state:
            return ""
        stage = inspection.state[card.key]
        lines = [inspection.legend.source(stage.name), _axes(inspection.legend, stage)]
        return "\n".join(filter(None, [*lines, "" if stage.is_placeholder else stage_text(stage.tensor)]))


def stage_diagram(legend: Legend) -> Diagram:
    state = legend.state
    numbers = {stage.name: number for number, stage in enumerate(state.stages)}
    cards = [
        Card(
            "box",
            stage.name,
            " · ".join(_placement(state, stage)),
            f"{stage.tensor.dtype} {shape_text(legend.shape(stage.name))}",
            (Chip(stage_title(legend, stage.name)),),
        )
        for stage in state.stages
    ]
    return Diagram(
        cards, [(numbers[source], numbers[stage.name]) for stage in state.stages for source in stage.sources]
    )


def _placement(state: State, stage: Stage) -> Iterator[str]:
    if stage.is_placeholder:
        yield "constant" if stage.tensor.constant else "input"
        yield from ["packed"] * stage.packed + ["prefetched"] * stage.prefetched
        return
    if stage.is_cache:
        yield f"{stage.scope} cache"
    if state.is_output(stage.name):
        yield "output"
    yield "inlined" if stage.inlined else f"in {stage.site.loop} of {stage.site.stage}" if stage.site else "at the root"


def _axes(legend: Legend, stage: Stage) -> str:
    if not stage.is_placeholder:
        return ", ".join(f"{axis}: {word}" for axis, word in legend.axes(stage.name).items())
    words = legend.words.get(stage.name, ())
    return f"[{', '.join(word or '?' for word in words)}]" if any(words) else ""


def _definition(legend: Legend, stage: Stage) -> Iterator[str]:
    tensor, state, axes = stage.tensor, legend.state, _axes(legend, stage)
    source = (
        brief_name(legend.part(stage.name)) if stage.is_placeholder else with_brief_names(legend.source(stage.name))
    )
    facts = [" ".join(source.splitlines())] if source else []
    facts += [f"{tensor.dtype} {shape_text(legend.shape(stage.name))}", size(tensor.bytes), *_placement(state, stage)]
    facts += [f"layout {tensor.storage}"] * (not tensor.storage.is_plain) + [f"rule {tensor.rule}"] * bool(tensor.rule)
    if stage.is_placeholder:
        yield f"{stage.name}  # {', '.join(filter(None, [*facts, axes]))}"
    else:
        yield from ("", f"# {', '.join(facts)}", *[f"# {axes}"] * bool(axes), stage_text(tensor))
