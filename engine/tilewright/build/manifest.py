"""manifest.json: what a library holds and what it needs from its caller. The header and examples follow from it."""

from importlib import metadata
from typing import Any

from tilewright.build.c_text import members
from tilewright.build.contents import Contents
from tilewright.build.cpu_features import needed_features
from tilewright.codegen.link import Toolset, import_library_of
from tilewright.graph import Context, Graph
from tilewright.graph.caches import bytes_per_position
from tilewright.graph.integers import float_causes, floats_text
from tilewright.memory.layout import MemoryLayout
from tilewright.memory.plan import MemoryPlan, PoolUsage
from tilewright.memory.program import Datum, Program
from tilewright.targets import Pool, Target
from tilewright.tensor import Symbol, walk
from tilewright.tensor.sizes import size_to_json

FORMAT = 1
Manifest = dict[str, Any]
SIZES = "sizes"
"""The member of a model's `inputs` or `outputs` that points to its sizes."""
_KINDS = {"inputs": "given", "outputs": "found"}

# With the package on the include path, a header of one of these names would hide the C library's.
_SYSTEM_HEADERS = {"assert", "complex", "ctype", "endian", "errno", "features", "float", "limits", "locale", "malloc"}
_SYSTEM_HEADERS |= {"math", "memory", "pthread", "sched", "search", "signal", "stdarg", "stdbool", "stddef", "stdint"}
_SYSTEM_HEADERS |= {"stdio", "stdlib", "string", "strings", "threads", "time", "unistd", "wchar", "windows"}
# These name Windows' devices whatever their suffix, or the DLLs and headers that every program there uses.
_WINDOWS_NAMES = {"aux", "con", "nul", "prn", *(f"{port}{n}" for port in ("com", "lpt") for n in range(10))}
_WINDOWS_NAMES |= {"kernel32", "ntdll", "ucrtbase", "version", "direct", "io", "process", "share"}


def file_names(name: str, target: Target) -> dict[str, str]:
    if target.system == "web":
        suffixes = {"library": "wasm", "static_library": "wasm", "header": "d.mts", "module": "mjs"}
        return {key: f"{name}.{suffix}" for key, suffix in suffixes.items()}
    if (is_windows := target.system == "windows") and name.lower() in _WINDOWS_NAMES:
        name = f"{name}_model"
    shared = Toolset(target).shared_name(name)
    return {
        "library": f"lib{name}.a" if target.system == "none" else shared,
        "static_library": f"{name}_static.lib" if is_windows else f"lib{name}.a",
        **({"import_library": import_library_of(shared)} if is_windows else {}),
        "header": f"{name}_model.h" if name.lower() in _SYSTEM_HEADERS else f"{name}.h",
    }


def linked_file(manifest: Manifest) -> str:
    """What a program names to its linker."""
    return str(manifest.get("import_library", manifest["library"]))


def describe(contents: Contents, name: str, fingerprint: int) -> Manifest:
    layout, target, supplied = contents.layout, contents.target, contents.layout.supplied_pools
    pool_members = members(usage.pool.name for usage in supplied)
    versions = [
        {"name": x, "cpu": own.cpu, "cpu_features": needed_features(own)} for x, own in contents.versions.items()
    ]
    return {
        "format": FORMAT,
        "name": name,
        **file_names(name, target),
        "fingerprint": fingerprint,
        "weights_crc": contents.weights.crc,
        "tilewright": metadata.version("tilewright"),
        "target": {"name": target.name, "triple": target.triple, "cpu": target.cpu, "precision": target.precision},
        **({"gpu": target.gpu.api} if target.gpu else {}),
        "cpu_features": needed_features(target),
        **({"needs_fpu": True} if _needs_fpu(contents) else {}),
        **({"cpu_versions": versions} if len(versions) > 1 else {}),
        "max_threads": layout.threads,
        "models": [
            _model(program, layout) | _soft_floats(kernels.graph, target) | _further_steps(program, contents)
            for program, kernels in zip(layout.programs, contents.graphs, strict=True)
        ],
        "pools": [_pool(usage) | {"member": member} for usage, member in zip(supplied, pool_members, strict=True)],
        "delay_seconds": layout.plan.delay_seconds,
        "owned_pools": [_owned_pool(usage, layout.plan) for usage in layout.plan.pools if usage.pool.is_owned],
    }


def sizes_of(model: dict[str, Any], side: str) -> list[dict[str, Any]]:
    """Those that the last member of its "inputs" or its "outputs" points to."""
    listed: list[dict[str, Any]] = model.get("sizes", {}).get(_KINDS[side], [])
    return listed


def entry_points(manifest: Manifest) -> list[str]:
    """The functions that a program which runs the models calls."""
    names = []
    for model in manifest["models"]:
        optional = {"seed": "random" in model, "length": "context" in model}
        optional["rewind"] = model.get("context", {}).get("rewinds", False)
        names += [f"{model['name']}_{x}" for x in ("run", "reset", *filter(optional.get, optional))]
        names += [tensor["accessor"] for tensor in (*model["inputs"], *model["outputs"]) if "accessor" in tensor]
    return names


def accessors(program: Program) -> dict[Datum, str]:
    """The function that gives the address of each input and output that lies in a pool. A GPU's have none."""
    if any(step.built and step.built.function.launches for step in program.steps):
        return {}
    placed = ((datum, member) for datum, member in _named(program).items() if datum in program.pooled and datum.bytes)
    return {datum: f"{program.model.name}_{datum.kind}_{member}" for datum, member in placed}


