"""A kernel as C99 that any compiler builds for any core. It needs <stdint.h>, and for floats <math.h>."""

import re

from tilewright.codegen.c.dialect import C99
from tilewright.codegen.c.statements import Statements
from tilewright.lowering.ir import Function

_NEEDS_MATH = re.compile(r"\b(NAN|INFINITY|(fabs|sqrt|floor|ceil|rint|trunc)f?\()")


def portable_source(function: Function, symbol: str) -> str:
    """One file with the `tw_kernel` of this name. It runs on the calling thread, with that one thread's scratch."""
    writer = Statements(C99)
    for number, buffer in enumerate(function.parameters):
        writer.pointer(buffer, f"args[{number}]")
    for buffer, place in function.places.items():
        offset = place.offset + place.per_thread * function.scratch_bytes
        writer.pointer(buffer, f"(void *)((char *)args[{len(function.parameters)}] + {offset})")
    unused = "".join(f"(void){writer.text.name(buffer)}; " for buffer in function.parameters)
    writer.text.line(f"{unused}(void)threads;")
    writer.text.line("int32_t status = 0;")
    writer.block(function.body)
    writer.text.line("return status;")
    body = "\n".join(writer.text.lines)
    includes = "#include <math.h>\n" * bool(_NEEDS_MATH.search(body)) + "#include <stdint.h>"
    heading = f"struct tw_threads;\nint32_t {symbol}(void *const *args, struct tw_threads *threads)"
    return "\n\n".join([includes, *writer.text.helpers(), f"{heading} {{\n{body}\n}}\n"])
