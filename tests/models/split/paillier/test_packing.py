"""Packed products against Python's integers, and the bounds that the slots rest on."""

import os
import random
import signal
from functools import partial

import numpy as np
import pytest

from mpcnet.errors import Error, RangeError
from mpcnet.models.split.paillier.packing import Packing
from mpcnet.models.split.paillier.scales import Scales, noise
from mpcnet.models.split.paillier.workers import Reserve, Workers

MODULUS = 2**511 + 111


@pytest.mark.parametrize("seed", range(30))
def test_a_packed_product_though_its_terms_overflow_their_slots(seed):
    draw = random.Random(seed)
    rows, inner, columns = (draw.choice([1, 2, 3, 7, 20]) for _ in range(3))
    width = draw.choice([8, 61, 200])
    packing = Packing.cheapest(rows, inner, columns, width, 512)
    left, right = noise((rows, inner), 300), noise((inner, columns), 300)
    ends = [-(1 << width - 1), (1 << width - 1) - 1, 0, -1, 1]
    wanted = np.array(draw.choices(ends, k=rows * columns), object).reshape(rows, columns)
    groups = np.array(packing.spread(left), object).reshape(packing.groups, -1)
    products = (groups @ np.array(packing.weights(right), object).T).ravel()
    assert (groups.size, len(products)) == (packing.offered, packing.answered)
    total = (products + np.array(packing.pack(wanted - left @ right), object)) % MODULUS
    assert (packing.unpack(list(total), MODULUS) == wanted).all()
    assert packing.unpack([draw.randrange(MODULUS) for _ in total], MODULUS) is None


def test_slots_are_filled_along_whichever_axis_is_long():
    assert Packing.cheapest(200, 8, 8, 100, 2048).answered == 80
    assert Packing.cheapest(1, 8, 200, 100, 2048).across > 10


@pytest.mark.parametrize("precision", [12, 20, 24])
@pytest.mark.parametrize("updates", [0, 1, 2, 1023, 1024, 10**12])
def test_the_worst_run_fits_its_slots_and_masks(precision, updates):
    scales = Scales(precision, updates)
    value = scales.values(np.array([np.nextafter(32767, 0)]), "x")[0] + 2**10
    step = scales.steps(np.array([[np.nextafter(255, 0)]]))[0, 0]
    weight = (updates + 1) * ((value * step >> scales.shift) + 1)
    assert weight < 2**scales.weight_bits
    assert 2**scales.mask_bits >= 2**40 * (2 * weight << scales.shift)
    for terms in (1, 7, 8, 1024):
        assert terms * value * weight + 2 ** (precision + 10) < 2 ** (
            scales.product_bits(terms) - 1
        )


@pytest.mark.parametrize("value", [32767, -1e9, np.nan, np.inf])
def test_values_beyond_the_bounds_are_refused(value):
    with pytest.raises(RangeError, match="an activation is beyond ±32,767"):
        Scales(20).values(np.array([0, value]), "an activation")
    with pytest.raises(RangeError, match="step of the interactive layer is too large"):
        Scales(20).steps(np.full((200, 1), value / 10000))


def test_what_is_made_ahead_is_given_once():
    with Workers(1) as workers:
        reserve, taken = Reserve(iter(range(10**9)).__next__, workers), []
        for count in (1, 8, 30, 3, 200):
            taken += reserve.take(count)
            reserve.refill()
    assert taken == list(range(242))


def test_worker_processes_end_with_their_block_and_a_lost_one_is_an_error():
    with Workers(2) as workers:
        (child,) = set(Reserve(os.getpid, workers).take(1))
        assert child != os.getpid()
        with pytest.raises(Error, match="a worker process could not start or was killed"):
            workers.run([partial(signal.raise_signal, signal.SIGKILL)])
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)
