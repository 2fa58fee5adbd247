"""The compiled model against ONNX Runtime or LiteRT, node by node."""

from functools import partial
from pathlib import Path

from tilewright.api.comparison import Comparison, Difference, SizeVerdict
from tilewright.api.sizes import sizes_text
from tilewright.service import commands, events
from tilewright_app.studio.dialogs.files import ask_to_open
from tilewright_app.studio.document import Document
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.widgets.controls import Line, button, column, holding, label
from tilewright_app.studio.widgets.table import Column, Table

INVITATION = (
    "Run the compiled model beside ONNX Runtime or LiteRT, whichever reads its file.\n"
    "If the results differ, this points to the first node that does."
)


class CheckPanel(Panel):
    title = "Check"

    def __init__(self, document: Document) -> None:
        super().__init__()
        self.document = document
        self.comparison: Comparison | None = None
        columns: list[Column[Difference]] = [
            Column("Node", lambda d: d.node, is_name=True),
            Column("Operator", lambda d: d.op_type),
            Column("Tensor", lambda d: d.tensor, is_name=True),
            Column(
                "Error",
                lambda d: d.error,
                lambda error: f"{error:.1e}" if error else "0",
                "As a share of the reference's largest value",
            ),
            Column(
                "From float64",
                lambda d: d.float64_error,
                lambda error: f"{error:.1e}",
                "Where the error is a little too large, the same model in float64 decides",
            ),
            Column(
                "Result",
                lambda d: "✓ agrees" if d.agrees else "✗ differs",
                tint=lambda d: "good" if d.agrees else "bad",
            ),
        ]
        self.table = Table("Differences", columns, lambda d: d.node)
        over_range: list[Column[SizeVerdict]] = [
            Column("Sizes", lambda row: sizes_text(row.sizes), whole=True),
            Column("Error", lambda row: row.error, lambda error: f"{error:.1e}" if error else "0"),
            Column(
                "Result", _result, tint=lambda row: "" if row.remark and row.agrees else "good" if row.agrees else "bad"
            ),
        ]
        self.sizes = Table("Outputs across the range", over_range, lambda row: sizes_text(row.sizes))
        self.verdict = label(wrap=True)
        self.verdict.setMargin(8)
        self.random = button("Check on random inputs", partial(self.check, None))
        self.own = button(
            "Check on my inputs…", lambda: ask_to_open(self, "Inputs", "NumPy arrays (*.npz)", self.check)
        )
        for widget in (self.random, self.own, Line()):
            self.tools.addWidget(widget)
        self.set_body(
            holding(column(self.verdict, self.sizes, self.table, spacing=0)), self.random, {"differences": self.table}
        )
        self.table.picked.connect(lambda difference: document.select_node(difference.node))
        self.watch(lambda: self.table.choose(document.selection.node), document.selection_changed)
        document.opening.connect(partial(self.show_placeholder, INVITATION))
        self.show_placeholder(INVITATION)

    def check(self, inputs: Path | None) -> None:
        self.notice.hide()
        self.show_placeholder("Compiling the model and running both…")
        self.document.send(commands.Check(self.document.number, inputs), self._receive, "Checking the model")

    def _receive(self, event: events.Event) -> None:
        if isinstance(event, events.Failed):
            self.show_placeholder(INVITATION)
            self.notice.warn(event.message)
        elif isinstance(event, events.Done) and event.cancelled:
            self.show_placeholder(INVITATION)
        elif isinstance(event, events.Checked):
            self.comparison = event.comparison
            self.show_body()
            self.verdict.setText(self.comparison.verdict)
            self.table.set_rows(self.comparison.nodes or self.comparison.outputs)
            self.sizes.set_rows(self.comparison.over_range)
            self.sizes.setVisible(bool(self.comparison.over_range))
            if first := self.comparison.first:
                self.document.select_node(first.node)


def _result(row: SizeVerdict) -> str:
    if row.remark:
        return f"{'not compared' if row.agrees else '✗ fails'}: {row.remark}"
    return "✓ agrees" if row.agrees else "✗ differs"
