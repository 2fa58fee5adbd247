"""The PyInstaller recipe for Linux, Windows and macOS. `packaging/build` runs it."""

import sys
from importlib import metadata, resources
from pathlib import Path

import ziglang
from PyInstaller.utils.hooks import collect_data_files, collect_dynamic_libs, collect_submodules, copy_metadata

OURS = ("tilewright", "tilewright_app", "tilewright_resources")


def icon():
    """As a PNG file, from which PyInstaller makes each system's own kind."""
    from PySide6.QtCore import QSize
    from PySide6.QtGui import QImageReader

    reader, picture = QImageReader(str(resources.files("tilewright_resources") / "icon.svg")), f"{workpath}/icon.png"
    reader.setScaledSize(QSize(512, 512))
    assert reader.read().save(picture), reader.errorString()
    return picture


analysis = Analysis(
    ["launch.py"],
    hiddenimports=[module for package in OURS for module in collect_submodules(package)],
    binaries=collect_dynamic_libs("xgboost") + collect_dynamic_libs("llvmlite"),
    datas=[
        # The compiler is named by a digest of its source.
        *collect_data_files("tilewright", include_py_files=True),
        # An export copies the Python loader's source.
        *collect_data_files("tilewright_resources", include_py_files=True),
        *collect_data_files("xgboost", includes=["VERSION"]),
        *copy_metadata("tilewright"),
    ],
    excludes=["tkinter", "torch", "onnxscript", "onnx_ir", "sympy"],
)
# By name, whether each has a console. On macOS a program without one still has its terminal's streams.
consoles = {"tilewright": sys.platform != "darwin"} | ({"tilewright-studio": False} if sys.platform == "win32" else {})
modules, options = PYZ(analysis.pure), {"exclude_binaries": True, "icon": None if sys.platform == "linux" else icon()}
programs = [EXE(modules, analysis.scripts, name=name, console=has, **options) for name, has in consoles.items()]
# Zig is copied as it is: its thousands of files are not Python's to analyse.
zig = Tree(str(Path(ziglang.__file__).parent), prefix="ziglang", excludes=["__pycache__"], typecode="DATA")
folder = COLLECT(*programs, analysis.binaries, analysis.datas, zig, name="tilewright")

if sys.platform == "darwin":
    opened = {
        "CFBundleTypeName": "Model or project",
        "CFBundleTypeExtensions": ["onnx", "tflite", "tilewright"],
        "CFBundleTypeRole": "Viewer",
    }
    BUNDLE(
        folder,
        name="Tilewright.app",
        icon=options["icon"],
        bundle_identifier="org.tilewright.studio",
        version=metadata.version("tilewright"),
        info_plist={"CFBundleDocumentTypes": [opened], "NSPrincipalClass": "NSApplication"},
    )
