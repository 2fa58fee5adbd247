"""A GPU library's entry functions. Its pools, inputs and outputs all lie in one block of the device's memory."""

import json
from collections.abc import Sequence

from tilewright.build.c_text import rendered, table
from tilewright.build.contents import Contents
from tilewright.build.entry import model_functions, pool_definition, registry
from tilewright.build.sizes import are_valid, owned_bytes
from tilewright.codegen.launches import FIRST_OFFSET, STATUS_OFFSETS, Command, aligned, commands
from tilewright.graph import GIVEN_SIZES, Graph
from tilewright.lowering.ir import Store, every
from tilewright.memory.program import Datum, Program, Step
from tilewright.targets import Pool, Target
from tilewright.tensor import Op, Opcode

_SUFFIXES = {"cuda": "ptx", "opencl": "cl"}


def runtime_files(target: Target) -> list[str]:
    return ["gpu.c", f"{_api(target)}.c"]


def kernel_sources(contents: Contents) -> dict[str, str]:
    return {f"{symbol}.{_SUFFIXES[_api(contents.target)]}": code.decode() for symbol, code in contents.objects.items()}


def entry_source(contents: Contents, name: str, hollow: int | None) -> str:
    layout, target = contents.layout, contents.target
    tables, sources, programs = _Tables(contents), kernel_sources(contents), layout.programs
    constants, names = layout.constant_pools, [program.model.name for program in programs]
    uploads = [f"{{TW_OWNED, {n}, {tables.starts[u.pool]}, {u.bytes}}}" for n, u in enumerate(constants.values())]
    return rendered(
        "gpu_library.c",
        name=name,
        api=_api(target),
        pools="".join(pool_definition(name, usage, number, target, hollow) for number, usage in constants.items()),
        programs=", ".join(row for program in programs for row in tables.programs(program)),
        sources=tables.array("char *const", [_c_string(source) for source in sources.values()]),
        module_count=len(sources),
        constants=tables.array("tw_passage", uploads),
        constant_count=len(constants),
        owned=f"(void *const[]){{{', '.join([*(f'pool{number}' for number in constants), 'NULL'])}}}",
        bytes=tables.bytes,
        checks_indices=int(any(_checks_indices(step) for program in programs for step in program.steps)),
        tables="".join(tables.definitions),
        models=model_functions(layout, [rendered("gpu_model.c", name=x, number=n) for n, x in enumerate(names)]),
        **registry(names),
    )


def _api(target: Target) -> str:
    assert target.gpu is not None
    return target.gpu.api


def _c_string(text: str) -> str:
    return "\n    ".join(json.dumps(line).replace("?", "\\?") for line in text.splitlines(keepends=True)) or '""'


def _checks_indices(step: Step) -> bool:
    nodes = (node for store in every(Store, step.built.function.body if step.built else ()) for node in store.nodes)
    return any(isinstance(node, Op) and node.code is Opcode.CHECKED for node in nodes)


class _Tables:
    def __init__(self, contents: Contents) -> None:
        layout = contents.layout
        self.layout, self.definitions = layout, list[str]()
        self.modules = {symbol: number for number, symbol in enumerate(contents.objects)}
        self.sizes: dict[Pool | Datum, int] = {usage.pool: usage.bytes for usage in layout.plan.pools}
        for program in layout.programs:
            self.sizes |= {datum: datum.bytes for datum in (*program.inputs, *program.outputs)}
        self.starts: dict[Pool | Datum, int] = {}
        self.bytes = FIRST_OFFSET
        for space, size in self.sizes.items():
            self.starts[space], self.bytes = self.bytes, self.bytes + aligned(size)

    def array(self, kind: str, rows: Sequence[object]) -> str:
        """Defines a table, and returns its name."""
        if not rows:
            return "NULL"
        name = f"table{len(self.definitions)}"
        self.definitions.append(table(kind, name, rows))
        return name

    def programs(self, program: Program) -> tuple[str, str]:
        """The model's run and its reset. The caller keeps the state, so it arrives and departs with each run."""
        kept = {self.layout.address(datum)[0] for datum in program.states if datum.bytes}
        pools = [usage.pool for usage in self.layout.supplied_pools]
        graph = program.model.graph.graph
        state = self._passages("TW_POOLS", [pool if pool in kept else None for pool in pools], graph)
        inputs = self._passages("TW_INPUTS", program.inputs, graph)
        outputs = self._passages("TW_OUTPUTS", program.outputs, graph)
        sizes = f", .takes = {self._function('int', are_valid(graph, 'sizes'))}" if graph.given else ""
        run = self._program(inputs + state, outputs + state, program.steps, sizes)
        return run, self._program([], state, program.reset)

    def _passages(self, group: str, spaces: Sequence[Pool | Datum | None], graph: Graph) -> list[str]:
        def sizing(space: Pool | Datum) -> str:
            if isinstance(space, Datum) and (value := graph.values[space.name]).varies:
                return f", .length = {self._function('size_t', owned_bytes(graph, value, 'sizes'))}"
            return ", .holds_sizes = 1" * (isinstance(space, Datum) and space.name == GIVEN_SIZES)

        held = ((n, space) for n, space in enumerate(spaces) if space and self.sizes[space])
        return [f"{{{group}, {n}, {self.starts[space]}, {self.sizes[space]}{sizing(space)}}}" for n, space in held]

    def _function(self, kind: str, result: str) -> str:
        """Defines one of the caller's sizes, and returns its name."""
        name = f"function{len(self.definitions)}"
        self.definitions.append(f"static {kind} {name}(const int32_t *sizes) {{ return {result}; }}\n")
        return name

    def _program(
        self, arrivals: Sequence[str], departures: Sequence[str], steps: Sequence[Step], more: str = ""
    ) -> str:
        rows, ends = list[str](), list[int]()
        for step in steps:
            rows += map(self._row, self._commands(step))
            ends.append(len(rows))
        tables = (("tw_passage", arrivals), ("tw_passage", departures), ("tw_command", rows), ("uint32_t", ends))
        return f"{{{', '.join([*(self.array(*each) for each in tables), *(str(len(x)) for _, x in tables)])}{more}}}"

    def _commands(self, step: Step) -> list[Command]:
        if step.built and step.kernel:
            offsets, guard = list(map(self._offset, step.arguments)), self._offset(step.guard) if step.guard else 0
            return commands(step.built.function, step.built.symbol, offsets, guard, STATUS_OFFSETS[step.kernel.failure])
        assert step.kernel is None and step.guard is None, f"step '{step.name}' is neither built nor a plain copy"
        ends = self._offset(step.writes[0]), self._offset(step.reads[0])
        return [Command("", "", (1, 1, 1), (1, 1, 1), (*ends, step.writes[0].bytes))] if ends[0] != ends[1] else []

    def _offset(self, datum: Datum) -> int:
        if not datum.bytes:
            return FIRST_OFFSET
        space, offset = self.layout.address(datum)
        return self.starts[space] + offset

    def _row(self, command: Command) -> str:
        offsets, blocks, threads = (", ".join(map(str, x)) for x in (command.offsets, command.blocks, command.threads))
        entry, module = (f'"{command.entry}"', self.modules[command.symbol]) if command.entry else ("NULL", 0)
        grid = f"{{{blocks}}}, {{{threads}}}"
        return f"{{{entry}, (const uint64_t[]){{{offsets}}}, {module}, {len(command.offsets)}, {grid}}}"
