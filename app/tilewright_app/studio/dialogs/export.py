"""Where a library goes, what it is called, and which of the open models it holds."""

from collections.abc import Callable, Sequence
from pathlib import Path

from PySide6.QtWidgets import QCheckBox, QComboBox, QLineEdit, QWidget

from tilewright.api.flags import PACKAGES
from tilewright.errors import UserError
from tilewright.service import commands
from tilewright_app.studio.dialogs.files import ask_for_folder
from tilewright_app.studio.dialogs.form import Form
from tilewright_app.studio.document import Document
from tilewright_app.studio.preferences import Preferences
from tilewright_app.studio.widgets.controls import button, label, plain_title, row


class ExportDialog(Form):
    def __init__(
        self, parent: QWidget, document: Document, others: Sequence[Document], send: Callable[[commands.Export], None]
    ) -> None:
        back = document.returned
        plan = (
            f"the plan of {back.title}, which you went back to" if back else "the best schedules so far, and your pins"
        )
        is_bare = bool(document.target and document.target.system == "none")
        rest = " and a CMake file" if is_bare else ", a CMake file and a Python loader"
        introduction = f"The folder gets the library, its header, a manifest, a C example{rest}. It uses {plan}."
        super().__init__(parent, "Export a library", introduction, "Export")
        self._document, self._send, stem = document, send, document.source.path.stem
        self.name = QLineEdit(stem)
        self.folder = QLineEdit(str(Path(Preferences().text("exports", str(Path.home()))) / f"{stem}-library"))
        choose = button(
            "Choose…", lambda: ask_for_folder(self, "Export to", lambda path: self.folder.setText(str(path)))
        )
        self.fields.addRow("For", label(document.machine_text))
        self.fields.addRow("&Name", self.name)
        self.fields.addRow("Folder", row(self.folder, choose))
        self.folder.setAccessibleName("Folder")
        self.package = QComboBox()
        for kind, title in [(None, "None"), *PACKAGES.items()]:
            self.package.addItem(title, kind)
        self._is_bare = is_bare
        self.fields.addRow("&Package", self.package)
        self.fields.setRowVisible(self.package, self._is_bare)
        self.compiler = QLineEdit(document.machine.cc or "", placeholderText="The bundled compiler; or name your own")
        self.fields.addRow("&Link with", self.compiler)
        self.others = {other.number: QCheckBox(plain_title(other.title)) for other in others}
        for other in (other for other in others if other.source.path == document.source.path):
            self.others[other.number].setChecked(other.source.signature != document.source.signature)
        if usual := document.usual_export:
            self.name.setText(usual.name or stem)
            self.folder.setText(str(usual.folder))
            self.package.setCurrentIndex(max(0, self.package.findData(usual.package)))
            for number, box in self.others.items():
                box.setChecked(number in (usual.model, *usual.others))
        for position, box in enumerate(self.others.values()):
            self.fields.addRow("" if position else "Also include", box)

    def submit(self) -> None:
        if not self.folder.text().strip():
            raise UserError("Name a folder for the library.")
        folder = Path(self.folder.text().strip()).expanduser().absolute()
        Preferences().set("exports", str(folder.parent))
        if (cc := self.compiler.text().strip() or None) != self._document.machine.cc:
            self._document.change_machine(cc=cc)
        others = tuple(number for number, box in self.others.items() if box.isChecked())
        numbers, usual = (self._document.number, *others), self._document.usual_export
        if usual and {usual.model, *usual.others} == {*numbers}:
            numbers = (usual.model, *usual.others)  # in a project's order, from whichever tab
        package = self.package.currentData() if self._is_bare else None
        self._send(commands.Export(numbers[0], folder, self.name.text().strip() or None, numbers[1:], package))
