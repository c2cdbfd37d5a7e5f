import numpy as np
import pytest
from support.runs import every_protocol, run_program

from mpcnet.ml import scaling
from mpcnet.ml.scaling import Moments
from mpcnet.online.fixed import Fixed


def opened(x):
    return np.ldexp(x.reveal(x.engine.channel.group, "test"), -x.scale)


def pooled(setup, blocks):
    """The jointly standardized rows, and the scaling applied to the raw rows."""

    def program(party):
        own = None
        if party.id < len(blocks):
            own = Moments.of(blocks[party.id], np.arange(len(blocks[party.id])))
        rows = {owner: len(block) for owner, block in enumerate(blocks)}
        joint, factors, shifts = scaling.pool(party.engine, rows, blocks[0].shape[1], own)
        return [opened(x) for x in (*joint, factors, shifts)]

    center, mantissa, exponent, factors, shifts = run_program(setup, program).results[0]
    local = [Moments.of(block, np.arange(len(block))).standardize(block) for block in blocks]
    standardized = np.concatenate(
        [z * a + b for z, a, b in zip(local, factors, shifts, strict=True)]
    )
    return standardized, np.concatenate(blocks) * mantissa * 2**exponent - center


@pytest.mark.parametrize(
    ("setup", "sizes"),
    [("emulated", (3, 5000)), ("replicated", (40, 1, 70)), ("additive5", (9,) * 5)],
)
def test_pooling_standardizes_features_of_any_size(setup, sizes):
    rng = np.random.default_rng(0)
    spreads = 10.0 ** np.array([-15, -9, -3, 0, 4, 9, 14, 0, 0, 4])
    means = spreads * [3, -2, 0, 1, 5, -40, 2, 1e4, 0, 1e5]
    blocks = [rng.normal(size=(size, 10)) * spreads + means for size in sizes]
    blocks[0][:, 8] *= 1e7  # owners that differ widely
    raw = np.concatenate(blocks)
    for result in pooled(setup, blocks):
        np.testing.assert_allclose(result, (raw - raw.mean(0)) / raw.std(0), atol=2e-3)


@pytest.mark.parametrize("sizes", [(1,), (3, 200_000), (40, 1, 70)])
def test_pooling_with_gaps_counts_them_as_the_joint_mean(sizes):
    rng = np.random.default_rng(0)
    spreads = 10.0 ** np.array([-15, -9, 0, 4, 14, 0, 4])
    means = spreads * [3, -2, 0, 1, 2, 1e4, 1e5]
    raw = rng.normal(size=(sum(sizes), 7)) * spreads + means
    raw[rng.random(raw.shape) < [0.1, 0.5, 0.999, 0.5, 0.5, 0.9, 0.2]] = np.nan
    raw[: sizes[0], 3], raw[-1] = np.nan, means
    blocks = np.split(raw, np.cumsum(sizes)[:-1])
    owns = [scaling.moments_with_gaps(x, np.arange(len(x))) for x in blocks]

    def program(party):
        own = owns[party.id] if party.id < len(owns) else None
        joint, *affine = scaling.pool_with_gaps(party.engine, dict(enumerate(sizes)), 7, own)
        return [opened(x) for x in (*joint, *affine)]

    center, mantissa, exponent, factors, shifts = run_program("replicated", program).results[0]
    filled = np.where(np.isnan(raw), np.nanmean(raw, 0), raw)
    expected = (raw - filled.mean(0)) / np.where(np.nanstd(raw, 0) > 0, filled.std(0), np.inf)
    local = [moments.standardize(x) for (moments, _), x in zip(owns, blocks, strict=True)]
    shared = np.concatenate([z * a + b for z, a, b in zip(local, factors, shifts, strict=True)])
    for result in (shared, raw * mantissa * 2**exponent - center):
        np.testing.assert_allclose(result, expected, rtol=3e-5, atol=1e-4)


@every_protocol
def test_a_feature_is_constant_only_if_it_is_at_all_owners_alike(setup):
    blocks = [
        np.tile([0, 0.1, 1e15, 1, -3e-9], (30, 1)),
        np.tile([0, 0.1, 1e15, 2, -3e-9], (30, 1)),
    ]
    expected = np.zeros((60, 5))
    expected[:, 3] = np.repeat([-1, 1], 30)
    for result in pooled(setup, blocks):
        np.testing.assert_allclose(result, expected, atol=1e-4)
        assert not result[:, [0, 1, 2, 4]].any()


def test_a_held_out_outlier_changes_only_the_spread_of_a_constant_or_a_label():
    values = np.array([[1.0, 0], [2, 0], [3, 0], [1e15, 5]])
    spread = np.std([1, 2, 3])
    np.testing.assert_allclose(Moments.of(values, np.arange(3)).spread, [spread, 5 / 500])
    np.testing.assert_allclose(Moments.of(values, np.arange(3), True).spread[0], 64 * spread)


