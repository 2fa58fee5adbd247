"""A kernel's variants: DAGs that give the same result by different algorithms. No step turns one into another."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from tilewright.errors import IllegalStep
from tilewright.graph.operators.packed import PackedWeights
from tilewright.targets import Target
from tilewright.tensor import Array, Dag, Tensor, Workload, as_usual, producers
from tilewright.tensor.evaluate import evaluate
from tilewright.variants.deferred import deferred_rewrites
from tilewright.variants.dots import dot_rewrites
from tilewright.variants.gathering import gathering_rewrites
from tilewright.variants.matrices import matrix_rewrites
from tilewright.variants.packed import PACKED, packed_rewrites
from tilewright.variants.separable import separable_rewrites
from tilewright.variants.widened import widened_rewrites
from tilewright.variants.winograd import winograd_rewrites
from tilewright.variants.winograd.guard import Guarded

DIRECT = "direct"

Rewrites = Callable[[Dag, Target | None], Mapping[str, Callable[[], Dag | Guarded]]]
"""The variants that one family has for a DAG, by name: those worth trying on a target, or with None all of them."""

FAMILIES: dict[str, Rewrites] = {
    PACKED: packed_rewrites,
    "gathered": gathering_rewrites,
    "winograd": winograd_rewrites,
    "separable": separable_rewrites,
    "deferred": deferred_rewrites,
    "widened": widened_rewrites,
    "matrix": matrix_rewrites,
    "dot": dot_rewrites,  # last, since a search by name builds each of its forms to see whether it applies
}
"""A family's variants are one algorithm at several sizes or types. Records hold their names, which are unique."""


@dataclass(frozen=True, eq=False)
class Variant:
    name: str
    dag: Dag
    """What runs, with canonical names. Its inputs are the workload's non-constant ones, then those of `preparation`."""
    preparation: Dag
    """Computes the constants of `dag` from the workload's, at build time."""
    make_guard: Callable[[], Dag] | None = None
    direct: "Variant | None" = None
    """What runs when the guard fails."""

    @cached_property
    def guard(self) -> "Variant | None":
        """If `dag` is right only for some inputs, what fails on the others. Ranking has no need of it."""
        return _with_constants_hoisted(self.name, self.make_guard()) if self.make_guard else None

    @property
    def parts(self) -> tuple["Variant", ...]:
        return tuple(filter(None, (self, self.guard, self.direct)))

    def constants(self, arrays: Sequence[Array]) -> list[Array]:
        """The data of the constant inputs of each part's DAG, from that of the workload's."""
        return [array for part in self.parts for array in part._prepared(arrays)]

    def _prepared(self, arrays: Sequence[Array]) -> list[Array]:
        given = dict(zip(self.preparation.inputs, arrays, strict=True))
        derived = tuple(tensor for tensor in self.preparation.outputs if tensor not in given)
        given.update(zip(derived, evaluate(Dag(self.preparation.inputs, derived), arrays), strict=True))
        return [given[tensor] for tensor in self.preparation.outputs]


def variant_families(workload: Workload, target: Target | None = None) -> dict[str, str]:
    """The family of each of the workload's variants, by its name."""
    dag = workload.dag
    if target and (packed := dict.fromkeys(_offered(packed_rewrites, dag, target), PACKED)):
        return packed  # Any other would store the weights unpacked.
    others = {name: family for family, rewrites in FAMILIES.items() for name in _offered(rewrites, dag, target)}
    return {DIRECT: DIRECT, **others}


def _offered(rewrites: Rewrites, dag: Dag, target: Target | None) -> Iterable[str]:
    """What is worth trying is judged at the typical sizes, and what applies over the whole range."""
    if target is None or not dag.symbols:
        return rewrites(dag, target)
    return [name for name in rewrites(as_usual(dag), target) if name in rewrites(dag, None)]


def variant_names(workload: Workload, target: Target | None = None) -> tuple[str, ...]:
    return tuple(variant_families(workload, target))


def variant(workload: Workload, name: str) -> Variant:
    return _variant(workload, workload.notes, name)


@lru_cache(maxsize=256)
def _variant(workload: Workload, _notes: object, name: str) -> Variant:
    if name == DIRECT:
        return _with_constants_hoisted(name, replace(workload.dag))
    for family in FAMILIES.values():
        if rewrite := family(workload.dag, None).get(name):
            if isinstance(made := rewrite(), Dag):
                return _with_constants_hoisted(name, made, unpacks=family is not packed_rewrites)
            main = _with_constants_hoisted(name, made.dag)
            return replace(main, make_guard=made.guard, direct=variant(workload, DIRECT))
    raise IllegalStep(f"this kernel has no variant '{name}'; it has {', '.join(variant_names(workload))}")


def _with_constants_hoisted(name: str, dag: Dag, *, unpacks: bool = True) -> Variant:
    """Stages that read only constants move to build time. Packed weights are unpacked there only if it `unpacks`."""
    known = {tensor for tensor in dag.inputs if tensor.constant}
    for stage in dag.stages:
        # A table that reads nothing costs nothing to inline, but what is made from it and from constants is constant.
        sources = [x for x in producers(stage) if not x.is_computed or producers(x) or x.symbols]
        hoistable = stage not in dag.outputs and stage not in dag.within_scan and len(stage.dtypes) == 1
        hoistable = hoistable and not stage.symbols
        hoistable = hoistable and (unpacks if PackedWeights.of(stage) else not _is_broadcast(stage, sources))
        if hoistable and sources and known.issuperset(sources):
            known.add(stage)
    needed = tuple(t for t in dag.tensors if t in known and not known.issuperset(dag.consumers[t]))
    stand_ins = {t: Tensor(t.name, t.shape, t.dtypes, constant=True, label=t.label or t.name) for t in needed}
    outputs = dag.rebuilt(lambda original, updated: stand_ins.get(original, updated)).outputs
    running = Dag((*(tensor for tensor in dag.inputs if not tensor.constant), *stand_ins.values()), outputs)
    return Variant(name, Workload.of(running).dag, Dag(tuple(x for x in dag.inputs if x.constant), needed))


def _is_broadcast(stage: Tensor, sources: Sequence[Tensor]) -> bool:
    """Whether storing the stage would take far more room than what it is made from."""
    return stage.size > 8 * sum(source.size for source in sources) + 4096
