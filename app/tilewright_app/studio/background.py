"""Work that is too slow for the event loop, and is not the engine's: layouts, menus and pages of records."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from PySide6.QtCore import QObject, Qt, Signal
from shiboken6 import isValid

from tilewright.errors import UserError

Result = TypeVar("Result")


class Background(QObject):
    """One thread. A newer request of the same owner and topic supersedes an older one."""

    failed = Signal(str)
    _finished = Signal(object, object, object)

    def __init__(self, parent: QObject) -> None:
        super().__init__(parent)
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="studio")
        self._latest: dict[tuple[QObject, Hashable], Future[Any]] = {}
        self._closed = False
        self._finished.connect(self._deliver, Qt.ConnectionType.QueuedConnection)

    @property
    def idle(self) -> bool:
        return not self._latest

    def run(self, owner: QObject, topic: Hashable, work: Callable[[], Result], done: Callable[[Result], None]) -> None:
        """Calls `done` on the event loop with the result of `work`, unless `owner` is gone by then."""
        if self._closed:
            return
        key = (owner, topic)
        if stale := self._latest.get(key):
            stale.cancel()
        self._latest[key] = self._executor.submit(work)
        self._latest[key].add_done_callback(lambda future: self._finished.emit(key, future, done))

    def close(self) -> None:
        self._closed = True
        self._latest.clear()
        self._executor.shutdown(cancel_futures=True)

    def _deliver(self, key: tuple[QObject, Hashable], future: Future[Any], done: Callable[[Any], None]) -> None:
        if self._latest.get(key) is not future:
            return
        del self._latest[key]
        if isinstance(error := future.exception(), UserError):
            self.failed.emit(str(error))
        elif isValid(key[0]):
            done(future.result())
