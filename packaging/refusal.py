"""Hatch runs this as it builds Tilewright for an installation, which is the first chance to say that it cannot work."""

import importlib.util
import platform
import sys

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Refusal(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, object]) -> None:
        if (sys.platform, platform.machine()) == ("darwin", "x86_64") and not importlib.util.find_spec("llvmlite"):
            sys.exit(
                "Tilewright does not install on an Intel Mac, since llvmlite has no wheel for one. Export on another "
                "computer with --target macos-x86-64: that library runs here. On Apple silicon, use a Python for "
                "arm64, and not one under Rosetta."
            )
