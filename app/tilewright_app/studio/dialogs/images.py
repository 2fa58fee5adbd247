"""How image files become the model's input."""

from collections.abc import Callable

from PySide6.QtWidgets import QComboBox, QLineEdit, QWidget

from tilewright.api.flags import FLAGS
from tilewright.api.samples import ImageSettings
from tilewright.errors import UserError
from tilewright_app.studio.dialogs.form import Form
from tilewright_app.studio.widgets.controls import plain_tip

INTRODUCTION = (
    "State what training did to its images. The model's file does not record it, and with a wrong normalisation the "
    "int8 model fails on real inputs while every figure here looks fine. The size and the layout follow from the input."
)
OFFERED = {
    "normalize": ("&Normalise", "what black..white become", ["imagenet", "clip", "0..1", "-1..1", "0..255"]),
    "mean": ("Then subtract the &mean", "none, or as in 104, 117, 123", []),
    "std": ("Then &divide by", "1, or as in 58, 57, 57", []),
    "channels": ("&Channel order", "rgb", ["rgb", "bgr"]),
    "resize": ("&Resize", "stretch", ["stretch", "crop", "crop:0.875", "letterbox", "letterbox:114", "none"]),
}
"""By flag: its title, what an empty field means, and usual values."""


class ImagesDialog(Form):
    def __init__(self, parent: QWidget, settings: ImageSettings, use: Callable[[ImageSettings], object]) -> None:
        super().__init__(parent, "Images", INTRODUCTION, "Use")
        self._use = use
        self.entries: dict[str, QLineEdit] = {}
        for key, (title, hint, usual) in OFFERED.items():
            field: QWidget = (entry := QLineEdit())
            if usual:
                field = box = QComboBox()
                box.setLineEdit(entry)
                box.setInsertPolicy(QComboBox.InsertPolicy.NoInsert)
                box.setCompleter(None)  # type: ignore[arg-type]
                box.addItems(usual)
                box.setCurrentIndex(-1)
            value = getattr(settings, key)
            entry.setText("" if value is None else FLAGS[key].show(value))
            entry.setPlaceholderText(hint)
            field.setToolTip(plain_tip(FLAGS[key].help))
            self.entries[key] = entry
            self.fields.addRow(title, field)

    def submit(self) -> None:
        try:
            stated = {key: FLAGS[key].parse(x.text()) for key, x in self.entries.items() if x.text().strip()}
        except ValueError as error:
            raise UserError(str(error)) from error
        self._use(ImageSettings(**stated))
