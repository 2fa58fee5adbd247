"""Runs the library that an export would hold in a monitor's arena.

    command inputs outputs pools | code weights

A model's state is kept here between runs, so that a run can be made again on a board that has started afresh.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tilewright.build.contents import Contents
from tilewright.build.header import header_source
from tilewright.build.library import build_library
from tilewright.build.manifest import Manifest, describe, struct_members
from tilewright.build.source import write_source
from tilewright.codegen.link import Toolset
from tilewright.devices.boards.bench import BoardBench
from tilewright.devices.boards.board import BOARDS
from tilewright.devices.boards.firmware import MONITOR
from tilewright.devices.boards.image import link_files
from tilewright.devices.boards.monitor import Monitor
from tilewright.errors import IndexOutOfRange, UserError
from tilewright.graph import FOUND_SIZES, given_sizes
from tilewright.targets import rounded_up
from tilewright.temporary import temporary_folder
from tilewright.tensor import Array, Sizes, Symbol, bytes_of
from tilewright.workers.worker import Result, WorkerLost
from tilewright_resources.loader import RunError

_RUN, _RESET = 0, 1
_NAME = "library"


class BoardRunner:
    """Owns the bench. Costs are in the device's unit."""

    def __init__(self, bench: BoardBench, contents: Contents, tools: Toolset) -> None:
        self._bench, self._name, greeting = bench, contents.graphs[0].graph.name, bench.connection.greeting
        contents = contents.all_stored()  # An image that changed itself would have to be sent again for each run.
        contents = replace(contents, layout=contents.layout.called("model"))
        manifest = describe(contents, _NAME, 0)
        (entry,), pools = manifest["models"], manifest["pools"]
        self._dags = [step.kernel.workload.dag for step in contents.layout.programs[0].steps if step.kernel]
        graph = self._graph = contents.graphs[0].graph
        sizes = [
            (value.bytes, value.dtype.bytes)
            for value in map(graph.values.__getitem__, (*graph.arguments, *graph.results))
        ]
        places, end = [], greeting.arena_address + 1
        for size, alignment in [*sizes, *((pool["bytes"], pool["alignment"]) for pool in pools)]:
            places.append(rounded_up(end, max(alignment, tools.target.alignment)))
            end = places[-1] + size
        with temporary_folder() as folder:
            files = [_caller(bench, entry, places, folder), _built(contents, tools, folder)]
            self._image = link_files(files, "tw_call_library", bench.target, rounded_up(end, bench.code_alignment))
        needed = self._image.address + len(self._image.data) - greeting.arena_address
        if needed > greeting.arena_bytes:
            raise UserError(
                f"with its weights and code '{self._name}' needs {needed:,} bytes of RAM, and the monitor on "
                f"{greeting.board} has {greeting.arena_bytes:,}; export it and link it into your own firmware"
            )
        offsets = iter(place - greeting.arena_address for place in places)
        self._inputs = [next(offsets) for _ in graph.arguments]
        self._outputs = {name: next(offsets) for name in graph.results}
        self._state_sizes = {at: p["bytes"] for at, p in zip(offsets, pools, strict=True) if p["kind"] == "state"}
        places_by_pool = dict(zip((x.pool for x in contents.layout.supplied_pools), places[len(sizes) :], strict=True))
        pool, offset = contents.layout.seed_of(contents.layout.programs[0]) or (None, 0)
        self._seed = (places_by_pool[pool] - greeting.arena_address, offset) if pool in places_by_pool else None
        pool, offset = contents.layout.length_of(contents.layout.programs[0]) or (None, 0)
        self._length = (places_by_pool[pool] - greeting.arena_address, offset) if pool in places_by_pool else None
        self.reset()

    def close(self) -> None:
        self._bench.connection.close()

    def reset(self) -> None:
        self._state: dict[int, bytes] = {}
        if self._state_sizes:
            self._state = self._attempt(_RESET, [], lambda monitor: (self._call(monitor), self._state_in(monitor))[1])

    def seed(self, seed: int) -> None:
        if self._seed:
            at, offset = self._seed
            words = (seed % 2**64).to_bytes(16, "little")
            self._state[at] = self._state[at][:offset] + words + self._state[at][offset + len(words) :]

    def rewind(self, length: int) -> None:
        if not (self._length and self._graph.context and self._graph.context.rewinds):
            raise UserError(f"model '{self._name}' cannot be rewound; that needs --context, and no --state")
        at, offset = self._length
        before, word, after = self._state[at][:offset], self._state[at][offset:][:4], self._state[at][offset + 4 :]
        if not 0 <= length <= (filled := int.from_bytes(word, "little")):
            raise UserError(f"model '{self._name}' has filled {filled} positions, so it cannot keep {length}")
        self._state[at] = before + int(length).to_bytes(len(word), "little") + after

    def run(self, inputs: Sequence[Array]) -> dict[str, Array]:
        def work(monitor: Monitor) -> tuple[dict[str, Array], dict[int, bytes]]:
            self._call(monitor)
            found = fetched(monitor, FOUND_SIZES, {}).tolist() if graph.found else []
            sizes = self._sizes(inputs) | dict(zip(graph.found, found, strict=True))
            return {name: fetched(monitor, name, sizes) for name in graph.outputs}, self._state_in(monitor)

        def fetched(monitor: Monitor, name: str, sizes: Sizes) -> Array:
            shape, dtype = graph.values[name].shape_at(sizes), graph.values[name].dtype
            data = monitor.fetch(self._outputs[name], math.prod(shape) * dtype.bytes)
            return np.frombuffer(bytearray(data), dtype.numpy).reshape(shape)

        graph = self._graph
        outputs, self._state = self._attempt(_RUN, inputs, work)
        return outputs

    def times(self, inputs: Sequence[Array], seconds: float) -> list[float]:
        """One run is enough where nothing is timed by a clock. Elsewhere the first only warms the caches."""

        def work(monitor: Monitor) -> list[float]:
            end, costs = time.monotonic() + seconds, [self._call(monitor)]
            while monitor.greeting.unit == "seconds" and (time.monotonic() < end or len(costs) < 3):
                if self._length:  # or a decoder's context would fill up
                    at, offset = self._length
                    monitor.fill(at + offset, 4, 0)
                costs.append(self._call(monitor))
            return costs[1:] or costs

        return self._attempt(_RUN, inputs, work)

    def _sizes(self, inputs: Sequence[Array]) -> dict[Symbol, int]:
        graph = self._graph
        return (
            given_sizes(graph, {n: x.shape for n, x in zip(graph.inputs, inputs, strict=True)}) if graph.given else {}
        )

    def _attempt(self, command: int, inputs: Sequence[Array], work: Callable[[Monitor], Result]) -> Result:
        if command == _RUN and (sizes := self._sizes(inputs)):
            inputs = [*inputs, np.array([sizes[symbol] for symbol in self._graph.given], np.int32)]

        def installed(monitor: Monitor) -> Result:
            monitor.ensure(self._image.address - monitor.greeting.arena_address, self._image.data)
            given = {at: bytes_of(array).tobytes() for at, array in zip(self._inputs, inputs, strict=False)}
            for at, data in (given | self._state).items():
                monitor.ensure(at, data)
            monitor.fill(0, 1, command)
            return work(monitor)

        try:
            return self._bench.connection.attempt(installed)
        except WorkerLost as lost:
            raise UserError(f"'{self._name}' did not run: {lost}") from lost

    def _call(self, monitor: Monitor) -> float:
        ran = self._bench.run(monitor, self._image, [0], range(0), self._dags)
        if ran.status:
            kind = IndexOutOfRange if ran.status == 1 else UserError
            raise kind(f"{RunError(self._name, ran.status)}; check its inputs")
        return ran.cost

    def _state_in(self, monitor: Monitor) -> dict[int, bytes]:
        return {at: monitor.fetch(at, size) for at, size in self._state_sizes.items()}


def _caller(bench: BoardBench, entry: Manifest, places: Sequence[int], folder: Path) -> Path:
    counts = [f"-D{side.upper()}={len(struct_members(entry, side))}" for side in ("inputs", "outputs")]
    Toolset(bench.target).compile(
        MONITOR / "library.c", folder / "caller.o", [*counts, f"-DPLACES={','.join(map(hex, places))}"]
    )
    return folder / "caller.o"


def _built(contents: Contents, tools: Toolset, folder: Path) -> Path:
    if not tools.target.source:
        return folder / str(build_library(contents, tools, _NAME, folder, static=True)["static_library"])
    manifest = write_source(contents, _NAME, folder)
    (folder / manifest["header"]).write_text(header_source(manifest, hosted=False), "utf-8")
    tools.compile(
        folder / manifest["library"], folder / "source.o", ["-fno-strict-aliasing", "-I", str(BOARDS / "bare")]
    )
    return folder / "source.o"
