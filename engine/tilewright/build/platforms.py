"""The files that make an export a package of Arduino, PlatformIO, Zephyr or ESP-IDF, each with an example."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilewright.build.c_text import comment, rendered
from tilewright.build.header import elements_macro, pool_macro, tensor_macro
from tilewright.build.manifest import Manifest, file_names
from tilewright.build.samples import declarations
from tilewright.errors import UserError
from tilewright.targets import Target, rounded_up

Files = dict[str, str]
"""The template of each, by its path. `_LIBRARY` and `_HEADER` stand for copies of the export's own."""

_LIBRARY, _HEADER = "library", "header"
_C_FLAGS = ("-O2", "-fno-strict-aliasing", "-Wno-type-limits")
"""The test of an index that is a byte may be always true, and ESP-IDF can make errors of such warnings."""
_STACK_FOR_PRINTING = 2048

_ESP_CHIPS = ("esp32c2", "esp32c3")
_ESP_CHIPS_WITH_ATOMICS = ("esp32c5", "esp32c6", "esp32c61", "esp32h2")
_OTHER_ARDUINO_CORES = {
    ("cortex-m0plus", False): ("cortex-m0",),
    ("cortex-m4", False): ("cortex-m7", "cortex-m33"),
    ("cortex-m4", True): ("mk64fx512", "mk66fx1m0"),
    ("cortex-m7", True): ("imxrt1062",),
}
"""By core, and by whether floats are passed in the FPU's registers. Teensy's boards name their chips."""
_BOARDS = {
    ("cortex-m0plus", False): ("raspberrypi", "pico"),
    ("cortex-m3", False): ("ststm32", "nucleo_f207zg"),
    ("cortex-m4", False): ("nordicnrf52", "nano33ble"),
    ("cortex-m4", True): ("ststm32", "nucleo_f446re"),
    ("cortex-m7", True): ("teensy", "teensy41"),
    ("cortex-m33", True): ("ststm32", "nucleo_u575zi_q"),
}
"""For PlatformIO's example."""


def _arduino(name: str, target: Target) -> Files:
    """Arduino looks in src/MCU/FPU-ABI, and then in src/MCU."""
    flags = dict(flag.split("=", 1) for flag in target.toolchain.cc_flags if "=" in flag)
    floats = [f"{target.cpu}/{flags['-mfpu']}-{flags['-mfloat-abi']}"] if {"-mfpu", "-mfloat-abi"} <= {*flags} else []
    folders = _esp_chips(target) or [target.cpu, *floats, *_OTHER_ARDUINO_CORES.get(_core(target), ())]
    # Its -l flag must not find the C library's libm.a or libc.a.
    libraries = {f"src/{comment(folder)}/libtilewright_{name}.a": _LIBRARY for folder in folders}
    return {
        "library.properties": "library.properties",
        f"src/{file_names(name, target)['header']}": _HEADER,
        **({f"src/lib{name}.c": _LIBRARY} if target.source else libraries),
        "examples/RunModel/RunModel.ino": "sketch.ino",
    }


def _platformio(name: str, target: Target) -> Files:
    return {
        "library.json": "library.json",
        f"src/{file_names(name, target)['header']}": _HEADER,
        f"src/lib{name}.c" if target.source else f"src/libtilewright_{name}.a": _LIBRARY,
        "examples/run_model/platformio.ini": "platformio.ini",
        "examples/run_model/src/main.cpp": "sketch.ino",
    }


def _zephyr(_name: str, _target: Target) -> Files:
    return {
        "zephyr/module.yml": "module.yml",
        "zephyr/Kconfig": "Kconfig",
        "zephyr/CMakeLists.txt": "zephyr.cmake",
        "samples/run_model/CMakeLists.txt": "zephyr_sample.cmake",
        "samples/run_model/prj.conf": "prj.conf",
        "samples/run_model/sample.yaml": "sample.yaml",
        "samples/run_model/src/main.c": "main.c",
    }


def _esp_idf(_name: str, target: Target) -> Files:
    if not target.source and target.architecture != "riscv32":
        raise UserError(
            f"no chip of ESP-IDF runs code for '{target.name}'; take the target rv32imc for an ESP32-C3, rv32imac for "
            "a C6 or an H2, or portable-c for any of them"
        )
    return {
        "idf_component.yml": "idf_component.yml",
        "CMakeLists.txt": "idf.cmake",
        "examples/run_model/CMakeLists.txt": "idf_example.cmake",
        "examples/run_model/main/CMakeLists.txt": "idf_main.cmake",
        "examples/run_model/main/main.c": "main.c",
    }


PLATFORMS: dict[str, tuple[str, Callable[[str, Target], Files]]] = {
    "arduino": ("Arduino", _arduino),
    "platformio": ("PlatformIO", _platformio),
    "zephyr": ("Zephyr", _zephyr),
    "esp-idf": ("ESP-IDF", _esp_idf),
}
"""Each with its title."""


def platform_named(text: str) -> str:
    if (name := str(text).strip().lower()) not in PLATFORMS:
        raise ValueError(f"'{text}' is not a kind of package; give {', '.join(PLATFORMS)}")
    return name


