"""The C source of a library's entry functions: its programs as tables, its own pools, and its registry."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.build.c_text import c_type, rendered, table
from tilewright.build.contents import Contents
from tilewright.build.cpu_features import needed_bits
from tilewright.build.hollow import HOLLOW_SECTION
from tilewright.build.manifest import accessors
from tilewright.build.pages import HUGE_PAGE
from tilewright.build.sizes import STATUSES, owned_bytes
from tilewright.codegen.llvm.amx import uses_tiles
from tilewright.memory.layout import MemoryLayout
from tilewright.memory.plan import PoolUsage
from tilewright.memory.program import Datum, Program, Step, by_version, in_all_versions
from tilewright.targets import Pool, Target


def pool_file(number: int) -> str:
    return f"pool{number}.bin"


def runtime_files(target: Target) -> list[str]:
    return ["program.c", *([] if target.system in ("none", "web") else ["host.c", "cores.c", "pages.c", "threads.c"])]


def entry_source(contents: Contents, name: str, hollow: int | None) -> str:
    layout, target = contents.layout, contents.target
    owned, programs, made = layout.owned_pools, layout.programs, layout.preparations
    steps = [step for program in in_all_versions(programs) for step in program.steps]
    return rendered(
        "library.c",
        name=name,
        kernels="".join(f"HIDDEN extern tw_kernel {symbol};\n" for symbol in contents.objects),
        pools="".join(pool_definition(name, usage, number, target, hollow) for number, usage in enumerate(owned)),
        owned=", ".join(["NULL", *(f"pool{number}" for number in range(len(owned)))]),
        versions=", ".join(_version(contents, name, number) for number, name in enumerate(contents.versions)),
        version_count=len(contents.versions),
        choosing=rendered("versions.c", name=name) * (len(contents.versions) > 1),
        threads=layout.threads,
        owns_workspace=int(any(usage.pool.kind == "workspace" for usage in owned)),
        large_pools=", ".join([*_large_pools(layout), "{0}"]),
        most_arguments=max([2, *(len(step.arguments) for step in steps), *(len(x.sources) + 2 for x in made)]),
        preparing=_preparing(layout),
        models=model_functions(layout, [_programs_of(layout, program, n) for n, program in enumerate(programs)]),
        **registry([program.model.name for program in programs]),
    )


def model_functions(layout: MemoryLayout, definitions: Sequence[str]) -> str:
    """`definitions` has, for each model, the C of the two programs that its functions execute."""
    texts = []
    for number, (program, text) in enumerate(zip(layout.programs, definitions, strict=True)):
        counts = {"inputs": len(program.inputs), "outputs": len(program.outputs), "pools": len(layout.supplied_pools)}
        texts.append(rendered("model.c", name=program.model.name, number=number, programs=text, **counts))
        for template, pool, parts in pool_functions(layout, program):
            supplied, owned = ([usage.pool for usage in own] for own in (layout.supplied_pools, layout.owned_pools))
            base = f"(void *)pool{owned.index(pool)}" if pool.is_owned else ""
            base = base or f"pools ? ((void *const *)pools)[{supplied.index(pool)}] : NULL"
            texts.append(
                rendered(template, exported="EXPORTED ", name=program.model.name, pools="void", pool=base, **parts)
            )
    return "\n".join(texts)


def pool_functions(layout: MemoryLayout, program: Program) -> list[tuple[str, Pool, dict[str, object]]]:
    """The model's functions that work on one place in a pool: the template of each, the pool, and its other parts."""
    length, context = layout.length_of(program), program.model.graph.graph.context
    rewinds = context and context.rewinds
    places = {"seed.c": layout.seed_of(program), "length.c": length, "rewind.c": length if rewinds else None}
    found = [(template, at[0], dict[str, object](offset=at[1])) for template, at in places.items() if at]
    for datum, function in accessors(program).items():
        (pool, offset), kind = layout.address(program.pooled[datum]), c_type(program.values[datum.name].dtype.value)
        assert isinstance(pool, Pool)
        found.append(("accessor.c", pool, {"offset": offset, "function": function, "type": kind}))
    return found


