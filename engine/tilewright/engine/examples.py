"""The bundled example models, written to the user's data folder when they are first asked for."""

import importlib
from dataclasses import dataclass
from pathlib import Path

from tilewright.records.connection import data_folder
from tilewright.whole_file import whole_file


@dataclass(frozen=True)
class Example:
    title: str
    description: str


EXAMPLES = {
    "cnn": Example("Small CNN", "Three residual blocks of 3×3 convolutions on a 32×32 image"),
    "mobile": Example("Mobile network", "Eight inverted residual blocks with depthwise convolutions, 128×128"),
    "transformer": Example("Small transformer", "Three encoder layers with four heads, on 64 tokens"),
}


def example_path(name: str) -> Path:
    path = data_folder() / "examples" / f"{name}.onnx"
    if not path.exists():
        model = importlib.import_module(f"tilewright_resources.examples.{name}").build()
        with whole_file(path) as stream:
            stream.write(model.SerializeToString())
    return path
