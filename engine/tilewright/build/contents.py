"""All that goes into one library."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from tilewright.build.c_text import prefixes
from tilewright.build.weights import Weights
from tilewright.codegen.kernel import BuiltKernel
from tilewright.graph import KernelGraph
from tilewright.memory.layout import MemoryLayout
from tilewright.memory.placement import Budget
from tilewright.memory.planning import NO_PINS, lay_out
from tilewright.memory.program import LoweredModel
from tilewright.targets import Target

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
        layout = fitted_layout([replace(program.model, graph=fused)], self.target, self.layout.threads, NO_PINS)
        return Contents(self.target, layout, [fused], Weights(layout, [fused]), self.kernels)

    @property
    def objects(self) -> dict[str, bytes]:
        """By symbol, the code of each kernel that is called."""
        code = {kernel.symbol: kernel.objects for kernel in self.kernels}
        steps = (step for program in self.layout.programs for step in program.steps)
        return dict(item for step in steps if step.built for item in code[step.built.symbol].items())


def fitted_layout(
    models: Sequence[LoweredModel], target: Target, threads: int, pins: Mapping[str, str]
) -> MemoryLayout:
    renamed = [replace(m, name=name) for m, name in zip(models, prefixes(m.name for m in models), strict=True)]
    layout = lay_out(renamed, target, threads, pins=pins, budget=Budget(_SECONDS_TO_FIT, to_fit=True))
    layout.plan.require_fit()
    return layout
