"""The C runtime by itself: the registry and the thread pool."""

import platform

import pytest

from tests.engine.build.tools import PROGRAMS, STRICT, build, run
from tilewright.build.entry import registry
from tilewright.codegen.link import RUNTIME

POOL = ["-O1", "-I", RUNTIME, RUNTIME / "threads.c"]


def test_the_registry_keeps_its_promises_within_its_buffers(tmp_path):
    flags = ["-std=c99", "-fsanitize=address,undefined", "-fno-sanitize-recover", "-I", RUNTIME]
    run(build(PROGRAMS / "registry.c", tmp_path / "registry", flags=flags))


def test_the_registry_is_freestanding_c99_and_a_long_constant_one_is_read_only(tmp_path):
    names = registry([f"{n}f" for n in range(150)])["names"]
    (tmp_path / "table.c").write_text(f"""
        #include "registry.h"
        static int32_t f(void *const *args, int32_t count) {{ return args ? 0 : count; }}
        static const tw_function functions[300] = {{[299] = f}};
        static const tw_registry table = {{{names}, functions}};
        int main(void) {{ return tw_registry_call(&table, "149f.reset", 0, 42) - 42; }}
    """)
    flags = [*STRICT, "-std=c99", "-ffreestanding", "-fno-pie", "-fno-stack-protector", "-I", RUNTIME]
    run("cc", *flags, "-c", "table.c", cwd=tmp_path)
    assert set(run("nm", "table.o", cwd=tmp_path).split()[1::3]) <= set("TtRr")
    run(build(tmp_path / "table.o", tmp_path / "table", flags=["-no-pie"]))


def test_the_thread_pool_balances_sleeps_wakes_and_survives_a_fork(tmp_path):
    run(build(PROGRAMS / "thread_pool.c", tmp_path / "pool", flags=POOL), "fork")


def test_the_thread_pool_has_no_data_race(tmp_path):
    program = build(PROGRAMS / "thread_pool.c", tmp_path / "pool", flags=[*POOL, "-fsanitize=thread", "-Wno-tsan"])
    run("setarch", "--addr-no-randomize", program)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the CPU lacks x86 instructions")
def test_a_version_whose_tiles_linux_refuses_gives_way_to_the_next(tmp_path):
    run("cc", "-Dsyscall=asked", "-c", RUNTIME / "host.c", cwd=tmp_path)
    flags = [
        "-I",
        RUNTIME,
        tmp_path / "host.o",
        *(RUNTIME / f"{x}.c" for x in ("program", "cores", "pages", "threads")),
    ]
    printed = run(build(PROGRAMS / "refused_tiles.c", tmp_path / "choose", flags=flags))
    assert printed.splitlines() == ["vectors after 0, status 0", "tiles after 1, status 0", "vectors after 1, status 2"]
