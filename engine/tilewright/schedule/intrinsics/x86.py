"""The dot products of x86.

`pmaddubsw` is left out: it saturates at 16 bits. Without VNNI, 8-bit operands are widened for `pmaddwd`.
"""

from tilewright.schedule.intrinsics.intrinsic import Intrinsic, dot_product
from tilewright.tensor.dtype import DType

_BYTES = (4, DType.UINT8, DType.INT8, DType.INT32)
_WORDS = (2, DType.INT16, DType.INT16, DType.INT32)
_BFLOATS = (2, DType.BFLOAT16, DType.BFLOAT16, DType.FLOAT32)

FAMILY = (
    Intrinsic("avx512.vpdpbusd", ("avx512vnni", "avx512bw"), dot_product(16, *_BYTES), 1.0),
    Intrinsic("avx512.vpdpwssd", ("avx512vnni", "avx512bw"), dot_product(16, *_WORDS), 1.0),
    Intrinsic("avx512.pmaddwd", ("avx512bw",), dot_product(16, *_WORDS), 1.2),
    Intrinsic("avx512.vdpbf16ps", ("avx512bf16", "avx512bw"), dot_product(16, *_BFLOATS), 1.0),
    Intrinsic("avx512vl.vpdpbusd", ("avx512vnni", "avx512vl"), dot_product(8, *_BYTES), 0.55),
    Intrinsic("avxvnni.vpdpbusd", ("avxvnni",), dot_product(8, *_BYTES), 0.55),
    Intrinsic("avxvnni.vpdpwssd", ("avxvnni",), dot_product(8, *_WORDS), 0.55),
    Intrinsic("avx2.pmaddwd", ("avx2",), dot_product(8, *_WORDS), 0.65),
    Intrinsic("sse2.pmaddwd", ("sse2",), dot_product(4, *_WORDS), 0.65),
)
