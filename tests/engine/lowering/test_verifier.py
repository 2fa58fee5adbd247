"""A damaged pass is caught and named, and the verdict on a damaged program is that of running it point by point."""

import functools
import random
from collections import Counter
from dataclasses import replace

import pytest

from tests.engine.lowering.programs import lowered
from tests.engine.schedule.random_programs import random_workload, with_random_steps
from tilewright.lowering import pipeline, verifier
from tilewright.lowering.editing import mapped, rewritten
from tilewright.lowering.gpu import pipeline as gpu_pipeline
from tilewright.lowering.ir import Allocate, For, Holds, If, Index, Place, Read, Store, statements
from tilewright.lowering.verifier import BrokenProgram, verified
from tilewright.schedule.affine import Affine
from tilewright.schedule.schedule import Schedule
from tilewright.schedule.steps import Annotate
from tilewright.targets.profiles import load_target
from tilewright.tensor import te
from tilewright.tensor.dag import Dag, points
from tilewright.tensor.dtype import DType
from tilewright.tensor.expr import Axis, Const, Op, Opcode
from tilewright.tensor.workload import Workload

TARGET = load_target("x86-64-v3")


def each(kind, change):
    return lambda body: mapped(body, kind, change)


def nodes(rule):
    return lambda body: rewritten(body, rule)


def operations(code, change):
    return nodes(lambda x: change(x) if isinstance(x, Op) and x.code is code else x)


def reads(name, change):
    return nodes(lambda x: change(x) if isinstance(x, Read) and x.buffer.name == name else x)


def moved(name, distance):
    return reads(name, lambda read: replace(read, offset=read.offset + distance))


def without(stage):
    return each(Store, lambda x: () if x.stage == stage else (x,))


NO_GUARDS = each(If, lambda x: x.then)
NO_ZEROS = each(Store, lambda x: () if isinstance(x.values[0], Const) else (x,))
BACKWARDS = each(Allocate, lambda x: (replace(x, body=x.body[::-1]),))
PRODUCT, PADDED, GATHER = "product_with_remainder", "padded_convolution", "scratch_and_gather"

DAMAGE = {
    "no guards": (PRODUCT, "specialise", NO_GUARDS, r"sum2 reads in0\[i.0\*36 .*\], which reaches element 143 of 126"),
    "no zeros": (PRODUCT, "specialise", NO_ZEROS, r"sum2 reads sum2.acc\[.*\], whose element 0 is not written"),
    "backwards": (PRODUCT, "place_buffers", BACKWARDS, r"sum2 reads sum2.acc\[.*not written by then"),
    "packed": (PRODUCT, "specialise", moved("const1.packed", 5), "reaches element 216 of 216"),
    "last tile": (
        PRODUCT,
        "specialise",
        each(For, lambda x: () if x.start == 3 else (x,)),
        "element 240 of the output sum2 is never written",
    ),
    "no result": (GATHER, "specialise", without("copy5"), "the output copy5 is never written"),
    "no loop": (PRODUCT, "specialise", each(For, lambda x: x.body if x.loop == "r" else (x,)), "r is out of scope"),
    "long loop": (PRODUCT, "specialise", each(For, lambda x: (replace(x, stop=x.stop + 1),)), "variable's range"),
    "no buffer": (PRODUCT, "specialise", each(Allocate, lambda x: x.body), "not allocated there"),
    "swapped": (
        "parallel_reduction",
        "specialise",
        each(Store, lambda x: (replace(x, targets=x.loads[-1:] or x.targets),)),
        r"writes in0\[.*read-only",
    ),
    "type": (
        "int8_tensorized",
        "specialise",
        each(Store, lambda x: (replace(x, values=(x.values[0].astype("int16"),)),)),
        "no int32",
    ),
    "tensorized": ("int8_tensorized", "specialise", moved("in0", 1), "reaches element 72 of 72"),
    "no padding": (PADDED, "specialise", operations(Opcode.SELECT, lambda x: x.args[1]), "reaches element -5 of 60"),
    "wide padding": (
        PADDED,
        "place_buffers",
        nodes(lambda x: Holds(x.affine + 1) if isinstance(x, Holds) else x),
        r"sum3 reads in0\[.*element -5",
    ),
    "no border": (
        "microcontroller",
        "separate_borders",
        each(If, lambda x: (replace(x, otherwise=()),)),
        r"sum3 reads pad2\[.*not written by then",
    ),
    "unchecked": (GATHER, "specialise", operations(Opcode.CHECKED, lambda x: x.args[0]), r"copy5 reads map4\[0 \+ in1"),
    "checked": (GATHER, "specialise", moved("map4", 1), "reaches element 2000 of 2000"),
    "gathered": (GATHER, "specialise", without("map4"), r"copy5 reads map4\[.*not written by then"),
    "no limit": (
        "varying_strides",
        "limit_loops",
        each(For, lambda x: (replace(x, limits=()),)),
        r"with size1 = 0 and size2 = 1, copy3 reads in0\[.*which reaches element 149 of 0",
    ),
    "short limit": (
        "varying_product",
        "limit_loops",
        each(For, lambda x: (replace(x, limits=tuple(limit - 1 for limit in x.limits)),)),
        "with size1 = 1, the output sum3 is never written",
    ),
    "whole tiles": ("varying_product", "place_buffers", NO_GUARDS, r"with size1 = 1, sum3 reads in0\[.* of 5$"),
    "all threads": (
        "gpu_product",
        "idle_spare_threads",
        each(If, lambda x: x.then if x.condition.const == 15 else (x,)),
        r"in0.shared reads in0\[.*reaches element 415 of 400",
    ),
    "no fetch": ("gpu_product", "overlap_fetches", BACKWARDS, "not written by then"),
    "one warp": (
        "gpu_reduction",
        "reduce_across_threads",
        each(If, lambda x: (If(x.condition - Affine.of(*x.condition.axes), x.then) if x.condition.const == 0 else x,)),
        r"sum1 reads sum1.acc.parts\[1\], whose element 1 is not written",
    ),
}


