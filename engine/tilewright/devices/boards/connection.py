"""Keeps a monitor within reach: after a fault, a hang or a lost line it gets the monitor back, or says why not."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from tilewright.devices.boards.lines import Dialler, Line
from tilewright.devices.boards.monitor import Greeting, KernelStopped, Monitor
from tilewright.devices.worker import DeviceLost, WorkerLost
from tilewright.errors import UserError

Result = TypeVar("Result")

_PAUSE_SECONDS = 0.25


@dataclass(frozen=True)
class Route:
    name: str
    dial: Dialler
    advice: str
    """What to check if there is no answer."""
    patience: float
    """Seconds for a reply, when no kernel runs."""
    comeback: float = 0
    """Seconds for which a device that has gone is waited for."""


class Connection:
    def __init__(self, route: Route) -> None:
        """Raises UserError if no monitor answers."""
        self._route = route
        self._line: Line | None = None
        try:
            self._monitor: Monitor | None = self._dial()
        except OSError as error:
            raise UserError(f"cannot reach {route.name}: {_reason(error)}; {route.advice}") from error
        self.greeting: Greeting = self._monitor.greeting

    def attempt(self, work: Callable[[Monitor], Result]) -> Result:
        """`work` must start by checking what the arena holds, since it is done again if the line goes.

        Raises WorkerLost for the failure of a kernel, and DeviceLost if the device does not come back.
        """
        try:
            return self._once(work)
        except OSError:
            pass
        try:
            return self._once(work)
        except OSError as error:
            self._monitor = self._regain()
            raise WorkerLost("crashed", f"the kernel twice took {self._route.name} down: {_reason(error)}") from error

    def close(self) -> None:
        line, self._line, self._monitor = self._line, None, None
        if line:
            line.close()

    def _once(self, work: Callable[[Monitor], Result]) -> Result:
        self._monitor = self._monitor or self._regain()
        try:
            return work(self._monitor)
        except KernelStopped as stop:
            self.close()
            if stop.hung:
                raise WorkerLost("timeout", "the kernel ran for too long, and the monitor stopped it") from stop
            raise WorkerLost("crashed", f"the kernel faulted: {fault_name(self.greeting, stop.cause)}") from stop
        except OSError:
            self.close()
            raise

    def _dial(self) -> Monitor:
        self._line = self._route.dial()
        try:
            return Monitor(self._line, self._route.patience)
        except KernelStopped as stop:
            self.close()
            raise OSError(f"its monitor faulted, with cause {stop.cause:#x}") from stop
        except BaseException:
            self.close()
            raise

    def _regain(self) -> Monitor:
        route, deadline = self._route, time.monotonic() + self._route.comeback
        while True:
            try:
                monitor = self._dial()
                break
            except OSError as error:
                if time.monotonic() > deadline:
                    raise DeviceLost(f"{route.name} has gone: {_reason(error)}; {route.advice}") from error
                time.sleep(_PAUSE_SECONDS)
        if replace(monitor.greeting, overhead_ticks=0) != replace(self.greeting, overhead_ticks=0):
            self.close()
            raise DeviceLost(f"{route.name} came back as another board, or with other firmware; start again")
        return monitor


def greet(route: Route) -> Greeting:
    with contextlib.closing(Connection(route)) as connection:
        return connection.greeting


_CORTEX_M_FAULTS = {
    0: "a jump to memory that cannot be executed",
    1: "an access that the MPU forbids",
    8: "a jump to no memory",
    9: "an access to no memory",
    10: "a write to no memory",
    12: "a stack overflow",
    16: "an undefined instruction",
    17: "a jump out of Thumb code",
    19: "an instruction for a unit that is absent or off",
    24: "an unaligned access",
    25: "a division by zero",
}
_RISCV_FAULTS = {
    1: "a jump to no memory",
    2: "an undefined instruction",
    3: "a breakpoint",
    4: "an unaligned load",
    5: "a load from no memory",
    6: "an unaligned store",
    7: "a store to no memory",
}
_SIGNALS = {4: "an instruction that this CPU lacks", 7: "a bus error", 8: "a division by zero", 11: "a bad access"}


def fault_name(greeting: Greeting, cause: int) -> str:
    if "linux" in greeting.triple:
        names, register = [_SIGNALS.get(cause)], f"signal {cause}"
    elif greeting.triple.startswith("riscv"):
        names, register = [_RISCV_FAULTS.get(cause)], f"mcause {cause}"
    else:
        names, register = [name for bit, name in _CORTEX_M_FAULTS.items() if cause >> bit & 1], f"CFSR {cause:#x}"
    return f"{' and '.join(filter(None, names)) or 'an exception'} ({register})"


def _reason(error: OSError) -> str:
    return (error.strerror or str(error)).rstrip(".")
