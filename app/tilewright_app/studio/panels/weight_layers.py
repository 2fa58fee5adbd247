"""What quantising only the weights does: to the file's size, and to each layer."""

from PySide6.QtWidgets import QWidget

from tilewright_app.studio.quantizing import Quantizing
from tilewright_app.studio.widgets.controls import button, column, label, row
from tilewright_app.studio.widgets.table import Column, Table
from tilewright_app.units import counted, size

ERROR_TIP = "The root mean square of the change in its weights, over that of the weights"
Layer = tuple[str, str, float | None]
"""Its name, operator and error. One that is held to float has no error."""


class WeightLayers(QWidget):
    def __init__(self, quantizing: Quantizing) -> None:
        super().__init__()
        self.quantizing = quantizing
        columns: list[Column[Layer]] = [
            Column("Layer", lambda x: x[0], is_name=True),
            Column("Operator", lambda x: x[1], minor=True),
            Column("Error", lambda x: x[2], "{:.2g}".format, ERROR_TIP),
            Column("Type", self._type, whole=True, tint=lambda x: "warning" if self._is_held(x) else "text"),
        ]
        self.table = Table("Weights", columns, lambda x: x[0])
        self.table.sort_by(2, descending=True)
        self.verdict = label(wrap=True)
        self.verdict.setMargin(8)
        self.hold = button("Hold to float", self._switch)
        choices = row(label("Selected layer", "muted"), self.hold, None, margin=6)
        self.setLayout(column(self.verdict, self.table, choices, spacing=0))
        self.table.picked.connect(lambda _: self._enable())
        self.table.opened.connect(lambda _: self._switch())

    def draw(self) -> None:
        result, document = self.quantizing.weights, self.quantizing.document
        rows: dict[str, Layer] = {name: (name, "", None) for name in document.recipe.in_effect.layers}
        rows |= {x.name: (x.name, x.op_type, x.error) for x in (result.layers if result else ())}
        self.table.set_rows(list(rows.values()) if result else ())
        self._enable()
        if result:
            made = f"{counted(len(result.layers), 'layer')} in {result.bits} bits and blocks of {result.block_size}"
            facts = f"{size(result.bytes_before)} → {size(result.bytes_after)} · {made}"
            self.verdict.setText("\n".join([facts, *(f"{x[:1].upper()}{x[1:]}." for x in result.warnings)]))
            self.verdict.setEnabled(self.quantizing.is_current)

    def _is_held(self, layer: Layer) -> bool:
        return self.quantizing.document.recipe.layers.get(layer[0]) == "float"

    def _type(self, layer: Layer) -> str:
        return "float, held" if self._is_held(layer) else f"{self.quantizing.document.recipe.weights} bits"

    def _enable(self) -> None:
        self.hold.setEnabled(bool(chosen := self.table.chosen()))
        self.hold.setText("Let go" if any(map(self._is_held, chosen)) else "Hold to float")

    def _switch(self) -> None:
        for layer in self.table.chosen():
            self.quantizing.pin(layer[0], None if self._is_held(layer) else "float")
