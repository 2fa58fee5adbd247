"""Read-only code whose lines belong to things: a click picks the line's owner, and an owner's lines light up."""

from collections.abc import Collection, Iterable, Mapping
from functools import cache

from pygments.lexers import get_lexer_by_name
from pygments.token import Token
from PySide6.QtCore import QEvent, QSignalBlocker, Signal
from PySide6.QtGui import QColor, QPaintEvent, QTextBlock, QTextCharFormat, QTextCursor, QTextFormat, QTextLayout
from PySide6.QtWidgets import QPlainTextEdit, QTextEdit

from tilewright_app.studio.theme import code_font, colours

TINTS = (
    (Token.Comment, "muted"),
    (Token.Keyword.Type, "good"),
    (Token.Keyword, "keyword"),
    (Token.Name.Function, "keyword"),
    (Token.Name.Label, "warning"),
    (Token.Number, "accent"),
    (Token.String, "good"),
)
LONGEST_HIGHLIGHTED_LINE = 2000


class CodeView(QPlainTextEdit):
    """Only the lines in sight are highlighted, so a long listing shows at once."""

    picked = Signal(int)

    def __init__(self, name: str, *, wrap: bool = False) -> None:
        super().__init__()
        self.setAccessibleName(name)
        self.setFont(code_font())
        self.setReadOnly(True)
        self.setTextInteractionFlags(self.textInteractionFlags() | self.textInteractionFlags().TextSelectableByKeyboard)
        self.setLineWrapMode(self.LineWrapMode.WidgetWidth if wrap else self.LineWrapMode.NoWrap)
        self._language = "text"
        self._shades: Mapping[int, QColor] = {}
        self._highlighted: set[int] = set()
        self._shaded: range | None = None
        self.cursorPositionChanged.connect(lambda: self.picked.emit(self.textCursor().blockNumber()))

    def set_code(self, text: str, language: str) -> None:
        if (text, language) != (self.toPlainText(), self._language):
            self._language, self._highlighted, self._shaded = language, set(), None
            with QSignalBlocker(self):
                self.setPlainText(text)

    def shade(self, shades: Mapping[int, QColor]) -> None:
        """Gives lines, by number, a background."""
        self._shades, self._shaded = shades, None
        self.viewport().update()

    def reveal(self, lines: Collection[int], margin: int = 2) -> None:
        """Scrolls to `margin` lines above the first of `lines`, unless one of them is in sight."""
        seen = self._in_sight()
        whole = seen[:-1] if seen[-1].next().isValid() else seen
        if lines and not any(block.blockNumber() in lines for block in whole):
            self.verticalScrollBar().setValue(self.document().findBlockByNumber(min(lines)).firstLineNumber() - margin)

    def go_to(self, line: int) -> None:
        self.setTextCursor(QTextCursor(self.document().findBlockByNumber(line)))
        self.centerCursor()

    def _in_sight(self) -> list[QTextBlock]:
        blocks, block = list[QTextBlock](), self.firstVisibleBlock()
        room = float(self.viewport().height())
        while block.isValid() and (room > 0 or not blocks):
            blocks.append(block)
            room -= self.blockBoundingRect(block).height()
            block = block.next()
        return blocks

    def _highlight(self, block: QTextBlock) -> None:
        ranges = []
        text = block.text()[:LONGEST_HIGHLIGHTED_LINE] + "\n"
        for start, kind, token in _lexer(self._language).get_tokens_unprocessed(text):
            if tint := next((tint for family, tint in TINTS if kind in family), None):
                span, style = QTextLayout.FormatRange(), QTextCharFormat()
                style.setForeground(colours().named(tint))
                span.start, span.length, span.format = start, len(token), style
                ranges.append(span)
        block.layout().setFormats(ranges)
        self.document().markContentsDirty(block.position(), block.length())

    def _band(self, block: QTextBlock) -> QTextEdit.ExtraSelection:
        band, style, cursor = QTextEdit.ExtraSelection(), QTextCharFormat(), QTextCursor(block)
        style.setBackground(self._shades[block.blockNumber()])
        style.setProperty(QTextFormat.Property.FullWidthSelection, True)
        cursor.setPosition(
            min(block.position() + block.length(), self.document().characterCount() - 1), cursor.MoveMode.KeepAnchor
        )
        band.cursor, band.format = cursor, style
        return band

    def paintEvent(self, event: QPaintEvent) -> None:
        blocks = self._in_sight()
        for block in blocks:
            if block.blockNumber() not in self._highlighted:
                self._highlighted.add(block.blockNumber())
                self._highlight(block)
        lines = range(blocks[0].blockNumber(), blocks[-1].blockNumber() + 1)
        if lines != self._shaded:
            self._shaded = lines
            self.setExtraSelections([self._band(block) for block in blocks if block.blockNumber() in self._shades])
        super().paintEvent(event)

    def changeEvent(self, event: QEvent) -> None:
        super().changeEvent(event)
        if event.type() == QEvent.Type.StyleChange:
            self._highlighted = set()


_lexer = cache(get_lexer_by_name)


def load_lexers(languages: Iterable[str]) -> None:
    """For another thread to call, since a lexer's first use compiles its patterns, which would stall the window."""
    for language in languages:
        _lexer(language)
