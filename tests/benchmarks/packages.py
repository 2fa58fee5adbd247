"""Gives each kind of package to as much of its own tools as needs no download, and runs its example under QEMU.

python -m tests.benchmarks.packages --tools VENV [--keep DIR]

VENV has platformio, scons, idf-component-manager, kconfiglib and pyyaml. Debian has the rest: arduino-builder,
gcc-arm-none-eabi, gcc-riscv64-unknown-elf, picolibc-riscv64-unknown-elf and QEMU. The boards' platforms are local ones
on those compilers. Zephyr's and ESP-IDF's own CMake is not at hand, so `tests/packages` stands in for it.
"""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

import tilewright
from tests.conftest import SHARED
from tests.engine.importers.tflite.files import run_litert
from tests.packages import HERE, built_with_cmake, call

MODEL = SHARED / "models" / "mlperf_kws_int8.tflite"
ARM = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
ARM_LINKING = [
    "--specs=rdimon.specs",
    "-Wl,--gc-sections,--section-start=.vectors=0,-u,vectors",
    "-xc",
    HERE / "start.c",
    "-xnone",
]
RISCV = ["--specs=picolibc.specs", "-misa-spec=2.2", "-march=rv32imc", "-mabi=ilp32"]
RISCV_LINKING = ["--oslib=semihost", "--crt0=semihost", "-Wl,--defsym=__flash=0x80000000,--defsym=__ram=0x80200000"]
RISCV_LINKING += ["-Wl,--defsym=__flash_size=0x200000,--defsym=__ram_size=0x200000"]

ARDUINO_PLATFORM = """name=Local
version=1.0.0
flags=-c -Os -ffunction-sections -Wall -Wextra {arm} {{includes}} "{{source_file}}"
recipe.c.o.pattern=arm-none-eabi-gcc {{flags}} -o "{{object_file}}"
recipe.cpp.o.pattern=arm-none-eabi-g++ -std=gnu++11 -fno-exceptions {{flags}} -o "{{object_file}}"
recipe.preproc.macros=arm-none-eabi-g++ -xc++ -E -CC {{flags}} -o "{{preprocessed_file_path}}"
recipe.ar.pattern=arm-none-eabi-ar rcs "{{archive_file_path}}" "{{object_file}}"
recipe.c.combine.pattern=arm-none-eabi-gcc {arm} {linking} {{object_files}} {precompiled} "{{archive_file_path}}" -lm \
-o "{{build.path}}/app"
tools.ctags.pattern=arduino-ctags -u --language-force=c++ -f - --c++-kinds=svpf --fields=KSTtzns --line-directives \
"{{source_file}}"
"""
PLATFORMIO_BUILDER = """
env = DefaultEnvironment()
env.Replace(CC="arm-none-eabi-gcc", CXX="arm-none-eabi-g++", LINK="arm-none-eabi-gcc", PROGNAME="app", PROGSUFFIX="")
env.Append(CCFLAGS=["-Os", "-fno-exceptions", *{arm}], LINKFLAGS=[*{arm}, *{linking}], CPPPATH=[{core}], LIBS=["m"])
env.BuildSources("$BUILD_DIR/core", {core})
Default(env.BuildProgram())
"""
KCONFIG_CHECK = """
import kconfiglib, sys, yaml
package, sample = sys.argv[1:]
module = yaml.safe_load(open(f"{package}/zephyr/module.yml"))
assert yaml.safe_load(open(f"{sample}/sample.yaml"))["tests"]
known = ["ARM", "FPU", "FP_HARDABI", "REQUIRES_FULL_LIBC"]
with open("Kconfig", "w") as top:
    top.writelines(f'config {name}\\n bool "{name}"\\n default {"ny"[name == "ARM"]}\\n' for name in known)
    top.write(f'config MAIN_STACK_SIZE\\n int "stack"\\nsource "{package}/{module["build"]["kconfig"]}"\\n')
tree = kconfiglib.Kconfig()
tree.warn_assign_undef = True
tree.load_config(f"{sample}/prj.conf")
assert tree.syms["TILEWRIGHT_KWS"].str_value == "y" and not tree.warnings
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text if isinstance(text, str) else json.dumps(text))


def words(items):
    return " ".join(map(str, items))


def arduino(package, folder, _tools):
    """Debian's builder is older than precompiled libraries, so it is told the folder that a newer one would find."""
    found = package / "src/cortex-m4/fpv4-sp-d16-hard"
    precompiled = f"-L{found} -ltilewright_kws" * found.is_dir()
    platform = ARDUINO_PLATFORM.format(arm=words(ARM), linking=words(ARM_LINKING), precompiled=precompiled)
    boards = "m4.name=M4\nm4.build.mcu=cortex-m4\nm4.build.core=arduino\nm4.build.board=M4\n"
    write(home := folder / "hardware/local/arm", {"platform.txt": platform, "boards.txt": boards})
    shutil.copytree(HERE / "arduino", home / "cores/arduino")
    (folder / "build").mkdir()
    places = ["-hardware", folder / "hardware", "-tools", folder / "build", "-libraries", package.parent]
    sketch = package / "examples/RunModel/RunModel.ino"
    call("arduino-builder", "-compile", *places, "-fqbn", "local:arm:m4", "-build-path", folder / "build", sketch)
    return folder / "build/app"


