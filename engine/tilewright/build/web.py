"""What goes with a WebAssembly library: its ES module, that one's types, an example and a self-test."""

import json
import math
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.build.c_text import rendered
from tilewright.build.known_outputs import Case, Expectation, seed
from tilewright.build.manifest import Manifest, sizes_of
from tilewright.build.sizes import shape_words
from tilewright.errors import UserError
from tilewright.tensor import DType

SCRIPTS = Path(str(resources.files("tilewright_resources") / "web"))
_ADDRESSES = 1 << 32
_OF_LIBRARY = ("name", "fingerprint", "weights_crc", "pools")
_OF_MODEL = ("name", "inputs", "outputs", "sizes", "stateful", "random", "context", "steps")

Entry = dict[str, Any]
"""A model or a tensor, as the manifest has it."""


def script_names(name: str) -> dict[str, str]:
    """By their parts. The module has the library's name, so the others give way."""
    others = {part: f"{part}{'_2' * (name.lower() == part)}.mjs" for part in ("example", "selftest")}
    return {"module": f"{name}.mjs", **others, "page": "example.html"}


def web_sources(manifest: Manifest, expected: Sequence[Expectation]) -> dict[str, str]:
    """By file name."""
    names = script_names(manifest["name"])
    return {
        names["module"]: module_source(manifest),
        manifest["header"]: _declarations(manifest),
        names["example"]: call_script(manifest, manifest["models"]),
        names["selftest"]: _self_test(manifest, expected),
        names["page"]: rendered("example.html", name=manifest["name"], **names),
    }


def module_source(manifest: Manifest) -> str:
    """Users' names go into it only as JSON strings, and never as keys."""
    _require_room(manifest)
    models = [{key: model[key] for key in _OF_MODEL if key in model} for model in manifest["models"]]
    library = {key: manifest[key] for key in _OF_LIBRARY} | {"models": models}
    return (
        f"// {manifest['name']}, exported by Tilewright. {manifest['header']} describes this module.\n"
        f"const LIBRARY = {json.dumps(library)};\n"
        f'const locate = () => new URL("./{manifest["library"]}", import.meta.url); // as bundlers recognise it\n\n'
    ) + (SCRIPTS / "module.mjs").read_text("utf-8")


def call_script(manifest: Manifest, models: Sequence[Entry]) -> str:
    """A whole program that runs each of these models once."""
    lines = [
        f'import {{ load }} from "./{script_names(manifest["name"])["module"]}";',
        "",
        "const model = await load();",
    ]
    for number, model in enumerate(models):
        called = "model" if model is manifest["models"][0] else f'model.model("{model["name"]}")'
        typical = {size["name"]: size["typical"] for size in sizes_of(model, "inputs")}
        results = f"outputs{number + 1 if number else ''}"
        lines.append(f"const {results} = {called}.run({{")
        for tensor in model["inputs"]:
            shape = _shape_at(tensor, typical)
            data = f"new {_array(tensor)}({' * '.join(map(str, shape)) or 1})"
            value = f"{{ data: {data}, shape: {shape} }}" if "dimensions" in tensor else data
            lines.append(f"  {_key(tensor['name'])}: {value},")
        lines.append("});")
        for name in (json.dumps(tensor["name"]) for tensor in model["outputs"]):
            lines.append(f"console.log({name}, {results}[{name}].shape, {results}[{name}][0]);")
    return "\n".join([*lines, ""])


def _require_room(manifest: Manifest) -> None:
    tensors = (x for model in manifest["models"] for side in ("inputs", "outputs") for x in model[side])
    needed = sum(math.prod(x["shape"]) * DType(x["dtype"]).bytes for x in tensors)
    if (needed := needed + sum(pool["bytes"] for pool in (*manifest["pools"], *manifest["owned_pools"]))) >= _ADDRESSES:
        raise UserError(
            f"the library needs {needed:,} bytes of memory, and WebAssembly has 4 GiB; "
            "give narrower ranges in --shape, or a shorter --context"
        )


def _key(name: str) -> str:
    """In an object's literal, `"__proto__"` would set the prototype."""
    return f"[{json.dumps(name)}]" if name == "__proto__" else json.dumps(name)


def _array(tensor: Entry) -> str:
    dtype = DType(tensor["dtype"])
    name = "uint16" if dtype.is_half else "uint8" if dtype is DType.BOOL else dtype.value
    return f"{'Big' * name.endswith('int64')}{name.capitalize()}Array"


def _shape_at(tensor: Entry, sizes: dict[str, int]) -> list[int]:
    """Of an input."""
    return [sizes.get(form, form) for form in tensor.get("dimensions") or tensor["shape"]]


def _declarations(manifest: Manifest) -> str:
    lines = ["export interface Models {"]
    for model in manifest["models"]:
        lines.append(f'  "{model["name"]}": {{')
        for side, kind in (("inputs", "Input"), ("outputs", "Output")):
            lines.append(f"    {side}: {{")
            for name, tensor in {tensor["name"]: tensor for tensor in model[side]}.items():
                clamped = " | Uint8ClampedArray" * (tensor["dtype"] == "uint8" and side == "inputs")
                lines.append(f"      /** {tensor['dtype']}{shape_words(model, tensor).replace('*', ' x ')} */")
                lines.append(f"      {json.dumps(name)}: {kind}<{_array(tensor)}{clamped}>;")
            lines.append("    };")
        lines.append("  };")
    lines += ["}", f'export type FirstModel = "{manifest["models"][0]["name"]}";', "", ""]
    return "\n".join(lines) + (SCRIPTS / "module.d.mts").read_text("utf-8")


def _self_test(manifest: Manifest, expected: Sequence[Expectation]) -> str:
    pairs, names = zip(manifest["models"], expected, strict=True), script_names(manifest["name"])
    cases = [(model["name"], [_case(model, case) for case in own]) for model, own in pairs]
    return (
        "// Runs each model on generated inputs, and compares samples of its outputs with Tilewright's evaluator's.\n"
        f"// Run `node {names['selftest']}`, or import it in a page.\n"
        f'import {{ RunError, load }} from "./{names["module"]}";\n\nconst CASES = {json.dumps(cases)};\n\n'
    ) + (SCRIPTS / "selftest.mjs").read_text("utf-8")


def _case(model: Entry, case: Case) -> dict[str, Any]:
    sizes = {size["name"]: n for size, n in zip(sizes_of(model, "inputs"), case.sizes, strict=True)}
    inputs = [
        {"shape": _shape_at(tensor, sizes), "seed": seed(n), "usual": usual and _element(usual, tensor)}
        for n, (tensor, usual) in enumerate(zip(model["inputs"], case.usual, strict=True))
    ]
    known = [{"samples": [*x.values.items()], "allowed": x.allowed} for x in case.outputs or ()]
    outputs = None if case.outputs is None else known[: len(model["outputs"])]
    return {"inputs": inputs, "largestIndex": case.largest_index, "outputs": outputs}


def _element(number: float, tensor: Entry) -> float:
    """As its typed array holds it."""
    dtype = DType(tensor["dtype"])
    return int(np.array(number, dtype.numpy).view(np.uint16)) if dtype.is_half else float(number)
