"""The interactive layer against NumPy, and what each side receives."""

import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import phe
import pytest
from support.memory import run_in_memory

from mpcnet.crypto.paillier import PrivateKey, from_bytes
from mpcnet.errors import PeerError
from mpcnet.models.split.paillier import interactive, products
from mpcnet.models.split.paillier.interactive import GuestSide, HostActivations, HostSide, Terms
from mpcnet.models.split.paillier.workers import Workers

BITS = 512
PUBLIC, PRIVATE = phe.generate_paillier_keypair(n_length=BITS)
KEY = PrivateKey(PRIVATE.p, PRIVATE.q)
RATE = 0.3


@pytest.fixture(autouse=True)
def _known_key(monkeypatch):
    monkeypatch.setattr(PrivateKey, "generate", lambda bits: KEY)


def play(
    activations,
    gradients,
    *,
    chosen=None,
    learns=True,
    encrypted=True,
    updates=None,
    cores=1,
    wrap=None,
):
    """Party 0 is the guest. `activations` has each host's, by step. Shares are kept by step."""
    hosts = {host: HostActivations(x.shape[2], learns) for host, x in enumerate(activations, 1)}
    terms = Terms(0, hosts, gradients.shape[2], BITS, encrypted)

    def body(kind, steps, step, channel):
        with Workers(cores) as workers:
            side = kind(wrap(channel) if wrap else channel, terms, 20, workers)
            side.start(0.5) if kind is GuestSide else side.start()
            if updates:
                side.restore(side.shares, updates)
            seen = SimpleNamespace(shares=[dict(side.shares)], got=[], side=side)
            for given in steps:
                seen.got.append(step(side, given))
                seen.shares.append(dict(side.shares))
            return seen

    def guest(side, given):
        total = side.forward(len(given))
        if chosen is not None:
            side.choose(chosen)
        side.backward(given if chosen is None else given[: len(chosen)], RATE)
        return total

    def host(side, given):
        side.forward(given)
        if chosen is not None:
            side.chosen(len(chosen))
        return side.backward()

    bodies = [partial(body, HostSide, x, host) for x in activations]
    return run_in_memory([partial(body, GuestSide, gradients, guest), *bodies])


def weights(run, host, step):
    total = run.results[0].shares[step][host] + run.results[host].shares[step][host]
    return total.astype(float) / 2**20


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.mark.parametrize(
    "options",
    [{}, {"encrypted": False}, {"chosen": np.array([1, 4, 5])}, {"updates": 10**12}, {"cores": 3}],
    ids=["encrypted", "emulated", "selective", "after 10^12 steps", "in worker processes"],
)
def test_steps_follow_numpy(options):
    activations, gradients = (
        [normal(3, 7, 5), 20 * normal(3, 7, 1, seed=1)],
        normal(3, 7, 3, seed=2),
    )
    run, rows = play(activations, gradients, **options), options.get("chosen", np.arange(7))
    for step, given in enumerate(gradients[:, : len(rows)]):
        total = sum(x[step] @ weights(run, h, step) for h, x in enumerate(activations, 1))
        assert run.results[0].got[step] == pytest.approx(total, abs=2e-5)
        for host, x in enumerate(activations, 1):
            before = weights(run, host, step)
            assert run.results[host].got[step] == pytest.approx(given @ before.T, abs=2e-5)
            after = before - RATE * x[step, rows].T @ given / len(rows)
            assert weights(run, host, step + 1) == pytest.approx(after, abs=2e-6)


def test_a_host_that_is_not_told_the_chosen_rows_is_updated_by_those_alone():
    activations, gradients, rows = normal(1, 7, 5), normal(1, 7, 3, seed=1), np.array([1, 4, 5])
    run = play([activations], gradients, chosen=rows, learns=False)
    after = weights(run, 1, 0) - RATE * activations[0, rows].T @ gradients[0, :3] / 3
    assert weights(run, 1, 1) == pytest.approx(after, abs=2e-6)


def test_the_largest_values_are_right():
    activations = np.full((4, 2, 3), 32766.0)
    run = play([activations], np.full((4, 2, 2), -254 / RATE), encrypted=False)
    assert weights(run, 1, 4) == pytest.approx(np.full((3, 2), 4 * 254 * 32766), rel=1e-6)
    assert run.results[0].got[3] == pytest.approx(np.full((2, 2), 9 * 254 * 32766**2), rel=1e-6)


def test_updates_below_the_last_place_add_up_with_no_bias():
    gradients = np.full((100, 1, 10), 0.25 * 2**-20 / RATE)
    run = play([np.ones((100, 1, 10))], gradients, encrypted=False, learns=False)
    assert (weights(run, 1, 0) - weights(run, 1, 100)).mean() * 2**20 == pytest.approx(25, abs=3)
    assert run.results[1].got == [None] * 100


def test_first_weights_have_their_spread_and_shares_are_fresh_masks_that_tell_nothing():
    run = play([normal(2, 2, 40)], normal(2, 2, 40), encrypted=False)
    assert weights(run, 1, 0).std() == pytest.approx(0.5, rel=0.15)
    for party in (0, 1):
        shares = [step[1].astype(float).ravel() for step in run.results[party].shares]
        for step, share in enumerate(shares):
            assert 2**82 < np.abs(share).max() < 2**86  # a weight is bound by 2⁴³ an update
            assert abs(np.corrcoef(share, weights(run, 1, step).ravel())[0, 1]) < 0.15
        assert abs(np.corrcoef(shares[1], shares[2])[0, 1]) < 0.15


