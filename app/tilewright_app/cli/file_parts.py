"""`tilewright inspect` of the file itself, a node or a tensor. None of them needs a model that compiles."""

from collections.abc import Mapping, Sequence

from tilewright.api import describing
from tilewright.api.fates import Fates
from tilewright.api.legend import Legend, explained, legend_of, loops_json
from tilewright.api.options import Source
from tilewright.api.sources import read_graph
from tilewright.errors import UserError
from tilewright.importers.refusals import UnsupportedNodes
from tilewright.importers.statistics import Statistics
from tilewright.schedule.schedule import Schedule
from tilewright_app.cli.output import note, say, show_json, show_table
from tilewright_app.cli.request import Request
from tilewright_app.facts import Fact, Facts, Sections, Subject, number_text, weight_facts

_MOST_BARS, _LONGEST_BAR = 16, 40


def show_file(source: Source, *, as_json: bool) -> None:
    description = describing.describe_file(source.path, source.signature)
    if as_json:
        show_json(describing.model_json(description))
        return
    facts = Facts(description)
    _show_sections({title: rows for title, rows in facts.of(Subject("model")).items() if title != "Operators"})
    show_table(
        [">Number", "Operator", "Node", "Output"],
        (
            [f"#{number}", node.op_type, node.name, ", ".join(map(facts.type_of, node.writes))]
            for number, node in enumerate(description.nodes)
        ),
    )


def show_tensor(source: Source, name: str, *, as_json: bool) -> None:
    description = describing.describe_file(source.path, source.signature)
    number = describing.find_tensor(description, name)
    weights = describing.statistics_for(source.path, description, [number])
    if as_json:
        show_json(describing.tensor_json(description, number, weights))
    else:
        _show_sections(Facts(description).of(Subject("tensor", number)))
        _show_weights(Facts(description), weights, list(weights))


def show_node(request: Request, source: Source, name: str, *, as_json: bool) -> None:
    description = describing.describe_file(source.path, source.signature)
    subject = Subject("node", number := describing.find_node(description, name))
    facts, kernel, fate = Facts(description), None, None
    try:
        with request.opened(source) as ((model,), progress):
            plan = model.schedule(progress)
    except UserError:
        if (error := _fault_of(source)) is None:
            raise
        facts = Facts(description, causes=error.causes if isinstance(error, UnsupportedNodes) else {})
        note(f"This is only what the file says, since the model does not open. {error}")
    else:
        facts = Facts(description, fates := Fates(description, model.graph, plan.kernels))
        if (fate := fates.of(number)).kernels:
            schedule = plan.picks[fate.kernels[0].workload].schedule
            kernel = fate.kernels[0], schedule, legend_of(model.graph, fate.kernels[0], schedule)
    weights = describing.statistics_for(source.path, description, facts.weights(subject))
    if as_json:
        found = describing.node_json(description, number, weights)
        found |= {"refusals": facts.causes_in(number), "fate": fate and fate.kind}
        loops = kernel and {"name": kernel[0].name, "workload": kernel[0].workload.hash, "loops": loops_json(kernel[2])}
        show_json(found | {"kernel": loops})
        return
    _show_sections(facts.of(subject))
    _show_weights(facts, weights, list(weights)[:1])
    if kernel:
        show_loops(f"Loops of {kernel[0].name}", *kernel[1:], gap=False)


def _fault_of(source: Source) -> UserError | None:
    """As the reader raises it, with its nodes. None if the fault lies with the target or the device."""
    try:
        read_graph(source)
    except UserError as error:
        return error
    return None


def show_loops(title: str, schedule: Schedule, legend: Legend, *, gap: bool = True) -> None:
    say("\n" * gap + f"{title} ({schedule.variant})")
    for line in explained(legend, with_single=False).splitlines():
        say(f"  {line}")


def _show_sections(sections: Sections) -> None:
    for title, facts in sections.items():
        say(title)
        names = ["  " * fact.is_minor + fact.name for fact in facts]
        for name, fact in zip(names, facts, strict=True):
            text = "  ".join(filter(None, [fact.text, fact.detail]))
            say(" ".join(f"  {name:<{max(map(len, names))}}  {text}".splitlines()).rstrip())
        say()


def _show_weights(facts: Facts, weights: Mapping[int, Statistics | str], drawn: Sequence[int]) -> None:
    for number, found in weights.items():
        title = f"Weight {facts.title(Subject('tensor', number))}"
        _show_sections({title: [Fact("Unreadable", found)] if isinstance(found, str) else weight_facts(found)})
        if number in drawn and isinstance(found, Statistics) and len(found.counts) > 1:
            _show_histogram(found)


def _show_histogram(statistics: Statistics) -> None:
    step, edges = -(-len(statistics.counts) // _MOST_BARS), statistics.edges
    counts = {k: sum(statistics.counts[k : k + step]) for k in range(0, len(statistics.counts), step)}
    is_whole = isinstance(statistics.minimum, int) and edges[1] - edges[0] == 1
    for k, count in counts.items():
        start = number_text(round(edges[k] + 0.5) if is_whole else edges[k], 4)
        say(f"  from {start:>10}  {count:>11,}  {'#' * -(-count * _LONGEST_BAR // max(counts.values()))}".rstrip())
    say()
