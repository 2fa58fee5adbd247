import subprocess

import pytest


@pytest.fixture(autouse=True)
def _spawned_as_a_users_are(monkeypatch):
    monkeypatch.setattr("tilewright.workers.worker.subprocess", subprocess)
