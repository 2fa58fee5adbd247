"""The parts of a result that several commands show, as text and as JSON."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tilewright.api.figures import KernelFigures, ModelFigures
from tilewright.api.generation import CacheSize, Generation
from tilewright.api.layers import Layer
from tilewright.api.model import OpenModel
from tilewright.api.precision import error_text, precision_name
from tilewright.api.race import SizeTimings
from tilewright.api.sizes import shape_json, size_rows, sizes_note
from tilewright.graph.model import Graph, Value
from tilewright.memory.plan import MemoryPlan
from tilewright_app.cli.output import say, show_table
from tilewright_app.units import cost, counted, duration, figure, percent, size
from tilewright_app.verdicts import bandwidth_text, cache_text


def machine_json(model: OpenModel) -> dict[str, Any]:
    return {
        "target": model.target.name,
        "device": model.key.device,
        "threads": model.key.threads,
        "precision": model.key.precision,
    }


def machine_text(model: OpenModel) -> str:
    parts = [
        f"target {model.target.name}",
        counted(model.key.threads, "thread"),
        precision_name(model.graph, model.key.precision),
        model.key.device,
    ]
    return ", ".join(filter(None, parts))


def show_error(precision: str, error: float | None, inputs: Path | None = None) -> None:
    if precision != "float32":
        say(error_text(precision, error, inputs))


def tensors_json(values: Iterable[Value]) -> list[dict[str, Any]]:
    return [
        {"name": value.name, "dtype": value.dtype, **shape_json(value.shape)}
        | {"quantization": asdict(value.quantization) if value.quantization else None}
        for value in values
    ]


def sizes_json(graph: Graph) -> dict[str, Any]:
    return {"sizes": [row._asdict() for row in rows]} if (rows := size_rows(graph)) else {}


def show_sizes(graph: Graph) -> None:
    if rows := size_rows(graph):
        show_table(
            ["Size", ">Range", ">Typical", "Set by"],
            (
                [x.name, f"{x.least}..{x.most}", str(x.typical), "the data" if x.from_data else "the caller"]
                for x in rows
            ),
        )
        for text in dict.fromkeys(condition.text for condition in graph.conditions):
            say(text[:1].upper() + text[1:])
        say(sizes_note(graph) + "\n")


def decoder_json(graph: Graph, generation: Generation | None = None) -> dict[str, Any]:
    found = {"cache": asdict(cache)} if (cache := CacheSize.of(graph)) else {}
    if generation:
        found["tokens_per_second"] = asdict(generation) | {"share_of_bandwidth": generation.share_of_bandwidth}
    return found


def show_decoder(graph: Graph, generation: Generation | None = None) -> None:
    if generation:
        say()
        show_table(
            ["Tokens a second", f">Prompt of {generation.prompt_tokens}", ">Decoding"],
            ([name, figure(rate), figure(generation.decoding[name])] for name, rate in generation.prompt.items()),
        )
        say(bandwidth_text(generation))
    if cache := CacheSize.of(graph):
        say(cache_text(cache))


def over_range_json(points: Sequence[SizeTimings]) -> dict[str, Any]:
    return {"over_range": [asdict(point) | {"speedup": point.speedup} for point in points]} if points else {}


def show_over_range(points: Sequence[SizeTimings], unit: str, rival: str | None) -> None:
    def cells(point: SizeTimings) -> list[str]:
        times = [cost(x, unit) if x else "" for x in (point.ours, point.theirs)]
        return [*times, f"{point.speedup:.2f}×" if point.speedup else ""] if rival else times[:1]

    if points:
        say()
        heads = [*points[0].sizes, "Tilewright", *([rival, "Speed-up"] if rival else [])]
        show_table([f">{head}" for head in heads], ([*map(str, x.sizes.values()), *cells(x)] for x in points))
        for problem in dict.fromkeys(point.problem for point in points if point.problem):
            say(f"Not timed at every size: {problem}")


def figures_json(figures: ModelFigures) -> dict[str, Any]:
    return {
        "unit": figures.unit,
        "latency": figures.latency,
        "measured": figures.measured,
        "flops": figures.flops,
        **({"typical": figures.sizes} if figures.sizes else {}),
        "kernels": [_kernel_json(kernel) for kernel in figures.workloads.values()],
    }


def _kernel_json(kernel: KernelFigures) -> dict[str, Any]:
    same: tuple[str, ...] = ("label", "count", "flops", "bytes", "measured", "stale", "trials", "rule", "pinned")
    same += ("share", "share_of_peak")
    return {
        "workload": kernel.workload.hash,
        "names": kernel.kernels,
        "shapes": [shape_json(output.shape)["shape"] for output in kernel.workload.dag.outputs],
        "time": kernel.seconds,
        "first_time": kernel.first_seconds,
        **{name: getattr(kernel, name) for name in same},
        "finding": kernel.finding,
        "schedule": kernel.schedule.to_json(),
    }


def show_kernels(figures: ModelFigures, most: int | None = None) -> None:
    """Slowest first. A time that starts with ~ is an estimate."""
    kernels = sorted(figures.workloads.values(), key=lambda kernel: -kernel.share)[:most]
    rate = ">GFLOP/s" if figures.unit == "seconds" else f">Ops/{figures.unit[:-1]}"
    show_table(
        [">Workload", "Kernel", "Output", ">Calls", ">Time", ">Share", rate, ">Trials", "Rule", "Finding"],
        (
            [
                *(k.workload.hash[:8], k.label, k.shape, str(k.count)),
                ("" if k.measured else "~") + cost(k.seconds, figures.unit),
                percent(k.share),
                figure(k.gflops if figures.unit == "seconds" else k.flops / k.seconds),
                *(str(k.trials), k.rule + " (pinned)" * k.pinned, k.finding),
            ]
            for k in kernels
        ),
    )


def show_layers(layers: Iterable[Layer], unit: str, *, estimated: bool = False) -> None:
    show_table(
        ["Kind of layer", ">Calls", ">Time", ">Share"],
        ([x.kind, str(x.calls), "~" * estimated + cost(x.time, unit), percent(x.share)] for x in layers),
    )


def show_pools(plan: MemoryPlan) -> None:
    show_table(
        ["Pool", "Kind", ">Size", ">Bytes", ">Lower bound", ">Limit", ">Stalls"],
        (
            [
                *(usage.pool.name, usage.pool.kind, size(usage.bytes), f"{usage.bytes:,}", f"{usage.lower_bound:,}"),
                "none" if usage.pool.limit is None else f"{usage.pool.limit:,}",
                duration(usage.stall_seconds),
            ]
            for usage in plan.pools
        ),
    )
