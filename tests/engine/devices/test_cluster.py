"""A real Dask scheduler and two worker processes, started with Dask's own commands, all on loopback."""

import contextlib
import json
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from distributed import Client

from tests import processes
from tests.engine.tuning.tuning_kit import HOST, after, outputs_of, product, tune
from tilewright.devices import cluster
from tilewright.devices.catalogue import find_device
from tilewright.devices.cpu import cpu_identity
from tilewright.errors import UserError
from tilewright.planning.context import Context
from tilewright.records.entries import OK

LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@pytest.fixture(autouse=True)
def _patient_client(monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", processes.PATIENCE)


@contextlib.contextmanager
def running(*command):
    with processes.start(sys.executable, *command, **QUIET) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    file = tmp_path_factory.mktemp("dask") / "scheduler.json"
    with running("-m", "dask", "scheduler", *LOOPBACK, "--port", "0", "--scheduler-file", file) as scheduler:
        while not (file.exists() and file.read_text().endswith("}")):
            assert scheduler.poll() is None
            time.sleep(0.05)
        yield json.loads(file.read_text())["address"]


@contextlib.contextmanager
def joined(address, folder, *preambles):
    """A worker for each preamble, which is Python that it runs first."""
    options = [*LOOPBACK, "--nthreads", "1", "--no-nanny", "--resources", "tilewright=1", "--local-directory", folder]
    with contextlib.ExitStack() as stack, Client(address, set_as_default=False) as client:
        scripts = [f"{preamble}\nfrom dask.__main__ import main\nmain()" for preamble in preambles]
        while client.nthreads():
            time.sleep(0.05)
        started = [stack.enter_context(running("-c", script, "worker", address, *options)) for script in scripts]
        client.wait_for_workers(len(started), timeout=processes.PATIENCE)
        yield started


def test_a_run_outlives_one_worker_and_ends_clearly_with_the_last(address, workers, records, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster, "_RETURN_SECONDS", 0.1)
    graph, oracle = product()
    with (
        joined(address, tmp_path, "", "") as (one, other),
        Context(workers, records, HOST, 1, f"dask:{address}") as context,
    ):
        assert (len(context.slots()), context.key.device) == (2, cpu_identity())

        def killing(process, at, until):
            return lambda trials: process.kill() if len(trials) == at else len(trials) >= until

        outcome = tune(context, graph, killing(one, at=4, until=16), together=True)
        assert len(outcome.trials) >= 16
        assert {trial.status for trial in outcome.trials} == {OK}
        x = np.random.default_rng(0).normal(size=(24, 40)).astype("f4")
        np.testing.assert_allclose(outputs_of(context, outcome.finished.plan, x)[0], oracle(x), atol=1e-4)
        with pytest.raises(UserError, match="has left the cluster; every finished trial is kept"):
            tune(context, graph, killing(other, at=2, until=10_000), together=True)
    assert records.count() >= len(outcome.trials) + 2


def test_unlike_machines_are_never_mixed(address, tmp_path):
    unlike = "import tilewright.devices.cpu as cpu; cpu.cpu_identity = lambda: 'another CPU'"
    with joined(address, tmp_path, "", unlike), contextlib.closing(find_device(f"dask:{address}", HOST)) as device:
        assert "1 Dask worker" in device.description
        assert "1 of another kind left out" in device.description


def test_a_local_cluster_starts_and_tunes(workers, records):
    with Context(workers, records, HOST, 1, "dask") as context:
        assert {trial.status for trial in tune(context, product()[0], after(2)).trials} == {OK}


def test_a_scheduler_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="cannot reach the Dask scheduler"):
            find_device(f"dask:127.0.0.1:{ours.getsockname()[1]}", HOST)
