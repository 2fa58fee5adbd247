"""Links an exported library into a firmware of its own, as a user would, and runs that under QEMU."""

import json
import math
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from string import Template

import numpy as np

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Core:
    compiler: str
    emulator: str
    ticks_per_instruction: float
    boot: int
    flash: int
    ram: int


def _arm(flags, machine, counter=0x40028018, ticks=3.2, memories=(0, 0x10000, 0x20000000)):
    compiler = f"arm-none-eabi-gcc -mthumb -nostartfiles {flags} -DCOUNTER={counter:#x}"
    return Core(compiler, f"qemu-system-arm -machine {machine} -icount shift=7,sleep=off", ticks, *memories)


def _riscv(compiler, cpu):
    emulator = f"qemu-system-riscv32 -machine virt -cpu {cpu} -bios none -icount shift=0,sleep=off"
    return Core(compiler, emulator, 1, 0x80000000, 0x80010000, 0x80400000)


_LARGE_MICROBIT = "microbit -global nrf51-soc.flash-size=0x400000 -global nrf51-soc.sram-size=0x200000"
_M4 = _arm("-mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16", "mps2-an386")
CORES = {
    "cortex-m0plus": _arm("-mcpu=cortex-m0plus", _LARGE_MICROBIT, 0x40008540, 2.048),
    "cortex-m3": _arm("-mcpu=cortex-m3", "mps2-an385"),
    "cortex-m4": _M4,
    "cortex-m4-soft": _arm("-mcpu=cortex-m4 -mfloat-abi=soft", "mps2-an386"),
    "cortex-m7": _arm("-mcpu=cortex-m7 -mfloat-abi=hard -mfpu=fpv5-sp-d16", "mps2-an500"),
    "cortex-m33": _arm(
        "-mcpu=cortex-m33 -mfloat-abi=hard -mfpu=fpv5-sp-d16",
        *("mps2-an505", 0x50302018, 2.56, (0x10000000, 0x10010000, 0x38000000)),
    ),
    "cortex-m55": _arm(
        "-mcpu=cortex-m55 -mfloat-abi=hard", "mps3-an547", 0x49302018, 2.56, (0, 0x01000000, 0x21000000)
    ),
    "rv32imac": _riscv(
        "zig cc -target riscv32-freestanding-none -mcpu=generic_rv32+m+a+c+zicsr -fno-sanitize=all", "rv32"
    ),
    "rv32imc": _riscv(
        "riscv64-unknown-elf-gcc --specs=picolibc.specs -nostartfiles -misa-spec=2.2 -march=rv32imc -mabi=ilp32",
        "rv32,a=off,f=off,d=off,zba=off,zbb=off,zbc=off,zbs=off",
    ),
    "portable-c": _M4,
}
"""By target. Each emulated core faults on what the target lacks, and an FPU stays off unless the flags name it."""


@dataclass(frozen=True)
class Result:
    outputs: list
    """For each run, a list of arrays."""
    instructions: int
    """Of the longest run."""
    stack_bytes: int
    ram_bytes: int
    """The stack, the pools, the outputs and whatever else the library keeps in RAM."""
    code_bytes: int
    """What the library adds to flash besides its weights."""
    weight_bytes: int
    input_bytes: int
    """Of those that lie in no pool. This firmware keeps them in flash, and a real one in RAM."""
    stated: dict
    """The manifest's footprint."""

    @property
    def errors(self):
        """Of the stated RAM and flash, as shares of what the linker placed and the stack that was touched."""
        real = {"ram": self.ram_bytes + self.input_bytes, "flash": self.code_bytes + self.weight_bytes}
        return [self.stated[kind]["bytes"] / count - 1 for kind, count in real.items()]


def programs(core):
    """Those that must be on the PATH."""
    return {CORES[core].compiler.split()[0], CORES[core].emulator.split()[0]} - {"zig"}


