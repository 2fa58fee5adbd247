"""From float to int8: the samples, the budget, error against time, and each layer's type."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtCore import QPoint, Qt
from PySide6.QtGui import QGuiApplication
from PySide6.QtWidgets import QLineEdit, QMenu, QStackedWidget

from tilewright.api.flags import BITS, BLOCKS, LAYER_TYPES, USUAL_BLOCK, share
from tilewright.api.quantizing import CurvePoint, LayerChoice, Quantization
from tilewright.api.records import data_folder
from tilewright.api.samples import ImageSettings
from tilewright.service import events
from tilewright_app.studio.dialogs.files import ask_for_folder, ask_to_open, ask_to_save
from tilewright_app.studio.dialogs.images import ImagesDialog
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.panels.weight_layers import WeightLayers
from tilewright_app.studio.quantizing import Quantizing
from tilewright_app.studio.theme import colours
from tilewright_app.studio.widgets.controls import (
    Choice,
    Line,
    action,
    button,
    column,
    holding,
    label,
    menu_button,
    plain_tip,
    row,
    set_role,
    split,
)
from tilewright_app.studio.widgets.plot import Plot
from tilewright_app.studio.widgets.table import Column, Table
from tilewright_app.units import cost, counted, percent, size

INVITATION = (
    "Make an int8 model that suits this target, within an error that you allow.\n"
    "Drop real inputs here: an .npz file, or a folder of arrays or images.\n"
    "For a language model, choose 4-bit or 8-bit weights above. They need no samples."
)
BUDGET_TIP = (
    "The error that is allowed, as 0.02 or 2%: the root mean square of the difference from float, over that of the "
    "output, on samples that are kept out of calibration"
)


class QuantizePanel(Panel):
    title = "Quantise"

    def __init__(self, quantizing: Quantizing) -> None:
        super().__init__()
        self.quantizing, self.document = quantizing, quantizing.document
        self._problem = ""
        self._add_tools()
        self.plot = Plot("Error against time; the chosen model in blue", self._brief_time, _error_text)
        columns: list[Column[LayerChoice]] = [
            Column("Layer", lambda x: x.name, is_name=True),
            Column("Operator", lambda x: x.op_type, minor=True),
            Column("Error", lambda x: x.error, _error_text, "Of the outputs, when this layer alone is in int8"),
            Column("Gain", self._gain, percent, "The share of the float model's time that int8 saves here"),
            Column(
                "Type",
                self._type,
                whole=True,
                tint=lambda x: "text" if x.precision == "int8" else "warning",
            ),
        ]
        self.table = Table("Layers", columns, lambda x: x.name)
        self.table.sort_by(2, descending=True)
        self.table.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.types = {x: button(x or "By the budget", partial(self._pin, x)) for x in (*LAYER_TYPES, None)}
        self.verdict = label(wrap=True)
        self.verdict.setMargin(8)
        layers = column(
            self.table, row(label("Selected layer", "muted"), *self.types.values(), None, margin=6), spacing=0
        )
        body = column(self.verdict, split((self.plot, 4), (holding(layers), 5)), spacing=0)
        body.setStretch(1, 1)
        self.weights, self._results = WeightLayers(quantizing), QStackedWidget()
        for page in (holding(body), self.weights):
            self._results.addWidget(page)
        saved = {"error against time": self.plot, "layers": self.table, "weights": self.weights.table}
        self.set_body(self._results, self.start, saved)
        self._connect()

    def _add_tools(self) -> None:
        menu, use = QMenu(self), self.quantizing.use_samples
        kinds = "NumPy arrays (*.npz *.npy)"
        menu.addAction(action(self, "Choose a folder…", partial(ask_for_folder, self, "Samples", use)))
        menu.addAction(action(self, "Choose a file…", partial(ask_to_open, self, "Samples", kinds, use)))
        self.choose, self.samples = menu_button(menu, "Samples"), Line(indent=6)
        self.images = button("Images…", self.ask_about_images)
        self.budget = QLineEdit(placeholderText="automatic")
        self.budget.setAccessibleName("Max error")
        self.budget.setToolTip(plain_tip(BUDGET_TIP))
        self.budget.setFixedWidth(self.fontMetrics().horizontalAdvance("automatic") + 28)
        self.start = button("Quantise", self._start_or_stop, primary=True)
        self.start.setMinimumWidth(self.start.sizeHint().width())
        self.save = button("Save and open…", self._ask_to_save)
        self.kind = self._choice("Quantise to", "weights", {None: "int8"} | {n: f"{n}-bit weights" for n in BITS})
        self.block = self._choice("Block size", "block_size", {None if n == USUAL_BLOCK else n: str(n) for n in BLOCKS})
        self.block.setToolTip(plain_tip("The weights that share a scale. Smaller blocks are more exact, and larger."))
        add = self.tools.addWidget
        add(self.kind)
        self._for_weights = [add(label(" Block size ", "muted")), add(self.block)]
        self._for_int8 = [add(self.choose)]
        add(self.samples)
        self._images_place = add(self.images)
        self._for_int8 += [add(label(" Max error ", "muted")), add(self.budget)]
        add(self.start)
        add(self.save)

    def _choice(self, name: str, field: str, texts: dict[int | None, str]) -> Choice:
        choice = Choice()
        choice.setAccessibleName(name)
        choice.addItems(list(texts.values()))
        choice.activated.connect(lambda place: self.document.change_recipe(**{field: list(texts)[place]}))
        return choice

    def _connect(self) -> None:
        document, quantizing = self.document, self.quantizing
        self.budget.editingFinished.connect(self._use_budget)
        self.budget.returnPressed.connect(self._enter_budget)
        self.table.picked.connect(lambda layer: self._select(layer.name))
        self.table.opened.connect(lambda x: quantizing.pin(x.name, "int8" if x.precision == "float" else "float"))
        self.table.customContextMenuRequested.connect(self._offer_types)
        self.plot.picked.connect(lambda point: self._select(point.layer))
        quantizing.images_found.connect(self.ask_about_images)
        quantizing.failed.connect(self._failed)
        self.watch(self._show_state, quantizing.changed, document.figures_changed, document.opening)
        self.watch(self._draw, document.quantization_changed, document.recipe_changed)
        self.watch(self.weights.draw, quantizing.changed)
        self.watch(self._mark, document.selection_changed)

    def ask_about_images(self) -> None:
        def use(settings: ImageSettings) -> None:
            self.document.change_recipe(images=settings)
            self.quantizing.look()

        ImagesDialog(self, self.document.recipe.images, use).open()

    def add_types(self, menu: QMenu, layer: LayerChoice) -> None:
        for precision in self.types:
            text = f"Hold this layer to {precision}" if precision else "Leave this layer to the error budget"
            menu.addAction(entry := action(menu, text, partial(self.quantizing.pin, layer.name, precision)))
            entry.setCheckable(True)
            entry.setChecked(self.document.recipe.layers.get(layer.name) == precision)

    def _offer_types(self, at: QPoint) -> None:
        for layer in self.table.chosen():
            menu = QMenu(self)
            menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
            self.add_types(menu, layer)
            menu.popup(self.table.viewport().mapToGlobal(at))

    def _pin(self, precision: str | None) -> None:
        for layer in self.table.chosen():
            self.quantizing.pin(layer.name, precision)

    def _use_budget(self) -> bool:
        """False if the field holds none."""
        try:
            budget = share(self.budget.text()) if self.budget.text().strip() else None
        except ValueError as error:
            self.notice.warn(f"{error}.")
            return False
        self.budget.setModified(False)
        self.notice.setVisible(bool(self._problem))
        self.document.change_recipe(max_error=budget)
        return True

    def _enter_budget(self) -> None:
        if self._use_budget() and self.start.isEnabled():
            self.quantizing.start()

    def _start_or_stop(self) -> None:
        if self.quantizing.running:
            self.quantizing.stop()
        elif self.document.recipe.weights or self._use_budget():
            self.notice.hide()
            self.quantizing.start()

    def _ask_to_save(self) -> None:
        usual = self.quantizing.output
        name = usual.name if usual.is_relative_to(data_folder().absolute()) else str(usual)
        ask_to_save(self, "Save the quantised model", name, self._save)

    def _save(self, path: Path) -> None:
        self.notice.hide()
        self.quantizing.start(path)

    def _failed(self, event: events.Failed) -> None:
        ways: dict[str, Callable[[], object]] = {}
        if event.traceback:
            ways["Copy the details"] = partial(QGuiApplication.clipboard().setText, event.traceback)
        elif self.document.recipe.layers and not self.document.quantization:
            ways["Let go of the held layers"] = partial(self.document.change_recipe, layers={})
        self.notice.warn(event.message, ways)

    def _select(self, layer: str | None) -> None:
        self.table.choose(layer)
        if node := next((node for node, own in self.document.layers.items() if own.name == layer), None):
            self.document.select_node(node)
        self._enable_types()

    def _mark(self) -> None:
        if layer := self.document.layer:
            self.table.choose(layer.name)
        self._enable_types()

    def _enable_types(self) -> None:
        held = [self.document.recipe.layers.get(layer.name) for layer in self.table.chosen()]
        for precision, tool in self.types.items():
            tool.setEnabled(bool(held) and held != [precision])

    def _type(self, layer: LayerChoice) -> str:
        """A choice shows at once, though a large model takes a while to follow it."""
        held = self.document.recipe.layers.get(layer.name)
        return (
            f"{layer.precision} → {held}"
            if held not in (None, layer.precision)
            else layer.precision + ", held" * bool(held)
        )

    def _gain(self, layer: LayerChoice) -> float | None:
        result = self.document.quantization
        return max(layer.time_gained, 0) / result.before.time if result and result.before.time else None

    def _brief_time(self, time: float) -> str:
        return self.document.brief_time(time) if time > 0 else "0"

    def _show_state(self) -> None:
        document, quantizing = self.document, self.quantizing
        recipe, result, running = document.recipe, document.quantization, quantizing.running
        samples, bits = recipe.in_effect.samples, recipe.weights
        self.kind.setCurrentIndex((None, *BITS).index(bits))
        self.block.setCurrentText(str(recipe.block_size or USUAL_BLOCK))
        for place in (*self._for_int8, *self._for_weights):
            place.setVisible((place in self._for_weights) == bool(bits))
        self._results.setCurrentIndex(bool(bits))
        self.samples.say(": ".join(filter(None, [samples.name, quantizing.summary])) if samples else "")
        self._images_place.setVisible(quantizing.has_images and not bits)
        if not self.budget.isModified():
            self.budget.setText("" if recipe.max_error is None else f"{recipe.max_error:g}")
        self.start.setText("Stop" if running else "Quantise")
        self.start.setEnabled(bool(running or (quantizing.can_start and document.is_open)))
        self.save.setEnabled(bool(quantizing.weights or (result and result.within_budget)) and quantizing.is_current)
        set_role(self.start, "" if self.save.isEnabled() else "primary")
        set_role(self.save, "primary" if self.save.isEnabled() else "")
        self._enable_types()
        if (problem := "" if bits else quantizing.problem) != self._problem:
            self._problem = problem
            self.notice.warn(self._problem, {"Images…": self.ask_about_images} if quantizing.has_images else {})
            self.notice.setVisible(bool(self._problem))
        if quantizing.weights if bits else result:
            self.verdict.setEnabled(quantizing.is_current)
            self.show_body()
        elif running and (doing := document.activities.get(id(running))):
            self.show_placeholder(f"{doing.activity}…" + f" {doing.done:,} of {doing.total:,}" * bool(doing.total))
        else:
            self.show_placeholder("Press Quantise." if bits or quantizing.summary else INVITATION)

    def _draw(self) -> None:
        result, c = self.document.quantization, colours()
        self.table.set_rows(result.layers if result else ())
        if result is None:
            return
        self._mark()
        self.verdict.setText(_verdict(result))
        set_role(self.verdict, "" if result.within_budget else "bad")
        places, chosen = [(x.time, x.error) for x in result.curve], (result.after.time, result.error)
        times, errors = zip(*places, chosen, (result.before.time, 0), strict=True)
        across, highest = (min(times) * 0.95, max(times) * 1.03), max(*errors, 1e-6)
        self.plot.draw_line("path", places, c.line, dashed=True)
        for name, colour, measured in (("estimated", c.muted, False), ("measured", c.nth(1), True)):
            points = [point for point in result.curve if point.measured == measured]
            own, tip = [(x.time, x.error) for x in points], partial(_describe, result.unit)
            self.plot.draw_points(name, own, colour, keys=points, size=9 if measured else 6, describe=tip)
        self.plot.draw_points("chosen", [chosen], c.accent, size=13, solid=True)
        self.plot.draw_points("float", [(result.before.time, 0)], c.text, size=7, solid=True)
        self.plot.draw_text("float name", (result.before.time, 0), "float", (1.2, 0.5))
        self.plot.erase("budget")
        if result.max_error <= 4 * highest:  # A far larger one would flatten the curve.
            highest = max(highest, result.max_error)
            self.plot.draw_line("budget", [(x, result.max_error) for x in across], c.warning, dashed=True)
            self.plot.draw_text("budget name", (across[0], result.max_error), "max error", (0, 1))
        self.plot.set_range(across, (0, highest * 1.15))


def _error_text(error: float) -> str:
    return f"{error:.2g}"


def _describe(unit: str, point: CurvePoint) -> str:
    change = f"With '{point.layer}' in {point.precision} too" if point.layer else "The narrowest model"
    return plain_tip(
        f"{change}: error {point.error:.2g}{', estimated' * (not point.measured)}, {cost(point.time, unit)}"
    )


def _verdict(result: Quantization) -> str:
    before, after, kinds = result.before, result.after, Counter(layer.precision for layer in result.layers)
    budget = f"{'within' if result.within_budget else 'over'} {result.max_error:g}"
    facts = [f"Error {result.error:.2g} on {counted(result.held_out_samples, 'held-out sample')}, {budget}"]
    facts += [] if result.top1_agreement is None else [f"top-1 agreement {percent(result.top1_agreement)}"]
    times = " → ".join("about " * (not x.measured) + cost(x.time, result.unit) for x in (before, after))
    facts += [f"{size(before.bytes)} → {size(after.bytes)}", times]
    facts.append(", ".join(f"{counted(count, 'layer')} in {kind}" for kind, count in kinds.most_common()))
    remarks = [*["raise Max error, or widen more layers, to save it"] * (not result.within_budget), *result.warnings]
    return "\n".join([" · ".join(facts), *(f"{remark[:1].upper()}{remark[1:]}." for remark in remarks)])
