"""What the inspector and `tilewright inspect` say of a model's file, a node, a tensor and a weight."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tilewright.api.describing import scaling_around, weight_behind
from tilewright.api.fates import Fates
from tilewright.api.sizes import size_rows
from tilewright.graph.kernels import Kernel
from tilewright.graph.model import Value
from tilewright.importers.description import Description, Port, Scaling
from tilewright.importers.statistics import Statistics
from tilewright.tensor.dtype import Array
from tilewright_app.units import counted, percent, shape_text
from tilewright_app.verdicts import removed_channels_text

MOST_VALUES = 64
MOST_LINKS = 200

_FATES = {
    "view": "No code: its result is its input's bytes, under another shape",
    "constant": "No code: it is worked out when the model is built",
    "absorbed": "No code of its own: its neighbours do its work, or it has none at these shapes",
    "unused": "Left out: the outputs do not need it",
}


class Subject(NamedTuple):
    """A thing in the file, by its number in the description."""

    kind: Literal["model", "node", "tensor"]
    number: int = 0


class Fact(NamedTuple):
    name: str
    text: str
    detail: str = ""
    link: Subject | None = None
    is_minor: bool = False
    """It says more about the fact before it."""
    is_fault: bool = False


Sections = dict[str, list[Fact]]


@dataclass(frozen=True)
class Facts:
    description: Description
    fates: Fates | None = None
    causes: Mapping[int | str, str] = field(default_factory=dict)
    """Why nodes, inputs and outputs are refused."""

    def title(self, subject: Subject, brief: Callable[[str], str] = str) -> str:
        if subject.kind == "node":
            node = self.description.nodes[subject.number]
            return f"{node.op_type}  {brief(node.name)}"
        return f"{self.description.format} model" if subject.kind == "model" else brief(self._name(subject.number))

    def of(self, subject: Subject) -> Sections:
        number = subject.number
        found = {"model": lambda _: self._model(), "node": self._node, "tensor": self._tensor}[subject.kind](number)
        return {title: facts for title, facts in found.items() if facts}

    def weights(self, subject: Subject) -> list[int]:
        """The stored tensors that belong to it, the largest first."""
        description, tensors = self.description, [subject.number] * (subject.kind == "tensor")
        if subject.kind == "node":
            tensors = description.nodes[subject.number].reads or description.nodes[subject.number].writes
        found = dict.fromkeys(weight_behind(description, tensor) for tensor in tensors)
        return sorted((k for k in found if k is not None), key=lambda k: -self._elements(k))

    def causes_in(self, node: int) -> list[str]:
        """Its own, and those of the nodes in its subgraphs."""
        inner = (n for n in self.description.within(node) if n in self.causes) if self.causes else ()
        return [
            self.causes[n] if n == node else f"{self.description.nodes[n].op_type}: {self.causes[n]}" for n in inner
        ]

    def type_of(self, number: int) -> str:
        """With each size that it is compiled for, where the file leaves that open: `float32 (batch=8)×128`."""
        tensor = self.description.tensors[number]
        text = f"{tensor.dtype or ''} {'' if tensor.shape is None else shape_text(tensor.shape)}".strip()
        if (value := self._value(number)) is None or value.file_shape == tensor.shape:
            return text
        is_stated = tensor.shape is not None and len(tensor.shape) == len(value.shape) and not value.varies
        stated = tensor.shape if tensor.shape and is_stated else value.file_shape
        sizes = [f"({x}={n})" if isinstance(x, str) else n for x, n in zip(stated, value.file_shape, strict=True)]
        return f"{tensor.dtype or value.dtype} {shape_text(sizes)}"

    def _model(self) -> Sections:
        description = self.description
        stored = [k for k, tensor in enumerate(description.tensors) if tensor.storage]
        summary = [Fact("Format", description.format)]
        summary += [Fact(name[0].upper() + name[1:], text) for name, text in description.properties.items()]
        summary.append(Fact("Nodes", f"{len(description.nodes):,}"))
        summary.append(
            Fact("Weights", counted(sum(map(self._elements, stored)), "value"), counted(len(stored), "tensor"))
        )
        if self.fates and self.fates.graph.narrowed:
            summary.append(Fact("Left out", *removed_channels_text(self.fates.graph)))
        counts = Counter(node.op_type for node in description.nodes)
        firsts = {node.op_type: number for number, node in reversed(list(enumerate(description.nodes)))}
        return {
            "Refused": list(self._refused()),
            "Model": summary,
            "Inputs": self._ports((Port("input", k) for k in description.inputs), upstream=False),
            "Outputs": self._ports((Port("output", k) for k in description.outputs), upstream=True),
            "Sizes": list(self._sizes()),
            "Opsets" if description.format == "ONNX" else "Operator versions": _plain(description.opsets),
            "Metadata": _plain(description.metadata),
            "Operators": [Fact(f"{n:,} ×", op, link=Subject("node", firsts[op])) for op, n in counts.most_common()],
        }

    def _sizes(self) -> Iterator[Fact]:
        if self.fates:
            for row in size_rows(self.fates.graph):
                origin = "from the data" if row.from_data else f"typically {row.typical}"
                yield Fact(row.name, f"{row.least}..{row.most}", origin)
            yield from (Fact("Needs", text) for text in dict.fromkeys(x.text for x in self.fates.graph.conditions))

    def _refused(self) -> Iterator[Fact]:
        description = self.description
        for place, cause in list(self.causes.items())[:MOST_LINKS]:
            if isinstance(place, str):
                link = Subject("tensor", description.named[place]) if place in description.named else None
                yield Fact("tensor", place, cause, link, is_fault=True)
            elif place < len(description.nodes):
                node = description.nodes[place]
                yield Fact(node.op_type, node.name, cause, Subject("node", place), is_fault=True)

    def _node(self, number: int) -> Sections:
        description, node = self.description, self.description.nodes[number]
        summary = [Fact("Refused", cause, is_fault=True) for cause in self.causes_in(number)[:MOST_LINKS]]
        opset = description.opsets.get(node.domain or "ai.onnx") if description.format == "ONNX" else None
        version = description.opsets.get(node.op_type) if description.format != "ONNX" else None
        edition = f"{node.domain or 'ai.onnx'} {opset}" if opset else f"version {version}" if version else node.domain
        summary.append(Fact(node.op_type, node.name, edition))
        fate = self.fates.of(number) if self.fates else None
        if fate and fate.kind != "computed":
            summary.append(Fact("Runs as", _FATES[fate.kind]))
        summary += self._channels(node.writes)
        if number in description.callers:
            summary.append(self._link("Inside", description.callers[number]))
        return {
            "Node": summary,
            "Attributes": _plain(node.attributes),
            "Inputs": self._ports(node.inputs, upstream=True),
            "Outputs": self._ports(node.outputs, upstream=False),
            **{f"Subgraph {name}": self._links("", body) for name, body in node.bodies.items()},
            "Kernel": list(self._kernel(number, fate.kernels)) if fate else [],
            "Metadata": _plain(node.notes),
        }

    def _channels(self, tensors: Iterable[int]) -> Iterator[Fact]:
        for value in filter(None, map(self._value, tensors)):
            yield from (Fact("Keeps", str(kept), f"along axis {kept.dimension}") for kept in value.kept)

    def _value(self, number: int) -> Value | None:
        name = self.description.tensors[number].name
        return self.fates.graph.values.get(name) if self.fates and self.description.named.get(name) == number else None

    def _kernel(self, number: int, kernels: Sequence[Kernel]) -> Iterator[Fact]:
        if self.fates and kernels:
            yield Fact("Runs in", kernels[0].name, f"and {counted(len(kernels) - 1, 'other')}" if kernels[1:] else "")
            fused = dict.fromkeys(self.fates.origins.get(name, number) for name in kernels[0].nodes)
            yield from self._links("Fused with", [n for n in fused if n != number])

    def _tensor(self, number: int) -> Sections:
        description, tensor = self.description, self.description.tensors[number]
        is_main = description.named.get(tensor.name) == number
        summary = (
            [Fact("Refused", self.causes[tensor.name], is_fault=True)] if is_main and tensor.name in self.causes else []
        )
        summary += [Fact("Name", tensor.name), Fact("Type", self.type_of(number) or "not stated")]
        kinds = {
            f"a constant, {tensor.storage}": tensor.storage,
            "a variable": tensor.is_variable,
            "an input of the model": number in description.inputs,
            "an output of the model": number in description.outputs,
        }
        summary += [Fact("Is", kind) for kind, holds in kinds.items() if holds]
        summary += self._channels([number])
        if number in description.producers:
            summary.append(self._link("From", description.producers[number]))
        summary += self._links("To", description.consumers.get(number, ()))
        return {"Tensor": summary, "Quantisation": list(self._scaling(tensor.scaling)) if tensor.scaling else []}

    def _scaling(self, scaling: Scaling) -> Iterator[Fact]:
        yield Fact("Formula", "real = scale × (stored − zero point)")
        yield Fact("Scales", _grain(scaling))
        for name, values, tensor in (
            ("Scale", scaling.scales, scaling.scale_tensor),
            ("Zero point", scaling.zero_points, scaling.zero_point_tensor),
        ):
            if values is not None:
                yield Fact(name, value_text(values.reshape(-1)[: MOST_VALUES + 1].tolist(), values.size))
            if tensor is not None:
                own = "in" if values is not None else name
                yield Fact(own, self._name(tensor), self.type_of(tensor), Subject("tensor", tensor), values is not None)

    def _ports(self, ports: Iterable[Port], *, upstream: bool) -> list[Fact]:
        """Each tensor with the node that makes it, or else with those that read it."""
        description, found = self.description, []
        for role, number in list(ports)[:MOST_LINKS]:
            if number is None:
                found.append(Fact(role, "left out"))
                continue
            tensor = description.tensors[number]
            found.append(Fact(role, tensor.name, self.type_of(number), Subject("tensor", number)))
            behind = weight_behind(description, number)
            if behind not in (None, number):
                found.append(
                    Fact("stored as", self._name(behind), self.type_of(behind), Subject("tensor", behind), True)
                )
            if scaling := scaling_around(description, number):
                found.append(Fact("quantised", scaling_text(scaling), is_minor=True))
            if not upstream:
                found += self._links("to", description.consumers.get(number, ()), is_minor=True)
            elif number in description.producers:
                found += self._links("from", [description.producers[number]], is_minor=True)
        return found

    def _link(self, name: str, number: int) -> Fact:
        node = self.description.nodes[number]
        return Fact(name, node.name, node.op_type, Subject("node", number), is_fault=number in self.causes)

    def _links(self, name: str, nodes: Sequence[int], *, is_minor: bool = False) -> list[Fact]:
        found = [self._link(name, number)._replace(is_minor=is_minor) for number in nodes[:MOST_LINKS]]
        return found + [Fact(name, f"and {len(nodes) - MOST_LINKS:,} more", is_minor=is_minor)] * (
            len(nodes) > MOST_LINKS
        )

    def _name(self, tensor: int) -> str:
        return self.description.tensors[tensor].name

    def _elements(self, tensor: int) -> int:
        return self.description.tensors[tensor].size


def weight_facts(statistics: Statistics) -> list[Fact]:
    count, found = statistics.count, []
    if statistics.minimum is not None and statistics.maximum is not None:
        found.append(Fact("Range", _range(statistics.minimum, statistics.maximum)))
        found += [Fact("Real range", _range(*statistics.real_range))] if statistics.real_range else []
        found.append(Fact("Mean", f"{statistics.mean:.4g}, deviation {statistics.deviation:.4g}"))
        found.append(Fact("Zeros", f"{statistics.zeros:,} of {count:,} ({percent(statistics.zeros / count)})"))
    for name, amount in (("NaN", statistics.nans), ("Infinite", statistics.infinities)):
        found += [Fact(name, f"{amount:,} of {count:,}", is_fault=True)] if amount else []
    return [*found, Fact("Values", value_text(statistics.first_values, count) if count else "none")]


def value_text(value: Any, count: int | None = None) -> str:
    """`count` is the length of a list of which this is the start."""
    if not isinstance(value, list | tuple):
        return number_text(value) if isinstance(value, float) else str(value)
    count = len(value) if count is None else count
    rest = f", … ({count:,} in all)" if count > MOST_VALUES else ""
    return ", ".join(map(value_text, value[:MOST_VALUES])) + rest if count else "an empty list"


def number_text(value: float, digits: int = 7) -> str:
    return str(value) if isinstance(value, int) else f"{value:.{digits}g}"


def scaling_text(scaling: Scaling) -> str:
    def span(name: str, values: Array | None) -> str:
        if values is None or not values.size:
            return ""
        low, high = values.min().item(), values.max().item()
        return f"{name} {number_text(low)}" if low == high else f"{name}s {_range(low, high)}"

    parts = [span("scale", scaling.scales), span("zero point", scaling.zero_points)]
    is_single = scaling.scales is not None and scaling.scales.size == 1
    return ", ".join(filter(None, [*parts, "" if is_single else _grain(scaling)]))


def _grain(scaling: Scaling) -> str:
    if scaling.block_size:
        return f"one for each block of {scaling.block_size} along axis {scaling.axis}"
    if scaling.scales is None:
        return "from another tensor"
    return "one for the tensor" if scaling.scales.size == 1 else f"{scaling.scales.size:,} along axis {scaling.axis}"


def _range(low: float, high: float) -> str:
    return f"{number_text(low, 5)} to {number_text(high, 5)}"


def _plain(values: Mapping[str, Any]) -> list[Fact]:
    return [Fact(name, value_text(value)) for name, value in values.items()]
