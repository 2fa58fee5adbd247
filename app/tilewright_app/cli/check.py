"""`tilewright check`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from tilewright.api.against import check_against
from tilewright.api.comparison import SizeVerdict
from tilewright.api.examples import model_path
from tilewright.api.options import Source
from tilewright.api.race import PEERS
from tilewright.api.samples import ImageSettings
from tilewright.api.session import Session
from tilewright.api.settings import recipe_of
from tilewright.errors import UserError
from tilewright_app.cli import options
from tilewright_app.cli.output import say, show_json, show_table
from tilewright_app.cli.progress import ProgressBar
from tilewright_app.cli.request import Request

DIFFERS = 1


@click.command("check")
@click.argument("path", metavar="MODEL")
@click.option("--against", metavar="OTHER", help="Another model as the reference, such as the float one.")
@click.option(
    "--inputs", type=options.PATH, metavar="IN.npz", help="Arrays to run on; with --against, samples. [default: random]"
)
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    metavar="SHARE",
    help="The largest error that still agrees; of a decoder, the mean KL divergence.",
)
@options.images
@options.model
@options.compiler
@options.as_json
def command(
    path: str, against: str | None, inputs: Path | None, tolerance: float | None, as_json: bool, **given: Any
) -> None:
    """Compare the compiled model with ONNX Runtime or LiteRT. If they differ, name the first node, and exit with 1.

    With --against, compare it with another model over samples: an .npz file, or a folder of arrays or images.
    """
    images = recipe_of(given).images
    if against and against.lower() in PEERS:
        raise UserError(f"--against takes a model here; leave it out to compare with {against}, if that reads the file")
    if against:
        _check_against(Request(**given), path, against, inputs, images, tolerance, as_json)
        return
    if images.stated:
        raise UserError(f"{images.stated[0]} is for the samples of --against OTHER; give both, or neither")
    with Request(**given).fed(path, inputs) as (model, arrays, progress):
        checker = model.checker(arrays if inputs else None, tolerance, progress)
        progress("Comparing")
        found = checker()
    if as_json:
        first = asdict(found.first) if found.first else None
        show_json({"model": model.graph.name, "agrees": found.agrees, "first": first} | asdict(found))
    else:
        rows = dict.fromkeys([*filter(None, [found.first]), *found.outputs])
        show_table(
            ["Tensor", "Node", "Operator", ">Difference", "Verdict"],
            ([r.tensor, r.node, r.op_type, f"{r.error:.2g}", "agrees" if r.agrees else "differs"] for r in rows),
        )
        if found.over_range:
            say()
            heads = [*(f">{name}" for name in found.sizes), ">Difference", "Verdict"]
            show_table(heads, ([*map(str, row.sizes.values()), *_cells(row)] for row in found.over_range))
        say(found.verdict)
    if not found.agrees:
        raise click.exceptions.Exit(DIFFERS)


def _check_against(
    request: Request,
    path: str,
    other: str,
    inputs: Path | None,
    images: ImageSettings,
    tolerance: float | None,
    as_json: bool,
) -> None:
    if inputs is None:
        raise UserError("random inputs say nothing of a calibrated model; give --inputs SAMPLES with --against")
    source, reference = request.one(path), Source(model_path(other))
    with Session(request.db, create=False) as session, ProgressBar() as progress:
        found = check_against(session, source, request.machine, reference, inputs, images, tolerance, progress)
    if as_json:
        totals = {key: getattr(found, key) for key in ("agrees", "error", "cosine", "top1")}
        show_json({"model": source.path.stem} | totals | asdict(found))
    else:
        show_table(
            ["Output", ">Error", ">Cosine", ">Least cosine", ">Top-1 agreement"],
            (
                [
                    x.name,
                    f"{x.error:.2g}",
                    _shown(x.cosine, ".5f"),
                    _shown(x.least_cosine, ".5f"),
                    _shown(x.top1, ".1%"),
                ]
                for x in found.outputs
            ),
        )
        say(found.verdict)
    if not found.agrees:
        raise click.exceptions.Exit(DIFFERS)


def _shown(figure: float | None, form: str) -> str:
    return "" if figure is None else format(figure, form)


def _cells(row: SizeVerdict) -> list[str]:
    if row.error is None:
        return ["", f"{'not compared' if row.agrees else 'fails'}: {row.remark}"]
    return [f"{row.error:.2g}", "agrees" if row.agrees else "differs"]
