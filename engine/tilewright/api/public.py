"""The public Python interface: load, tune, run and export a model, and schedule its kernels by hand."""

import math
import warnings
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from tilewright.api.against import Likeness, check_against
from tilewright.api.arrays import inputs_for
from tilewright.api.comparison import Comparison
from tilewright.api.examples import model_path
from tilewright.api.expression import graph_of
from tilewright.api.history import NOW
from tilewright.api.history_comparison import Differences, compare
from tilewright.api.history_entries import Entry
from tilewright.api.legend import explained, legend_of
from tilewright.api.model import OpenModel, export_models, go_back
from tilewright.api.options import Machine, Source
from tilewright.api.overview import Overview, survey
from tilewright.api.precision import refuse_idle_precision
from tilewright.api.profile import Profile, profile
from tilewright.api.running import Runner
from tilewright.api.search import Search
from tilewright.api.session import Session
from tilewright.api.sources import file_of, further_graphs, read_graph
from tilewright.devices.boards.library import BoardRunner
from tilewright.errors import UserError
from tilewright.graph import Graph
from tilewright.graph import Kernel as Call
from tilewright.importers.load import signatures_of
from tilewright.quantizing.images import ImageSettings
from tilewright.quantizing.samples import GivenSamples
from tilewright.records.entries import OK
from tilewright.schedule import Schedule, State, state_text
from tilewright.tensor import Array, Tensor, bounds_of
from tilewright.tuning.events import Notice
from tilewright.tuning.hand_edits import measure

if TYPE_CHECKING:
    import torch

Described = dict[str, tuple[tuple[Any, ...], np.dtype[Any]]]


def load(
    path: "Path | str | torch.nn.Module | torch.export.ExportedProgram",
    example_inputs: Any = None,
    *,
    dynamic_shapes: Any = None,
    shapes: Mapping[str, Sequence[int | range]] | None = None,
    cut_inputs: Sequence[str] = (),
    cut_outputs: Sequence[str] = (),
    target: Path | str = "host",
    device: str | None = None,
    threads: int | None = None,
    precision: str | None = None,
    db: Path | str | None = None,
    signature: str | None = None,
    typical: Mapping[str, Sequence[int]] | None = None,
    max_size: int | Mapping[str, int] | None = None,
    context: int | None = None,
    state: Mapping[str, str] | None = None,
) -> "Model":
    """An ONNX, TFLite or .pt2 file, a PyTorch module with example inputs, or an ExportedProgram.

    The options are those of the command line, and a `range` in `shapes` is a range of sizes. `dynamic_shapes` is
    `torch.export.export`'s.
    """
    fixed = {name: tuple(shape) for name, shape in (shapes or {}).items()}
    bounds = dict(max_size) if isinstance(max_size, Mapping) else {} if max_size is None else {"": max_size}
    for bound in (bound for bound in bounds.values() if not isinstance(bound, Integral) or bound < 1):
        raise UserError(f"max_size takes whole numbers above 0, not {bound!r}")
    usual = {name: tuple(shape) for name, shape in (typical or {}).items()}
    if context is not None and (not isinstance(context, Integral) or context < 1):
        raise UserError(f"context takes a whole number above 0, not {context!r}")
    if state is not None and not isinstance(state, Mapping):
        raise UserError(f"state takes the name of an input for each of some outputs, as {{'hn': 'h'}}, not {state!r}")
    with ExitStack() as files:
        file = files.enter_context(file_of(path, example_inputs, dynamic_shapes, fixed))
        source = Source(file, fixed, tuple(cut_inputs), tuple(cut_outputs), signature=signature)
        source = replace(source, typical=usual, max_sizes={node: int(bound) for node, bound in bounds.items()})
        source = replace(source, positions=context and int(context), states=dict(state or {}))
        model = Model(read_graph(source), Machine(str(target), device, threads, precision), db, source)
        model._files.push(files.pop_all())
    return model


def from_tensors(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    *,
    constants: Mapping[Tensor, Array] | None = None,
    name: str = "expression",
    target: Path | str = "host",
    device: str | None = None,
    threads: int | None = None,
    precision: str | None = None,
    db: Path | str | None = None,
) -> "Model":
    """A model that computes `outputs` from placeholders. Those in `constants` are fixed, and may be repacked."""
    return Model(graph_of(inputs, outputs, constants or {}, name), Machine(str(target), device, threads, precision), db)


