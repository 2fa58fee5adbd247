"""A package's short report of latency and memory."""

from dataclasses import dataclass

from tilewright.export.manifest import Manifest
from tilewright.memory.plan import MemoryPlan


@dataclass(frozen=True)
class Latency:
    value: float
    unit: str
    """"seconds", "cycles" or "instructions"."""
    device: str | None
    """Where it was measured; None for an estimate."""

    def __str__(self) -> str:
        return f"{self.value * 1e3:.4g} ms" if self.unit == "seconds" else f"{self.value:,.0f} {self.unit}"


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
        latency = Latency(**model["latency"]) if "latency" in model else None
        cells = (latency, latency.device or "not measured: an estimate") if latency else ("", "not measured")
        lines.append(_row(model["name"], len(model["steps"]), *cells))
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
