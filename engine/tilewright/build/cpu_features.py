"""The bits by which a CPU reports the features that generated code may use. The runtime's host.c reads the words."""

from dataclasses import replace

from tilewright.targets import Target
from tilewright.targets.arm_features import HWCAPS

_WORDS: dict[str, list[dict[str, int]]] = {
    "x86_64": [
        {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "popcnt": 23, "avx": 28}
        | {"f16c": 29},
        {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512ifma": 21, "avx512cd": 28}
        | {"avx512bw": 30, "avx512vl": 31},
        {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11, "avx512bitalg": 12, "avx512vpopcntdq": 14},
        {"amx-bf16": 22, "avx512fp16": 23, "amx-tile": 24, "amx-int8": 25},
        {"avxvnni": 4, "avx512bf16": 5, "avxifma": 23},
        {"avxvnniint8": 4, "avxneconvert": 5, "avxvnniint16": 10},
        {"lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16, "tbm": 21},
    ],
    "aarch64": HWCAPS,
    "armv7": [{"neon": 12, "vfp3": 13, "vfp4": 16, "hwdiv-arm": 17, "d32": 19}],
}
_SAVED_REGISTERS = {"avx": 0x06, "avx512f": 0xE0, "amx-tile": 0x60000}


def needed_features(target: Target) -> list[str]:
    return [feature for word in _WORDS.get(target.architecture, []) for feature in word if target.has(feature)]


def needed_bits(*targets: Target) -> list[int]:
    """For the code of all of them."""
    target = replace(targets[0], features=tuple(feature for each in targets for feature in each.features))
    words = _WORDS.get(target.architecture, [{}])
    bits = [sum(1 << bit for feature, bit in word.items() if target.has(feature)) for word in words]
    if target.architecture == "x86_64":
        bits.append(sum(mask for feature, mask in _SAVED_REGISTERS.items() if target.has(feature)))
    return bits
