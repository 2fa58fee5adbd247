"""The two C programs of a package: an example, and a self-test with known outputs."""

import math
from collections.abc import Sequence
from textwrap import indent
from typing import Any

import numpy as np

from tilewright.build.c_text import c_type, rendered
from tilewright.build.header import elements_macro, pool_macro, size_macro
from tilewright.build.known_outputs import Case, Expectation, Samples, seed
from tilewright.build.manifest import SIZES, Manifest, sizes_of
from tilewright.tensor import DType

_MOST_STATIC_BYTES = 1 << 30
"""Linkers reach no further than 2 GiB."""


def example_source(manifest: Manifest) -> str:
    def model_source(model: dict[str, Any]) -> str:
        prints = [
            f'    printf("{model["name"]}: {t["member"]}[0] = %g\\n", (double)out_{t["member"]}[0]);'
            for t in model["outputs"]
            if math.prod(t["shape"])
        ]
        return rendered(
            "example_model.c", prints="\n".join([*_shape_prints(model), *prints]), **declarations(manifest, model)
        )

    return _program("example.c", manifest, [model_source(model) for model in manifest["models"]])


def call_source(manifest: Manifest, model: dict[str, Any]) -> str:
    """The shortest program that runs one of the models."""
    reset = f"    {model['name']}_reset(&pools); /* once: the state lasts between runs */\n" * model["stateful"]
    return _program("call.c", manifest, [rendered("call_model.c", reset=reset, **declarations(manifest, model))])


def self_test_source(manifest: Manifest, expected: Sequence[Expectation]) -> str:
    tests = [_model_test(manifest, *pair) for pair in zip(manifest["models"], expected, strict=True)]
    calls, name = _calls(manifest), manifest["name"]
    if versions := [version["name"] for version in manifest.get("cpu_versions", ())]:
        again = (
            rendered("selftest_version.c", name=name, version=x, calls=indent(calls, "    ")) for x in versions[1:]
        )
        calls = f'    {name}_set_cpu_version("{versions[0]}");\n    puts("{versions[0]}:");\n{calls}\n{"".join(again)}'
    return _program("selftest.c", manifest, tests, calls)


def pool_definitions(manifest: Manifest) -> str:
    pools = []
    for pool in manifest["pools"]:
        macro = pool_macro(manifest, pool)
        size = f"{macro}_BYTES" if pool["bytes"] else 1
        in_place = f"static _Alignas({macro}_ALIGNMENT) unsigned char pool_{pool['member']}[{size}];\n"
        pools.append(rendered("huge_pool.c", member=pool["member"], macro=macro) if _is_huge(pool) else in_place)
    return "".join(pools)


def pool_pointers(manifest: Manifest) -> str:
    """What a struct of pools is initialised with."""
    return ", ".join(f"pool_{pool['member']}{'()' * _is_huge(pool)}" for pool in manifest["pools"]) or "NULL"


def link_words(manifest: Manifest) -> str:
    if "import_library" in manifest:
        return str(manifest["import_library"])
    return str(manifest["library"]) + (" -lm" if manifest["library"] == manifest["static_library"] else " -Wl,-rpath,.")


def _program(template: str, manifest: Manifest, models: list[str], calls: str = "") -> str:
    return rendered(
        template,
        name=manifest["name"],
        NAME=manifest["name"].upper(),
        header=manifest["header"],
        link=link_words(manifest),
        pools=pool_definitions(manifest),
        models="\n".join(models),
        calls=calls or _calls(manifest),
    )


def _calls(manifest: Manifest) -> str:
    return "\n".join(f"    failed |= tw_try_{model['name']}();" for model in manifest["models"])


def _is_huge(pool: dict[str, Any]) -> bool:
    return bool(pool["bytes"] > _MOST_STATIC_BYTES)


def _length(model: dict[str, Any], side: str, tensor: dict[str, Any]) -> str:
    """C has no empty arrays."""
    return elements_macro(model, side, tensor) if all(tensor["shape"]) else "1"


