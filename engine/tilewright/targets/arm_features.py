"""The optional instructions of 64-bit Arm, as each system reports them. LLVM's own report leaves these out."""

import ctypes

from tilewright.targets.processors import apple_number

HWCAPS = [
    {"fp-armv8": 0, "neon": 1, "fullfp16": 10, "rdm": 12, "dotprod": 20, "sve": 22, "fp16fml": 23},
    {"sve2": 1, "i8mm": 13, "bf16": 14},
]
"""Each feature's bit in Linux's AT_HWCAP and AT_HWCAP2."""

_AT_HWCAPS = (16, 26)
_SYSCTLS = {"i8mm": "hw.optional.arm.FEAT_I8MM", "bf16": "hw.optional.arm.FEAT_BF16"}
_WINDOWS_NUMBERS = {"dotprod": 43, "i8mm": 66, "bf16": 68}


def arm_features(system: str) -> dict[str, bool]:
    """Whether this computer has each feature that its system can be asked about."""
    if system == "macos":
        return {"neon": True, "dotprod": True} | {name: bool(apple_number(key)) for name, key in _SYSCTLS.items()}
    if system == "windows":
        is_present = ctypes.CDLL("kernel32").IsProcessorFeaturePresent
        return {"neon": True} | {name: bool(is_present(number)) for name, number in _WINDOWS_NUMBERS.items()}
    words = map(ctypes.CDLL(None).getauxval, map(ctypes.c_ulong, _AT_HWCAPS))
    return {name: bool(word >> n & 1) for word, bits in zip(words, HWCAPS, strict=True) for name, n in bits.items()}
