"""A kernel as C99 that any compiler builds for any core. It needs <stdint.h>, and for floats <math.h>."""

import re
from collections.abc import Mapping

from tilewright.codegen.c.dialect import C99
from tilewright.codegen.c.statements import Statements
from tilewright.lowering.editing import substituted
from tilewright.lowering.ir import For, Function, If, Part, Statement
from tilewright.schedule import Affine

_PARAMETERS = "(void *const *args, struct tw_threads *threads)"
_NEEDS_MATH = re.compile(r"\b(NAN|INFINITY|(fabs|sqrt|floor|ceil|rint|trunc)f?\()")
_GCC_OPTIONS = """\
/* Tensors of different types take turns in a pool. Reordered, a tile's sums would spill from their registers. */
#if defined __GNUC__ && !defined __clang__
#pragma GCC optimize("no-strict-aliasing", "no-tree-reassoc", "no-tree-ter", "no-schedule-insns")
#endif"""


def portable_source(functions: Mapping[str, Function], *, static: bool = False) -> str:
    """One file with a `tw_kernel` of each name. They run on the calling thread, with that one thread's scratch."""
    parts = {part.symbol: part.function for function in functions.values() for part in function.parts}
    writers = {symbol: _written(function) for symbol, function in {**parts, **functions}.items()}
    helpers = dict.fromkeys(helper for writer in writers.values() for helper in writer.text.helpers())
    bodies = {symbol: "\n".join(writer.text.lines) for symbol, writer in writers.items()}
    includes = "#include <math.h>\n" * any(map(_NEEDS_MATH.search, bodies.values())) + "#include <stdint.h>"
    definitions = (
        f"{'static ' * (static or symbol in parts)}int32_t {symbol}{_PARAMETERS} {{\n{body}\n}}"
        for symbol, body in bodies.items()
    )
    return "\n\n".join([includes, _GCC_OPTIONS, "struct tw_threads;", *helpers, *definitions]) + "\n"


class _Portable(Statements):
    """C99 cannot ask for unrolling, and a tile stays in registers only if each of its indices is a number."""

    def statement(self, statement: Statement) -> None:
        match statement:
            case For(var, start, stop, annotation, body, limits=()) if annotation.is_static or statement.trips == 1:
                for value in range(start, stop):
                    self.block(substituted(body, {var: Affine(const=value)}))
            case If(condition, then, otherwise) if not condition.terms:
                self.block(then if condition.const >= 0 else otherwise)
            case _:
                super().statement(statement)


def _written(function: Function) -> Statements:
    writer = _Portable(C99)
    for number, buffer in enumerate(function.parameters):
        writer.pointer(buffer, f"args[{number}]")
    for buffer, place in function.places.items():
        offset = place.offset + place.per_thread * function.scratch_bytes
        writer.pointer(buffer, f"(void *)((char *)args[{len(function.parameters)}] + {offset})")
    unused = "".join(f"(void){writer.text.name(buffer)}; " for buffer in function.parameters)
    writer.text.line(f"{unused}(void)threads;")
    writer.text.line("int32_t status = 0;")
    writer.sizes(function)
    if function.detour:
        guard, direct = (_call(part, len(function.parameters)) for part in function.parts)
        with writer.text.braces(f"if ({guard})"):
            writer.text.line(f"return {direct};")
    writer.block(function.body)
    writer.text.line("return status;")
    return writer


def _call(part: Part, scratch: int) -> str:
    arguments = ", ".join(f"args[{number}]" for number in (*part.arguments, scratch))
    return f"{part.symbol}((void *[]){{{arguments}}}, threads)"
