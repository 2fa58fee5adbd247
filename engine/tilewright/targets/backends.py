"""The back ends: all that follows from a target's `kind`. No other module reads it.

A back end names its parts as `module:object`, and the floor that holds each part fetches it, so imports run one way.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Backend:
    name: str
    rule: str
    """The `Rule` that proposes its schedules."""
    prices: str
    """The function that puts a `Price` on a schedule's work."""
    passes: str = "tilewright.lowering.pipeline:run_passes"
    """The function that takes plain loop IR through its passes."""
    emitter: str = "tilewright.codegen.kernel:MACHINE_CODE"
    """The `Emitter` that writes the result out."""
    packaging: str = "tilewright.build.library:LINKED"
    """The `Packaging` that makes a library of its kernels."""

    in_process: bool = False
    """Kernels are functions in a computer's own process, whose threads run their parallel loops."""
    launches: bool = False
    """Kernels are launched on a grid of threads, within the limits of the profile's `gpu` table."""
    wide_vectors: bool = False
    """Arithmetic is on wide vectors that shuffle cheaply, so it pays to rearrange data for them."""
    in_order: bool = False
    """Instructions run one by one, from few registers, so each one counts."""
    loads_first: bool = False
    """A second compiler starts all the loads of a loop's trip before its arithmetic, so each takes a register."""
    fixed_point: bool = False
    """Floats are slow or absent, so what lies between quantised values is computed on integers."""
    has_caches: bool = True
    """What was just written is cheaper to read, so chains of kernels gain from being interleaved."""
    scarce_code: bool = False
    """A smaller kernel is worth a little time."""
    scarce_memory: bool = False
    """A smaller workspace is worth a little time."""
    downloaded: bool = False
    """Each visitor fetches the library, so its file holds no more than the model's own weights."""
    stack_bytes: int = 4096
    """A larger buffer goes in scratch memory."""
    alignment: int = 64
    """Of buffers and constants, in a pool that states none."""


CPU = Backend(
    "cpu",
    rule="tilewright.rules.cpu:RULE",
    prices="tilewright.cost.cpu:prices",
    in_process=True,
    wide_vectors=True,
)
WEB = Backend("web", rule=CPU.rule, prices=CPU.prices, wide_vectors=True, loads_first=True, downloaded=True)
SMALL_CORE = Backend(
    "mcu",
    rule="tilewright.rules.small_cores:RULE",
    prices="tilewright.cost.small_core:prices",
    in_order=True,
    fixed_point=True,
    has_caches=False,
    scarce_code=True,
    scarce_memory=True,
    stack_bytes=64,
    alignment=16,
)
GPU = Backend(
    "gpu",
    rule="tilewright.rules.gpu:RULE",
    prices="tilewright.cost.gpu:prices",
    passes="tilewright.lowering.gpu.pipeline:run_passes",
    emitter="tilewright.codegen.gpu:GPU_SOURCE",
    packaging="tilewright.build.library:LAUNCHED",
    launches=True,
)

BACKENDS = {backend.name: backend for backend in (CPU, WEB, SMALL_CORE, GPU)}
