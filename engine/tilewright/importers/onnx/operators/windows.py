"""The attributes that convolutions and pools share."""

from collections.abc import Sequence

from tilewright.errors import UserError
from tilewright.graph.operators.windows import Sliding, Window
from tilewright.importers.onnx.call import Call


def auto_pad(call: Call) -> str:
    return call.choice("auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


def stated_windows(call: Call, sizes: Sequence[int]) -> list[Window]:
    """The windows with their explicit padding only."""
    rank, explicit = len(sizes), auto_pad(call) == "NOTSET"
    strides, dilations = (call.integers(name, ()) or [1] * rank for name in ("strides", "dilations"))
    pads = (call.integers("pads", ()) if explicit else ()) or [0] * 2 * rank
    if rank < 1 or len(strides) != rank or len(dilations) != rank or len(pads) != 2 * rank:
        raise UserError(f"its strides, dilations and pads do not fit a {rank}-dimensional window")
    ceil = explicit and call.flag("ceil_mode")
    return [Window(sizes[d], strides[d], dilations[d], pads[d], pads[rank + d], ceil) for d in range(rank)]


def sliding(call: Call, shape: Sequence[int], sizes: Sequence[int]) -> Sliding:
    windows, mode = stated_windows(call, sizes), auto_pad(call)
    if mode.startswith("SAME"):
        windows = [w.same(extent, lower=mode == "SAME_LOWER") for w, extent in zip(windows, shape[2:], strict=True)]
    return Sliding(tuple(windows))
