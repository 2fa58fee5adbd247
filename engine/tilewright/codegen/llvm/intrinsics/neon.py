"""The dot products of 64-bit Arm, in LLVM."""

from tilewright.codegen.llvm.intrinsics.spelling import Spelling

SPELLINGS: dict[str, Spelling] = {}
