"""Operators, and shape arithmetic as exporters write it, on sizes that vary."""

import itertools

import numpy as np

from tests.engine.importers.onnx.ranged import ranged

F = np.float32
ANY, SOME, BATCH = range(41), range(1, 41), range(1, 4)
SIZE = "s = Shape(x) n = Gather(s, zero) "
"""The first extent of `x`, as a scalar."""
NUMBERS = {"zero": 0, "one": 1, "two": 2, "first": [0]}


def on_size(body, outputs="y", least=1, most=40, **given):
    return ranged("float[N] x", SIZE + body, outputs, N=range(least, most + 1), **NUMBERS, **given)


def as_length(body, **given):
    """`body` makes the float `m` from the float `f`, which is the size."""
    text = f"f = Cast<to=1>(n) {body} k = Cast<to=7>(m) y = Range(zero, k, one)"
    return on_size(text, tried=range(1, 41), **given)


def recurrent(op_type, gates, lengths="", **given):
    text = f'y, h = {op_type}<hidden_size=4, direction="bidirectional">(x, w, r, b{lengths})'
    if lengths:
        text = f"s = Shape<end=1>(x) c = Shape<start=1, end=2>(x) e = Expand(s, c) l = Cast<to=6>(e) {text}"
    weights = {"w": (2, 4 * gates, 3), "r": (2, 4 * gates, 4), "b": (2, 8 * gates)}
    return ranged("float[T, B, 3] x", text, "y h", T=SOME, B=BATCH, **weights, **given)


def resizing(attributes, scales=None, roi=None, opset=19):
    """By scales, or to the size of a second input."""
    region, given = ("" if roi is None else "roi"), {} if roi is None else {"roi": F(roi)}
    if scales:
        text = f"y = Resize<{attributes}>(x, {region or chr(34) * 2}, s)"
        return ranged("float[1, 2, H, W] x", text, opset=opset, H=range(4, 20), W=range(4, 200), s=F(scales), **given)
    text = f's = Shape(z) y = Resize<{attributes}>(x, {region or chr(34) * 2}, "", s)'
    sizes = {"H": range(1, 20), "W": range(2, 20), "U": range(1, 30), "V": range(3, 30)}
    return ranged("float[1, 2, H, W] x, float[1, 2, U, V] z", text, opset=opset, **sizes, **given)


MOVES = {
    "pad-by-sizes": on_size(
        "r = Mod(n, five) a = Sub(two, r) u = Unsqueeze(a, first) v = Unsqueeze(r, first) p = Concat<axis=0>(u, v) "
        "y = Pad(x, p)",
        least=2,
        five=5,
    ),
    **{
        f"pad-{mode}": on_size(
            "r = Mod(n, five) u = Unsqueeze(r, first) p = Concat<axis=0>(u, more) " + f'y = Pad<mode="{mode}">(x, p)',
            five=5,
            more=[2],
        )
        for mode in ("reflect", "edge", "wrap")
    },
    "slice-backwards": on_size("y = Slice(x, a, b, first, c)", least=0, a=[-2], b=[-(2**63)], c=[-3]),
    "slice-clamped": on_size("y = Slice(x, a, b)", least=0, a=[3], b=[20]),
    "slice-of-a-table": on_size("y = Slice(t, first, s)", least=0, t=(30,)),
    "split-unevenly": on_size("y, z, w = Split<num_outputs=3>(x)", "y z w", least=5),
    "squeeze-where-it-is-1": ranged(
        "float[N, M] x", "y = Squeeze(x, a)", N=range(1, 3), M=range(3), a=[0], tried=[(1, 0), (1, 2)]
    ),
    "squeeze-without-axes": ranged("float[1, N, 1] x", "y = Squeeze(x)", N=range(2, 9)),
    "reshape-by-division": ranged("float[N, 6] x", "y = Reshape(x, s)", N=range(2, 41, 2), s=[4, -1]),
    "reshape-by-a-zero": ranged(
        "float[N, 4] x", "n = Shape<end=1>(x) s = Concat<axis=0>(a, n, b) y = Reshape(x, s)", N=ANY, a=[1], b=[-1]
    ),
    "expand": on_size("y = Expand(t, s)", least=0, t=(3, 1)),
    "tile": on_size("y = Tile(x, s)", least=0),
    "fill": on_size("y = ConstantOfShape<value=float[1] {2}>(s)", least=0),
    "gather-last": on_size("y = Gather(x, a) z = Gather(x, b) w = Gather(x, c)", "y z w", a=-1, b=[0, 2], c=[-1, 0]),
    "gather": ranged("float[N, 2] x, int64[M] i", "y = Gather(x, i)", N=range(3, 9), M=range(5)),
    "gather-elements": ranged(
        "float[N, M] x, int64[2, K] i", "y = GatherElements(x, i)", N=range(3, 6), M=range(3, 6), K=range(1, 4)
    ),
    "scatter": ranged(
        "float[N, 2] x, int64[M, 1] i, float[K, 2] u",
        'y = ScatterND<reduction="add">(x, i, u)',
        N=range(3, 9),
        M=range(5),
        K=range(5),
        tried=[(3, 0, 0), (8, 4, 4), (5, 1, 1)],
    ),
    "space-to-depth": ranged(
        "float[1, 2, H, W] x",
        "z = SpaceToDepth<blocksize=2>(x) y = DepthToSpace<blocksize=2>(z)",
        "y z",
        H=range(2, 9),
        W=range(2, 9),
        tried=[(2, 2), (4, 8), (8, 6)],
    ),
    "triangle": ranged("float[N, M] x", "y = Trilu(x, k) z = EyeLike<k=1>(x)", "y z", N=SOME, M=SOME, k=-1),
    "one-hot": on_size("y = OneHot(i, n, v)", least=2, i=[0, 1, -1], v=F([0, 1])),
    "broadcast-ones": ranged(
        "float[A, 2] x, float[B, 2] z",
        "y = Add(x, z)",
        A=range(4),
        B=range(4),
        tried=itertools.product(range(4), repeat=2),
    ),
}