def damage(monkeypatch, name, change):
    """Lets `change` loose on what the pass returns."""
    for module in (pipeline, gpu_pipeline):
        for place, original in enumerate(module.PASSES):
            if original.__name__ == name:
                damaged = functools.wraps(original)(lambda *given, original=original: change(original(*given)))
                monkeypatch.setattr(module, "PASSES", (*module.PASSES[:place], damaged, *module.PASSES[place + 1 :]))


@pytest.mark.parametrize("case", DAMAGE)
def test_a_damaged_pass_is_named_with_the_access_at_fault(case, monkeypatch):
    program, name, change, fault = DAMAGE[case]
    damage(monkeypatch, name, lambda x: change(x) if isinstance(x, tuple) else replace(x, body=change(x.body)))
    with pytest.raises(BrokenProgram, match=f"^after {name}, .*{fault}"):
        lowered(program)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda f: replace(f, places=dict.fromkeys(f.places, Place(False, 0))), "that map2 still holds"),
        (lambda f: replace(f, scratch_bytes=f.scratch_bytes - 64), "beyond the scratch memory"),
    ],
)
def test_scratch_that_is_reused_too_soon_or_too_small_is_caught(change, fault, monkeypatch):
    damage(monkeypatch, "place_buffers", change)
    with pytest.raises(BrokenProgram, match=f"after place_buffers, map3 writes map3.*{fault}"):
        lowered(GATHER)


def test_threads_may_not_share_what_each_allocates():
    function = lowered("parallel_reduction")
    buffer = next(x for x in statements(function.body[0].body) if isinstance(x, Allocate)).buffers[0]
    with pytest.raises(BrokenProgram, match="other threads use too"):
        verified(replace(function, places={buffer: Place(False, 0)}, scratch_bytes=4096), lowered)


def test_users_do_not_run_it(monkeypatch):
    damage(monkeypatch, "specialise", lambda function: replace(function, body=NO_GUARDS(function.body)))
    monkeypatch.setattr(verifier, "ENABLED", False)
    assert not any(isinstance(x, If) for x in statements(lowered(PRODUCT).body))


def test_an_index_from_a_constant_table_and_a_billion_points_are_accepted():
    x, table, r = te.placeholder((10**9,)), te.placeholder((8,), "int32", constant=True), te.axis(8)
    y = te.compute(x.shape, lambda i: te.sum(te.select(i + r < 10**9, x[i + r], x[table[r]]), r))
    state = Schedule(steps=(Annotate("sum2", "r", "unroll"),)).state(Workload.of(Dag((x, table), (y,))))
    function = pipeline.lower(state, TARGET)
    with pytest.raises(BrokenProgram, match="reaches element 1000000000 of"):
        verified(replace(function, body=moved("in0", 1)(function.body)), lowered)


