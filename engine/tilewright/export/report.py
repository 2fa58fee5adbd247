"""A package's short report of latency and memory."""

from tilewright.export.manifest import Manifest
from tilewright.memory.plan import MemoryPlan


def report_text(manifest: Manifest, plan: MemoryPlan, library_bytes: int) -> str:
    target = manifest["target"]
    lines = [
        f"# {manifest['name']}",
        "",
        f"- Exported by Tilewright {manifest['tilewright']} for {target['name']} ({target['triple']}, {target['cpu']})",
        f"- Precision: {target['precision']}",
        *(
            f"  - adds to `{model['name']}`, on random inputs, up to {model['added_error']:.2g} of the largest output"
            for model in manifest["models"]
            if model.get("added_error") is not None
        ),
        f"- Threads: up to {manifest['max_threads']}",
        f"- CPU features checked at the first call: {', '.join(manifest['cpu_features']) or 'none'}",
        f"- `{manifest['library']}`: {library_bytes:,} bytes",
        "",
        "| Model | Steps | Latency | Measured on |",
        "|---|---|---|---|",
    ]
    for model in manifest["models"]:
        measured = "latency_seconds" in model
        latency = f"{model['latency_seconds'] * 1e3:.4g} ms" if measured else "not measured"
        lines.append(_row(model["name"], len(model["steps"]), latency, model.get("device", "")))
    lines += [
        "",
        "| Pool | Kind | Supplied by | Bytes | Lower bound | Limit | Fullest at |",
        "|---|---|---|---|---|---|---|",
    ]
    for usage in plan.pools:
        pool = usage.pool
        peak = plan.steps[usage.peak_step].name if pool.kind == "workspace" and usage.bytes else ""
        sizes = ("none" if size is None else f"{size:,}" for size in (usage.bytes, usage.lower_bound, pool.limit))
        lines.append(_row(pool.name, pool.kind, "the library" if pool.is_owned else "the caller", *sizes, peak))
    return "\n".join(lines) + "\n"


def _row(*cells: object) -> str:
    return (
        "| " + " | ".join(" ".join(str(cell).split()).replace("|", "\\|").replace("<", "\\<") for cell in cells) + " |"
    )
