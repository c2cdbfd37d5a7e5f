import numpy as np
import pytest
from support.numpy_cases import agree, either_side, inspect, random_axes, random_shape, sample
from support.runs import encoded, error, evaluate, run_program, setups

from mpcnet.errors import ShapeError, UnsupportedError

rng = np.random.default_rng(0)
both = setups(["emulated", "replicated", "additive2"], slow=["additive2"])
METHODS = "linear", "lower", "higher", "nearest", "midpoint", "hazen", "inverted_cdf", "weibull"


def large(setup, function, *arrays):
    """The function's error on secrets that are shared with bounds near their sizes."""

    def program(party):
        bounds = enumerate(2.0 ** np.ceil(np.log2(np.abs(x).max())) for x in arrays)
        return function(*(party.input(str(i), 0, bound=bound) for i, bound in bounds)).reveal()

    inputs = [{str(i): x for i, x in enumerate(arrays)}]
    return error(run_program(setup, program, inputs, guard=True).results[0], function(*arrays))


def _quantiles(method):
    x = sample(rng, random_shape(rng, 1, 1), rng.choice(list("if")))
    options = {"axis": random_axes(rng, x.ndim), "method": method, "keepdims": rng.random() < 0.5}
    q = [0.3, [0, 1], rng.random((2, 2)), 1][rng.integers(4)]
    return lambda x: (np.quantile(x, q, **options), np.percentile(x, [25, 50], **options)), x


@both
def test_quantiles(setup):
    agree(setup, [_quantiles(method) for method in METHODS * 2], 1.1e-6)


@both
def test_a_quantile_between_large_values_of_both_signs(setup):
    x = np.array([-1e11, 2e11 + 1, -3e11, 5e11]) * np.ones((9, 1))
    found = evaluate(setup, lambda x: np.quantile(x, 4 / 9, 1), x.astype(int))
    assert np.abs(found - np.quantile(x, 4 / 9, 1)).max() < 1e-4  # NumPy's own error is 3e-5
    assert (
        large(setup, lambda x: np.percentile(x, [1, 37.7]), encoded(rng.normal(0, 1e9, 9))) < 2e-6
    )


def _averages():
    x = sample(rng, random_shape(rng, 1, 1))
    axis, keepdims = random_axes(rng, x.ndim), rng.random() < 0.5
    shape = x.shape if axis in (None, ()) else tuple(np.array(x.shape)[np.ravel(axis)])

    def run(x, w):
        return np.average(x, axis, w, keepdims=keepdims)

    w = rng.integers(1, 9, shape) * rng.choice([1, -1]) * [1, 0.125][rng.integers(2)]
    return [
        *either_side(run, x, w),
        (lambda x, w: np.average(x, axis, w, True, keepdims=keepdims), x, w),
        (lambda x: np.average(x, axis, keepdims=keepdims), x),
    ]


@both
def test_averages(setup):
    agree(setup, [case for _ in range(6) for case in _averages()], 5e-6)


@both
@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (1e8, 1e6), (0, 1e8)])
@pytest.mark.parametrize("size", [1e-4, 1, 1e7])
def test_an_average_is_right_whatever_the_sizes_of_values_and_weights(setup, centre, spread, size):
    x, w = encoded(rng.normal(centre, spread, 500)), encoded(rng.random(500) * size)
    x = x if centre else encoded(x - np.average(x, weights=w))
    assert large(setup, lambda x, w: np.average(x, weights=w), x, w) < 6e-6
    assert large(setup, lambda x: np.average(x, weights=w), x) < 6e-6


def test_secret_weights_that_add_up_to_zero_give_zero():
    w = np.array([[0.0, 0], [1, -1]])
    assert not evaluate("replicated", lambda x, w: np.average(x, 1, w), w + 5, w).any()


@both
def test_correlations_of_columns_of_any_size(setup):
    x = rng.normal(size=(300, 5)) @ rng.normal(size=(5, 5))
    x = encoded(x * [1e-3, 1, 1e4, 1e9, 1] + [0, 0, 1e5, -1e10, 1e9])
    assert large(setup, lambda x: np.corrcoef(x, rowvar=False), x) < 3e-6


def test_correlations_have_numpys_shapes():
    x, y = sample(rng, (2, 9), "f"), sample(rng, 9, "i")
    cases = [(np.corrcoef, y), (np.corrcoef, x > 0), *either_side(np.corrcoef, x, y)]
    agree("emulated", [*cases, (lambda x, y: np.corrcoef(x.T, y, False), x, y)], 3e-6)


def test_correlations_are_symmetric_and_at_most_one_and_zero_for_a_constant():
    line = encoded(rng.normal(size=37))
    x = np.array([line, -3 * line, line * 0 + 1234.567, line * 0 + 0.1, line**2])
    found = evaluate("replicated", np.corrcoef, x)
    np.testing.assert_array_equal(found, found.T)
    assert np.abs(found).max() <= 1
    assert found[0, 1] < -1 + 3e-6
    assert not found[2:4].any()


@both
def test_running_products(setup):
    cases = [(np.cumprod, np.float64(3)), (np.cumprod, np.ones(0)), (np.cumprod, np.arange(1, 21))]
    for _ in range(6):
        x = sample(rng, random_shape(rng, 1))
        axis = int(rng.integers(-1, x.ndim))
        cases.append((lambda x, axis=axis: x.cumprod(axis), x))
    agree(setup, cases)
    agree(setup, [(np.cumprod, encoded(1 - rng.random(100) / 50))], 2e-5)


@pytest.mark.parametrize(
    ("action", "kind", "message"),
    [
        (lambda x: np.quantile(x, 1.5), ShapeError, "range"),
        (lambda x: np.quantile(x, x[0]), UnsupportedError, "public q"),
        (lambda x: np.quantile(x, 0.5, weights=x), UnsupportedError, "weights"),
        (lambda x: np.percentile(x, 5, method="other"), ShapeError, "method"),
        (lambda x: np.percentile(x[:0], 5), ShapeError, "no percentile"),
        (lambda x: np.average(x, weights=[1, 2]), ShapeError, "do not fit"),
        (lambda x: np.average(x, weights=[1, 0, -1]), ShapeError, "add up to zero"),
        (lambda x: np.average(x[:0]), ShapeError, "no average"),
        (lambda x: np.corrcoef(x[:1]), ShapeError, "no correlation"),
        (lambda x: np.corrcoef(x[None, None]), ShapeError, "two axes"),
    ],
)
def test_refusals(action, kind, message):
    def check(x):
        with pytest.raises(kind, match=message):
            action(x)

    inspect(check, np.ones(3))


@pytest.mark.parametrize(("unit", "offset"), [(1e-7, 0), (1e-7, 5), (1e14, 0)])
def test_a_correlation_with_a_public_variable_of_any_size(unit, offset):
    x, noise = np.random.default_rng(1).integers(0, 64, (2, 30)) / 8
    y = (x + noise) * unit + offset
    found = evaluate("emulated", lambda x: np.corrcoef(x, y), x)
    np.testing.assert_allclose(found, np.corrcoef(x, y), 0, 3e-6)
