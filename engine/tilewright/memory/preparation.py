"""Which constants a library makes at its first call, so that its file is no larger than the model's.

Constants that come from the same weights are a family. Where one outgrows its weights, the file keeps a single copy
of them, in a layout that some kernel reads if there is one, and the others are made from that.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tilewright.codegen.link import kernel_symbol
from tilewright.graph import Graph
from tilewright.graph.recipes import LEAST_BYTES
from tilewright.memory.making import can_unpack, from_sources, maker, making_schedule
from tilewright.memory.program import Constant, Constants, Datum, LoweredModel
from tilewright.schedule import Schedule
from tilewright.targets import Target
from tilewright.tensor import Dag, Workload

_MOST_GROWTH, _SPARE_BYTES = 1.035, 128 << 10
"""Stored constants may pass the model's by so much, which leaves padded tiles and small models alone."""
_MOST_BYTES = (2 << 30) - (64 << 20)
"""Of stored and prepared constants together. Linkers reach no further than 2 GiB."""


@dataclass(frozen=True, eq=False)
class Preparation:
    """One call of a kernel, whose arguments are `sources`, `result` and no scratch memory."""

    result: Datum
    sources: tuple[Datum, ...]
    workload: Workload
    schedule: Schedule
    symbol: str


def may_prepare(target: Target) -> bool:
    """A profile that limits or places its memory has said where all the constants go."""
    pools = target.complete_pools
    is_open = sum(x.kind == "constant" for x in pools) == 1 and all(x.limit is None and not x.section for x in pools)
    return (target.backend.in_process or target.backend.downloaded) and not target.source and is_open


def preparations(
    constants: Constants, free: Collection[Datum], models: Sequence[LoweredModel], target: Target, threads: int
) -> list[Preparation]:
    """For some of the constants that are `free`, in their order. Sources that no kernel reads join `constants`."""
    stock = _Stock(constants, [model.graph.graph for model in models])
    families = defaultdict[str, list[Datum]](list)
    for datum in (datum for datum in free if datum.bytes >= LEAST_BYTES):
        families[max(stock.sources_of(datum), key=stock.sizes.__getitem__, default="")].append(datum)
    excess, made = stock.excess(exactly=target.backend.downloaded), dict[Datum, Dag]()
    room = _MOST_BYTES - sum(datum.bytes for datum in constants.names)
    # Those come first that save the most of the file for their RAM.
    for family in sorted(families.values(), key=stock.merit, reverse=True) if excess > 0 else ():
        dags = {datum: dag for datum in family if excess > 0 and (dag := stock.dag_of(datum))}
        saving = stock.saving(list(dags))
        if saving >= LEAST_BYTES and (added := sum(datum.bytes for datum in dags) - saving) <= max(room, 0):
            excess, room, made = excess - saving, room - added, made | dags
    found = []
    for datum in (datum for datum in free if datum in made):
        sources = [stock.stored(x, f"{datum.name}:source{n}") for n, x in enumerate(stock.sources_of(datum))]
        workload = maker(made[datum], _of(datum).packing, [_of(source).packing for source in sources], target)
        if any(workload.hash in model.faulty for model in models):
            continue
        schedule = making_schedule(workload, target, threads)
        found.append(Preparation(datum, tuple(sources), workload, schedule, kernel_symbol(workload, schedule, target)))
    return found


def _of(datum: Datum) -> Constant:
    assert datum.constant is not None
    return datum.constant


class _Stock:
    """The models' own constants by their digests, with folded ones traced back to what the files store."""

    def __init__(self, constants: Constants, graphs: Sequence[Graph]) -> None:
        self._constants = constants
        recipes = [recipe for graph in graphs for recipe in graph.recipes]
        values = [source for recipe in recipes for source in recipe.sources]
        stored = {value.digest for value in values}
        self._recipes = {str(recipe.result.digest): recipe for recipe in recipes if recipe.result.digest not in stored}
        values += [value for graph in graphs for value in graph.values.values()]
        self.sizes: Mapping[str, int] = {value.digest: value.bytes for value in values if value.digest}
        whole = sorted(filter(self._is_whole, constants.names), key=lambda datum: datum.bytes)
        self._holders = {_of(datum).sources[0]: datum for datum in reversed(whole)}

    def _is_whole(self, datum: Datum) -> bool:
        """Whether all of one source can be read from it, and it is hardly larger."""
        constant = _of(datum)
        if constant.recipe or constant.sources[0] in self._recipes:
            return False
        size, packing = self.sizes[constant.sources[0]], constant.packing
        if packing is None:
            return datum.bytes == size
        return 0 < datum.bytes <= _MOST_GROWTH * size and can_unpack(packing, size * packing.size // datum.bytes)

    def sources_of(self, datum: Datum) -> list[str]:
        """In the order of the inputs of its DAG."""
        folded = ((self._recipes.get(digest), digest) for digest in _of(datum).sources)
        return [x for own, digest in folded for x in ([str(y.digest) for y in own.sources] if own else [digest])]

    def dag_of(self, datum: Datum) -> Dag | None:
        """None if it has to be stored."""
        constant = _of(datum)
        if self._is_holder(datum) or not all(map(self.sizes.__getitem__, self.sources_of(datum))):
            return None
        dag = from_sources(constant, [self.sizes[digest] for digest in constant.sources], self._recipes)
        for tensor, digest in zip(dag.inputs if dag else (), self.sources_of(datum), strict=False):
            holder = self._holders.get(digest)
            if holder and (packing := _of(holder).packing) and holder.bytes != packing.size * tensor.dtype.bytes:
                return None  # Equal bytes, in elements of another width.
        return dag

    def _is_holder(self, datum: Datum) -> bool:
        return any(self._holders.get(digest) is datum for digest in _of(datum).sources)

    def stored(self, digest: str, name: str) -> Datum:
        return self._holders.get(digest) or self._constants.intern(name, Constant((digest,), self.sizes[digest]))

    def excess(self, *, exactly: bool) -> float:
        needed = sum(map(self.sizes.__getitem__, {x for y in self._constants.names for x in self.sources_of(y)}))
        allowed = needed if exactly else _MOST_GROWTH * needed + _SPARE_BYTES
        return sum(datum.bytes for datum in self._constants.names) - allowed

    def saving(self, made: Sequence[Datum]) -> int:
        added = {digest for datum in made for digest in self.sources_of(datum)} - self._holders.keys()
        return sum(datum.bytes for datum in made) - sum(self.sizes[digest] for digest in added)

    def merit(self, family: Sequence[Datum]) -> tuple[float, int]:
        made = [datum for datum in family if not self._is_holder(datum)]
        return round(self.saving(made) / max(sum(datum.bytes for datum in made), 1), 1), self.saving(made)
