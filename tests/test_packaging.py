"""What an installation says on a computer that cannot have one."""

import runpy
import sys
from types import SimpleNamespace

import pytest

from tests.processes import ROOT


def test_only_an_intel_mac_is_refused_and_is_told_what_to_do(monkeypatch):
    hatch = SimpleNamespace(BuildHookInterface=object)
    monkeypatch.setitem(sys.modules, "hatchling.builders.hooks.plugin.interface", hatch)
    hook = runpy.run_path(ROOT / "packaging" / "refusal.py")["Refusal"]()
    with monkeypatch.context() as mac:
        mac.setitem(sys.modules, "llvmlite", None)
        mac.setattr(sys, "platform", "darwin")
        mac.setattr("platform.machine", lambda: "arm64")
        hook.initialize("standard", {})
        mac.setattr("platform.machine", lambda: "x86_64")
        with pytest.raises(SystemExit, match=r"Intel Mac.*--target macos-x86-64"):
            hook.initialize("standard", {})
