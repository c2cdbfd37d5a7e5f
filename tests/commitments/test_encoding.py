"""The committed form of an owner's examples, against Python's own arithmetic and hashes."""

import hashlib
from fractions import Fraction

import numpy as np
import pytest
import yaml
from support.imported import draw
from support.jobs import party_file

from mpcnet.commitments import encoding
from mpcnet.commitments.records import canonical, digest_of
from mpcnet.config.job_file import load_job
from mpcnet.data import own_data

TABLE = {
    "id": ["b", "a", "d", "c"],
    "tiny": [1e-9, -3e-9, 0.0, 2e-9],
    "city": ["Oslo", "Lima", "", "oslo"],
    "huge": [1e15, "", 1.0, -5e14],
    "y": ["yes", "no", "no", "yes"],
}
DATA = {"owners": [0, 1], "split": "columns", "id": "id", "label": "y", "missing": "mean"}


@pytest.fixture
def encode(tmp_path):
    def encoded(table=TABLE, salt=b"salt", data=DATA, **job):
        job = {"protocol": "replicated", "task": "train", "data": data, **job}
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
        job = load_job(tmp_path / "job.yaml")
        features, file = job.model.spec.features, party_file(tmp_path, 0, {"train": table})
        return encoding.encode(job, own_data.read(job, file, "y", features), salt, features)

    return encoded


def public(plain):
    return [x.model_dump() for x in plain.items], plain.about


def whole(plain):
    integers = {name: x.integers.tolist() for name, x in plain.arrays.items()}
    return digest_of(canonical([*public(plain), integers, plain.private]))


def hashed(text, size=8):
    return hashlib.blake2b(text.encode(), digest_size=size).digest()


def test_the_arrays_hold_the_cells(encode):
    arrays = {name: x.integers.tolist() for name, x in encode().arrays.items()}
    first = [int.from_bytes(hashed(x, 16)[:8], "little") % 2**60 for x in TABLE["id"]]
    rows = [first.index(pair[0]) for pair in arrays["ids"]]
    assert arrays["numbers.exponents"] == [[-28, 50]]
    tiny = [round(Fraction(x) * 2 ** (48 + 28)) for x in TABLE["tiny"]]
    huge = [10**15 // 4, 0, 0, -5 * 10**14 // 4]
    assert arrays["numbers"] == [[tiny[row], huge[row]] for row in rows]
    assert arrays["numbers.range"] == [[min(tiny), min(huge)], [max(tiny), max(huge)]]
    assert arrays["gaps"] == [[0, row == 1] for row in rows]
    short = {x: int.from_bytes(hashed(x)[:6], "little") for x in ("oslo", "lima", "0", "1")}
    assert arrays["categories"] == [[short.get(TABLE["city"][row].lower(), 0)] for row in rows]
    assert arrays["labels"] == [short["1001"[row]] for row in rows]


def test_version_1_stays_as_it_is(encode):
    assert whole(encode()) == "5b3e6c28361b7d5c0cef3b087b48b2e1d74557509038188fc9948b74c0ed3103"


def test_the_order_of_matched_rows_follows_from_the_salt(encode):
    table = {"id": [f"P{i}" for i in range(30)], "x": list(range(30))}
    orders = [encode(table, salt).arrays["numbers"].integers[:, 0] >> 43 for salt in (b"1", b"2")]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(30))
    assert (orders[0] != orders[1]).sum() > 20


def test_the_rest_of_the_job_and_the_way_of_saving_make_no_difference(encode):
    saved = (
        b"Our study\n\nID;Tiny;CITY;huge;Y\nb;1,0e-9;OSLO;1e15;1\na;-3e-9; lima;NA;0\n"
        b"d;-0;n/a;1,0;0\nc;2e-9;Oslo;-500000000000000;1\n"
    )
    others = {"owners": [0, 1, 2], "holdout": 0.5, "classes": ["no", "yes"]}
    job = {"train": {"seed": 3}, "precision": 16, "model": {"kind": "network", "layers": ["relu"]}}
    assert whole(encode(saved)) == whole(encode(data=DATA | others, **job)) == whole(encode())


@pytest.mark.parametrize("data", [DATA, DATA | {"split": "rows"}, DATA | {"missing": 0}])
def test_every_change_shows_but_not_in_public(encode, data):
    def cell(name, row, value):
        return TABLE | {name: [*TABLE[name][:row], value, *TABLE[name][row + 1 :]]}

    changed = [
        cell("huge", 2, np.nextafter(1, 2)),  # far below what the shares hold
        cell("huge", 2, ""),
        cell("huge", 1, 0),
        cell("city", 2, "Rome"),
        cell("city", 1, "Oslo"),
        cell("id", 0, "bb"),
        cell("y", 0, "no"),
        {name: [cells[1], cells[0], *cells[2:]] for name, cells in TABLE.items()},
    ]
    plains = [encode(table, data=data) for table in (TABLE, *changed)]
    assert all(public(plain) == public(plains[0]) for plain in plains)
    plains.append(encode({k.replace("tiny", "tinier"): x for k, x in TABLE.items()}, data=data))
    assert len(set(map(whole, plains))) == len(plains)


def test_pixels_keep_their_type(encode):
    x = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    integers, scale, top = encode((x, [0, 1]), data={"owners": [0]}).arrays["features"]
    assert (integers.dtype, integers.tolist(), scale, top) == (np.uint8, x.tolist(), 0, 255)


def test_texts_and_images_are_bound(encode, tmp_path):
    job = {"model": {"kind": "imported", "owner": 1}}
    data = {"owners": [0], "label": "y", "text": "t"}
    plains = [encode({"t": ["good", x], "y": [0, 1]}, data=data, **job) for x in ("bad", "Bad")]
    for seed in (0, 1):
        draw(tmp_path / "images", ["a/1.png", "b/2.png"], seed)
        plains.append(encode(tmp_path / "images", data={"owners": [0]}, **job))
    assert all(list(plain.arrays) == ["labels"] for plain in plains)
    assert len(set(map(whole, plains))) == 4
