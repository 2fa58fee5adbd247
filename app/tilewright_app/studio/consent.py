"""Keeps a model closed until the user agrees to what its project, or an earlier session, would have it run."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from tilewright.api.options import Machine
from tilewright.api.projects.trust import Program, agree, programs, unagreed, without
from tilewright_app.studio.widgets.notice import Notice


class Consent:
    """It is asked whenever the model opens, since that runs the rule files as they are by then."""

    def __init__(self, notice: Notice, reopen: Callable[[Machine], object]) -> None:
        self._notice, self.reopen = notice, reopen
        self.project: Path | None = None
        self.named = Machine()
        """What came from a file. All else is the user's own choice."""
        self.declined: Callable[[list[Program]], None] = lambda _: None

    def allows(self, machine: Machine) -> bool:
        found = programs(machine)
        named = {program.text for program in programs(self.named)} if found else set()
        if asked := unagreed((program for program in found if program.text in named), self.project):
            who = self.project.name if self.project else "What was open last time has changed, and"
            listed = "".join(f"\n•  {program.text}" for program in asked)
            ways = {"Run": partial(self._agree, machine, asked), "Open without": partial(self._decline, machine, asked)}
            self._notice.warn(f"{who} would run this, with all your rights. Agree only if you trust it.{listed}", ways)
            return False
        agree(found, self.project)
        if self.project is None:
            self.named = Machine()
        return True

    def _agree(self, machine: Machine, asked: list[Program]) -> None:
        agree(asked, self.project)
        if unagreed(asked, self.project):  # The data folder is read-only, so it holds for this window.
            self.named = Machine()
        self.reopen(machine)

    def _decline(self, machine: Machine, asked: list[Program]) -> None:
        self.declined(asked)
        self.reopen(without(machine, asked))
