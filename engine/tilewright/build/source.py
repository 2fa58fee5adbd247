"""A library as one file of C99, for cores that only their maker's compiler knows. Its programs are plain calls."""

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from tilewright.build.c_text import comment, rendered
from tilewright.build.contents import Contents
from tilewright.build.entry import pool_functions, registry
from tilewright.build.manifest import Manifest, describe, struct_members
from tilewright.build.sizes import STATUSES, owned_bytes
from tilewright.build.weights import Weights, crc_source
from tilewright.codegen.c.portable import portable_source
from tilewright.memory.layout import MemoryLayout
from tilewright.memory.plan import PoolUsage
from tilewright.memory.program import Datum, Program, Step
from tilewright.targets import Pool

_BYTES_PER_LINE = 28


def write_source(contents: Contents, name: str, folder: Path) -> Manifest:
    """Leaves the file that the manifest names as its library in `folder`."""
    layout = contents.layout
    manifest, programs = describe(contents, name, 0), layout.programs
    steps = (step for program in programs for step in (*program.steps, *program.reset))
    functions = {step.built.symbol: step.built.function for step in steps if step.built}
    text = rendered(
        "source.c",
        name=name,
        header=manifest["header"],
        kernels=portable_source(functions, static=True),
        pools="".join(_pool(contents.weights, usage, number) for number, usage in enumerate(layout.owned_pools)),
        models="\n".join(_Calls(layout, manifest, number).source() for number in range(len(programs))),
        **registry([program.model.name for program in programs], "tw_"),
    )
    text += crc_source(layout, name, "&tw_pool")
    fingerprint, file = zlib.crc32(text.encode()) >> 1, f"lib{name}.c"
    text += f"int32_t {name}_fingerprint(void) {{ return {fingerprint}; }}\n"
    (folder / file).write_text(text, "utf-8", newline="\n")
    return manifest | {"library": file, "static_library": file, "fingerprint": fingerprint}


def _pool(weights: Weights, usage: PoolUsage, number: int) -> str:
    """C99 cannot ask for an alignment, but a union has that of its widest member, and the kernels need no more."""
    pool = usage.pool
    section = f' TW_SECTION("{pool.section}")' if pool.section else ""
    union = f"union {{ unsigned char bytes[{usage.bytes}]; int64_t whole; double real; }} tw_pool{number}{section}"
    if pool.kind != "constant":
        return f"static {union};\n\n"
    data = b"".join(weights.pieces(usage))
    lines = (",".join(map(str, data[n : n + _BYTES_PER_LINE])) for n in range(0, len(data), _BYTES_PER_LINE))
    return f"static const {union} = {{{{\n" + ",\n".join(lines) + "}};\n\n"


class _Calls:
    def __init__(self, layout: MemoryLayout, manifest: Manifest, number: int) -> None:
        self.layout, self.number, self.pools = layout, number, manifest["pools"]
        self.program: Program = layout.programs[number]
        model, supplied = manifest["models"][number], [usage.pool for usage in layout.supplied_pools]
        spaces: list[Pool | Datum] = [*self.program.inputs, *self.program.outputs, *supplied]
        members = [(side, member) for side in ("inputs", "outputs") for member in struct_members(model, side)]
        members += [("pools", pool["member"]) for pool in self.pools]
        self.given = dict(zip(spaces, members, strict=True))
        self.bases = {space: f"{group}->{member}" for space, (group, member) in self.given.items()}
        self.bases |= {usage.pool: f"&tw_pool{n}" for n, usage in enumerate(layout.owned_pools)}

    def source(self) -> str:
        program = self.program
        inputs, tensors, pools = len(program.inputs), len(program.inputs) + len(program.outputs), len(self.pools)
        return rendered(
            "source_model.c",
            name=program.model.name,
            number=self.number,
            run=self._body(program.steps),
            reset=self._body(program.reset),
            count=tensors + pools,
            inputs=_arguments(0, inputs),
            outputs=_arguments(inputs, tensors),
            pools=_arguments(tensors, tensors + pools),
            pool_count=pools,
            pools_alone=_arguments(0, pools),
        ) + "".join(self._pool_function(*each) for each in pool_functions(self.layout, program))

    def _pool_function(self, template: str, pool: Pool, parts: Mapping[str, object]) -> str:
        name, base = self.program.model.name, self.bases[pool]
        base = f"(void *){base}" if pool.is_owned else f"pools ? {base} : NULL"
        return rendered(template, exported="", name=name, pools=f"{name}_pools", pool=base, **parts)

    def _body(self, steps: Sequence[Step]) -> str:
        checks = [self._check(*need) for need in self.layout.needs(self.program, steps).items()]
        return "\n".join(f"    {line}" for line in [*checks, *(line for step in steps for line in self._step(step))])

    def _check(self, space: Pool | Datum, alignment: int) -> str:
        return f"if (!{self.given[space][0]} || tw_unusable({self.bases[space]}, {alignment})) return TW_BAD_POINTER;"

    def _step(self, step: Step) -> list[str]:
        conditions = [f"*({self._place(step.guard)})"] if step.guard else []
        if step.built:
            places = ", ".join(map(self._place, step.arguments))
            conditions.append(f"(status = tw_step({step.built.symbol}, (void *[]){{{places}}})) != TW_OK")
            action = f"return {STATUSES.get(step.kernel.failure if step.kernel else '', 'status')};"
        else:
            goal, source = self._place(step.writes[0]), self._place(step.reads[0])
            if goal == source:
                return []
            length = str(step.writes[0].bytes)
            if step.varying:
                length = owned_bytes(self.program.model.graph.graph, step.varying, "((const int32_t *)inputs->sizes)")
            action = f"memmove({goal}, {source}, {length});"
        lines = [f"if ({' && '.join(conditions)})", f"    {action}"] if conditions else [action]
        return [f"/* {comment(step.name)} */", *lines]

    def _place(self, datum: Datum) -> str:
        if not datum.bytes:
            return "NULL"
        space, offset = self.layout.address(datum)
        return f"(char *){self.bases[space]} + {offset}"


def _arguments(start: int, stop: int) -> str:
    return ", ".join(f"args[{n}]" for n in range(start, stop)) or "NULL"
