"""Kernels of the kinds that networks have, with extents that no tile divides."""

from dataclasses import replace

from tests.engine.schedule.random_programs import with_sizes
from tilewright.tensor import Size, Symbol, te
from tilewright.tensor.dag import Dag
from tilewright.tensor.layout import Layout
from tilewright.tensor.workload import Workload

CHANNELS_LAST = Layout((0, 2, 3, 1))


def _workload(inputs, output, layout=None):
    dag = Dag(tuple(inputs), (replace(output, layout=layout),))
    return with_sizes(dag) if dag.symbols else Workload.of(dag)


def dense(rows, columns, depth, dtype="float32", total="float32"):
    x, w = te.placeholder((rows, depth), dtype), te.placeholder((depth, columns), dtype, constant=True)
    bias, r = te.placeholder((columns,), total, constant=True), te.axis(depth)
    sums = te.compute((rows, columns), lambda i, j: te.sum(x[i, r].astype(total) * w[r, j].astype(total), r))
    return _workload([x, w, bias], te.compute(sums.shape, lambda i, j: te.maximum(sums[i, j] + bias[j], 0)))


def convolution(channels, filters, side, taps, stride, layout):
    x = replace(te.placeholder((2, channels, side, side)), layout=layout)
    w, margin = te.placeholder((filters, channels, taps, taps), constant=True), taps // 2

    def padding(n, c, *place):
        inside = te.all_of((p >= margin) & (p < side + margin) for p in place)
        return te.select(inside, x[n, c, place[0] - margin, place[1] - margin], 0)

    padded, (c, r, s) = te.compute((2, channels, *[side + 2 * margin] * 2), padding), map(te.axis, w.shape[1:])
    sums = te.compute(
        (2, filters, *[(side - 1) // stride + 1] * 2),
        lambda n, o, i, j: te.sum(padded[n, c, i * stride + r, j * stride + s] * w[o, c, r, s], (c, r, s)),
    )
    return _workload([x, w], sums, layout)


def attention(heads, tokens, width):
    q, k, v = (te.placeholder((heads, tokens, width)) for _ in range(3))
    d, t, u = te.axis(width), te.axis(tokens), te.axis(tokens)
    scores = te.compute((heads, tokens, tokens), lambda h, i, j: te.sum(q[h, i, d] * k[h, j, d], d))
    top = te.compute((heads, tokens), lambda h, i: te.max(scores[h, i, u], u))
    shares = te.compute(scores.shape, lambda h, i, j: te.maximum(scores[h, i, j] - top[h, i], -9))
    return _workload([q, k, v], te.compute(q.shape, lambda h, i, j: te.sum(shares[h, i, t] * v[h, t, j], t)))


def softmax(rows, width):
    x, r, s = te.placeholder((rows, width)), te.axis(width), te.axis(width)
    top = te.compute((rows,), lambda i: te.max(x[i, r], r))
    powers = te.compute(x.shape, lambda i, j: te.exp(x[i, j] - top[i]))
    total = te.compute((rows,), lambda i: te.sum(powers[i, s], s))
    return _workload([x], te.compute(x.shape, lambda i, j: powers[i, j] / total[i]))


def layer_norm(rows, width):
    x, r, s = te.placeholder((rows, width)), te.axis(width), te.axis(width)
    total = te.compute((rows,), lambda i: te.sum(x[i, r], r))
    centred = te.compute(x.shape, lambda i, j: x[i, j] - total[i] / width)
    squares = te.compute((rows,), lambda i: te.sum(centred[i, s] * centred[i, s], s))
    return _workload([x], te.compute(x.shape, lambda i, j: centred[i, j] / te.sqrt(squares[i] / width)))


def column_sums(rows, width):
    x, r = te.placeholder((rows, width)), te.axis(rows)
    return _workload([x], te.compute((width,), lambda j: te.sum(x[r, j], r)))


PRODUCTS = {
    "dense": dense(37, 43, 100),
    "deep": dense(20, 32, 1536),
    "int8": dense(18, 24, 64, "int8", "int32"),
    "channels last": convolution(16, 20, 7, 3, 1, CHANNELS_LAST),
    "channels first": convolution(3, 12, 11, 5, 2, None),
    "pointwise": convolution(32, 24, 6, 1, 1, None),
    "attention": attention(3, 21, 12),
}
BATCH, LENGTH = Size.of(Symbol("batch", 0, 3, 2)), Size.of(Symbol("length", 1, 37, 20))
SIDE = Size.of(Symbol("side", 1, 7, 5))
VARYING = {
    "dense": dense(BATCH * LENGTH, 24, 40),
    "convolution": convolution(4, 12, SIDE, 3, 2, CHANNELS_LAST),
    "attention": attention(BATCH, LENGTH, 8),
}
ROWS = {
    "softmax": softmax(9, 197),
    "short softmax": softmax(300, 3),
    "long softmax": softmax(1, 20000),
    "layer norm": layer_norm(5, 384),
    "matrix-vector": dense(1, 70, 300),
    "pooling": column_sums(200, 40),
    "total": column_sums(50000, 1),
}
