import numpy as np
import pytest
from support.runs import context_of, error, run_program, setups
from support.workers import OnWorkers

from mpcnet.errors import RangeError
from mpcnet.ml import nn
from mpcnet.models.parallel import worker_group
from mpcnet.models.parallel.pickling import pack, unpack
from mpcnet.online.protocols.base import zeros

X = np.random.default_rng(0).normal(size=(6, 4))
W = np.random.default_rng(1).normal(size=(4, 3))


class Layer:
    def __init__(self, weight):
        self.weight = weight

    def apply(self, x):
        return np.maximum(x @ self.weight, 0)

    def open(self, x):
        return self.apply(x).reveal(name="part")


def _secrets(party):
    return party.input("x", 0), party.input("w", 1)


def _run(setup, program, count=2, x=X, w=W, **options):
    program = OnWorkers(program, count)
    return run_program(setup, program, [{"x": x}, {"w": w}], **options), program


@setups(["emulated", "replicated", "additive2", "fantastic4", "ot2"], slow=["ot2"])
def test_shares_mean_the_same_in_every_worker(setup):
    def program(party):
        x, w = _secrets(party)
        before = x @ w  # which masks both in the main engine
        context_of(party).workers.install(Layer(w))
        first, idle, last = context_of(party).workers.call("apply", [(x[:2],), None, (x[2:],)])
        assert idle is None
        return (np.concatenate([first, last]) @ w.T + before @ w.T).reveal()

    outcome, _ = _run(setup, program, 3)
    assert error(outcome.results[0], (np.maximum(X @ W, 0) + X @ W) @ W.T) < 1e-4


def test_the_main_engine_learns_what_workers_opened_and_spent():
    def program(party):
        x, w = _secrets(party)
        party.engine.witness.opened = []
        context_of(party).workers.install(Layer(w))
        with party.phase("workers"):
            parts = context_of(party).workers.call("open", [(x[:2],), (x[2:],)])
        return parts, party.revealed, party.engine.witness.opened, party.phases["workers"]

    outcome, run = _run("replicated", program)
    parts, revealed, opened, phase = outcome.results[0]
    assert error(np.concatenate(parts), np.maximum(X @ W, 0)) < 1e-5
    assert [(x["what"], x["shape"], x["times"]) for x in revealed] == [
        ("whether any value left the range", [], 2),
        ("part", [2, 3], 1),
        ("part", [4, 3], 1),
    ]
    assert [x.words.view(np.int64).tolist() for x in opened] == [
        (x * 2**20).tolist() for x in parts
    ]
    spent = run.groups[0].spent
    assert 0 < phase["rounds"] < spent[0]["rounds"] == spent[1]["rounds"]
    assert spent[1]["bytes_sent"] < phase["bytes_sent"] < sum(x["bytes_sent"] for x in spent)


def test_an_overflow_in_a_worker_stops_the_main_engine_from_revealing():
    def program(party):
        x, w = _secrets(party)
        context_of(party).workers.install(Layer(w))
        context_of(party).workers.call("apply", [(x[:2] * 0,), (x[2:],)])
        return w.reveal()

    assert _run("replicated", program, guard=True)[0].results[0].shape == W.shape
    with pytest.raises(RangeError, match="the guard found"):
        _run("replicated", program, x=X * 1e5, w=W * 1e5, guard=True)


def test_a_worker_reveals_nothing_before_the_main_guard_has_settled():
    def program(party):
        x, w = _secrets(party)
        context_of(party).workers.install(Layer(w))
        context_of(party).workers.call("open", [(x @ w @ w.T,), None])

    with pytest.raises(AssertionError, match="only once the main"):
        _run("replicated", program, guard=True)


def test_an_emulated_run_has_the_headroom_of_its_tightest_worker():
    def program(party):
        x, w = _secrets(party)
        context_of(party).workers.install(Layer(w))
        context_of(party).workers.call("apply", [(x[:2],), (x[2:],)])
        return party.facts["headroom"]

    assert _run("emulated", program)[0].results[0] == pytest.approx(2**21 / abs(X @ W).max(), 1e-3)


def test_no_mask_stream_or_graph_travels():
    def program(party):
        engine, (x, w) = party.engine, _secrets(party)
        weight = nn.Parameter(w)
        y = x @ weight
        x.fixed.share.opening = "a mask"
        parcel = pack([x, weight, weight, y, engine.protocol, engine.channel])
        new, first, second, result, protocol, channel = unpack(parcel, engine)
        assert new.fixed.share.opening is None
        assert (new.fixed.scale, new.fixed.bound) == (x.fixed.scale, x.fixed.bound)
        assert first is second
        assert (type(first), first.requires_grad, new.requires_grad) == (nn.Parameter, True, False)
        assert result.is_leaf
        assert (protocol, channel) == (engine.protocol, engine.channel)
        for forbidden in (party, vars(engine.protocol)):
            with pytest.raises(TypeError, match="cannot"):
                pack(forbidden)

    _run("additive2", program, 1)


def test_no_repr_shows_what_is_shipped():
    parcel = pack(["a row", np.arange(3)])
    assert (
        repr(worker_group.Reply({}, parcel))
        == "Reply(spent={}, value=Pickled(arrays=1), gathered=None)"
    )


def test_repeated_axes_travel_once_and_arrays_are_not_copied():
    big, wide = np.arange(1000), np.broadcast_to(np.arange(3)[:, None], (3, 10**6))
    parcel = pack([zeros((10**4, 10**4)), wide, big, big[::-2], np.zeros((0, 3))])
    assert len(parcel.head) + sum(x.nbytes for x in parcel.buffers) < 15_000
    nothing, repeated, same, strided, empty = unpack(parcel, None)
    assert (nothing.shape, nothing[-1, -1], empty.shape) == ((10**4, 10**4), 0, (0, 3))
    assert np.array_equal(repeated, wide)
    assert np.array_equal(strided, big[::-2])
    assert np.shares_memory(same, big)