class Model(AbstractContextManager["Model"]):
    """Made by `load` or `from_tensors`. It holds worker processes until it is closed or collected."""

    settled = False
    """Whether the last `tune` ended early, since no kernel had more to gain."""

    def __init__(self, graph: Graph, machine: Machine, db: Path | str | None, source: Source | None = None) -> None:
        refuse_idle_precision([graph], machine.precision)
        self._session = Session(db)
        self._loaded: list[Runner | BoardRunner] = []
        self._files = ExitStack()
        self._close = weakref.finalize(self, _release, self._session, self._loaded, self._files)
        self._model = OpenModel(graph, self._session.context(machine, graph.name), machine, source)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    @property
    def inputs(self) -> Described:
        """Each input's shape and type, by name and in order. A dimension that varies is the range of its sizes."""
        return self._described(self._model.graph.inputs)

    @property
    def outputs(self) -> Described:
        return self._described(self._model.graph.outputs)

    @property
    def signatures(self) -> list[str]:
        """The keys that `load` takes for this file."""
        source = self._model.source
        return list(filter(None, signatures_of(source.path))) if source else []

    @property
    def kernels(self) -> list["Kernel"]:
        """In the order in which they run. Tuning may choose other layouts, and so other kernels."""
        kernels = self._open().planner.schedule().kernels.kernels
        return [Kernel(self, kernel) for kernel in kernels]

    def tune(self, budget: float, *, schedule_rules: Mapping[str, str | None] | None = None) -> float:
        """Searches for up to `budget` seconds, and returns the cost of one inference in the device's unit."""
        model, budget = self._open(), _seconds(budget)
        _unload(self._loaded)
        search = Search([model, *self._further], budget, schedule_rules or {})
        with closing(search.events()) as events:
            for event in events:
                if isinstance(event, Notice):
                    warnings.warn(event.message, stacklevel=2)
        self.settled = search.is_settled
        return model.figures(model.planner.schedule()).latency

    def run(self, /, *positional: ArrayLike, **named: ArrayLike) -> dict[str, Array]:
        """The outputs by name, from the library that `export` would write."""
        model = self._open()
        arrays = _arrays(model.graph, {f"arr_{position}": array for position, array in enumerate(positional)} | named)
        return self._runner().run(arrays)

    def seed(self, seed: int) -> None:
        """Starts the model's random numbers again from this seed, if it draws any. `reset` sets it to 0."""
        self._runner().seed(seed)

    def _runner(self) -> Runner | BoardRunner:
        if not self._loaded:
            self._loaded.append(self._open().runner())
        return self._loaded[0]

    def check(self, inputs: Mapping[str, ArrayLike] | None = None, *, tolerance: float | None = None) -> Comparison:
        """Compares the compiled model with ONNX Runtime or LiteRT, as `tilewright check` does."""
        model = self._open()
        if model.source is None:
            raise UserError(f"'{model.graph.name}' came from no file, so no other runtime can run it")
        if tolerance is not None and not tolerance >= 0:
            raise UserError(f"the tolerance is a share of an output's largest value, from 0 up, not {tolerance}")
        return model.checker(None if inputs is None else _arrays(model.graph, inputs), tolerance)()

    def check_against(
        self, other: Path | str, samples: GivenSamples, *, tolerance: float | None = None, **images: Any
    ) -> Likeness:
        """Compares it with another model over samples. `images` are resize, channels, normalize, mean and std."""
        model = self._open()
        if model.source is None:
            raise UserError(f"'{model.graph.name}' came from no file, so it has no inputs that samples could name")
        if tolerance is not None and not tolerance >= 0:
            raise UserError(f"the tolerance is the error that is allowed, from 0 up, not {tolerance}")
        _unload(self._loaded if model.runs_on_a_board else [])
        reference, settings = Source(model_path(other)), ImageSettings(**images)
        return check_against(self._session, model.source, model.machine, reference, samples, settings, tolerance)

    def overview(self, inputs: Mapping[str, ArrayLike] | None = None, *, budget: float = 1.0) -> Overview:
        """Latency beside ONNX Runtime or LiteRT, agreement, size and memory, as `tilewright overview` gives them."""
        model = self._open()
        arrays = None if inputs is None else _arrays(model.graph, inputs)
        *_, fullest = survey(model, self._session.workers, _seconds(budget), arrays)
        return fullest

    def profile(self, inputs: Mapping[str, ArrayLike] | None = None, *, budget: float = 1.0) -> Profile:
        """Times every kernel inside the whole model and gives advice, as `tilewright profile` does."""
        model = self._open()
        arrays = None if inputs is None else _arrays(model.graph, inputs)
        return profile(model, self._session.workers, _seconds(budget), arrays)

    def reset(self) -> None:
        """Puts a stateful model back as it was before its first `run`."""
        for runner in self._loaded:
            runner.reset()

    def rewind(self, length: int) -> None:
        """Has a decoder keep only its first `length` positions."""
        self._runner().rewind(length)

    def pin(self, buffer: str, pool: str | None) -> None:
        """Keeps a buffer in a pool from now on, or all of the "inputs" or the "outputs". None unpins."""
        model = self._open()
        if pool is not None and buffer in model.plan(pins={buffer: pool}).memory.unused_pins:
            raise UserError(f"there is no buffer '{buffer}' to pin; tilewright plan lists a model's buffers")
        model.pin_buffer(buffer, pool)
        _unload(self._loaded)

    def export(self, folder: Path | str, name: str | None = None, *, package: str | None = None) -> dict[str, Any]:
        """Writes a standalone library, and returns its manifest. `package` is as on the command line."""
        return export_models([self._open(), *self._further], Path(folder), name, package=package)

    def history(self) -> list[Entry]:
        """Its runs and exports on every device, oldest first."""
        return self._open().history.entries()

    def compare(self, first: int, second: int = NOW) -> Differences:
        """Two entries of the history, by number. 0 is the plan that an export would have now."""
        history = self._open().history
        return compare(history, history.entry(first), history.entry(second))

    def go_back(self, number: int | None) -> None:
        """Has `run` and `export` use the plan of that entry, until the next tuning. None ends that."""
        models = [self._open(), *self._further]
        _unload(self._loaded)
        if number is None:
            for model in models:
                model.leave_history()
            return
        entry = models[0].history.entry(number)
        if replace(entry.key, device="") != replace(models[0].key, device=""):
            options = f"target={entry.target!r}, threads={entry.threads}, precision={entry.precision!r}"
            raise UserError(f"{entry.title} is for another machine; load the model with {options}")
        go_back(models, entry)

    @cached_property
    def _further(self) -> list[OpenModel]:
        """The file's other signatures, which are tuned and exported with this one."""
        model = self._model
        found = further_graphs(model.source, warnings.warn) if model.source else ()
        return [OpenModel(graph, model.context, model.machine, source) for source, graph in found]

    def _open(self) -> OpenModel:
        if not self._close.alive:
            raise UserError(f"the model '{self._model.graph.name}' is closed; load it again")
        return self._model

    def _described(self, names: Sequence[str]) -> Described:
        values = self._model.graph.values
        return {name: (tuple(map(_extent, values[name].shape)), values[name].dtype.numpy) for name in names}


