"""The two C programs of a package: an example, and a self-test with known outputs."""

import math
from collections.abc import Sequence
from typing import Any

from tilewright.build.c_text import c_type, rendered
from tilewright.build.header import elements_macro, pool_macro
from tilewright.build.known_outputs import Expectation, Samples, seed
from tilewright.build.manifest import Manifest


def example_source(manifest: Manifest) -> str:
    def model_source(model: dict[str, Any]) -> str:
        prints = [
            f'    printf("{model["name"]}: {t["member"]}[0] = %g\\n", (double)out_{t["member"]}[0]);'
            for t in model["outputs"]
            if math.prod(t["shape"])
        ]
        return rendered("example_model.c", prints="\n".join(prints), **_declarations(manifest, model))

    return _program("example.c", manifest, [model_source(model) for model in manifest["models"]])


def call_source(manifest: Manifest, model: dict[str, Any]) -> str:
    """The shortest program that runs one of the models."""
    reset = f"    {model['name']}_reset(&pools); /* once: the state lasts between runs */\n" * model["stateful"]
    return _program("call.c", manifest, [rendered("call_model.c", reset=reset, **_declarations(manifest, model))])


def self_test_source(manifest: Manifest, expected: Sequence[Expectation]) -> str:
    tests = [_model_test(manifest, *pair) for pair in zip(manifest["models"], expected, strict=True)]
    return _program("selftest.c", manifest, tests)


def _program(template: str, manifest: Manifest, models: list[str]) -> str:
    pools = []
    for pool in manifest["pools"]:
        macro = pool_macro(manifest, pool)
        size = f"{macro}_BYTES" if pool["bytes"] else 1
        pools.append(f"static _Alignas({macro}_ALIGNMENT) unsigned char pool_{pool['member']}[{size}];\n")
    static = manifest["library"] == manifest["static_library"]
    return rendered(
        template,
        name=manifest["name"],
        NAME=manifest["name"].upper(),
        header=manifest["header"],
        link=f"{manifest['library']} -lm" if static else f"{manifest['library']} -Wl,-rpath,.",
        pools="".join(pools),
        models="\n".join(models),
        calls="\n".join(f"    failed |= tw_try_{model['name']}();" for model in manifest["models"]),
    )


def _length(model: dict[str, Any], side: str, tensor: dict[str, Any]) -> str:
    """C has no empty arrays."""
    return elements_macro(model, side, tensor) if all(tensor["shape"]) else "1"


def _declarations(manifest: Manifest, model: dict[str, Any]) -> dict[str, str]:
    sides = {"inputs": "in", "outputs": "out"}
    tensors = [
        f"    static {c_type(t['dtype'])} {prefix}_{t['member']}[{_length(model, side, t)}];"
        for side, prefix in sides.items()
        for t in model[side]
    ]
    lists = {side: [f"{prefix}_{tensor['member']}" for tensor in model[side]] for side, prefix in sides.items()}
    lists["pools"] = [f"pool_{pool['member']}" for pool in manifest["pools"]]
    members = {group: ", ".join(names) or "NULL" for group, names in lists.items()}
    return {"name": model["name"], "tensors": "\n".join(tensors), **members}


def _model_test(manifest: Manifest, model: dict[str, Any], expected: Expectation) -> str:
    largest = expected.largest_index
    fills = [
        f"    fill(in_{t['member']}, {t['dtype'].upper()}, {math.prod(t['shape'])}, {seed(n)}, {largest});"
        for n, t in enumerate(model["inputs"])
    ]
    fills += [
        f"    in_{t['member']}[{k}] = {number + 0};"
        for t, number in zip(model["inputs"], expected.usual, strict=True)
        if number is not None
        for k in range(math.prod(t["shape"]))
    ]
    checks = [_check(model, t, known) for t, known in zip(model["outputs"], expected.outputs or [], strict=False)]
    status = "TW_INDEX_OUT_OF_RANGE" if expected.outputs is None else "TW_OK"
    declarations = _declarations(manifest, model)
    return rendered("selftest_model.c", fills="\n".join(fills), checks="".join(checks), status=status, **declarations)


def _check(model: dict[str, Any], tensor: dict[str, Any], known: Samples) -> str:
    if not known.values:
        return ""
    member, rows = tensor["member"], "".join(f"        {{{i}, {value!r}}},\n" for i, value in known.values.items())
    return (
        f"    static const sample known_{member}[] = {{\n{rows}    }};\n"
        f'    failed |= differs("{model["name"]}: {member}", out_{member}, {tensor["dtype"].upper()}, known_{member}, '
        f"{len(known.values)}, {known.allowed!r});\n"
    )