def run_firmware(core, package, runs, folder, *, sections="", library=None, flags=()):
    """`package` holds a model named "model", and each of `runs` is a list of its inputs.

    `sections` goes into the linker script, and `library` is a list of files that stand in for the package's.
    `flags` follow the core's own.
    """
    core, manifest = CORES[core], json.loads((package / "manifest.json").read_bytes())
    (folder / "run.h").write_text(_run_header(manifest, runs))
    script = Template((HERE / "firmware.ld.in").read_text()).substitute(vars(core), sections=sections)
    (folder / "firmware.ld").write_text(script)
    program, *own = core.compiler.split()
    if any(flag.startswith("-mfloat-abi") for flag in flags):  # Given two, GCC finds no C library.
        own = [flag for flag in own if not flag.startswith(("-mfloat-abi", "-mfpu"))]
    compiler = [*([sys.executable, "-m", "ziglang"] if program == "zig" else [program]), *own, "-O2", "-I", package]
    compiler += ["-fno-strict-aliasing", *flags]
    _call(folder, *compiler, "-I.", "-c", HERE / "main.c", "-o", "main.o")
    linking = [
        *(["-Wl,-T,firmware.ld"] if program == "zig" else ["-T", "firmware.ld"]),
        "-Wl,-e,start",
        "-Wl,--gc-sections",
        *(["-lm", "-Wl,--fatal-warnings"] if program != "zig" else []),
    ]
    _call(folder, *compiler, "main.o", *(library or [package / manifest["library"]]), *linking, "-o", "firmware.elf")
    quiet = ["-nodefaults", "-display", "none", "-semihosting-config", "enable=on,chardev=log"]
    _call(folder, *core.emulator.split(), *quiet, "-chardev", "file,id=log,path=log.txt", "-kernel", "firmware.elf")
    return _result(core, manifest, (folder / "log.txt").read_text())


def _call(folder, *command):
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, f"{command[0]} failed, or the firmware faulted: {done.stderr}"


def _bytes(tensor):
    return math.prod(tensor["shape"]) * np.dtype(tensor["dtype"]).itemsize


def _run_header(manifest, runs):
    (model,), pools = manifest["models"], manifest["pools"]
    lines = [f'#include "{manifest["header"]}"', f"#define RUNS {len(runs)}"]
    for n, tensor in enumerate(model["inputs"]):
        rows = (",".join(map(str, np.asarray(run[n], tensor["dtype"]).tobytes())) for run in runs)
        data = ",".join(f"{{{row}}}" for row in rows)
        lines.append(f"static const _Alignas({_alignment(tensor)}) uint8_t in{n}[][{_bytes(tensor)}] = {{{data}}};")
    inputs = [
        f"put({t['accessor']}(&pools), in{n}[run], {_bytes(t)})" if "accessor" in t else f"(const void *)in{n}[run]"
        for n, t in enumerate(model["inputs"])
    ]
    for n, t in enumerate(model["outputs"]):
        own = f"static _Alignas({_alignment(t)}) uint8_t out{n}[{_bytes(t)}];"
        lines += [
            f"#define out{n} {t['accessor']}(&pools)" if "accessor" in t else own,
            f"#define BYTES{n} {_bytes(t)}",
        ]
    lines += [f"static _Alignas({p['alignment']}) uint8_t pool{n}[{p['bytes']}];" for n, p in enumerate(pools)]

    def each(text, items, separator=" "):
        return separator.join(text.replace("#", str(n)) for n in range(len(items)))

    return "\n".join(
        [
            *lines,
            f"#define OUTPUTS {{{each('(void *)out#', model['outputs'], ',')}}}",
            f"static const model_pools pools = {{{each('pool#', pools, ',') or 0}}};",
            f"#define INPUTS(run) {{{','.join(inputs) or 0}}}",
            "#define PRINT_OUTPUTS " + each('print("output ", out#, BYTES#);', model["outputs"]),
            "#define POISON_POOLS "
            + each("for (volatile uint8_t *byte = pool#; byte < pool# + sizeof pool#;) *byte++ = 0xa5;", pools),
        ]
    )


def _alignment(tensor):
    return np.dtype(tensor["dtype"]).itemsize


def _result(core, manifest, log):
    said = {}
    for label, _, data in (line.partition(" ") for line in log.splitlines()):
        said.setdefault(label, []).append(bytes.fromhex(data))
    words = {label: [int.from_bytes(data, "little") for data in said[label]] for label in said.keys() - {"output"}}
    assert not any(words["status"]), f"the library returned {words['status']}"
    tensors, flat = manifest["models"][0]["outputs"], iter(said["output"])
    outputs = [[np.frombuffer(next(flat), t["dtype"]).reshape(t["shape"]) for t in tensors] for _ in words["ticks"]]
    constant = [pool for pool in manifest["owned_pools"] if pool["kind"] == "constant"]
    placed = sum(pool["bytes"] for pool in manifest["owned_pools"] if pool["section"] and pool not in constant)
    return Result(
        outputs,
        instructions=round(max(words["ticks"]) / core.ticks_per_instruction),
        stack_bytes=max(words["stack"]),
        ram_bytes=max(words["stack"]) + words["statics"][0] + placed,
        code_bytes=words["flash"][0] - sum(pool["bytes"] for pool in constant if not pool["section"]),
        weight_bytes=sum(pool["bytes"] for pool in constant),
        input_bytes=sum(_bytes(tensor) for tensor in manifest["models"][0]["inputs"] if "accessor" not in tensor),
        stated=manifest["footprint"],
    )
