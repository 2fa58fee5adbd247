import json

import pytest
from click.testing import CliRunner

from tests.small_models import write_dense
from tilewright_app import cli


class Shell:
    """Runs commands in this process, which saves starting Python for each."""

    def __call__(self, *arguments, status=0):
        result = CliRunner().invoke(cli.tilewright, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json").stdout)

    def refusal(self, *arguments):
        result = self(*arguments, status=2)
        assert not result.stdout
        return result.stderr


@pytest.fixture(scope="session")
def tilewright():
    return Shell()


@pytest.fixture
def dense(tmp_path):
    return write_dense(tmp_path / "dense.onnx")


@pytest.fixture
def dynamic(tmp_path):
    return write_dense(tmp_path / "Mein Modell ü.ONNX", rows="batch")


@pytest.fixture
def workers_on_demand(monkeypatch):
    """For tests that open many models whose kernels are in the cache: each start of a worker takes a second."""
    monkeypatch.setattr("tilewright.workers.pool.Workers.warm", lambda *_, **__: None)
