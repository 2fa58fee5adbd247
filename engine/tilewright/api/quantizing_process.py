"""Quantising in a process of its own, which holds up no window, can be ended at once, and keeps its calibration."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path

from tilewright.api.options import Machine, Recipe, Source
from tilewright.api.quantizing import Calibrated, Quantization, require_new_file
from tilewright.api.quantizing_weights import QuantizedWeights, write_in_blocks
from tilewright.api.session import Session
from tilewright.errors import UserError
from tilewright.planning.pipeline import Report
from tilewright.quantizing.samples import sample_files
from tilewright.workers.pool import NoWorkers

_POLL_SECONDS = 0.2
_LONGEST_SILENCE = 1800
Outcome = Quantization | QuantizedWeights


class QuantizingProcess:
    def __init__(self, session: Session, source: Source, machine: Machine) -> None:
        self._worker, self._model = session.workers.extra(), (session.db, source, machine)
        self.interrupt: Callable[[], None] = self._worker.interrupt
        """From any thread. The next call calibrates again."""

    def close(self) -> None:
        self._worker.close()

    def quantize(self, recipe: Recipe, output: Path | None, report: Report) -> Outcome:
        """It calibrates only if the samples, their files or the image settings have changed."""
        try:
            report(*_first_news(recipe))
            self._worker.call(_begin, *self._model, recipe, output, timeout=_LONGEST_SILENCE)
            while isinstance(news := self._worker.call(_news, timeout=_LONGEST_SILENCE), tuple):
                report(*news)
        except UserError:
            raise
        except BaseException:
            self.interrupt()
            raise
        return news


@dataclass
class _Work:
    """What the process holds between calls."""

    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    outcome: Future[Outcome] | None = None
    progress: tuple[str, int, int] = ("Reading the samples", 0, 0)
    session: Session | None = None
    calibrated: Calibrated | None = None
    basis: object = None

    def report(self, activity: str, done: int, total: int) -> None:
        self.progress = activity, done, total

    def run(
        self, db: Path | str | None, source: Source, machine: Machine, recipe: Recipe, output: Path | None
    ) -> Outcome:
        if recipe.weights:
            return write_in_blocks(source, output, recipe)
        if recipe.samples is None:
            raise UserError("quantising needs samples; give inputs like those that the model will meet")
        if output:
            require_new_file(output, source, recipe.samples)
        files = sample_files(recipe.samples, prefer_images=bool(recipe.images.stated))
        basis = recipe.images, files, list(map(_version, files))
        if self.calibrated is None or basis != self.basis:
            self.calibrated, self.basis = None, basis
            self.session = self.session or Session(db, create=False, workers=NoWorkers())
            self.calibrated = Calibrated(self.session, source, machine, recipe.samples, recipe.images, self.report)
        self.report("Choosing the layers", 0, 0)
        quantized = self.calibrated.choose(recipe.max_error, recipe.layers, self.report)
        if output:
            quantized.write(output)
        return quantized.result


_WORK = _Work()


def _begin(db: Path | str | None, source: Source, machine: Machine, recipe: Recipe, output: Path | None) -> None:
    _WORK.report(*_first_news(recipe))
    _WORK.outcome = _WORK.thread.submit(_WORK.run, db, source, machine, recipe, output)


def _first_news(recipe: Recipe) -> tuple[str, int, int]:
    return "Quantising the weights" if recipe.weights else "Reading the samples", 0, 0


def _news() -> Outcome | tuple[str, int, int]:
    assert _WORK.outcome is not None
    return _WORK.outcome.result() if wait([_WORK.outcome], _POLL_SECONDS).done else _WORK.progress


def _version(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return (facts := path.stat()).st_mtime_ns, facts.st_size
    return None
