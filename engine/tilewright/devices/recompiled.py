"""Code that this computer cannot run, checked by compiling the very same LLVM IR for it.

For x86, LLVM splits the vectors and spells the masks out, and each dot product becomes plain arithmetic, or a call
to a model of AMX. So all that Tilewright wrote is run, but not the instructions that LLVM would choose.
"""

import ctypes
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

import llvmlite.binding as llvm

from tilewright.codegen.kernel import BuiltKernel
from tilewright.codegen.link import native_library
from tilewright.codegen.llvm import machine
from tilewright.codegen.llvm.statements import module_text
from tilewright.devices.cpu import obstacle
from tilewright.devices.cpu_bench import CpuBench
from tilewright.devices.device import Bench, Device, Loaded, Tensors
from tilewright.devices.native import Placed
from tilewright.lowering.ir import Function
from tilewright.targets import Target, host_target, usable_processors

_CALL = re.compile(r"call (<\d+ x \w+>) @llvm\.x86\.(avx512[\w.]+)\((.*)\)")
_AMX = re.compile(r"@(?:llvm\.x86\.)?(ldtilecfg|tile\w+|tdp\w+|syscall)\(")
_AMX_MODEL = Path(str(resources.files("tilewright_resources") / "devices" / "amx.c"))
_VECTOR = re.compile(r"<(\d+) x (\w+)>")
_WIDENINGS = {
    "pmaddw.d": ("sext", "sext"),
    "pmaddubs.w": ("zext", "sext"),
    "vpdpbusd": ("zext", "sext"),
    "vpdpwssd": ("sext", "sext"),
    "dpbf16ps": ("fpext", "fpext"),
}
_NARROWER = {f"avx512.pack{kind}.512": f"avx2.pack{kind}" for kind in ("ssdw", "sswb", "uswb")}
_NARROWER["avx512.mask.cvtps2dq.512"] = "avx.cvt.ps2dq.256"


@dataclass(frozen=True)
class Recompiled(Device):
    identity: str = "recompiled"

    def open(self, target: Target, threads: int) -> Bench:
        return _RecompiledBench(target, min(threads, len(usable_processors())))


def can_recompile(target: Target) -> bool:
    """For the instructions that QEMU lacks, and for this CPU under another system."""
    host = host_target()
    if target.architecture == host.architecture and not obstacle(replace(target, triple=host.triple)):
        return True
    return (target.has("avx512f") or target.has("avxvnni")) and host.has("avx2")


class _RecompiledBench(CpuBench):
    def __init__(self, target: Target, threads: int) -> None:
        super().__init__(host_target(), threads)
        self._target = target

    def load(self, kernel: BuiltKernel, weights: Placed, tensors: Tensors) -> Loaded:
        return super().load(recompiled(kernel, self._target, host_target()), weights, tensors)


@functools.lru_cache(maxsize=1)
def recompiled(kernel: BuiltKernel, target: Target, stand_in: Target) -> BuiltKernel:
    def code(function: Function, symbol: str, visibility: str) -> bytes:
        text = _with_plain_products(module_text(function, target, symbol, visibility))
        return machine.object_code(_with_modelled_tiles(text), stand_in, rarely_run=True)

    parts = {part.symbol: code(part.function, part.symbol, "hidden") for part in kernel.function.parts}
    return replace(kernel, object=code(kernel.function, kernel.symbol, "default"), parts=parts)


def _with_modelled_tiles(text: str) -> str:
    for name in set(_AMX.findall(text)):
        address = ctypes.cast(native_library(_AMX_MODEL)[f"tw_amx_{name}"], ctypes.c_void_p).value
        llvm.add_symbol(f"tw_amx_{name}", address)
    return _AMX.sub(r"@tw_amx_\1(", text)


def _with_plain_products(text: str) -> str:
    calls = {name: (result, arguments) for result, name, arguments in _CALL.findall(text)}
    text = re.sub(r"(?m)^declare .*@llvm\.x86\.avx512.*$", "", text).replace("@llvm.x86.avx512", "@avx512")
    twins = ((_in_halves if name in _NARROWER else _definition)(name, *call) for name, call in calls.items())
    return "\n".join([text, *twins])


def _in_halves(name: str, result: str, arguments: str) -> str:
    """AVX2's instruction on each half of the operands. A mask, and what comes with it, is taken to change nothing."""
    types = re.findall(r"(?:^|, )(<\d+ x \w+>|i\d+)", arguments)
    ((count, element),), (inputs, source) = _VECTOR.findall(result), _VECTOR.findall(arguments)[0]
    lanes, operands = int(inputs) // 2, range(1 if "mask" in name else 2)
    half, lines = f"<{int(count) // 2} x {element}>", []
    for side in (0, 1):
        picks = _picks(range(side * lanes, (side + 1) * lanes))
        lines += [f"%x{n}_{side} = shufflevector {types[n]} %x{n}, {types[n]} poison, {picks}" for n in operands]
        passed = ", ".join(f"<{lanes} x {source}> %x{n}_{side}" for n in operands)
        lines += [f"%y{side} = call {half} @llvm.x86.{_NARROWER[name]}({passed})"]
    lines += [f"%y = shufflevector {half} %y0, {half} %y1, {_picks(range(int(count)))}", f"ret {result} %y"]
    parameters = ", ".join(f"{own} %x{n}" for n, own in enumerate(types))
    return "\n".join([f"define private {result} @{name}({parameters}) nounwind {{", *lines, "}"])


def _definition(name: str, result: str, arguments: str) -> str:
    """Each lane sums its neighbouring products, after any total. A sum of 16 bits saturates."""
    ((count, element),), (*total, (inputs, factor), _) = _VECTOR.findall(result), _VECTOR.findall(arguments)
    lanes, terms, operand = int(count), int(inputs), f"<{inputs} x {factor}>"
    wide, f = ("float", "f") if element == "float" else ("i32", "")
    products, sums, depth = f"<{terms} x {wide}>", f"<{lanes} x {wide}>", terms // lanes
    widenings = next(own for instruction, own in _WIDENINGS.items() if instruction in name)
    lines = [f"%wide_{x} = {widen} {operand} %{x} to {products}" for x, widen in zip("ab", widenings, strict=True)]
    lines += [f"%products = {f}mul {products} %wide_a, %wide_b"]
    for n in range(depth):
        lines += [f"%part{n} = shufflevector {products} %products, {products} poison, {_picks(range(n, terms, depth))}"]
        lines += [f"%sum{n + 1} = {f}add {sums} {f'%sum{n}' if n or total else 'zeroinitializer'}, %part{n}"]
    last = f"%sum{depth}"
    if element == "i16":
        lines += [f"%low = call {sums} @llvm.smin.v{lanes}i32({sums} {last}, {sums} splat (i32 32767))"]
        lines += [f"%held = call {sums} @llvm.smax.v{lanes}i32({sums} %low, {sums} splat (i32 -32768))"]
        lines, last = [*lines, f"%narrow = trunc {sums} %held to {result}"], "%narrow"
    parameters = ", ".join([*[f"{result} %sum0"] * len(total), f"{operand} %a", f"{operand} %b"])
    return "\n".join(
        [f"define private {result} @{name}({parameters}) nounwind {{", *lines, f"ret {result} {last}", "}"]
    )


def _picks(lanes: Iterable[int]) -> str:
    listed = [f"i32 {lane}" for lane in lanes]
    return f"<{len(listed)} x i32> <{', '.join(listed)}>"
