"""`tilewright selftest`."""

from dataclasses import asdict
from pathlib import Path

import click

from tilewright.api.exported import self_test
from tilewright_app.cli import options
from tilewright_app.cli.output import say, show_json


@click.command("selftest")
@click.argument("folder", type=options.PATH, metavar="DIR")
@click.option("--target", metavar="NAME|FILE.toml", help="The profile, if no built-in target has its processor.")
@click.option("--device", metavar="NAME", help="A board to run it on. [default: this computer, or an emulator]")
@click.option("--cc", metavar="COMMAND", help="Build it with this C compiler, not the bundled one.")
@options.as_json
def command(folder: Path, target: str | None, device: str | None, cc: str | None, as_json: bool) -> None:
    """Build and run the self-test of an exported library. The exit status is 1 if it fails."""
    result = self_test(folder, target=target, device=device, cc=cc)
    if as_json:
        show_json(asdict(result))
    else:
        say(result.verdict if result.passed else f"{result.output}\n{result.verdict}")
    click.get_current_context().exit(not result.passed)
