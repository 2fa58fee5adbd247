"""`tilewright export`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from tilewright.api.footprint import Footprint
from tilewright.api.model import export_models
from tilewright_app import verdicts
from tilewright_app.cli import options
from tilewright_app.cli.output import note, say, show_json, warn
from tilewright_app.cli.request import Request
from tilewright_app.cli.summaries import machine_text, show_error
from tilewright_app.units import size
from tilewright_app.verdicts import versions_text


@click.command("export")
@click.argument("paths", metavar="MODEL...", nargs=-1, required=True)
@click.option("--output", "-o", "folder", type=options.PATH, metavar="DIR", required=True, help="The library's folder.")
@options.library
@options.model
@options.pins
@options.compiler
@options.as_json
def command(
    paths: tuple[str, ...],
    folder: Path,
    name: str | None,
    package: str | None,
    pins: dict[str, str],
    as_json: bool,
    **given: Any,
) -> None:
    """Write one standalone library of the models, with the best schedules that the records hold.

    --shape ids=1x1..512 gives one function for every size in the range, and ids=1x64,1x128 one for each shape.
    """
    request = Request(**given)
    with request.opened(*request.functions(paths)) as (models, progress):
        manifest = export_models(models, folder, name, progress, pins, package)
        picks = [pick for model in models for pick in model.plan(progress, pins).picks.values()]
        returned = any(model.history.returned for model in models)
    if returned:
        note("This is an earlier plan, which the model has gone back to. `tilewright history MODEL --leave` ends that.")
    tuned = sum(pick.recorded is not None for pick in picks)
    note(f"{tuned} of {len(picks)} kernels have records for {machine_text(models[0])}")
    if stale := sum(pick.stale is not None for pick in picks):
        note(
            f"Another release timed {stale} of them. Their schedules are used, and `tilewright tune` times them again."
        )
    if as_json:
        show_json(manifest)
    else:
        show_export(folder, manifest)


def show_export(folder: Path, manifest: Mapping[str, Any]) -> None:
    library = folder / manifest["library"]
    module = manifest.get("module")
    how = f"import {{ load }} from {module}" if module else f"include {manifest['header']}"
    say(f"Exported {library} ({size(library.stat().st_size)}); {how} and call:")
    for number, model in enumerate(manifest["models"]):
        chosen = f'.model("{model["name"]}")' * bool(number)
        say((f"  (await load()){chosen}.run" if module else f"  {model['name']}_run") + _ranges(model))
        show_error(manifest["target"]["precision"], model.get("added_error"))
        for floats in model.get("soft_floats", ()):
            note(floats["text"])
    if versions := versions_text(manifest):
        say(f"It has {versions}; {manifest['name']}_cpu_version() tells which one runs.")
    for name, usage in Footprint.from_json(manifest["footprint"]).named.items():
        if usage.limit is not None or library.suffix in (".a", ".c"):
            say(f"{name}: {'about ' * usage.is_estimate}{usage.bytes:,} bytes. {verdicts.parts(usage)} {usage.verdict}")
        if usage.fit == "tight":
            warn(verdicts.beyond_pools(name))
    if manifest["delay_seconds"] > 0:
        say(verdicts.stalls(manifest["delay_seconds"]))


def _ranges(model: Mapping[str, Any]) -> str:
    sizes = [f"{size['name']} in {size['least']}..{size['most']}" for size in model.get("sizes", {}).get("given", ())]
    return f", with {', '.join(sizes)}" * bool(sizes)
