"""`tilewright [MODEL]`."""

import os
import sys
from typing import Any

import click

from tilewright.api.flags import arguments
from tilewright.api.projects.file import SUFFIX
from tilewright.api.projects.keys import with_whole_paths
from tilewright.errors import UserError
from tilewright_app.cli import options
from tilewright_app.cli.request import Request


@click.command("studio")
@click.argument("paths", metavar="[MODEL]...", nargs=-1)
@options.model
@options.rules
@options.compiler
def command(paths: tuple[str, ...], **given: Any) -> None:
    """Open the studio, with these models, projects, records files or target profiles."""
    request = Request(**given | with_whole_paths(given))
    sources = [request.source(path) for path in paths]
    for source in (source for source in sources if not source.path.exists()):
        raise UserError(f"{source.path}: there is no such file; check the path")
    if sources and all(source.path.suffix.lower() == SUFFIX for source in sources):
        for flag in arguments(given, without=["db"])[:1]:
            raise UserError(f"a project brings its own options; leave out {flag}, or write it in {sources[0].path}")
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM"))):
        raise UserError("the studio needs a display; `tilewright --help` lists the commands that do not")
    try:
        from tilewright_app.studio.main import run
    except ImportError as error:
        if ".so" not in str(error):
            raise
        raise UserError(f"Qt cannot start ({error}); install the system packages in docs/installing.md") from error
    sys.exit(run(sources, request.machine, request.db))