SUMS = {
    "conv": ranged(
        "float[B, 2, N] x",
        "y = Conv<strides=[2], dilations=[2], pads=[1, 2]>(x, w, b)",
        B=BATCH,
        N=SOME,
        w=(3, 2, 3),
        b=(3,),
    ),
    "conv-same": ranged(
        "float[1, 2, H, W] x", 'y = Conv<strides=[2, 3], auto_pad="SAME_LOWER">(x, w)', H=SOME, W=SOME, w=(3, 2, 3, 4)
    ),
    "conv-of-any-channels": ranged(
        "float[1, C, N] x", "y = Conv(x, w)", C=range(1, 5), N=SOME, w=(3, 2, 1), tried=[(2, 1), (2, 9)]
    ),
    "conv-transposed": ranged(
        "float[B, 2, N] x", "y = ConvTranspose<strides=[4], pads=[2, 2]>(x, w)", B=BATCH, N=SOME, w=(2, 8, 8)
    ),
    "conv-transposed-thin": ranged(
        "float[1, 2, N] x",
        "y = ConvTranspose<strides=[2], pads=[1, 1], output_padding=[1], group=2>(x, w)",
        N=SOME,
        w=(2, 1, 3),
    ),
    "pools": ranged(
        "float[1, 2, H, W] x",
        "y, i = MaxPool<kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1, pads=[1, 0, 1, 0]>(x) "
        "z = AveragePool<kernel_shape=[3, 3], strides=[2, 3], ceil_mode=1, pads=[1, 1, 1, 1]>(x) "
        'w = AveragePool<kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER">(x) g = GlobalAveragePool(x)',
        "y i z w g",
        H=SOME,
        W=range(2, 12),
    ),
    "pools-larger-than-the-map": ranged(
        "float[1, 2, H, W] x",
        "y = MaxPool<kernel_shape=[2, 3], strides=[2, 3]>(x) z = AveragePool<kernel_shape=[3, 2], strides=[2, 2]>(x)",
        "y z",
        H=range(1, 9),
        W=range(1, 9),
        tried=[(1, 1), (2, 1), (2, 2), (8, 7)],
    ),
    "halves": ranged("float16[N, 4] x", "a = Relu(x) b = Mul(a, x) y = ReduceMean(b, k)", N=SOME, k=[0]),
    "reductions": ranged(
        "float[B, N] x",
        "y = ReduceMean(x, a) z = ReduceLogSumExp(x) w = ArgMax<axis=1>(x) v = Softmax(x)",
        "y z w v",
        B=BATCH,
        N=SOME,
        a=[1],
    ),
    "empty-sums": ranged(
        "float[B, N] x",
        "y = ReduceSum(x, a) z = Softmax(x) w = ReduceMean(x, a)",
        "y z w",
        B=range(3),
        N=range(3),
        a=[1],
    ),
    "sums-of-a-slice-that-may-be-empty": ranged(
        "float[8, N] x", "z = Slice(x, a, b, k) y = ReduceSum(z, c)", N=range(1, 13), a=[3], b=[99], k=[1], c=[0]
    ),
    "long-sums": ranged(
        "float[N] x", "a = Abs(x) y = ReduceMean(a)", N=range(1, 3_000_000), tried=[1, 4097, 70_001], tolerance=1e-4
    ),
    "running-sum": ranged(
        "float[2, N] x", "y = CumSum<reverse=1, exclusive=1>(x, a)", N=range(2000), a=1, tried=[0, 1, 37]
    ),
    "norms": ranged(
        "float[B, 2, N] x",
        "y = InstanceNormalization(x, g, b)",
        B=BATCH,
        N=range(2, 41),
        g=(2,),
        b=(2,),
        tolerance=1e-4,
    ),
    "products": ranged(
        "float[N, K] x, float[K, M] z, float[M] b",
        "y = Gemm(x, z, b) w = MatMul(x, z)",
        "y w",
        N=range(4),
        K=range(1, 9),
        M=range(1, 20),
    ),
    "einsum": ranged(
        "float[A, N] x, float[B, N] z",
        'y = Einsum<equation="...k,...k->...">(x, z)',
        A=BATCH,
        B=BATCH,
        N=SOME,
        tried=[(1, 3, 5), (3, 1, 1), (2, 2, 40)],
    ),
    "lstm": recurrent("LSTM", 4),
    "lstm-with-lengths": recurrent("LSTM", 4, ", l"),
    "gru": recurrent("GRU", 3),
    "rnn": recurrent("RNN", 1),
    "stft": ranged(
        "float[B, N, 1] x", "y = STFT(x, step, w)", B=BATCH, N=range(1, 99), step=5, w=(20,), tolerance=1e-4
    ),
    "dft": ranged(
        "float[1, N, 1] x", "y = DFT<onesided=1>(x) z = DFT(x, k)", "y z", N=range(2, 41), k=16, tolerance=1e-4
    ),
    "grid-sample": ranged(
        "float[1, 2, H, W] x, float[1, N, 3, 2] g",
        'y = GridSample<padding_mode="reflection">(x, g)',
        H=SOME,
        W=SOME,
        N=BATCH,
    ),
}

