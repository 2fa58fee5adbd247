"""The command line that repeats what the studio shows."""

import hashlib
from pathlib import Path
from typing import Any

from tilewright.api.flags import SEARCH_ONLY, arguments
from tilewright.api.projects.file import Setup
from tilewright.api.settings import settings_of
from tilewright.programs import command_text
from tilewright.records.connection import data_folder
from tilewright.targets import Target
from tilewright.targets.profiles import profile_text, save_profile


def model_command(setup: Setup, db: Path | None, budget: int | None = None) -> str:
    """It exports a model that is in no project, or with a budget tunes it."""
    (function,), settings = setup.functions, _settings(setup, db)
    if budget:
        words = ["tune", str(function.source.path), *arguments(settings | {"budget": budget})]
    else:
        settings |= {"name": setup.name, "folder": setup.folder, "package": setup.package, "pins": function.held.pins}
        words = ["export", str(function.source.path), *arguments(settings, SEARCH_ONLY)]
    return command_text(["tilewright", *words])


def quantize_command(setup: Setup, db: Path | None, output: Path) -> str:
    (function,) = setup.functions
    settings = _settings(setup, db) | settings_of(function.recipe.in_effect)
    flags = arguments(settings, (*SEARCH_ONLY, "cc", "precision"))
    return command_text(["tilewright", "quantize", str(function.source.path), "--output", str(output), *flags])


def _settings(setup: Setup, db: Path | None) -> dict[str, Any]:
    """An edited target is written to a file."""
    (function,), target = setup.functions, setup.machine.target
    settings = settings_of(setup.machine) | settings_of(function.source) | {"db": db and db.absolute()}
    if isinstance(target, Target):
        digest = hashlib.sha256(profile_text(target).encode()).hexdigest()[:12]
        save_profile(target, profile := data_folder().absolute() / "profiles" / f"{digest}.toml")
        settings["target"] = str(profile)
    return settings


def project_command(path: Path, db: Path | None, budget: int | None = None) -> str:
    searching = arguments({"budget": budget, "db": db and db.absolute()}) if budget else []
    return command_text(["tilewright", "build", str(path), *searching])
