"""Libraries for macOS cannot be run here, so they are read as its loader reads them. See <mach-o/loader.h>."""

import hashlib
import re
import struct

import pytest

from tests.engine.build.models import compiled, export_compiled, floats, parallel, perceptron
from tilewright.codegen.link import Toolset
from tilewright.targets import load_target

SEGMENT, SYMBOLS, NEEDS, INSTALL_NAME, SIGNATURE, BUILD_VERSION = 0x19, 0x2, 0xC, 0xD, 0x1D, 0x32
MACOS_11 = (1, 11 << 16)
GRAPH = perceptron("wide", (37, 301, 11))[0]


class MachO:
    def __init__(self, data):
        self.data, self.end_of_commands, self._commands = data, 32, []
        magic, self.cpu, _, _, count = struct.unpack_from("<5I", data)
        assert magic == 0xFEEDFACF
        for _ in range(count):
            kind, size = struct.unpack_from("<2I", data, self.end_of_commands)
            self._commands.append((kind, data[self.end_of_commands + 8 : self.end_of_commands + size]))
            self.end_of_commands += size

    def each(self, kind):
        return [body for own, body in self._commands if own == kind]

    def names(self, kind):
        return [body[16:].rstrip(b"\0").decode() for body in self.each(kind)]

    def least_systems(self):
        return [struct.unpack_from("<2I", body) for body in self.each(BUILD_VERSION)]

    def exported(self):
        start, count, texts, _ = struct.unpack("<4I", *self.each(SYMBOLS))
        symbols = struct.iter_unpack("<IB11x", self.data[start : start + 16 * count])
        return {self.data[texts + at :].partition(b"\0")[0].decode() for at, kind in symbols if kind == 0x0F}


@pytest.fixture(scope="module", params=["macos-arm64", "macos-x86-64"])
def exported(request, tmp_path_factory):
    target, folder = load_target(request.param), tmp_path_factory.mktemp("mac")
    export_compiled([compiled(GRAPH, target, schedule=parallel)], target, 2, folder, "net")
    return target, folder, MachO((folder / "libnet.dylib").read_bytes())


def test_it_needs_only_the_system_library_of_macos_11(exported):
    target, folder, dylib = exported
    assert dylib.cpu == {"aarch64": 0x100000C, "x86_64": 0x1000007}[target.architecture]
    assert dylib.names(INSTALL_NAME) == ["@rpath/libnet.dylib"]
    assert dylib.names(NEEDS) == ["/usr/lib/libSystem.B.dylib"]
    archive, magic = (folder / "libnet.a").read_bytes(), dylib.data[:8]
    members = [MachO(magic + rest) for rest in archive.split(magic)[1:]]
    assert len(members) > 5 and {x for file in (dylib, *members) for x in file.least_systems()} == {MACOS_11}


def test_it_exports_the_functions_of_its_header_and_no_kernel(exported):
    declared = re.findall(r"(?m)^\w[\w *]*\b((?:net|wide)_\w+)\([^{};]*\);", (exported[1] / "net.h").read_text())
    wanted = {f"_{name}" for name in declared}
    assert "_wide_run" in wanted
    assert exported[2].exported() - {"___dso_handle", "__mh_dylib_header"} == wanted


def test_its_weights_are_whole_aligned_and_read_only(exported):
    dylib = exported[2]
    (text,) = (struct.unpack_from("<16x4Q2I", body) for body in dylib.each(SEGMENT) if body.startswith(b"__TEXT\0"))
    for weights in (floats(301, 37), floats(11, 301, seed=1)):
        assert (start := dylib.data.index(weights.tobytes())) % 64 == 0
        assert start + weights.nbytes <= text[3] and text[5] == 0b101


def test_it_is_signed_for_apple_silicon_and_has_room_for_an_apps_signature(exported):
    target, _, dylib = exported
    assert not any(dylib.data[dylib.end_of_commands :][:1024])
    if target.architecture == "aarch64":
        start, _ = struct.unpack("<2I", *dylib.each(SIGNATURE))
        directory = dylib.data[start + struct.unpack_from(">I", dylib.data, start + 16)[0] :]
        magic, hashes, pages, signed, page_bits = struct.unpack_from(">I12xI8x2I3xB", directory)
        assert (magic, signed, pages) == (0xFADE0C02, start, -(-start >> page_bits))
        found = (hashlib.sha256(dylib.data[n << page_bits : min(n + 1 << page_bits, start)]) for n in range(pages))
        assert directory[hashes:][: 32 * pages] == b"".join(page.digest() for page in found)


@pytest.mark.parametrize("library", ["libnet.dylib", "libnet.a"])
def test_the_self_test_links_with_either_library(exported, library, tmp_path):
    target, folder, _ = exported
    Toolset(target).compile(folder / "selftest.c", tmp_path / "test.o")
    Toolset(target).program([tmp_path / "test.o", folder / library], tmp_path / "test")
    assert ("@rpath/libnet.dylib" in MachO((tmp_path / "test").read_bytes()).names(NEEDS)) == (library != "libnet.a")
