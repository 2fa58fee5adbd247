"""A board that runs the monitor, on a serial port."""

import contextlib
import errno
import functools
import importlib.util
import os
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.devices.boards.bench import BoardBench, on_a_line
from tilewright.devices.boards.board import require_core
from tilewright.devices.boards.connection import Connection, Route, greet
from tilewright.devices.boards.monitor import Greeting
from tilewright.devices.device import Bench, Device, Unit
from tilewright.errors import UserError
from tilewright.targets import Target
from tilewright.workers.pool import Workers
from tilewright.workers.slots import Slot

BAUD = 115200
COMEBACK_SECONDS = 15.0
"""Long enough to plug a board in again, or to press its reset button."""

_PATIENCE_SECONDS = 1.0
_IDLE_SECONDS = 2.0
_BITS_PER_BYTE = 10
_WRITE_SECONDS = 10.0


class SerialLine:
    """No other Tilewright can open the port meanwhile."""

    def __init__(self, port: str, baud: int) -> None:
        import serial

        self.seconds_per_byte = _BITS_PER_BYTE / baud
        try:
            self._port = serial.Serial(port, baud, timeout=0.02, write_timeout=_WRITE_SECONDS, exclusive=True)
        except Exception as error:  # pyserial lets termios.error and others through, as when a port vanishes
            raise _explained(error) from error

    def send(self, data: bytes) -> None:
        self._port.write(data)

    def receive(self, seconds: float) -> bytes:
        """Changing the port's short time-out would configure the whole port again."""
        return bytes(self._port.read(self._port.in_waiting or 1))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._port.close()


def _explained(error: Exception) -> OSError:
    number = getattr(error, "errno", None)
    if number == errno.EWOULDBLOCK:
        return BlockingIOError("another program, or another run, is using it")
    if number == errno.EACCES:
        return OSError("you may not open it; on Linux, join the group dialout and log in again")
    return OSError(os.strerror(number) if number else str(error))


@dataclass(frozen=True)
class SerialBoard(Device):
    name: str
    description: str
    identity: str = ""
    """Empty for a port that was only listed."""
    unit: Unit = "cycles"
    exact: bool = True
    """With no interrupts and no other program, a microcontroller repeats itself."""

    def slots(self, workers: Workers, threads: int) -> Sequence[Slot]:
        return on_a_line(workers.slots(1)[:1])

    def open(self, target: Target, threads: int) -> Bench:
        connection = Connection(route(self.name.removeprefix("serial:")))
        if _identity(connection.greeting) != self.identity:
            connection.close()
            raise UserError(f"{self.name} is now another board than {self.identity}; start again")
        return BoardBench(connection, target, 1)


def route(address: str) -> Route:
    port, at, baud = address.rpartition("@")
    if not at:
        port, baud = address, str(BAUD)
    if not port or not baud.isascii() or not baud.isdecimal() or not 0 < len(baud.lstrip("0")) < 9:
        raise UserError(f"'serial:{address}' is not PORT or PORT@BAUD; write serial:/dev/ttyACM0 or serial:COM3@460800")
    if not importlib.util.find_spec("serial"):
        raise UserError("a board on a serial port needs pyserial; install tilewright[serial]")
    advice = (
        f"check that the board is plugged in, and runs the monitor from `tilewright firmware` at {int(baud)} baud; "
        "its reset button ends a kernel that hangs"
    )
    dial = functools.partial(SerialLine, port, int(baud))
    return Route(f"the board on {port}", dial, advice, _PATIENCE_SECONDS, COMEBACK_SECONDS, _IDLE_SECONDS)


def connect(argument: str, target: Target) -> SerialBoard:
    way = route(argument)
    greeting = greet(way)
    require_core(way.name, greeting.target, greeting.triple, greeting.features, target)
    if not greeting.overhead_ticks:
        raise UserError(f"the counter of {way.name} stands still; give its port a tw_port_counter that counts")
    description = f"{greeting.board}, a {greeting.cpu} with {greeting.arena_bytes >> 10:,} KiB of RAM for kernels"
    return SerialBoard(f"serial:{argument}", description, _identity(greeting), greeting.unit)


def discover() -> list[SerialBoard]:
    """It reads the system's list of USB ports, and opens none."""
    if not importlib.util.find_spec("serial"):
        return []
    from serial.tools import list_ports

    ports = [port for port in sorted(list_ports.comports()) if port.vid is not None]
    return [SerialBoard(f"serial:{port.device}", port.description) for port in ports]


def _identity(greeting: Greeting) -> str:
    return f"{greeting.board} ({greeting.cpu}, {greeting.unit})"
