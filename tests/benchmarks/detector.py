"""A detector with YOLOv8n's layers and seeded random weights, in the nodes that its exporter writes."""

import numpy as np

SIDE, CLASSES, BINS, STRIDES = 640, 80, 16, (8, 16, 32)


def write_detector(net, path, side=SIDE):
    """A tensor goes with its count of channels."""

    def conv(x, outputs, size=1, stride=1):
        y = net.random_conv(*x, outputs, size, stride)
        return net.op("Mul", y, net.op("Sigmoid", y)), outputs

    def joined(*parts):
        return net.op("Concat", *(name for name, _ in parts), axis=1), sum(count for _, count in parts)

    def c2f(x, outputs, repeats, *, adds):
        half = outputs // 2
        parts = [(name, half) for name in net.split(conv(x, outputs)[0], [half, half], axis=1)]
        for _ in range(repeats):
            y, _ = conv(conv(parts[-1], half, 3), half, 3)
            parts.append((net.op("Add", parts[-1][0], y) if adds else y, half))
        return conv(joined(*parts), outputs)

    def sppf(x):
        parts = [conv(x, x[1] // 2)]
        for _ in range(3):
            parts.append((net.op("MaxPool", parts[-1][0], kernel_shape=[5, 5], pads=[2] * 4), x[1] // 2))
        return conv(joined(*parts), x[1])

    def doubled(x):
        modes = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return net.op("Resize", x[0], "", [1.0, 1.0, 2.0, 2.0], **modes), x[1]

    def branch(x, width, outputs):
        return net.random_conv(*conv(conv(x, width, 3), width, 3), outputs, 1), outputs

    x, maps = conv(("input", 3), 16, 3, 2), []
    for outputs, repeats in ((32, 1), (64, 2), (128, 2), (256, 1)):
        maps.append(x := c2f(conv(x, outputs, 3, 2), outputs, repeats, adds=True))
    top = sppf(x)
    middle = c2f(joined(doubled(top), maps[2]), 128, 1, adds=False)
    levels = [c2f(joined(doubled(middle), maps[1]), 64, 1, adds=False)]
    for other in (middle, top):
        levels.append(c2f(joined(conv(levels[-1], levels[-1][1], 3, 2), other), other[1], 1, adds=False))

    heads = (joined(branch(x, 4 * BINS, 4 * BINS), branch(x, CLASSES, CLASSES)) for x in levels)
    rows = net.op("Concat", *(net.op("Reshape", name, [1, count, -1]) for name, count in heads), axis=2)
    bins, scores = net.split(rows, [4 * BINS, CLASSES], axis=1)
    shares = net.op(
        "Softmax", net.op("Transpose", net.op("Reshape", bins, [1, 4, BINS, -1]), perm=[0, 2, 1, 3]), axis=1
    )
    reaches = net.op("Reshape", net.op("Conv", shares, np.arange(float(BINS)).reshape(1, BINS, 1, 1)), [1, 4, -1])
    grids = [np.indices([side // stride] * 2)[::-1].reshape(1, 2, -1) + 0.5 for stride in STRIDES]
    centres, steps = np.concatenate(grids, 2), np.repeat(np.float32(STRIDES), [grid.shape[2] for grid in grids])
    near = net.op("Sub", centres, net.op("Slice", reaches, [0], [2], [1]))
    far = net.op("Add", centres, net.op("Slice", reaches, [2], [4], [1]))
    boxes = net.op("Concat", net.op("Div", net.op("Add", near, far), 2.0), net.op("Sub", far, near), axis=1)
    net.op("Concat", net.op("Mul", boxes, steps[None]), net.op("Sigmoid", scores), axis=1)
    net.save(path, (1, 3, side, side), (1, 4 + CLASSES, len(steps)))
