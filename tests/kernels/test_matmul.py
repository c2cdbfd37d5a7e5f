import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mpcnet.errors import ShapeError
from mpcnet.kernels import matmul as module
from mpcnet.kernels import tiles
from mpcnet.kernels.matmul import matmul

EXTREMES = np.array([0, 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1, 2**63, 2**64 - 1], np.uint64)


def words(*shape):
    return np.random.default_rng(shape).integers(0, 2**64, shape, np.uint64)


def check(a, b):
    expected = (a.astype(object) @ b.astype(object)) % 2**64
    out = matmul(a, b)
    assert (out.dtype, out.shape) == (np.uint64, expected.shape)
    assert out.flags.c_contiguous
    assert out.flags.owndata
    assert out.tolist() == expected.tolist()


def layouts(x):
    """Views of the shape of `x`, in every kind of layout."""
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.uint64, offset=1).reshape(x.shape)
    return [
        x,
        np.asfortranarray(x),
        x[::-1, ::-1],
        np.repeat(x, 2, axis=1)[:, ::2],
        np.broadcast_to(x[:1], x.shape),
        np.broadcast_to(x[:, :1], x.shape),
        unaligned,
    ]


@pytest.fixture(params=list(tiles.TILES))
def every_tile(request, monkeypatch):
    monkeypatch.setattr(module, "_tiled", module._tiled_product(request.param))
    monkeypatch.setattr(module, "_direct", module._direct_product(request.param))


@pytest.fixture
def three_threads(monkeypatch, kernel_threads):
    monkeypatch.setattr(module, "_GRAIN", 16)
    kernel_threads(3)


@pytest.mark.usefixtures("every_tile")
class TestTiles:
    def test_every_remainder_of_a_tile(self):
        for m, k, n in itertools.product(range(3, 12), (31, 32), range(3, 12)):
            check(words(m, k), words(k, n))

    @pytest.mark.parametrize(
        ("m", "k", "n"), [(20, 1, 20), (9, 256, 9), (9, 257, 9), (9, 771, 9), (9, 3, 1031)]
    )
    def test_edges_of_the_packed_blocks(self, m, k, n):
        check(words(m, k), words(k, n))

    def test_many_blocks_match_numpy(self):
        a, b = words(2, 37, 601), words(2, 601, 1100)
        np.testing.assert_array_equal(matmul(a, b), a @ b)

    def test_carries_between_the_halves(self):
        rng = np.random.default_rng(1)
        check(rng.choice(EXTREMES, (9, 300)), rng.choice(EXTREMES, (300, 9)))
        check(np.full((9, 300), EXTREMES[-1]), np.full((300, 9), EXTREMES[-1]))

    @pytest.mark.parametrize(
        ("m", "k", "n"), [(9, 255, 255), (9, 257, 257), (9, 5, 9), (1, 3, 4095)]
    )
    def test_nothing_is_written_past_the_result_or_the_scratch(self, m, k, n, monkeypatch):
        fences = []

        def fenced(shape, dtype):
            room = np.full(np.prod(shape) + 128, 7, dtype)
            fences.extend([room[:64], room[-64:]])
            return room[64:-64].reshape(shape)

        a, b = words(m, k), words(k, n)
        matmul(a, b)  # compiles with the real np.empty
        with monkeypatch.context() as patch:
            patch.setattr(np, "empty", fenced)
            out = matmul(a, b)
        np.testing.assert_array_equal(out, a @ b)
        assert [set(fence.tolist()) for fence in fences] == [{7}] * 4

    def test_any_strides(self):
        for a, b in itertools.product(layouts(words(9, 7)), layouts(words(7, 10))):
            check(a, b)


@pytest.mark.usefixtures("every_tile")
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [
        (1, 1, 1),
        (3, 4, 5),
        (37, 41, 1),
        (1, 41, 37),
        (2, 19, 35),
        (35, 19, 2),
        (1, 70, 1),
        (40, 1, 2),
    ],
)
def test_thin_and_tiny_products_with_any_strides(m, k, n):
    for a, b in itertools.product(layouts(words(m, k)), layouts(words(k, n))):
        check(a, b)


