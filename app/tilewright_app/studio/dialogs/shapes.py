"""The sizes that a model's file leaves open: each input's sizes or ranges, what to tune for, and bounds."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from PySide6.QtWidgets import QDialogButtonBox, QGridLayout, QLineEdit, QWidget
from shiboken6 import isValid

from tilewright.api.flags import FLAGS, parse_shapes, shape_text
from tilewright.api.options import Source
from tilewright.api.proposals import USUAL_BOUND, first_proposal, nearest_shape, tried_proposal
from tilewright.errors import UserError
from tilewright.importers.shapes import DeclaredInput, Extents, fixed_shapes, proposed_shapes, stated_sizes
from tilewright.tensor.dtype import Shape
from tilewright_app.studio.dialogs.form import Form
from tilewright_app.studio.document import Document
from tilewright_app.studio.widgets.controls import holding, label, scrolling

INTRODUCTION = (
    "Give each open dimension one size, or a range such as 1..512. One library then takes every size in the range: "
    "it is tuned for the typical shape, and has memory for the greatest."
)
BOUND = "The most that a size may be which depends on the data, such as a number of detections. Write N or NODE=N."
_ROWS_SHOWN = 10


class ShapesDialog(Form):
    """A named dimension that is typed once is filled in wherever that name appears."""

    def __init__(
        self, parent: QWidget, document: Document, inputs: Sequence[DeclaredInput], *, needs_bound: bool = False
    ) -> None:
        super().__init__(parent, f"Shapes of {document.source.path.name}", INTRODUCTION if inputs else BOUND, "Open")
        self._document, self._inputs, self._source = document, inputs, document.source
        self.shapes = {item.name: self._field(item.name, "1x128") for item in inputs}
        self.typical = {item.name: self._field(f"Typical shape of {item.name}", "automatic") for item in inputs}
        self.bound = self._field("Max size", "Only if the model asks for one")
        self.status = label(role="muted", wrap=True)
        self._typed: dict[bool, dict[str, Extents]] = {False: {}, True: {}}
        """The shapes and the typical ones, in the order of their last edits."""
        self._is_trying = self._is_edited = self._is_confirmed = False
        self._arrange()
        if all(item.name in self._source.shapes for item in inputs):
            self._show(self._source)
        else:
            self._propose(self._source)
        if needs_bound and not self.bound.text():
            self.bound.setText(str(USUAL_BOUND))
        (first := self.bound if needs_bound or not inputs else self.shapes[inputs[0].name]).setFocus()
        first.selectAll()

    def _field(self, name: str, hint: str) -> QLineEdit:
        field = QLineEdit(placeholderText=hint)
        field.setAccessibleName(name)
        field.textEdited.connect(self._note_edit)
        return field

    def _arrange(self) -> None:
        grid = QGridLayout()
        for place, title in enumerate(("Sizes or ranges", "Typical", "In the file"), 1):
            grid.addWidget(label(title, "muted"), 0, place)
        for number, item in enumerate(self._inputs, 1):
            shape, typical = self.shapes[item.name], self.typical[item.name]
            shape.setMinimumWidth(24 * shape.fontMetrics().averageCharWidth())
            shape.textEdited.connect(partial(self._spread, item, False))
            typical.textEdited.connect(partial(self._spread, item, True))
            cells = (label(item.name), shape, typical, label(f"{item.dtype} {item.describe()}", "muted"))
            for place, cell in enumerate(cells):
                grid.addWidget(cell, number, place)
        if self._inputs:
            self.fields.addRow(scrolling(holding(grid)) if len(self._inputs) > _ROWS_SHOWN else grid)
            role = QDialogButtonBox.ButtonRole.ResetRole
            self.ranges, self.fix = (self.buttons.addButton(text, role) for text in ("Propose ranges", "One size"))
            self.ranges.clicked.connect(self._propose_afresh)
            self.fix.setToolTip("Compile for the typical shapes alone")
            self.fix.clicked.connect(self._fix)
        self.bound.setToolTip(BOUND)
        self.fields.addRow("&Max size", self.bound)
        self.fields.addRow(self.status)
        self.status.hide()

    def _note_edit(self) -> None:
        self._is_edited = True
        self.status.hide()

    def _show(self, source: Source) -> None:
        for name, field in self.shapes.items():
            field.setText(shape_text(source.shapes[name]))
            self.typical[name].setText(shape_text(source.typical.get(name, ())))
        self.bound.setText(", ".join(FLAGS["max-size"].texts_of(source.max_sizes)))
        self._keep_typical_in_range()

    def _propose_afresh(self) -> None:
        others = {name: shape for name, shape in self._source.shapes.items() if name not in self.shapes}
        self._propose(replace(self._source, shapes=others, typical={}))

    def _propose(self, source: Source) -> None:
        """The usual ranges show at once, and those that the model takes follow."""
        self._show(first := first_proposal(source, self._document.machine, self._inputs))
        self._is_trying, self._is_edited, self._typed = True, False, {False: {}, True: {}}
        self.status.setText("Trying these on the model, which may narrow them…")
        self.status.show()
        trial = partial(tried_proposal, source, first)
        self._document.client.background.run(self._document, "proposal", trial, partial(ShapesDialog._take, self))

    def _take(self, proposal: Source) -> None:
        self._is_trying = False
        if self._is_confirmed and self._document.source == self._source:
            self._document.open(proposal)
        elif isValid(self) and not self._is_edited:
            self.status.hide()
            self._show(proposal)

    def _fix(self) -> None:
        self._note_edit()
        shapes = {name: shape for name, field in self.shapes.items() if (shape := _extents(field.text()))}
        usual = proposed_shapes(self._inputs, {})
        for name, shape in shapes.items():
            wanted = _numbers(self.typical[name].text()) or usual[name]
            if len(wanted) == len(shape):
                self.shapes[name].setText(shape_text(nearest_shape(shape, wanted)))
        self._keep_typical_in_range()

    def _spread(self, edited: DeclaredInput, is_typical: bool, text: str) -> None:
        """The sizes that depend on those that were typed follow them. The others stay."""
        fields, typed, shape = self.typical if is_typical else self.shapes, self._typed[is_typical], _extents(text)
        if shape is None or len(shape) != len(edited.dimensions or shape):
            return
        before = proposed_shapes(self._inputs, typed)
        typed.pop(edited.name, None)
        typed[edited.name] = shape
        stated = stated_sizes(self._inputs, {edited.name: shape})
        ranges = {x[-1]: x for x in shape if isinstance(x, range)}
        for name, after in proposed_shapes(self._inputs, typed).items():
            shown = _extents(fields[name].text()) or ()
            if name != edited.name and len(shown) == len(after):
                named = next(item.dimensions for item in self._inputs if item.name == name) or [""] * len(shown)
                sizes = zip(named, shown, before[name], after, strict=True)
                kept = [stated.get(d, ranges.get(new, new) if new != old else own) for d, own, old, new in sizes]
                fields[name].setText(shape_text(kept))
        if not is_typical:
            self._keep_typical_in_range()

    def _keep_typical_in_range(self) -> None:
        for name, field in self.typical.items():
            shape, typical = _extents(self.shapes[name].text()) or (), _numbers(field.text())
            field.setEnabled(any(isinstance(x, range) for x in shape))
            if typical and len(typical) == len(shape):
                field.setText(shape_text(nearest_shape(shape, typical)))

    def submit(self) -> None:
        if self._is_trying and not self._is_edited:
            self._is_confirmed = True
            return
        given = {}
        for name, field in self.shapes.items():
            if (shape := _extents(field.text())) is None:
                raise UserError(f"'{field.text()}' is not a shape for {name}; write it as 1x128, or as 1..8x1..512")
            given[name] = shape
        try:
            bounds = FLAGS["max-size"].value_of([text for text in self.bound.text().split(",") if text.strip()])
        except ValueError as error:
            raise UserError(f"Max size: {error}") from error
        source, shapes = self._document.source, fixed_shapes(self._inputs, given)
        typical = {name: shape for name, shape in source.typical.items() if name not in shapes} | self._typical(shapes)
        self._document.open(replace(source, shapes={**source.shapes, **shapes}, typical=typical, max_sizes=bounds))

    def _typical(self, shapes: Mapping[str, Extents]) -> dict[str, Shape]:
        found = {}
        for name, field in self.typical.items():
            if field.isEnabled() and field.text().strip():
                shape = _numbers(field.text())
                if len(shape) != len(shapes[name]) or nearest_shape(shapes[name], shape) != shape:
                    raise UserError(f"'{field.text()}' cannot be typical of {name}; give one shape within its ranges")
                found[name] = shape
        return found


def _extents(text: str) -> Extents | None:
    try:
        return parse_shapes(
            re.sub(r"[\sx×,*]+", "x", re.sub(r"\s*(\.\.|[-–…])\s*", "..", text.strip(" ()[]").lower()))
        )[0]
    except ValueError:
        return None


def _numbers(text: str) -> Shape:
    """Empty unless it is one shape."""
    extents = _extents(text) or ()
    numbers = tuple(x for x in extents if isinstance(x, int))
    return numbers if numbers == extents else ()
