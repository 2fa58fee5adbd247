"""The devices that kernels can be timed on: listing, adding and testing them."""

from dataclasses import dataclass

from PySide6.QtWidgets import QComboBox, QLineEdit

from tilewright.devices.catalogue import KINDS
from tilewright.engine import commands, events
from tilewright.engine.options import Machine
from tilewright.targets.profiles import target_names
from tilewright_app.studio.client import Client
from tilewright_app.studio.panels.panel import Panel
from tilewright_app.studio.preferences import Preferences
from tilewright_app.studio.widgets.code import CodeView
from tilewright_app.studio.widgets.controls import button, label, split
from tilewright_app.studio.widgets.table import Column, Table

TINTS = {"works": "good", "failed": "bad"}


@dataclass
class Entry:
    name: str
    description: str = "Added by you"
    unit: str | None = None
    state: str = "not tested"
    log: str = "Press Test to compile a small kernel for the target, and run it on this device."


class DevicesPanel(Panel):
    title = "Devices"

    def __init__(self, client: Client) -> None:
        super().__init__()
        self.client = client
        self.entries = {name: Entry(name) for name in Preferences().texts("devices")}
        columns: list[Column[Entry]] = [
            Column("Device", lambda e: e.name),
            Column("Description", lambda e: e.description),
            Column("Measures", lambda e: e.unit),
            Column("State", lambda e: e.state, tint=lambda e: TINTS.get(e.state, "muted")),
        ]
        self.table = Table(self.title, columns, lambda e: e.name, "No device was found. Add one by its name.")
        self.log = CodeView("Log", wrap=True)
        self.address = QLineEdit(placeholderText=f"A device: {', '.join(kind.usage for kind in KINDS.values())}")
        self.address.setAccessibleName("Device to add")
        self.address.returnPressed.connect(self._add)
        self.target = QComboBox()
        self.target.setAccessibleName("Target")
        self.target.addItems([*target_names(), *Preferences().texts("profiles")])
        self.test = button("Test", self._test, primary=True)
        others = (button("Add", self._add), button("Forget", self._forget), button("Look again", self._list))
        for widget in (self.address, *others, label("  Target"), self.target, self.test):
            self.tools.addWidget(widget)
        self.set_body(split((self.table, 1), (self.log, 1), vertical=True), self.table, {"devices": self.table})
        self.table.picked.connect(self._show)
        self.show_body()
        self._list()

    def _list(self) -> None:
        self.client.send(commands.ListDevices(), self, self._receive)

    def _add(self) -> None:
        if name := self.address.text().strip():
            Preferences().remember("devices", name)
            self.entries.setdefault(name, Entry(name))
            self.address.clear()
            self.table.choose(name)
            self._show()

    def _forget(self) -> None:
        for entry in self.table.chosen():
            Preferences().set("devices", [name for name in Preferences().texts("devices") if name != entry.name])
            del self.entries[entry.name]
        self._list()

    def _test(self) -> None:
        for entry in self.table.chosen():
            entry.state, entry.log = "testing…", ""
            self.client.send(commands.TryDevice(Machine(self.target.currentText(), entry.name)), self, self._receive)
        self._show()

    def _receive(self, event: events.Event) -> None:
        tried = event.command.machine.device if isinstance(event.command, commands.TryDevice) else None
        entry = self.entries.get(tried or "", Entry(""))
        match event:
            case events.DevicesListed(devices=devices):
                for device in devices:
                    entry = self.entries.setdefault(device.name, Entry(device.name))
                    entry.description, entry.unit = device.description, device.unit
            case events.DeviceTried(works=works, log=log):
                entry.state, entry.log = "works" if works else "failed", log
            case events.Failed(message=message):
                entry.state, entry.log = "failed", message
                self.notice.warn(message)
        self._show()

    def _show(self) -> None:
        self.table.set_rows(list(self.entries.values()))
        if not self.table.chosen():
            self.table.choose(next(iter(self.entries), None))
        self.log.set_code("\n".join(entry.log for entry in self.table.chosen()), "text")
