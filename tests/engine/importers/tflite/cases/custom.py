"""MediaPipe's operators, and those of TFLite Micro's audio front end."""

import struct
from array import array
from dataclasses import replace

import numpy as np
from flatbuffers import flexbuffers

from tests.engine.importers.tflite.cases.drawing import (
    CASES,
    Case,
    bias,
    drawn,
    like,
    weights,
)
from tests.engine.importers.tflite.files import Net, Op, Slot, constant

for label, size, padding, extents in (("same", 2, 1, (10, 8)), ("valid", 3, 2, (11, 9))):
    x, w = Slot((1, 5, 4, 6)), weights((3, size, size, 6), "float32")
    op = Op(
        "Convolution2DTransposeBias", [x, w, bias(3, x, w)], [Slot((1, *extents, 3))], struct.pack("<3i", padding, 2, 2)
    )
    CASES[f"{op.name}-{label}"] = Case([Net([op])], micro=False, optimized=True)
pooled, window = [Slot((1, 3, 4, 5)), Slot((1, 3, 4, 5))], struct.pack("<10i", 2, 2, 2, 2, 2, 0, 0, 0, 0, 0)
ops = [
    Op("MaxPoolingWithArgmax2D", [Slot((1, 6, 8, 5))], pooled, window),
    Op("MaxUnpooling2D", pooled, [Slot((1, 6, 8, 5))], window),
]
CASES["MaxUnpooling2D"] = Case([Net(ops, outputs=[pooled[0], *ops[1].outputs])], micro=False, optimized=True)


def by_formula(name, inputs, shape, formula, **options):
    op = Op(name, inputs, [Slot(shape)], bytes(flexbuffers.Dumps(options)))
    CASES[name] = Case([Net([op])], micro=False, litert=None, formula=formula)


def crop_matrix(points):
    """In complex numbers: turn the landmarks level, box them, and turn the box back."""
    z = points[0, :, 0] + 1j * points[0, :, 1].astype(float)
    turn = np.exp(1j * (np.angle(z[4] - z[1]) - 0.3))
    level = z[[0, 2, 3, 5]] / turn
    centre = turn * complex(level.real.min() + level.real.max(), level.imag.min() + level.imag.max()) / 2
    across, down = turn * 1.5 * np.ptp(level.real) / 16, 1j * turn * 1.25 * np.ptp(level.imag) / 12
    columns = np.array([across, down, 0, centre - 8 * across - 6 * down])
    return np.array([[columns.real, columns.imag, *np.eye(4)[2:]]])


def moved_landmarks(points, matrix):
    return np.concatenate([points[..., :2] @ matrix[0, :2, :2].T + matrix[0, :2, 3], points[..., 2:]], -1)


def cropped(image, matrix):
    """Each pixel's centre, moved, weighs the image's pixels by a tent."""
    centres = np.stack(np.meshgrid(np.arange(5), np.arange(4)), -1) + 0.5
    x, y = np.moveaxis(moved_landmarks(centres, matrix) - 0.5, -1, 0)
    across, down = (np.maximum(1 - abs(place[..., None] - np.arange(n)), 0) for place, n in ((x, 6), (y, 7)))
    return np.einsum("hwi,hwj,hw,nijc->nhwc", down, across, (x >= 0) & (x <= 5) & (y >= 0) & (y <= 6), image)


options = {"left_rotation_idx": 1, "right_rotation_idx": 4, "subset_idxs": array("i", [0, 2, 3, 5])}
options |= {"output_width": 16, "output_height": 12, "scale_x": 1.5, "scale_y": 1.25, "target_rotation_radians": 0.3}
by_formula("Landmarks2TransformMatrix", [Slot((1, 6, 3))], (1, 4, 4), crop_matrix, **options)
by_formula("TransformLandmarks", [Slot((1, 6, 3)), Slot((1, 4, 4))], (1, 6, 3), moved_landmarks)
inputs = [Slot((1, 7, 6, 3)), Slot((1, 4, 4), span=(-0.2, 1.2))]
by_formula("TransformTensorBilinear", inputs, (1, 4, 5, 3), cropped, output_height=4, output_width=5)


def signal(label, name, inputs, outputs, **options):
    op = Op(f"Signal{name}", inputs, outputs, bytes(flexbuffers.Dumps(options)) if options else ())
    CASES[f"{op.name}-{label}"] = Case([Net([op])], litert=None)


signal(
    "int16",
    "Window",
    [Slot((2, 48), "int16"), drawn(Slot((48,), "int16", span=(0, 5000)))],
    [Slot((2, 48), "int16")],
    shift=12,
)
for reach in (0, 9, 3000, 32767):
    signal(
        reach, "FftAutoScale", [Slot((48,), "int16", span=(-reach, reach))], [Slot((48,), "int16"), Slot((), "int32")]
    )
for given, length in ((480, 512), (256, 256), (5, 8)):
    signal(length, "Rfft", [Slot((2, given), "int16")], [Slot((2, length + 2), "int16")], T=7, fft_length=length)
signal("int16", "Energy", [Slot((66,), "int16")], [Slot((33,), "uint32")], start_index=0, end_index=33)
bands = [drawn(Slot((20,), "int16", span=(0, 4096))) for _ in range(2)]
bands += [constant(numbers, "int16") for numbers in ([2, 4, 8, 12, 20], [0, 2, 6, 6, 12], [2, 4, 0, 6, 8])]
signal(
    "uint32", "FilterBank", [Slot((33,), "uint32", span=(0, 2**32 - 1)), *bands], [Slot((4,), "uint64")], num_channels=4
)
for bits in (4, 18, 32):
    x = Slot((400,), "uint32", span=(0, 2**bits - 1))
    inputs = [Slot((400,), "uint64", span=(0, 2 ** (2 * bits - 2))), Slot((), "int32", span=(0, 2))]
    signal(bits, "FilterBankSquareRoot", inputs, [like(x)])
    signal(bits, "FilterBankLog", [x], [Slot((400,), "int16")], input_correction_bits=bits % 3, output_scale=64)
    signal(bits, "PCAN", [x, replace(x), drawn(Slot((125,), "int16", span=(0, 900)))], [like(x)], snr_shift=6)
    options = {"smoothing": 409, "alternate_smoothing": 983, "min_signal_remaining": 819, "clamping": bits == 18}
    options |= {"one_minus_smoothing": 15975, "alternate_one_minus_smoothing": 15401, "num_channels": 400}
    signal(
        bits,
        "FilterBankSpectralSubtraction",
        [x],
        [like(x), like(x)],
        smoothing_bits=10,
        spectral_subtraction_bits=14,
        **options,
    )
