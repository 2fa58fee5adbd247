"""Building and running C programs as a user of an export would."""

import shutil
import subprocess
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def attempt(program, *arguments, **options):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    return subprocess.run([program, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)


def run(program, *arguments, **options):
    """Its output, if it succeeds."""
    result = attempt(program, *arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(source, output, *libraries, flags=(), compiler="cc"):
    """A program that is linked with these files of packages."""
    paths = [flag for library in libraries for flag in ("-I", library.parent, f"-Wl,-rpath,{library.parent}")]
    run(compiler, *STRICT, *flags, source, *libraries, *paths, "-pthread", "-lm", "-o", output)
    return output