def registry(models: Sequence[str], prefix: str = "") -> dict[str, str]:
    """The functions of a constant registry, and its block of names as a C string. The names are plain ASCII."""
    count = "".join(f"\\{byte:03o}" for byte in (2 * len(models)).to_bytes(2, "little"))
    return {
        "functions": ", ".join(f"{prefix}packed_run{n}, {prefix}packed_reset{n}" for n in range(len(models))),
        "names": " ".join([f'"{count}"', *(f'"{name}\\0" "{name}.reset\\0"' for name in models)]),
    }


def _bases(layout: MemoryLayout) -> dict[Pool | Datum | None, str]:
    """The group and the index at which a program finds each pool. None stands for the place of empty data."""
    supplied = [usage.pool for usage in layout.supplied_pools]
    return _numbered("TW_POOLS", supplied) | _numbered("TW_OWNED", [None, *(u.pool for u in layout.owned_pools)])


def _numbered(group: str, spaces: Sequence[Pool | Datum | None]) -> dict[Pool | Datum | None, str]:
    return {space: f"{group}, {index}" for index, space in enumerate(spaces)}


def _preparing(layout: MemoryLayout) -> str:
    """The program that makes the constants which are not stored. Each version makes only those that it reads."""
    bases, versions = _bases(layout), list[_Rows]()
    for programs in by_version(layout.programs):
        read, steps, places = {datum for program in programs for datum in program.constants}, [], []
        for each in (each for each in layout.preparations if each.result in read):
            addresses = [*(layout.places[datum] for datum in (*each.sources, each.result)), (None, 0)]
            steps.append(f"{{{each.symbol}, 0, {len(addresses)}}}")
            places.append(", ".join(f"{{{bases[pool]}, {offset}}}" for pool, offset in addresses))
        versions.append(_Rows([], steps, places))
    return _program("preparing", versions)


def _version(contents: Contents, name: str, number: int) -> str:
    """The baseline's code makes the constants of every version."""
    own, programs = contents.versions[name], by_version(contents.layout.programs)[number]
    needs = ", ".join(f"{word:#x}u" for word in needed_bits(own, contents.target))
    kernels = (step.built for program in programs for step in program.steps if step.built)
    has_tiles = own.has("amx-tile") and any(uses_tiles(kernel.function.body) for kernel in kernels)
    return f'{{"{name}", {{{needs}}}, {int(has_tiles)}, &preparing[{number}]}}'


class _Rows(NamedTuple):
    needs: Sequence[str]
    steps: Sequence[str]
    places: Sequence[str]


def _program(name: str, versions: Sequence[_Rows]) -> str:
    """An array, with one for each version."""
    text, programs = "", []
    for number, own in enumerate(versions):
        tables = {f"{name}_{part}{number}": rows for part, rows in own._asdict().items()}
        kinds = zip(("tw_place", "tw_step", "tw_place"), tables.items(), strict=True)
        text += "".join(table(kind, label, rows) for kind, (label, rows) in kinds if rows)
        pointers = ", ".join(label if rows else "NULL" for label, rows in tables.items())
        programs.append(f"{{{pointers}, {len(own.needs)}, {len(own.steps)}}}")
    return text + table("tw_program", name, programs)


def _programs_of(layout: MemoryLayout, program: Program, number: int) -> str:
    functions: list[str] = []
    versions = [_Tables(layout, own, functions) for own in in_all_versions([program])]
    run = _program(f"run{number}", [tables.rows(tables.program.steps) for tables in versions])
    reset = _program(f"reset{number}", [tables.rows(tables.program.reset) for tables in versions])
    return "".join(functions) + run + reset


