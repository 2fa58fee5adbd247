"""The matrix products of tensor cores, in LLVM."""

from tilewright.codegen.llvm.intrinsics.spelling import Spelling

SPELLINGS: dict[str, Spelling] = {}
