"""Has Zig build its slowest libraries, which it does once for each user, so that no test has to wait for them."""

from tilewright.codegen.link import Toolset
from tilewright.devices.boards.firmware import linux_runner
from tilewright.devices.boards.image import link_files
from tilewright.targets import load_target
from tilewright.temporary import temporary_folder


def link_soft_floats(target):
    with temporary_folder() as folder:
        (folder / "sum.c").write_text("double sum(double a, double b) { return a + b; }")
        Toolset(target).compile(folder / "sum.c", folder / "sum.o")
        link_files([folder / "sum.o"], "sum", target, 0x10000)


if __name__ == "__main__":
    for name in ("cortex-m4", "rv32imac"):
        link_soft_floats(load_target(name))
    linux_runner(load_target("aarch64-linux"))
