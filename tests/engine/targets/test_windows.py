"""Windows' records of cores and caches, laid out by a C compiler from Windows' own header."""

import pytest

from tilewright.codegen.link import Toolset
from tilewright.targets import load_target, windows
from tilewright.targets.host import portable_triple

HYBRID = """
#include "system.h"
typedef SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX record;
#define RECORD(kind, ...) {.Relationship = kind, .Size = sizeof(record), __VA_ARGS__}
#define CORE(rank, mask, group) \\
    RECORD(RelationProcessorCore, .Processor = {.EfficiencyClass = rank, .GroupMask = {{mask, group}}})
#define CACHE(level, type, bytes, mask) \\
    RECORD(RelationCache, .Cache = {.Level = level, .Type = type, .CacheSize = bytes, .GroupMask = {mask}})
const struct { char start[8]; record records[10]; char end[8]; } hybrid = {"<<<<<<<<", {
    RECORD(RelationProcessorPackage),
    CORE(1, 0x3, 0), CORE(1, 0xC, 0), CORE(0, 0x10, 0), CORE(0, 0x20, 0), CORE(2, 1, 1),
    CACHE(1, CacheData, 49152, 0x3), CACHE(1, CacheInstruction, 32768, 0x3),
    CACHE(2, CacheUnified, 2 << 20, 0x3), CACHE(2, CacheUnified, 4 << 20, 0x30)}, ">>>>>>>>"};
"""


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    (source := tmp_path_factory.mktemp("records") / "hybrid.c").write_text(HYBRID)
    Toolset(load_target("windows-x86-64")).compile(source, compiled := source.with_suffix(".o"))
    return compiled.read_bytes().partition(b"<" * 8)[2].partition(b">" * 8)[0]


@pytest.mark.parametrize(("allowed", "cores"), [(range(6), [[0, 1], [2, 3]]), ([1, 4], [[1]]), ([4, 5], [[4], [5]])])
def test_efficiency_cores_count_only_if_no_others_are_allowed(records, allowed, cores):
    assert windows.fast_cores(records, allowed) == cores


def test_the_caches_are_the_first_cores_for_data(records):
    assert windows.cache_bytes(records) == {1: 49152, 2: 2 << 20}


@pytest.mark.parametrize(
    ("triple", "name"), [("arm64-apple-darwin25.1.0", "macos-arm64"), ("x86_64-pc-windows-msvc", "windows-x86-64")]
)
def test_a_library_for_the_host_needs_no_newer_system_than_the_built_in_target(triple, name):
    assert portable_triple(triple) == load_target(name).triple
