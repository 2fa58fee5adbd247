"""The two figures that a microcontroller's data sheet gives: its RAM and its flash."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from PySide6.QtWidgets import QLineEdit, QWidget

from tilewright.targets.profiles import parse_profile, profile_text
from tilewright.targets.target import Target
from tilewright_app.studio.dialogs.form import Form
from tilewright_app.studio.dialogs.pool_fields import LIMIT

TITLES: dict[Literal["workspace", "constant"], str] = {"workspace": "RAM", "constant": "Flash"}
INTRODUCTION = (
    "Give what your program can spare for this model. Tuning and exports keep the workspace and the weights within "
    "these, and the overview warns if the rest takes the total over. Model → Edit the target profile has more pools."
)


def has_one_pool_of_each(target: Target) -> bool:
    return all(sum(pool.kind == kind for pool in target.complete_pools) == 1 for kind in TITLES)


class LimitsDialog(Form):
    def __init__(self, parent: QWidget, target: Target, use: Callable[[Target], None]) -> None:
        super().__init__(parent, f"Limits of {target.name}", INTRODUCTION, "Use")
        self._target, self._use = target, use
        limits = {pool.kind: pool.limit for pool in target.complete_pools}
        self.entries = {kind: QLineEdit(_exactly(limits[kind]), placeholderText=LIMIT.hint) for kind in TITLES}
        for kind, title in TITLES.items():
            self.fields.addRow(f"&{title}", self.entries[kind])

    def submit(self) -> None:
        target = self._target
        for kind, title in TITLES.items():
            text = self.entries[kind].text()
            target = target.with_limit(kind, replace(LIMIT, title=title).value(text) if text.strip() else None)
        self._use(parse_profile(profile_text(target)))  # The profile's reader judges the values.


def _exactly(limit: int | None) -> str:
    return "" if limit is None else f"{limit:,}" if limit % 1024 else f"{limit // 1024} KiB"
