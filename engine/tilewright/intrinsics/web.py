"""The one dot product of WebAssembly's SIMD, `i32x4.dot_i16x8_s`."""

from tilewright.intrinsics.intrinsic import Intrinsic, dot_product
from tilewright.tensor import DType

_DOT = """
    %products = call $total @llvm.wasm.dot($a %a, $b %b)
    %sum = add $total %total, %products
"""

FAMILY = (Intrinsic("wasm.dot", ("simd128",), dot_product(4, 2, DType.INT16, DType.INT16), _DOT, 0.65),)
