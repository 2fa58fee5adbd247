"""Arrays as samples: every way to hold them gives the same ones, and every fault names its file."""

import pickle
import tracemalloc

import numpy as np
import pytest

from tilewright.errors import UserError
from tilewright.importers.shapes import DeclaredInput
from tilewright.quantizing.images import ImageSettings
from tilewright.quantizing.samples import Samples
from tilewright.tensor import DType

X = [DeclaredInput("x", DType.FLOAT32, (1, 3, 4))]
TEXT = [DeclaredInput(name, DType.INT64, ("batch", "length")) for name in ("ids", "mask")]
DATA = np.random.default_rng(0).normal(size=(6, 1, 3, 4)).astype(np.float32)


def assert_holds(samples, expected=DATA):
    assert len(samples) == len(expected)
    for _ in range(2):
        np.testing.assert_array_equal(np.stack([sample["x"] for sample in samples]), expected, strict=True)
    for index in (len(expected) - 2, 0, -1, 1):
        np.testing.assert_array_equal(samples[index]["x"], expected[index], strict=True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("key", ["x", "arr_0", "images"])
@pytest.mark.parametrize(
    "data", [DATA, DATA[:, 0], DATA.astype(np.float64), DATA.astype(">f4"), np.asfortranarray(DATA)]
)
def test_an_archive_gives_its_rows(tmp_path, save, key, data):
    save(tmp_path / "s.npz", **{key: data})
    assert_holds(Samples(tmp_path / "s.npz", X))


def test_labels_beside_named_inputs_are_passed_over(tmp_path):
    np.savez(tmp_path / "s.npz", labels=np.array(["cat", None]), x=DATA)
    assert_holds(Samples(str(tmp_path / "s.npz"), X))


def test_a_folder_gives_its_files_in_order_without_its_litter(tmp_path):
    for folder in ("cats", "dogs", ".git", "__MACOSX"):
        (tmp_path / folder).mkdir()
    np.save(tmp_path / "cats/a.npy", DATA[0])
    np.save(tmp_path / "cats/b.npy", DATA[1, 0])
    np.savez(tmp_path / "cats/c.npz", x=DATA[2:4])
    np.save(tmp_path / "dogs/d.npy", DATA[4:, 0])
    (tmp_path / "dogs/d.npy").rename(tmp_path / "dogs/D.NPY")
    (tmp_path / "dogs/loop").symlink_to(tmp_path)
    for litter in (".DS_Store", "cats/._a.npy", "Thumbs.db", "labels.txt", ".git/x.npy", "__MACOSX/y.npy"):
        (tmp_path / litter).write_text("litter")
    assert_holds(Samples(tmp_path, X))


@pytest.mark.parametrize(
    "given", [DATA, {"x": DATA}, list(DATA), [{"x": x} for x in DATA], [(x,) for x in DATA], iter(DATA[:, 0])]
)
def test_python_values_are_samples(given):
    assert_holds(Samples(given, X))


def test_a_subset_and_a_copy_read_their_own(tmp_path):
    np.savez_compressed(tmp_path / "s.npz", x=DATA)
    samples = Samples(tmp_path / "s.npz", X)
    samples[1]
    assert_holds(samples[1::2], DATA[1::2])
    assert_holds(samples.subset([5, 0, 2])[:2], DATA[[5, 0]])
    assert_holds(pickle.loads(pickle.dumps(samples)))


def test_samples_of_a_dynamic_model_differ_in_size(tmp_path):
    np.savez(tmp_path / "a.npz", np.arange(5, dtype=np.int32), np.ones(5, bool))
    np.savez(tmp_path / "b.npz", mask=np.ones((2, 9)), ids=np.full((2, 9), 7))
    first, second = samples = Samples(tmp_path, TEXT)
    np.testing.assert_array_equal(first["ids"], np.arange(5, dtype=np.int64)[None], strict=True)
    assert list(second) == ["ids", "mask"] and second["mask"].dtype == np.int64
    assert samples.shapes_of(1) == {"ids": (2, 9), "mask": (2, 9)}
    with pytest.raises(UserError, match=r"b\.npz.*\(2, 9\); give \(1\.\.2, 1\.\.8\)"):
        Samples(tmp_path, TEXT, shapes={"ids": (range(1, 3), range(1, 9))})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_memory_does_not_grow_with_their_number(tmp_path, save):
    save(tmp_path / "s.npz", x=np.zeros((400, 1, 16384), np.float32))
    tracemalloc.start()
    try:
        samples = Samples(tmp_path / "s.npz", [DeclaredInput("x", DType.FLOAT32, (1, 16384))])
        assert samples[398]["x"].shape == (1, 16384) and sum(1 for _ in samples) == 400
        assert tracemalloc.get_traced_memory()[1] < 400 * 65536 / 5
    finally:
        tracemalloc.stop()


def spoiled(value):
    data = DATA.astype(np.float64)
    data[4, 0, 1, 2] = value
    return {"x": data}


@pytest.mark.parametrize(
    ("inputs", "arrays", "message"),
    [
        (X, spoiled(np.nan), "sample 4: .*'x' holds a NaN"),
        (X, spoiled(-np.inf), "sample 4: .*an infinity"),
        (X, spoiled(1e300), "sample 4: .*cannot hold"),
        (X, {"x": DATA.transpose(0, 1, 3, 2)}, r"has shape \(6, 1, 4, 3\); give \(1, 3, 4\), with one more axis"),
        (X, {"x": DATA[:0]}, "no samples"),
        (X, {"x": DATA.astype(np.uint8)}, "normalise it"),
        (X, {"x": np.array([DATA[0], None], object)}, "never unpickled"),
        (X, {"a": DATA, "b": DATA}, "input 'x' is missing"),
        (TEXT, {"ids": np.ones((4, 5), int), "mask": np.ones((3, 1, 5), int)}, "first axis of every array"),
        (TEXT, {"ids": np.ones((4, 5), int), "mask": np.ones((4, 6), int)}, "'length' is 5 in input 'ids' and 6"),
        (TEXT, {"ids": np.full((4, 5), 0.5), "mask": np.ones((4, 5))}, "sample 0: .*cannot hold"),
    ],
)
def test_wrong_data_is_blamed_on_its_file(tmp_path, inputs, arrays, message):
    np.savez(tmp_path / "mine.npz", **arrays)
    with pytest.raises(UserError, match=rf"mine\.npz.*{message}"):
        list(Samples(tmp_path / "mine.npz", inputs))


@pytest.mark.parametrize("name", ["mine.npz", "mine.npy"])
@pytest.mark.parametrize("damage", [lambda b: b[:-30], lambda _: b"", lambda _: pickle.dumps(DATA)])
def test_a_broken_file_is_named(tmp_path, name, damage):
    (np.savez if name.endswith("z") else np.save)(tmp_path / name, DATA)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(UserError, match=f"{name}' is not a file of numeric arrays"):
        list(Samples(tmp_path, X))


def test_too_few_and_none_are_refused(tmp_path):
    with pytest.raises(UserError, match="holds no samples; give a folder of"):
        Samples(tmp_path, X)
    with pytest.raises(UserError, match="absent: there is no such file or folder"):
        Samples(tmp_path / "absent", X)
    np.save(tmp_path / "one.npy", DATA[0])
    with pytest.raises(UserError, match=r"one\.npy: it holds only 1 sample; give at least 4"):
        Samples(tmp_path / "one.npy", X).require(4)


def test_image_settings_are_never_ignored():
    with pytest.raises(UserError, match="leave out --normalize"):
        Samples(DATA, X, ImageSettings(normalize="imagenet"))
