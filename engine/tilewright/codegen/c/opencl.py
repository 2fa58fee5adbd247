"""A kernel as OpenCL C 1.2, with one function for each launch.

Each takes the device's one block of memory, and the offsets in it of the kernel's arguments, the status and the guard.
Many offsets come in a buffer, since a device need take only 256 bytes of arguments.
"""

from tilewright.codegen.c.dialect import OPENCL
from tilewright.codegen.c.statements import Statements
from tilewright.codegen.launches import entry_name
from tilewright.lowering.ir import Barrier, For, Function, Launch, Read, Statement, Store, every
from tilewright.schedule import Affine, Annotation
from tilewright.tensor import DType

_DOUBLES = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable"
_MOST_OFFSETS = 31


def opencl_source(function: Function, symbol: str) -> str:
    writers = [_Launch(function, launch) for launch in function.launches]
    kernels = [writer.source(entry_name(symbol, number)) for number, writer in enumerate(writers)]
    helpers = dict.fromkeys(helper for writer in writers for helper in writer.text.helpers())
    return "\n\n".join([*[_DOUBLES][: any("double" in kernel for kernel in kernels)], *helpers, *kernels]) + "\n"


class _Launch(Statements):
    def __init__(self, function: Function, launch: Launch) -> None:
        super().__init__(OPENCL)
        self.function, self.launch = function, launch
        self.has_barriers = any(every(Barrier, launch.body))
        """PoCL miscompiles a barrier that may be skipped, so such a launch always runs, and guards what it stores."""
        self.guarded = {*function.parameters, *function.places} if self.has_barriers else set()

    def source(self, name: str) -> str:
        text, function, launch = self.text, self.function, self.launch
        for buffer in launch.shared:
            text.line(f"local {self.types[buffer.dtype]} {text.name(buffer)}[{max(buffer.size, 1)}];")
        self.declared.update(launch.shared)
        for number, buffer in enumerate(function.parameters):
            self.pointer(buffer, f"memory + at{number}", "global ")
        for buffer, place in function.places.items():
            self.pointer(buffer, f"memory + scratch + {place.offset}", "global ")
        for number, (dimension, axis) in enumerate(launch.axes.items()):
            question = f"get_{'local' if dimension.is_thread else 'group'}_id({number % 3})"
            text.line(f"const int {text.name(axis)} = {question if axis.extent > 1 else 0};")
        text.line("int status = 0;")
        text.line("const bool wanted = !guard || memory[guard];")
        if not self.has_barriers:
            text.line("if (!wanted) return;")
        self.sizes(function)
        self.block(launch.body)
        text.line("if (status && wanted) *(global int *)(memory + failed) = 1;")
        offsets = [*(f"at{number}" for number in range(len(function.parameters))), "scratch", "failed", "guard"]
        size = ", ".join(map(str, launch.threads))
        parameters, fetches = ", ".join(f"ulong {offset}" for offset in offsets), []
        if len(offsets) > _MOST_OFFSETS:
            parameters = "global const ulong *offsets"
            fetches = [f"    const ulong {offset} = offsets[{number}];" for number, offset in enumerate(offsets)]
        heading = f"void {name}(global char *memory, {parameters}) {{"
        return "\n".join([f"kernel __attribute__((reqd_work_group_size({size})))", heading, *fetches, *text.lines, "}"])

    def statement(self, statement: Statement) -> None:
        text = self.text
        match statement:
            case Barrier():
                # Only a lone block passes values between its threads through global memory.
                text.line(f"barrier(CLK_LOCAL_MEM_FENCE{' | CLK_GLOBAL_MEM_FENCE' * (max(self.launch.blocks) == 1)});")
            case For(var, annotation=annotation, body=body) if annotation in self.launch.axes:
                with text.braces():
                    text.line(f"const int {text.name(var)} = {text.name(self.launch.axes[annotation])};")
                    self.block(body)
            case For(annotation=Annotation.VECTORIZE, body=(Store((target,), (Read() as source,)),)) if (
                ends := self._vector_copy(statement, target, source)
            ):
                copy = f"vstore{statement.stop}(vload{statement.stop}(0, {ends[1]}), 0, {ends[0]});"
                text.line("if (wanted) " * (target.buffer in self.guarded) + copy)
            case Store(targets) if any(target.buffer in self.guarded for target in targets):
                with text.braces("if (wanted)"):
                    super().statement(statement)
            case _:
                super().statement(statement)

    def _vector_copy(self, loop: For, *ends: Read) -> list[str] | None:
        """Where both runs start, if the loop copies neighbours to neighbours."""
        starts = [end.offset - Affine.of(loop.var) for end in ends]
        plain = all(end.dynamic is None and end.dtype is not DType.BOOL for end in ends)
        if not plain or loop.stop not in (2, 4, 8, 16) or any(loop.var in start.axes for start in starts):
            return None
        runs = zip(ends, starts, strict=True)
        return [f"{self.text.name(end.buffer)} + ({self.text.affine(start)})" for end, start in runs]
