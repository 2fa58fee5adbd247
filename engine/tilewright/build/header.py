"""A library's one header, for C and C++. It carries the registry and the status codes, so it stands alone."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.build.c_text import c_type, comment, rendered
from tilewright.build.manifest import SIZES, Manifest, sizes_of
from tilewright.build.sizes import formula, names_in, shape_words
from tilewright.codegen.link import RUNTIME

_PROFILE = """
/* The same, and the time of each of the manifest's "steps". */
int32_t {0}_profile(const {0}_inputs *inputs, const {0}_outputs *outputs, const {0}_pools *pools,
    double seconds[{1}]);
"""
_SEED = """
/* Starts the model's random numbers again from this seed. Each run draws new ones. A reset sets the seed to 0. */
int32_t {0}_seed(const {0}_pools *pools, uint64_t seed);
"""
_LENGTH = """
/* A run appends its tokens to a context of {1} positions, or returns TW_CONTEXT_FULL and changes nothing.
   This gives the number of positions that are filled, or -1 if the state pool is missing. */
int32_t {0}_length(const {0}_pools *pools);
"""
_REWIND = """
/* Keeps only the first `length` positions. Returns TW_BAD_SIZE if there are fewer. */
int32_t {0}_rewind(const {0}_pools *pools, int32_t length);
"""
_ACCESSORS = """
/* These lie in a pool. Fill an input there before every run, since a run overwrites it, and read an output there
   before anything else is written to the pool. Passed to {0}_run, these pointers save a copy. */
{1}"""
_NEEDS_FPU = """\
#if defined __GNUC__ && defined __arm__ && !defined __ARM_FP && !defined __ARM_FEATURE_MVE
#error "this library needs the FPU; build with -mfloat-abi=hard or softfp, or export it for cortex-m4-soft"
#endif

"""
_RUN_DEVICE = """\
int32_t {0}_run_device(const {0}_inputs *inputs, const {0}_outputs *outputs, const {0}_pools *pools,
    void *stream);
"""
_GPU_TYPES = {
    "cuda": ("CUdeviceptr", "a CUstream or cudaStream_t, or NULL for the default one", "CUcontext"),
    "opencl": ("cl_mem", "an in-order cl_command_queue, or NULL for the library's own", "cl_context"),
}

_STRUCTS = {"inputs": "sizes", "outputs": "found"}
_ENDS = {"MIN": "least", "MAX": "most"}
_NOTES = {
    "inputs": "The sizes of one call. Tensors are dense at them, and need no more room. ELEMENTS is the most.",
    "outputs": "The sizes that depend on data, which a call writes. Each output needs room for their bounds.",
}


def header_source(manifest: Manifest, *, hosted: bool) -> str:
    name, models = manifest["name"], manifest["models"]
    versions = [f'"{version["name"]}"' for version in manifest.get("cpu_versions", ())]
    carried = ["status.h", "registry.h", *["sizes.h"] * any("sizes" in model for model in models)]
    runtime = "\n".join((RUNTIME / file).read_text("utf-8") for file in carried).splitlines(keepends=True)
    macros = {f"{name.upper()}_MAX_THREADS": manifest["max_threads"]}
    for pool in manifest["pools"]:
        macros |= {f"{pool_macro(manifest, pool)}_{key.upper()}": pool[key] for key in ("bytes", "alignment")}
    return rendered(
        "header.h",
        name=name,
        NAME=name.upper(),
        summary="one model" if len(models) == 1 else f"{len(models)} models",
        target=comment(f"{manifest['target']['name']} ({manifest['target']['cpu']})"),
        runtime=_NEEDS_FPU * manifest.get("needs_fpu", False)
        + "".join(line for line in runtime if not line.startswith("#include")).replace("\n\n\n\n", "\n\n"),
        weights_crc=f"{manifest['weights_crc']:#010x}u",
        pool_macros=_defines(macros),
        models="".join(_model(model, manifest["pools"], hosted=hosted) for model in models),
        gpu=_gpu_functions(manifest) if "gpu" in manifest else "",
        versions=rendered("versions.h", name=name, versions=", ".join(versions)) * bool(versions),
    )


def pool_macro(manifest: Manifest, pool: dict[str, Any]) -> str:
    """What the names of a pool's size and alignment start with."""
    return f"{manifest['name']}_{pool['member']}".upper()