def ciphertexts(run, party, message):
    return from_bytes(run.received[party][message][1], BITS // 4)


def looks_uniform(numbers, bits):
    """Whether each bit differs from the next as often as not."""
    ones = [[(x ^ x >> 1) >> bit & 1 for bit in range(bits - 1)] for x in numbers]
    return (np.abs(np.mean(ones, 0) - 0.5) < 3.5 / math.sqrt(len(numbers))).all()


def host_view():
    """What the host decrypts going forward, and of the update with its share, on zeros."""
    run = play([np.zeros((1, 40, 18))], np.zeros((1, 40, 18)), learns=False)
    forward, update = ([PRIVATE.raw_decrypt(c) for c in ciphertexts(run, 1, at)] for at in (1, 2))
    side = run.results[1].side
    side.restore(run.results[1].shares[0], 1)
    packing = side._update(1, 40)
    own = packing.pack(side.shares[1] << side.scales.shift)
    slots = packing.unpack([a + b for a, b in zip(update, own, strict=True)], PUBLIC.n)
    return forward, list(slots.flat), side.scales.mask_bits


def test_what_a_host_decrypts_is_uniform():
    forward, update, bits = host_view()
    assert looks_uniform(forward, BITS - 8)
    assert looks_uniform(update, bits)


def test_that_test_fails_with_no_masks(monkeypatch):
    monkeypatch.setattr(interactive, "secrets", SimpleNamespace(randbelow=lambda n: 0))
    real = interactive.noise
    monkeypatch.setattr(interactive, "noise", lambda shape, bits: real(shape, min(bits, 54)))
    forward, update, bits = host_view()
    assert not looks_uniform(update, bits)
    assert not looks_uniform([min(x, PUBLIC.n - x) for x in forward], BITS - 8)


def test_no_randomness_comes_twice_and_answers_carry_their_own(monkeypatch):
    bare, combine = [], products.PublicKey.combine
    monkeypatch.setattr(
        products.PublicKey, "combine", lambda *x: bare.extend(made := combine(*x)) or made
    )
    run = play([np.zeros((2, 6, 3))], normal(2, 6, 2))
    offers = [c for at in (1, 2, 4, 5, 7) for c in ciphertexts(run, 0, at)]
    answers = [c for at in range(5) for c in ciphertexts(run, 1, at)]
    assert len(answers) == len(bare)
    fresh = [c * pow(int(b), -1, PUBLIC.n) for c, b in zip(answers, bare, strict=True)]
    randomness = [c % PUBLIC.n for c in (1, *offers, *answers, *fresh)]
    assert len(set(randomness)) == len(randomness)


def test_sizes_and_order_of_messages_do_not_depend_on_secrets():
    runs = [
        play([scale * normal(2, 5, 3), normal(2, 5, 2)], scale * normal(2, 5, 4), chosen=rows)
        for scale, rows in ((0, np.array([0, 1])), (100, np.array([2, 4])))
    ]
    first, second = ([[(a, len(b)) for a, b in got] for got in run.received] for run in runs)
    assert first == second
    assert {sender for sender, _ in first[1] + first[2]} == {0}
    assert [channel.rounds for channel in runs[0].channels] == [3 + 2 * 6] * 3


def test_a_weight_is_no_common_factor_of_what_is_opened():
    run = play([normal(1, 20, 1)], normal(1, 20, 1))
    for got in (run.results[0].got[0], run.results[1].got[0]):
        weight = round(weights(run, 1, 0).item() * 2**20)
        assert any(int(x) % weight for x in np.ldexp(got, 50).flat)


def test_two_steps_show_the_guest_the_activations_up_to_a_rotation():
    """A leak that the docs state. The step turns the weights' row space, which the guest sees."""
    activations, gradients = normal(2, 32, 3), normal(2, 32, 16, seed=1)
    first, second = play([activations], gradients, encrypted=False).results[0].got
    basis, outside = np.linalg.svd(first)[2][:3], np.linalg.svd(second)[2][3:].T
    image = first @ basis.T
    metric = basis @ outside @ np.linalg.pinv(RATE / 32 * image.T @ gradients[0] @ outside)
    assert image @ metric @ image.T == pytest.approx(activations[0] @ activations[0].T, abs=0.02)


def test_epochs_show_the_guest_all_of_features_that_outnumber_the_outputs():
    """A leak that the docs state: some linear map of what the guest sees gives every feature."""
    features = normal(60, 12)
    run = play([np.stack([features] * 8)], normal(8, 60, 2, seed=1), encrypted=False, learns=False)
    span = np.linalg.svd(np.hstack(run.results[0].got))[0][:, :12]
    assert span @ span.T @ features == pytest.approx(features, abs=0.01)


@pytest.mark.parametrize(
    ("sender", "message", "fill", "problem"),
    [
        (1, 0, 0, "party 1 sent no valid Paillier key of 512 bits"),
        (1, 1, 0, "party 1 sent an invalid ciphertext"),
        (0, 0, 255, "party 0 sent an invalid ciphertext"),
        (0, 0, 1, "party 0 sent numbers that no product gives"),
        (1, 3, 1, "party 1 sent numbers that no product gives"),
        (0, 2, 1, "party 0 chose rows that the batch does not have"),
    ],
)
def test_a_damaged_message_is_blamed_on_its_sender(sender, message, fill, problem):
    count = iter(range(99))

    class Damaging:
        def __init__(self, channel):
            self.channel = channel

        def __getattr__(self, name):
            return getattr(self.channel, name)

        def exchange(self, send, receive):
            if send and self.id == sender and next(count) == message:
                send = {peer: [np.full_like(data, fill)] for peer, (data,) in send.items()}
            return self.channel.exchange(send, receive)

    with pytest.raises(PeerError, match=problem) as raised:
        play([normal(1, 4, 2)], normal(1, 4, 2), chosen=np.array([0, 2]), wrap=Damaging)
    assert raised.value.party == sender
