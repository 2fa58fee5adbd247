"""The dot products of Cortex-M cores."""

from tilewright.schedule.intrinsics.intrinsic import Intrinsic

FAMILY: tuple[Intrinsic, ...] = ()
