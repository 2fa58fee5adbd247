"""Quantising a model: its samples, the run, and choices that follow one another faster than the engine answers."""

from functools import partial
from pathlib import Path

from PySide6.QtCore import QObject, Signal

from tilewright.api.options import Recipe
from tilewright.api.samples import ImageSettings, holds_images, samples_for
from tilewright.errors import UserError
from tilewright.service import commands, events
from tilewright_app.studio.document import Document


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
        self.output = document.source.path.with_name(f"{document.source.path.stem}_int8.onnx")
        """Where the model was last saved, or would be."""
        self._shown_for: Recipe | None = None
        document.opening.connect(self._forget)
        document.recipe_changed.connect(self._follow)

    @property
    def is_current(self) -> bool:
        """Whether the result is that of the choices on screen."""
        return self.running is None and self._shown_for == self.document.recipe

    def use_samples(self, path: Path) -> None:
        def use(has_images: bool) -> None:
            images = self.document.recipe.images if has_images else ImageSettings()
            self.document.change_recipe(samples=path, images=images)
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
        if shown and (shown.samples, shown.images) != (recipe.samples, recipe.images):
            self._forget()
        elif shown and shown != recipe:
            self.start()
        self.changed.emit()

    def _forget(self) -> None:
        self._shown_for = None
        self.document.show_quantization(None)
        self.look()

    def _receive(self, event: events.Event) -> None:
        command = event.command
        assert isinstance(command, commands.Quantize)
        if isinstance(event, events.Quantized):
            self._shown_for = command.recipe
            self.document.show_quantization(event.result)
            if command.output:
                self.output = command.output
                self.saved.emit(command.output)
        elif isinstance(event, events.Done | events.Failed):
            self.running = None
            if isinstance(event, events.Failed):
                self.failed.emit(event)
            elif not event.cancelled:
                self._follow()
        self.changed.emit()
