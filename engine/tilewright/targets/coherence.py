"""Whether all that a profile says of its processor is said of one and the same, and LLVM can compile for it.

LLVM ignores a name that it does not know, and adds what the CPU has to what the triple has. So a contradiction would
give no error, but code that faults on the board or does not link. What is merely odd is let through.
"""

import functools
import re
from collections.abc import Iterator
from dataclasses import replace

import llvmlite.binding as llvm

from tilewright.errors import UserError
from tilewright.targets.target import Target, Toolchain

_FAMILIES = {
    "x86": r"x86|i\d86|znver|haswell|\w+lake|\+(s?sse|avx|fma$|f16c|bmi)",
    "Arm": r"arm|thumb|aarch|aapcs|cortex|neoverse|apple|\+(neon|dsp|mve|vfp|fp-armv8|dotprod|sve)|-m(thumb|float|fpu)",
    "RISC-V": r"riscv|(generic.)?rv\d|sifive|ilp32[efd]?$|\+([macfdv]$|z[bi]|zve)",
    "WebAssembly": r"wasm|mvp|\+simd128",
}
"""How the names of each one's triples, CPUs, features and flags begin."""

_M_PROFILES = {
    "v6m": ("m0 m0plus m1", ""),
    "v7m": ("m3", "thumb2"),
    "v7em": ("m4 m7", "thumb2 dsp fpu"),
    "v8m.base": ("m23", "v8"),
    "v8m.main": ("m33 m35p", "thumb2 dsp fpu v8"),
    "v8.1m.main": ("m52 m55 m85", "thumb2 dsp fpu v8 mve"),
}
"""The architectures of Cortex-M: their cores, and all that those may have."""
_NEEDS = {"dsp": r"\+dsp", "fpu": r"\+(vfp|fp-armv8|fp64)", "mve": r"\+mve"}


def require_coherent(target: Target, *, names_cpu: bool) -> None:
    """One compiler that suits is enough, as people mend the flags of only the one that they use. C source needs none.

    A profile that takes its `cpu` from its base and names an earlier core's triple means that earlier core.
    """
    tools = target.toolchain
    for found in _contradictions(replace(target, toolchain=Toolchain(abi=tools.abi))):
        raise UserError(_refusal(*found))
    if not names_cpu and re.fullmatch(r"(thumb|arm)v7m-.*(?<!hf)", target.triple) and target.has("dsp"):
        raise UserError(_refusal("cpu", target.cpu, f"the triple {target.triple!r} is that of a Cortex-M3"))
    stated = {False: tools.zig_target or tools.zig_flags, True: tools.cc_flags}
    faults = [toolchain_fault(target, own_cc=own_cc) for own_cc in stated if stated[own_cc]]
    if faults and all(faults) and not target.source:
        raise UserError(faults[0])


def toolchain_fault(target: Target, *, own_cc: bool) -> str | None:
    """A contradiction in what the user's own compiler is told, or else the bundled one."""
    tools = target.toolchain
    used = Toolchain(cc_flags=tools.cc_flags, abi=tools.abi) if own_cc else replace(tools, cc_flags=())
    found = _contradictions(replace(target, toolchain=used))
    return next((_refusal(key, x, reason) for key, x, reason in found if key.startswith("toolchain")), None)


def _refusal(key: str, value: object, reason: str) -> str:
    return f"{key} has {value!r}, but {reason}; mend one of the two, or take a nearer built-in target as the base"


@functools.cache
def pointer_bits_of(triple: str) -> int:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        layout = str(llvm.Target.from_triple(triple).create_target_machine().target_data)
    except RuntimeError as error:
        raise UserError(
            f"triple = {triple!r} is not one that the bundled LLVM compiles for. For an ESP32 with an Xtensa core, "
            "or any other 32-bit core, use the target portable-c and your own compiler"
        ) from error
    bits = int(found[1]) if (found := re.search(r"-p0?:(\d+)", layout)) else 64
    if layout.startswith("E") or bits < 32:
        raise UserError(f"triple = {triple!r} must be of a little-endian machine of 32 or 64 bits")
    return bits


