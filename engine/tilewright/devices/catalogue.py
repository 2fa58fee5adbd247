"""The devices that `--device` can name. A new kind of device is one line in `KINDS`."""

import importlib
from dataclasses import dataclass

from tilewright.devices.device import Device
from tilewright.errors import UserError
from tilewright.targets.target import Target


@dataclass(frozen=True)
class Kind:
    usage: str
    module: str
    """Imported on first use. It has `connect(argument, target) -> Device`, and `discover() -> list[Device]`."""


KINDS = {
    "local": Kind("local", "tilewright.devices.cpu"),
    "qemu": Kind("qemu", "tilewright.devices.boards.qemu"),
    "dask": Kind("dask[:ADDRESS]", "tilewright.devices.cluster"),
}


def find_device(name: str | None, target: Target) -> Device:
    """The device that `--device NAME` means for this target. The caller closes it."""
    kind, _, argument = (name or "local").partition(":")
    if kind not in KINDS:
        raise UserError(f"there is no device '{name}'; use one of {', '.join(k.usage for k in KINDS.values())}")
    device: Device = importlib.import_module(KINDS[kind].module).connect(argument, target)
    return device


def list_devices() -> list[Device]:
    """Those that can be found without an address. Looking for them starts nothing, and writes to none."""
    return [device for kind in KINDS.values() for device in importlib.import_module(kind.module).discover()]
