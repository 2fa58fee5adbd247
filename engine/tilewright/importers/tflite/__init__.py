"""TFLite models as graphs. Integer results are those of TFLite Micro, and of LiteRT where it has no kernel."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilewright.importers.tflite import description, reader, schema

__all__ = ["description", "reader", "schema"]


def __getattr__(name: str) -> Any:
    """The format's bindings take a tenth of a second to load, which only its own files should cost."""
    if name not in __all__:
        raise AttributeError(name)
    return importlib.import_module(f"{__name__}.{name}")
