"""Compiling and linking the library itself."""

import pkgutil
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tilewright.build import entry, gpu
from tilewright.build.contents import Contents
from tilewright.build.entry import pool_file
from tilewright.build.folder import digests_of
from tilewright.build.hollow import filled_archive, filled_library, pool_to_leave_hollow
from tilewright.build.manifest import Manifest, describe, file_names
from tilewright.build.pages import write_in_huge_pages
from tilewright.build.weights import crc_source
from tilewright.cache import cache_key, recall, remember
from tilewright.codegen.link import RUNTIME, Toolset, object_files
from tilewright.targets import Target

_ENTRY = "entry.o"


@dataclass(frozen=True)
class Packaging:
    """The way in which a back end's kernels get into a library."""

    entry_source: Callable[[Contents, str, int | None], str]
    """Of a library's name, and of the number of the pool to leave hollow."""
    runtime: Callable[[Target], list[str]]
    """The files of the C runtime that the entry functions call."""
    kernel_sources: Callable[[Contents], dict[str, str]] | None = None
    """By file name, where a driver compiles the kernels as the library starts. Other kernels are linked in."""


LINKED = Packaging(entry.entry_source, entry.runtime_files)
LAUNCHED = Packaging(gpu.entry_source, gpu.runtime_files, gpu.kernel_sources)


def packaging_of(target: Target) -> Packaging:
    packaging: Packaging = pkgutil.resolve_name(target.backend.packaging)
    return packaging


def build_library(contents: Contents, tools: Toolset, name: str, folder: Path, *, static: bool) -> Manifest:
    """Leaves the libraries that the manifest names in `folder`, among other files. It may list their digests."""
    target, weights, packaging = contents.target, contents.weights, packaging_of(contents.target)
    hollow, names = pool_to_leave_hollow(weights.pools, tools), file_names(name, target)
    source = packaging.entry_source(contents, name, hollow) + crc_source(contents.layout, name, "pool", "EXPORTED ")
    fingerprint = zlib.crc32(source.encode() + weights.identity) >> 1
    source += f"\nEXPORTED int32_t {name}_fingerprint(void) {{ return {fingerprint}; }}\n"
    shared, objects = names["library"], {} if packaging.kernel_sources else contents.objects
    links = {shared: tools.shared_library} | ({names["static_library"]: tools.static_library} if static else {})
    links |= {shared: only} if (only := {"none": tools.static_library, "web": tools.module}.get(target.system)) else {}
    runtime = [tools.cached_object(RUNTIME / file) for file in packaging.runtime(target)]

    def link() -> None:
        (folder / "entry.c").write_text(source, "utf-8")
        for number in weights.pools.keys() - {hollow}:
            with (folder / pool_file(number)).open("wb") as stream:
                stream.writelines(weights.pieces(weights.pools[number]))
        tools.compile(folder / "entry.c", folder / _ENTRY, ["-O1"])
        files = [*object_files(objects, folder), *runtime, folder / _ENTRY]
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda file: links[file](files, folder / file), links))

    if hollow is None:
        link()
        if target.system == "linux":
            write_in_huge_pages(folder / shared, [(folder / shared).read_bytes()], 0o777)
        return describe(contents, name, fingerprint)

    key = cache_key("linked", source, weights.identity, target, list(links), runtime, *objects.values())
    if (linked := recall(key)) is None:
        link()
        remember(key, linked := {file: (folder / file).read_bytes() for file in (*links, _ENTRY)})

    def fill(file: str) -> None:
        pool = weights.pieces(weights.pools[hollow])
        if file == shared:
            write_in_huge_pages(folder / file, filled_library(linked[file], pool), 0o777)
        else:
            write_in_huge_pages(folder / file, filled_archive(linked[file], linked[_ENTRY], pool), 0o666)

    with ThreadPoolExecutor() as threads:
        filling, manifest = threads.map(fill, links), describe(contents, name, fingerprint)
        list(filling)
    if static:  # for a package, whose manifest lists them
        manifest["files"] = recall(key := cache_key("digests", *linked.values(), weights.identity, weights.crc))
        if manifest["files"] is None:
            manifest["files"] = digests_of(folder, list(links))
            remember(key, manifest["files"])
    return manifest
