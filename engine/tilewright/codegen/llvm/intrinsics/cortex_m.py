"""The dot products of Cortex-M cores, in LLVM."""

from tilewright.codegen.llvm.intrinsics.spelling import Spelling

SPELLINGS: dict[str, Spelling] = {}
