"""Checks a kernel before it goes into a library, wherever this computer can run it, unless its verdict is known."""

from dataclasses import dataclass, replace

from tilewright.build.report import Finding
from tilewright.codegen.kernel import BuiltKernel
from tilewright.devices.catalogue import find_device
from tilewright.devices.cpu import obstacle
from tilewright.devices.recompiled import Recompiled, can_recompile
from tilewright.devices.stand_ins import PortableC, QemuUser, emulator_for, under_linux
from tilewright.errors import UserError
from tilewright.measure.jobs import Setup
from tilewright.measure.runner import Failed, Runner, keep_verdict, known_verdict
from tilewright.measure.subjects import Subject
from tilewright.targets import Target
from tilewright.tensor import stage_runs
from tilewright.workers.faults import log_exception
from tilewright.workers.slots import Slot
from tilewright.workers.worker import DeviceLost, WorkerLost

_MOST_STAGE_RUNS = 200_000
_MOST_EMULATED_FLOPS = 2e7
"""An emulator gives a larger kernel only one harsh case."""
_LEAST_SECONDS, _SLOWEST_FLOPS, _SLOWEST_EMULATED_FLOPS = 180, 2e7, 2e5
"""Of all a check's runs together. A kernel that is slower has hung."""


@dataclass(frozen=True)
class Checker:
    setup: Setup
    where: str
    cores: int = 1
    """How many the slots that it is given must have."""

    def check(self, slot: Slot, subject: Subject, kernel: BuiltKernel) -> Finding:
        """The slot is not used if the verdict is known."""
        if (found := known_verdict(self.setup, subject, kernel)) is None:
            found = self._attempt(slot, subject, kernel)
            if found.crashed:  # The system may have ended the worker for want of memory.
                found = self._attempt(slot, subject, kernel)
            if found.fault and not found.crashed:
                keep_verdict(self.setup, subject, kernel, found)
        return found if found.obstacle else replace(found, where=self.where)

    def _attempt(self, slot: Slot, subject: Subject, kernel: BuiltKernel) -> Finding:
        dag, emulated = subject.workload.dag, self.setup.device.exact
        if stage_runs(dag) > _MOST_STAGE_RUNS:
            return Finding(obstacle="its scan has too many steps for the evaluator")
        brief = emulated and dag.flops > _MOST_EMULATED_FLOPS
        runner = Runner(slot, self.setup, subject, for_library=True, brief=brief)
        seconds = _LEAST_SECONDS + dag.flops / (_SLOWEST_EMULATED_FLOPS if emulated else _SLOWEST_FLOPS)
        try:
            runner.prepare(looks_at_data=kernel.function.detour is not None)
            compiled = runner.load(kernel, seconds)
            with slot.timing():
                found = runner.check(compiled, seconds)
                runner.forget()
            return found
        except (UserError, DeviceLost) as error:
            return Finding(obstacle=str(error))
        except Failed as failure:
            if failure.status == "timeout" and emulated:  # With floats in software, a right kernel may too.
                return Finding(obstacle="it ran for longer than the emulator allows")
            if failure.status == "failed":
                return Finding(obstacle=failure.reason)
            return Finding(fault=failure.reason, crashed=failure.status != "wrong")
        except Exception as error:
            if isinstance(error, WorkerLost) and error.status == "interrupted":
                raise
            log_exception(f"checking {subject.label}", error)
            return Finding(obstacle=f"the check itself failed: {error}")


def checker_for(target: Target, threads: int) -> Checker:
    """Raises UserError, with the reason, if nothing here runs the target's code."""
    if target.source:
        return Checker(Setup(PortableC(), target, 1), "as C, compiled for this computer")
    if target.driver:
        device = find_device(None, target)
        return Checker(Setup(device, target, threads), f"on {device.identity}")
    if not obstacle(target, kernels_only=True):
        return Checker(Setup(find_device(None, target), target, threads), "on this computer", threads)
    if target.system == "none":
        return Checker(Setup(find_device("qemu", target), target, 1), "under QEMU")
    if can_recompile(target):
        return Checker(Setup(Recompiled(), target, threads), "as the same LLVM IR, compiled for this CPU", threads)
    emulator = emulator_for(linux := under_linux(target))
    how = "" if linux is target else "as the same LLVM IR, compiled for Linux, "
    return Checker(Setup(QemuUser(emulator), target, threads), f"{how}under {emulator}")
