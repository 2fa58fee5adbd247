"""`tilewright devices`."""

import click

from tilewright.devices.catalogue import KINDS, list_devices
from tilewright.devices.workers import Workers
from tilewright.engine.device_trial import try_device
from tilewright.engine.options import Machine
from tilewright.errors import UserError
from tilewright.targets.profiles import target_names
from tilewright_app.cli import options
from tilewright_app.cli.output import say, show_json, show_table


@click.command("devices")
@click.option("--test", "testing", is_flag=True, help="Run a small kernel on the device, or on this CPU.")
@options.device
@options.as_json
def command(testing: bool, target: str, device: str | None, as_json: bool) -> None:
    """List the devices that trials can run on, or test one."""
    if testing:
        _test(Machine(target, device), as_json)
        return
    found = [{key: getattr(d, key) for key in ("name", "description", "identity", "unit")} for d in list_devices()]
    if as_json:
        show_json(found)
        return
    show_table(["Device", "Counts", "Description"], ([d["name"], d["unit"], d["description"]] for d in found))
    say(f"\n--device takes {', '.join(kind.usage for kind in KINDS.values())}")
    say(f"--target takes {', '.join(target_names())}, or a profile's file")


def _test(machine: Machine, as_json: bool) -> None:
    with Workers(1) as workers:
        works, log = try_device(workers, machine)
    if as_json:
        show_json({"works": works, "log": log})
    if not works:
        raise UserError(log)
    if not as_json:
        say(log)
