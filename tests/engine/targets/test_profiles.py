from dataclasses import replace
from pathlib import Path

import llvmlite.binding as llvm
import pytest

from tilewright.errors import UserError
from tilewright.targets.pools import Access, Pool
from tilewright.targets.profiles import load_target, parse_profile, profile_text, save_profile, target_names

FIRST_FORMAT = Path(__file__).with_name("formats") / "profile-1.toml"


@pytest.mark.parametrize("name", target_names())
def test_a_built_in_target_survives_being_saved(name, tmp_path):
    save_profile(load_target(name), tmp_path / "mein Gerät.TOML")
    assert load_target(tmp_path / "mein Gerät.TOML") == load_target(name)


def test_the_host_has_the_vectors_that_its_cpu_reports():
    features, host = llvm.get_host_cpu_features(), load_target("host")
    assert host.vector_bits == (512 if features.get("avx512vl") else 256 if features.get("avx2") else 128)
    assert host.lanes(4) == host.vector_bits // 32
    assert [cache.bytes for cache in host.caches] == sorted(cache.bytes for cache in host.caches)


def test_a_profile_of_the_first_format_still_opens():
    target = load_target(FIRST_FORMAT)
    assert (target.name, target.cpu, target.clock_hz) == ("sensor board", "cortex-m4", 80e6)
    assert target.pools == (
        Pool("ccm", "workspace", 65536, 80e6, 4, 4, 0, 0, (Access("mcu", 4),), True, 8, ".ccmram"),
        Pool("flash", "constant", limit=1 << 20, read_latency_cycles=4),
    )


def test_pools_and_speeds_are_no_part_of_the_instruction_set():
    assert load_target(FIRST_FORMAT).isa == load_target("cortex-m4").isa != load_target("cortex-m55").isa


def test_a_missing_kind_of_pool_is_supplied_without_a_limit():
    target = parse_profile('base = "host"\npools = [{ name = "sram", limit = 100 }]')
    assert [(p.name, p.kind, p.limit) for p in target.complete_pools] == [
        ("sram", "workspace", 100),
        ("constants", "constant", None),
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_saved_on_windows_reads_the_same(encoding, tmp_path):
    (tmp_path / "board.toml").write_text(FIRST_FORMAT.read_text(), encoding, newline="\r\n")
    assert load_target(tmp_path / "board.toml") == load_target(FIRST_FORMAT)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("format = 2", "format is 2"),
        ("base = ", "not valid TOML"),
        ('base = "z80"', "one of host"),
        ("", "'kind' is missing"),
        ('base = "host"\npools = [{ name = "a", limt = 1 }]', r"'pools\[0\].limt'; use limit"),
        ('base = "host"\npools = [{ name = "a", limit = "16K" }]', "must be a number"),
        ('base = "host"\npools = [{ name = "a", limit = -1 }]', "must be positive"),
        ('base = "host"\npools = [{ name = "a", alignment = 24 }]', "power of two"),
        ('base = "host"\npools = [{ name = "a" }, { name = "a" }]', "every other pool"),
        ('base = "host"\npools = [{ name = "a", section = "x\\"); evil" }]', "letters, digits"),
        ('base = "host"\nclock_hz = nan', "must be a number"),
    ],
)
def test_a_faulty_profile_is_refused_with_its_name_and_the_cause(text, words, tmp_path):
    (tmp_path / "board.toml").write_text(text)
    with pytest.raises(UserError, match=f"board.toml.*{words}"):
        load_target(tmp_path / "board.toml")


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(UserError, match="cortex-m55"):
        load_target("cortex-m5")


def test_saving_a_faulty_target_leaves_the_file_as_it_was(tmp_path):
    target, path = load_target("cortex-m4"), tmp_path / "board.toml"
    save_profile(target, path)
    with pytest.raises(UserError, match="power of two"):
        save_profile(replace(target, pools=(Pool("sram", alignment=3),)), path)
    assert path.read_text() == profile_text(target)
