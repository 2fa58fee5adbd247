"""A package's short report of latency, memory and checks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.build.footprint import Footprint
from tilewright.build.manifest import Manifest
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


@dataclass(frozen=True)
class Finding:
    """What came of checking one kernel's code."""

    where: str = ""
    sampled: bool = False
    harsh: bool = False
    fault: str = ""
    crashed: bool = False
    obstacle: str = ""
    """Why it could not be checked."""


@dataclass(frozen=True)
class KernelCheck:
    workload: str
    label: str
    finding: Finding
    tried_on: str = ""
    """The device on which the schedule passed a trial, if any."""
    earlier_faults: tuple[str, ...] = ()
    """Those of the schedules that it stands in for."""


@dataclass(frozen=True)
class Remarks:
    """On one of a library's models."""

    latency: Latency
    checks: Sequence[KernelCheck]
    versions: Sequence["Remarks"] = ()
    """On its code for each further version of the target."""


def report_text(
    manifest: Manifest, plan: MemoryPlan, library_bytes: int, checks: Mapping[str, Sequence[KernelCheck]]
) -> str:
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
        *(
            f"  - and for its version {own['name']}: {', '.join(own['cpu_features'])}"
            for own in manifest.get("cpu_versions", [])[1:]
        ),
        f"- `{manifest['library']}`: {library_bytes:,} bytes",
        "",
        "| Model | Steps | Latency | Measured on |",
        "|---|---|---|---|",
    ]
    for model in manifest["models"]:
        versions = {f"{model['name']} ({name})": own for name, own in model.get("cpu_versions", {}).items()}
        for name, own in {model["name"]: model, **versions}.items():
            latency = Latency(**own["latency"]) if "latency" in own else None
            cells = (latency, latency.device or "not measured: an estimate") if latency else ("", "not measured")
            lines.append(_row(name, len(own["steps"]), *cells))
    lines += [
        *_delay_lines(plan),
        *_size_lines(manifest),
        *_footprint_lines(Footprint.from_json(manifest["footprint"])),
        "",
        "| Pool | Kind | Supplied by | Bytes | Lower bound | Limit | Stalls | Fullest at |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for usage in plan.pools:
        pool = usage.pool
        peak = plan.steps[usage.peak_step].name if pool.kind == "workspace" and usage.bytes else ""
        sizes = ("none" if size is None else f"{size:,}" for size in (usage.bytes, usage.lower_bound, pool.limit))
        owner, stalls = "the library" if pool.is_owned else "the caller", Latency(usage.stall_seconds, "seconds", None)
        lines.append(_row(pool.name, pool.kind, owner, *sizes, stalls, peak))
    return "\n".join([*lines, *_float_lines(manifest), *_check_lines(checks)]) + "\n"


def _delay_lines(plan: MemoryPlan) -> list[str]:
    slow = ", ".join(f"`{_text(usage.pool.name)}`" for usage in plan.pools if usage.delay_seconds > 0)
    delay = Latency(plan.delay_seconds, "seconds", None)
    note = (
        f"**Add about {delay} of stalls.** Latency is for the target's own memory, and these pools are slower: {slow}."
    )
    return ["", note] * (plan.delay_seconds > 0)


def _footprint_lines(footprint: Footprint) -> list[str]:
    lines = ["", "| Memory | Bytes | Of which | Not counted | Limit | Verdict |", "|---|---|---|---|---|---|"]
    for name, usage in footprint.named.items():
        parts = ", ".join(f"{part} {count:,}" for part, count in usage.parts.items())
        limit = "none" if usage.limit is None else f"{usage.limit:,}"
        lines.append(_row(name, f"{usage.bytes:,}", parts, usage.left_out, limit, usage.verdict))
    return lines


def _float_lines(manifest: Manifest) -> list[str]:
    if not (models := [model for model in manifest["models"] if "soft_floats" in model]):
        return []
    rows = [_row(x["name"], own["cause"], ", ".join(own["nodes"])) for x in models for own in x["soft_floats"]]
    table = ["These nodes call floating-point routines.", "", "| Model | Cause | Nodes |", "|---|---|---|", *rows]
    return ["", "## Floats", "", *(table if rows else ["No floating-point routine is called."])]


def _size_lines(manifest: Manifest) -> list[str]:
    kinds = {"given": "the caller", "found": "the data, and returned", "inner": "the data"}
    rows = [
        _row(model["name"], size["name"], f"{size['least']}..{size['most']}", size.get("typical", ""), source)
        for model in manifest["models"]
        for kind, source in kinds.items()
        for size in model.get("sizes", {}).get(kind, ())
    ]
    note = "Latency is for the typical sizes, and memory for the greatest."
    return ["", note, "", "| Model | Size | Range | Typical | Set by |", "|---|---|---|---|---|", *rows] if rows else []


def _check_lines(checks: Mapping[str, Sequence[KernelCheck]]) -> list[str]:
    every = [(model, check) for model, own in checks.items() for check in own]
    if not every:
        return []
    counts = Counter(_outcome(check) for _, check in every)
    lines = ["", "## Checks", ""]
    lines += [f"- {count} of {len(every)} kernels {_text(outcome)}" for outcome, count in counts.items()]
    lines += [
        "",
        "A check compares a kernel, with the model's weights, with Tilewright's NumPy evaluator. Ordinary inputs are",
        "dense and random. Harsh ones have flat and zero regions, an offset, a wide range, NaN and infinities, or the",
        "extremes of an integer type. A sample of a large output includes its borders; harsh inputs get a smaller one.",
        "`selftest.c` tests the whole library on the machine that runs it.",
        "",
        "| Model | Kernel | Operators | Inputs | Output judged | Remark |",
        "|---|---|---|---|---|---|",
    ]
    for model, check in every:
        found = check.finding
        cells = ("ordinary and harsh" if found.harsh else "ordinary", "a sample" if found.sampled else "all")
        remarks = [f"replaces a schedule that was wrong: {fault}" for fault in check.earlier_faults[:1]]
        if found.obstacle:
            cells, remarks = ("", ""), [_outcome(check), *remarks]
        lines.append(_row(model, check.workload, check.label, *cells, "; ".join(remarks)))
    return lines


def _outcome(check: KernelCheck) -> str:
    if not check.finding.obstacle:
        return f"checked {check.finding.where}"
    trial = f" here, though passed in a trial on {check.tried_on}" if check.tried_on else ""
    return f"not checked{trial}: {check.finding.obstacle}"


def _row(*cells: object) -> str:
    return "| " + " | ".join(map(_text, cells)) + " |"


def _text(cell: object) -> str:
    return " ".join(str(cell).split()).replace("|", "\\|").replace("<", "\\<")
