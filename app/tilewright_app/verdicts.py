"""An overview in the words that the studio and the command line share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright.api.footprint import Usage
from tilewright.api.generation import CacheSize, Generation
from tilewright.api.overview import LEVEL, Overview
from tilewright.graph.model import Graph
from tilewright_app.units import cost, counted, duration, figure, percent, size

_BRIEF_SECONDS = 100e-6
"""In a shorter run, what it costs to call either runtime is a fair part of the time."""


class Verdict(NamedTuple):
    title: str
    detail: str
    tone: str = ""
    """ "good", "warning" or "bad", if it is any."""


def lead(overview: Overview) -> str:
    """Empty unless the two were timed in turns."""
    if (speedup := overview.speedup) is None:
        return ""
    if abs(speedup - 1) < LEVEL:
        return f"As fast as {overview.rival}"
    return f"{speedup:.2f}× as fast as {overview.rival}"


def per_run(amount: float, unit: str, *, estimated: bool) -> str:
    """An estimated count has no more digits than an estimated time."""
    return f"about {cost(float(f'{amount:.3g}'), unit)} a run" if estimated else f"{cost(amount, unit)} a run"


def latency(overview: Overview) -> str:
    return per_run(overview.latency, overview.unit, estimated=overview.basis == "estimate")


def brief(overview: Overview) -> str:
    if overview.speedup is None:
        return latency(overview)
    return f"{cost(overview.latency, overview.unit)} · {overview.speedup:.2f}× {overview.rival}"


def speed(overview: Overview) -> Verdict:
    if overview.disturbed:
        title, detail, _ = speed(replace(overview, disturbed=False))
        return Verdict(title, f"{detail} The times varied widely, as on a busy computer, so measure again.")
    if speedup := overview.speedup:
        tone = "good" if speedup >= 1 + LEVEL else "warning" if speedup <= 1 - LEVEL else ""
        calls = " Both times include a call from Python." * (overview.latency < _BRIEF_SECONDS)
        return Verdict(
            lead(overview), f"The two were timed in turns on this computer, with equal threads.{calls}", tone
        )
    device = overview.figures.key.device
    origin = {
        "library": f"The whole library was {'timed' if overview.unit == 'seconds' else 'run'} on {device}.",
        "trials": f"This is from tuning on {device}.",
        "estimate": "This is an estimate.",
    }[overview.basis]
    delay = stalls(overview.delay_seconds) * (overview.delay_seconds > 0)
    title, reasons = latency(overview), (origin, delay, overview.obstacle, overview.no_rival)
    return Verdict(title[0].upper() + title[1:], " ".join(filter(None, reasons)))


def agreement(overview: Overview) -> Verdict:
    if (found := overview.comparison) is None:
        return Verdict("Not compared", overview.no_comparison)
    if found.divergence:
        return Verdict("Agree", found.verdict, "good") if found.agrees else Verdict("Differ", found.verdict, "bad")
    worst = max((output.error for output in found.outputs), default=0)
    if not found.agrees:
        detail = f"Off {found.reference}'s by {worst:.2g} of their largest value, where {found.tolerance:g} is allowed."
        return Verdict("Differ", detail, "bad")
    if worst > found.tolerance:
        return Verdict("Agree", found.verdict, "good")
    within = f"Within {worst:.1g} of" if worst else "Equal to"
    return Verdict(
        "Agree", f"{within} {found.reference}'s{', as a share of their largest value' * bool(worst)}.", "good"
    )


def token_rates(generation: Generation, rival: str) -> Verdict:
    (prompt, *their_prompt), (decoding, *theirs) = generation.prompt.values(), generation.decoding.values()
    detail = f"A prompt of {generation.prompt_tokens} is read at {figure(prompt)}."
    detail += "".join(f" {rival}: {figure(a)} and {figure(b)}." for a, b in zip(theirs, their_prompt, strict=True))
    return Verdict(f"{figure(decoding)} tokens a second", f"{detail} {bandwidth_text(generation)}")


def bandwidth_text(generation: Generation) -> str:
    text = f"Decoding a token moves {size(generation.bytes_per_token)}."
    if (limit := generation.memory_limit) is None or (share := generation.share_of_bandwidth) is None:
        return text
    return f"{text} That is {percent(share)} of the memory's bandwidth, which would allow {figure(limit)} a second."


def cache_text(cache: CacheSize) -> str:
    fixed = f", beside {size(cache.fixed_bytes)} for the encoder's keys and values" * bool(cache.fixed_bytes)
    whole = f"{size(cache.bytes_at(cache.positions))} for the context of {cache.positions:,}"
    return f"The cache takes {size(cache.bytes_per_position)} a position{fixed}: {whole}."


def memory(usage: Usage) -> Verdict:
    """The detail tells of the limit."""
    title = size(usage.bytes) + (f" of {size(usage.limit)}" if usage.limit is not None else "")
    tone = {"over": "bad", "tight": "warning", "fits": "good"}.get(usage.fit, "")
    return Verdict(title, usage.verdict, tone)


def beyond_pools(name: str) -> str:
    """The way out of a tight fit of "RAM" or "Flash"."""
    pin = ", or pin the inputs and outputs to a pool" * (name == "RAM")
    return f"{name} is over its pools' limits together. Give the profile {name.lower()}_bytes to limit the whole{pin}."


def stalls(delay_seconds: float) -> str:
    return f"Slow pools add about {duration(delay_seconds)} of stalls to each run."


def parts(usage: Usage) -> str:
    counted = ", ".join(f"{name} {size(count)}" for name, count in usage.parts.items()) or "nothing"
    return counted[0].upper() + counted[1:] + "." + f" Not counted: {usage.left_out}." * bool(usage.left_out)


def removed_channels_text(graph: Graph) -> tuple[str, str]:
    """What was removed, and why."""
    kept = [own for value in graph.narrowed for own in value.kept]
    every = sum(own.count for own in kept)
    removed = every - sum(len(own.indices) for own in kept)
    what = f"{removed:,} of the {every:,} channels of {counted(len(graph.narrowed), 'tensor')}"
    return what, "they are constant or unread"


def versions_text(manifest: Mapping[str, Any]) -> str:
    """Empty for a library that has code for one CPU."""
    names = [str(version["name"]) for version in manifest.get("cpu_versions", ())]
    return f"the versions {', '.join(names[:-1])} and {names[-1]}" if names else ""
