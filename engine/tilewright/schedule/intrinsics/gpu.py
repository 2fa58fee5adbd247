"""The matrix products of tensor cores."""

from tilewright.schedule.intrinsics.intrinsic import Intrinsic

FAMILY: tuple[Intrinsic, ...] = ()
