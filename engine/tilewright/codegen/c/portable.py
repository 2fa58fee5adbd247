"""A kernel as C99 that any compiler builds for any core. It needs <stdint.h>, and for floats <math.h>."""

import re
from collections.abc import Mapping

from tilewright.codegen.c.dialect import C99
from tilewright.codegen.c.statements import Statements
from tilewright.lowering.ir import Function, Part

_PARAMETERS = "(void *const *args, struct tw_threads *threads)"
_NEEDS_MATH = re.compile(r"\b(NAN|INFINITY|(fabs|sqrt|floor|ceil|rint|trunc)f?\()")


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
    return "\n\n".join([includes, "struct tw_threads;", *helpers, *definitions]) + "\n"


def _written(function: Function) -> Statements:
    writer = Statements(C99)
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
