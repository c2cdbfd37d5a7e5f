"""Every wrong product is found, wherever its error lies, and no right one is refused."""

import itertools
import random

import numpy as np
import pytest
import torch
from support.ring import secret, signed, uniform
from support.runs import error, evaluate, run_program, setups

import mpcnet
from mpcnet.kernels.bilinear import MATMUL, MULTIPLY, Bilinear
from mpcnet.kernels.projection import project
from mpcnet.kernels.windows import IMAGE, OUTPUT, WEIGHT, Axis, Convolution
from mpcnet.ml import functional as F
from mpcnet.online.fixed import Fixed
from mpcnet.online.guard.digits import LATE_GROWTH, digits
from mpcnet.online.guard.intervals import PARITIES
from mpcnet.online.guard.projections import REACHES
from mpcnet.online.monitor import Outcome
from mpcnet.online.protocols.base import CAPACITY

everywhere = setups(["replicated", "additive2", "fantastic4", "ot2"], slow=["ot2"])


def test_the_chance_of_a_miss_is_below_the_documented_one():
    projection = max((2 * reach + 1) ** -sums for sums, reach in REACHES.items())
    assert 2 * projection * (1 + 2**-40) + 2**-PARITIES + 2**-64 < 2**-30


def planted(seed, *errors, size=96):
    """Ordinary matrices, whose product has 4096 times these factors in some places of a row."""
    x, y = np.random.default_rng(seed).normal(0, 20, (2, size, size))
    x[17], y[5] = 0, 0
    x[17, 5], x[:17, 5], x[18:, 5] = 4096, 0, 0
    y[5, 40 : 40 + len(errors)] = errors
    return x, y


PLANTED = {
    "one wrapped element": planted(0, 5000.25),
    "a wrap to exactly 0": planted(1, 4096),
    "two errors that cancel in a plain sum": planted(2, 4096, -4096),
    "a wrap by an odd multiple of 2⁶³": planted(3, 6144),
}


@everywhere
@pytest.mark.parametrize("case", PLANTED)
def test_a_planted_overflow_is_found_behind_further_operations(setup, case):
    x, y = PLANTED[case]
    with pytest.raises(mpcnet.RangeError, match=r"the guard found .* `range: wide`"):
        evaluate(setup, lambda x, y: np.tanh((x @ y).sum(1)), x, y)


@everywhere
def test_the_planted_products_are_right_in_the_wide_range(setup):
    x, y = (np.rint(z[:48, :48]) for z in PLANTED["two errors that cancel in a plain sum"])
    assert np.array_equal(evaluate(setup, np.matmul, x * 200, y * 200, range="wide"), 4e4 * x @ y)


def test_one_wrapped_element_among_a_million_is_found():
    x, y = np.random.default_rng(0).normal(0, 20, (2, 1100, 2))
    assert error(evaluate("replicated", lambda x, y: x @ y.T, x, y), x @ y.T) < 1e-3
    x[1099], y[700] = (4096, 0), (4096, 0)
    x[:1099, 0], y[:700, 0], y[701:, 0] = 0, 0, 0
    with pytest.raises(mpcnet.RangeError):
        evaluate("replicated", lambda x, y: x @ y.T, x, y)


@everywhere
def test_a_product_at_the_edge_of_the_range_passes_though_its_terms_are_far_beyond(setup):
    edge = 2.0**21 - 2.0**-20
    x = np.tile([edge, -edge, edge], (40, 1)) * np.resize([1, -1], (40, 1))
    y = np.tile([[edge], [edge], [1.0]], (1, 30))
    assert np.array_equal(evaluate(setup, np.matmul, x, y), np.tile(x[:, 2:], (1, 30)))


def test_a_convolution_and_its_gradients_are_checked():
    def program(images, filters, slope):
        images.requires_grad_(), filters.requires_grad_()
        output = F.conv2d(images, filters, stride=(2, 1), padding=1, groups=2)
        output.backward(slope)
        return [output.detach(), images.grad, filters.grad]

    rng = np.random.default_rng(0)
    arrays = [np.rint(rng.normal(0, 9, x)) for x in ((9, 10, 7, 6), (12, 5, 3, 2), (9, 12, 4, 7))]
    images, filters, slope = map(torch.tensor, arrays)
    output = torch.conv2d(images.requires_grad_(), filters.requires_grad_(), None, (2, 1), 1, 1, 2)
    output.backward(slope)
    expected = output.detach(), images.grad, filters.grad
    assert all(map(np.array_equal, evaluate("replicated", program, *arrays), expected))
    for pair in itertools.combinations(range(3), 2):
        large = [np.zeros_like(x) for x in arrays]
        for index in pair:
            large[index][-1, -1, 1, 1] = 4096
        large[0][-1, -1, 2, 1] = large[0][-1, -1, 1, 1]
        with pytest.raises(mpcnet.RangeError):
            evaluate("replicated", program, *large)


SIZES = Convolution(5, 6, 4, 2, Axis(5, 2, 3, 2, 1, 1), Axis(4, 3, 2))
OPERATIONS = [
    (MULTIPLY, (7,), (7,)),
    (MULTIPLY, (9, 1), (1, 8)),
    (Bilinear("multiply", (1,)), (6, 30), (6, 30)),
    (Bilinear("multiply", (0, 2)), (4, 9, 1), (1, 9, 5)),
    (MATMUL, (1, 50), (50, 1)),
    (MATMUL, (700, 3), (3, 5)),
    (MATMUL, (2, 1, 12, 4), (3, 4, 11)),
    *(
        (Bilinear.convolution(SIZES, a, b), SIZES.shape(a), SIZES.shape(b))
        for a, b in itertools.permutations((IMAGE, WEIGHT, OUTPUT), 2)
    ),
]


