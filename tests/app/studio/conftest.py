"""A real window on the real engine. A test fails if a thread, a process or a window outlives it."""

import gc
import itertools
import sys
import threading

import psutil
import pytest

from tests.app.studio.driver import Studio
from tests.app.studio.models import write_convolutions
from tests.small_models import write_dense
from tilewright.devices.device import Peaks
from tilewright.planning.context import Context
from tilewright_app.studio import surveying
from tilewright_app.studio.preferences import Preferences


def children():
    """But for multiprocessing's resource tracker, which lasts as long as the interpreter."""
    found = set()
    for child in psutil.Process().children(recursive=True):
        try:
            if "resource_tracker" not in " ".join(child.cmdline()):
                found.add(child)
        except psutil.NoSuchProcess:
            continue
    return found


def given_peaks(context, slot=None, *, again=False, measure=Context.peaks):
    """Timing this CPU's peaks takes time in every window, and lets the load decide what the views show."""
    if context.device is None or context.device.exact or context.key.device != context.home or context.target.gpu:
        return measure(context, slot, again=again)
    return Peaks(400e9, tuple(800e9 / 2**level for level in range(len(context.target.caches) + 1)))


def opened(folder):
    threads, processes = set(threading.enumerate()), children()
    interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_DATA", str(folder))
        patch.setattr(Context, "peaks", given_peaks)
        Preferences().set(surveying.PREFERENCE, "off")
        studio = Studio(db=folder / "records.db")
        yield studio
        studio.close()
    sys.setswitchinterval(interval)
    gc.set_threshold(*thresholds)
    gc.unfreeze()
    gc.collect()
    assert set(threading.enumerate()) <= threads
    assert children() <= processes


@pytest.fixture(autouse=True)
def _measuring_only_when_asked(data_folder):
    """Or every test would wait for each model's library to be built and timed."""
    Preferences().set(surveying.PREFERENCE, "off")


@pytest.fixture
def alone(qapp, data_folder):
    """A window of the test's own, for modules that use no other."""
    yield from opened(data_folder)


@pytest.fixture(scope="module")
def _shared_window(qapp, tmp_path_factory):
    """It does no work ahead or afterwards: plots are made when they are shown, and pytest's objects are not scanned."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tilewright_app.studio.workspace.Workspace._prepare_a_plot", lambda _: None)
        patch.setattr("tilewright_app.studio.window.collect_everything", gc.collect)
        yield from opened(tmp_path_factory.mktemp("studio"))


@pytest.fixture
def studio(_shared_window, qtbot):
    """One window serves a module's tests, since its workers take seconds to start. Each test finds it empty."""
    _shared_window.window.activateWindow()
    yield _shared_window
    _shared_window.empty()


_SIZES = itertools.count(17)


@pytest.fixture
def dense(tmp_path):
    """A model whose kernel no other test has."""
    return write_dense(tmp_path / "dense.onnx", next(_SIZES))


@pytest.fixture(scope="module")
def convolutions(tmp_path_factory):
    return write_convolutions(tmp_path_factory.mktemp("models") / "convolutions.onnx")
