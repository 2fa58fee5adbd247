"""Builds a package's example against stand-ins for its platform, which know only what the example calls."""

import os
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
WARNINGS = ["-Wall", "-Wextra", "-Werror"]


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, f"{command[0]} failed: {done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


def built_with_cmake(package, build, compiler="cc", flags=(), linking=()):
    """Of Zephyr or ESP-IDF. Returns the program."""
    (example,) = package.glob("*/run_model")
    settings = {
        "CMAKE_SYSTEM_NAME": "Generic",
        "CMAKE_C_COMPILER": compiler,
        "CMAKE_C_FLAGS": " ".join([*flags, *WARNINGS]),
        "CMAKE_EXE_LINKER_FLAGS": " ".join(map(str, linking)),
        "CMAKE_C_STANDARD_LIBRARIES": "-lm",
        **{f"CMAKE_{language}_COMPILER_FORCED": "yes" for language in ("C", "CXX")},
    }
    homes = {"ZEPHYR_BASE": str(HERE / "zephyr"), "IDF_PATH": str(HERE / "idf")}
    call("cmake", "-S", example, "-B", build, *(f"-D{k}={v}" for k, v in settings.items()), env=os.environ | homes)
    call("cmake", "--build", build)
    return build / "app"
