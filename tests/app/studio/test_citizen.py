"""Saved views, names that stay text, the keyboard, and themes."""

import csv
import itertools
from xml.etree import ElementTree

import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QAction, QImage
from PySide6.QtWidgets import QAbstractButton, QAbstractItemView, QComboBox, QLabel, QLineEdit, QTextEdit

from tests.app.studio.driver import CONTROL, click, entries
from tests.app.studio.models import HOSTILE, write_hostile
from tilewright_app.studio.theme import apply_theme, colours


def test_every_view_saves_and_a_name_stays_text_in_each(studio, tmp_path):
    workspace = studio.open(write_hostile(tmp_path / "a&b.onnx"))
    studio.tune(1)
    numbers, texts = itertools.count(), {}
    for panel in workspace.panels:
        for title, entry in entries(studio.show(panel).save_menu).items():
            path = tmp_path / f"{next(numbers)}.{title[-4:-1].lower()}"
            entry.trigger()
            studio.give_file(path)
            if path.suffix == ".png":
                assert QImage(str(path)).width() > 50, title
            elif path.suffix == ".svg":
                texts[title] = "".join(ElementTree.parse(path).getroot().itertext())
            else:
                with path.open(encoding="utf-8-sig", newline="") as file:
                    texts[title] = list(csv.DictReader(file))
    (kernel,) = texts["Save kernels as CSV…"]
    assert (
        kernel["At node"] == f"'{HOSTILE}"
        and float(kernel["Best (seconds)"]) == workspace.kernels.table.rows[0].seconds
    )
    assert HOSTILE[-9:] in texts["Save graph as SVG…"]
    assert all(line.text in texts["Save loop nest as SVG…"] for line, _ in workspace.loops.tree.lines if not line.loop)

    assert any(HOSTILE in label.text() for label in workspace.findChildren(QLabel))
    for label in workspace.findChildren(QLabel):
        if HOSTILE in label.text():
            assert label.textFormat() == Qt.TextFormat.PlainText
    tip = workspace.kernels.table.topLevelItem(0).toolTip(1)
    assert QTextEdit(tip).toPlainText() == HOSTILE
    assert studio.window.tabs.tabText(1) == "a&&b.onnx"


def test_a_view_that_cannot_be_saved_says_so(studio, dense, tmp_path):
    panel = studio.open(dense).kernels
    (tmp_path / "full.csv").symlink_to(tmp_path / "absent" / "kernels.csv")
    entries(panel.save_menu)["Save kernels as CSV…"].trigger()
    studio.give_file(tmp_path / "full.csv")
    assert "full.csv" in panel.notice.message.text() and "Save elsewhere…" in panel.notice.buttons


def test_a_shortcut_leads_to_every_panel_and_none_is_taken_twice(studio, dense):
    workspace = studio.open(dense)
    for panel, view in zip(workspace.panels, workspace.views, strict=True):
        studio.press(view.shortcut()[0].key(), CONTROL)
        studio.settle()
        assert panel.is_shown and panel.isAncestorOf(studio.window.focusWidget()), panel.title
    wide = [a for a in studio.window.findChildren(QAction) if a.shortcutContext() != Qt.ShortcutContext.WidgetShortcut]
    keys = [entry.shortcut().toString() for entry in wide if not entry.shortcut().isEmpty()]
    assert len(keys) == len(set(keys))


def test_every_control_has_a_name_and_takes_the_keyboard(studio, dense):
    workspace = studio.open(dense)
    for panel in workspace.panels:
        studio.show(panel)
        for kind in (QAbstractButton, QAbstractItemView, QComboBox, QLineEdit):
            for control in panel.findChildren(kind):
                if control.isVisible() and not control.inherits("QHeaderView"):
                    name = control.accessibleName() or (kind is QAbstractButton and control.text())
                    assert name and control.focusPolicy() & Qt.FocusPolicy.TabFocus, (panel.title, control)


def test_an_example_opens_from_the_welcome_page(studio):
    click(studio.window.welcome.examples["cnn"])
    workspace = studio.wait_for_graph()
    assert workspace.document.source.path.name == "cnn.onnx"


def contrast(a, b):
    """As the Web Content Accessibility Guidelines define it."""

    def luminance(colour):
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in colour.getRgbF()[:3]]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    return max(luminance(a), luminance(b)) / min(luminance(a), luminance(b))


@pytest.mark.parametrize("theme", ["dark", "light"])
def test_text_reads_without_colour_vision(qapp, theme):
    apply_theme(theme)
    c = colours()
    for role in ("text", "muted", "accent", "good", "warning", "bad", "keyword"):
        for ground in (c.surface, c.canvas, c.selected):
            assert contrast(c.named(role), ground) >= 4.5, role
    assert min(contrast(c.text, c.heated(1)), contrast(c.on_accent, c.accent)) >= 4.5
    steps = [contrast(c.heated(n / 4), c.heated(0)) for n in range(5)]
    assert steps == sorted(steps) and steps[-1] > 1.6
