"""Convolution and pooling windows, against sums of Python integers."""

import itertools
import tracemalloc

import numpy as np
import pytest
from support.ring import same, uniform, unsigned

from mpcnet.kernels import windows
from mpcnet.kernels.bilinear import Bilinear
from mpcnet.kernels.windows import IMAGE, OUTPUT, WEIGHT, Axis, Convolution
from mpcnet.net import control
from mpcnet.preproc import kinds

ROLES = list(itertools.permutations((IMAGE, WEIGHT, OUTPUT)))
PLAIN = Convolution(2, 4, 6, 2, Axis(5, 3, 3), Axis(4, 2, 3, 2, 1, 1))


def geometry(seed):
    """Outputs need not fit the image: windows may lie wholly beyond it, or leave some unread."""
    draw = np.random.default_rng(seed).integers
    batch, groups, channels, filters = draw(1, [3, 4, 3, 5]).tolist()
    axes = [Axis(*draw([1, 1, 1, 1, 1, 0], [8, 4, 6, 4, 4, 4]).tolist()) for _ in "yx"]
    return Convolution(batch, groups * channels, groups * filters, groups, *axes)


def products(c):
    """The places in the image, the weight and the output of each product."""
    inputs, outputs = c.channels // c.groups, c.filters // c.groups
    for (n, f, p, q), (k, i, j) in itertools.product(
        np.ndindex(c.batch, c.filters, c.rows.output, c.columns.output),
        np.ndindex(inputs, c.rows.kernel, c.columns.kernel),
    ):
        y = p * c.rows.stride + i * c.rows.dilation - c.rows.before
        x = q * c.columns.stride + j * c.columns.dilation - c.columns.before
        if 0 <= y < c.rows.image and 0 <= x < c.columns.image:
            yield (n, f // outputs * inputs + k, y, x), (f, k, i, j), (n, f, p, q)


def reference(c, roles, x, y):
    left, right, own = roles
    result = np.zeros(c.shape(own), x.dtype)
    for places in products(c):
        result[places[own]] += x[places[left]] * y[places[right]]
    return result


def check(c, roles):
    left, right, _ = roles
    operation = Bilinear.convolution(c, left, right)
    x, y = uniform(c.shape(left)[::-1], 1).T, uniform(c.shape(right), 2)
    y.flags.writeable = False
    result = operation.apply(x, y)
    same(result, reference(c, roles, unsigned(x), unsigned(y)))
    assert result.shape == operation.shape(x.shape, y.shape)
    assert result.dtype == np.uint64
    assert result.flags.c_contiguous
    assert result.flags.writeable
    counts = reference(c, roles, np.ones(x.shape), np.ones(y.shape))
    assert counts.max(initial=0) <= operation.terms(x.shape, y.shape)
    x, y = (x % 16) / 4 - 2, (y % 16) / 8 - 1
    np.testing.assert_array_equal(operation.apply(x, y), reference(c, roles, x, y), strict=True)


@pytest.mark.parametrize("seed", range(40))
def test_any_array_from_the_other_two(seed):
    for roles in ROLES:
        check(geometry(seed), roles)


@pytest.mark.parametrize("count", [1, 3])
def test_blocks_and_threads_may_cut_rows_and_images(monkeypatch, kernel_threads, count):
    for name, value in {"_BLOCK": 1, "_PANEL": 5, "_GRAIN": 1}.items():
        monkeypatch.setattr(windows, name, value)
    kernel_threads(count)
    for c in (PLAIN, PLAIN._replace(groups=1), PLAIN._replace(groups=4, filters=8)):
        for roles in ROLES:
            check(c, roles)


@pytest.mark.parametrize("empty", ["batch", "channels", "filters"])
def test_empty_arrays(empty):
    for roles in ROLES:
        check(PLAIN._replace(**{empty: 0}), roles)


@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (2, 2), (3, 2), (6, 1)])
def test_terms_are_reached_without_padding(stride, dilation):
    axis = Axis(5 * stride + 4 * dilation + 1, 5, 6, stride, dilation)
    c = Convolution(2, 2, 4, 2, axis, Axis(3, 2, 2))
    for left, right, own in ROLES:
        x, y = np.ones(c.shape(left)), np.ones(c.shape(right))
        assert reference(c, (left, right, own), x, y).max() == c.terms(own)


