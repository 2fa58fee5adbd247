"""The model graph: kernels as cards that hold the nodes fused into them, coloured by a figure."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Literal

from PySide6.QtCore import QPoint, Signal
from PySide6.QtWidgets import QComboBox, QMenu

from tilewright.api.figures import KernelFigures
from tilewright.api.quantizing import LayerChoice
from tilewright.graph.model import Graph
from tilewright_app.facts import Subject
from tilewright_app.studio.graph.cards import Card, Chip, Diagram, Scene
from tilewright_app.studio.graph.diagrams import file_diagram, folded, kernel_diagram, node_diagram
from tilewright_app.studio.graph.painting import Marks, chip_width
from tilewright_app.studio.graph.view import GraphView, Minimap
from tilewright_app.studio.inspecting import Inspecting
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.widgets.controls import Line, action, column, holding, menu_button, row, search_field
from tilewright_app.units import counted, percent, shape_text, size

COLOURINGS = {
    "Time": "orange is slow",
    "Memory": "orange moves most bytes",
    "Roofline": "orange is far below it",
    "Plain": "not coloured",
    "Error": "orange errs most in int8",
}
ERROR = "Error"
"""A further colouring, while the model has been quantised."""
NO_MATCH = "Nothing matches"

Picture = Literal["kernels", "nodes", "file"]


class ModelGraphPanel(Panel):
    title = "Model graph"
    menu_asked = Signal(QPoint)
    loops_asked = Signal()
    picked = Signal()
    """The user has picked something here."""

    def __init__(self, inspecting: Inspecting, *, file_only: bool = False) -> None:
        super().__init__()
        document = inspecting.document
        self.inspecting, self.document, self._file_only = inspecting, document, file_only
        self.view = GraphView(self.title, self._describe)
        self.search = search_field("Find")
        self.colouring = QComboBox()
        self.colouring.setAccessibleName("Colour the graph by")
        self.colouring.setToolTip("Colour by time, by memory traffic, or by distance from the roofline")
        self.colouring.addItems([name for name in COLOURINGS if name != ERROR])
        self.fused = action(self, "Group fused nodes into kernels", self._lay_out)
        self.folding = action(self, "Fold repeated blocks", self._refold)
        self.whole_file = action(self, "Show the file's own nodes", self._refold)
        self.status = Line(role="muted", indent=8)
        self._unfolded: set[str] = set()
        self._picture: Picture = "nodes"
        self._graph: Graph | None = None
        self._revealed: tuple[object, ...] | None = () if file_only else None
        """The selection that was last brought into sight. The first is not, so that a model opens on its start."""
        self._add_tools()
        body = holding(column(row(self.view, Minimap(self.view), spacing=0), self.status, spacing=0))
        self.set_body(body, self.view, {"graph": self.view})
        self.view.picked.connect(self._pick)
        self.view.opened.connect(self._open)
        self.view.menu_asked.connect(self.menu_asked)
        self.search.textChanged.connect(lambda: self._find(0))
        self.search.returnPressed.connect(lambda: self._find(1))
        document.graph_changed.connect(self._follow)
        document.quantization_changed.connect(self._offer_errors)
        self.watch(self._follow_file, inspecting.changed)
        self.watch(self._colour, document.figures_changed, self.colouring.currentIndexChanged)
        self.watch(self._mark, document.selection_changed)

    def _add_tools(self) -> None:
        menu = QMenu(self)
        for toggle in (self.fused, self.folding, self.whole_file):
            toggle.setCheckable(True)
            toggle.setChecked(toggle is not self.whole_file)
            toggle.setVisible(toggle is self.folding or not self._file_only)
            menu.addAction(toggle)
        menu.addSeparator()
        menu.addAction(action(self, "Zoom in\t+ or Ctrl+wheel", lambda: self.view.zoom_by(1.25)))
        menu.addAction(action(self, "Zoom out\t−", lambda: self.view.zoom_by(0.8)))
        menu.addAction(action(self, "Fit the whole graph\t0", self.view.fit))
        for widget in (self.search, self.colouring, menu_button(menu, "Grouping and zoom", "tune-variant")):
            self.tools.addWidget(widget).setVisible(widget is not self.colouring or not self._file_only)

    def _offer_errors(self) -> None:
        if (place := self.colouring.findText(ERROR)) < 0 and self.document.quantization:
            self.colouring.addItem(ERROR)
            self.colouring.setCurrentText(ERROR)
        elif place >= 0 and not self.document.quantization:
            self.colouring.setCurrentIndex(self.colouring.currentIndex() % place)
            self.colouring.removeItem(place)
        self.invalidate(self._colour)

    def _refold(self) -> None:
        self._unfolded.clear()
        self._lay_out()

    @property
    def _wants_file(self) -> bool:
        return self._file_only or self.whole_file.isChecked()

    def _follow(self) -> None:
        """A picture of nodes stays as it is when only the kernels change."""
        if not self._wants_file and (self.fused.isChecked() or self.document.graph is not self._graph):
            self._lay_out()

    def _follow_file(self) -> None:
        if self._wants_file:
            self._lay_out()
        elif self.status.text() == NO_MATCH:
            self._find(0)

    def _lay_out(self) -> None:
        graph = self._graph = self.document.graph
        kernels = self.document.kernels if self.fused.isChecked() else None
        unfolded = set(self._unfolded) if self.folding.isChecked() else None
        picture: Picture = "file" if self._wants_file else "kernels" if kernels else "nodes"
        self.fused.setEnabled(picture != "file")
        draw: Callable[[], Diagram] | None = None
        if picture == "file":
            self.inspecting.ask()
            draw = partial(file_diagram, facts) if (facts := self.inspecting.facts) else None
        elif graph:
            draw = partial(kernel_diagram, kernels, graph) if kernels else partial(node_diagram, graph)

        def work() -> Scene:
            assert draw is not None
            return Scene(draw() if unfolded is None else folded(draw(), unfolded), chip_width)

        def done(scene: Scene) -> None:
            is_new = picture != self._picture and "file" in (picture, self._picture)
            self._picture, self._revealed = picture, () if is_new and not self._file_only else self._revealed
            self.show_body()
            self.view.set_scene(scene)
            self._colour()
            if scene.refused and self.view.marks.current is None:
                self._select(scene.cards[scene.refused[0]], None)

        if draw is not None:
            self.document.client.background.run(self, "layout", work, done)

    def _kernels_of(self, card: Card) -> list[str]:
        links, fates, keys = self.document.links, self.inspecting.fates, [part.key for part in card.unfolded]
        if card.kind == "port" or links is None:
            return []
        if self._picture == "file":
            return list({name for key in keys for name in fates.kernel_names.get(int(key), ())}) if fates else []
        return keys if self._picture == "kernels" else list({links.of_node[k].name for k in keys if k in links.of_node})

    def _figures_of(self, card: Card) -> list[KernelFigures]:
        return [figures for name in self._kernels_of(card) if (figures := self.document.figures_of(name))]

    def _layers_of(self, card: Card) -> list[LayerChoice]:
        document, keys = self.document, [part.key for part in card.unfolded if part.kind != "port"]
        if self._picture == "file":
            found = [layer for layer in document.layers.values() if str(layer.node) in keys]
        else:
            kernels = document.links.kernels if document.links and self._picture == "kernels" else {}
            nodes = (node for key in keys for node in (kernels[key].nodes if key in kernels else (key,)))
            found = [document.layers[node] for node in nodes if node in document.layers]
        return list(dict.fromkeys(found))

    def _error_overlay(self) -> tuple[Sequence[float], Sequence[str]]:
        """A card shows its worst layer."""
        worst = [max(self._layers_of(card), key=lambda x: x.error, default=None) for card in self.view.scene.cards]
        most = max((layer.error for layer in worst if layer), default=0) or 1
        return [x.error / most if x else 0 for x in worst], [f"{x.error:.2g} {x.precision}" if x else "" for x in worst]

    def _overlay(self) -> tuple[Sequence[float], Sequence[str]]:
        """A stack is as hot as the hottest card in it, and shows their total."""
        if self.colouring.currentText() == ERROR:
            return self._error_overlay()
        groups, choice = [self._figures_of(card) for card in self.view.scene.cards], self.colouring.currentText()
        if choice == "Plain" or not any(groups):
            return (), ()
        if choice == "Roofline":
            shares = [min((min(1, f.share_of_roofline) for f in group), default=None) for group in groups]
            return [0 if s is None else 1 - s for s in shares], ["" if s is None else percent(s) for s in shares]
        amounts = [[f.seconds if choice == "Time" else f.bytes for f in group] for group in groups]
        most = max(max(group, default=0) for group in amounts) or 1
        text = cache(self.document.brief_time if choice == "Time" else size)
        texts = [text(sum(group)) if group else "" for group in amounts]
        return [max(group, default=0) / most for group in amounts], texts

    def _colour(self) -> None:
        self.view.marks = Marks(*self._overlay())
        self._mark()

    def _mark(self) -> None:
        current, related, chip = self._marked()
        self.view.set_marks(replace(self.view.marks, current=current, related=related, chip=chip))
        if current is not None and self._place != self._revealed and self._revealed is not None:
            self.view.reveal(current)
        self._revealed = self._place if current is not None or self._revealed is not None else None
        if not self.search.text():
            self._describe_model()

    @property
    def _place(self) -> tuple[object, ...]:
        selection = self.document.selection
        return selection.kernel, selection.node, selection.value, selection.subject

    def _marked(self) -> tuple[int | None, set[int], str | None]:
        """The current card, those that belong with it, and the current chip."""
        document, scene, description = self.document, self.view.scene, self.inspecting.description
        selection, kernel, figures = document.selection, document.kernel, document.kernel_figures
        key, chip, port = selection.node, selection.node, selection.value
        siblings: Iterable[str] = kernel.nodes if kernel else ()
        if self._picture == "kernels":
            key, siblings = selection.kernel, figures.kernels if figures else ()
        elif self._picture == "file" and description:
            (kind, number), origins = self.inspecting.subject, fates.origins if (fates := self.inspecting.fates) else {}
            port = description.tensors[number].name if kind == "tensor" else None
            node = number if kind == "node" else description.producers.get(number) if kind == "tensor" else None
            key = chip = None if node is None else str(description.outermost(node))
            siblings = [str(description.outermost(origins[name])) for name in siblings if name in origins]
        current = scene.ports.get(port or "", scene.numbers.get(key or ""))
        return current, {scene.numbers[key] for key in siblings if key in scene.numbers}, chip

    def _describe_model(self) -> None:
        graph, kernels, description = self.document.graph, self.document.kernels, self.inspecting.description
        if self._picture == "file" and description:
            refused = sum(self.view.scene.cards[number].kind == "box" for number in self.view.scene.refused)
            self.status.say(
                f"{counted(len(description.main), 'node')} in the file" + f" · {refused:,} refused" * bool(refused)
            )
        elif graph and kernels:
            summary = f"{counted(len(graph.nodes), 'node')} in {counted(len(kernels.kernels), 'kernel')}"
            self.status.say(f"{summary} · {COLOURINGS[self.colouring.currentText()]}")
        elif graph:
            self.status.say(counted(len(graph.nodes), "node"))

    def _pick(self, card: Card, chip: Chip | None) -> None:
        """What was picked is in sight already, and must stay under the pointer for a second click."""
        self._select(card, chip)
        self._revealed = self._place
        self.picked.emit()

    def _select(self, card: Card, chip: Chip | None) -> None:
        links, description, key = self.document.links, self.inspecting.description, card.unfolded[0].key
        if self._picture == "file":
            if description:
                is_port = card.kind == "port"
                self.inspecting.select(
                    Subject("tensor", description.named[key]) if is_port else Subject("node", int(key))
                )
        elif card.kind == "port":
            kernel = links.of_value.get(links.stored(key)) if links else None
            self.document.select_kernel(kernel.name if kernel else None)
            self.document.select(value=key)
        elif self._picture == "kernels" and links:
            self.document.select_kernel(key, chip.key if chip else None)
        else:
            self.document.select_node(chip.key if chip and chip.key else key)

    def _open(self, card: Card) -> None:
        if card.kind == "stack":
            self._unfold(card)
        elif card.kind == "box":
            self.loops_asked.emit()

    def _unfold(self, card: Card) -> None:
        self._unfolded.add(card.key)
        self.view.untouched = False
        self._lay_out()

    def _find(self, step: int) -> None:
        """Selects the first node whose name, operator or tensors match, or the next after the selected one."""
        if not (text := self.search.text().casefold()):
            self._describe_model()
            return
        if not (found := self._matches(text)):
            self.status.say(NO_MATCH)
            return
        selected = self.inspecting.subject if isinstance(found[0], Subject) else self.document.selection.node
        position = (found.index(selected) + step) % len(found) if step and selected in found else 0
        if isinstance(match := found[position], Subject):
            self.inspecting.select(match)
        else:
            self.document.select_node(match)
        self.status.say(f"Match {position + 1:,} of {len(found):,}; Enter goes to the next")
        self.picked.emit()
        if (number := self._marked()[0]) is not None:
            self.view.reveal(number)
            if self.view.scene.cards[number].kind == "stack":
                self._revealed = ()
                self._unfold(self.view.scene.cards[number])

    def _matches(self, text: str) -> Sequence[str | Subject]:
        """Among the compiled nodes, or else among the file's, with the weights that they read."""
        graph, description = self.document.graph, self.inspecting.description
        nodes = graph.nodes if graph and self._picture != "file" else ()
        if found := [n.name for n in nodes if any(text in word.casefold() for word in (n.name, n.op_type, *n.outputs))]:
            return found
        self.inspecting.ask()
        if description is None:
            return []
        named = {k for k, tensor in enumerate(description.tensors) if text in tensor.name.casefold()}
        unmade = named - description.producers.keys()
        return [
            Subject("node", number)
            for number, node in enumerate(description.nodes)
            if text in f"{node.name}\n{node.op_type}".casefold()
            or not (named.isdisjoint(node.writes) and unmade.isdisjoint(node.reads))
        ]

    def _describe(self, card: Card, chip: Chip | None) -> str:
        graph, facts = self.document.graph, self.inspecting.facts
        if self._picture == "file" and facts and card.kind == "box":
            return "\n".join(
                [facts.title(Subject("node", int(card.key))), *(facts.causes_in(int(card.key)) or [card.caption])]
            )
        node = next((node for node in graph.nodes if chip and node.name == chip.key), None) if graph else None
        if graph and node:
            values = [("in", name) for name in node.inputs] + [("out", name) for name in node.outputs]
            lines = [f"{node.op_type}  {node.name}", *(f"{name} = {text}" for name, text in node.attributes.items())]
            shapes = (f"{side}: {n}  {graph.values[n].dtype} {shape_text(graph.values[n].shape)}" for side, n in values)
            kept = (f"keeps {own}" for name in node.outputs for own in graph.values[name].kept)
            return "\n".join([*lines, *shapes, *kept])
        if card.kind == "stack":
            return f"{len(card.members)} more like those above. Double-click to unfold them."
        times = (f"{self.document.time(f.seconds)}, {f.finding}" for f in self._figures_of(card))
        errors = (f"{x.name}: {x.precision}; in int8 its error is {x.error:.2g}" for x in self._layers_of(card))
        return "\n".join([card.key, card.caption, *times, *errors])
