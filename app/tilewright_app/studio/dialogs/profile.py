"""The target profile's editor: pools in a form, and everything as TOML."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomli_w
from PySide6.QtCore import QSignalBlocker
from PySide6.QtWidgets import (
    QCheckBox,
    QComboBox,
    QDialogButtonBox,
    QFormLayout,
    QLineEdit,
    QListWidget,
    QPlainTextEdit,
    QTabWidget,
    QWidget,
)

from tilewright.errors import UserError
from tilewright.targets.profiles import parse_profile, profile_text, save_profile
from tilewright.targets.target import Target
from tilewright_app.studio.dialogs.files import ask_to_save
from tilewright_app.studio.dialogs.form import Form
from tilewright_app.studio.dialogs.pool_fields import FIELDS
from tilewright_app.studio.theme import code_font
from tilewright_app.studio.widgets.controls import button, column, holding, label, row


class ProfileDialog(Form):
    """`use` gets the edited target, or the file that it was saved to."""

    def __init__(self, parent: QWidget, target: Target, use: Callable[[Target | str], None]) -> None:
        introduction = (
            "Workspace pools are read and written; constant pools are only read. Leave unknown figures empty."
        )
        super().__init__(parent, f"Target profile: {target.name}", introduction, "Use")
        self._use = use
        self._table: dict[str, Any] = {}
        self._row = -1
        self.pools, self.kind = QListWidget(), QComboBox()
        self.internal = QCheckBox("The library owns this memory; else the caller supplies it")
        self.entries = {field.key: QLineEdit(placeholderText=field.hint) for field in FIELDS}
        self.text = QPlainTextEdit(tabChangesFocus=True)
        self.text.setFont(code_font())
        self.tabs = QTabWidget()
        self.tabs.addTab(self._pools_page(), "Pools")
        self.tabs.addTab(self.text, "Whole profile, as TOML")
        self.fields.addRow(self.tabs)
        save = self.buttons.addButton("Save as…", QDialogButtonBox.ButtonRole.ActionRole)
        save.clicked.connect(lambda: ask_to_save(self, "Save the profile", f"{target.name}.toml", self.save))
        self.setMinimumWidth(720)
        self._load(target)
        self.pools.currentRowChanged.connect(lambda row: self._guarded(lambda: self._switch_pool(row)))
        self.tabs.currentChanged.connect(lambda tab: self._guarded(lambda: self._switch_tab(tab)))

    def _pools_page(self) -> QWidget:
        self.kind.addItems(["workspace", "constant"])
        self.pools.setAccessibleName("Pools")
        self.pools.setMaximumWidth(190)
        form = QFormLayout()
        for field in FIELDS:
            unit = label(field.unit, "muted")
            unit.setFixedWidth(max(self.fontMetrics().horizontalAdvance(other.unit) for other in FIELDS) + 2)
            self.entries[field.key].setAccessibleName(field.title)
            form.addRow(field.title, row(self.entries[field.key], unit))
        form.insertRow(1, "Kind", self.kind)
        form.addRow("Internal", self.internal)
        self._form = holding(form)
        self.add, self.remove = button("Add", lambda: self._guarded(self._add)), button("Remove", self._remove)
        return holding(row(column(self.pools, row(self.add, self.remove)), self._form, margin=4))

    def submit(self) -> None:
        self._use(self._target(self.tabs.currentIndex()))

    def save(self, path: Path) -> None:
        def write() -> None:
            save_profile(self._target(self.tabs.currentIndex()), path)
            self._use(str(path))
            self.done(self.DialogCode.Accepted)

        self._guarded(write)

    def _guarded(self, change: Callable[[], None]) -> None:
        try:
            change()
            self.problem.hide()
        except UserError as error:
            self.complain(error)

    def _target(self, tab: int) -> Target:
        if tab == 0:
            self._store_pool()
        return parse_profile(self.text.toPlainText() if tab else tomli_w.dumps(self._table))

    def _load(self, target: Target) -> None:
        self.text.setPlainText(profile_text(target))
        self._table = tomllib.loads(profile_text(target))
        self._table["pools"] = self._table.get("pools") or [{"name": "workspace", "kind": "workspace"}]
        self._show_pool(0)

    def _switch_tab(self, tab: int) -> None:
        """A page is left only when it holds a sound profile."""
        with QSignalBlocker(self.tabs):
            self.tabs.setCurrentIndex(1 - tab)
            self._load(self._target(1 - tab))
            self.tabs.setCurrentIndex(tab)

    def _switch_pool(self, row: int) -> None:
        with QSignalBlocker(self.pools):
            self.pools.setCurrentRow(self._row)
        self._store_pool()
        self._show_pool(row)

    def _store_pool(self) -> None:
        if self._row >= 0:
            texts = ((field, self.entries[field.key].text()) for field in FIELDS)
            pool = {field.key: field.value(text) for field, text in texts if text.strip()}
            self._table["pools"][self._row] = pool | {
                "kind": self.kind.currentText(),
                "internal": self.internal.isChecked(),
            }

    def _show_pool(self, row: int) -> None:
        pools = self._table["pools"]
        self._row = min(row, len(pools) - 1)
        pool = pools[self._row] if pools else {}
        with QSignalBlocker(self.pools):
            self.pools.clear()
            self.pools.addItems([other.get("name", "(no name)") for other in pools])
            self.pools.setCurrentRow(self._row)
        for field in FIELDS:
            self.entries[field.key].setText(field.write(pool[field.key]) if field.key in pool else "")
        self.kind.setCurrentText(pool.get("kind", "workspace"))
        self.internal.setChecked(pool.get("internal", False))
        self._form.setEnabled(bool(pools))

    def _add(self) -> None:
        self._store_pool()
        self._table["pools"].append({"name": f"pool{len(self._table['pools']) + 1}"})
        self._show_pool(len(self._table["pools"]) - 1)
        self.entries["name"].setFocus()

    def _remove(self) -> None:
        if self._row >= 0:
            del self._table["pools"][self._row]
            self._show_pool(self._row)
