"""How each tensor intrinsic is spelt in LLVM. A family is one file here, and one in `schedule/intrinsics`."""

from tilewright.codegen.llvm.intrinsics import cortex_m, neon, x86

SPELLINGS = x86.SPELLINGS | neon.SPELLINGS | cortex_m.SPELLINGS
