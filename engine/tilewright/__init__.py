"""Tilewright: an auto-scheduling compiler for neural networks.

The names in `__all__` and `tilewright.onnx_backend` are public, and everything else is private. Each is imported when
it is first used, so that a worker process or `tilewright --help` loads only what it needs.
"""

# ruff: noqa: F405
import importlib
from typing import TYPE_CHECKING, Any

from tilewright.errors import IllegalStep, UnsupportedModel, UserError

if TYPE_CHECKING:
    from tilewright.api import te
    from tilewright.api.describing import describe
    from tilewright.api.exported import self_test
    from tilewright.api.projects.build import build_project
    from tilewright.api.public import Kernel, Model, from_tensors, load
    from tilewright.api.quantizing import quantize
    from tilewright.api.quantizing_weights import quantize_weights
    from tilewright.rules.custom import register_rule
    from tilewright.schedule.schedule import Schedule
    from tilewright.schedule.state import State
    from tilewright.schedule.steps import *  # noqa: F403
    from tilewright.targets.target import Target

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
    "IllegalStep",
    "Kernel",
    "Model",
    "Pragma",
    "Reorder",
    "Rfactor",
    "Schedule",
    "Split",
    "State",
    "StorageAlign",
    "Target",
    "Tensorize",
    "UnsupportedModel",
    "UserError",
    "build_project",
    "describe",
    "from_tensors",
    "load",
    "quantize",
    "quantize_weights",
    "register_rule",
    "self_test",
    "te",
]

_HOMES = {
    **dict.fromkeys(("Kernel", "Model", "from_tensors", "load"), "api.public"),
    "self_test": "api.exported",
    "build_project": "api.projects.build",
    "Schedule": "schedule.schedule",
    "State": "schedule.state",
    "Target": "targets.target",
    "describe": "api.describing",
    "quantize": "api.quantizing",
    "quantize_weights": "api.quantizing_weights",
    "register_rule": "rules.custom",
}
"""The other public names are steps."""


def __getattr__(name: str) -> Any:
    if name == "te":
        return importlib.import_module("tilewright.api.te")
    if name in __all__:
        return getattr(importlib.import_module(f"tilewright.{_HOMES.get(name, 'schedule.steps')}"), name)
    raise AttributeError(f"module 'tilewright' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
