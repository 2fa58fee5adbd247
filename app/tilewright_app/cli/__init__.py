"""The command line. Each command is the `command` of a module here, imported only when it is used."""

import atexit
import difflib
import gc
import importlib
import io
import sys
import time
import warnings
from pathlib import Path

import click

from tilewright.api.process import make_room, message_of
from tilewright_app.cli.output import plain, warn

BAD_INPUT, INTERRUPTED = 2, 130

COMMANDS = {
    "studio": "Open the studio. This is what `tilewright [MODEL]` does.",
    "overview": "Compare a model's library with the usual runtime, and show its size.",
    "profile": "Time every kernel inside the whole model, and give advice.",
    "inspect": "Show a model's inputs, kernels, work and memory.",
    "quantize": "Make an int8 model of a float one, within an error budget.",
    "tune": "Search for faster schedules.",
    "run": "Run a model on the arrays of an .npz file.",
    "bench": "Time a model, alone or against another runtime.",
    "check": "Compare a model's results with a reference runtime's.",
    "plan": "Place buffers in memory pools.",
    "export": "Write a standalone library.",
    "history": "List a model's runs and exports, compare two, or go back to one.",
    "selftest": "Run an exported library's self-test.",
    "build": "Tune and export a project.",
    "records": "List, export and import tuning records.",
    "devices": "List, add and test devices.",
    "firmware": "Build the monitor for a board.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"{__name__}.{cmd_name}").command if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        first = args[0] if args else "--"
        if first in (*COMMANDS, "-h", "--help", "--version") or ctx.resilient_parsing:
            return super().parse_args(ctx, args)
        if first.isalpha() and not Path(first).exists():
            guesses = difflib.get_close_matches(first, COMMANDS, 1)
            ctx.fail(f"there is no command or file '{first}'" + "".join(f"; did you mean '{g}'?" for g in guesses))
        return super().parse_args(ctx, ["studio", *args])

    def invoke(self, ctx: click.Context) -> object:
        ctx.obj = time.monotonic()  # A budget counts from here, before the command's imports.
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: warn(str(message))
                return super().invoke(ctx)
        except Exception as error:
            if (message := message_of(error)) is None:
                raise
            click.echo(f"error: {plain(message)}", err=True)
            ctx.exit(BAD_INPUT)
        except KeyboardInterrupt:
            click.echo("Interrupted. Every finished trial is kept.", err=True)
            ctx.exit(INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="tilewright")
def tilewright() -> None:
    """Turns ONNX, TFLite and PyTorch models into small, fast libraries.

    Wherever a MODEL is wanted, example:cnn, example:mobile and example:transformer name the bundled ones.
    """


def main() -> None:
    make_room()
    gc.set_threshold(20_000)  # Loading the compiler makes many objects, and no garbage.
    atexit.register(gc.freeze)  # A last collection would take a tenth of a second, to free what is about to go.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    tilewright(prog_name="tilewright")
