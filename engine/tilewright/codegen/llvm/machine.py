"""From LLVM IR as text to machine code for a target."""

import functools

import llvmlite.binding as llvm

from tilewright.targets.target import Target


def object_code(text: str, target: Target) -> bytes:
    return bytes(_machine(target).emit_object(optimised(text, target)))


def assembly(text: str, target: Target) -> str:
    return str(_machine(target).emit_assembly(optimised(text, target)))


def optimised(text: str, target: Target) -> llvm.ModuleRef:
    """The IR is already vectorized and unrolled, so it needs little more than its accumulators put in registers."""
    machine = _machine(target)
    module = llvm.parse_assembly(
        f'target datalayout = "{machine.target_data}"\ntarget triple = "{target.triple}"\n{text}'
    )
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=0)))
    return module


@functools.cache
def _machine(target: Target) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu,
        features=",".join(target.features),
        opt=2,
        reloc="static" if target.system == "none" else "pic",
        codemodel="small",
        abiname=target.toolchain.abi,
    )
    machine.set_asm_verbosity(True)
    return machine
