"""Small kernels with fixed steps and targets, which between them meet every pass."""

from tests.engine.schedule.random_programs import with_sizes
from tilewright.lowering.pipeline import lower
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.steps import (
    Annotate,
    CacheRead,
    CacheWrite,
    ComputeAt,
    ComputeInline,
    Fuse,
    Pragma,
    Reorder,
    Rfactor,
    Split,
    Tensorize,
)
from tilewright.targets.profiles import load_target
from tilewright.tensor import Size, Symbol, te
from tilewright.tensor.dag import Dag
from tilewright.tensor.workload import Workload


def product(rows, columns, depth, left="float32", right="float32", total="float32"):
    a, b = te.placeholder((rows, depth), left), te.placeholder((depth, columns), right, constant=True)
    r = te.axis(depth)
    return Dag(
        (a, b), (te.compute((rows, columns), lambda i, j: te.sum(a[i, r].astype(total) * b[r, j].astype(total), r)),)
    )


def convolution(length, channels, filters, dtype="float32", total="float32"):
    x, w = te.placeholder((length, channels), dtype), te.placeholder((3, channels, filters), dtype, constant=True)
    padded = te.compute((length + 2, channels), lambda i, c: te.select((i >= 1) & (i <= length), x[i - 1, c], 0))
    r, c = te.axis(3), te.axis(channels)
    sums = te.compute(
        (length, filters), lambda i, j: te.sum(padded[i + r, c].astype(total) * w[r, c, j].astype(total), (r, c))
    )
    return Dag((x, w), (sums,))


def row_sums(rows, width):
    x, r = te.placeholder((rows, width)), te.axis(width)
    return Dag((x,), (te.compute((rows,), lambda i: te.sum(x[i, r], r)),))


def chain(size):
    """Three buffers, of which the first is dead before the third is written; then a gather from the third."""
    x, places = te.placeholder((size,)), te.placeholder((5,), "int32")
    first = te.compute(x.shape, lambda i: x[i] * 2)
    second = te.compute(x.shape, lambda i: first[i] + first[size - 1 - i])
    third = te.compute(x.shape, lambda i: second[i] * second[size - 1 - i])
    return Dag((x, places), (te.compute((5,), lambda i: third[te.checked(places[i], size)]),))


BATCH, TOKENS = Size.of(Symbol("batch", 0, 3, 1)), Size.of(Symbol("tokens", 1, 50, 9))


def transposed(rows, columns):
    x = te.placeholder((rows, columns))
    return Dag((x,), (te.compute((columns, rows), lambda i, j: x[j, i]),))


PROGRAMS = {
    "product_with_remainder": (
        product(14, 20, 9),
        "x86-64-v3",
        Split("sum2", "i", (4,)),
        Split("sum2", "j", (8,)),
        Reorder("sum2", ("j.0", "i.0", "r", "i.1", "j.1")),
        Annotate("sum2", "i.1", "unroll"),
        Annotate("sum2", "j.1", "vectorize"),
        Pragma("const1", "pack", 1),
    ),
    "padded_convolution": (
        convolution(12, 5, 8),
        "x86-64-v3",
        ComputeInline("pad2"),
        Split("sum3", "i", (3,)),
        Reorder("sum3", ("i.0", "s", "r", "i.1", "j")),
        Annotate("sum3", "r", "unroll"),
        Annotate("sum3", "i.1", "unroll"),
        Annotate("sum3", "j", "vectorize"),
    ),
    "parallel_reduction": (
        row_sums(1, 1000),
        "x86-64-v3",
        Split("sum1", "r", (16, 8)),
        Rfactor("sum1", "r.0"),
        Annotate("sum1.rf", "f", "parallel"),
        Annotate("sum1.rf", "r1", "vectorize"),
    ),
    "int8_tensorized": (
        product(3, 8, 24, "int8", "int8", "int32"),
        "aarch64-linux-dotprod",
        Split("sum2", "j", (4,)),
        Split("sum2", "r", (4,)),
        Reorder("sum2", ("j.0", "r.0", "i", "j.1", "r.1")),
        Annotate("sum2", "i", "unroll"),
        Tensorize("sum2", "j.1", "neon.sdot"),
        Pragma("const1", "pack", 1),
    ),
    "varying_product": (
        product(TOKENS, 8, 5),
        "x86-64-v3",
        Split("sum3", "i", (3,)),
        Reorder("sum3", ("i.0", "r", "i.1", "j")),
        Annotate("sum3", "i.1", "unroll"),
        Annotate("sum3", "j", "vectorize"),
    ),
    "varying_strides": (
        transposed(BATCH, TOKENS),
        "x86-64-v3",
        Fuse("copy3", ("i", "j")),
        Annotate("copy3", "(i*j)", "parallel"),
    ),
    "scratch_and_gather": (chain(2000), "x86-64-v3"),
    "microcontroller": (
        convolution(10, 4, 2, "int8", "int32"),
        "cortex-m4",
        ComputeAt("pad2", "sum3", "i"),
        Annotate("pad2", "i", "unroll"),
        Annotate("pad2", "j", "unroll"),
        Split("sum3", "s", (4,)),
        Reorder("sum3", ("r", "s.0", "j", "s.1")),
        Annotate("sum3", "j", "unroll"),
        Tensorize("sum3", "s.1", "dsp.smlad.bytes"),
        Pragma("const1", "pack", 1),
    ),
    "gpu_product": (
        product(5, 100, 80),
        "cuda-sm90",
        CacheWrite("sum2"),
        Split("sum2", "j", (2, 32)),
        Annotate("sum2", "i", "block.x"),
        Annotate("sum2", "j.0", "block.y"),
        Annotate("sum2", "j.1", "vthread"),
        Annotate("sum2", "j.2", "thread.x"),
        ComputeAt("sum2.local", "sum2", "j.2"),
        Split("sum2.local", "r", (16,)),
        CacheRead("in0", ("sum2.local",), "shared"),
        ComputeAt("in0.shared", "sum2.local", "r.0"),
        Annotate("in0.shared", "j", "thread.x"),
    ),
    "gpu_reduction": (
        row_sums(3, 200),
        "cuda-sm90",
        Split("sum1", "r", (64,)),
        Annotate("sum1", "i", "block.x"),
        Annotate("sum1", "r.1", "thread.x"),
    ),
}


def lowered(name):
    dag, target, *steps = PROGRAMS[name]
    return lower(
        Schedule(steps=tuple(steps)).state(with_sizes(dag) if dag.symbols else Workload.of(dag)), load_target(target)
    )
