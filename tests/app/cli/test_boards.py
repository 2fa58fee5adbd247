"""From an unported board to a tuned library, as docs/boards.md tells it."""

import json
import re
import struct

import numpy as np
import pytest

from tests.engine.devices.boards.kit import PluggedBoard, needs
from tests.processes import ROOT
from tests.small_models import assert_is_dense_of, dense_input, write_dense

# QEMU has no DWT, but with `-icount shift=0` its TIM2 counts instructions.
EMULATOR = ["qemu-system-arm", "-machine", "netduinoplus2", "-icount", "shift=0"]
COUNTER = '#include "timer.h"\nuint32_t tw_port_counter(void) { return TW_REGISTER(TIM2_COUNT); }\n'


@pytest.fixture
def sensor(tmp_path):
    """The board's file, beside its port."""
    page, folder = (ROOT / "docs" / "boards.md").read_text("utf-8"), tmp_path / "my böard"
    folder.mkdir()
    for name, language in (("port.c", "c"), ("sensor.toml", "toml")):
        (folder / name).write_text(re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1])
    return folder / "sensor.toml"


def extend(path, text):
    path.write_text(path.read_text() + text)


@needs("qemu-system-arm", "arm-none-eabi-gcc")
def test_the_docs_port_is_built_added_tuned_and_run(tilewright, sensor, tmp_path):
    pytest.importorskip("serial")
    pytest.importorskip("termios")
    (sensor.parent / "include").mkdir()
    (sensor.parent / "include" / "timer.h").write_text("#define TIM2_COUNT 0x40000024")
    extend(sensor.with_name("port.c"), COUNTER)
    extend(sensor, 'unit = "instructions"\nflags = ["-Iinclude"]\n')
    firmware, model = tmp_path / "monitor.bin", write_dense(tmp_path / "model.onnx", 2)
    # On a busy machine QEMU passes on a byte in each time slice, so the host must expect a slow line.
    said = tilewright("firmware", sensor, "--baud", 1200, "--output", firmware, "--cc", "arm-none-eabi-gcc").stdout
    assert "serial:PORT@1200 --target cortex-m4" in said
    with PluggedBoard(EMULATOR, firmware, tmp_path / "ttyACM0") as board:
        name = f"{board.name}@1200"
        assert re.search(r"sensor, a cortex-m4.*\n.*right result", tilewright("devices", "add", name).stdout)
        machine = ["--target", "cortex-m4", "--device", name]
        tuned = tilewright.json("tune", model, *machine, "--budget", 1, "--export", tmp_path / "out")
        np.savez(tmp_path / "in.npz", dense_input(2))
        tilewright("run", model, *machine, "--inputs", tmp_path / "in.npz", "--outputs", tmp_path / "out.npz")
        timed = tilewright.json("bench", model, *machine)
        assert tilewright.json("selftest", tmp_path / "out", "--device", name)["output"] == "passed"
        assert "leave out --against" in tilewright.refusal("bench", model, *machine, "--against", "onnxruntime")
    assert (tuned["device"], list(tuned["statuses"])) == ("sensor (cortex-m4, instructions)", ["ok"])
    assert json.loads((tmp_path / "out" / "manifest.json").read_text())["library"] == "libmodel.a"
    assert_is_dense_of(np.load(tmp_path / "out.npz")["y"], dense_input(2))
    assert timed["unit"] == "instructions"
    assert timed["timings"]["tilewright"]["median"] == pytest.approx(tuned["models"][0]["latency"], rel=0.1)

    assert "No such file" in tilewright.refusal("devices", "test", name)
    assert [device["state"] for device in tilewright.json("devices") if device["name"] == name] == ["failed"]
    assert re.search("right result.*No such file", tilewright("devices", "log", name).stdout, re.DOTALL)
    tilewright("devices", "forget", name)
    assert name not in [device["name"] for device in tilewright.json("devices")]


def test_a_flash_image_starts_with_the_stack_and_the_entry(tilewright, tmp_path):
    tilewright("firmware", "nucleo-f446re", "-o", tmp_path / "monitor.BIN")
    image = (tmp_path / "monitor.BIN").read_bytes()
    stack, entry = struct.unpack_from("<II", image)
    assert stack == 0x2001_C000 + 4096  # In SRAM2, since kernels have SRAM1.
    assert entry & 1 and 0x0800_0000 < entry < 0x0800_0000 + len(image) < 0x0800_0000 + 8192


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("format = 1", "format = 2", "update Tilewright"),
        ("format = 1", "[", "not valid TOML"),
        ("format = 1", "boud = 9600", "unknown key 'boud'; use baud"),
        ("format = 1", "stack_bytes = 100", "multiple of 16"),
        ("ram = ", "arena = ", "'ram' is missing"),
        ("port.c", "other.c", "other.c' does not exist"),
        ('"port.c"', "", "tw_port_init"),
        ("cortex-m4", "x86-64-v3", "the monitor runs on Cortex-M and RV32"),
        ("bytes = 0x20000 ", "bytes = 0x800 ", "will not fit in region 'RAM'"),
    ],
)
def test_a_faulty_board_is_refused_and_nothing_is_written(tilewright, sensor, tmp_path, old, new, words):
    sensor.write_text(sensor.read_text().replace(old, new))
    assert words in " ".join(tilewright.refusal("firmware", sensor, "-o", tmp_path / "monitor.elf").split())
    assert not (tmp_path / "monitor.elf").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nucleo", "-o", "m.bin"], "nucleo-f446re"),
        (["nucleo-f446re", "-o", "m.hex"], "end it in .elf"),
        (["nucleo-f446re", "-o", "m.bin", "--baud", 3_000_000], "cannot make this baud rate"),
    ],
)
def test_a_faulty_request_for_firmware_is_refused(tilewright, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    assert words in " ".join(tilewright.refusal("firmware", *arguments).split())
