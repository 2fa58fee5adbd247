"""What each system is asked about an Arm CPU, with its C library played by a mock."""

import ctypes
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tilewright.build.cpu_features import needed_features
from tilewright.devices import cpu
from tilewright.intrinsics import intrinsics_of
from tilewright.targets import host, load_target


def linux(first, second):
    return SimpleNamespace(getauxval=lambda kind: {16: first, 26: second}[kind.value])


def macos(*present):
    def sysctlbyname(name, value, *_):
        value._obj.value = name.decode().removeprefix("hw.optional.arm.FEAT_") in present

    return SimpleNamespace(sysctlbyname=sysctlbyname)


def windows(*present):
    return SimpleNamespace(IsProcessorFeaturePresent=present.__contains__)


COMPUTERS = {
    "Armv8.0": ("linux-gnu", linux(0x887, 0), set()),
    "Armv8.2": ("linux-gnu", linux(0x10119FFF, 0), {"sdot"}),
    "Armv8.6": ("linux-gnu", linux(0xDFFFFFFF - 2**32, 0x1F201), {"sdot", "smmla", "bfdot"}),
    "an early Mac": ("apple-darwin", macos(), {"sdot"}),
    "a later Mac": ("apple-darwin", macos("I8MM", "BF16"), {"sdot", "smmla", "bfdot"}),
    "Windows, Armv8.0": ("pc-windows-msvc", windows(), set()),
    "Windows, Armv8.6": ("pc-windows-msvc", windows(43, 66, 68), {"sdot", "smmla", "bfdot"}),
}


@pytest.mark.parametrize(("system", "library", "expected"), COMPUTERS.values(), ids=COMPUTERS)
def test_the_host_has_the_instructions_that_its_system_reports(system, library, expected, monkeypatch):
    as_llvm_sees_it = replace(load_target("aarch64-linux"), triple=f"aarch64-{system}", features=("+crc", "-sha2"))
    with monkeypatch.context() as patch:
        patch.setattr(ctypes, "CDLL", lambda _: library)
        patch.setattr(sys, "platform", "darwin" if "apple" in system else sys.platform)
        found = host._with_arm_vectors(as_llvm_sees_it)
    names = {intrinsic.name.removeprefix("neon.") for intrinsic in intrinsics_of(found)}
    assert names & {"smull", "sdot", "smmla", "bfdot"} == {"smull", *expected}
    assert ("dotprod" in needed_features(found)) == bool(expected) and {"+crc", "-sha2"} < set(found.features)
    monkeypatch.setattr(cpu, "host_target", lambda: found)
    assert bool(cpu.obstacle(replace(load_target("aarch64-linux-i8mm"), triple=found.triple))) != ("smmla" in expected)