@every_protocol
def test_what_is_opened_depends_on_the_model_alone(setup):
    """The same raw model, from two scalings. A zero weight does not show its feature's scale."""

    def folded(weights, mean, spread):
        def program(party):
            own = Moments(np.array(mean), np.array(spread)) if party.id == 0 else None
            joint = scaling.share_scaling(party.engine, 0, 3, own)
            bias = np.sum(np.array(weights) * mean / spread, keepdims=True) + 0.25
            public = [Fixed.public(party.engine, values, 20) for values in ([weights], bias)]
            unit, shifted = scaling.fold(*public, joint)
            return [opened(x) for x in (*(x[0] for x in scaling.scaled(public[0], unit)), shifted)]

        return run_program(setup, program).results[0]

    for mantissa, exponent, bias in [
        folded([1.5, -5.0, 0.0], [8.0, 0.0, 3.0], [4.0, 2.0**-10, 1.0]),
        folded([24.0, -0.625, 0.0], [64.0, 1.0, 1e9], [64.0, 2.0**-13, 1e6]),
    ]:
        assert mantissa == pytest.approx([1.5, -1.25, 0], rel=2e-6, abs=0)
        assert exponent.tolist() == [-2, 12, 0]
        assert bias == pytest.approx([0.25], abs=0.01)  # a dither of 1e-6, times 8,192 spreads


def test_the_bias_makes_up_for_the_dither_of_a_feature_far_from_zero():
    mean, weights = np.full(8, 5e5), np.linspace(0.1, 0.8, 8)[None].round(1)

    def program(party):
        own = Moments(mean, np.ones(8)) if party.id == 0 else None
        public = [Fixed.public(party.engine, values, 20) for values in (weights, [0.25])]
        unit, bias = scaling.fold(*public, scaling.share_scaling(party.engine, 0, 8, own))
        return [opened(x) for x in (*scaling.scaled(public[0], unit), bias)]

    mantissa, exponent, bias = run_program("replicated", program).results[0]
    assert mantissa * 2**exponent @ mean + bias == pytest.approx([0.25], abs=0.01)


def test_a_small_weight_leaves_no_trailing_zeros_to_tell_its_size():
    rng = np.random.default_rng(0)
    weights = rng.integers(8, 64, 400) / 2**20
    moments = Moments(np.zeros(400), rng.uniform(1, 2, 400))

    def program(party):
        joint = scaling.share_scaling(party.engine, 0, 400, moments if party.id == 0 else None)
        unit = scaling.Unit(joint.mantissa, joint.exponent)
        return scaling.scaled(Fixed.public(party.engine, weights, 20), unit)[0].reveal([0], "test")

    assert 120 < np.count_nonzero(run_program("emulated", program).results[0] % 2) < 280


@every_protocol
def test_new_values_are_brought_to_a_saved_scaling_unless_they_are_far(setup):
    spread = 10.0 ** np.array([-15, -3, 0, 14, 0, 0, 0, 0, 0])
    saved = Moments(spread * [3, -2, 1e6, 5, 0, 0, 0, 0, 0], spread)
    z = np.random.default_rng(0).normal(size=(9, 9))
    z[0, 4], z[:, 5], z[:, 6], z[0, 7], z[:, 8] = -2040, 1e-12, 0, 4100, -1e15
    raw = z * spread + saved.mean
    own = Moments.of_range(raw)

    def program(party):
        joint = scaling.share_scaling(party.engine, 0, 9, saved if party.id == 0 else None)
        factor, shift, far = scaling.rejoin(joint, 1, own if party.id == 1 else None)
        return [opened(x) for x in (factor[:7], shift[:7], far)]

    factor, shift, far = run_program(setup, program).results[0]
    assert far.tolist() == [0] * 7 + [1, 1]
    np.testing.assert_allclose(own.standardize(raw)[:, :7] * factor + shift, z[:, :7], atol=1e-4)


def test_a_labels_unit_is_its_spread():
    spread = np.random.default_rng(0).uniform(1, 2, 50) * 10.0 ** np.linspace(-15, 15, 50)

    def program(party):
        own = Moments(np.zeros(50), spread) if party.id == 0 else None
        unit = scaling.label_unit(scaling.share_scaling(party.engine, 0, 50, own))
        return opened(unit.mantissa), opened(unit.exponent)

    mantissa, exponent = run_program("emulated", program).results[0]
    np.testing.assert_allclose(mantissa * 2**exponent, spread, rtol=1e-8)


@pytest.mark.parametrize("precision", [16, 20])
def test_equal_results_are_spread_over_many_last_places(precision):
    def program(party):
        x = Fixed.public(party.engine, np.repeat([0.0, 1.5], 500), 20)
        return scaling.blurred(x).reveal([0], "test")

    zeros, others = (
        run_program("replicated", program, precision=precision).results[0].reshape(2, -1)
    )
    places = (others / 2**20 - 1.5) * 2**precision
    assert not zeros.any()
    assert 15 < places.std() < 22
    assert np.abs(places).max() <= 64
