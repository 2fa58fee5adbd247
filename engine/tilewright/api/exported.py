"""An exported package as its user meets it: the files, the lines that call it, and its self-test."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.build.folder import MANIFEST
from tilewright.build.manifest import FORMAT, Manifest, linked_file, sizes_of
from tilewright.build.samples import call_source
from tilewright.build.sizes import shape_words
from tilewright.build.web import call_script, script_names
from tilewright.devices.self_test import SelfTest, run_self_test
from tilewright.errors import UserError
from tilewright.targets import Target, load_target, target_names

__all__ = ["File", "Package", "SelfTest", "read_package", "self_test"]

_PURPOSES = {
    MANIFEST: "Tensors and pools",
    "example.c": "Runs each model",
    "selftest.c": "Checks the results",
    "CMakeLists.txt": "For add_subdirectory",
    "report.md": "Speed and memory",
    "library.properties": "For Arduino",
    "library.json": "For PlatformIO",
    "zephyr/module.yml": "For Zephyr",
    "idf_component.yml": "For ESP-IDF",
}
_SCRIPTS = {
    "module": "Loads and calls it",
    "example": _PURPOSES["example.c"],
    "selftest": _PURPOSES["selftest.c"],
    "page": "Both, in a browser",
}


@dataclass(frozen=True)
class File:
    name: str
    bytes: int | None
    """None if it is no longer there."""
    purpose: str


@dataclass(frozen=True, eq=False)
class Package:
    folder: Path
    manifest: Manifest
    files: tuple[File, ...]

    @property
    def models(self) -> list[str]:
        return [model["name"] for model in self.manifest["models"]]

    def is_for(self, target: Target) -> bool:
        stated = self.manifest["target"]
        return [stated.get(key) for key in ("name", "triple", "cpu")] == [target.name, target.triple, target.cpu]

    def c_lines(self, model: str) -> str:
        """A whole program."""
        return call_source(self.manifest, self._entry(model))

    def python_lines(self, model: str) -> str | None:
        """None for a microcontroller's library, which has no loader."""
        loader, entry = f"{self.manifest['name']}_loader", self._entry(model)
        if f"{loader}.py" not in self.manifest["files"]:
            return None
        lines = ["import sys", "import numpy as np", "", f"sys.path.insert(0, {str(self.folder)!r})"]
        lines += [f"from {loader} import Library", "", f"model = Library().model({model!r})", "outputs = model.run({"]
        lines += [f"    {tensor['name']!r}: {_zeros(entry, tensor)}," for tensor in entry["inputs"]]
        prints = (f"print(outputs[{x['name']!r}])  # {x['dtype']}{shape_words(entry, x)}" for x in entry["outputs"])
        return "\n".join([*lines, "})", *prints, ""])

    def script_lines(self, model: str) -> str:
        """A whole program in JavaScript, for a package that has a `module`."""
        return call_script(self.manifest, [self._entry(model)])

    def _entry(self, model: str) -> dict[str, Any]:
        entry: dict[str, Any] = self.manifest["models"][self.models.index(model)]
        return entry


def read_package(folder: Path) -> Package:
    folder = folder.absolute()
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except OSError as error:
        raise UserError(f"'{folder}' holds no exported library: {MANIFEST}: {error.strerror}") from error
    except (ValueError, RecursionError):
        manifest = None
    match manifest:
        case {"format": int(version), "name": str(name), "files": dict(listed), "models": list(), "target": dict()}:
            if version == FORMAT and all(manifest.get(key) in listed for key in ("library", "static_library")):
                purposes = _purposes(manifest, name)
                names = dict.fromkeys([*(known for known in purposes if known in (*listed, MANIFEST)), *listed])
                return Package(folder, manifest, tuple(File(x, _size(folder / x), purposes.get(x, "")) for x in names))
    raise UserError(f"'{folder / MANIFEST}' is damaged, or is of a newer Tilewright; export the library again")


def self_test(
    folder: Path | str, *, target: Target | Path | str | None = None, device: str | None = None, cc: str | None = None
) -> SelfTest:
    """Builds and runs an exported folder's self-test: on `device`, or else here or under an emulator.

    `target` is needed only for a profile whose processor no built-in target has.
    """
    package = read_package(Path(folder))
    manifest, stated = package.manifest, package.manifest["target"]
    needed = (
        manifest["library"],
        linked_file(manifest),
        manifest["static_library"],
        manifest.get("header"),
        "selftest.c",
        *(script_names(manifest["name"])[part] for part in ("module", "selftest")),
    )
    if missing := [file.name for file in package.files if file.bytes is None and file.name in needed]:
        raise UserError(f"'{package.folder}' has lost {', '.join(missing)}; export the library again")
    known = target if isinstance(target, Target) else load_target(target) if target else _built_in(manifest)
    if known.triple != stated.get("triple"):
        raise UserError(f"the library is for {stated.get('triple')}, and target '{known.name}' is {known.triple}")
    try:
        return run_self_test(package.folder, manifest, known, device, cc)
    except UserError as error:
        raise UserError(f"the self-test for '{known.name}' cannot run: {error}") from error


def _built_in(manifest: Manifest) -> Target:
    stated = manifest["target"]
    wanted = stated.get("triple"), manifest.get("gpu"), manifest["library"].endswith(".c")
    like = [x for x in map(load_target, target_names()) if (x.triple, x.gpu and x.gpu.api, x.source) == wanted]
    if not like:
        raise UserError(f"no built-in target is like '{stated.get('name')}'; give its profile with --target")
    return min(like, key=lambda x: (x.cpu != stated.get("cpu"), x.name != stated.get("name")))


def _purposes(manifest: Manifest, name: str) -> Mapping[str, str]:
    library, static = manifest["library"], manifest["static_library"]
    own = {library: "The library, as C" if library.endswith(".c") else "The library"}
    own.setdefault(static, "The same, static")
    own.setdefault(linked_file(manifest), "Links the DLL")
    own |= {manifest.get("header", ""): "For C and C++", f"{name}_loader.py": "A Python loader"}
    if "module" in manifest:
        own |= {manifest["header"]: "For TypeScript"} | {file: _SCRIPTS[x] for x, file in script_names(name).items()}
    return own | _PURPOSES | {f"{name}Config.cmake": "For find_package"}


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None


def _zeros(model: dict[str, Any], tensor: Mapping[str, Any]) -> str:
    """The loader takes bfloat16 as its bits."""
    dtype = {"bool": "bool_", "bfloat16": "uint16"}.get(tensor["dtype"], tensor["dtype"])
    typical = {size["name"]: size["typical"] for size in sizes_of(model, "inputs")}
    return f"np.zeros({tuple(typical.get(n, n) for n in tensor.get('dimensions', tensor['shape']))}, np.{dtype})"
