"""Export: from compiled models to a folder that drops into any build, or to the same library loaded here."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from tilewright.build.c_text import prefixes, rendered
from tilewright.build.contents import Contents
from tilewright.build.folder import MANIFEST, publish, require_free, staging_area
from tilewright.build.footprint import footprint_of, linked_sizes
from tilewright.build.generating import generating_sources
from tilewright.build.header import header_source
from tilewright.build.known_outputs import Expectation, expectation
from tilewright.build.library import build_library, packaging_of
from tilewright.build.manifest import Manifest, file_names, linked_file
from tilewright.build.platforms import platform_files, write_platform
from tilewright.build.report import Remarks, report_text
from tilewright.build.samples import example_source, self_test_source
from tilewright.build.source import write_source
from tilewright.build.web import script_names, web_sources
from tilewright.codegen.link import Toolset
from tilewright.errors import UserError
from tilewright.targets import Target, host_target
from tilewright.temporary import temporary_folder
from tilewright_resources import loader


def export_package(
    contents: Contents,
    folder: Path,
    name: str,
    *,
    cc: str | None = None,
    platform: str | None = None,
    expected: Sequence[Expectation] = (),
    remarks: Sequence[Remarks] = (),
    errors: Sequence[float | None] = (),
) -> Manifest:
    """Write the package and return its manifest. Each sequence is empty, or has an item for each model."""
    target, name = contents.target, prefixes([name])[0]
    expected = expected or [expectation(graph, target) for graph in contents.graphs]
    with staging_area(folder) as staging:
        if target.source:
            manifest = write_source(contents, name, staging)
        else:
            manifest = build_library(contents, Toolset(target, cc), name, staging, static=True)
        checks, models = {}, manifest["models"]
        for entry, own in zip(models, remarks, strict=False):
            entry["latency"], checks[entry["name"]] = asdict(own.latency), own.checks
            for (version, told), theirs in zip(entry.get("cpu_versions", {}).items(), own.versions, strict=True):
                told["latency"], checks[f"{entry['name']} ({version})"] = asdict(theirs.latency), theirs.checks
        for entry, error in zip(models, errors, strict=False):
            entry["added_error"] = error
        linked = linked_sizes(contents, manifest, staging, cc)
        (footprint := footprint_of(contents.layout, target, linked)).require_fit()
        manifest["footprint"] = footprint.to_json()
        texts = web_sources(manifest, expected) if target.system == "web" else _c_sources(manifest, target, expected)
        texts["report.md"] = report_text(manifest, contents.layout.plan, linked.file_bytes, checks)
        if kernel_sources := packaging_of(target).kernel_sources:
            texts |= kernel_sources(contents)
        for file, text in texts.items():
            (staging / file).write_text(text, "utf-8", errors="replace", newline="\n")
        files = dict.fromkeys([manifest["library"], linked_file(manifest), manifest["static_library"], *texts])
        files |= dict.fromkeys(write_platform(platform, manifest, target, staging))
        return publish([staging / file for file in files], manifest, folder)


def require_exportable(folder: Path, name: str, target: Target, platform: str | None = None) -> None:
    """Raises now what an export would raise about its folder, so that no tuning is spent first."""
    (name,) = prefixes([name])
    own = [*file_names(name, target).values(), *platform_files(platform, name, target)]
    beside = script_names(name).values() if target.system == "web" else ["example.c", "selftest.c", "CMakeLists.txt"]
    with staging_area(folder):
        require_free(folder, [*own, *beside, "report.md"])


def load_library(contents: Contents, cc: str | None = None) -> loader.Library:
    """The library that `export_package` would write, loaded into this process."""
    target, host = contents.target, host_target()
    if (target.architecture, target.system) != (host.architecture, host.system):
        raise UserError(f"code for target '{target.name}' cannot run on this machine; use the target 'host'")
    with built_library(contents, cc) as (folder, _):
        return loader.Library(folder)


@contextmanager
def built_library(contents: Contents, cc: str | None) -> Iterator[tuple[Path, Manifest]]:
    """A temporary folder with the library and its manifest."""
    with temporary_folder(runnable=True) as folder:
        try:
            if contents.target.source:
                manifest = write_source(contents, "library", folder)
            else:
                manifest = build_library(contents, Toolset(contents.target, cc), "library", folder, static=False)
        except OSError as error:
            raise UserError(
                f"cannot build the library in '{folder.parent}': {error.strerror}; mend that or set TMPDIR"
            ) from error
        (folder / MANIFEST).write_text(json.dumps(manifest), "utf-8")
        yield folder, manifest


def _c_sources(manifest: Manifest, target: Target, expected: Sequence[Expectation]) -> dict[str, str]:
    name, hosted = manifest["name"], target.system != "none"
    texts = {
        manifest["header"]: header_source(manifest, hosted=hosted),
        "example.c": example_source(manifest),
        "selftest.c": self_test_source(manifest, expected),
        "CMakeLists.txt": rendered("CMakeLists.txt", name=name),
        f"{name}Config.cmake": _cmake_targets(manifest, target),
    }
    if hosted:
        texts[f"{name}_loader.py"] = Path(loader.__file__).read_text("utf-8")
        texts |= generating_sources(manifest)
    return texts


def _cmake_targets(manifest: Manifest, target: Target) -> str:
    name, hosted = manifest["name"], target.system != "none"
    properties = {
        "linux": f' IMPORTED_SONAME "{manifest["library"]}"',
        "macos": f' IMPORTED_SONAME "@rpath/{manifest["library"]}"',
        "windows": f' IMPORTED_IMPLIB "${{CMAKE_CURRENT_LIST_DIR}}/{linked_file(manifest)}"',
    }
    return rendered(
        "source_config.cmake" if target.source else "config.cmake",
        name=name,
        kind="SHARED" if hosted else "STATIC",
        default="the shared library" if hosted else "the library",
        library=manifest["library"],
        static_library=manifest["static_library"],
        properties=properties.get(target.system, ""),
        static_targets=f"{name}::static" if hosted else f"{name}::{name} {name}::static",
        system_libraries={"linux": "pthread;m" + ";dl" * bool(target.gpu), "none": "m"}.get(target.system, ""),
    )