def tensor_macro(model: dict[str, Any], side: str, tensor: dict[str, Any]) -> str:
    """What the names of a tensor's constants start with."""
    return f"{model['name']}_{side.removesuffix('s')}_{tensor['member']}".upper()


def elements_macro(model: dict[str, Any], side: str, tensor: dict[str, Any]) -> str:
    return f"{tensor_macro(model, side, tensor)}_ELEMENTS"


def size_macro(model: dict[str, Any], size: dict[str, Any], end: str) -> str:
    """`end` is MIN or MAX."""
    return f"{model['name']}_size_{size['member']}_{end}".upper()


def _gpu_functions(manifest: Manifest) -> str:
    pointer, stream, context = _GPU_TYPES[manifest["gpu"]]
    entries = "".join(_RUN_DEVICE.format(model["name"]) for model in manifest["models"])
    return rendered("gpu.h", name=manifest["name"], pointer=pointer, stream=stream, context=context, entries=entries)


def _defines(macros: Mapping[str, object]) -> str:
    return "".join(f"#define {macro} {value}\n" for macro, value in macros.items())


def _model(model: dict[str, Any], pools: list[dict[str, Any]], *, hosted: bool) -> str:
    sizes = {
        elements_macro(model, side, t): math.prod(t["shape"]) for side in ("inputs", "outputs") for t in model[side]
    }
    context, positions = model.get("context", {}), f"{model['name'].upper()}_CONTEXT"
    most_steps = max(len(own["steps"]) for own in (model, *model.get("cpu_versions", {}).values()))
    sizes |= {positions: context["positions"]} if context else {}
    return rendered(
        "model.h",
        name=model["name"],
        macros=_defines(sizes) + _scales(model) + _sizes(model),
        accessors=_accessors(model),
        inputs=_struct([f"const {member}" for member in _members(model, "inputs")]),
        outputs=_struct(_members(model, "outputs")),
        pools=_struct([f"void *{pool['member']}; /* {pool['kind']}, {pool['bytes']} bytes */" for pool in pools]),
        reset_note="Sets the state pool to the model's first state. Call it before the first run."
        if model["stateful"]
        else "Does nothing, as this model keeps no state.",
        profile=_PROFILE.format(model["name"], most_steps or "") * hosted
        + _SEED.format(model["name"]) * ("random" in model)
        + _LENGTH.format(model["name"], positions) * bool(context)
        + _REWIND.format(model["name"]) * context.get("rewinds", False),
    )


def _scales(model: dict[str, Any]) -> str:
    macros: dict[str, object] = {}
    for side, tensor in [(key, x) for key in ("inputs", "outputs") for x in model[key]]:
        own: dict[str, object] = {}
        if whole := tensor.get("quantization"):
            own = {"SCALE": _float(whole["scale"]), "ZERO_POINT": f"({whole['zero_point']})"}
        elif each := tensor.get("channel_quantization"):
            own = {"AXIS": each["axis"], "CHANNELS": len(each["scales"])}
            own["SCALES"] = f"{{{', '.join(map(_float, each['scales']))}}}"
            own["ZERO_POINTS"] = f"{{{', '.join(map(str, each['zero_points']))}}}"
        macros |= {f"{tensor_macro(model, side, tensor)}_{key}": value for key, value in own.items()}
    return f"\n/* real = scale * (stored - zero point) */\n{_defines(macros)}" * bool(macros)


