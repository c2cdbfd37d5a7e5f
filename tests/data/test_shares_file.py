import hashlib
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

from mpcnet.data.shares_file import Format, decode, encode
from mpcnet.errors import InputError, IntegrityError

FIXTURE = Path(__file__).parent / "fixtures" / "shares_version1.bin"


def test_a_stored_file_of_version_1_stays_readable():
    header, tensors = decode(FIXTURE.read_bytes(), "model.shares")
    assert header == {"party": 1, "columns": ["größe"]}
    assert {name: tensor.tolist() for name, tensor in tensors.items()} == {
        "weight": [[1, 2**64 - 1]],
        "bias": [2**63],
    }


def test_the_checksum_is_as_specified():
    with safetensors.safe_open(FIXTURE, "numpy") as file:
        metadata = file.metadata()
    layout = [["bias", "uint64", [1]], ["weight", "uint64", [1, 2]]]
    preamble = json.dumps(["mpcnet.shares", "1", metadata["header"], layout], separators=(",", ":"))
    words = b"".join(word.to_bytes(8, "little") for word in (2**63, 1, 2**64 - 1))
    assert metadata["checksum"] == hashlib.sha256(preamble.encode() + words).hexdigest()


def test_any_layout_in_memory_comes_back_equal():
    grid = np.arange(12, dtype=np.uint64).reshape(3, 4)
    tensors = {
        "transposed": grid.T,
        "strided": grid[:, ::2],
        "big-endian": grid.astype(">u8"),
        "scalar": np.array(0.5),
        "empty": np.zeros((0, 3), np.int64),
    }
    header, back = decode(encode({"a": [1, None]}, tensors), "model.shares")
    assert header == {"a": [1, None]}
    assert back.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert (back[name].shape, back[name].tolist()) == (tensor.shape, tensor.tolist())


def test_every_flipped_bit_and_every_cut_is_damage():
    data = FIXTURE.read_bytes()
    for at in range(len(data)):
        flips = [data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :] for bit in range(8)]
        for damaged in (data[:at], *flips):
            with pytest.raises(IntegrityError, match=r"out/model\.shares is damaged"):
                decode(damaged, "out/model.shares")


def test_a_newer_version_asks_for_an_upgrade():
    data = safetensors.numpy.save({}, {"format": "mpcnet.shares", "version": "2"})
    with pytest.raises(InputError, match=r"version 2.*upgrade mpcnet"):
        decode(data, "model.shares")


def test_a_revealed_model_is_told_from_shares():
    with pytest.raises(InputError, match="no shares"):
        decode(safetensors.numpy.save({"weight": np.ones(2)}), "model.safetensors")


OTHER = Format("mpcnet.other", 3, "other file", "make it again")


def test_one_kind_given_for_another_is_named():
    with pytest.raises(InputError, match=r"x has the format mpcnet\.other; .* model\.shares"):
        decode(OTHER.encode({}, {}), "x")
    with pytest.raises(InputError, match=r"x has the format mpcnet\.shares; .* other file"):
        OTHER.decode(encode({}, {}), "x")


def test_the_library_reads_every_type_that_is_written():
    types = ["bool", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]
    tensors = {name: np.array([1, 0, 1], name) for name in types}
    back = safetensors.numpy.load(OTHER.encode({}, tensors))
    assert {name: (x.dtype, x.tolist()) for name, x in back.items()} == {
        name: (np.dtype(name), [1, 0, 1]) for name in types
    }


def test_writing_to_a_file_copies_no_tensor(tmp_path):
    tensors = {"a": np.arange(2**20, dtype=np.uint64), "none": np.zeros((0, 2))}
    tracemalloc.start()
    with open(tmp_path / "file", "wb") as file:
        OTHER.write(file, {"step": 1}, tensors)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tensors["a"].nbytes / 10
    assert (tmp_path / "file").read_bytes() == OTHER.encode({"step": 1}, tensors)


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"a": NaN}', '{"a": 1e999}', '{"a":' * 300 + "0" + "}" * 300],
    ids=lambda text: text[:10],
)
def test_a_header_that_is_no_object_is_damage_under_a_right_checksum(text):
    preamble = json.dumps(["mpcnet.shares", "1", text, []], separators=(",", ":"))
    checksum = hashlib.sha256(preamble.encode()).hexdigest()
    metadata = {"format": "mpcnet.shares", "version": "1", "header": text, "checksum": checksum}
    with pytest.raises(IntegrityError, match="x is damaged"):
        decode(safetensors.numpy.save({}, metadata), "x")