def exactly(operation, x, y):
    """On Python's integers. A convolution is put together from those of 16-bit digits."""
    if operation.name == "matmul":
        return x @ y
    if operation.name == "multiply":
        return (x * y).sum(operation.arguments, keepdims=True)
    parts = [
        [(at, z >> at if at == 48 else z >> at & 65535) for at in (0, 16, 32, 48)] for z in (x, y)
    ]
    return sum(
        np.rint(operation.apply(a.astype(float), b.astype(float))).astype(int).astype(object)
        << i + j
        for (i, a), (j, b) in itertools.product(*parts)
    )


@setups(["replicated", "additive2", "fantastic4"], slow=["additive2", "fantastic4"])
@pytest.mark.parametrize("seed", range(len(OPERATIONS)))
def test_a_claimed_result_passes_exactly_if_it_is_the_product(setup, seed):
    """The claim is made directly, on operands and results of all sizes."""
    rng, (operation, left, right) = random.Random(seed), OPERATIONS[seed]

    def passes(x, y, z, tops, outcome):
        def program(party):
            engine, monitor = party.engine, party.engine.monitor
            a, b, c = (
                Fixed(engine, secret(engine.protocol, v, engine.channel.group[-1]), 0, top)
                for v, top in zip((x, y, z), (*tops, outcome.bound), strict=True)
            )
            monitor.product(monitor.operands(operation, a, b, outcome), c)

        try:
            run_program(setup, program)
        except mpcnet.RangeError:
            return False
        return True

    for narrow in (True, False, rng.random() < 0.5):
        shift = rng.choice([1, 12, 20, 24, 40, 56] if narrow else [0, 12, 20, 44])
        modulus = 63 if narrow else 64 + shift
        outcome = Outcome(
            min(3 << 62 >> shift, CAPACITY) if narrow else CAPACITY,
            shift,
            (shift > 0) << shift,
            modulus,
        )
        tops = [(1 << rng.choice([41, 43, 50, 62])) - 1 for _ in "xy"]
        room = modulus - 2 - operation.terms(left, right).bit_length()
        first = rng.randint(1, min(room - 1, tops[0].bit_length()))
        sizes = first, min(room - first, tops[1].bit_length())
        x, y = (
            signed(uniform(shape, seed + at)) >> 64 - bits
            for at, (shape, bits) in enumerate(zip((left, right), sizes, strict=True))
        )
        dither = signed(uniform(operation.shape(left, right))) % (1 << shift)
        z = exactly(operation, x, y) + dither >> shift
        assert passes(x, y, z, tops, outcome)
        # One element of each operand grows, and the result is what the ring then gives.
        x.flat[-1], y.flat[-1] = (rng.choice([top, -top, (top + 1) >> 1]) for top in tops)
        whole = exactly(operation, x, y)
        wrapped = ((whole + (1 << modulus - 1)) % (1 << modulus) - (1 << modulus - 1)) >> shift
        if np.abs(wrapped).max() <= outcome.bound:
            assert passes(x, y, wrapped, tops, outcome) == (wrapped == whole >> shift).all()


def test_the_levels_tell_the_two_cases_apart_for_any_sizes():
    """In Python's integers, with every cut and comparison erring as far as it may."""
    rng = random.Random(0)

    def rounded(value, cut):
        return value << -cut if cut <= 0 else rng.choice([value >> cut, -(-value >> cut)])

    def cut(value, starts):
        heads = [rounded(value, at) for at in starts]
        return [*(a - (b << starts.step) for a, b in itertools.pairwise(heads)), heads[-1]]

    for _ in range(3000):
        shift, terms = rng.choice([0, 12, 20, 24, 56]), rng.choice([1, 3, 784, 1 << 20, 1 << 31])
        modulus = rng.choice([63, 64 + shift])
        growth = rng.choice([1, 1000, LATE_GROWTH])
        noise = rng.choice([0, 1 << modulus - 4])
        tops = tuple(rng.choice([CAPACITY, 1 << rng.randrange(62), 3 << 41]) for _ in "xyz")
        plan = digits(tops, terms, growth, shift, noise, modulus)
        x, y = (
            rng.choice([top, -top, rng.randint(-top, top) >> rng.randrange(62)]) for top in tops[:2]
        )
        wraps = rng.choice([0, 0, 1, -1, 1 << rng.randrange(50)])
        z = (terms * x * y - (wraps << modulus) + rng.choice([0, noise // 2])) // (growth << shift)
        excess = terms * x * y - (z * growth << shift)
        if abs(z) > tops[2] or noise < abs(excess) < (1 << modulus) - noise:
            continue
        pairs = [terms * a * b for a in cut(x, plan.left) for b in cut(y, plan.right)]
        assert max(map(abs, pairs)) <= plan.bound
        outside = []
        for (_, at, interval), factors in zip(plan.levels, plan.factors.tolist(), strict=True):
            level = sum(a * b for a, b in zip(pairs, factors, strict=True))
            level -= 0 if at is None else growth * rounded(z, at)
            size = abs((level + (1 << 63)) % (1 << 64) - (1 << 63))
            assert size <= interval.bound or any(outside)
            outside.append(size > interval.most + interval.slack * (abs(excess) > noise))
        assert any(outside) == (abs(excess) > noise)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_a_projection_is_the_weighted_sums_of_each_block(axis, order):
    array, weights = uniform((7, 10, 601)).transpose(order), uniform((3, 4), 1)
    lines = np.moveaxis(array, axis, -1)
    blocks = np.split(lines, range(4, lines.shape[-1], 4), -1)
    expected = np.concatenate([x @ weights[:, : x.shape[-1]].T for x in blocks], -1)
    assert np.array_equal(project(array, axis, weights), np.moveaxis(expected, -1, axis))
