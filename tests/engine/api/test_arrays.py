import io
import zipfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.api.arrays import inputs_for, write_arrays
from tilewright.errors import UserError
from tilewright.graph.model import Graph, Value
from tilewright.importers.array_files import by_name, read_arrays
from tilewright.tensor.dtype import DType

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def taking(array):
    return Graph("g", {"x": Value("x", array.shape, DType.of(array))}, (), ("x",), ("x",))


@pytest.mark.parametrize(
    "save",
    [
        lambda file: np.savez(file, X),
        lambda file: np.savez_compressed(file, x=X),
        lambda file: np.savez(file, x=np.asfortranarray(X)),
        lambda file: np.savez(file, x=X.astype(">f4")),
        lambda file: np.save(file, X),
    ],
)
def test_an_array_reads_the_same_however_it_was_saved(tmp_path, save):
    with (tmp_path / "Eingabe ü.NPZ").open("wb") as file:
        save(file)
    (array,) = inputs_for(taking(X), read_arrays(tmp_path / "Eingabe ü.NPZ"))
    assert (array.tobytes("A"), array.shape) == (X.tobytes(), X.shape)


@pytest.mark.parametrize("array", [X.astype(ml_dtypes.bfloat16), np.array(True), np.zeros((0, 3), np.int64)])
def test_rare_types_and_shapes_survive_a_file(tmp_path, array):
    write_arrays(tmp_path / "a.npz", {"x": array})
    (found,) = inputs_for(taking(array), read_arrays(tmp_path / "a.npz"))
    assert (found.dtype, found.shape, found.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_numpy_finds_outputs_under_any_name(tmp_path):
    names = ["file", "allow_pickle", "/a/b:0", "größe", "x.npy"]
    write_arrays(tmp_path / "a.npz", {name: X + n for n, name in enumerate(names)})
    with np.load(tmp_path / "a.npz") as found:
        assert [found[name][0, 0] for name in names] == [0, 1, 2, 3, 4]


def test_names_and_positions_mix_but_never_give_an_input_twice():
    assert by_name({"b": 2, "arr_0": 1}, ["a", "b"]) == {"a": 1, "b": 2}
    assert by_name({"arr_0": 1, "arr_1": 2}, ["arr_1", "arr_0"]) == {"arr_1": 2, "arr_0": 1}
    with pytest.raises(UserError, match="'arr_0' is not an input, or is given twice"):
        by_name({"a": 1, "arr_0": 2}, ["a"])


def test_a_pickled_array_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", np.array([{}], object))
    with pytest.raises(UserError, match=r"a\.npz.*numpy\.savez"):
        read_arrays(tmp_path / "a.npz")


def test_what_an_archiver_adds_is_ignored(tmp_path):
    np.savez(tmp_path / "a.npz", x=X)
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("__MACOSX/._x.npy", b"\0\5\26\7")
    assert list(read_arrays(tmp_path / "a.npz")) == ["x"]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.sampled_from([np.save, np.savez, np.savez_compressed]), st.integers(0, 300), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, save, place, garbage):
    save(stream := io.BytesIO(), X)
    data, path = stream.getvalue(), tmp_path_factory.getbasetemp() / "damaged.npz"
    path.write_bytes(data[:place] + garbage + (data[place + len(garbage) :] if garbage else b""))
    try:
        assert all(isinstance(array, np.ndarray) for array in read_arrays(path).values())
    except UserError as error:
        assert "damaged.npz" in str(error)
