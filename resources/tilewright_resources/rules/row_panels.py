"""A custom schedule rule for sums such as a matrix product: a few rows by a few vectors stay in registers."""

from collections.abc import Iterator

from tilewright import Annotate, Reorder, Split, State, Target, register_rule


@register_rule("cpu.row_panels")
def row_panels(state: State, stage: str, target: Target) -> Iterator[State]:
    tensor = state[stage].tensor
    if tensor.rank < 2 or not tensor.reduce_axes:
        return
    row, column = (axis.name for axis in tensor.axes[-2:])
    sums = [axis.name for axis in tensor.reduce_axes]
    lanes = target.lanes(tensor.dtype.bytes)
    for rows, vectors in [(4, 2), (6, 2), (4, 3)]:
        yield state.apply(
            Split(stage, row, (rows,)),
            Split(stage, column, (vectors, lanes)),
            Reorder(stage, (f"{column}.0", f"{row}.0", *sums, f"{row}.1", f"{column}.1", f"{column}.2")),
            Annotate(stage, f"{row}.1", "unroll"),
            Annotate(stage, f"{column}.1", "unroll"),
            Annotate(stage, f"{column}.2", "vectorize"),
        )
