"""Quantising a model: its samples, the run, and choices that follow one another faster than the engine answers."""

from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject, Signal

from tilewright.api.options import Recipe
from tilewright.api.quantizing_weights import QuantizedWeights
from tilewright.api.samples import ImageSettings, holds_images, samples_for
from tilewright.errors import UserError
from tilewright.service import commands, events
from tilewright_app.studio.document import Document


def _basis(recipe: Recipe) -> object:
    """What a result is dropped for, where other choices only change it."""
    return None if recipe.weights else (recipe.samples, recipe.images)


class Quantizing(QObject):
    changed = Signal()
    failed = Signal(object)
    images_found = Signal()
    """Among new samples, and nothing is stated of them."""
    saved = Signal(object)

    def __init__(self, document: Document) -> None:
        super().__init__(document)
        self.document = document
        self.running: commands.Quantize | None = None
        self.summary = self.problem = ""
        """What the samples are, or why they cannot be used."""
        self.has_images = False
        self.weights: QuantizedWeights | None = None
        """The result, where only they are quantised."""
        self._saved: dict[int | None, Path] = {}
        self._shown_for: Recipe | None = None
        document.opening.connect(self._forget)
        document.recipe_changed.connect(self._follow)

    @property
    def output(self) -> Path:
        """Where such a model was last saved, or would be."""
        path, bits = self.document.source.path, self.document.recipe.weights
        return self._saved.get(bits) or path.with_name(f"{path.stem}_{f'q{bits}' if bits else 'int8'}.onnx")

    @property
    def can_start(self) -> bool:
        return bool(self.document.recipe.samples or self.document.recipe.weights)

    @property
    def is_current(self) -> bool:
        """Whether the result is that of the choices on screen."""
        return self.running is None and self._shown_for == self.document.recipe

    def use_samples(self, path: Path) -> None:
        def use(has_images: bool) -> None:
            images = self.document.recipe.images if has_images else ImageSettings()
            self.document.change_recipe(samples=path, images=images, weights=None)
            self.look()
            if has_images and not images.stated:
                self.images_found.emit()

        self.document.client.background.run(self, "kind", partial(holds_images, path), use)

    def look(self) -> None:
        """At the samples' headers."""
        source, recipe = self.document.source, self.document.recipe

        def work() -> tuple[bool, str, str]:
            assert recipe.samples is not None
            try:
                return holds_images(recipe.samples), samples_for(source, recipe.samples, recipe.images).summary, ""
            except UserError as error:
                return holds_images(recipe.samples), "", str(error)

        def show(found: tuple[bool, str, str]) -> None:
            self.has_images, self.summary, self.problem = found
            self.changed.emit()

        if recipe.samples and not source.cut_inputs:
            self.document.client.background.run(self, "samples", work, show)

    def pin(self, layer: str, precision: str | None) -> None:
        """None leaves it to the budget."""
        others = {name: own for name, own in self.document.recipe.layers.items() if name != layer}
        self.document.change_recipe(layers=others | ({layer: precision} if precision else {}))

    def start(self, output: Path | None = None) -> None:
        if self.running is None:
            self.running = commands.Quantize(self.document.number, self.document.recipe, output)
            self.document.send(self.running, self._receive, "Quantising")
            self.changed.emit()

    def stop(self) -> None:
        if self.running:
            self.document.send(commands.Cancel(self.running))

    def _follow(self) -> None:
        """Another budget or pin is quick, so it needs no click. Other samples take a new calibration."""
        shown, recipe = self._shown_for, self.document.recipe
        if shown and _basis(shown) != _basis(recipe):
            self._forget()
        elif shown and shown != recipe:
            self.start()
        self.changed.emit()

    def _forget(self) -> None:
        self._shown_for = self.weights = None
        self.document.show_quantization(None)
        self.look()

    def _receive(self, event: events.Event) -> None:
        command = event.command
        assert isinstance(command, commands.Quantize)
        if isinstance(event, events.Quantized):
            self._shown_for = command.recipe
            if isinstance(event.result, QuantizedWeights):
                self.weights = event.result
            else:
                self.document.show_quantization(event.result)
            if command.output:
                self._saved[command.recipe.weights] = command.output
                self.saved.emit(command.output)
        elif isinstance(event, events.Done | events.Failed):
            self.running = None
            if isinstance(event, events.Failed):
                self.failed.emit(event)
            elif not event.cancelled:
                self._follow()
        self.changed.emit()
