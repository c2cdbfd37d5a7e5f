import numpy as np
import pytest
from support.runs import evaluate, every_protocol

from mpcnet.ml.trees import binning
from mpcnet.online import Tensor

MISSING = 1 << 20
DRAW = np.random.default_rng(0)
ROWS = 600
COLUMNS = {
    "distinct": DRAW.permutation(ROWS) - 200,
    "rare ones": DRAW.permutation(ROWS) < 2,
    "rare zeros": DRAW.permutation(ROWS) >= 2,
    "mostly zero": DRAW.permutation(ROWS).clip(420) - 420,
    "five values": DRAW.choice([-9, 0, 1, 5, 70], ROWS, p=[0.01, 0.6, 0.01, 0.37, 0.01]),
    "half missing": np.where(np.arange(ROWS) % 2, np.arange(ROWS), MISSING),
    "all missing": np.full(ROWS, MISSING),
    "constant": np.full(ROWS, 7),
}
VALUES = np.stack(list(COLUMNS.values()), 1).astype(np.int64)


def sizes(name, bins=8):
    """How many values that are not missing each bin has, without the empty bins."""
    values = COLUMNS[name].astype(np.int64)
    (cuts,) = binning.in_the_clear(values[:, None], bins, MISSING)
    assert (np.diff(cuts) >= 0).all()
    assert cuts.max() <= MISSING
    counts = np.bincount(np.searchsorted(cuts, values[values < MISSING], "right"))
    return counts[counts > 0].tolist()


def test_distinct_values_are_cut_at_their_quantiles():
    (cuts,) = binning.in_the_clear(VALUES[:, :1], 8, MISSING)
    expected = np.quantile(VALUES[:, 0], np.arange(1, 8) / 8, method="higher")
    assert cuts.tolist() == expected.tolist()
    assert sizes("half missing", 6) == [50] * 6


def test_a_common_value_has_its_own_bin_and_leaves_the_others_to_the_rest():
    assert (sizes("rare ones"), sizes("rare zeros")) == ([598, 2], [2, 598])
    assert sizes("five values") == np.unique(COLUMNS["five values"], return_counts=True)[1].tolist()
    zeros, *others = sizes("mostly zero")
    assert (zeros, len(others)) == (421, 5)
    assert (sizes("constant"), sizes("all missing")) == ([600], [])


@every_protocol
@pytest.mark.parametrize(("rows", "bins"), [(ROWS, 8), (1, 4), (3, 2), (37, 64)])
def test_the_cuts_in_secret_are_those_in_the_clear(setup, rows, bins):
    def cuts(x):
        return Tensor(binning.in_secret(x.fixed.assume(MISSING), bins, MISSING), x.dtype)

    expected = binning.in_the_clear(VALUES[:rows], bins, MISSING)
    np.testing.assert_array_equal(evaluate(setup, cuts, VALUES[:rows]), expected)


def test_a_sample_has_rows_from_all_over_the_table():
    assert binning.sample(100, 0).tolist() == list(range(100))
    rows = binning.sample(10 * binning.SAMPLE, 0)
    assert len(set(rows)) == binning.SAMPLE
    assert np.bincount(rows // binning.SAMPLE) == pytest.approx([binning.SAMPLE / 10] * 10, rel=0.2)
