"""Reading a model at its owner, and sharing it."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.networks import ResNet, seeded
from support.runs import SETUPS, encoded, every_protocol, run_program, secure_protocols
from torch import nn

import mpcnet
from mpcnet import ml
from mpcnet.ml.importers import loading

GOOD = seeded(lambda: nn.Linear(3, 2))


def with_weight(value):
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2))
    model[1].weight.data[1, 0] = value
    return model


def then_a_good_one(setup, model):
    """Each party's error from this model, after which all load another. And what was received."""

    def program(party):
        with pytest.raises(mpcnet.Error) as caught:
            ml.load(party, "model", owner=1)
        shared = party.engine.tensors_made
        weight = ml.load(party, "good", owner=1).weight.reveal()
        np.testing.assert_allclose(weight, GOOD.weight.detach(), 0, 2**-41)
        assert shared == 0
        return caught.value

    own = {"good": GOOD} | ({} if model is None else {"model": model})
    outcome = run_program(setup, program, [{}, own])
    return outcome.results[: SETUPS[setup][1]], outcome.heard


@every_protocol
def test_every_party_hears_all_unsupported_parts_and_goes_on(setup):
    errors, _ = then_a_good_one(setup, nn.Sequential(nn.ConvTranspose3d(1, 1, 1), nn.Hardshrink()))
    assert {(type(error).__name__, str(error)) for error in errors} == {
        (
            "UnsupportedModelError",
            "the model uses what mpcnet cannot run: nn.ConvTranspose3d in 0; nn.Hardshrink in 1",
        )
    }


@pytest.mark.parametrize(
    ("model", "detail"),
    [
        (with_weight(np.nan), "weight '1.weight' is NaN or infinite at index [1, 0]"),
        (with_weight(-np.inf), "weight '1.weight' is NaN or infinite at index [1, 0]"),
        (with_weight(3e6), "weight '1.weight' is beyond ±2,097,152 at index [1, 0]"),
        (nn.Linear(2, 2, device="meta"), "weight has no values yet"),
        ("private/model.PT", "is a pickle"),
        ("model.safetensors", "give the folder"),
        ("./private", "no such file or folder"),
        ("private.onnx", "no such file or folder"),
        (Path("private/name"), "no such file or folder"),
        (" ", "name is empty"),
        (np.ones(3), "not ndarray"),
        (None, "asks for input 'model', and this party has: 'good'"),
    ],
)
def test_only_the_owner_learns_why_its_model_is_bad(model, detail):
    (first, own, last), heard = then_a_good_one("replicated", model)
    assert isinstance(own, mpcnet.InputError)
    assert detail in str(own)
    for error in (first, last):
        assert (type(error), error.party) == (mpcnet.PeerError, 1)
        assert str(error) == "party 1 cannot read its model: its own message says why"
    assert not any(b"private" in text or b"1.weight" in text for _, text in heard[0])


def test_the_owner_must_compute():
    with pytest.raises(mpcnet.ConfigError, match="a model cannot come from party 2"):
        run_program("additive2", lambda party: ml.load(party, "model", owner=2))


@secure_protocols
def test_weights_arrive_masked_and_in_few_rounds(setup):
    model = seeded(ResNet)

    def program(party):
        with party.phase("load"):
            module = ml.load(party, "model", owner=1)
        rounds = party.phases["load"]["rounds"]
        return rounds, {name: x.reveal(to=1) for name, x in module.state_dict().items()}

    outcome = run_program(setup, program, [{}, {"model": model}])
    rounds, state = outcome.results[1]
    assert rounds == {"replicated": 2, "additive2": 1}[setup]
    for name, tensor in model.state_dict().items():
        np.testing.assert_allclose(state[name], tensor, 0, 2**-21)
    plain = np.rint(model.head.weight.detach().numpy() * 2**20).astype(np.int64).tobytes()[:8]
    assert not any(plain in content for _, content in outcome.received[0] + outcome.heard[0])


def test_a_large_weight_has_a_round_to_itself():
    def program(party):
        with party.phase("load"):
            ml.load(party, "model", owner=0)
        return party.phases["load"]["rounds"]

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(1024, 2049), nn.Linear(2, 2))
    assert run_program("replicated", program, [{"model": model}]).results[0] == 1 + 3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights(dtype):
    model = nn.Linear(3, 2).to(dtype)
    outcome = run_program("emulated", lambda p: ml.load(p, "m", 0).weight.reveal(), [{"m": model}])
    assert np.array_equal(outcome.results[1], encoded(model.weight.detach().double()))


def text(shape=(2, 3), **changes):
    whole = json.loads(loading.encode(loading.read(GOOD).blueprint))
    whole["model"]["tensors"]["weight"]["shape"] = shape
    return json.dumps(whole | changes)


def test_a_blueprint_survives_its_text():
    clear = loading.read(seeded(ResNet))
    assert loading.decode(loading.encode(clear.blueprint)) == clear.blueprint
    assert loading.read(clear) is clear


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        (7, "malformed"),
        (["unsupported", []], "malformed"),
        (["blueprint", "{"], "not acceptable"),
        (["blueprint", "[" * 5000], "not acceptable"),
        (["blueprint", text(version=3)], "later release"),
        (["blueprint", text(format="os")], "no known format"),
        (["blueprint", text(model={"tensors": {"\x1b[2J": 1}})], r"tensors\.\[2J"),
        (["blueprint", text([-1])], "impossible name or shape"),
        (["blueprint", text([1 << 16, 1 << 15])], "over 2,147,483,648 values"),
    ],
    ids=range(9),
)
def test_a_peers_malformed_blueprint(message, fault):
    with pytest.raises(mpcnet.PeerError, match=f"party 1 sent .*{fault}") as caught:
        hear(message)
    assert str(caught.value).isprintable()


def hear(message):
    def program(party):
        if party.id == 0:
            return loading.agree(party, 1, None)
        party.engine.channel.note("a model of party 1")
        party.engine.channel.publish(message)
        party.engine.channel.exchange({0: [np.zeros(1, np.uint8)]}, {0: [1]})

    run_program("emulated", program)


def test_a_peers_list_of_parts_is_made_fit_to_show():
    with pytest.raises(mpcnet.UnsupportedError) as caught:
        hear(["unsupported", ["a\x1b[2J\n", "b" * 10**5, *map(str, range(10**4))]])
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 2000


def test_the_size_of_a_blueprint_is_limited():
    with pytest.raises(mpcnet.InputError, match="limit of 15 MiB"):
        loading.decode(text() + " " * loading.MAX_BYTES)


@pytest.mark.slow
def test_other_parties_need_no_torch():
    code = (
        "import sys; from mpcnet.ml.importers import loading; loading.decode(sys.stdin.read()); "
        "print({'torch', 'onnx', 'transformers'} & sys.modules.keys())"
    )
    blueprint = loading.encode(loading.read(ResNet()).blueprint)
    ended = subprocess.run(
        [sys.executable, "-c", code], input=blueprint, capture_output=True, text=True
    )
    assert ended.stdout == "set()\n"