def platformio(package, folder, tools):
    """Its own copy of SCons would come from its registry, so the one that is installed takes that place."""
    wanted = "from platformio.dependencies import *; print(get_core_dependencies()['tool-scons'])"
    scons = {"name": "tool-scons", "version": call(tools / "python", "-c", wanted).strip("~\n")}
    spec = {"owner": "platformio", "id": 1, "name": "tool-scons", "requirements": None, "uri": None}
    builder = PLATFORMIO_BUILDER.format(arm=ARM, linking=list(map(str, ARM_LINKING)), core=repr(str(HERE / "arduino")))
    example = package / "examples/run_model"
    lines = (example / "platformio.ini").read_text().splitlines()
    own = [line for line in lines if not line.startswith(("platform ", "board ", "framework "))]
    files = {
        "core/packages/tool-scons/package.json": scons,
        "core/packages/tool-scons/.piopm": scons | {"type": "tool", "spec": spec},
        "core/packages/tool-scons/scons.py": "import SCons.Script\nSCons.Script.main()\n",
        "platform/platform.json": {"name": "local", "title": "Local", "version": "1.0.0"},
        "platform/builder/main.py": builder,
        example / "platformio.ini": "\n".join([*own, f"platform = symlink://{folder / 'platform'}"]),
    }
    write(folder, files)
    quiet = {"PLATFORMIO_SETTING_ENABLE_TELEMETRY": "no", "PLATFORMIO_DISABLE_UPGRADE_CHECK": "true"}
    environment = os.environ | quiet | {"PLATFORMIO_CORE_DIR": str(folder / "core")}
    call(tools / "pio", "pkg", "pack", package, "-o", folder, env=environment)  # which checks library.json
    call(tools / "pio", "run", "-d", example, env=environment)
    return example / ".pio/build/example/app"


def zephyr(package, folder, tools):
    call(tools / "python", "-c", KCONFIG_CHECK, package, package / "samples/run_model", cwd=folder)
    return built_with_cmake(package, folder / "build", "arm-none-eabi-gcc", ARM, ARM_LINKING)


def esp_idf(package, folder, tools):
    """Packing checks the manifest, and asks no registry."""
    packing = ["--name", "kws", "--project-dir", package, "--dest-dir", folder / "packed"]
    call(tools / "compote", "component", "pack", *packing, env=os.environ | {"IDF_TOOLS_PATH": str(folder)})
    return built_with_cmake(package, folder / "build", "riscv64-unknown-elf-gcc", RISCV, RISCV_LINKING)


BUILDS = {"arduino": arduino, "platformio": platformio, "zephyr": zephyr, "esp-idf": esp_idf}


def check(kind, target, folder, tools):
    with tilewright.load(MODEL, target=target, db=folder / "records.db") as model:
        manifest = model.export(package := folder / "libraries/kws", "kws", package=kind)
    machine = ["riscv32", "-M", "virt", "-bios", "none"] if kind == "esp-idf" else ["arm", "-M", "mps2-an386"]
    console = ["-chardev", "stdio,id=out", "-semihosting-config", "enable=on,chardev=out"]
    options = ["-nodefaults", "-display", "none", *console, "-kernel", BUILDS[kind](package, folder, tools)]
    said = call(f"qemu-system-{machine[0]}", *machine[1:], *options, input="").strip()
    (tensor,) = manifest["models"][0]["inputs"]
    zero = np.full(tensor["shape"], tensor["quantization"]["zero_point"], np.int8)
    ((expected,),) = run_litert(MODEL.read_bytes(), [[zero]])
    assert said.split(", microseconds")[0] == f"kws: status 0, largest output at {expected.argmax()}", said
    return said


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tools", type=Path, required=True)
    parser.add_argument("--packages", nargs="+", choices=BUILDS, default=BUILDS)
    parser.add_argument("--keep", type=Path, help="a new folder, which keeps the packages and the builds")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for kind in options.packages:
            for target in ("rv32imc" if kind == "esp-idf" else "cortex-m4", "portable-c"):
                (folder := (options.keep or Path(temporary)).resolve() / f"{kind}-{target}").mkdir(parents=True)
                print(f"{kind}, {target}: {check(kind, target, folder, options.tools.absolute() / 'bin')}", flush=True)


if __name__ == "__main__":
    main()