@pytest.mark.usefixtures("every_tile")
def test_long_vectors():
    for n in (2047, 2048, 2051, 2064):
        check(words(1, 17), words(17, n))
        check(words(2, n), words(n, 2))
    check(words(3, 9001), words(9001, 1))
    check(words(1, 3), words(3, 9001))
    check(words(3, 9001).T, words(3, 2))


@pytest.mark.parametrize(("m", "k", "n"), [(2, 3, 2), (1, 20, 20), (20, 20, 1), (9, 7, 10)])
def test_leading_axes_broadcast(m, k, n):
    pairs = [
        ((3,), (3,)),
        ((3,), ()),
        ((), (3,)),
        ((2, 1), (3,)),
        ((2, 1, 3), (2, 1)),
        ((2,), (1, 1)),
    ]
    for left, right in pairs:
        a, b = words(*left, m, k), words(*right, k, n)
        check(a, b)
        check(a[::-1], np.asfortranarray(b))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((0, 3), (3, 2)),
        ((2, 0), (0, 3)),
        ((2, 3), (3, 0)),
        ((0, 2, 3), (3, 2)),
        ((2, 3), (0, 3, 2)),
    ],
)
def test_empty_axes(left, right):
    check(words(*left), words(*right))


@pytest.mark.parametrize(
    "bad", [np.ones((2, 2), kind) for kind in ("i8", "f8", "u4", ">u8", object)] + [[[1]], 1]
)
def test_other_types_are_refused(bad):
    for operands in ((bad, words(2, 2)), (words(2, 2), bad)):
        with pytest.raises(TypeError, match="two uint64 arrays"):
            matmul(*operands)


@pytest.mark.parametrize(
    ("left", "right", "cause"),
    [
        ((3,), (3, 2), "two axes"),
        ((2, 3), (3,), "two axes"),
        ((2, 3), (4, 2), "as many columns"),
        ((2, 2, 3), (3, 3, 2), "do not broadcast"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(left, right, cause):
    with pytest.raises(ShapeError, match=cause):
        matmul(words(*left), words(*right))


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((31, 20), (20, 9)),
        ((9, 20), (20, 31)),
        ((3, 20), (20, 4)),
        ((5, 200), (200, 4)),
        ((1, 200), (200, 1)),
        ((2, 13, 7, 6), (13, 6, 7)),
        ((2, 31, 6), (2, 6, 7)),
        ((2, 7, 6), (2, 6, 31)),
        ((2, 5, 200), (2, 200, 4)),
    ],
)
def test_every_way_to_split_over_threads(left, right):
    check(words(*left), words(*right))


@pytest.mark.usefixtures("three_threads")
def test_callers_on_several_threads():
    pairs = [(words(90 + i, 300), words(300, 70 + i)) for i in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for (a, b), out in zip(pairs, pool.map(lambda pair: matmul(*pair), pairs), strict=True):
            np.testing.assert_array_equal(out, a @ b)


@pytest.mark.parametrize(
    ("triple", "features", "name"),
    [
        ("x86_64-unknown-linux-gnu", "+avx2,+avx512dq,+avx512f", "avx512"),
        ("x86_64-unknown-linux-gnu", "+avx2,-avx512dq,+avx512f", "avx2"),
        ("x86_64-unknown-linux-gnu", "-avx2,+sse2", "generic"),
        ("aarch64-unknown-linux-gnu", "+neon", "neon"),
        ("arm64-apple-darwin23.0.0", "", "neon"),
    ],
)
def test_the_tile_follows_the_features(triple, features, name):
    assert tiles.choose(triple, features) == name


def test_the_tile_follows_numbas_target():
    code = "from mpcnet.kernels.tiles import host_tile; print(host_tile())"
    env = {**os.environ, "NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert printed.strip() in ("generic", "neon")
