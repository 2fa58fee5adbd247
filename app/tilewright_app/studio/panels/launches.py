"""How a kernel fills a GPU: a row for each of its launches."""

from collections.abc import Sequence

from tilewright.codegen.launches import LaunchFacts
from tilewright_app.studio.widgets.table import Column, Table
from tilewright_app.units import percent, shape_text, size

MOST_ROWS_IN_SIGHT = 3


class Launches(Table[LaunchFacts]):
    def __init__(self) -> None:
        columns: list[Column[LaunchFacts]] = [
            Column("Launch", lambda f: f.stage),
            Column("Blocks", lambda f: _grid(f.blocks)),
            Column("Threads", lambda f: _grid(f.threads), tip="In each block"),
            Column("Shared", lambda f: f.shared_bytes, size, "Shared memory, for each block", unit="bytes"),
            Column("Registers", lambda f: f.registers, str, "For each thread, by estimate"),
            Column("Occupancy", lambda f: f.occupancy, percent, "Of a multiprocessor's threads, at most", bar=True),
            Column("Limited by", lambda f: f.limited_by, whole=True),
        ]
        super().__init__("Launches", columns, lambda f: f.stage)
        self.setObjectName("launches")
        self.hide()

    def show_launches(self, launches: Sequence[LaunchFacts]) -> None:
        self.set_rows(launches)
        self.setVisible(bool(launches))
        rows = min(len(launches), MOST_ROWS_IN_SIGHT)
        self.setFixedHeight(self.header().sizeHint().height() + rows * self.sizeHintForRow(0) + 4)


def _grid(extents: Sequence[int]) -> str:
    return shape_text([extent for extent in extents if extent > 1] or [1])
