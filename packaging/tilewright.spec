"""The PyInstaller recipe. `packaging/build` runs it."""

from pathlib import Path

import ziglang
from PyInstaller.utils.hooks import collect_data_files, collect_dynamic_libs, collect_submodules, copy_metadata

OURS = ("tilewright", "tilewright_app", "tilewright_resources")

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
program = EXE(PYZ(analysis.pure), analysis.scripts, name="tilewright", exclude_binaries=True)
# Zig is copied as it is: its thousands of files are not Python's to analyse.
zig = Tree(str(Path(ziglang.__file__).parent), prefix="ziglang", excludes=["__pycache__"], typecode="DATA")
COLLECT(program, analysis.binaries, analysis.datas, zig, name="tilewright")
