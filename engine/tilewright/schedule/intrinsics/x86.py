"""The dot products of AVX2 and AVX-512."""

from tilewright.schedule.intrinsics.intrinsic import Intrinsic, dot_product
from tilewright.tensor.dtype import DType

FAMILY = (Intrinsic("avx2.pmaddwd", ("avx2",), dot_product(8, 2, DType.INT16, DType.INT16, DType.INT32), 0.5),)
