"""Models in which the data decides a size. `ranged` draws normal floats, and integers from 0 to 2."""

import numpy as np

from tests.engine.importers.onnx.ranged import ranged

FEW, MANY = range(70), range(700)
NO_LIMIT = [2**63 - 1]


def floats(*numbers):
    return np.array(numbers, np.float32)


def suppression(shape, limit, overlap, least=None, *, centred=0, prepare="b = Identity(x) s = Identity(p)", **given):
    """Boxes and scores are made from `x` and `p`."""
    images, classes, count = shape
    return ranged(
        f"float[{images}, {count}, 4] x, float[{images}, {classes}, {count}] p",
        f"{prepare} y = NonMaxSuppression <center_point_box = {centred}> (b, s, limit, most{', least' * bool(least)})",
        limit=limit,
        most=floats(overlap),
        **({"least": floats(least)} if least else {}),
        **given,
    )


def loop(trips, condition, body, outputs, inputs="float[n, 3] x, int64[4] counts", start="", **given):
    """`sum` starts as zeros, `count` is from 0 to 8, and the body may read `row`, which is `x[i]` if that is asked."""
    return ranged(
        inputs,
        f"""count = ReduceSum <keepdims = 0> (counts) shape = Shape(x) length = Gather(shape, zero) {start}
        {outputs.replace(" ", ", ")} = Loop({trips}, {condition}, zeros) <body = step
            (int64 i, bool on, float[?] sum) => (bool more, float[?] next{", float[3] shown" * (" " in outputs)})
            {{ {body} }}>""",
        outputs,
        zero=0,
        zeros=floats(0, 0, 0),
        yes=True,
        **given,
    )


_ADDS_ROWS = "row = Gather(x, i) next = Add(sum, row) shown = Tanh(next)"
_GOES_ON = "more = Identity(on)"
_WHILE_SMALL = "top = ReduceMax <keepdims = 0> (next) more = Less(top, high)"
_POSITIVE = "positive = Greater(x, nought)"
_COUNT = "count = ReduceSum(counts)"

