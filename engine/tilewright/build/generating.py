"""The two programs of a decoder's package that generate tokens: one in C on ids, and one in Python on text."""

import math
from typing import Any

from tilewright.build.c_text import c_type, rendered
from tilewright.build.header import elements_macro
from tilewright.build.manifest import Manifest, sizes_of
from tilewright.build.samples import link_words, pool_definitions, pool_pointers
from tilewright.tensor import DType, Symbol, usual
from tilewright.tensor.sizes import size_from_json

Entry = dict[str, Any]
"""A model or a tensor, as the manifest has it."""

_LOGITS = {
    "float16": """\
    int bits = {0}[token], exponent = bits >> 10 & 31;
    float size = exponent ? ldexpf(1024 + (bits & 1023), exponent - 25) : ldexpf(bits & 1023, -24);
    return bits >> 15 ? -size : size;""",
    "bfloat16": """\
    union {{ uint32_t bits; float real; }} wide = {{(uint32_t){0}[token] << 16}};
    return wide.real;""",
}


def generating_sources(manifest: Manifest) -> dict[str, str]:
    """By file name, for the first decoder that takes the tokens of one sequence, one at a time if need be."""
    for model in filter(_generates, manifest["models"]):
        python = rendered("generate.py", name=manifest["name"], model=model["name"])
        return {"generate.c": _in_c(manifest, model), "generate.py": python}
    return {}


def _named(tensors: list[Entry], name: str) -> Entry:
    return next(tensor for tensor in tensors if tensor["name"] == name)


def _generates(model: Entry) -> bool:
    if not (context := model.get("context")) or not context["logits"]:
        return False
    ids = _named(model["inputs"], context["tokens"])
    batch, count, *rest = ids.get("dimensions") or ids["shape"]
    least = next((size["least"] for size in sizes_of(model, "inputs") if size["name"] == count), count)
    is_alone = all(count not in x.get("dimensions", ()) for x in model["inputs"] if x is not ids)
    return DType(ids["dtype"]).is_integer and (batch, least, rest) == (1, 1, []) and is_alone


def _in_c(manifest: Manifest, model: Entry) -> str:
    name, context = model["name"], model["context"]
    ids, logits = _named(model["inputs"], context["tokens"]), _named(model["outputs"], context["logits"])
    others = [tensor for tensor in model["inputs"] if tensor is not ids]
    encoder = next((x for x in manifest["models"] if _encodes(x, others)), None)
    tensors = [f"static {name}_pools pools;", *_tensors(model, ("inputs", "outputs"))]
    read = [(encoder or model, tensor) for tensor in (encoder["inputs"] if encoder else others)]
    before = [
        f'read_file("{x["member"]}.bin", {_array(own, "inputs", x)}, {_typical_bytes(own, x)});' for own, x in read
    ]
    if encoder:
        tensors += _tensors(encoder, ("inputs",))
        call = [f"{encoder['name']}_pools same = {{{pool_pointers(manifest)}}};"]
        call += _call(encoder, _array(model, "inputs", others[0]), "same")
        before += ["{", *(f"    {line}" for line in call), "}"]
    counts = ids.get("dimensions", ())
    given = (f".{x['member']} = {'length' if x['name'] in counts else x['typical']}" for x in sizes_of(model, "inputs"))
    sizes = [f"{name}_sizes sizes = {{{text}}};" for text in [", ".join(given)] if text]
    sizes += [f"{name}_found found;"] * bool(sizes_of(model, "outputs"))
    files = ", ".join(f"{tensor['member']}.bin" for _, tensor in read)
    return rendered(
        "generate.c",
        model=name,
        header=manifest["header"],
        link=link_words(manifest),
        files=f" It first reads these inputs, at their typical sizes: {files}." * bool(read),
        vocabulary=logits["shape"][-1],
        most=ids["shape"][1],
        positions=f"{name.upper()}_CONTEXT",
        pools=pool_definitions(manifest),
        tensors="".join(f"{line}\n" for line in tensors),
        logit=_LOGITS.get(logits["dtype"], "    return (float){0}[token];").format(_array(model, "outputs", logits)),
        reading=rendered("read_file.c") * bool(read),
        ids=_array(model, "inputs", ids),
        id_type=c_type(ids["dtype"]),
        run="\n".join(f"        {line}" for line in [*sizes, *_call(model, _pointers(model, "outputs"))]),
        pool_pointers=pool_pointers(manifest),
        before="".join(f"    {line}\n" for line in before),
    )


def _encodes(model: Entry, wanted: list[Entry]) -> bool:
    """Whether its one output is the decoder's one other input, and all is of a fixed size."""
    forms = [[(x["dtype"], x["shape"], "dimensions" in x) for x in own] for own in (model["outputs"], wanted)]
    return "context" not in model and "sizes" not in model and len(wanted) == 1 and forms[0] == forms[1]


def _array(model: Entry, side: str, tensor: Entry) -> str:
    return f"{model['name']}_{side.removesuffix('puts')}_{tensor['member']}"


def _tensors(model: Entry, sides: tuple[str, ...]) -> list[str]:
    pairs = ((side, tensor) for side in sides for tensor in model[side])
    return [f"static {c_type(x['dtype'])} {_array(model, s, x)}[{elements_macro(model, s, x)}];" for s, x in pairs]


def _pointers(model: Entry, side: str) -> str:
    sizes = ["&sizes" if side == "inputs" else "&found"] * bool(sizes_of(model, side))
    return ", ".join([*(_array(model, side, tensor) for tensor in model[side]), *sizes])


def _call(model: Entry, outputs: str, pools: str = "pools") -> list[str]:
    name = model["name"]
    return [
        f"{name}_inputs inputs = {{{_pointers(model, 'inputs')}}};",
        f"{name}_outputs outputs = {{{outputs}}};",
        f"status = {name}_run(&inputs, &outputs, &{pools});",
    ]


def _typical_bytes(model: Entry, tensor: Entry) -> int:
    symbols = {x["name"]: Symbol(x["name"], x["least"], x["most"], x["typical"]) for x in sizes_of(model, "inputs")}
    shape = (usual(size_from_json(form, symbols)) for form in tensor.get("dimensions") or tensor["shape"])
    return math.prod(shape) * DType(tensor["dtype"]).bytes