def _named(program: Program) -> dict[Datum, str]:
    """Each input and output with its member. A further datum of either side holds the sizes."""
    graph, found = program.model.graph.graph, dict[Datum, str]()
    for data, count in ((program.inputs, len(graph.inputs)), (program.outputs, len(graph.outputs))):
        taken = [SIZES] * (len(data) - count)
        found |= zip(data, members([*taken, *(datum.name for datum in data[:count])])[len(taken) :], strict=False)
    return found


def struct_members(model: dict[str, Any], side: str) -> list[str]:
    return [*(tensor["member"] for tensor in model[side]), *[SIZES] * bool(sizes_of(model, side))]


def _pool(usage: PoolUsage) -> dict[str, Any]:
    return {"name": usage.pool.name, "kind": usage.pool.kind, "bytes": usage.bytes, "alignment": usage.pool.alignment}


def _owned_pool(usage: PoolUsage, plan: MemoryPlan) -> dict[str, Any]:
    held = (buffer for buffer in plan.buffers if buffer.pool == usage.pool.name and buffer.kind == "constant")
    constants = [{"name": buffer.name, "offset": buffer.offset, "bytes": buffer.bytes} for buffer in held]
    return _pool(usage) | {"section": usage.pool.section, "constants": constants}


def _model(program: Program, layout: MemoryLayout) -> dict[str, Any]:
    def tensors(data: tuple[Datum, ...]) -> list[dict[str, Any]]:
        return [
            _tensor(x, program, layout) | {"member": named[x]} | ({"accessor": functions[x]} if x in functions else {})
            for x in data
            if x in named
        ]

    graph, named, functions = program.model.graph.graph, _named(program), accessors(program)
    return {
        "name": program.model.name,
        "inputs": tensors(program.inputs),
        "outputs": tensors(program.outputs),
        **({"sizes": _sizes(graph)} if graph.given or graph.bounded else {}),
        "stateful": bool(program.states),
        **({"random": True} if layout.seed_of(program) else {}),
        **({"context": _context(graph, graph.context)} if graph.context else {}),
        "steps": [step.name for step in program.steps],
    }


def _further_steps(program: Program, contents: Contents) -> dict[str, Any]:
    named = zip(list(contents.versions)[1:], program.versions, strict=True)
    versions = {name: {"steps": [step.name for step in own.steps]} for name, own in named}
    return {"cpu_versions": versions} if versions else {}


def _needs_fpu(contents: Contents) -> bool:
    """Of a Cortex-M, whose firmware may leave it off. Helium is turned on with it."""
    target, dags = contents.target, (kernel.workload.dag for kernel in contents.kernels)
    if not (target.is_thumb2 and target.system == "none" and target.triple.endswith("hf")) or target.source:
        return False
    nodes = (node for dag in dags for stage in dag.stages for node in walk(stage.expressions()))
    return target.vector_bits > 0 or any(node.dtype.is_float for node in nodes)


def _soft_floats(graph: Graph, target: Target) -> dict[str, Any]:
    if not target.has_soft_floats:
        return {}
    causes = float_causes(graph).items()
    return {"soft_floats": [{"cause": x, "nodes": nodes, "text": floats_text(x, nodes)} for x, nodes in causes]}


def _context(graph: Graph, context: Context) -> dict[str, Any]:
    return {
        "positions": context.filled.most,
        "bytes_per_position": bytes_per_position(graph),
        "tokens": context.tokens,
        "logits": context.logits,
        "rewinds": context.rewinds,
    }


def _sizes(graph: Graph) -> dict[str, Any]:
    def ranged(symbol: Symbol) -> dict[str, Any]:
        return {"name": symbol.name, "least": int(symbol.least), "most": int(symbol.most)}

    shown = (*graph.given, *graph.found)
    member = dict(zip(shown, members(symbol.name for symbol in shown), strict=True))
    return {
        "given": [ranged(x) | {"typical": n, "member": member[x]} for x, n in graph.valid_sizes().items()],
        "found": [ranged(x) | {"member": member[x]} for x in graph.found],
        "inner": [ranged(x) for x in graph.bounded if x not in shown],
        "conditions": [{"margin": size_to_json(x.margin), "text": x.text} for x in graph.conditions],
    }


def _tensor(datum: Datum, program: Program, layout: MemoryLayout) -> dict[str, Any]:
    value = program.values[datum.name]
    entry: dict[str, Any] = {"name": datum.name, "dtype": value.dtype.value, "shape": list(value.largest_shape)}
    if value.varies:
        entry["dimensions"] = [size_to_json(extent) for extent in value.shape]
    if value.quantization:
        scale, zero_point = value.quantization.scale, value.quantization.zero_point
        entry["quantization"] = {"scale": float(scale), "zero_point": int(zero_point)}
    if each := value.channel_quantization:
        numbers = {"scales": list(each.scales), "zero_points": list(each.zero_points)}
        entry["channel_quantization"] = {"axis": each.axis, **numbers}
    if datum in program.pooled and datum.bytes:
        pool, offset = layout.address(program.pooled[datum])
        assert isinstance(pool, Pool)
        entry |= {"pool": pool.name, "offset": offset}
    return entry