CASES = {
    "nonzero": ranged("int64[a, 3, n] x", "y = NonZero(x)", a=range(3), n=FEW),
    "few nonzero among many": ranged(
        "float[n, 9] x", "high = Greater(x, bar) y = NonZero(high)", bar=floats(3), n=range(1, 6000)
    ),
    "masked assignment": ranged(
        "float[n, 7] x",
        f"""{_POSITIVE} at = NonZero(positive) again = NonZero(positive) rows = Transpose(at) same = Transpose(again)
        own = GatherND(x, rows) roots = Sqrt(own) y = ScatterND(x, same, roots)""",
        nought=floats(0),
        n=FEW,
    ),
    "compress": ranged(
        "float[2, n] x, bool[m] keep",
        "y = Compress <axis = -1> (x, keep) z = Compress(x, keep)",
        "y z",
        n=FEW,
        m=FEW,
        tried=[(0, 0), (5, 3), (33, 33), (69, 64)],
    ),
    **{
        f"unique, sorted {order}, of up to {sizes[-1]}": ranged(
            "float[n] x",
            f"big = Mul(x, nine) near = Round(big) u = Cast <to = 7> (near) a, b, c, d = Unique <sorted = {order}> (u)",
            "a b c d",
            nine=floats(90),
            n=sizes,
        )
        for order, sizes in ((0, FEW), (1, MANY))
    },
    "unique floats": ranged("float[n, 2] x", "r = Round(x) a, b, c, d = Unique(r)", "a b c d", n=range(1, 50)),
    "unique columns": ranged("int8[3, n] x", "a, b, c, d = Unique <axis = 1> (x)", "a b c d", n=range(1, 90)),
    "a computed number of the best": ranged(
        "float[3, 400] x, int64[n] counts", f"{_COUNT} r = Round(x) y, z = TopK(r, count)", "y z", n=FEW
    ),
    "a few of a varying number": ranged(
        "float[n, 2] x", "y, z = TopK <axis = 0, largest = 0> (x, k)", "y z", k=[3], n=MANY
    ),
    "at most 40 of a varying number": ranged(
        "float[n] x", "length = Shape(x) k = Min(length, most) y, z = TopK(x, k)", "y z", most=[40], n=MANY
    ),
    "the best of long rows": ranged(
        "float[n, 2] x, int64[3] counts",
        f"{_COUNT} r = Round(x) y, z = TopK <axis = 0> (x, count) v, w = TopK <axis = 0, largest = 0> (r, count)",
        "y z v w",
        n=range(1100),
        tried=[6, 40, 1099],
    ),
    "ranges": ranged(
        "int64[n] counts",
        """count = ReduceSum <keepdims = 0> (counts) end = Clip(count, low, high) y = Range(two, end, two)
        real = Cast <to = 1> (end) z = Range(half, real, step) w = Range(end, low, back)""",
        "y z w",
        low=-5,
        high=60,
        two=2,
        back=-3,
        half=np.float32(0.5),
        step=np.float32(0.3),
        n=FEW,
    ),
    "slices": ranged(
        "float[n, 2] x, int64[3] counts",
        f"""{_COUNT} minus = Neg(count) y = Slice(x, first, count, first) z = Slice(x, minus, end, first, two)
        w = Slice(x, count, minus, first) v = Slice(x, count, start, first, back)""",
        "y z w v",
        first=[0],
        end=NO_LIMIT,
        start=[-(2**63)],
        two=[2],
        back=[-1],
        n=range(1, 12),
    ),
    "shapes with one element from data": ranged(
        "float[n] x, float[1, 3] row",
        f"""{_POSITIVE} ones = Cast <to = 6> (positive) sum = ReduceSum(ones) count = Cast <to = 7> (sum)
        shape = Concat <axis = 0> (count, three) y = Expand(row, shape) z = Tile(row, shape) w = ConstantOfShape(shape)
        amounts = Concat <axis = 0> (count, three, three, count) v = Pad(row, amounts) u = Add(y, w)""",
        "u z v",
        nought=floats(0),
        three=[3],
        n=range(20),
    ),
    "reshape by data": ranged(
        "float[n, 2, 6] x, int64[2] picks",
        """shape = Gather(options, picks) all = Concat <axis = 0> (shape, rest) y = Reshape(x, all)""",
        options=[0, 2, 3],
        rest=[-1],
        n=range(1, 9),
    ),
    "branches of different lengths": ranged(
        "float[n] x",
        f"""sum = ReduceSum(x) rises = Greater(sum, nought) y = If(rises) <
            then_branch = own () => (float[?] kept) {{ {_POSITIVE} kept = Compress(x, positive) }},
            else_branch = all () => (float[?] twice) {{ twice = Concat <axis = 0> (x, x) }}>""",
        nought=floats(0),
        n=range(30),
        tried=range(30),
    ),
    "suppression unless nothing passes": ranged(
        "float[n, 4] x, float[n] p",
        """good = Greater(p, bar) boxes = Compress <axis = 0> (x, good) scores = Compress(p, good)
        count = Size(boxes) none = Equal(count, zero) y = If(none) <
            then_branch = no () => (int64[?] empty) { empty = ConstantOfShape <value = int64[1] {0}> (first) },
            else_branch = some () => (int64[?] kept) {
                b = Unsqueeze(boxes, first) s = Unsqueeze(scores, both)
                chosen = NonMaxSuppression(b, s, limit, most) kept = Gather <axis = 1> (chosen, two) }>""",
        bar=floats(0.9),
        zero=0,
        two=2,
        first=[0],
        both=[0, 1],
        limit=NO_LIMIT,
        most=floats(0.2),
        n=FEW,
    ),
    "suppression in several images": suppression(("a", 3, "n"), [4], 0.2, 0.1, a=range(1, 4), n=FEW),
    "suppression of centred boxes": suppression((1, 2, "n"), NO_LIMIT, 0.1, centred=1, n=FEW),
    "suppression with ties": suppression((2, 1, "n"), NO_LIMIT, 0.5, -1, prepare="b = Round(x) s = Round(p)", n=FEW),
    "suppression that its best boxes do not end": suppression((1, 2, "n"), [9], 0.0, n=range(700), tried=[0, 330]),
    "loop over a varying length": loop("length", "yes", f"{_ADDS_ROWS} {_GOES_ON}", "y z", n=MANY),
    "loop of a computed count": loop(
        "most",
        '""',
        f"{_ADDS_ROWS} {_GOES_ON}",
        "y z",
        start="most = Min(count, length)",
        n=range(12),
    ),
    "loop that the data ends": loop(
        "length", "yes", f"{_ADDS_ROWS} {_WHILE_SMALL}", "y z", high=np.float32(1.5), n=range(7)
    ),
    "loop that grows a tensor": loop(
        "length", "yes", f"row = Gather(x, i) next = Concat <axis = 0> (sum, row) {_GOES_ON}", "y", n=range(5)
    ),
    "scan over a varying length": ranged(
        "float[2, n] x",
        """y, z = Scan <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [1],
            scan_output_directions = [1], body = step (float[2] sum, float[2] row) => (float[2] next, float[2] shown)
            { mixed = MatMul(sum, w) next = Add(mixed, row) shown = Relu(next) }> (zeros, x)""",
        "y z",
        zeros=floats(0, 0),
        w=(2, 2),
        n=range(1, 300),
    ),
}
