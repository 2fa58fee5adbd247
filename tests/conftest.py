"""Keeps the tests away from the user's own data, settings and display, and lets no fault of Tilewright's pass."""

import gc
import os
import sys
import tempfile
from pathlib import Path

import hypothesis
import pytest

from tests.systems import Module, skip_what_this_system_lacks

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
gc.set_threshold(50_000)  # As in a worker: the compiler makes millions of short-lived objects, and few cycles.

hypothesis.settings.register_profile("untimed", deadline=None, suppress_health_check=[hypothesis.HealthCheck.too_slow])
hypothesis.settings.load_profile("untimed")

SHARED = Path(__file__).resolve().parents[2] / "shared"
EXCUSES = ("../shared", "GPU", "CPU lacks")
"""In CI on Linux, a skipped test fails the run unless its reason holds one of these."""

FAULT_LOG = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption(
        "--refresh-golden", action="store_true", help="write the golden programs anew; read the difference"
    )


def pytest_configure(config):
    """Workers and other child processes inherit the log, however many tests they outlive."""
    from tilewright.lowering import verifier  # NumPy must load after its threads are set, above.

    verifier.ENABLED = True  # In workers too, with TILEWRIGHT_VERIFY=1.
    config.addinivalue_line("markers", "provokes_faults: the test makes the compiler raise, or a kernel go wrong")
    folder = tempfile.TemporaryDirectory(prefix="faults-")
    config.stash[FAULT_LOG] = log = Path(folder.name, "log").open("a+")  # noqa: SIM115
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(log.close)
    os.environ["TILEWRIGHT_FAULT_LOG"] = log.name


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


def pytest_collection_modifyitems(items):
    skip_what_this_system_lacks(items)


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    """A user would have got a warning and another schedule. A test fails, in whichever phase met the fault."""
    report = yield
    faults = item.config.stash[FAULT_LOG].read()
    if faults and not item.get_closest_marker("provokes_faults"):
        if report.failed:
            report.sections.append(("Faults that Tilewright survived", faults))
        else:
            report.outcome, report.longrepr = "failed", f"Tilewright survived a fault of its own:\n{faults}"
    return report


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if not os.environ.get("CI") or sys.platform != "linux" or reporter is None:
        return
    for report in reporter.stats.get("skipped", []):
        reason = report.longrepr[-1]
        if not any(excuse in reason for excuse in EXCUSES):
            reporter.write_line(f"\nCI must run {report.nodeid}, but: {reason}", red=True)
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def shared():
    """The folder of other people's models and problems, beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("../shared is absent")
    return SHARED


@pytest.fixture
def impatient(monkeypatch):
    """A search ends once each kernel has been timed."""
    for name in ("_LEAST_TRIALS", "_TRIALS_EACH"):
        monkeypatch.setattr(f"tilewright.tuning.scheduler.{name}", 0)


@pytest.fixture(scope="session", autouse=True)
def _session_data_folder(tmp_path_factory):
    """Covers fixtures that outlive one test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_DATA", str(tmp_path_factory.mktemp("data")))
        patch.setenv("TILEWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _forked_workers():
    from tests import forked_workers

    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux":
            patch.setattr("tilewright.workers.worker.subprocess", forked_workers.Origin())
            patch.setattr("tilewright.workers.worker.Worker._apply_pin", forked_workers.apply_pin)
        yield


@pytest.fixture(autouse=True)
def data_folder(tmp_path, monkeypatch):
    """Each test's own default database lies here."""
    folder = tmp_path.with_name(f"{tmp_path.name}-data")
    monkeypatch.setenv("TILEWRIGHT_DATA", str(folder))
    return folder
