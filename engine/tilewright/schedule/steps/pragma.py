"""Requests that lowering carries out: automatic unrolling, sliding, packing and prefetching."""

from dataclasses import dataclass

from tilewright.errors import IllegalStep
from tilewright.schedule.state import State


@dataclass(frozen=True)
class Pragma:
    """One of these, each turned off by the value 0:

    - `auto_unroll`: unroll the stage's innermost loops, up to `value` copies of its statement.
    - `slide`: keep what one trip of the host's loop has in common with the next, and compute only the rest.
    - `pack`: store a constant in the order in which its reader's loops visit it.
    - `prefetch`: while one panel of a packed constant is in use, fetch the next into the cache. So too with
      the blocks of an input or an output that the outer loops go through in order.
    - `stream`: the same for a constant that already lies in the order of its panels, and so is not packed.
    """

    stage: str
    name: str
    value: int = 1

    def apply(self, state: State) -> State:
        if self.value < 0:
            raise IllegalStep(f"the value of a pragma is 0 or more, not {self.value}")
        if self.name == "auto_unroll":
            return state.with_stage(state.computation(self.stage)._replace(auto_unroll=self.value))
        if self.name == "slide":
            return state.with_stage(state.computation(self.stage)._replace(slides=self.value > 0))
        if self.name not in ("pack", "prefetch", "stream"):
            raise IllegalStep(f"'{self.name}' is not a pragma; choose auto_unroll, slide, pack, prefetch or stream")
        stage = state[self.stage]
        is_argument = stage.is_placeholder or state.is_output(stage.name)
        if self.name == "prefetch" and is_argument and not stage.tensor.constant:
            return state.with_stage(stage._replace(prefetched=self.value > 0))
        if not stage.tensor.constant:
            raise IllegalStep(f"{stage.name} is not known at build time; cache_read repacks a tensor as it runs")
        if self.name == "pack":
            return state.with_stage(stage._replace(packed=self.value > 0))
        if self.name == "stream":
            return state.with_stage(stage._replace(streamed=self.value > 0))
        if not stage.packed:
            raise IllegalStep(f"only a packed constant is read in an order that can be prefetched; pack {stage.name}")
        return state.with_stage(stage._replace(prefetched=self.value > 0))