def _float(value: float) -> str:
    """The shortest decimal that is read back as the same float. C++ has had no hexadecimal ones for long."""
    return f"{np.format_float_scientific(np.float32(value), trim='0')}f"


def _accessors(model: dict[str, Any]) -> str:
    placed = [tensor for tensor in (*model["inputs"], *model["outputs"]) if "accessor" in tensor]
    lines = (f"{c_type(x['dtype'])} *{x['accessor']}(const {model['name']}_pools *pools);\n" for x in placed)
    return _ACCESSORS.format(model["name"], "".join(lines)) * bool(placed)


def _members(model: dict[str, Any], side: str) -> list[str]:
    sizes = [f"{model['name']}_{_STRUCTS[side]} *{SIZES};"] if sizes_of(model, side) else []
    return [*(_tensor(model, tensor) for tensor in model[side]), *sizes]


def _sizes(model: dict[str, Any]) -> str:
    """Their ranges, the structs that hold them, and the function that gives the outputs' shapes."""
    name, text = model["name"], ""
    for side, note in _NOTES.items():
        if sizes := sizes_of(model, side):
            ranges = {size_macro(model, x, end): x[key] for x in sizes for end, key in _ENDS.items()}
            rows = [f"int32_t {x['member']}; /* {comment(x['name'])}: {x['least']}..{x['most']} */" for x in sizes]
            needs = dict.fromkeys(x["text"] for x in model["sizes"]["conditions"] if side == "inputs")
            notes = "\n   ".join([note, *(_formula_comment(need) for need in needs)])
            struct = f"{name}_{_STRUCTS[side]}"
            text += f"\n{_defines(ranges)}\n/* {notes} */\ntypedef struct {struct} {{\n{_struct(rows)}\n}} {struct};\n"
    return text + _shapes(model) if any("dimensions" in tensor for tensor in model["outputs"]) else text


def _shapes(model: dict[str, Any]) -> str:
    name, given, found = model["name"], sizes_of(model, "inputs"), sizes_of(model, "outputs")
    sizes = {x["name"]: f"sizes->{x['member']}" for x in given} | {x["name"]: f"found->{x['member']}" for x in found}

    def extent(form: Any, most: int) -> str:
        text = f"tw_size_within({formula(form, sizes)}, {most})" if names_in(form) else str(most)
        return f"found ? {text} : {most}" if any(x["name"] in names_in(form) for x in found) else text

    shaped = [tensor for tensor in model["outputs"] if tensor["shape"]]
    rows = (", ".join(map(extent, t.get("dimensions", t["shape"]), t["shape"])) for t in shaped)
    parameters = {"sizes": f"const {name}_sizes *sizes"} if given else {}
    parameters |= {"found": f"const {name}_found *found"} if found else {}
    return rendered(
        "shapes.h",
        name=name,
        members=_struct([f"size_t {tensor['member']}[{len(tensor['shape'])}];" for tensor in shaped]),
        room=" With NULL for `found`, the room that each must have." * bool(found),
        parameters=", ".join(parameters.values()),
        rows="".join(f"        {{{row}}},\n" for row in rows),
        unused=", ".join(f"(void){parameter}" for parameter in parameters),
    )


def _formula_comment(text: str) -> str:
    """As `comment`, but with the signs of arithmetic."""
    return "".join(part if part in "<>%'" else comment(part) for part in re.split("([<>%'])", text.replace("*", " x ")))


def _tensor(model: dict[str, Any], tensor: dict[str, Any]) -> str:
    notes = [f"{tensor['name']}: {tensor['dtype']}{shape_words(model, tensor).replace('*', ' x ')}"]
    if "pool" in tensor:
        notes.append(f"not copied if it points to byte {tensor['offset']} of pool {tensor['pool']}")
    return f"{c_type(tensor['dtype'])} *{tensor['member']}; /* {comment(', '.join(notes))} */"


def _struct(members: list[str]) -> str:
    return "\n".join(f"    {member}" for member in members or ["void *unused;"])
