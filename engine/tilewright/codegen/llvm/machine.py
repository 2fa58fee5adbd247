"""From LLVM IR as text to machine code for a target."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import llvmlite.binding as llvm

from tilewright.targets import Target

_OPTIONS_LOCK = threading.Lock()
"""LLVM's options belong to the whole process."""


def object_code(text: str, target: Target, *, rarely_run: bool = False) -> bytes:
    """Code that is `rarely_run` does without strength reduction: a third of this work, for 1% of a tile's speed."""
    with _options_for(target, rarely_run):
        return bytes(_machine(target).emit_object(optimised(text, target)))


def assembly(text: str, target: Target) -> str:
    with _options_for(target):
        return str(_machine(target).emit_assembly(optimised(text, target)))


@contextmanager
def _options_for(target: Target, rarely_run: bool = False) -> Iterator[None]:
    """On a small core, pointers and the order of instructions stay as written: LLVM's own choices spill registers."""
    small = target.backend.in_order
    with _OPTIONS_LOCK:
        llvm.set_option("tilewright", f"-disable-lsr={small or rarely_run or target.system == 'web'}")
        llvm.set_option("tilewright", f"-enable-misched={not small or target.vector_bits > 0}")
        llvm.set_option("tilewright", f"-pre-RA-sched={'source' if target.is_thumb1 else 'default'}")
        # It would reorder a tile's integer sums to shorten chains that hold nothing up, and spill the accumulators.
        llvm.set_option("tilewright", "-x86-machine-combiner=false")
        yield


def optimised(text: str, target: Target) -> llvm.ModuleRef:
    """The IR is already vectorized and unrolled, so it needs little more than its accumulators put in registers."""
    machine = _machine(target)
    heading = f'target datalayout = "{machine.target_data}"\ntarget triple = "{machine.triple}"\n'
    module = llvm.parse_assembly(heading + text)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=0)))
    return module


def triple_of(target: Target) -> str:
    """Objects in MinGW's manner need nothing of Microsoft's static libraries, and its linker takes them too."""
    return f"{target.architecture}-w64-windows-gnu" if target.system == "windows" else target.triple


def new_machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()  # for assembly in an intrinsic's spelling; llvmlite offers no other
    machine = llvm.Target.from_triple(triple_of(target)).create_target_machine(
        cpu=target.cpu,
        features=",".join([*target.features, *["+strict-align"] * target.aligned_only]),
        opt=2,
        reloc="static" if target.system in ("none", "web") else "pic",
        codemodel="small",
        abiname=target.toolchain.abi,
    )
    machine.set_asm_verbosity(True)
    return machine


_machine = functools.cache(new_machine)
