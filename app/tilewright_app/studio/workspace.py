"""The page of one model: its controls, its panels, and what it says when something goes wrong."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from PySide6.QtCore import QPoint, Qt, QTimer, Signal
from PySide6.QtGui import QGuiApplication, QHideEvent, QShowEvent
from PySide6.QtWidgets import QMenu, QStackedWidget, QWidget

from tilewright.api.advice import Finding
from tilewright.api.options import Machine
from tilewright.api.proposals import needs_bound
from tilewright.api.samples import are_samples
from tilewright.api.sources import given_inputs
from tilewright.errors import UnsupportedModel, UserError
from tilewright.importers.shapes import DeclaredInput, MissingShapes, NeedsContext
from tilewright.memory.plan import DoesNotFit
from tilewright.service import commands, events
from tilewright_app.studio.consent import Consent
from tilewright_app.studio.controls import Controls
from tilewright_app.studio.dialogs.export import ExportDialog
from tilewright_app.studio.dialogs.files import ask_to_open
from tilewright_app.studio.dialogs.limits import LimitsDialog
from tilewright_app.studio.dialogs.profile import ProfileDialog
from tilewright_app.studio.dialogs.shapes import ShapesDialog
from tilewright_app.studio.dialogs.source import CutDialog, RuleDialog
from tilewright_app.studio.dialogs.state import StateDialog
from tilewright_app.studio.docks import Docks
from tilewright_app.studio.document import Document
from tilewright_app.studio.editing import Editing
from tilewright_app.studio.file_page import FilePage
from tilewright_app.studio.inspecting import Inspecting
from tilewright_app.studio.listing import Listing
from tilewright_app.studio.names import with_brief_names
from tilewright_app.studio.panels.check import CheckPanel
from tilewright_app.studio.panels.code import CodePanel
from tilewright_app.studio.panels.compute_dag import ComputeDagPanel
from tilewright_app.studio.panels.history import HistoryPanel, ReturnBar
from tilewright_app.studio.panels.inspector import InspectorPanel
from tilewright_app.studio.panels.kernels import KernelsPanel
from tilewright_app.studio.panels.library import LibraryPanel
from tilewright_app.studio.panels.loop_nest import LoopNestPanel
from tilewright_app.studio.panels.memory import MemoryPanel
from tilewright_app.studio.panels.model_graph import ModelGraphPanel
from tilewright_app.studio.panels.overview import OverviewPanel
from tilewright_app.studio.panels.profile import ProfilePanel
from tilewright_app.studio.panels.quantize import QuantizePanel
from tilewright_app.studio.panels.records import RecordsPanel
from tilewright_app.studio.panels.roofline import RooflinePanel
from tilewright_app.studio.panels.search import SearchPanel
from tilewright_app.studio.panels.tradeoff import TradeoffPanel
from tilewright_app.studio.quantizing import Quantizing
from tilewright_app.studio.surveying import Surveying
from tilewright_app.studio.tuning import Tuning
from tilewright_app.studio.views import VIEWS
from tilewright_app.studio.widgets.controls import action, column, label
from tilewright_app.studio.widgets.notice import Notice
from tilewright_app.studio.widgets.plot import Plot


class Workspace(QWidget):
    open_asked = Signal()
    save_asked = Signal()
    devices_asked = Signal()
    exported = Signal(object)

    def __init__(self, parent: QWidget | None, document: Document, others: Callable[[], Sequence[Document]]) -> None:
        # Qt styles every widget anew whenever an ancestor gets a parent, so the containers are given theirs first.
        super().__init__(parent)
        self._pages = QStackedWidget(self)
        self.document, self._others = document, others
        document.setParent(self)
        self.tuning, self.editing = Tuning(document), Editing(document)
        self.surveying = Surveying(self.tuning)
        self.controls, self.notice = Controls(self.tuning, self.surveying), Notice()
        self.overview, self.profile = OverviewPanel(self.surveying), ProfilePanel(self.surveying)
        self.inspecting = Inspecting(document)
        self.graph, self.kernels = ModelGraphPanel(self.inspecting), KernelsPanel(document)
        self.inspector = InspectorPanel(self.inspecting)
        self.file_page: FilePage | None = None
        self.consent = Consent(self.notice, lambda machine: document.open(machine=machine))
        document.may_run = self._may_run
        listing = Listing(self.editing)
        self.loops, self.dag, self.code = LoopNestPanel(listing), ComputeDagPanel(self.editing), CodePanel(listing)
        self.memory, self.search = MemoryPanel(document), SearchPanel(self.surveying, self.editing)
        self.roofline, self.check = RooflinePanel(document), CheckPanel(document)
        self.records, self.tradeoff = RecordsPanel(document.client, self.editing), TradeoffPanel(document)
        self.library, self.history = LibraryPanel(document), HistoryPanel(self.tuning)
        self.quantizing = Quantizing(document)
        self.quantize = QuantizePanel(self.quantizing)
        self.returned = ReturnBar(document)
        self.panels = [
            self.overview,
            self.profile,
            self.graph,
            self.kernels,
            self.loops,
            self.dag,
            self.code,
            self.memory,
            self.tradeoff,
            self.search,
            self.roofline,
            self.records,
            self.check,
            self.quantize,
            self.inspector,
            self.history,
            self.library,
        ]
        self.panels.sort(key=lambda panel: list(VIEWS).index(panel.title))
        self.docks = Docks(self._pages, self.panels)
        self._closed_page = label(f"{document.source.path.name} is not open.", "muted")
        self._closed_page.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self._pages.addWidget(self.docks)
        self._pages.addWidget(self._closed_page)
        self.setLayout(column(self.controls, self.returned, self.notice, self._pages, spacing=0))
        self._add_actions()
        self._connect()

    def _add_actions(self) -> None:
        self.tune = action(self, "Tune, or pause", self.controls.tune.click, "play", "F5")
        self.stop = action(self, "Stop", self.controls.stop.click, "stop", "Shift+F5")
        self.export = action(self, "Export a library…", self.controls.export.click, "package-variant-closed", "Ctrl+E")
        self.find_node = action(self, "Find a node", self._find, "magnify", "Ctrl+F")
        self.reload = action(self, "Read the file again", self.document.open, "refresh", "Ctrl+R")
        self.views = [
            action(self, title, partial(self.docks.bring_forward, title, focus=True), keys=VIEWS[title].keys)
            for title in self.docks.docks
        ]
        self.addActions(self.loops.commands)

    def _connect(self) -> None:
        document = self.document
        document.failed.connect(self._failed)
        document.target_changed.connect(self._prepare_a_plot)
        document.warned.connect(self.notice.tell)
        document.opening.connect(self._opening)
        document.memory_changed.connect(self._check_fit)
        document.client.records_imported.connect(self._records_imported)
        self.controls.export_asked.connect(self.ask_to_export)
        self.controls.int8_asked.connect(self.show_quantize)
        for panel in (self.memory, self.tradeoff):
            panel.watch(self._refresh_memory, document.figures_changed)
        self.history.folder_asked.connect(self.library.open_folder)
        self.history.folder_asked.connect(lambda: self.docks.bring_forward(self.library.title))
        self.memory.pools_asked.connect(self.edit_profile)
        self.inspecting.changed.connect(self._show_file)
        self.inspecting.was_cut.connect(self._tell_of_cut)
        self.graph.picked.connect(self._introduce_inspector, Qt.ConnectionType.SingleShotConnection)
        self.loops.rule_asked.connect(self.ask_for_rule)
        self.dag.menu_asked.connect(self.loops.offer_steps)
        self.overview.step_asked.connect(self._take_step)
        self.overview.limits_asked.connect(self.ask_for_limits)
        self.tradeoff.limits_asked.connect(self.ask_for_limits)
        self.tradeoff.memory_asked.connect(partial(self.docks.bring_forward, self.memory.title, focus=True))
        self.exported.connect(lambda: self.surveying.note_export())
        self.profile.action_asked.connect(self._act_on)
        self.tuning.started.connect(partial(self.docks.bring_forward, self.search.title))
        self.tuning.state_changed.connect(self._return_to_the_overview)
        self.tuning.started.connect(self.notice.hide)
        for source in (self.graph, self.kernels):
            source.menu_asked.connect(self._offer_kernel_menu)
            source.loops_asked.connect(partial(self.docks.bring_forward, self.loops.title, focus=True))

    def showEvent(self, event: QShowEvent) -> None:
        self.surveying.set_in_front(True)

    def hideEvent(self, event: QHideEvent) -> None:
        self.surveying.set_in_front(False)

    def fill_model_menu(self, menu: QMenu) -> None:
        menu.addActions([self.tune, self.stop, self.export, action(menu, "Quantise to int8…", self.show_quantize)])
        menu.addSeparator()
        menu.addAction(action(menu, "Input shapes…", self._ask_for_shapes))
        menu.addAction(action(menu, "Context and state…", self.ask_what_to_keep))
        menu.addAction(action(menu, "Cut the graph…", self.ask_where_to_cut))
        menu.addAction(self.reload)
        menu.addSeparator()
        menu.addAction(action(menu, "Edit the target profile…", self.edit_profile))
        menu.addAction(
            action(menu, "Load custom rules…", partial(ask_to_open, self, "Rules", "Python (*.py)", self.load_rules))
        )

    def fill_kernel_menu(self, menu: QMenu) -> None:
        if (kernel := self.document.kernel) is None:
            menu.addAction("Select a kernel first").setEnabled(False)
            return
        menu.addAction(action(menu, "Show its loops", partial(self.docks.bring_forward, self.loops.title, focus=True)))
        menu.addAction(action(menu, "Inspect it", partial(self.docks.bring_forward, self.inspector.title, focus=True)))
        menu.addAction(action(menu, "Tune only this kernel", partial(self.controls.start, (kernel.workload.hash,))))
        menu.addAction(action(menu, "Set a schedule rule…", self.ask_for_rule))
        nodes = self.document.graph.nodes if self.document.graph else ()
        outputs = next((node.outputs for node in nodes if node.name == self.document.selection.node), ())
        menu.addAction(action(menu, "End the model at this node…", partial(self.ask_where_to_cut, outputs)))
        if layer := self.document.layer:
            menu.addSeparator()
            self.quantize.add_types(menu, layer)

    def show_quantize(self) -> None:
        self.docks.bring_forward(self.quantize.title, focus=True)

    def take_data(self, path: Path) -> None:
        """Samples, or else the inputs of one call for a check."""

        def take(is_samples: bool) -> None:
            self.docks.bring_forward((self.quantize if is_samples else self.check).title)
            (self.quantizing.use_samples if is_samples else self.check.check)(path)

        if self.quantize.is_shown or path.suffix.lower() not in (".npz", ".npy") or path.is_dir():
            take(True)
        elif graph := self.document.graph:
            self.document.client.background.run(self, "data", partial(are_samples, path, graph), take)
        else:
            take(False)

    def ask_to_export(self) -> None:
        dialog = ExportDialog(self, self.document, [d for d in self._others() if d is not self.document], self._export)
        dialog.compiler.setEnabled(not self.tuning.running)  # a change opens the model anew, which would end the run
        dialog.open()

    def ask_for_rule(self) -> None:
        RuleDialog(self, self.document).open()

    def ask_what_to_keep(self, *, is_decoder: bool = False) -> None:
        StateDialog(self, self.document, is_decoder=is_decoder).open()

    def ask_where_to_cut(self, suggested: Sequence[str] = ()) -> None:
        CutDialog(self, self.document, suggested).open()

    def edit_profile(self) -> None:
        if self.document.target:
            ProfileDialog(self, self.document.target, self.controls.use_target).open()

    def ask_for_limits(self) -> None:
        if (target := self.document.target) and target.system == "none":
            LimitsDialog(self, target, self.controls.use_target).open()
        else:
            self.edit_profile()

    def begin_on_the_overview(self) -> None:
        """Whichever view the last model had in front, unless the user has closed this one."""
        if not self.docks.docks[self.overview.title].isHidden():
            self.docks.bring_forward(self.overview.title)

    def load_rules(self, path: Path) -> None:
        self.document.change_machine(rule_files=(*self.document.machine.rule_files, path))

    def _return_to_the_overview(self) -> None:
        """It is about to tell what the run was worth. A user who has gone to another view is left there."""
        if not self.tuning.running and self.search.is_shown and self.surveying.is_automatic:
            self.docks.bring_forward(self.overview.title)

    def _take_step(self, step: str) -> None:
        match step:
            case "memory":
                overview = self.surveying.overview
                is_ram = overview and not overview.footprint.flash.excess
                self.docks.bring_forward((self.tradeoff if is_ram else self.memory).title, focus=True)
                if is_ram:
                    self.tradeoff.find_plans.click()
            case "check":
                self.docks.bring_forward(self.check.title, focus=True)
                self.check.check(None)
            case "device":
                self.controls.device.showPopup()
            case "tune":
                self.controls.start()
            case "profile":
                self.docks.bring_forward(self.profile.title, focus=True)
                self.profile.take()
            case "export":
                self.ask_to_export()
            case "save":
                self.save_asked.emit()
            case "library":
                self.docks.bring_forward(self.library.title, focus=True)

    def _act_on(self, finding: Finding) -> None:
        """Its kernel, if it has one, is selected."""
        match finding.action, self.document.kernel:
            case "tune", _:
                self.controls.start()
            case "threads", _:
                self.document.change_machine(threads=finding.value)
            case "precision", _:
                self.document.change_machine(precision=finding.value)
            case "loops", _:
                self.docks.bring_forward(self.loops.title, focus=True)
            case "tune_kernel", kernel if kernel:
                self.controls.start((kernel.workload.hash,))
            case "unpin", kernel if kernel:
                self.document.send(commands.PinSchedule(self.document.number, kernel.workload, None))

    def _prepare_a_plot(self) -> None:
        """One at a time once the model is on show: together they would delay it, or stall the first run."""
        if any(plot.prepare() for plot in self.findChildren(Plot)):
            QTimer.singleShot(50, self, self._prepare_a_plot)

    def _find(self) -> None:
        self.docks.bring_forward(self.graph.title)
        graph = self.file_page.graph if self.file_page and self.file_page.isVisible() else self.graph
        graph.search.setFocus()
        graph.search.selectAll()

    def _introduce_inspector(self) -> None:
        """At the first pick in the graph. After that the tab that the user has in front stays there."""
        self.docks.bring_forward(self.inspector.title)

    def _may_run(self, machine: Machine) -> bool:
        if not (is_allowed := self.consent.allows(machine)):
            self._pages.setCurrentWidget(self._closed_page)
        return is_allowed

    def _show_file(self) -> None:
        """A model that does not open still shows its file, if that can be read."""
        if self._pages.currentWidget() is self._closed_page and self.inspecting.description:
            self.file_page = self.file_page or FilePage(self._pages, self.inspecting)
            self._pages.setCurrentIndex(self._pages.addWidget(self.file_page))

    def _tell_of_cut(self, outputs: Sequence[str]) -> None:
        ends = with_brief_names(", ".join(f"'{name}'" for name in outputs))
        self.notice.tell(f"The model now ends at {ends}.", {"Change the cut…": self.ask_where_to_cut})

    def _offer_kernel_menu(self, at: QPoint) -> None:
        menu = QMenu(self)
        menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self.fill_kernel_menu(menu)
        menu.popup(at)

    def _ask_for_shapes(self, *, for_a_bound: bool = False) -> None:
        def ask(inputs: list[DeclaredInput]) -> None:
            dynamic = [x for x in inputs if x.dimensions is None or any(isinstance(d, str) for d in x.dimensions)]
            if dynamic or for_a_bound or source.max_sizes or (self.document.graph and self.document.graph.bounded):
                ShapesDialog(self, self.document, dynamic, needs_bound=for_a_bound).open()
            else:
                self.notice.tell("This model's file fixes the shapes of all its inputs.")

        source = self.document.source
        declared = partial(given_inputs, source, source.shapes)
        self.document.client.background.run(self, "inputs", declared, ask)

    def _records_imported(self) -> None:
        if self.document.figures and not self.tuning.running:
            self.document.open()

    def _opening(self) -> None:
        self.notice.hide()
        self._pages.setCurrentWidget(self.docks)

    def _refresh_memory(self) -> None:
        if not self.tuning.running:
            self.document.refresh_memory()

    def _check_fit(self) -> None:
        """Says that the model does not fit, unless a view is there to say so."""
        plan = self.document.memory
        if plan and plan.shortfall and not any(x.is_shown for x in (self.overview, self.memory, self.tradeoff)):
            self.notice.warn(plan.shortfall, self._ways_to_fit())

    def _ways_to_fit(self) -> dict[str, Callable[[], object]]:
        def show() -> None:
            self.notice.hide()
            self.docks.bring_forward(self.memory.title)

        return {"Show the memory": show, "Edit pools…": self.edit_profile}

    def _export(self, command: commands.Export) -> None:
        def receive(event: events.Event) -> None:
            if isinstance(event, events.Exported):
                self.document.usual_export = command
                self.exported.emit(command)
                self.library.show_package(event.package)
                self.docks.bring_forward(self.library.title)
            elif isinstance(event, events.Failed):
                self._failed(event)

        self.notice.hide()
        self.document.send(command, receive, "Exporting")

    def _failed(self, event: events.Failed) -> None:
        message = event.message
        if isinstance(event.command, commands.Open) and not self.document.is_open:
            self._pages.setCurrentWidget(self._closed_page)
            self._show_file()
        if isinstance(event.error, NeedsContext):
            self.notice.tell(f"{self.document.source.path.name} is a decoder.", self._ways_out(event))
            self.ask_what_to_keep(is_decoder=True)
        elif isinstance(event.error, MissingShapes):
            message = f"{self.document.source.path.name} leaves some of its inputs' sizes open."
            self.notice.tell(message, self._ways_out(event))
            ShapesDialog(self, self.document, event.error.inputs).open()
        else:
            self.notice.warn(message, self._ways_out(event))

    def _ways_out(self, event: events.Failed) -> dict[str, Callable[[], object]]:
        document, source = self.document, self.document.source
        ways: dict[str, Callable[[], object]] = {}
        if needs_bound(event.error):
            ways["Give a bound…"] = partial(self._ask_for_shapes, for_a_bound=True)
        match event.error, event.command:
            case MissingShapes(inputs=inputs), _:
                if isinstance(event.error, NeedsContext):
                    ways["Give a context…"] = partial(self.ask_what_to_keep, is_decoder=True)
                return ways | {"Give shapes…": lambda: ShapesDialog(self, document, inputs).open()}
            case UnsupportedModel() as error, _:
                if self.inspecting.can_cut:
                    ways["Cut before the marked nodes"] = self.inspecting.cut
                ways["Cut the graph…"] = partial(self.ask_where_to_cut, getattr(error, "cut_outputs", ()))
            case DoesNotFit(), _:
                ways |= self._ways_to_fit()
            case UserError(), commands.FindCut():
                ways["Cut the graph…"] = self.ask_where_to_cut
            case UserError(), commands.Export():
                ways["Change the export…"] = self.ask_to_export
            case UserError(), commands.Tune():
                ways["Choose a device…"] = self.controls.device.showPopup
                ways["See all devices"] = self.devices_asked.emit
            case UserError(), _:
                pass
            case _:
                ways["Copy the details"] = partial(QGuiApplication.clipboard().setText, event.traceback)
        if isinstance(event.command, commands.Open):
            if document.last_good and document.last_good != (source, document.machine):
                ways["Go back"] = partial(document.open, *document.last_good)
            elif document.graph and document.machine != Machine():
                ways["Use this computer"] = partial(document.open, machine=Machine())
            if source.shapes and (source.has_ranges or not {"Go back", "Use this computer"} & ways.keys()):
                ways["Change shapes…"] = self._ask_for_shapes
            if source.positions or source.states:
                ways["Change the state…"] = self.ask_what_to_keep
            ways |= {"Try again": document.open, "Open another…": self.open_asked.emit}
        return ways
