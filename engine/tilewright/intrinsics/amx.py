"""The matrix products of Intel's AMX. A row of `b` holds one word's share of the sum for each column."""

from dataclasses import replace

from tilewright.intrinsics.intrinsic import Intrinsic, product
from tilewright.targets import Target
from tilewright.tensor import DType

ROWS, ROW_BYTES = 16, 64
"""Of every tile register."""
ACCUMULATORS = 4
"""Of the eight registers. Each operand has two of the others."""


def _tiles(name: str, feature: str, left: DType, right: DType, precision: str | None = None) -> Intrinsic:
    pattern = product("irs,rjs->ij", {"i": ROWS, "j": ROW_BYTES // 4, "r": ROWS, "s": 4 // left.bytes}, left, right)
    return Intrinsic(f"amx.{name}", ("amx-tile", feature), pattern, name, 16, precision=precision, in_tiles=True)


def without_amx(target: Target) -> Target:
    return replace(target, features=tuple(x for x in target.features if not x.startswith("+amx")))


FAMILY = (
    _tiles("tdpbusd", "amx-int8", DType.UINT8, DType.INT8),
    _tiles("tdpbssd", "amx-int8", DType.INT8, DType.INT8),
    _tiles("tdpbuud", "amx-int8", DType.UINT8, DType.UINT8),
    _tiles("tdpbf16ps", "amx-bf16", DType.BFLOAT16, DType.BFLOAT16, "bf16"),
)