def _contradictions(target: Target) -> Iterator[tuple[str, object, str]]:
    """A key, what it holds, and what speaks against that."""
    triple, family = f"the triple {target.triple!r}", _family(target.triple)
    for key, word in _words(target):
        if family and (other := _family(word)) not in (None, family):
            yield key, word, f"that is for {other}, and {triple} is for {family}"
    profile = re.sub("^(thumb|arm)", "", target.architecture)
    is_rv32 = target.architecture == "riscv32" and target.system == "none"
    if (profile in _M_PROFILES or is_rv32) and not target.backend.in_order:
        yield "kind", target.kind, f"{triple} is of a microcontroller, whose kind is 'mcu'"
    if target.aligned_only and family != "Arm":
        yield "aligned_only", "true", f"that is for Arm, which {triple} is not"
    if profile in _M_PROFILES:
        yield from _on_cortex_m(target, profile)
    elif is_rv32:
        yield from _on_rv32(target)
    elif _profile_of(target.cpu) and target.system != "none":
        yield "cpu", target.cpu, f"{triple} is not of a Cortex-M"


def _words(target: Target) -> Iterator[tuple[str, str]]:
    """Each name of the machine, with its key. Of a flag such as -mcpu=NAME, the name."""
    tools = target.toolchain
    yield from (("cpu", target.cpu), ("toolchain.zig_target", tools.zig_target), ("toolchain.abi", tools.abi))
    yield from (("features", feature) for feature in target.features)
    for key, flags in (("zig_flags", tools.zig_flags), ("cc_flags", tools.cc_flags)):
        yield from ((f"toolchain.{key}", re.sub("^-m(cpu|arch|abi)=", "", x)) for x in flags if x.startswith("-m"))


def _family(word: str) -> str | None:
    return next((family for family, names in _FAMILIES.items() if re.match(names, word)), None)


def _profile_of(word: str) -> str | None:
    """That of a Cortex-M's name, as LLVM, GCC or Zig spells it."""
    core = re.match(r"cortex.(m[0-9a-z]+)", word)
    return next((name for name, (cores, _) in _M_PROFILES.items() if core and core[1] in cores.split()), None)


def _traits(profile: str) -> set[str]:
    return set(_M_PROFILES[profile][1].split())


def _on_cortex_m(target: Target, profile: str) -> Iterator[tuple[str, object, str]]:
    triple, own, is_hard = (
        f"the triple {target.triple!r}",
        _profile_of(target.cpu) or profile,
        target.triple.endswith("hf"),
    )
    # A core runs the code of an earlier one's triple, but that of an M0 has another instruction set.
    if not (own == profile or {"thumb2"} <= _traits(profile) <= _traits(own)) or re.match("cortex-[arx]", target.cpu):
        yield "cpu", target.cpu, f"that is no core of {triple}"
    if is_hard and "fpu" not in _traits(own):
        yield "triple", target.triple, f"its 'hf' passes floats in an FPU, which {target.cpu} cannot have"
    for feature in target.features:
        lacking = any(re.match(names, feature) and trait not in _traits(own) for trait, names in _NEEDS.items())
        if lacking or (target.cpu == "cortex-m4" and feature.startswith(("+fp-armv8", "+fp64"))):
            yield "features", feature, f"{target.cpu} cannot have that"
        if is_hard and feature in ("+soft-float", "-fpregs"):
            yield "features", feature, f"{triple} passes floats in an FPU"
    # To Thumb-2, Armv8-M adds only atomics and instructions for floats, and the runtime's C has neither.
    runs = _traits(own) | ({"v8"} if "thumb2" in _traits(own) else set())
    for key, word in _words(target):
        if not _traits(_profile_of(word) or own) <= runs:
            yield key, word, f"code for that does not run on {target.cpu}"
        if re.fullmatch(r"thumb.*eabi(hf)?|-mfloat-abi=\w+", word) and word.endswith(("hf", "hard")) != is_hard:
            yield key, word, f"{triple} passes floats in {'an FPU' if is_hard else 'general registers'}"


def _on_rv32(target: Target) -> Iterator[tuple[str, object, str]]:
    abi, is_generic = target.toolchain.abi, target.cpu.startswith("generic")
    for key, word in _words(target):
        if re.search("rv64|riscv64|^lp64", word):
            yield key, word, f"the triple {target.triple!r} is of 32 bits"
        if abi and word.startswith("ilp32") and word != abi:
            yield key, word, f"toolchain.abi is {abi!r}"
        # The runtime's C uses neither atomics nor floats, so -march may name them in vain. Zig's -mcpu sets the ABI.
        named = re.match(r"rv32[ie]?([a-y]*)|ilp32([fd])|generic_rv32((?:\+\w\b)*)", word)
        march, *others = named.groups("") if named and is_generic else [""]
        letters = "".join([re.sub("[fd]", "", march).replace("g", "m"), *others])
        for letter in (x for x in letters if x in "mcfdv" and not target.has(x)):
            yield key, word, f"its features lack '+{letter}'"
