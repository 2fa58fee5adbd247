"""`tilewright firmware`."""

from dataclasses import replace
from pathlib import Path

import click

from tilewright.devices.boards.board import board_names, load_board
from tilewright.devices.boards.firmware import build_firmware
from tilewright.devices.boards.image import read_image
from tilewright.devices.boards.serial_port import BAUD
from tilewright.errors import UserError
from tilewright.targets.profiles import load_target
from tilewright.whole_file import whole_file
from tilewright_app.cli import options
from tilewright_app.cli.output import say
from tilewright_app.units import size


@click.command("firmware", epilog=f"Built-in boards: {', '.join(board_names())}.")
@click.argument("name", metavar="BOARD|FILE.toml")
@click.option("--output", "-o", type=options.PATH, metavar="FILE", required=True, help="Ends in .elf or .bin.")
@click.option("--baud", type=click.IntRange(300, 50_000_000), metavar="RATE", help="[default: the board's]")
@options.compiler
def command(name: str, output: Path, baud: int | None, cc: str | None) -> None:
    """Build the monitor, which lets a board run trials as --device serial:PORT."""
    if (kind := output.suffix.lower()) not in (".elf", ".bin"):
        raise UserError(f"cannot tell what '{output}' should hold; end it in .elf, or in .bin for a flash image")
    board = load_board(name)
    board = replace(board, baud=baud or board.baud)
    program = build_firmware(board, load_target(board.target), cc=cc)
    image = read_image(program)
    with whole_file(output) as stream:
        stream.write(image.data if kind == ".bin" else program)
    rate = "" if board.baud == BAUD else f"@{board.baud}"
    say(f"Wrote {output}: {size(len(image.data))} for the flash at {image.address:#010x}. Flash it, then run:")
    say(f"  tilewright devices add serial:PORT{rate} --target {board.target}")
