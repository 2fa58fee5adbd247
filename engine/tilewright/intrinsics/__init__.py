"""The instructions that compute a whole tile. A file here that lists some as its `FAMILY` needs no other mention.

The variants, the sketch rules, the prices and the code generators take all that they know of one from its `Intrinsic`.
"""

import importlib
import pkgutil

from tilewright.intrinsics.intrinsic import Intrinsic
from tilewright.targets.target import Target

__all__ = ["INTRINSICS", "Intrinsic", "intrinsics_of"]

_FILES = [importlib.import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]

INTRINSICS: dict[str, Intrinsic] = {x.name: x for file in _FILES for x in getattr(file, "FAMILY", ())}


def intrinsics_of(target: Target | None, *, in_tiles: bool = False) -> list[Intrinsic]:
    """Those that the target has, or with None all of them. AMX's come apart, so that they change no default."""
    return [x for x in INTRINSICS.values() if x.in_tiles == in_tiles and (target is None or x.runs_on(target))]
