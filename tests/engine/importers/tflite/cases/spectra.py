"""Fourier transforms of floats."""

from tests.engine.importers.tflite.cases.drawing import CASES, Case
from tests.engine.importers.tflite.files import Net, Op, Slot, constant

for shape, (height, width) in (((5, 1, 400), (1, 512)), ((2, 6, 20), (8, 16))):
    bins = (shape[0], height, width // 2 + 1)
    flat = (bins[0], bins[1] * bins[2])
    spectrum, rows = Slot(bins, "complex64"), Slot(flat, "complex64")
    parts = [Op(name, [rows], [Slot(flat)]) for name in ("REAL", "IMAG", "COMPLEX_ABS")]
    ops = [Op("RFFT2D", [Slot(shape), constant([height, width])], [spectrum])]
    ops += [Op("RESHAPE", [spectrum, constant(flat)], [rows]), *parts]
    CASES[f"RFFT2D-{width}"] = Case([Net(ops, outputs=[op.outputs[0] for op in parts])], micro=False)
