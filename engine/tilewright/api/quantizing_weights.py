"""Quantising only a model's weights, by block."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.api import flags
from tilewright.api.examples import model_path
from tilewright.api.flags import USUAL_BLOCK
from tilewright.api.options import Recipe, Source
from tilewright.api.quantizing import float_model, naming, require_new_file
from tilewright.errors import UserError
from tilewright.quantizing.blocks import BlockedLayer, quantize_blocks
from tilewright.whole_file import whole_file

__all__ = ["BlockedLayer", "QuantizedWeights", "quantize_weights", "write_in_blocks"]


@dataclass(frozen=True)
class QuantizedWeights:
    bits: int
    block_size: int
    bytes_before: int
    bytes_after: int
    layers: tuple[BlockedLayer, ...]
    warnings: tuple[str, ...]


def quantize_weights(
    path: Path | str, output: Path | str, *, bits: int = 4, block_size: int = USUAL_BLOCK, keep: Sequence[str] = ()
) -> QuantizedWeights:
    """Writes a float model with weights of 4 or 8 bits, as `tilewright quantize --weights` does.

    The nodes that `keep` names stay in float.
    """
    floats = dict.fromkeys([keep] if isinstance(keep, str) else keep, "float")
    try:
        recipe = Recipe(layers=floats, weights=flags.weight_bits(bits), block_size=flags.block_size(block_size))
    except ValueError as error:
        raise UserError(str(error)) from None
    result = write_in_blocks(Source(model_path(path)), Path(output), recipe)
    for warning in result.warnings:
        warnings.warn(warning, stacklevel=2)
    return result


def write_in_blocks(source: Source, output: Path | None, recipe: Recipe) -> QuantizedWeights:
    """Without an output, it only says what would be written."""
    assert recipe.weights is not None
    bits, block = recipe.weights, recipe.block_size or USUAL_BLOCK
    if output:
        require_new_file(output, source)
    model, _, remarks = float_model(source)
    before = model.ByteSize()
    with naming(source.path):
        layers = quantize_blocks(model, bits, block, recipe.in_effect.layers)
    if output:
        with whole_file(output) as stream:
            stream.write(model.SerializeToString())
    return QuantizedWeights(bits, block, before, model.ByteSize(), tuple(layers), tuple(remarks))
