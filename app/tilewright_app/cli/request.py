"""From the shared options to open models."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilewright.api.arrays import InputFile
from tilewright.api.comparison import random_inputs
from tilewright.api.examples import model_path
from tilewright.api.model import OpenModel, open_models
from tilewright.api.options import Source
from tilewright.api.proposals import USUAL_BOUND, needs_bound
from tilewright.api.session import Session
from tilewright.api.settings import functions_of, machine_of
from tilewright.api.sources import further_sources
from tilewright.errors import UserError
from tilewright.tensor.dtype import Array
from tilewright_app.cli.output import note, warn
from tilewright_app.cli.progress import ProgressBar


class Request:
    def __init__(self, **settings: Any) -> None:
        self._settings, self.machine = settings, machine_of(settings)
        self.db: Path | None = settings["db"]

    def source(self, model: str) -> Source:
        """One signature of the model, at the one shape that was given for each input."""
        for name, listed in self._settings["shapes"].items():
            if len(listed) > 1:
                raise UserError(f"only tune and export take several shapes; write one, as in --shape {name}=1x128")
        if len(self._settings["signatures"]) > 1:
            raise UserError("only tune and export take several signatures; give --signature once")
        return functions_of([(model_path(model), {})], self._settings, None)[0][0]

    def one(self, model: str) -> Source:
        """The same, for a command that would otherwise pass over a file's further signatures in silence."""
        source = self.source(model)
        if keys := [repr(further.signature) for further in further_sources(source)]:
            note(f"This is the first signature of {source.path.name}; --signature takes {', '.join(keys)}.")
        return source

    def functions(self, models: Sequence[str]) -> list[Source]:
        """What a library of these models holds: each signature at each of its shapes."""
        found = functions_of([(model_path(model), {}) for model in models], self._settings, warn)
        return [source for own in found for source in own]

    @contextmanager
    def opened(
        self,
        *sources: Source,
        tuning: bool = False,
        samples: Mapping[str, Array] | None = None,
        emulating: bool = False,
    ) -> Iterator[tuple[list[OpenModel], ProgressBar]]:
        """Only a tuning makes the database."""
        with Session(self.db, create=tuning) as session, ProgressBar() as progress:
            machine = self.machine
            yield open_models(session, sources, machine, tuning=tuning, samples=samples, emulating=emulating), progress

    @contextmanager
    def fed(
        self, model: str, inputs: Path | None, *, emulating: bool = False
    ) -> Iterator[tuple[OpenModel, list[Array], ProgressBar]]:
        """The model with its inputs: those of a file, which give any shapes and bounds, or else random ones."""
        source, file = self.one(model), InputFile(inputs) if inputs else None
        source, samples = (file.shaping(source), file.samples(source)) if file else (source, None)
        with ExitStack() as stack:
            try:
                (opened,), progress = stack.enter_context(self.opened(source, samples=samples, emulating=emulating))
            except UserError as error:
                if file or not needs_bound(error):
                    raise
                bounded = replace(source, max_sizes={"": USUAL_BOUND, **source.max_sizes})
                (opened,), progress = stack.enter_context(self.opened(bounded, emulating=emulating))
                note(f"A size depends on the data, and has no bound. This is with --max-size {USUAL_BOUND}.")
            yield opened, file.inputs_for(opened.graph) if file else random_inputs(opened.graph), progress
