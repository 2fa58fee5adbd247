"""The default rule for microcontrollers, which have few registers, no cache and little memory.

Positions run outermost and in order, so a result can overwrite the input behind it, and nothing larger than a few rows
is stored on the way. Sums of products and sliding windows are tiled here; the CPU's rule takes the other stages.
"""

from collections.abc import Mapping, Sequence, Set

from tilewright.schedule.state import State
from tilewright.schedule.steps import CacheWrite, Pragma
from tilewright.search.sketches import cpu
from tilewright.search.sketches.choices import Choice, Chooser
from tilewright.search.sketches.groups import groups_of
from tilewright.search.sketches.inlining import inline_stages
from tilewright.search.sketches.small_products import is_product, tile_product
from tilewright.search.sketches.small_tiles import Tiler, data_of
from tilewright.search.sketches.small_windows import is_window, tile_window
from tilewright.targets.target import Target
from tilewright.tensor.expr import Expr, Op, Opcode, Tensor

NAME = "mcu.tiling"
OPENINGS: Sequence[Mapping[str, Choice]] = ({},)


def sketch(state: State, target: Target, threads: int, choose: Chooser, left_alone: Set[str]) -> State:
    sums = [
        stage.tensor
        for stage in state.stages
        if stage.name not in left_alone
        and state.scan_around(stage.name) is None
        and (is_product(stage.tensor, target) or is_window(stage.tensor))
    ]
    staged = {work.name: name for work in sums if (name := _staged(state, work)) and name not in left_alone}
    state = inline_stages(state, choose, {*left_alone, *staged.values()})
    fixed, names = frozenset({*left_alone, *staged.values()}), {work.name for work in sums}
    for group in groups_of(state, target.lanes(4), fixed):
        if group.work is group.head and group.work.name in names:  # a tile needs a stage that stores it
            state = state.apply(CacheWrite(group.work.name))
            names.add(f"{group.work.name}.local")
    done = set(left_alone)
    for group in groups_of(state, target.lanes(4), fixed):
        if group.work.name in names and group.work is not group.head:
            source = staged.get(group.work.name.removesuffix(".local"), "")
            tiler = Tiler(state, group, source, target, choose)
            (tile_product if is_product(group.work, target) else tile_window)(tiler)
            constants = dict.fromkeys(x.tensor.name for x in group.operands if x.tensor.constant and x.strides)
            state = tiler.state.apply(*(Pragma(name, "pack") for name in constants))
            done |= {group.head.name, group.work.name, source} - {""}
    return cpu.sketch(state, target, threads, choose, done)


def _staged(state: State, work: Tensor) -> str | None:
    """The stage that prepares this sum's data for it alone, if there is one: gathered rows, or padding."""
    source = data_of(work).tensor
    if not isinstance(source.body, Expr) or state.is_output(source.name) or len(state.readers[source.name]) != 1:
        return None
    pads = isinstance(source.body, Op) and source.body.code is Opcode.SELECT
    return source.name if pads or not is_window(work) else None