ARITHMETIC = {
    "half": as_length("h = Mul(f, c) m = Floor(h)", c=F(0.5)),
    "up-to-a-multiple": as_length("h = Div(f, c) u = Ceil(h) m = Mul(u, c)", c=F(7)),
    "rounded-to-even": as_length("h = Mul(f, c) m = Round(h)", c=F(0.5)),
    "float-rounding": as_length("h = Mul(f, c) g = Sub(h, d) m = Ceil(g)", c=F(0.3), d=F(0.3)),
    "root": as_length("m = Sqrt(f)"),
    "reciprocal": as_length("m = Div(c, f)", c=F(100)),
    "scale-by-root": on_size("f = Cast<to=1>(n) r = Sqrt(f) y = Div(x, r)"),
    "float-range": on_size("f = Cast<to=1>(n) y = Range(a, f, d)", least=0, a=F(0.5), d=F(0.7)),
    "minus-one": on_size(
        "t = Concat<axis=0>(m, s) e = Equal(t, m) w = Where(e, one, t) y = Expand(x, w)", least=0, m=[-1]
    ),
    "extremes": on_size(
        "a = Min(s, c) b = Max(a, d) p = Concat<axis=0>(b, s) q = ReduceProd(p) y = ConstantOfShape(q)", c=[9], d=[3]
    ),
}


def branching(then, otherwise, limit=5, **given):
    """On whether the size is below the limit. Each branch makes `r`."""
    branches = f"then_branch=a () => (r) {{ {then} }}, else_branch=b () => (r) {{ {otherwise} }}"
    return on_size(f"c = Less(n, limit) z = If<{branches}>(c) y = Neg(z)", limit=limit, **given)


BRANCHES = {
    "if-of-one-shape": branching("r = Abs(x)", "r = Neg(x)", tried=[1, 4, 5, 40]),
    "if-that-pads": branching(
        "d = Sub(limit, s) p = Concat<axis=0>(first, d) r = Pad(x, p)", "r = Identity(x)", tried=[1, 4, 5, 40]
    ),
    "if-that-would-not-fit-untaken": branching("r = Abs(x)", "r = Gather(x, i)", i=[4, 2], tried=[1, 4, 5, 40]),
    "if-with-a-misfit": branching(
        "e = Mul(s, zero) p = Add(e, i) r = Reshape(x, p)", "r = Abs(x)", i=[50], tried=[1, 5, 40]
    ),
    "if-that-the-range-decides": branching("r = Unsqueeze(x, first)", "r = Abs(x)", least=5),
}

