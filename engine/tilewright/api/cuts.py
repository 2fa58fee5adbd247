"""Finding the part of a refused model that compiles."""

from collections.abc import Iterable
from dataclasses import replace

from tilewright.api.options import Source
from tilewright.api.sources import read_graph
from tilewright.errors import UserError
from tilewright.importers.description import Description
from tilewright.importers.load import describe_file
from tilewright.importers.refusals import UnsupportedNodes
from tilewright.importers.shapes import MissingShapes

_MOST_TRIES = 16


def cut_before(source: Source, refusal: UnsupportedNodes) -> tuple[str, ...]:
    """Outputs with which the model is read, or lacks only shapes.

    The refusal's own tensors may not do: one may have a type that no output can have, and without shapes not every
    cause is known. So each cut is tried, and moved back until it holds.
    """
    description = describe_file(source.path, source.signature)
    for _ in range(_MOST_TRIES):
        refused = [name for name in refusal.causes if isinstance(name, str)]
        outputs = tuple(dict.fromkeys([*refusal.cut_outputs, *_before(description, refused, source.cut_inputs)]))
        if not (outputs := tuple(name for name in outputs if name not in refused)):
            break
        try:
            read_graph(replace(source, cut_outputs=outputs))
        except UnsupportedNodes as again:
            refusal = again
            continue
        except MissingShapes:
            pass
        return outputs
    raise UserError(f"{source.path.name} computes nothing before the nodes that are refused; cut its inputs after them")


def _before(description: Description, names: Iterable[str], inputs: Iterable[str]) -> list[str]:
    """The computed tensors from which these are made."""
    given = {*description.inputs, *(description.named.get(name) for name in inputs)}
    varying = set(given)
    for number in description.main:
        if not varying.isdisjoint(description.sources(number)):
            varying.update(description.nodes[number].writes)
    tensors = (description.named[name] for name in names if name in description.named)
    makers = (description.producers[k] for k in tensors if k in description.producers and k not in given)
    return [description.tensors[k].name for n in makers for k in description.nodes[n].reads if k in varying - given]
