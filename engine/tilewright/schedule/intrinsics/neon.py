"""The dot products of 64-bit Arm."""

from tilewright.schedule.intrinsics.intrinsic import Intrinsic

FAMILY: tuple[Intrinsic, ...] = ()
