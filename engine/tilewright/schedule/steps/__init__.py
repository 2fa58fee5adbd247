"""The fifteen steps. A new one is a file here and a line in `STEPS`."""

from tilewright.schedule.state import Step
from tilewright.schedule.steps.annotate import Annotate
from tilewright.schedule.steps.cache import CacheRead, CacheWrite
from tilewright.schedule.steps.fuse import Fuse
from tilewright.schedule.steps.place import ComputeAt, ComputeInline, ComputeRoot
from tilewright.schedule.steps.pragma import Pragma
from tilewright.schedule.steps.reorder import Reorder
from tilewright.schedule.steps.rfactor import Rfactor
from tilewright.schedule.steps.split import FollowFusedSplit, FollowSplit, Split
from tilewright.schedule.steps.storage_align import StorageAlign
from tilewright.schedule.steps.tensorize import Tensorize

__all__ = [
    "Annotate",
    "CacheRead",
    "CacheWrite",
    "ComputeAt",
    "ComputeInline",
    "ComputeRoot",
    "FollowFusedSplit",
    "FollowSplit",
    "Fuse",
    "Pragma",
    "Reorder",
    "Rfactor",
    "Split",
    "StorageAlign",
    "Tensorize",
]

STEPS: dict[str, type[Step]] = {
    "split": Split,
    "follow_split": FollowSplit,
    "follow_fused_split": FollowFusedSplit,
    "fuse": Fuse,
    "reorder": Reorder,
    "annotation": Annotate,
    "compute_at": ComputeAt,
    "compute_root": ComputeRoot,
    "compute_inline": ComputeInline,
    "cache_read": CacheRead,
    "cache_write": CacheWrite,
    "rfactor": Rfactor,
    "pragma": Pragma,
    "storage_align": StorageAlign,
    "tensorize": Tensorize,
}
"""By the names under which records store them."""
