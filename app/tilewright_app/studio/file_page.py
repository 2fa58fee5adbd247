"""The page of a model that is not open: its file's graph, with what is refused marked, beside the inspector."""

from PySide6.QtGui import QHideEvent, QShowEvent
from PySide6.QtWidgets import QWidget

from tilewright_app.studio.inspecting import Inspecting
from tilewright_app.studio.panels.inspector import InspectorPanel
from tilewright_app.studio.panels.model_graph import ModelGraphPanel
from tilewright_app.studio.widgets.controls import column, split


class FilePage(QWidget):
    def __init__(self, parent: QWidget, inspecting: Inspecting) -> None:
        super().__init__(parent)
        self.graph, self.inspector = ModelGraphPanel(inspecting, file_only=True), InspectorPanel(inspecting)
        body = split((self.graph, 2), (self.inspector, 3))
        body.setHandleWidth(5)
        self.setLayout(column(body, margin=5))

    def showEvent(self, event: QShowEvent) -> None:
        for panel in (self.graph, self.inspector):
            panel.set_shown(True)

    def hideEvent(self, event: QHideEvent) -> None:
        for panel in (self.graph, self.inspector):
            panel.set_shown(False)