def test_memory_follows_the_arrays_and_not_the_windows():
    c = Convolution(2, 2, 2, 1, Axis(100, 9, 92), Axis(100, 9, 92))  # 22 MB of windows
    arrays = {role: uniform(c.shape(role)) for role in range(3)}
    for own in range(3):
        given = {role: x for role, x in arrays.items() if role != own}
        c.complete(given)  # compiles
        tracemalloc.start()
        c.complete(given)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 3e6


def test_operands_that_do_not_fit_are_refused():
    image, weight = uniform(PLAIN.shape(IMAGE)), uniform(PLAIN.shape(WEIGHT))
    operation = Bilinear.convolution(PLAIN, IMAGE, WEIGHT)
    with pytest.raises(ValueError, match="shapes"):
        operation.apply(image[:, :, 1:], weight)
    with pytest.raises(ValueError, match="shapes"):
        PLAIN.complete({IMAGE: image, OUTPUT: weight})
    with pytest.raises(TypeError, match="uint64"):
        operation.apply(image, weight.view(np.int64))


def order(arguments):
    return ["Triple", ["convolution", arguments], PLAIN.shape(IMAGE), PLAIN.shape(WEIGHT)]


def test_the_dealer_takes_an_order_for_a_convolution():
    operation = Bilinear.convolution(PLAIN, IMAGE, WEIGHT)
    kind = kinds.Triple(operation, PLAIN.shape(IMAGE), PLAIN.shape(WEIGHT))
    assert kinds.decode(control.unpack(control.pack(kind.encode()))) == kind
    assert kinds.decode(order(operation.arguments)) == kind


@pytest.mark.parametrize(
    ("place", "value"),
    [
        *[(1, role) for role in (IMAGE, OUTPUT, 3, None, [1])],
        (2, 3),  # another batch than the image's
        *[(5, groups) for groups in (0, 1, 3)],
        (8, windows.MAX_EXTENT),  # an output beyond the limit on an item
        *[(9, stride) for stride in (0, -1, 1.0, True, None, [1], 1 << 31)],
        (10, 0),
        (11, 1 << 63),
        (slice(17, None), []),
        (slice(18, None), [1]),
        (slice(None), []),
    ],
    ids=str,
)
def test_the_dealer_refuses_any_other(place, value):
    arguments = list(Bilinear.convolution(PLAIN, IMAGE, WEIGHT).arguments)
    arguments[place] = value
    with pytest.raises(ValueError, match=r"convolution|groups|not a (list of )?size|at most"):
        kinds.decode(order(arguments))


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_gather_and_its_transpose(axis, summed):
    x = uniform((3, 5, 4)).T
    length = x.shape[axis]
    table = np.array([[-1, 0, 2, 2], [0, 0, length, 1], [-7, 1, 2, 99]])
    picks = (table[..., None] == np.arange(length)).astype(int).astype(object)
    picks = picks.sum(0, keepdims=True) if summed else picks
    expected = np.array(
        [np.moveaxis(np.tensordot(p, unsigned(x), (1, axis)), 0, axis) for p in picks]
    )
    result = windows.gather(x, axis, table, summed)
    same(result, expected[0] if summed else expected)
    y = uniform(expected.shape, 3)
    back = np.moveaxis(np.tensordot(picks, unsigned(y), ((0, 1), (0, axis + 1))), 0, axis)
    same(windows.scatter(y[0] if summed else y, axis, table, length, summed), back)
