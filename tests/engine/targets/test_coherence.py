"""A profile that speaks of two different processors is refused, and one that only differs from its base is not."""

import pytest

from tilewright.codegen.link import Toolset
from tilewright.errors import UserError
from tilewright.targets.profiles import parse_profile

M4, M0, RV32 = (f'base = "{name}"\n' for name in ("cortex-m4", "cortex-m0plus", "rv32imac"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (RV32 + 'triple = "xtensa-esp32-none-elf"', "xtensa-esp32.* use the target portable-c"),
        (M4 + 'triple = "nonsense"', "'nonsense' is not one.* portable-c"),
        (M4 + 'triple = "thumbebv7em-none-eabihf"', "little-endian"),
        ('base = "x86-64-v3"\npointer_bits = 32', "pointer_bits = 32 must be 64"),
        (M4 + 'kind = "cpu"', "kind has 'cpu'.* 'mcu'"),
        (M4 + 'cpu = "cortex-m0plus"', "cpu has 'cortex-m0plus', but that is no core of"),
        (M4 + 'cpu = "cortex-a7"', "cpu has 'cortex-a7'"),
        (M4 + 'triple = "thumbv6m-none-eabi"', "cpu has 'cortex-m4'"),
        (M4 + 'triple = "riscv32-unknown-none-elf"', "is for Arm, and the triple .* is for RISC-V"),
        ('base = "aarch64-linux"\ncpu = "cortex-m4"', "not of a Cortex-M"),
        ('base = "aarch64-linux"\nfeatures = ["+avx2"]', "is for x86"),
        (M4 + 'features = ["+dsp", "+mve"]', r"'\+mve', but cortex-m4 cannot"),
        (M4 + 'features = ["+dsp", "+fp-armv8d16sp"]', "cortex-m4 cannot"),
        (M0 + 'features = ["+dsp"]', "cortex-m0plus cannot"),
        (M4 + 'features = ["+dsp", "+soft-float"]', "passes floats in an FPU"),
        (M0 + 'triple = "thumbv6m-none-eabihf"', "FPU, which cortex-m0plus cannot have"),
        ('base = "cortex-m4-soft"\ntriple = "thumbv7m-none-eabi"', "cpu has 'cortex-m4'.* Cortex-M3"),
        (M4 + 'triple = "thumbv7em-none-eabi"', "zig_target has .*eabihf', but .* general registers"),
        (M4 + 'toolchain = { cc_flags = ["-mfloat-abi=softfp"] }', "cc_flags has '-mfloat-abi=softfp'"),
        (M0 + 'toolchain = { zig_flags = ["-mcpu=cortex_m4"] }', "does not run on cortex-m0plus"),
        (RV32 + 'toolchain = { abi = "ilp32f" }', r"lack '\+f'"),
        (RV32 + 'toolchain = { abi = "ilp32", cc_flags = ["-mabi=ilp32e"] }', "toolchain.abi is 'ilp32'"),
        (RV32 + 'features = ["+m"]', r"lack '\+c'"),
        (RV32 + 'cpu = "generic-rv64"', "of 32 bits"),
        ('base = "x86-64-v3"\naligned_only = true', "for Arm"),
    ],
)
def test_a_contradiction_is_refused_by_its_key(text, words):
    with pytest.raises(UserError, match=words):
        parse_profile(text)


@pytest.mark.parametrize(
    "text",
    [
        M4 + 'cpu = "cortex-m33"',
        M4 + 'triple = "thumbv8m.main-none-eabihf"\ncpu = "cortex-m33"\nfeatures = ["+dsp", "+fp-armv8d16sp"]',
        M4 + 'triple = "thumbv7em-none-eabi"\ntoolchain = { cc_flags = ["-mcpu=cortex-m4", "-mfloat-abi=softfp"] }',
        'base = "cortex-m55"\ncpu = "cortex-m85"',
        'base = "cortex-m55"\nvector_bits = 0',
        RV32 + 'features = ["+m", "+c"]',
        RV32 + 'features = ["+m", "+c", "+f"]\ntoolchain = { abi = "ilp32f", cc_flags = ["-march=rv32imfc_zicsr"] }',
        'base = "x86-64-v3"\nvector_bits = 512',
        'kind = "mcu"\ntriple = "thumbv7m-none-eabi"\ncpu = "cortex-m3"',
        'kind = "mcu"\ntriple = "thumbv7m-none-eabi"\ncpu = "cortex-m4"\nfeatures = ["+dsp"]\npointer_bits = 64',
        M4 + 'triple = "thumbv7m-none-eabihf"',
        M4 + 'toolchain = { cc_flags = ["-mcpu=cortex-m33", "-mfloat-abi=hard"] }',
        M4 + "vector_bits = 128",
        RV32 + 'toolchain = { abi = "ilp32", cc_flags = ["-march=rv32imafc", "-mabi=ilp32"] }',
        'base = "portable-c"\ntoolchain = { cc_flags = ["-mcpu=cortex-m0"] }',
    ],
)
def test_a_profile_that_only_differs_from_the_built_in_ones_loads(text):
    assert parse_profile(text).pointer_bits == (64 if "x86" in text else 32)


def test_stale_flags_stop_only_the_compiler_that_they_are_for():
    tools = 'toolchain = { zig_target = "thumb-freestanding-eabi", cc_flags = ["-mfloat-abi=hard"] }'
    target = parse_profile(f'{M4}triple = "thumbv7em-none-eabi"\n{tools}')
    assert "thumb-freestanding-eabi" in Toolset(target).compiler
    with pytest.raises(UserError, match="cc_flags has '-mfloat-abi=hard'"):
        _ = Toolset(target, "gcc").compiler
