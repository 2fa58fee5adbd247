"""The first page: where to drop a model, examples, and recent files."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtCore import Qt, Signal
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QFrame, QLabel, QPushButton, QScrollArea, QWidget

from tilewright.api.examples import EXAMPLES
from tilewright_app.studio.preferences import Preferences
from tilewright_app.studio.theme import application_icon
from tilewright_app.studio.widgets.controls import Line, button, column, holding, label, row
from tilewright_app.studio.widgets.notice import Notice

RECENT_SHOWN = 3


class Welcome(QScrollArea):
    browse_asked = Signal()
    example_asked = Signal(str)
    file_asked = Signal(object)

    def __init__(self) -> None:
        super().__init__(widgetResizable=True)
        self.setObjectName("page")
        self.notice = Notice()
        self.examples = {
            name: _card(example.title, example.description, partial(self.example_asked.emit, name))
            for name, example in EXAMPLES.items()
        }
        self.recent: list[QWidget] = []
        self._recent_column = column()
        examples = column(label("Examples", "heading"), *self.examples.values(), None)
        lists = row(
            holding(examples), holding(column(label("Recent", "heading"), self._recent_column, None)), spacing=20
        )
        lists.setStretch(0, 3)
        lists.setStretch(1, 2)
        content = holding(column(self._heading(), self.notice, self._drop_zone(), lists, margin=20, spacing=20))
        content.setFixedWidth(self.fontMetrics().averageCharWidth() * 142)
        sheet = holding(column(None, row(None, content, None), None, None))
        sheet.setObjectName("sheet")
        self.setWidget(sheet)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)

    def _heading(self) -> QWidget:
        icon = QLabel()
        icon.setPixmap(application_icon().pixmap(56, 56))
        purpose = label("See why a model is slow, tune it, and export a small, fast library.", "muted")
        return holding(row(icon, column(label("Tilewright", "heading", scale=2), purpose, spacing=2), None, spacing=16))

    def _drop_zone(self) -> QFrame:
        zone = QFrame()
        zone.setObjectName("drop")
        lines = (
            label("Drop an ONNX, TFLite or PyTorch model here", scale=1.35),
            button("Open a model…", self.browse_asked.emit, "folder-open-outline", primary=True),
            label("Projects, records files and target profiles can be dropped too.", "muted"),
        )
        zone.setLayout(column(*(row(None, line, None) for line in lines), margin=30, spacing=12))
        return zone

    def showEvent(self, event: QShowEvent) -> None:
        for old in self.recent:
            old.hide()
            old.deleteLater()
        paths = Preferences().recent_files()[:RECENT_SHOWN]
        self.recent = [_card(path.name, _folder(path), partial(self.file_asked.emit, path)) for path in paths]
        self.recent = self.recent or [label("Models and projects that you open appear here.", "muted")]
        for new in self.recent:
            self._recent_column.addWidget(new)


def _folder(path: Path) -> str:
    return str("~" / path.parent.relative_to(Path.home()) if path.is_relative_to(Path.home()) else path.parent)


def _card(title: str, description: str, run: Callable[[], object]) -> QPushButton:
    card = button("", run)
    card.setProperty("role", "card")
    card.setAccessibleName(title)
    card.setLayout(column(Line(title), Line(description, "muted"), margin=10, spacing=2))
    card.setFixedHeight(2 * card.fontMetrics().height() + 24)
    return card
