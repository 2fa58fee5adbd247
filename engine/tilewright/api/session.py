"""What all of a program's models share: the worker processes, the database, and a context for each machine."""

import threading
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from tilewright.api.options import Machine
from tilewright.api.precision import HOW_TO_QUANTIZE
from tilewright.devices.catalogue import remote_cores
from tilewright.devices.gpu.driver import NAMES
from tilewright.devices.gpu.local import fitted_target
from tilewright.errors import UserError
from tilewright.graph import Graph
from tilewright.graph.operators.packed import INT8, can_round_rows
from tilewright.intrinsics import intrinsics_of
from tilewright.planning.context import Context, home_identity
from tilewright.records.database import Records
from tilewright.rules.custom import load_rules
from tilewright.targets import Target, load_target
from tilewright.variants.packed import rounds_rows
from tilewright.workers.pool import Workers

MOST_THREADS = 1024
_USUAL_CORES = 4
"""Of a computer that is known only by its target. On one that has fewer, a library starts fewer threads."""


class Session(AbstractContextManager["Session"]):
    """The database is opened when it is first needed. Any thread may use a session."""

    def __init__(
        self,
        db: Path | str | None = None,
        *,
        create: bool = True,
        yielding: bool = False,
        workers: Workers | None = None,
    ) -> None:
        self.workers = workers or Workers(yielding=yielding)
        self.db, self._create = db, create
        self._records: Records | None = None
        self._contexts: dict[tuple[Target, int, str | None, str | None], Context] = {}
        self._lock = threading.RLock()

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.workers.close()
        for context in self._contexts.values():
            context.close()
        if self._records:
            self._records.close()

    @property
    def records(self) -> Records:
        with self._lock:
            self._records = self._records or Records(self.db, create=self._create)
            return self._records

    def context(
        self, machine: Machine, model: str | None = None, *, recalling: bool = False, afresh: bool = False
    ) -> Context:
        """Unless the machine says, it has the threads that `model` was last tuned with, or the target's cores.

        `afresh` puts the cores first. Where they are unknown, it has the threads that the target was last tuned with.
        """
        for path in machine.rule_files:
            load_rules(path)
        target = target_of(machine)
        last = self.records.last_run(target.isa, target.precision, model, home := home_identity(target))
        recalled = not machine.device and (recalling or not home)
        # A colleague's threads are of use only with the colleague's records.
        foreign = last and last.imported and last.key.device != home and not (recalled or machine.device)
        earlier = last.key.threads if last and not foreign else None
        threads = machine.threads
        if threads is None:
            followed = earlier if last and last.model == model and not afresh else None
            threads = followed or self._known_cores(target, machine.device) or earlier or _USUAL_CORES
        require_threads(target, threads)
        with self._lock:
            key = (target, threads, machine.device, (last.key.device if last else home) if recalled else None)
            if key not in self._contexts:
                self._contexts[key] = Context(
                    self.workers, self.records, target, threads, machine.device, recalling=recalling, model=model
                )
            return self._contexts[key]

    def _known_cores(self, target: Target, device: str | None) -> int | None:
        if not target.backend.in_process:
            return 1
        is_this_computer = target.isa == load_target("host").isa
        return remote_cores(device) or target.cores or (len(self.workers.cores) if is_this_computer else None)


def target_of(machine: Machine) -> Target:
    load = fitted_target if machine.target in NAMES else load_target
    target = machine.target if isinstance(machine.target, Target) else load(machine.target)
    precision = machine.precision or target.precision
    if precision not in (offered := precisions(target)):
        if precision == INT8:
            raise UserError(f"on target '{target.name}', int8 comes from the model's file; {HOW_TO_QUANTIZE}")
        raise UserError(f"target '{target.name}' has no instructions for {precision}; use {' or '.join(offered)}")
    return replace(target, precision=precision)


def require_threads(target: Target, threads: int) -> None:
    if not 1 <= threads <= (most := MOST_THREADS if target.backend.in_process else 1):
        raise UserError(f"target '{target.name}' cannot use {threads} threads; give from 1 to {most}")


def precisions(target: Target, graph: Graph | None = None) -> list[str]:
    """Given a model, int8 is among them only if it would change that."""
    names = ["float32", *(x.precision for x in intrinsics_of(target) if x.precision)]
    if rounds_rows(target) and (graph is None or any(can_round_rows(node.dag) for node in graph.nodes)):
        names.append(INT8)
    return list(dict.fromkeys(names))
