"""Samples for a model's file."""

from tilewright.api.options import Source
from tilewright.importers.load import declared_inputs
from tilewright.quantizing.images import NOT_STATED, ImageSettings
from tilewright.quantizing.samples import GivenSamples, Samples

__all__ = ["GivenSamples", "ImageSettings", "Samples", "samples_for"]


def samples_for(source: Source, given: GivenSamples, images: ImageSettings = NOT_STATED) -> Samples:
    """Of the whole model's inputs. The source's shapes say what size images get."""
    return Samples(given, declared_inputs(source.path, source.signature), images, source.shapes)
