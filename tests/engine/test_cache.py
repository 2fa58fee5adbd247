"""The cache on disk gives back what it was given, or nothing."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tilewright import cache
from tilewright.cache import cache_key, kept_folder, recall, recall_bytes, remember, remember_bytes


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path))
    return tmp_path / "results"


def test_a_key_tells_apart_all_that_differs(monkeypatch):
    zeros = np.zeros(5000, "i4")
    lists = [("ab", "c"), ("a", "bc"), (b"ab", b"c"), (b"a", b"bc"), (zeros,), (zeros.view("f4"),), (zeros[None],)]
    lists += [(np.int32(np.arange(5000) == 2500),)]
    keys = {cache_key(kind, *parts) for kind in "xy" for parts in lists}
    monkeypatch.setattr(cache, "compiler_digest", lambda: "another")
    assert len(keys | {cache_key("x", zeros)}) == 2 * len(lists) + 1


def test_another_numpy_finds_nothing(monkeypatch):
    """A stored reference belongs to inputs that are drawn again from a seed, and NumPy may change what it draws."""
    remember(cache_key("reference"), 1)
    monkeypatch.setattr(np, "__version__", "2.99.0")
    assert recall(cache_key("reference")) is None


def test_many_large_entries_leave_files_to_open(monkeypatch):
    if not (listing := Path("/dev/fd")).is_dir():
        pytest.skip("this system does not list a process's open files")
    monkeypatch.setattr(cache, "_LARGE_BYTES", 100)
    monkeypatch.setattr(cache, "most_open_files", lambda: 64)
    for number in range(64):
        remember_bytes(cache_key("large", number), memoryview(bytes([number]) * 1000))
    before = len(list(listing.iterdir()))
    held = [recall_bytes(cache_key("large", number)) for number in range(64)]
    assert len(list(listing.iterdir())) - before <= 16
    assert [data.tobytes() for data in held] == [bytes([number]) * 1000 for number in range(64)]


@pytest.mark.parametrize("damage", [lambda x: x[:-1], lambda x: b"", lambda x: x.replace(b"right", b"wrong")])
def test_a_damaged_entry_is_absent_until_it_is_written_again(folder, damage):
    key = cache_key("test")
    remember(key, "right")
    (folder / key).write_bytes(damage((folder / key).read_bytes()))
    assert recall(key) is None
    remember(key, "right")
    assert recall(key) == "right"


def test_an_entry_under_another_name_is_absent(folder):
    remember(cache_key("one"), 1)
    (folder / cache_key("one")).rename(folder / cache_key("two"))
    assert recall(cache_key("two")) is None


def test_a_folder_that_cannot_be_made_only_forgets(folder):
    folder.write_text("in the way")
    remember(cache_key("test"), 1)
    assert recall(cache_key("test")) is None


def test_writers_readers_and_deleters_may_meet(folder):
    key, value = cache_key("test"), bytes(100_000)

    def use(turn):
        remember(key, value) if turn % 7 else shutil.rmtree(folder, ignore_errors=True)
        return recall(key)

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(use, range(200))) - {None} == {value}


def test_the_size_is_bounded_and_what_is_in_use_stays(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 1 << 20)
    remember(used := cache_key("used"), "kept")
    (folder / "notes.txt").write_text("not the cache's")
    os.utime(folder / "notes.txt", (0, 0))
    for number in range(100):
        remember(key := cache_key("filler", number), bytes(70_000))
        os.utime(folder / key, (number, number))
        assert recall(used) == "kept"
        assert sum(path.stat().st_size for path in folder.iterdir()) <= cache.MOST_BYTES
    assert (folder / "notes.txt").exists() and recall(key) and not recall(cache_key("filler", 0))


def filling(calls, size=8):
    def fill(folder):
        calls.append(folder)
        (folder / "model").write_bytes(bytes(range(size)))

    return fill


def test_a_folder_is_filled_once_and_again_when_it_is_damaged():
    calls, key = [], cache_key("model")
    with ThreadPoolExecutor(4) as pool:
        (kept,) = set(pool.map(lambda _: kept_folder(key, filling(calls)), range(4)))
    assert len(calls) == 1
    for damage in (b"", bytes(8)):
        (kept / "model").write_bytes(damage)
        assert (kept_folder(key, filling(calls)) / "model").read_bytes() == bytes(range(8))
    assert len(calls) == 3


def test_a_folder_over_the_limit_stays_only_while_it_is_in_use(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 100)
    old, recent = (kept_folder(cache_key(name), filling([], 200)) for name in ("old", "recent"))
    os.utime(old, (0, 0))
    new = kept_folder(cache_key("new"), filling([], 200))
    assert [x.exists() for x in (old, recent, new)] == [False, True, True]


def test_a_folder_is_made_elsewhere_if_the_cache_cannot_be_written(folder):
    folder.with_name("models").write_text("in the way")
    assert (kept_folder(cache_key("model"), filling([])) / "model").is_file()