def declarations(manifest: Manifest, model: dict[str, Any]) -> dict[str, str]:
    name, sides = model["name"], {"inputs": "in", "outputs": "out"}
    tensors = [
        f"    {c_type(t['dtype'])} *{prefix}_{t['member']} = {t['accessor']}(&pools);"
        if "accessor" in t
        else f"    static {c_type(t['dtype'])} {prefix}_{t['member']}[{_length(model, side, t)}];"
        for side, prefix in sides.items()
        for t in model[side]
    ]
    lists = {side: [f"{prefix}_{tensor['member']}" for tensor in model[side]] for side, prefix in sides.items()}
    if given := sizes_of(model, "inputs"):
        typical = ", ".join(f".{size['member']} = {size['typical']}" for size in given)
        tensors.append(f"    {name}_sizes sizes = {{{typical}}};")
        lists["inputs"].append("&sizes")
    if sizes_of(model, "outputs"):
        tensors.append(f"    {name}_found found = {{0}};")
        lists["outputs"].append("&found")
    members = {group: ", ".join(names) or "NULL" for group, names in lists.items()}
    return {"name": name, "tensors": "\n".join(tensors), "pools": pool_pointers(manifest), **members}


def _shape_prints(model: dict[str, Any]) -> list[str]:
    varying = [tensor for tensor in model["outputs"] if "dimensions" in tensor]
    sizes = ", ".join(word for side, word in (("inputs", "&sizes"), ("outputs", "&found")) if sizes_of(model, side))
    lines = [f"    {model['name']}_shapes shapes = {model['name']}_shapes_at({sizes});"] if varying else []
    for tensor in varying:
        extents = [f"(unsigned long)shapes.{tensor['member']}[{n}]" for n in range(len(tensor["shape"]))]
        words = f"{model['name']}: {tensor['member']} has shape {'x'.join(['%lu'] * len(extents))}"
        lines.append(f'    printf("{words}\\n", {", ".join(extents)});')
    return lines


def _model_test(manifest: Manifest, model: dict[str, Any], expected: Expectation) -> str:
    cases = [_case(model, case) for case in expected]
    if given := sizes_of(model, "inputs"):
        beyond = f"    sizes.{given[0]['member']} = {size_macro(model, given[0], 'MIN')} - 1;"
        cases.append(rendered("selftest_case.c", **_outcome(model, "TW_BAD_SIZE"), fills=beyond, checks=""))
    return rendered("selftest_model.c", cases="\n".join(cases), **declarations(manifest, model))


def _case(model: dict[str, Any], case: Case) -> str:
    fills = [f"    sizes.{x['member']} = {n};" for x, n in zip(sizes_of(model, "inputs"), case.sizes, strict=True)]
    for n, (t, count, number) in enumerate(zip(model["inputs"], case.counts, case.usual, strict=True)):
        if number is None:
            fills.append(f"    fill(in_{t['member']}, {t['dtype'].upper()}, {count}, {seed(n)}, {case.largest_index});")
        elif count:
            fills.append(f"    for (size_t n = 0; n < {count}; n++) in_{t['member']}[n] = {_stored(number, t)};")
    results = [(t["member"], f"out_{t['member']}", t["dtype"]) for t in model["outputs"]] + [(SIZES, "&found", "int32")]
    checks = [_check(model, *result, known) for result, known in zip(results, case.outputs or [], strict=False)]
    status = "TW_OK" if case.outputs is not None else None if "sizes" in model else "TW_INDEX_OUT_OF_RANGE"
    return rendered("selftest_case.c", **_outcome(model, status), fills="\n".join(fills), checks="".join(checks))


def _stored(number: float, tensor: dict[str, Any]) -> float:
    dtype = DType(tensor["dtype"])
    return int(np.array(number, dtype.numpy).view(np.uint16)) if dtype.is_half else number + 0


def _outcome(model: dict[str, Any], status: str | None) -> dict[str, str]:
    """With no status, the data must be refused, for an index or for a size that follows from it."""
    wrong = f"status != {status}" if status else "status != TW_INDEX_OUT_OF_RANGE && status < TW_BAD_SIZE"
    return {"name": model["name"], "wrong": wrong, "status": status or "that of bad data"}


def _check(model: dict[str, Any], member: str, place: str, dtype: str, known: Samples) -> str:
    if not known.values:
        return ""
    rows = "".join(f"            {{{i}, {value!r}}},\n" for i, value in known.values.items())
    return (
        f"    {{\n        static const sample known_{member}[] = {{\n{rows}        }};\n"
        f'        failed |= differs("{model["name"]}: {member}", {place}, {dtype.upper()}, known_{member}, '
        f"{len(known.values)}, {known.allowed!r});\n    }}\n"
    )
