"""The RAM and flash that an export states, beside what GCC's linker places and the stack that a run touches."""

import shutil

import numpy as np
import pytest

import tilewright
from tests.engine.back_ends.small_cores.layers import Network
from tests.engine.importers.tflite.files import run_litert
from tests.firmware import CORES, run_firmware
from tilewright.build.firmware import linked_alone
from tilewright.build.stack import deepest_stack
from tilewright.codegen.link import Toolset
from tilewright.targets import load_target

pytestmark = pytest.mark.skipif(not shutil.which("arm-none-eabi-gcc"), reason="arm-none-eabi-gcc is not installed")

NETWORK = Network((1, 16, 16, 4)).conv(4, (1, 1)).pool("MAX", (2, 2))
INPUT_BYTES = 16 * 16 * 4


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return NETWORK.save(tmp_path_factory.mktemp("network"))


def exported(path, folder, profile, pins=()):
    (folder / "board.toml").write_text(profile)
    with tilewright.load(path, target=folder / "board.toml") as model:
        for group in pins:
            model.pin(group, "ram")
        return model.export(folder / "package", "model")


@pytest.mark.parametrize(("base", "internal"), [("cortex-m4", "true"), ("portable-c", "false")])
def test_a_camera_writes_into_the_pool(path, base, internal, tmp_path):
    profile = f'base = "{base}"\npools = [{{name = "ram", internal = {internal}}}]'
    manifest, runs = exported(path, tmp_path, profile, ["inputs", "outputs"]), [[NETWORK.input(n)] for n in range(2)]
    result = run_firmware(base, tmp_path / "package", runs, tmp_path)
    np.testing.assert_equal(result.outputs, run_litert(path.read_bytes(), runs))
    assert manifest["footprint"]["ram"]["parts"].keys() == {"workspace", "stack"} and not result.input_bytes
    assert manifest["footprint"]["ram"]["parts"]["workspace"] < 2 * INPUT_BYTES
    assert manifest["footprint"]["ram"]["is_estimate"] or result.errors == pytest.approx([0, 0], abs=0.02)


def test_the_routines_for_floats_in_software_are_counted(tmp_path):
    network = Network((1, 8), "float32").dense(2)
    exported(network.save(tmp_path), tmp_path, 'base = "cortex-m3"')
    result = run_firmware("cortex-m3", tmp_path / "package", [[network.input()]], tmp_path)
    assert b"__aeabi_fmul" in (tmp_path / "package/libmodel.a").read_bytes()
    assert result.errors[1] == pytest.approx(0, abs=0.02)
    assert 0 <= result.stated["ram"]["parts"]["stack"] - result.stack_bytes <= 64


def test_c_is_exported_for_a_profile_with_no_toolchain(path, tmp_path):
    flash = exported(path, tmp_path, 'base = "portable-c"\ntoolchain = {}')["footprint"]["flash"]
    assert flash["is_estimate"] and flash["parts"].keys() == {"weights"}


def test_the_verdict_rests_on_the_whole(path, tmp_path):
    free = exported(path, tmp_path, 'base = "cortex-m4"')["footprint"]
    ram, flash = free["ram"], free["flash"]
    pools = f'[{{name = "ram", limit = {ram["bytes"] - 1}}}, {{name = "rom", kind = "constant", limit = 100000}}]'
    tight = exported(path, tmp_path, f'base = "cortex-m4"\npools = {pools}')["footprint"]
    assert (tight["fits"], tight["ram"]["fit"], tight["flash"]["fit"]) == (False, "tight", "fits")
    assert "Does not fit: the pools do, but" in (tmp_path / "package" / "report.md").read_text()
    limits = f'base = "cortex-m4"\nram_bytes = {ram["bytes"] + 1024}\nflash_bytes = '
    assert exported(path, tmp_path, f"{limits}{flash['bytes']}")["footprint"]["fits"]
    with pytest.raises(tilewright.UserError, match=r"Flash is 1 bytes short: .*code"):
        exported(path, tmp_path, f"{limits}{flash['bytes'] - 1}")


def test_the_report_tells_what_a_slow_pool_adds(path, tmp_path):
    manifest = exported(path, tmp_path, 'base = "cortex-m4"\npools = [{name = "far", read_latency_cycles = 9}]')
    assert manifest["delay_seconds"] >= 9 * INPUT_BYTES / 4 / load_target("cortex-m4").clock_hz
    assert (
        f"Add about {manifest['delay_seconds'] * 1e3:.4g} ms of stalls" in (tmp_path / "package/report.md").read_text()
    )


FRAMES = """
#define FRAME(name, size, alignment, then) __attribute__((noinline)) int name(int n) { \\
    _Alignas(alignment) volatile char own[size]; own[n] = 1; return then + own[0]; }
FRAME(leaf, 40, 1, 0) FRAME(aligned, 24, 64, leaf(n)) FRAME(large, 700, 1, aligned(n)) FRAME(huge, 3000, 1, large(n))
int (*volatile pointer)(int) = huge;
FRAME(entry, 8, 1, pointer(n) + leaf(n))
"""


@pytest.mark.parametrize("name", ["cortex-m0plus", "cortex-m4", "rv32imac"])
def test_frames_are_read_as_the_compiler_counts_them(name, tmp_path):
    target, cc = load_target(name), CORES[name].compiler.split()[0]
    tools = Toolset(target, None if cc == "zig" else cc)
    (tmp_path / "frames.c").write_text(FRAMES)
    tools.compile(tmp_path / "frames.c", tmp_path / "frames.o", ["-fstack-usage"])
    found = deepest_stack(linked_alone(tmp_path / "frames.o", ["entry"], tools), ["entry"], target)
    (listing,) = tmp_path.rglob("*.su")
    counted = sum(int(line.split("\t")[1]) for line in listing.read_text().splitlines())
    assert counted <= found <= counted + 64
