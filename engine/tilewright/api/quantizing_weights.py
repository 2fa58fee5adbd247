"""Quantising only a model's weights, by block."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.api.examples import model_path
from tilewright.api.options import Source
from tilewright.api.quantizing import float_model, naming, require_new_file
from tilewright.errors import UserError
from tilewright.quantizing.blocks import BITS, BLOCKS, USUAL_BLOCK, BlockedLayer, quantize_blocks
from tilewright.whole_file import whole_file

__all__ = ["USUAL_BLOCK", "BlockedLayer", "QuantizedWeights", "quantize_weights", "write_in_blocks"]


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
    result = write_in_blocks(Source(model_path(path)), Path(output), bits, block_size, keep)
    for warning in result.warnings:
        warnings.warn(warning, stacklevel=2)
    return result


def write_in_blocks(source: Source, output: Path, bits: int, block_size: int, keep: Sequence[str]) -> QuantizedWeights:
    if bits not in BITS:
        raise UserError(f"weights cannot be written in {bits} bits; choose 4 or 8")
    if block_size not in BLOCKS:
        raise UserError(f"a block cannot hold {block_size} weights; choose one of {', '.join(map(str, BLOCKS))}")
    require_new_file(output, source)
    model, _, remarks = float_model(source)
    before = model.ByteSize()
    with naming(source.path):
        layers = quantize_blocks(model, bits, block_size, [keep] if isinstance(keep, str) else keep)
    with whole_file(output) as stream:
        stream.write(data := model.SerializeToString())
    return QuantizedWeights(bits, block_size, before, len(data), tuple(layers), tuple(remarks))
