"""Colours, fonts and icons. Views read `colours()` as they paint, so a change of theme needs only a repaint."""

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from string import Template

import qtawesome
from PySide6.QtCore import Qt
from PySide6.QtGui import QAction, QColor, QFont, QFontDatabase, QIcon, QPalette
from PySide6.QtWidgets import QAbstractButton, QApplication

THEMES = ("system", "light", "dark")
RESOURCES = files("tilewright_resources")


@dataclass(frozen=True)
class Colours:
    window: QColor
    surface: QColor
    canvas: QColor
    raised: QColor
    hover: QColor
    border: QColor
    line: QColor
    text: QColor
    muted: QColor
    disabled: QColor
    accent: QColor
    on_accent: QColor
    selected: QColor
    good: QColor
    warning: QColor
    bad: QColor
    bad_surface: QColor
    heat: QColor
    keyword: QColor
    series: tuple[QColor, ...]

    def nth(self, number: int) -> QColor:
        return self.series[number % len(self.series)]

    def named(self, role: str) -> QColor:
        colour: QColor = getattr(self, role)
        return colour

    def heated(self, amount: float) -> QColor:
        """One hue that grows with `amount`, from 0 to 1, so that it reads without colour vision."""
        return blend(self.raised, self.heat, 0.8 * amount**1.5)


def blend(start: QColor, end: QColor, amount: float) -> QColor:
    channels = ((start.red(), end.red()), (start.green(), end.green()), (start.blue(), end.blue()))
    red, green, blue = (round(a + (b - a) * amount) for a, b in channels)
    return QColor(red, green, blue)


@cache
def _load(name: str) -> Colours:
    entries = tomllib.loads((RESOURCES / "themes" / f"{name}.toml").read_text(encoding="utf-8"))
    series = tuple(QColor(text) for text in entries.pop("series"))
    return Colours(series=series, **{role: QColor(text) for role, text in entries.items()})


def application() -> QApplication:
    instance = QApplication.instance()
    assert isinstance(instance, QApplication)
    return instance


def colours() -> Colours:
    return _load(application().property("theme") or "light")


def apply_theme(name: str) -> None:
    app = application()
    if name == "system":
        name = "dark" if app.styleHints().colorScheme() == Qt.ColorScheme.Dark else "light"
    if app.property("theme") == name:
        return
    if not app.property("theme"):
        app.setStyle("Fusion")
    app.setProperty("theme", name)
    app.setPalette(_palette(colours()))
    names = {role: colour.name() for role, colour in vars(colours()).items() if isinstance(colour, QColor)}
    folder = Path(str(RESOURCES / "themes"))
    sheet = Template((folder / "studio.qss").read_text(encoding="utf-8"))
    app.setStyleSheet(sheet.substitute(names, folder=folder.as_posix()))
    for window in app.topLevelWidgets():
        owners: list[QAction | QAbstractButton] = [*window.findChildren(QAction), *window.findChildren(QAbstractButton)]
        for owner in owners:
            if owner.property("symbol"):
                set_symbol(owner, owner.property("symbol"), owner.property("tint"))


def _palette(c: Colours) -> QPalette:
    role = QPalette.ColorRole
    palette = QPalette(c.raised, c.window)
    roles = {
        role.Base: c.surface,
        role.AlternateBase: c.canvas,
        role.Highlight: c.selected,
        role.HighlightedText: c.text,
        role.PlaceholderText: c.muted,
        role.Accent: c.accent,
        role.Link: c.accent,
    }
    for key, colour in roles.items():
        palette.setColor(key, colour)
    for key in (role.Text, role.WindowText, role.ButtonText):
        palette.setColor(key, c.text)
        palette.setColor(QPalette.ColorGroup.Disabled, key, c.disabled)
    return palette


def symbol(name: str, tint: str = "muted") -> QIcon:
    """A Material Design icon in one of the theme's colours."""
    return _symbol(name, colours().named(tint).name(), colours().disabled.name())


@cache
def _symbol(name: str, colour: str, disabled: str) -> QIcon:
    # Pixmaps, because qtawesome's own icons call back into Python at every paint.
    source, icon = qtawesome.icon(f"mdi6.{name}", color=colour, color_disabled=disabled), QIcon()
    for size in (16, 32, 48):
        for mode in (QIcon.Mode.Normal, QIcon.Mode.Disabled):
            icon.addPixmap(source.pixmap(size, size, mode), mode)
    return icon


def set_symbol(owner: QAction | QAbstractButton, name: str, tint: str = "muted") -> None:
    """Gives `owner` an icon that follows the theme."""
    owner.setProperty("symbol", name)
    owner.setProperty("tint", tint)
    owner.setIcon(symbol(name, tint))


def application_icon() -> QIcon:
    return QIcon(str(RESOURCES / "icon.svg"))


def code_font() -> QFont:
    font = QFontDatabase.systemFont(QFontDatabase.SystemFont.FixedFont)
    font.setPointSizeF(application().font().pointSizeF())
    return font


def drawing_font(pixels: int, *, bold: bool = False, code: bool = False) -> QFont:
    """A font for drawings that zoom: its widths scale evenly."""
    font = code_font() if code else QFont(application().font())
    font.setPixelSize(pixels)
    font.setBold(bold)
    font.setHintingPreference(QFont.HintingPreference.PreferNoHinting)
    return font
