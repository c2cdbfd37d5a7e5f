import numpy as np

from mpcnet.ml.trees import keys

NUMBERS = np.array(
    [-np.inf, -3e38, -1e15, -1, -1e-30, -1e-45, 0, 1e-45, 1e-7, 1, 1 + 2**-23, 1e15, np.inf],
    np.float32,
)


def test_keys_are_in_the_order_of_their_numbers_and_missing_is_last():
    found = keys.of([*NUMBERS, np.nan])
    assert (np.diff(found) > 0).all()
    assert (found[-1], np.abs(found).max()) == (keys.MISSING, keys.MISSING)
    assert keys.of([-0.0, 0.0, 1.0]).tolist() == [0, 0, keys.ONE]


def test_a_key_gives_its_float32_back():
    draw = np.random.default_rng(0)
    numbers = [*NUMBERS, np.nan, *draw.normal(size=1000) * 10 ** draw.uniform(-30, 30, 1000)]
    np.testing.assert_array_equal(keys.values(keys.of(numbers)), np.float32(numbers))
