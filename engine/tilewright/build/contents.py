"""All that goes into one library."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.build.c_text import prefixes
from tilewright.build.objects import compiled
from tilewright.build.weights import Weights
from tilewright.codegen.kernel import BuiltKernel, with_code
from tilewright.graph import KernelGraph
from tilewright.memory.layout import MemoryLayout
from tilewright.memory.placement import Budget
from tilewright.memory.planning import NO_PINS, lay_out
from tilewright.memory.program import LoweredModel, by_version
from tilewright.targets import Target, versions_of

BASELINE = "baseline"
_SECONDS_TO_FIT = 10.0


@dataclass(frozen=True, eq=False)
class Contents:
    target: Target
    layout: MemoryLayout
    graphs: Sequence[KernelGraph]
    """Of each program, with its nodes and weights."""
    weights: Weights
    kernels: Sequence[BuiltKernel]

    def with_outputs(self, names: Iterable[str]) -> "Contents":
        """The very same kernels of one model, laid out again so that these values are its outputs.

        One whose size varies comes flat, with all the room that it has.
        """
        (fused,), (program,) = self.graphs, self.layout.programs
        outputs, values = tuple(names), dict(fused.graph.values)
        values |= {name: replace(values[name], shape=(values[name].size,)) for name in outputs if values[name].varies}
        graph = replace(fused.graph, outputs=outputs, values=values, found=())
        fused = replace(fused, graph=graph)
        model = replace(program.model, graph=fused, versions=())
        layout = fitted_layout([model], self.target, self.layout.threads, NO_PINS)
        return Contents(self.target, layout, [fused], Weights(layout, [fused]), self.kernels)

    def all_stored(self) -> "Contents":
        """The same kernels, with no constant left to the first call."""
        if not self.layout.preparations:
            return self
        models, limited = [x.model for x in self.layout.programs], self.target.with_limit("constant", sys.maxsize)
        layout = fitted_layout(models, limited, self.layout.threads, NO_PINS)
        return replace(self, layout=layout, weights=Weights(layout, self.graphs))

    @property
    def versions(self) -> dict[str, Target]:
        """By name, what each version of its code is for. The first runs wherever the library does."""
        further = versions_of(self.target) if self.layout.programs[0].versions else []
        return {BASELINE: self.target} | {version.name: version for version in further}

    @property
    def objects(self) -> dict[str, bytes]:
        """By symbol, the code of each kernel that is called. A layout that was made after them may call others."""
        code, called = {kernel.symbol: kernel for kernel in self.kernels}, dict[str, bytes]()
        for target, programs in zip(self.versions.values(), by_version(self.layout.programs), strict=True):
            for built in (step.built for program in programs for step in program.steps if step.built):
                called |= (code.get(built.symbol) or with_code(built, target)).objects
        for symbol, each in {each.symbol: each for each in self.layout.preparations}.items():
            called |= (code.get(symbol) or compiled(each.workload, each.schedule, self.target)).objects
        return called


def fitted_layout(
    models: Sequence[LoweredModel], target: Target, threads: int, pins: Mapping[str, str]
) -> MemoryLayout:
    renamed = [
        replace(model, name=name, versions=tuple(replace(version, name=name) for version in model.versions))
        for model, name in zip(models, prefixes(model.name for model in models), strict=True)
    ]
    layout = lay_out(renamed, target, threads, pins=pins, budget=Budget(_SECONDS_TO_FIT, to_fit=True))
    layout.plan.require_fit()
    return layout