def test_a_guard_on_a_checked_index_is_followed():
    x, places = te.placeholder((16,)), te.placeholder((4,), "int32")

    def lower(end):
        def padded(place):
            return te.select((place >= 1) & (place < end), x[place - 1], 0)

        y = te.compute((4,), lambda i: padded(te.checked(places[i], 18)))
        return pipeline.lower(Schedule().state(Workload.of(Dag((x, places), (y,)))), TARGET)

    assert lower(17)
    with pytest.raises(BrokenProgram, match=r"after nested, .* reaches element 16 of 16"):
        lower(18)


def runs_cleanly(function):
    """The oracle: every statement at every point, with a set of the elements that each buffer holds."""
    held = {x: set() if x.role == "output" else range(x.size) for x in function.parameters}
    at = {}

    def value(affine):
        total = affine.const
        for atom, factor in affine.terms.items():
            is_remainder = type(atom).__name__ == "Remainder"
            total += factor * (
                at[atom] if isinstance(atom, Axis) else divmod(value(atom.inner), atom.divisor)[is_remainder]
            )
        return total

    def truths(node):
        """What a condition may be. One that looks at data may be either."""
        match node:
            case Holds(affine):
                return {value(affine) >= 0}
            case Op(Opcode.AND | Opcode.OR as code, (a, b), DType.BOOL):
                return {(x and y) if code is Opcode.AND else (x or y) for x in truths(a) for y in truths(b)}
            case Op(Opcode.NOT, (a,), DType.BOOL):
                return {not x for x in truths(a)}
        return {False, True}

    def can_load(node):
        if isinstance(node, Op) and node.code is Opcode.SELECT:
            return all(map(can_load, [node.args[0], *(node.args[2 - x] for x in truths(node.args[0]))]))
        return (
            value(node.offset) in held[node.buffer] if isinstance(node, Read) else all(map(can_load, node.children()))
        )

    def run(statement):
        match statement:
            case For(var, start, stop, _, body):
                return all(at.update({var: n}) or all(map(run, body)) for n in range(start, stop))
            case If(condition, then, otherwise):
                return all(map(run, then if value(condition) >= 0 else otherwise))
            case Allocate(buffers, body):
                held.update({buffer: set() for buffer in buffers})
                return all(map(run, body))
            case Store(targets, values):
                loaded = all(map(can_load, values))
                for target in targets:
                    held[target.buffer].add(value(target.offset))
                return loaded and all(0 <= value(x.offset) < x.buffer.size for x in targets)
        return True

    return all(map(run, function.body)) and all(len(held[x]) == x.size for x in function.parameters)


def mutated(function, rng):
    """With one statement dropped, or one of its numbers off by one."""
    victim, by = rng.choice(list(statements(function.body))), rng.choice((-1, 1))

    def change(statement):
        if statement is not victim:
            return (statement,)
        match statement:
            case If():
                return (replace(statement, condition=statement.condition + by),)
            case For() if statement.stop - statement.start > 1:
                return (replace(statement, start=statement.start + (by > 0), stop=statement.stop - (by < 0)),)
            case Store() if rng.random() < 0.8:
                old = rng.choice([x for x in statement.nodes if isinstance(x, Read | Holds)])
                new = replace(old, offset=old.offset + by) if isinstance(old, Read) else Holds(old.affine + by)
                return rewritten((statement,), lambda node: new if node is old else node)
        return ()

    return replace(function, body=mapped(function.body, object, change))


def verdicts(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        workload = random_workload(rng)
        if sum(map(points, workload.dag.stages)) > 600:
            continue
        steps = with_random_steps(Schedule().state(workload), rng, ("unroll",))
        function = replace(pipeline.lower(steps, TARGET), places={})
        inside = [x for store in statements(function.body) if isinstance(store, Store) for x in store.nodes]
        if any(isinstance(x, Index) or (isinstance(x, Read) and x.dynamic is not None) for x in inside):
            continue
        for _ in range(6):
            damaged = mutated(function, rng)
            try:
                found = bool(verified(damaged, mutated))
            except BrokenProgram:
                found = False
            assert found == runs_cleanly(damaged), f"seed {seed}"
            yield found


def test_a_damaged_program_is_refused_exactly_when_running_it_goes_wrong():
    tally = Counter(verdicts(range(80)))
    assert min(tally[True], tally[False]) > 20
