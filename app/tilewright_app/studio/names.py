"""Exporters' long names, cut down to the part that tells one from another."""

import re

from tilewright.api.legend import Legend

_FUSED = re.compile(r";[^ :]*")
"""TFLite joins the names of all that its converter fused. The first is enough."""
_OPERATOR = re.compile(r"(?<=.)/[A-Z]\w*(?= |$)")
_QUOTED = re.compile(r"(?<!\S)'([^'\s][^']*)'")
_LIST = re.compile(r"('[^']+', '[^']+')((?:, '[^']+'){2,})")
_SCOPES_KEPT = 3


def brief_name(name: str) -> str:
    return "/".join(_FUSED.sub("", name).split("/")[-_SCOPES_KEPT:]).lstrip("/") or name


def place_name(name: str) -> str:
    """Where a node is: `/encoder/layer.0/attention/self/query/MatMul` is in `attention/self/query`."""
    return brief_name(_OPERATOR.sub("", _FUSED.sub("", name))) or name


def stage_title(legend: Legend, stage: str) -> str:
    """The name that steps use, and what it is: `pad3 · Conv pad`, or for an input `const1 · conv1.weight`."""
    origin = legend.origins.get(stage)
    if origin and legend.state[legend.state[stage].origin].is_placeholder:
        return f"{stage} · {brief_name(legend.part(stage))}"
    part = legend.part(stage)
    words = [origin.op_type if origin else "", part * (not origin or part.casefold() not in origin.op_type.casefold())]
    return " · ".join(filter(None, [stage, " ".join(filter(None, words))]))


def loop_title(legend: Legend, stage: str, loop: str) -> str:
    """`j.1 (output channel)`."""
    return f"{loop} ({word})" if (word := legend.loop(stage, loop)) else loop


def with_brief_names(text: str) -> str:
    """Shortens the quoted names in a sentence, and the lists of them."""
    text = _QUOTED.sub(lambda found: f"'{brief_name(found[1])}'", text)
    return _LIST.sub(lambda found: f"{found[1]} and {len(_QUOTED.findall(found[2]))} more", text)