def _large_pools(layout: MemoryLayout) -> list[str]:
    """A pool with a linker section stays in the memory that its user gave it."""
    bases = _bases(layout)
    large = [usage for usage in layout.plan.pools if usage.bytes >= HUGE_PAGE and not usage.pool.section]
    return [f"{{{bases[usage.pool]}, {int(usage.pool.kind == 'constant')}, {usage.bytes}}}" for usage in large]


def pool_definition(name: str, usage: PoolUsage, number: int, target: Target, hollow: int | None) -> str:
    """In assembly, which can include a file and can give a section of any name no bytes in flash."""
    pool, constant, label = usage.pool, usage.pool.kind == "constant", f"tw_pool{number}"
    leave = ".popsection"
    if number == hollow:
        constant, enter = False, f".pushsection {HOLLOW_SECTION}"
    elif target.system == "web":
        enter, leave = f'.section .{"rodata" if constant else "bss"}.{label},"",@', f".size {label}, {usage.bytes}"
    elif target.system == "macos":
        enter = f".pushsection {pool.section or ('__TEXT,__const' if constant else '__DATA,__bss,zerofill')}"
    elif target.system == "windows":
        label += f"_{name}"  # MinGW reaches it through a pointer that all of a program's objects share by its name.
        section, flags = (".rdata", "dr") if constant else (".bss", "bw")
        enter, leave = f'.section "{pool.section or section}","{flags}"', ".text"
    else:
        section, flags = (f".rodata.{label}", '"a",%progbits') if constant else (f".bss.{label}", '"aw",%nobits')
        enter = f'.pushsection "{pool.section or section}",{flags}'
    contents = f'.incbin "{pool_file(number)}"' if constant else f".zero {usage.bytes}"
    text = "\\n".join([enter, f".balign {pool.alignment}", f"{label}:", contents, leave]).replace('"', '\\"')
    return f'__asm__("{text}");\nHIDDEN extern char pool{number}[] __asm__("{label}");\n'


class _Tables:
    def __init__(self, layout: MemoryLayout, program: Program, functions: list[str]) -> None:
        self.layout, self.program, self.functions = layout, program, functions
        self.bases = _bases(layout) | _numbered("TW_INPUTS", program.inputs) | _numbered("TW_OUTPUTS", program.outputs)

    def rows(self, steps: Sequence[Step]) -> _Rows:
        needs = [f"{{{self.bases[space]}, {n}}}" for space, n in self.layout.needs(self.program, steps).items()]
        return _Rows(needs, list(map(self._step, steps)), list(map(self._places, steps)))

    def _step(self, step: Step) -> str:
        if step.varying:
            length = owned_bytes(self.program.model.graph.graph, step.varying, "((const int32_t *)args[1])")
            goal = f"args[{len(step.reads)}]"
            copy = self._function(f"if ({goal} != args[0]) __builtin_memcpy({goal}, args[0], {length}); return TW_OK;")
            return f"{{{copy}, 0, {len(step.arguments)}}}"
        if step.kernel is None:
            return f"{{NULL, {int(step.guard is not None)}, {step.writes[0].bytes}}}"
        assert step.built is not None, f"kernel '{step.name}' has not been built"
        function = step.built.symbol
        if status := STATUSES.get(step.kernel.failure):
            function = self._function(f"return {function}(args, threads) ? {status} : TW_OK;")
        return f"{{{function}, {int(step.guard is not None)}, {len(step.arguments)}}}"

    def _function(self, body: str) -> str:
        """Defines one with a kernel's signature, and returns its name."""
        name = f"tw_{self.program.model.name}_step{len(self.functions)}"
        self.functions.append(f"static int32_t {name}(void *const *args, tw_threads *threads) {{ {body} }}\n")
        return name

    def _places(self, step: Step) -> str:
        arguments = step.arguments if step.kernel or step.varying else (*step.writes, *step.reads)
        return ", ".join(map(self._place, [step.guard, *arguments] if step.guard else arguments))

    def _place(self, datum: Datum) -> str:
        space, offset = self.layout.address(datum) if datum.bytes else (None, 0)
        return f"{{{self.bases[space]}, {offset}}}"
