"""What the applications see of a library's RAM and flash."""

from tilewright.build.footprint import Footprint, Usage

__all__ = ["Footprint", "Usage"]
