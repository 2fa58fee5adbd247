"""Recurrent layers, variables and control flow."""

from dataclasses import replace
from itertools import product

from tests.engine.importers.tflite.cases.drawing import (
    CASES,
    RELU,
    TANH,
    Case,
    activations,
    add,
    bias,
    data,
    drawn,
    like,
    weights,
)
from tests.engine.importers.tflite.files import Net, Op, Slot, constant


def lstm(label, kind, *, steps=(2, 5), coupled=False, peephole=False, width=None, norm=False, cell_bits=12, **options):
    dtype, cells = activations(kind), 11
    x, hidden = data((*steps, 7), dtype), data((2, width or cells), dtype, 1, variable=True)
    cell = (
        replace(hidden, shape=(2, cells))
        if dtype == "float32"
        else Slot((2, cells), "int16", 2.0**-cell_bits, variable=True)
    )

    def gates(make, wanted=True, count=4):
        return [make(k) if wanted and (k or not coupled) else None for k in range(count)]

    forward = gates(lambda _: weights((cells, 7), kind))
    inputs = [x, *forward, *gates(lambda _: weights((cells, width or cells), kind))]
    inputs += gates(lambda _: weights((cells,), kind), peephole, 3) + gates(lambda k: bias(cells, x, forward[k]))
    inputs += [weights((width, cells), kind), bias(width, x, None)] if width else [None, None]
    inputs += [hidden, cell, *gates(lambda _: weights((cells,), "float32"), norm)]
    y = replace(hidden, shape=(*steps, width or cells), variable=False)
    name, table = (
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM") if len(steps) == 2 else ("LSTM", "LSTM")
    )
    add(label, name, inputs, y, table, fusedActivationFunction=TANH, **options)


lstm("float32", "float32", cellClip=0.8)
lstm("time-major", "float32", steps=(5, 2), timeMajor=True)
lstm("coupled", "float32", coupled=True, peephole=True, micro=False)
lstm("projected", "float32", width=4, peephole=True, norm=True, projClip=0.4, micro=False)
lstm("float32", "float32", steps=(2,), width=14, micro=False)
lstm("hybrid", "hybrid", micro=False)
lstm("hybrid-asymmetric", "hybrid", width=4, peephole=True, asymmetricQuantizeInputs=True, micro=False)
for kind, bits in product(("int8", "int16"), (10, 12, 15)):
    lstm(f"{kind}-{bits}", kind, cell_bits=bits, cellClip=float(bits == 12), litert=None)

for kind in ("float32", "hybrid"):
    for name, table, steps in (("RNN", "RNN", (2,)), ("UNIDIRECTIONAL_SEQUENCE_RNN", "SequenceRNN", (2, 5))):
        x = Slot((*steps, 7))
        inputs = [x, weights((6, 7), kind), weights((6, 6), kind), bias(6, x, None), Slot((2, 6), variable=True)]
        add(kind, name, inputs, Slot((*steps, 6)), table, fusedActivationFunction=TANH, micro=False)

for label, kind, memory in (
    ("float32",) * 3,
    ("hybrid", "hybrid", "float32"),
    ("int16", "int8", "int16"),
    ("int8",) * 3,
):
    x, state = data((2, 20), activations(kind)), data((2, 24 * 3), memory, 20, variable=True)
    over_time = drawn(data((24, 3), "int16", 0.5, span=(-3000, 3000))) if memory == "int16" else weights((24, 3), kind)
    inputs = [x, weights((24, 20), kind), over_time, bias(12, state, over_time, "int32"), state]
    options = {
        "rank": 2,
        "fusedActivationFunction": RELU,
        "micro": kind != "hybrid",
        "litert": None if memory == "int8" else 0,
    }
    add(label, "SVDF", inputs, data((2, 12), activations(kind), 2), "SVDF", **options)


def handle(name):
    return Op("VAR_HANDLE", [], [Slot((), "resource")], ("VarHandle", {"container": "", "sharedName": name}))


def streaming(dtype):
    """A window over the last inputs, kept in a resource variable that CALL_ONCE fills."""
    x, first, own = data((1, 4), dtype), handle("ring"), handle("ring")
    old, joined, new = (like(x, (rows, 4)) for rows in (3, 4, 3))
    main = [
        Op("CALL_ONCE", [], [], ("CallOnce", {"initSubgraphIndex": 1})),
        own,
        Op("READ_VARIABLE", own.outputs, [old]),
        Op("CONCATENATION", [old, x], [joined], ("Concatenation", {})),
        Op("SLICE", [joined, constant([1, 0]), constant([3, 4])], [new]),
        Op("ASSIGN_VARIABLE", [*own.outputs, new], []),
    ]
    return [Net(main, outputs=[joined, old]), Net([first, Op("ASSIGN_VARIABLE", [*first.outputs, drawn(old)], [])])]


def branching():
    """Each side gives a result, and one of them also adds to a variable."""
    x, test, y, total = Slot((3,)), Slot((1,), "bool"), Slot((3,)), Slot((3,))
    first, own, inner = handle("sum"), handle("sum"), handle("sum")
    main = [
        Op("CALL_ONCE", [], [], ("CallOnce", {"initSubgraphIndex": 3})),
        Op("IF", [test, x], [y], ("If", {"thenSubgraphIndex": 1, "elseSubgraphIndex": 2})),
        own,
        Op("READ_VARIABLE", own.outputs, [total]),
    ]
    given, old, new = Slot((3,)), Slot((3,)), Slot((3,))
    adds = [inner, Op("READ_VARIABLE", inner.outputs, [old]), Op("ADD", [old, given], [new], ("Add", {}))]
    adds += [Op("ASSIGN_VARIABLE", [*inner.outputs, new], []), Op("EXP", [given], [Slot((3,))])]
    start = Net([first, Op("ASSIGN_VARIABLE", [*first.outputs, drawn(total)], [])])
    return [Net(main, outputs=[y, total]), Net(adds), Net([Op("NEG", [Slot((3,))], [Slot((3,))])]), start]


def loop(count):
    def carried():
        return [Slot((1,), "int32"), Slot((3,))]

    before, after, seen, ends = carried(), carried(), carried(), carried()
    main = Net([Op("WHILE", [count, Slot((3,))], ends, ("While", {"condSubgraphIndex": 1, "bodySubgraphIndex": 2}))])
    test = Net([Op("LESS", [seen[0], constant([4])], [Slot((1,), "bool")])], inputs=seen)
    body = [Op("ADD", [before[0], constant([1])], after[:1], ("Add", {})), Op("COS", before[1:], after[1:])]
    return [main, test, Net(body, before, after)]


CASES |= {f"variables-{dtype}": Case(streaming(dtype)) for dtype in ("float32", "int8")}
CASES |= {"IF": Case(branching(), micro=False), "WHILE": Case(loop(constant([1])), micro=False)}

attributes = {"name": "odml.square", "decompositionSubgraphIndex": 1, "compositeAttributes": [0, 0, 1, 0, 0, 36, 1]}
composite = Op("STABLEHLO_COMPOSITE", [Slot((2, 5))], [Slot((2, 5))], ("StableHLOComposite", attributes))
CASES["STABLEHLO_COMPOSITE"] = Case([Net([composite]), Net([Op("SQUARE", [Slot((2, 5))], [Slot((2, 5))])])], False)
