"""An exported library: its files, the lines that call it, and its self-test."""

from functools import partial
from pathlib import Path

from PySide6.QtCore import QUrl
from PySide6.QtGui import QDesktopServices, QGuiApplication
from PySide6.QtWidgets import QComboBox, QTabBar

from tilewright.api.exported import File, Package
from tilewright.service import commands, events
from tilewright_app.studio.document import Document
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.widgets.code import CodeView
from tilewright_app.studio.widgets.controls import Line, button, column, holding, row, split
from tilewright_app.studio.widgets.table import Column, Table
from tilewright_app.units import size
from tilewright_app.verdicts import versions_text

INVITATION = "Press Export to write the library.\nIts files, the lines that call it and its self-test then appear here."
NO_LOADER = "# A microcontroller's library has no Python loader.\n# Export for the target host to try the model here."
LANGUAGES = ("C", "Python", "JavaScript")


class LibraryPanel(Panel):
    title = "Library"

    def __init__(self, document: Document) -> None:
        super().__init__()
        self.document = document
        self.package: Package | None = None
        self._test: commands.RunSelfTest | None = None
        columns: list[Column[File]] = [
            Column("File", lambda f: f.name, whole=True, tint=lambda f: "bad" if f.bytes is None else "text"),
            Column("Size", lambda f: f.bytes, size, unit="bytes"),
            Column("Holds", lambda f: "No longer in the folder" if f.bytes is None else f.purpose),
        ]
        self.files, self.code = (
            Table("Files", columns, lambda f: f.name),
            CodeView("Lines that call the library", wrap=True),
        )
        self.place, self.model, self.language = Line(indent=6), QComboBox(), QTabBar(expanding=False)
        self.reveal, self.copy = button("Show the folder", self._reveal), button("Copy", self._copy, "content-copy")
        self.test = button("Run the self-test", self._run_test, "check-circle-outline")
        self.test.setToolTip("Run the library's self-test here, in Node, on the device or under QEMU")
        self._arrange()
        self.language.currentChanged.connect(self._show_lines)
        self.model.activated.connect(self._show_lines)
        self._offer_tools()
        self.show_placeholder(INVITATION)

    def _arrange(self) -> None:
        for language in LANGUAGES:
            self.language.addTab(f"From {language}")
        self.model.setAccessibleName("Model")
        self.model.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToContents)
        for widget in (self.place, self.reveal, self.test):
            self.tools.addWidget(widget)
        calling = holding(column(row(self.language, self.model, None, self.copy, margin=3), self.code, spacing=0))
        self.set_body(split((self.files, 5), (calling, 6)), self.files, {"files": self.files})

    def open_folder(self, folder: Path) -> None:
        """Shows an earlier export."""
        self.document.send(commands.ReadPackage(folder), self._receive)

    def show_package(self, package: Package) -> None:
        self.package, self._test = package, None
        self.notice.hide()
        target, versions = package.manifest["target"]["name"], versions_text(package.manifest)
        self.place.say(f"Exported for {target}{versions and f', with {versions},'} to {package.folder}")
        self.files.set_rows(package.files)
        self.model.clear()
        self.model.addItems(package.models)
        self.model.setVisible(len(package.models) > 1)
        for place, language in enumerate(LANGUAGES):
            self.language.setTabVisible(place, (language == "JavaScript") == ("module" in package.manifest))
        if not self.language.isTabVisible(self.language.currentIndex()):
            self.language.setCurrentIndex(next(filter(self.language.isTabVisible, range(len(LANGUAGES)))))
        self._show_lines()
        self._offer_tools()
        self.show_body()

    def _offer_tools(self) -> None:
        self.reveal.setEnabled(self.package is not None)
        self.test.setEnabled(self.package is not None and self._test is None)

    def _show_lines(self) -> None:
        if package := self.package:
            language, model = LANGUAGES[self.language.currentIndex()], self.model.currentText()
            lines = {"C": package.c_lines, "Python": package.python_lines, "JavaScript": package.script_lines}[
                language
            ](model)
            self.code.set_code(lines or NO_LOADER, language.lower())
            self.copy.setEnabled(lines is not None)

    def _copy(self) -> None:
        QGuiApplication.clipboard().setText(self.code.toPlainText())

    def _reveal(self) -> None:
        if self.package:
            QDesktopServices.openUrl(QUrl.fromLocalFile(self.package.folder))

    def _run_test(self) -> None:
        if self.package:
            self._test = commands.RunSelfTest(self.document.number, self.package.folder)
            stop = partial(self.document.send, commands.Cancel(self._test))
            self.notice.tell("Building and running the self-test…", {"Stop": stop})
            self.document.send(self._test, self._receive, "Running the self-test")
            self._offer_tools()

    def _receive(self, event: events.Event) -> None:
        if isinstance(event.command, commands.RunSelfTest) and event.command is not self._test:
            return
        match event:
            case events.PackageRead(package=package):
                self.show_package(package)
            case events.SelfTested(result=result) if result.passed:
                self.notice.tell(f"✓ {result.verdict}")
            case events.SelfTested(result=result):
                self.notice.warn(f"✗ {result.verdict}\n{result.output}")
            case events.Failed(message=message):
                self.notice.warn(f"{message[0].upper()}{message[1:]}")
            case events.Done(cancelled=True):
                self.notice.hide()
        if isinstance(event, events.Done | events.Failed) and event.command is self._test:
            self._test = None
            self._offer_tools()
