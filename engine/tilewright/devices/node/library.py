"""A WebAssembly library, run in Node through its own ES module. It is called as the Python loader's is."""

import json
import math
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tilewright.build.folder import MANIFEST
from tilewright.build.web import module_source
from tilewright.devices.node.process import NodeProcess, Thrown
from tilewright.tensor import Array, DType
from tilewright_resources.loader import RunError


class NodeLibrary:
    """It has one model, and stands for that too."""

    def __init__(self, folder: Path) -> None:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        (self._entry,), self._node = manifest["models"], NodeProcess()
        self.context: dict[str, Any] = self._entry.get("context", {})
        (module := folder / "module.mjs").write_text(module_source(manifest), "utf-8")
        self._ask("load", url=module.resolve().as_uri())

    def model(self) -> "NodeLibrary":
        return self

    def close(self) -> None:
        self._node.close()

    @property
    def length(self) -> int:
        return int(self._ask("length")[0])

    def reset(self) -> None:
        self._ask("reset")

    def rewind(self, length: int) -> None:
        self._ask("rewind", length=operator.index(length))

    def seed(self, seed: int) -> None:
        self._ask("seed", seed=str(seed))

    def run(self, arrays: Sequence[Array]) -> dict[str, Array]:
        (shapes, block), outputs = self._ask("run", arrays), {}
        for tensor, shape in zip(self._entry["outputs"], shapes, strict=True):
            dtype = DType(tensor["dtype"])
            size = math.prod(shape) * dtype.bytes
            outputs[tensor["name"]], block = block[:size].copy().view(dtype.numpy).reshape(shape), block[size:]
        return outputs

    def bind(self, arrays: Sequence[Array]) -> Callable[[], float]:
        """A call that gives its own seconds, as Node counts them."""
        self._ask("bind", arrays)
        return lambda: float(self._ask("time")[0])

    def profile(self, arrays: Sequence[Array]) -> list[tuple[str, float]]:
        return [(x["step"], x["seconds"]) for x in self._ask("profile", arrays)[0]]

    def _ask(self, verb: str, arrays: Sequence[Array] = (), **fields: object) -> tuple[Any, Array]:
        for tensor, array in zip(self._entry["inputs"], arrays, strict=False):
            if array.dtype.name != tensor["dtype"]:
                raise ValueError(f"input '{tensor['name']}' must be {tensor['dtype']}, but is {array.dtype}")
        try:
            return self._node.ask(verb, arrays, shapes=[array.shape for array in arrays], **fields)
        except Thrown as thrown:
            error = RunError(self._entry["name"], thrown.status, thrown.detail)
            raise (error if thrown.status else ValueError(str(thrown))) from None
