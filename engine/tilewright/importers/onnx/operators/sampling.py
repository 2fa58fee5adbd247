"""Operators that read an image at coordinates from data, and Col2Im."""

import functools
from math import prod

from tilewright.errors import UnsupportedModel, UserError
from tilewright.graph.operators import Sliding, arithmetic_type, cast, flatten, inside, shifted, unflatten, widened
from tilewright.graph.operators.sampling import cubic_taps, interpolated, linear_taps, nearest_taps, weighted_corners
from tilewright.importers.onnx.call import Call, operator
from tilewright.importers.onnx.operators.products import convolution_windows, with_bias
from tilewright.importers.onnx.operators.windows import stated_windows
from tilewright.tensor import Expr, Reduce, Tensor, require_same, te

_TAPS = {
    "linear": linear_taps,
    "bilinear": linear_taps,
    "nearest": nearest_taps,
    "cubic": cubic_taps,
    "bicubic": cubic_taps,
}


@operator("GridSample")
def _grid_sample(call: Call) -> Tensor:
    x, grid, aligned = call[0], call[1], call.flag("align_corners")
    if grid.rank != x.rank or not require_same([grid.shape[0], grid.shape[-1]], [x.shape[0], x.rank - 2]):
        raise UserError(f"a grid of shape {list(grid.shape)} does not fit an input of shape {list(x.shape)}")
    paddings = {"zeros": None, "border": "edge", "reflection": "reflect" if aligned else "symmetric"}
    taps, padding = _TAPS[call.choice("mode", list(_TAPS))], paddings[call.choice("padding_mode", list(paddings))]

    def coordinate(unit: Expr, extent: int) -> Expr:
        return (unit + 1) / 2 * (extent - 1) if aligned else ((unit + 1) * extent - 1) / 2

    def value(n: Expr, c: Expr, *i: Expr) -> Expr:
        places = [coordinate(grid[n, *i, x.rank - 3 - d], extent) for d, extent in enumerate(x.shape[2:])]
        return interpolated(x, (n, c), [taps(place) for place in places], padding).astype(x.dtype)

    return te.compute((*x.shape[:2], *grid.shape[1:-1]), value, "sample")


@operator("RoiAlign")
def _roi_align(call: Call) -> Tensor:
    x, regions, images, samples = call[0], call[1], call[2], call.integer("sampling_ratio")
    if samples < 1:
        raise UnsupportedModel("its number of samples depends on the data; export it with a positive sampling_ratio")
    if x.rank != 4 or not require_same(regions.shape, [images.count, 4]):
        raise UserError(f"regions of shape {list(regions.shape)} do not fit an input of shape {list(x.shape)}")
    bins, scale = (call.integer("output_height"), call.integer("output_width")), call.real("spatial_scale")
    centred = call.text("coordinate_transformation_mode", "") == "half_pixel"
    average = call.choice("mode", ("avg", "max")) == "avg"

    def coordinate(region: Expr, d: int, position: Expr, sample: Expr) -> Expr:
        start, end = (regions[region, k] * scale - 0.5 * centred for k in (1 - d, 3 - d))
        step = (end - start if centred else te.maximum(end - start, 1)) / bins[d]
        return start + position.astype(step.dtype) * step + (sample.astype(step.dtype) + 0.5) * step / samples

    def value(region: Expr, c: Expr, *positions: Expr) -> Reduce:
        over = [te.axis(samples, f"r{d}") for d in range(2)]
        places = [(coordinate(region, d, positions[d], over[d]), x.shape[2 + d]) for d in range(2)]
        near = te.all_of((place >= -1) & (place <= extent) for place, extent in places)
        taps = [linear_taps(te.clip(place, 0, extent - 1)) for place, extent in places]
        image = (te.checked(images[region], x.shape[0]), c)
        if average:
            return te.sum(te.select(near, interpolated(x, image, taps, "edge") / samples**2, 0), over)
        return te.max(te.select(near, functools.reduce(te.maximum, weighted_corners(x, image, taps, "edge")), 0), over)

    return cast(te.compute((regions.shape[0], x.shape[1], *bins), value, "roi_align"), x.dtype)


@operator("DeformConv")
def _deformable_convolution(call: Call) -> Tensor:
    x, weights, offsets, mask = call[0], call[1], call[2], call.optional(4)
    sliding = convolution_windows(call, x, weights)
    groups, bands = call.integer("group", 1), call.integer("offset_group", 1)
    shape, (channels, inputs, *sizes) = sliding.output_shape(x.shape, weights.shape[0]), weights.shape
    points = bands * prod(sizes)
    offsets_fit = require_same(offsets.shape, (shape[0], points * len(sizes), *shape[2:]))
    if not offsets_fit or (mask and not require_same(mask.shape, (shape[0], points, *shape[2:]))):
        raise UserError(f"its offsets and mask do not fit a result of shape {list(shape)}")

    def sample(n: Expr, c: Expr, tap: Expr, *positions: Expr) -> Expr:
        point = c // (x.shape[1] // bands) * prod(sizes) + tap
        regular = zip(sliding.at(positions, unflatten(tap, sizes)), sliding.windows, strict=True)
        places = [
            shifted(index, -window.before).astype(arithmetic_type(x.dtype))
            + offsets[n, point * len(sizes) + d, *positions]
            for d, (index, window) in enumerate(regular)
        ]
        element = interpolated(x, (n, c), [linear_taps(place) for place in places])
        return element * mask[n, point, *positions] if mask else element

    columns = te.compute((*x.shape[:2], prod(sizes), *shape[2:]), sample, "columns")

    def value(n: Expr, k: Expr, *positions: Expr) -> Reduce:
        c, taps = te.axis(inputs, "c"), sliding.taps()
        channel = k // (channels // groups) * inputs + c if groups > 1 else c
        return te.sum(columns[n, channel, flatten(taps, sizes), *positions] * weights[k, c, *taps], [c, *taps])

    return with_bias(te.compute(shape, value, "conv"), call.optional(3), x.dtype)


@operator("Col2Im")
def _columns_to_image(call: Call) -> Tensor:
    columns, extents, sizes = call[0], call.known(1).tolist(), call.known(2).tolist()
    sliding = Sliding(tuple(stated_windows(call, sizes)))
    shape = (columns.shape[0], columns.shape[1] // prod(sizes), *extents)
    counts = sliding.output_shape(shape)[2:]
    if not require_same(columns.shape[1:], (shape[1] * prod(sizes), prod(counts))):
        raise UserError(f"columns of shape {list(columns.shape)} do not make an image of {extents}")

    def value(n: Expr, c: Expr, *i: Expr) -> Reduce:
        taps = sliding.taps()
        starts = [
            (j + w.before - tap * w.dilation, w.stride) for j, w, tap in zip(i, sliding.windows, taps, strict=True)
        ]
        blocks = [start // stride for start, stride in starts]
        covers = te.all_of((start % stride).equal(0) for start, stride in starts) & inside(blocks, counts)
        element = columns[n, flatten([c, *taps], (shape[1], *sizes)), flatten(blocks, counts)]
        return te.sum(te.select(covers, widened(element), 0), taps)

    return cast(te.compute(shape, value, "fold"), columns.dtype)
