"""Interval tests at their ends and on any word, and the verdict that they give."""

import numpy as np
import pytest
from support.ring import EDGES, opened, opened_bits, secret, signed, words
from support.runs import run_protocol

from mpcnet.online.guard import intervals
from mpcnet.online.guard.coins import Coins
from mpcnet.online.guard.intervals import Interval
from mpcnet.online.protocols.base import CAPACITY, WORD

secure = pytest.mark.parametrize("setup", ["replicated", "additive2", "fantastic4"])

INTERVALS = [
    Interval(0, 0, 0, WORD),
    Interval(0, 1, 0, WORD),
    Interval(-CAPACITY, CAPACITY, 0, WORD),
    Interval((1 << 55) - CAPACITY, CAPACITY - (1 << 55), 1 << 55, WORD),
    Interval(1 - (1 << 41), (1 << 41) - 1, 1 << 41, (1 << 43) - 1),
    Interval(-1000, 1000, 1, 5000),
    Interval(-1000, 1000, 700, 1 << 62),
]


def samples(interval):
    """Values that must pass, and values that must fail."""
    least, most, slack, top = interval
    far = [least - slack - 1, most + slack + 1, -top, top - 1, *signed(words(EDGES))]
    far += [
        sign * (WORD - end) + step
        for sign in (1, -1)
        for end in (most, most + slack)
        for step in (-1, 0, 1)
    ]
    wrong = [x for x in far if -top <= x < top and not least - slack <= x <= most + slack]
    return [least, most, 0], wrong


@secure
def test_an_interval_passes_its_ends_and_fails_all_beyond_its_slack(setup):
    def program(p):
        for interval in INTERVALS:
            right, wrong = samples(interval)
            x, expected = secret(p, (right + wrong) * 20), ([0] * 3 + [1] * len(wrong)) * 20
            assert opened_bits(p, interval.outside(p, x)).max(0).tolist() == expected
            (few,) = intervals.failures(p, [(interval, secret(p, right + wrong))])
            assert (
                opened_bits(p, few).reshape(2, -1).max(0).tolist() == expected[: len(right + wrong)]
            )

    run_protocol(setup, program)


@secure
@pytest.mark.parametrize("size", [1, 513, 2048, 2049 + 64])
def test_the_verdict_is_0_or_a_fresh_uniform_word(setup, size):
    def program(p):
        coins, found = Coins.tossed(p), []
        for places in ([], [0], [size - 1], [size - 1], range(size)):
            x = np.full(size, 5)
            x[list(places)] = 6
            # Equal failures in two tests must not cancel.
            tests = [(Interval(least, 5, 0, 99), secret(p, x)) for least in (1, 2)]
            (word,) = opened(p, intervals.verdict(p, intervals.failures(p, tests), coins))
            found.append(word)
        return found

    passed, *failed = run_protocol(setup, program).results[0]
    assert passed == 0
    assert len(set(failed)) == 4
    assert all(3 < int(words(word)).bit_count() < 61 for word in failed)
