"""The devices that `--device` can name. A new kind of device is one line in `KINDS`."""

import importlib
from dataclasses import dataclass

from tilewright.devices.device import Device
from tilewright.errors import UserError
from tilewright.targets import Target


@dataclass(frozen=True)
class Kind:
    usage: str
    module: str
    """Imported on first use. It has `connect(argument, target) -> Device`, and maybe `discover() -> list[Device]`."""
    target: str = "host"
    """What such a device is tested with, unless the user says."""
    monitored: bool = False
    """It opens a `BoardBench`, which can also run a whole library."""


KINDS = {
    "local": Kind("local", "tilewright.devices.cpu"),
    "cuda": Kind("cuda", "tilewright.devices.gpu.local", "cuda"),
    "opencl": Kind("opencl", "tilewright.devices.gpu.local", "opencl"),
    "node": Kind("node", "tilewright.devices.node", "wasm32"),
    "qemu": Kind("qemu", "tilewright.devices.boards.qemu", "cortex-m4", monitored=True),
    "serial": Kind("serial:PORT", "tilewright.devices.boards.serial_port", "cortex-m4", monitored=True),
    "ssh": Kind("ssh:HOST", "tilewright.devices.boards.ssh", "aarch64-linux", monitored=True),
    "dask": Kind("dask[:ADDRESS]", "tilewright.devices.cluster"),
}


def kind_of(name: str) -> Kind:
    if (kind := name.partition(":")[0]) not in KINDS:
        raise UserError(f"there is no device '{name}'; use one of {', '.join(k.usage for k in KINDS.values())}")
    return KINDS[kind]


def find_device(name: str | None, target: Target) -> Device:
    """The device that `--device NAME` means for this target. The caller closes it."""
    name = name or "local"
    if target.driver and name == "local":
        name = target.driver
    if name in ("cuda", "opencl") and (target.gpu is None or target.gpu.api != name):
        raise UserError(f"the device '{name}' cannot run target '{target.name}'; give --target {name}")
    device: Device = importlib.import_module(kind_of(name).module).connect(name.partition(":")[2], target)
    return device


def remote_cores(name: str | None) -> int | None:
    """How many cores a device has, if it is another computer."""
    kind, _, host = (name or "").partition(":")
    return importlib.import_module(KINDS[kind].module).cores(host) if kind == "ssh" else None


def list_devices() -> list[Device]:
    """Those that can be found without an address. Looking for them starts nothing, and writes to none."""
    modules = dict.fromkeys(importlib.import_module(kind.module) for kind in KINDS.values())
    return [device for module in modules for device in getattr(module, "discover", list)()]
