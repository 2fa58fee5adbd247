"""Random DAGs with awkward extents or sizes that vary, and random steps on them.

Inputs are small whole numbers and no operation rounds, so every order of summation gives the same bits.
"""

import contextlib
import math
import random
from dataclasses import replace

import numpy as np

from tilewright.errors import IllegalStep, UserError
from tilewright.schedule import steps
from tilewright.schedule.stage import Division, LoopKind
from tilewright.tensor import INDEX, Size, Symbol, Tensor, as_expr, at_sizes, bounds_of, greatest_of, te, valid_sizes
from tilewright.tensor.conditions import collecting, require_at_least, require_equal
from tilewright.tensor.dag import Dag
from tilewright.tensor.dtype import DType
from tilewright.tensor.layout import Layout
from tilewright.tensor.workload import Workload

EXTENTS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 13, 16, 17, 19, 24, 33)
RANGES = ((0, 1), (0, 3), (0, 9), (0, 40), (1, 2), (1, 4), (1, 17), (1, 64), (1, 150), (2, 33), (5, 12), (16, 19))
FACTORS = (1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 16, 32)
CPU_ANNOTATIONS = ("unroll", "unroll", "vectorize", "vectorize", "vectorize", "parallel", "none")


class Program:
    """Each operation takes a tensor and returns the next."""

    def __init__(self, rng):
        self.rng, self.inputs = rng, []
        self.dtype = rng.choice([DType.FLOAT32] * 4 + [DType.INT32, DType.FLOAT64])

    def extent(self, choices=EXTENTS):
        return self.rng.choice(choices)

    def input(self, shape, constant=False, dtype=None):
        if constant:
            shape = [bounds_of(extent)[1] for extent in shape]
        tensor = te.placeholder(shape, dtype or self.dtype, constant=constant)
        self.inputs.append(tensor if constant else replace(tensor, layout=self.layout(shape)))
        return self.inputs[-1]

    def layout(self, shape):
        if self.rng.random() < 0.6:
            return None
        order = tuple(self.rng.sample(range(len(shape)), len(shape)))
        blocks = [(d, n) for d, x in enumerate(shape) for n in (2, 3, 4, 8) if x % n == 0 and bounds_of(x)[1] > n]
        return Layout(order, *self.rng.choice(blocks)) if blocks and self.rng.random() < 0.5 else Layout(order)

    def dimension(self, x):
        return self.rng.randrange(x.rank)

    def activation(self, x):
        return te.compute(x.shape, lambda *i: te.select(x[i] < 1, abs(x[i]) - 2, te.minimum(x[i], 5)))

    def narrowing(self, x):
        small = te.compute(x.shape, lambda *i: te.clip(x[i], -100, 100).astype("int8"))
        return te.compute(x.shape, lambda *i: small[i].astype(self.dtype) + 1)

    def bias(self, x):
        d = self.dimension(x)
        b = self.input([x.shape[d]], self.rng.random() < 0.5)
        return te.compute(x.shape, lambda *i: x[i] + b[i[d]])

    def product(self, x):
        d, count = self.dimension(x), self.extent()
        w, r = self.input((count, x.shape[d]), self.rng.random() < 0.6), te.axis(x.shape[d])
        return te.compute(put(x.shape, d, count), lambda *i: te.sum(x[put(i, d, r)] * w[i[d], r], r))

    def padding(self, x):
        d, before, after = self.dimension(x), self.rng.randint(0, 3), self.rng.randint(0, 2)

        def value(*i):
            return te.select((i[d] >= before) & (i[d] < before + x.shape[d]), x[put(i, d, i[d] - before)], 0)

        return te.compute(put(x.shape, d, before + x.shape[d] + after), value)

    def window(self, x):
        x = self.padding(x) if self.rng.random() < 0.6 else x
        shape, windows = x.shape, {}
        for d in self.rng.sample(range(x.rank), min(x.rank, self.rng.randint(1, 2))):
            stride, dilation = self.rng.choice((1, 1, 2, 3)), self.rng.choice((1, 1, 2))
            tap = te.axis(self.rng.randint(1, min(4, max(bounds_of(shape[d])[1] - 1, 0) // dilation + 1)))
            shape = put(shape, d, (shape[d] - (tap.extent - 1) * dilation - 1) // stride + 1)
            windows[d] = (tap, stride, dilation)
        taps = [tap for tap, _, _ in windows.values()]
        w = self.input([tap.extent for tap in taps], constant=True) if self.rng.random() < 0.7 else None

        def value(*i):
            for d, (tap, stride, dilation) in windows.items():
                i = put(i, d, i[d] * stride + tap * dilation)
            return te.max(x[i], taps) if w is None else te.sum(x[i] * w[taps], taps)

        return te.compute(shape, value)

    def normalisation(self, x):
        d = self.dimension(x)
        r, fold = te.axis(x.shape[d]), self.rng.choice((te.sum, te.max, te.min))
        folded = te.compute(put(x.shape, d, 1), lambda *i: fold(x[put(i, d, r)], r))
        folded = self.finite(folded, r)
        return folded if self.rng.random() < 0.4 else te.compute(x.shape, lambda *i: x[i] - folded[put(i, d, 0)])

    def arg_max(self, x):
        d = self.dimension(x)
        r = te.axis(x.shape[d])

        def better(a, b):
            first = (a[0] > b[0]) | (a[0].equal(b[0]) & (a[1] < b[1]))
            return [te.select(first, p, q) for p, q in zip(a, b, strict=True)]

        start = [x.dtype.lowest, DType.INT32.highest]
        best = te.compute(put(x.shape, d, 1), lambda *i: te.reduce([x[put(i, d, r)], r], r, start, better))
        value = self.finite(best, r)
        return te.compute(best.shape, lambda *i: value[i] + self.place(best.load(i, 1), r).astype(self.dtype))

    def place(self, found, axis):
        return found if bounds_of(axis.length)[0] > 0 else te.minimum(found, 999)

    def finite(self, folded, axis):
        """The extreme of nothing is infinite, and would make NaNs, whose order matters."""
        is_safe = bounds_of(axis.length)[0] > 0
        return folded if is_safe else te.compute(folded.shape, lambda *i: te.clip(folded[i], -99, 99))

    def transposition(self, x):
        order = self.rng.sample(range(x.rank), x.rank)
        return te.compute([x.shape[d] for d in order], lambda *i: x[[i[order.index(d)] for d in range(x.rank)]])

    def reshaping(self, x):
        width = self.rng.choice([n for n in range(1, min(x.size, 64) + 1) if x.size % n == 0])
        places = [math.prod(x.shape[d + 1 :]) for d in range(x.rank)]
        return te.compute(
            (x.size // width, width),
            lambda i, j: x[[(i * width + j) // place % extent for place, extent in zip(places, x.shape, strict=True)]],
        )

    def mirroring(self, x):
        d = self.dimension(x)
        return te.compute(x.shape, lambda *i: x[i] - x[put(i, d, x.shape[d] - 1 - i[d])])

    def concatenation(self, x):
        d = self.dimension(x)
        other, n = self.input(put(x.shape, d, self.extent(range(1, 6)))), x.shape[d]
        shape = put(x.shape, d, n + other.shape[d])
        return te.compute(shape, lambda *i: te.select(i[d] < n, x[i], other[put(i, d, i[d] - n)]))

    def gather(self, x):
        d, places = self.dimension(x), self.input([self.extent()], dtype=DType.INT64)
        shape = put(x.shape, d, places.count)
        require_at_least(x.shape[d], 1)
        return te.compute(shape, lambda *i: x[put(i, d, te.checked(places[i[d]] % x.shape[d], x.shape[d]))])

    def scatter(self, x):
        places = self.input([self.extent(range(1, 6))], dtype=DType.INT32)
        require_at_least(x.shape[0], 1)

        def update(n, *rest):
            return (te.checked(places[n] % x.shape[0], x.shape[0]), *rest), places[n].astype(self.dtype)

        return te.scatter(x, put(x.shape, 0, places.count), update, lambda old, new: old + new)

    def recurrence(self, x):
        def advance(step, states):
            (h,) = states
            r = te.axis(x.shape[-1])
            mixed = te.compute(h.shape, lambda *i: te.max(h[put(i, h.rank - 1, r)], r)) if h.rank else h
            return [te.compute(h.shape, lambda *i: te.clip(h[i] - mixed[i] + x[(step, *i)], -9, 9))]

        return te.scan(x.shape[0], [te.compute(x.shape[1:], lambda *i: te.const(1, self.dtype))], advance)


class VaryingProgram(Program):
    def __init__(self, rng):
        super().__init__(rng)
        ranges = rng.choices(RANGES, k=rng.choice((1, 2, 2, 3)))
        self.symbols = [Symbol(f"n{number}", *ends, rng.randint(*ends)) for number, ends in enumerate(ranges)]

    def extent(self, choices=EXTENTS):
        n, m = (Size.of(self.rng.choice(self.symbols)) for _ in range(2))
        derived = (n + 3, n - 1, 2 * n, 4 * n, (n + 1) // 2, n // 3, n + m, n * m, greatest_of(n, m), n // (m + 1))
        return self.rng.choice((n, n, self.rng.choice(derived), self.rng.choice(choices), self.rng.choice(choices)))

    def reshaping(self, x):
        inner = self.rng.sample(range(x.rank), self.rng.randint(0, x.rank))
        rows, width = (math.prod(n for d, n in enumerate(x.shape) if (d in inner) == side) for side in (False, True))
        places = [math.prod(x.shape[d + 1 :]) for d in range(x.rank)]
        return te.compute(
            (rows, width),
            lambda i, j: x[[(i * width + j) // place % extent for place, extent in zip(places, x.shape, strict=True)]],
        )

    def scaling(self, x):
        d = self.dimension(x)
        return te.compute(x.shape, lambda *i: x[i] + ((i[d] + x.count) % (x.shape[d] + 1) % 5).astype(self.dtype))

    def edge_padding(self, x):
        d = self.dimension(x)
        require_at_least(n := x.shape[d], 1)
        return te.compute(put(x.shape, d, n + 3), lambda *i: x[put(i, d, te.clip(i[d] - 2, 0, as_expr(n - 1)))])

    def repetition(self, x):
        d = self.dimension(x)
        require_at_least(n := x.shape[d], 1)
        return te.compute(put(x.shape, d, self.extent()), lambda *i: x[put(i, d, (i[d] - 2) % n)])

    def pairing(self, x):
        """With a tensor whose size is another, but is known to agree."""
        d, n = self.dimension(x), self.extent()
        other = self.input(put(x.shape, d, n if require_equal(n, x.shape[d]) else x.shape[d]))
        return te.compute(x.shape, lambda *i: x[i] - other[i])


OPERATIONS = (
    *(Program.product, Program.window) * 3,
    *(Program.activation, Program.normalisation) * 2,
    *(Program.narrowing, Program.bias, Program.padding, Program.arg_max, Program.transposition, Program.reshaping),
    *(Program.mirroring, Program.concatenation, Program.gather, Program.scatter, Program.recurrence),
)
VARYING_OPERATIONS = (
    *(operation for operation in OPERATIONS if operation is not Program.reshaping),
    *(VaryingProgram.reshaping, VaryingProgram.reshaping, VaryingProgram.scaling, VaryingProgram.edge_padding),
    *(VaryingProgram.repetition, VaryingProgram.pairing),
)


def put(items, place, item):
    return (*items[:place], item, *items[place + 1 :])


def random_workload(rng: random.Random) -> Workload:
    return Workload.of(_random_dag(Program(rng), OPERATIONS))


def varying_workload(rng: random.Random, most_elements=40_000) -> Workload:
    while True:
        program = VaryingProgram(rng)
        with collecting(stated := []):
            dag = _random_dag(program, VARYING_OPERATIONS)
        if dag.symbols and all(0 < tensor.size <= most_elements for tensor in dag.tensors):
            workload = with_sizes(dag, [condition.margin for condition in stated], program.symbols)
            with contextlib.suppress(UserError):  # its conditions contradict each other
                valid_sizes(workload.dag)
                return workload


def with_sizes(dag, margins=(), symbols=()):
    """The workload of a DAG whose sizes vary, with an input for each symbol."""
    held = [Tensor(symbol.name, (), (INDEX,), symbol=symbol) for symbol in symbols or dag.symbols]
    held[-1] = replace(held[-1], margins=tuple(margins))
    return Workload.of(Dag((*dag.inputs, *held), dag.outputs))


def _random_dag(program, operations):
    rng = program.rng
    rank = rng.randint(1, 4)
    tensors = [program.input([program.extent(EXTENTS[: 16 if rank < 4 else 9]) for _ in range(rank)])]
    for _ in range(rng.randint(1, 3)):
        tensors.append(rng.choice(operations)(program, tensors[-1]))
    last = tensors[-1]
    outputs = [replace(last, layout=program.layout(last.shape))]
    outputs += tensors[1:2] if len(tensors) > 2 and rng.random() < 0.1 else []
    return Dag(tuple(program.inputs), tuple(outputs))


def random_inputs(workload, seed, sizes=None):
    rng, dag = np.random.default_rng(seed), workload.dag
    return tuple(
        np.array(sizes[old.symbol], np.int32) if old.symbol else rng.integers(-3, 4, x.shape).astype(x.dtype.numpy)
        for old, x in zip(dag.inputs, at_sizes(dag, sizes).inputs, strict=True)
    )


def random_calls(workload, seed, count=4):
    """Inputs at the least sizes, the greatest, ones, and mixtures of those with awkward ones."""
    rng, dag = random.Random(seed), workload.dag
    wishes = [{x: pick(x) for x in dag.symbols} for pick in (lambda x: x.least, lambda x: x.most, lambda _: 1)]
    for _ in range(count):
        wishes.append({x: rng.choice((0, x.most, x.most - 1, *rng.choices(EXTENTS, k=4))) for x in dag.symbols})
    choices = {tuple(sizes.values()): sizes for sizes in (valid_sizes(dag, wish) for wish in wishes)}
    return [random_inputs(workload, seed, sizes) for sizes in choices.values()]


def with_random_steps(state, rng, annotations=CPU_ANNOTATIONS):
    """Most proposals are plausible and some are wild. Those that are refused change nothing."""
    for _ in range(rng.randint(4, 36)):
        try:
            state = state.apply(_proposal(state, rng, annotations))
        except (IllegalStep, IndexError):  # IndexError: there was nothing to choose from
            continue
    return state


def _proposal(state, rng, annotations):
    stage = rng.choice([stage for stage in state.stages if not stage.is_placeholder])
    name, loops = stage.name, [loop.name for loop in stage.loops]
    splits = [(s.name, r.whole) for s in state.stages for r in s.relations if isinstance(r, Division)]
    match rng.choices(range(15), (16, 2, 2, 7, 10, 18, 16, 1, 6, 3, 3, 4, 3, 4, 2))[0]:
        case 0:
            return steps.Split(name, rng.choice(loops), tuple(rng.choices(FACTORS[:-1], k=rng.choice((1, 1, 2)))))
        case 1:
            return steps.FollowSplit(name, rng.choice(loops), *rng.choice(splits), rng.randint(1, 2))
        case 2:
            source, loop = rng.choice(splits)
            return steps.FollowFusedSplit(name, rng.choice(loops), source, (loop,), 0)
        case 3:
            first = loops.index(rng.choice(loops))
            return steps.Fuse(name, tuple(loops[first : first + rng.choice((2, 2, 3))]))
        case 4:
            return steps.Reorder(name, tuple(rng.sample(loops, rng.randint(min(2, len(loops)), len(loops)))))
        case 5:
            annotation = rng.choice(annotations)
            return steps.Annotate(name, loops[-1] if annotation == "vectorize" else rng.choice(loops), annotation)
        case 6:
            host = rng.choice(state.readers[name])
            host = rng.choice([host, host, *(site.stage for site in state.sites_around(host))])
            return steps.ComputeAt(name, host, rng.choice(state[host].loops).name)
        case 7:
            return steps.ComputeRoot(name)
        case 8:
            return steps.ComputeInline(name)
        case 9:
            return steps.CacheRead(rng.choice(stage.sources), (name,))
        case 10:
            return steps.CacheWrite(name)
        case 11:
            return steps.Rfactor(name, rng.choice([x.name for x in stage.loops if x.kind is LoopKind.REDUCE]))
        case 12:
            return steps.Pragma(name, "auto_unroll", rng.choice((4, 16, 64)))
        case 13:
            constant = rng.choice([other for other in state.stages if other.tensor.constant])
            return steps.Pragma(constant.name, "prefetch" if constant.packed else "pack")
    return steps.StorageAlign(name, rng.choice(stage.tensor.axes).name, rng.choice((4, 16, 32)), rng.randint(0, 3))
