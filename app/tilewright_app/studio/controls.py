"""The bar above a model: the machine and the budget, Tune, the latency, and Export."""

import os
from dataclasses import replace
from pathlib import Path

from PySide6.QtCore import QSignalBlocker, QSize, QTimer, Signal
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QProgressBar, QSpinBox, QToolBar, QWidget

from tilewright.api import device_list
from tilewright.api.precision import precision_name
from tilewright.api.session import precisions
from tilewright.errors import UserError
from tilewright.targets.profiles import load_target, target_names
from tilewright.targets.target import Target
from tilewright_app import verdicts
from tilewright_app.studio.preferences import Preferences
from tilewright_app.studio.surveying import Surveying
from tilewright_app.studio.theme import set_symbol
from tilewright_app.studio.tuning import Tuning
from tilewright_app.studio.widgets.controls import Choice, Line, button, label, plain_tip

WEEK = 7 * 24 * 3600


class Controls(QToolBar):
    export_asked = Signal()
    int8_asked = Signal()

    def __init__(self, tuning: Tuning, surveying: Surveying) -> None:
        super().__init__()
        self.setObjectName("controls")
        self.setContentsMargins(3, 3, 3, 0)
        self.tuning, self.surveying, self.document = tuning, surveying, tuning.document
        self.setIconSize(QSize(17, 17))
        self.target, self.device, self.precision = Choice(), Choice(), Choice()
        self.threads = QSpinBox(minimum=1, maximum=max(64, os.cpu_count() or 1))
        self.threads.setKeyboardTracking(False)
        self.seconds = QSpinBox(minimum=1, maximum=WEEK, suffix=" s", singleStep=10)
        usual = Preferences().text("seconds")
        self.seconds.setValue(min(WEEK, int(usual)) if usual.isdecimal() else 60)
        self.tune = button("Tune", self.toggle_tuning, "play", primary=True)
        self.stop = button("Stop", self._stop, "stop")
        self.export = button("Export…", self.export_asked.emit, "package-variant-closed")
        self.progress = QProgressBar(textVisible=False, maximum=1000)
        self.progress.setFixedWidth(96)
        self.activity, self.latency = Line(role="muted"), label(role="heading")
        self._settle = QTimer(self, singleShot=True, interval=400)
        self._edited: dict[str, Target] = {}
        """The latest edit of each profile, so that trying another target loses none."""
        self._arrange()
        self.target.activated.connect(lambda: self.use_target(self._targets[self.target.currentIndex()]))
        self.device.activated.connect(self._use_device)
        self.precision.activated.connect(self._use_precision)
        self.threads.valueChanged.connect(lambda: self._settle.start())
        self._settle.timeout.connect(self._use_threads)
        self.document.opening.connect(self.list_machines)
        self.document.figures_changed.connect(self._show_machine)
        for signal in (
            tuning.state_changed,
            tuning.advanced,
            surveying.changed,
            self.document.activity_changed,
            self.document.figures_changed,
        ):
            signal.connect(self._update)

    def _arrange(self) -> None:
        fields: dict[str, QWidget] = {
            "Target": self.target,
            "Device": self.device,
            "Precision": self.precision,
            "Threads": self.threads,
            "Budget": self.seconds,
        }
        self._places = {}
        self._withheld: set[QWidget] = set()
        for title, field in fields.items():
            field.setAccessibleName(title)
            self._places[field] = self.addWidget(label(f"  {title} ", "muted")), self.addWidget(field)
        self._offer(self.precision, False)
        self.precision.setToolTip("Narrower arithmetic is faster and less exact; the Check panel shows its error")
        self.threads.setMaximumWidth(self.fontMetrics().horizontalAdvance("000") + 32)
        self.target.setToolTip("The target: what the library is compiled for")
        self.seconds.setToolTip("The budget: how long a tuning lasts")
        self.seconds.setMaximumWidth(self.fontMetrics().horizontalAdvance("00000 s") + 26)
        self.tune.setMinimumWidth(self.fontMetrics().horizontalAdvance("Resume") + 50)
        self.tune.setToolTip("Search for faster schedules, or pause the search (F5)")
        self.addWidget(label(" "))
        self.addWidget(self.tune)
        self._stop_place, self._progress_place = self.addWidget(self.stop), self.addWidget(self.progress)
        self.activity.setContentsMargins(8, 0, 8, 0)
        self.latency.setContentsMargins(0, 0, 8, 0)
        for widget in (self.activity, self.latency, self.export):
            self.addWidget(widget)

    def _offer(self, field: QWidget, offered: bool) -> None:
        self._withheld = self._withheld - {field} if offered else self._withheld | {field}

    def _fit(self) -> None:
        """Where room is short, the titles go, and then the fields that a tuning has locked. Export always stays."""
        spare = [self._places[field][0] for field in (self.precision, self.seconds, self.device, self.target)]
        for field in (self.seconds, self.precision, self.threads, self.device) if self.tuning.running else ():
            spare += self._places[field]
        own = {place: field not in self._withheld for field, places in self._places.items() for place in places}
        shown = [place for place in self.actions() if own.get(place, place.isVisible())]
        widths = {place: _width_of(self.widgetForAction(place)) for place in shown}
        room = self.width() - self.fontMetrics().horizontalAdvance("000 s left · Searching")
        while spare and sum(widths.values()) > room:
            widths.pop(spare.pop(0), None)
        for place in own:
            place.setVisible(place in widths)

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._fit()
        super().resizeEvent(event)

    def toggle_tuning(self) -> None:
        if self.tuning.running:
            self.tuning.toggle_pause()
        else:
            self.start()

    def _stop(self) -> None:
        """Whichever the bar is telling of."""
        if self.tuning.running:
            self.tuning.stop()
        else:
            self.document.stop_work()

    def start(self, only: tuple[str, ...] = ()) -> None:
        if self._settle.isActive():
            self._use_threads()
        Preferences().set("seconds", str(self.seconds.value()))
        self.tuning.start(self.seconds.value(), only)

    def use_target(self, target: Target | str) -> None:
        if isinstance(target, str) and target not in target_names():
            Preferences().remember("profiles", target)
        now, machine = self.document.target, replace(self.document.machine, target=target)
        if isinstance(target, str) or now is None or target.name != now.name:
            machine = replace(machine, precision=None, threads=None)
        if now and target in target_names() and load_target(target).backend != now.backend:
            machine = replace(machine, device=None)
        self.document.open(machine=machine)

    def use_device(self, name: str, target: str) -> None:
        self.document.open(machine=device_list.moved_to(self.document.machine, name, target))

    def list_machines(self) -> None:
        machine = self.document.machine
        if isinstance(machine.target, Target):
            self._edited[machine.target.name] = machine.target
        offered: list[Target | str] = [*target_names(), *Preferences().texts("profiles"), *self._edited.values()]
        self._targets = list(dict.fromkeys([*offered, machine.target]))
        self.target.clear()
        self.target.addItems([Path(t).name if isinstance(t, str) else f"{t.name}, edited" for t in self._targets])
        self.target.setCurrentIndex(self._targets.index(machine.target))
        self.device.clear()
        devices = ["automatic", *device_list.names(), machine.device or "automatic"]
        self.device.addItems(list(dict.fromkeys(devices)))
        self.device.setCurrentText(machine.device or "automatic")
        self._fit()

    def _use_device(self, index: int) -> None:
        """A device that cannot run the target at hand brings its own."""
        name, now = self.device.currentText() if index else None, self.document.target
        try:
            usual = device_list.entry_for(name).target if name else "host"
            is_unfit = now and usual != "host" and (now.name == "host" or load_target(usual).backend != now.backend)
        except UserError as error:
            self.document.warned.emit(str(error))
            return
        if name and is_unfit:
            self.use_device(name, usual)
        else:
            self.document.change_machine(device=name)

    def _use_precision(self) -> None:
        """Int8 is not a way to run a float model, but another model."""
        if precision := self.precision.currentData():
            self.document.change_machine(precision=precision)
        else:
            self._show_machine()
            self.int8_asked.emit()

    def _use_threads(self) -> None:
        self._settle.stop()
        self.document.change_machine(threads=self.threads.value())

    def _show_machine(self) -> None:
        """What the engine made of the choices that were left to it."""
        figures, target, graph = self.document.figures, self.document.target, self.document.graph
        if figures is None or target is None or graph is None or self.tuning.running:
            return
        if not self._settle.isActive():
            with QSignalBlocker(self.threads):
                self.threads.setValue(figures.key.threads)
        self.device.setToolTip(plain_tip(figures.key.device))
        offered = (*precisions(target, graph), target.precision)
        titles = {precision_name(graph, precision): precision for precision in offered}
        titles |= {"int8…": ""} if "float32" in titles and "int8" not in titles else {}
        if [self.precision.itemText(n) for n in range(self.precision.count())] != list(titles):
            self.precision.clear()
            for title, precision in titles.items():
                self.precision.addItem(title, precision)
        self.precision.setCurrentIndex(self.precision.findData(target.precision))
        self._offer(self.precision, True)
        self._offer(self.threads, target.backend.in_process)

    def _update(self) -> None:
        tuning, figures = self.tuning, self.document.figures
        title, symbol = (
            ("Resume", "play") if tuning.paused else ("Pause", "pause") if tuning.running else ("Tune", "play")
        )
        if self.tune.text() != title:
            self.tune.setText(title)
            set_symbol(self.tune, symbol, "on_accent")
        self.tune.setEnabled(self.document.is_open and not tuning.stopping)
        self.export.setEnabled(self.document.is_open)
        self._stop_place.setVisible(tuning.running or bool(self.document.stoppable))
        for field in self._places:
            field.setEnabled(not tuning.running)
        latency = tuning.latencies[-1][1] if tuning.running and tuning.latencies else figures and figures.latency
        is_guess = not (figures and figures.measured)
        self.latency.setText(verdicts.per_run(latency, self.document.unit(), estimated=is_guess) if latency else "")
        tip = "Some kernels are only estimated; tuning times them" if is_guess else "The model's latency"
        self.latency.setToolTip(tip)
        if (overview := self.surveying.overview) and overview.basis == "library":
            self.latency.setText(verdicts.brief(overview))
            self.latency.setToolTip(plain_tip("\n".join(verdicts.speed(overview)[:2])))
        self._show_activity()
        self._fit()

    def _show_activity(self) -> None:
        tuning, latest = self.tuning, next(reversed(self.document.activities.values()), None)
        text, share = tuning.summary, None
        if tuning.running and (progress := tuning.progress):
            doing = "Stopping" if tuning.stopping else "Paused" if tuning.paused else progress.activity
            text, share = (
                f"{max(0, progress.budget - progress.elapsed):.0f} s left · {doing}",
                progress.elapsed / progress.budget,
            )
        elif tuning.running:
            text = "Starting the search…"
        elif latest:
            text, share = f"{latest.activity}…", latest.done / latest.total if latest.total else None
        self.activity.say(text)
        self._progress_place.setVisible(share is not None)
        self.progress.setValue(round(1000 * min(1, share or 0)))


def _width_of(tool: QWidget) -> int:
    """With the gap after it."""
    return min(max(tool.sizeHint().width(), tool.minimumWidth()), tool.maximumWidth()) + 3
