"""The two figures that a microcontroller's data sheet gives: its RAM and its flash."""

from collections.abc import Callable
from dataclasses import replace

from PySide6.QtWidgets import QLineEdit, QWidget

from tilewright.targets.profiles import parse_profile, profile_text
from tilewright.targets.target import Target
from tilewright_app.studio.dialogs.form import Form
from tilewright_app.studio.dialogs.pool_fields import LIMIT

TITLES = {"ram_bytes": "RAM", "flash_bytes": "Flash"}
INTRODUCTION = (
    "Give what your program can spare for this model in all: with its inputs, outputs and stack, and with its code. "
    "Tuning and exports keep within these. Model → Edit the target profile has pools, and their own limits."
)


class LimitsDialog(Form):
    def __init__(self, parent: QWidget, target: Target, use: Callable[[Target], None]) -> None:
        super().__init__(parent, f"Limits of {target.name}", INTRODUCTION, "Use")
        self._target, self._use = target, use
        self.entries = {key: QLineEdit(_exactly(getattr(target, key)), placeholderText=LIMIT.hint) for key in TITLES}
        for key, title in TITLES.items():
            self.fields.addRow(f"&{title}", self.entries[key])

    def submit(self) -> None:
        texts = {title: self.entries[key].text() for key, title in TITLES.items()}
        ram, flash = (replace(LIMIT, title=title).value(x) if x.strip() else None for title, x in texts.items())
        target = replace(self._target, ram_bytes=ram, flash_bytes=flash)
        self._use(parse_profile(profile_text(target)))  # The profile's reader judges the values.


def _exactly(limit: int | None) -> str:
    return "" if limit is None else f"{limit:,}" if limit % 1024 else f"{limit // 1024} KiB"