def platform_files(platform: str | None, name: str, target: Target) -> Files:
    if platform is None:
        return {}
    try:
        title, files = PLATFORMS[platform_named(platform)]
    except ValueError as error:
        raise UserError(str(error)) from error
    if not target.backend.scarce_memory or target.system != "none":
        raise UserError(
            f"a package for {title} is for a microcontroller, which target '{target.name}' is not; take one such as "
            "cortex-m4, rv32imc or portable-c"
        )
    return files(name, target)


def write_platform(platform: str | None, manifest: Manifest, target: Target, folder: Path) -> list[str]:
    """Into a folder that holds the rest of the export. Returns the paths."""
    files = platform_files(platform, manifest["name"], target)
    values = _values(platform_named(platform), manifest, target, folder) if platform else {}
    for path, template in files.items():
        is_copy = template in (_LIBRARY, _HEADER)
        text = "" if is_copy else rendered(f"packages/{template}", **values).rstrip() + "\n"
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes((folder / manifest[template]).read_bytes() if is_copy else text.encode())
    return list(files)


def _core(target: Target) -> tuple[str, bool]:
    return target.cpu, target.triple.endswith("hf")


def _esp_chips(target: Target) -> list[str]:
    if target.source or target.architecture != "riscv32" or target.has_fpu:
        return []
    return [*_ESP_CHIPS * (not target.has("a")), *_ESP_CHIPS_WITH_ATOMICS]


def _values(platform: str, manifest: Manifest, target: Target, folder: Path) -> dict[str, object]:
    name, models, chips = manifest["name"], manifest["models"], _esp_chips(target)
    cpu = "any core of 32 bits" if target.source else comment(target.cpu)
    other = "esp32dev" if target.source else "esp32-c3-devkitm-1" if "esp32c3" in chips else "esp32-c6-devkitc-1"
    board = _BOARDS.get(_core(target), ("espressif32", other) if target.source or chips else ("PLATFORM", "BOARD"))
    build = {"flags": _C_FLAGS, "unflags": "-Os"} if target.source else {"flags": ["-Lsrc", f"-ltilewright_{name}"]}
    stack = manifest["footprint"]["ram"]["parts"].get("stack", 0) * (1 + target.source)
    return {
        **{key: manifest[key] for key in ("name", "header", "library")},
        "NAME": name.upper(),
        "title": name.strip("_") if name.strip("_")[:1].isalpha() else f"model{name.rstrip('_')}",
        "description": f"A neural network, compiled by Tilewright for {cpu}.",
        "cpu": cpu,
        "is_precompiled": str(not target.source).lower(),
        "c_flags": " ".join(_C_FLAGS),
        "cmake": (folder / "CMakeLists.txt").read_text("utf-8"),
        "example": _pools(manifest) + "".join(f"\n{_model(manifest, model)}" for model in models),
        "calls": "\n".join(f'    tw_show("{model["name"]}", tw_try_{model["name"]});' for model in models),
        "main": "void app_main(void)" if platform == "esp-idf" else "int main(void)",
        "platform": board[0],
        "board": board[1],
        "platformio_build": json.dumps(build),
        "zephyr_needs": "!BIG_ENDIAN" if target.source else "RISCV && !64BIT" if "riscv" in target.triple else "ARM",
        "zephyr_floats": "CONFIG_FPU=y\nCONFIG_FP_HARDABI=y" * _core(target)[1],
        "stack_bytes": rounded_up(stack + _STACK_FOR_PRINTING, 512),
        "idf_targets": f"targets: {json.dumps(chips)}" * bool(chips),
    }


def _pools(manifest: Manifest) -> str:
    """For C and C++ alike."""
    macros = {pool["member"]: (pool_macro(manifest, pool), pool["bytes"]) for pool in manifest["pools"]}
    return "".join(
        f"static unsigned char pool_{member}[{f'{macro}_BYTES' if size else 1}] "
        f"__attribute__((aligned({macro}_ALIGNMENT)));\n"
        for member, (macro, size) in macros.items()
    )


def _model(manifest: Manifest, model: dict[str, Any]) -> str:
    fills, search = [], ""
    for tensor in (tensor for tensor in model["inputs"] if math.prod(tensor["shape"])):
        stem, is_quantized = tensor_macro(model, "inputs", tensor), "quantization" in tensor
        fills += [f"    /* stored = round(real / {stem}_SCALE) + {stem}_ZERO_POINT */"] * is_quantized
        zero = f"{stem}_ZERO_POINT" if is_quantized else 0
        fills.append(f"    for (size_t n = 0; n < {stem}_ELEMENTS; n++) in_{tensor['member']}[n] = {zero};")
    for tensor in (tensor for tensor in model["outputs"][:1] if math.prod(tensor["shape"])):
        out, count = f"out_{tensor['member']}", elements_macro(model, "outputs", tensor)
        search = f"    for (size_t n = 1; n < {count}; n++)\n        if ({out}[n] > {out}[*largest]) *largest = n;\n"
    return rendered("packages/model.c", fills="\n".join(fills), search=search, **declarations(manifest, model))