_STEPS = {"B": BATCH, "S": range(1, 9), "P": range(9), "T": range(1, 17)}
_DECODING = [(1, 5, 0, 5), (2, 1, 8, 9), (1, 8, 8, 16), (3, 1, 1, 2)]
_MASK = "e = Equal(m, m) i = Cast<to=6>(e) "
FUSED = {
    "attention-with-a-past": ranged(
        "float[B, S, 6] x, float[2, B, 2, P, 2] p, int32[B, T] m",
        _MASK + "y, z = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, b, i, p)",
        "y z",
        **_STEPS,
        w=(6, 12),
        b=(12,),
        tried=_DECODING,
    ),
    "cross-attention": ranged(
        "float[B, S, 4] q, float[B, T, 4] k, float[B, T, 4] v",
        "y = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, v)",
        B=BATCH,
        S=SOME,
        T=SOME,
    ),
    "group-query-attention": ranged(
        "float[B, S, 32] q, float[B, S, 16] k, float[B, 1, P, 16] p, int32[B, T] m",
        _MASK + "c = ReduceSum<keepdims=0>(i, a) l = Sub(c, one) s = Shape<start=1>(m) t = Cast<to=6>(s) "
        "y, z, u = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1>"
        "(q, k, k, p, p, l, t, cos, sin)",
        "y z u",
        **_STEPS,
        a=[1],
        one=np.int32(1),
        cos=(16, 8),
        sin=(16, 8),
        tried=_DECODING,
    ),
    "standard-attention": ranged(
        "float[B, 2, S, 4] q, float[B, 1, T, 4] k", "y = Attention(q, k, k)", opset=23, B=BATCH, S=SOME, T=SOME
    ),
    "rotary-embedding": ranged(
        "float[B, 2, S, 4] x, int64[B, S] i",
        "y = RotaryEmbedding(x, c, s, i) z = com.microsoft.RotaryEmbedding(x, i, w, w)",
        "y z",
        opset=23,
        B=BATCH,
        S=range(1, 9),
        c=(9, 2),
        s=(9, 2),
        w=(9, 2),
    ),
    "embedding": ranged(
        "int32[B, S] i",
        'y, n = com.microsoft.EmbedLayerNormalization(i, "", w, p, "", g, g)',
        B=BATCH,
        S=SOME,
        w=(3, 8),
        p=(40, 8),
        g=(8,),
    ),
    "quantised-product": ranged(
        "uint8[N, K] x, uint8[K, 3] w", "y = MatMulInteger(x, w, a, a)", N=SOME, K=SOME, a=np.uint8(1)
    ),
    "quantised-conv": ranged(
        "uint8[1, 2, H, W] x",
        "y = ConvInteger<pads=[1, 1, 1, 1]>(x, w, a, a)",
        H=SOME,
        W=SOME,
        w=np.arange(144, dtype=np.uint8).reshape(8, 2, 3, 3),
        a=np.uint8(1),
    ),
    "dynamic-quantisation": ranged("float[N, 3] x", "y, s, z = DynamicQuantizeLinear(x)", "y s z", N=SOME),
    "sequence": on_size(
        "d = Sub(s, one) p = Concat<axis=0>(d, u) q = SplitToSequence(x, p) y = ConcatFromSequence<axis=0>(q)", u=[1]
    ),
}

_TRANSFORMATIONS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
_MODES = {
    "nearest": 'mode="nearest"',
    "floor": 'mode="nearest", nearest_mode="floor"',
    "ceil": 'mode="nearest", nearest_mode="ceil"',
    "linear": 'mode="linear"',
    "cubic": 'mode="cubic", exclude_outside=1',
    "antialias": 'mode="linear", antialias=1',
}
_SCALES = {"whole": [1, 1, 2, 3], "fractional": [1, 1, 1.7, 0.3], "sizes": None}
RESIZES = {
    **{
        f"resize-{mode}-{way}-{kind}": resizing(
            f'{_MODES[mode]}, coordinate_transformation_mode="{way}"', _SCALES[kind]
        )
        for mode, way, kind in itertools.product(_MODES, _TRANSFORMATIONS, _SCALES)
    },
    "resize-crop": resizing(
        'mode="linear", coordinate_transformation_mode="tf_crop_and_resize"', roi=[0, 0, 0.1, -0.2, 1, 1, 0.9, 1.3]
    ),
    "resize-keeping-aspect": ranged(
        "float[1, 1, H, W] x",
        'y = Resize<mode="linear", axes=[2, 3], keep_aspect_ratio_policy="not_larger">(x, "", "", s)',
        H=range(4, 41),
        W=range(4, 41),
        s=[16, 24],
    ),
    "upsample-by-computed-scales": ranged(
        "float[1, 1, H, 4] x, float[1, 1, U, 8] z",
        "a = Shape(x) b = Shape(z) f = Cast<to=1>(a) g = Cast<to=1>(b) s = Div(g, f) y = Upsample(x, s)",
        opset=9,
        H=range(1, 20),
        U=range(20, 60),
    ),
    "resize-of-audio": ranged(
        "float[1, 2, N] x",
        'u = Resize<mode="linear">(x, "", a) y = Resize<mode="linear">(u, "", b)',
        "u y",
        N=range(1, 2000),
        a=F([1, 1, 300]),
        b=F([1, 1, 1 / 300]),
        tried=[1, 7, 411],
    ),
}

CASES = MOVES | SUMS | ARITHMETIC | BRANCHES | FUSED | RESIZES
