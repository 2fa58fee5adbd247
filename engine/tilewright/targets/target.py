"""A machine as data: what the scheduler, the code generator, the planner and the linker need to know of it."""

import hashlib
from dataclasses import dataclass, replace
from typing import Literal

from tilewright.errors import UserError
from tilewright.targets.backends import BACKENDS, Backend
from tilewright.targets.pools import Pool, PoolKind, rounded_up


@dataclass(frozen=True)
class Cache:
    bytes: int
    bytes_per_cycle: float


@dataclass(frozen=True)
class Toolchain:
    zig_target: str = ""
    """The value of `zig cc -target`."""
    zig_flags: tuple[str, ...] = ()
    """Further flags for `zig cc`, such as the CPU."""
    cc_flags: tuple[str, ...] = ()
    """The flags that select the same machine in a user's own compiler."""
    abi: str = ""
    """LLVM's name of the calling convention, where the triple leaves it open."""


WARP = 32
"""The threads of an NVIDIA GPU that run as one."""
VECTOR_BYTES = 16
"""The widest load of one of a GPU's threads. Every buffer in global or shared memory starts at a multiple of it."""


@dataclass(frozen=True)
class Gpu:
    """Limits are those of one block. The rest of a GPU's target describes the computer that drives it."""

    api: Literal["cuda", "opencl"]
    multiprocessors: int
    max_threads: int
    shared_bytes: int
    registers: int = 65536
    """Of one multiprocessor, as are the next three."""
    resident_threads: int = 2048
    resident_blocks: int = 32
    resident_shared_bytes: int = 65536

    def registers_for(self, threads: int) -> int:
        """The most that each thread of a block can have."""
        return min(255, self.registers // rounded_up(threads, WARP))

    def resident(self, threads: int, shared_bytes: int, registers: int) -> dict[str, int]:
        """How many such blocks a multiprocessor has room for, by each of its limits."""
        threads = rounded_up(threads, WARP)
        return {
            "threads": self.resident_threads // threads,
            "blocks": self.resident_blocks,
            "shared memory": self.resident_shared_bytes // max(shared_bytes, 1),
            "registers": self.registers // (threads * registers),
        }


@dataclass(frozen=True)
class Target:
    name: str
    kind: str
    """The name of its back end."""
    triple: str
    cpu: str
    features: tuple[str, ...] = ()
    """LLVM features, such as "+avx2" or "-avx512f". Implied ones are listed too."""
    pointer_bits: int = 64
    vector_bits: int = 0
    vector_registers: int = 0
    masked_vectors: bool = False
    aligned_only: bool = False
    """Code makes no unaligned access, as Arm's device memory demands. External SDRAM is such memory by default."""
    fma_units: int = 1
    """Multiply-adds of a whole vector that can start in one cycle."""
    clock_hz: float = 1e9
    caches: tuple[Cache, ...] = ()
    """Data caches, nearest first."""
    cache_line: int = 64
    memory_bytes_per_cycle: float = 4.0
    keys: tuple[str, ...] = ()
    """The keys under which schedule rules are looked up, most specific first."""
    precision: str = "float32"
    pools: tuple[Pool, ...] = ()
    toolchain: Toolchain = Toolchain()
    source: bool = False
    """An export holds the library as C, for the user's own compiler, and not as machine code."""
    gpu: Gpu | None = None
    cores: int | None = None
    """The threads of a library, unless the user or the device says otherwise."""
    ram_bytes: int | None = None
    """The limit of all that a library takes, in pools or not. So is the next."""
    flash_bytes: int | None = None
    versions: tuple[str, ...] = ()
    """Built-in targets whose code a library holds too. It runs the last that its CPU can, or else this one's."""

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features

    @property
    def has_fpu(self) -> bool:
        """Of a small core: its calls pass floats in their own registers, or it lists Arm's or RISC-V's unit."""
        listed = (x == "+f" or x.startswith(("+vfp", "+fp-armv8", "+mve.fp")) for x in self.features)
        return self.triple.endswith("hf") or any(listed)

    @property
    def has_soft_floats(self) -> bool:
        """Whether each operation on floats is a call."""
        return self.backend.in_order and not self.has_fpu and not self.source

    @property
    def is_thumb1(self) -> bool:
        """An M0, an M0+ or an M23: eight registers for arithmetic, no long product and no unaligned access."""
        return self.architecture in ("thumbv6m", "thumbv8m.base")

    @property
    def is_thumb2(self) -> bool:
        """An M3 or later, which multiplies and adds at once, and moves a word at any address."""
        return self.has("dsp") or (self.architecture.startswith("thumb") and not self.is_thumb1)

    def lanes(self, dtype_bytes: int) -> int:
        """Elements of this width in one vector register; 1 without vectors."""
        return max(1, self.vector_bits // (8 * dtype_bytes))

    def with_workspace_limit(self, limit: int | None) -> "Target":
        return self.with_limit("workspace", limit)

    def with_limit(self, kind: PoolKind, limit: int | None) -> "Target":
        pools = self.complete_pools
        if sum(pool.kind == kind for pool in pools) > 1:
            raise UserError(f"target '{self.name}' has several {kind} pools; set their limits in its profile")
        return replace(self, pools=tuple(replace(p, limit=limit) if p.kind == kind else p for p in pools))

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.kind]

    @property
    def architecture(self) -> str:
        """The triple's first part, with Apple's name for AArch64 spelt as everyone else's."""
        return self.triple.split("-")[0].replace("arm64", "aarch64")

    @property
    def system(self) -> Literal["linux", "macos", "windows", "web", "none"]:
        if self.triple.startswith("wasm"):
            return "web"
        if "linux" in self.triple:
            return "linux"
        if "apple" in self.triple:
            return "macos"
        return "windows" if "windows" in self.triple else "none"

    @property
    def driver(self) -> str | None:
        """The kind of device that runs its code on any computer, if that is no CPU's own code."""
        return self.gpu.api if self.gpu else "node" if self.system == "web" else None

    @property
    def isa(self) -> str:
        """Equal for targets on which one schedule gives the same instructions. Records are keyed on it."""
        enabled = ",".join(sorted(feature for feature in self.features if feature.startswith("+")))
        digest = hashlib.sha256(f"{enabled};{self.vector_bits}".encode()).hexdigest()[:8]
        return f"{self.gpu.api if self.gpu else self.architecture}/{self.cpu}/{digest}"

    @property
    def names(self) -> tuple[str, ...]:
        """Every name by which a pool's access list may admit this target."""
        return (self.name, self.kind, self.cpu, *self.keys)

    @property
    def alignment(self) -> int:
        """The alignment of buffers and constants in a pool that states none."""
        return self.backend.alignment

    @property
    def complete_pools(self) -> tuple[Pool, ...]:
        """The pools, each with an alignment, and with an unlimited one of each kind that the profile leaves out."""
        defaults: dict[PoolKind, str] = {"workspace": "workspace", "constant": "constants"}
        kinds = {pool.kind for pool in self.pools}
        pools = (*self.pools, *(Pool(name, kind) for kind, name in defaults.items() if kind not in kinds))
        widest_access = VECTOR_BYTES if self.gpu else 8
        return tuple(replace(pool, alignment=max(pool.alignment or self.alignment, widest_access)) for pool in pools)
