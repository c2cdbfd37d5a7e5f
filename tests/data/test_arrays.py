import io

import numpy as np
import pytest

from mpcnet.data import arrays
from mpcnet.data.arrays import read_input
from mpcnet.errors import InputError


def saved(save, *values):
    file = io.BytesIO()
    save(file, *values)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_input(tmp_path / name)

    return read


@pytest.mark.parametrize("dtype", ["float32", "int64", "bool"])
@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.NPZ", np.savez_compressed)])
def test_numpy_files_keep_shape_and_type(read, name, save, dtype):
    array = np.arange(24).reshape(2, 3, 4).astype(dtype)
    np.testing.assert_array_equal(read(name, saved(save, array)), array, strict=True)


@pytest.mark.parametrize(
    "content",
    [
        "1.5,2\n3,-4\n",
        "\ufeff\n1.5,2,\r\n\r\n3,-4,\r\n",
        '"1.5","2"\n3,-4',
        "1,5;2\n3;-4\n",
        "x0,x1\n1.5,2\n3,-4\n",
        "a\tb\n1.5\t2\n3\t-4\n",
        "Title\n\na,b\n1.5,2\n3,-4\n",
        ",a,b\n0,1.5,2\n1,3,-4\n",
        saved(lambda file: np.savetxt(file, [[1.5, 2], [3, -4]], delimiter=",", header="a,b")),
    ],
)
def test_a_matrix_is_the_same_with_or_without_a_header(read, content):
    np.testing.assert_array_equal(read("x.csv", content), [[1.5, 2], [3, -4]], strict=True)


@pytest.mark.parametrize(
    ("content", "expected"),
    [("5", [[5]]), ("1e3\n2\n", [[1000], [2]]), ("w\n1\n", [[1]]), ("0,1\n2,3", [[0, 1], [2, 3]])],
)
def test_small_matrices(read, content, expected):
    assert read("x.tsv", content).tolist() == expected


@pytest.mark.parametrize(
    "first", ["1,oops", "nan,NA", "1,", "7", ",7", "5%,6%", "1.2.3,inf", "0,1", "a,2024", "Title"]
)
def test_a_doubtful_first_row_is_refused_and_never_dropped(read, first):
    with pytest.raises(InputError, match=r"x\.csv, row 1\b"):
        read("x.csv", f"{first}\n1.5,2\n3,4\n5,6\n")


def test_a_missing_value_in_a_single_column_is_no_empty_row(read):
    with pytest.raises(InputError, match="row 3, column 'w': the cell is empty"):
        read("x.csv", 'w\n1\n""\n2\n')


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.npy", saved(np.save, np.array([{}])), "Python objects"),
        ("x.npz", saved(np.savez, np.array([{}])), "Python objects"),
        ("x.npy", saved(np.save, np.array(["a"])), "real numbers"),
        ("x.npy", saved(np.save, np.array([1j])), "real numbers"),
        ("x.npz", saved(np.savez, [1], [2]), "holds 2 arrays"),
        ("x.npy", b"1,2,3", "no NumPy file"),
        ("x.npy", saved(np.save, [1.0]).replace(b"<f8", b",f8"), "is damaged"),
    ],
    ids=range(7),
)
def test_other_content_is_refused(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.npz", np.savez_compressed)])
def test_a_file_cut_short_is_refused(read, name, save):
    content = saved(save, np.arange(5.0))
    for length in range(len(content)):
        with pytest.raises(InputError):
            read(name, content[:length])


def test_the_size_limit_counts_unpacked_bytes(read, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_BYTES", 10_000)
    with pytest.raises(InputError, match="over the limit"):
        read("x.npz", saved(np.savez_compressed, np.zeros(10_000)))


def test_other_files_stay_paths_but_must_exist(read, tmp_path):
    assert read("model.onnx", b"\0") == tmp_path / "model.onnx"
    for name in ("absent.onnx", "absent.npy", "absent.csv"):
        with pytest.raises(InputError, match=f"{name}: No such file"):
            read_input(tmp_path / name)