class Kernel:
    """One call of generated code, which computes the model's `nodes`."""

    def __init__(self, owner: Model, kernel: Call) -> None:
        self.name, self.nodes = kernel.name, kernel.nodes
        self._owner, self._kernel, self._workload = owner, kernel, kernel.workload

    def __repr__(self) -> str:
        return f"<Kernel {self.name!r} {self._workload.hash[:8]}>"

    @property
    def schedule(self) -> Schedule:
        """The one that an export would use."""
        pick = self._owner._open().planner.schedule().picks.get(self._workload)
        if pick is None:
            raise UserError(f"tuning has replaced the kernel '{self.name}'; take it from `model.kernels` again")
        return pick.schedule

    def state(self, schedule: Schedule | None = None) -> State:
        """The loop state after a schedule, or before any step."""
        return (schedule or Schedule()).state(self._workload)

    def loops(self, schedule: Schedule | None = None, *, explain: bool = False) -> str:
        """The same as text, with the names that steps use. `explain` adds what each loop and stage is in the model."""
        if explain:
            return explained(legend_of(self._owner._model.graph, self._kernel, schedule or Schedule()))
        return state_text(self.state(schedule))

    def measure(self, schedule: Schedule) -> float:
        """Compiles, checks, times and records the schedule. Returns its cost in the device's unit."""
        model = self._owner._open()
        trial = measure(model.context, model.graph, self._workload, schedule).trial
        if trial.status != OK or trial.seconds is None:
            raise UserError(f"the schedule of '{self.name}' failed ({trial.status}): {trial.error}")
        return trial.seconds

    def pin(self, schedule: Schedule | None) -> None:
        """Has `run` and `export` use the schedule whatever the search finds. None unpins."""
        self._owner._open().pin(self._workload, schedule)
        _unload(self._owner._loaded)


def _extent(size: int) -> int | range:
    least, most = bounds_of(size)
    return size if least == most else range(max(least, 0), most + 1)


def _seconds(budget: float) -> float:
    if not 0 < budget < math.inf:
        raise UserError(f"the budget is a number of seconds above 0, not {budget}")
    return budget


def _arrays(graph: Graph, given: Mapping[str, ArrayLike]) -> list[Array]:
    return inputs_for(graph, {name: np.asarray(array) for name, array in given.items()})


def _unload(runners: list[Runner | BoardRunner]) -> None:
    while runners:
        runners.pop().close()


def _release(session: Session, runners: list[Runner | BoardRunner], files: ExitStack) -> None:
    with files:
        _unload(runners)
        session.close()
