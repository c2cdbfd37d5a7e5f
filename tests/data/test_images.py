import gzip
import struct

import numpy as np
import pytest
from support.jobs import party_file

from mpcnet.config.job_file import load_job
from mpcnet.data import own_data
from mpcnet.data.images import holds_arrays, read_examples, read_labels
from mpcnet.errors import InputError

X = np.arange(2 * 5 * 6, dtype=np.uint8).reshape(2, 5, 6)
IDX = struct.pack(">4I", 0x803, 2, 5, 6) + X.tobytes()


@pytest.mark.parametrize(
    ("name", "content"),
    [("a-idx3-ubyte", IDX), ("a.IDX", IDX), ("a-idx3-ubyte.gz", gzip.compress(IDX))],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_idx(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert holds_arrays(tmp_path / name)
    values, labels = read_examples(tmp_path / name, None)
    assert (values.dtype, values.tolist(), labels) == (np.uint8, X.tolist(), None)


def test_idx_is_big_endian(tmp_path):
    (tmp_path / "y.idx").write_bytes(struct.pack(">2I2i", 0xC01, 2, 1, -300))
    assert read_labels(tmp_path / "y.idx").tolist() == [1, -300]


@pytest.mark.parametrize(
    "names", [("x", "y"), ("Images", "Labels"), ("arr_0", "arr_1"), ("scans", "digit")]
)
def test_the_usual_names_in_an_archive(tmp_path, names):
    np.savez(tmp_path / "a.npz", **dict(zip(names, (X, [["a"], ["b"]]), strict=True)))
    values, labels = read_examples(tmp_path / "a.npz", "digit")
    assert (values.tolist(), labels.tolist()) == (X.tolist(), ["a", "b"])


def test_channels_come_first(tmp_path):
    np.save(tmp_path / "a.npy", np.stack([X, X + 1, X + 2], -1))
    assert (
        read_examples(tmp_path / "a.npy", None)[0].tolist()
        == np.stack([X, X + 1, X + 2], 1).tolist()
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.idx", IDX[:-1], "is damaged"),
        ("a.idx", IDX + b"\0", "is damaged"),
        ("a.idx", b"x,y\n1,2\n", "is no IDX file"),
        ("a.idx.gz", gzip.compress(IDX)[:-9], "is damaged"),
        ("a.idx", struct.pack(">4I", 0x803, 1 << 20, 1 << 20, 9), "over the limit"),
        ("a.npz", {"first": X, "second": X}, "name its arrays x and y"),
        ("a.npz", {"x": X, "y": np.eye(2)}, "not one-hot rows"),
        ("a.npz", {"x": X.ravel()}, "one example to a row"),
        ("a.npz", {"x": X, "y": np.array([{}, {}])}, "holds Python objects"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults(tmp_path, name, content, message):
    if isinstance(content, dict):
        np.savez(tmp_path / name, **content)
    else:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_examples(tmp_path / name, None)


@pytest.mark.parametrize(
    ("values", "noticed"), [(X * 4.0, True), (X.astype(int), True), (X / 255, False), (X, False)]
)
def test_pixels_that_would_not_be_scaled_get_a_notice(tmp_path, values, noticed):
    (tmp_path / "job.yaml").write_text("protocol: replicated\ntask: train\ndata: {owners: 0}")
    files = party_file(tmp_path, 0, {"train": (values, np.arange(2))})
    own = own_data.read(load_job(tmp_path / "job.yaml"), files, None)
    assert ["divide them by 255" in text for text in own.notices] == [True] * noticed
