"""Samples for a model's file."""

from pathlib import Path

from tilewright.api.options import Source
from tilewright.errors import UserError
from tilewright.graph import Graph
from tilewright.importers.array_files import by_name, stored_arrays
from tilewright.importers.load import declared_inputs
from tilewright.quantizing.images import NOT_STATED, ImageSettings
from tilewright.quantizing.samples import GivenSamples, Samples, is_image, sample_files

__all__ = ["GivenSamples", "ImageSettings", "Samples", "are_samples", "holds_images", "is_image", "samples_for"]


def samples_for(source: Source, given: GivenSamples, images: ImageSettings = NOT_STATED) -> Samples:
    """Of the whole model's inputs. The source's shapes say what size images get."""
    return Samples(given, declared_inputs(source.path, source.signature), images, source.shapes)


def holds_images(path: Path) -> bool:
    try:
        return is_image(sample_files(path, prefer_images=True)[0])
    except UserError:
        return False


def are_samples(path: Path, graph: Graph) -> bool:
    """Whether a file of arrays holds samples, and not the inputs of one call."""
    try:
        arrays = stored_arrays(path)
        named = arrays if arrays.keys() >= set(graph.inputs) else by_name(arrays, graph.inputs)
    except UserError:
        return False
    for name in graph.inputs:
        shape, wanted = named[name].shape, graph.values[name].shape
        if len(shape) == len(wanted) + 1:
            continue
        if not (wanted[:1] == (1,) and len(shape) == len(wanted) and shape[0] > 1):
            return False
    return True
