"""Figures as people read them."""

from typing import NamedTuple

from tilewright.tensor.printing import shape_text as shape_text

_MOVEMENTS = {"reshape", "transpose", "flatten", "squeeze", "unsqueeze", "expand_dims", "cast", "identity"}
_LONGEST_LABEL = 24


class Rates(NamedTuple):
    """How speeds are written for a device: an amount for each of its units, over `scale`."""

    scale: float
    flops: str
    bytes: str


def rates(unit: str) -> Rates:
    each = unit.removesuffix("s")
    return Rates(1e9, "GFLOP/s", "GB/s") if unit == "seconds" else Rates(1, f"Op/{each}", f"B/{each}")


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= 0.9995 * scale:
            return f"{figure(seconds / scale)} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def size(count: float) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{figure(count / scale)} {unit}"
    return f"{count:.0f} B"


def figure(value: float) -> str:
    """Three significant digits, or all those before the point."""
    return f"{value:,.{2 if value < 9.995 else 1 if value < 99.95 else 0}f}"


def percent(share: float) -> str:
    return f"{share:.1%}" if 0 < share < 0.0995 else f"{share:.0%}"


def brief_label(label: str) -> str:
    """A kernel's operators, without those that only move data, and cut short: `MatMul+Add+ReduceMean+…`."""
    names = label.split("+")
    names = [name for name in names if name.lower() not in _MOVEMENTS] or names
    for count in range(len(names), 0, -1):
        if len(text := "+".join(names[:count] + ["…"] * (count < len(names)))) <= _LONGEST_LABEL:
            break
    return text


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def cost(amount: float, unit: str) -> str:
    """A time, in the unit that a device measures."""
    return duration(amount) if unit == "seconds" else f"{amount:,.0f} {unit}"
