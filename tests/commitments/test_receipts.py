"""Receipts and commitment files: signing them together, and refusing all but what was signed."""

import codecs
import json
from types import SimpleNamespace

import pytest
from support.memory import run_in_memory
from support.receipts import digest, identity, signed_again, spelt

from mpcnet import InputError, IntegrityError, ProgramError
from mpcnet.commitments import receipts
from mpcnet.commitments.dry_run import count_signing
from mpcnet.commitments.records import Item, Record
from mpcnet.net import Member

RECORD = Record(
    what="train",
    holders=(1,),
    items=(Item(name="größe", shape=(5, 2), scale=20, top=1 << 41),),
    about={"rate": 1e-05},
    content="a" * 64,
    width=32,
    points="b" * 64,
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    parties = [identity(folder / f"{party}.key") for party in range(3)]
    members = [Member(i, f"ward {i}", "host", 1, x.certificate) for i, x in enumerate(parties)]
    statement = receipts.Statement(
        task="train",
        run="1",
        protocol="replicated",
        job={"dealer": None, "train": {"learning_rate": 0.01}},
        roster=receipts.roster_of(members),
        signers=(0, 1, 2),
        inputs=[receipts.sign_record(RECORD, parties[1].signer)],
        outputs=[RECORD.model_copy(update={"what": "model", "holders": (0, 1, 2)})],
        facts={},
        links={},
    )
    run = SimpleNamespace(parties=parties, members=members, statement=statement)
    run.keys = [party.path for party in parties]
    run.data = sign(run).results[0].encode()
    return run


def sign(run, statements=(), signers=()):
    def body(channel):
        channel.members = run.members
        party = run.parties[dict(signers).get(channel.id, channel.id)]
        statement = dict(statements).get(channel.id, run.statement)
        return receipts.sign_together(channel, statement, party.signer)

    return run_in_memory([body] * 3)


def refused(data, words=""):
    with pytest.raises(IntegrityError, match=f"^receipt.json .*{words}"):
        receipts.decode(data, "receipt.json")


def test_all_get_one_receipt_in_one_round_of_a_fixed_size(run):
    outcomes = [sign(run) for _ in range(5)]
    (data,) = {receipt.encode() for receipt in outcomes[0].results}
    receipt = receipts.decode(data, "receipt.json")
    assert (receipt.statement, receipt.encode()) == (run.statement, data)
    assert data == spelt(json.loads(data))
    assert receipt.digest == digest(json.loads(data))
    outcomes.append(run_in_memory([count_signing] * 3))
    costs = {(x.rounds, x.bytes_sent) for outcome in outcomes for x in outcome.channels}
    assert [rounds for rounds, _ in costs] == [1]


def test_a_party_that_signs_something_else_is_named(run):
    other = run.statement.model_copy(update={"facts": {"rows": 3}})
    with pytest.raises(IntegrityError, match=r"party [02] \(ward .\) would sign .* `facts`"):
        sign(run, statements={2: other})
    with pytest.raises(IntegrityError, match=r"party 1 \(ward 1\) did not sign"):
        sign(run, signers={1: 0})


def test_no_receipt_is_made_that_could_not_be_read(run, monkeypatch):
    monkeypatch.setattr(receipts, "MAX_BYTES", len(run.data) - 1)
    with pytest.raises(ProgramError, match="receipt would pass"):
        sign(run)
    refused(run.data, "larger than")


@pytest.mark.parametrize(
    "respell",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.decode().encode("utf-16"),
        lambda data: data.rstrip(),
        lambda data: data + b"\n",
        lambda data: data.replace(b"1e-05", b"1E-5"),
        lambda data: data.replace(b"\\u00f6", "ö".encode()),
        lambda data: json.dumps(dict(reversed(json.loads(data).items())), indent=2).encode(),
    ],
)
def test_another_spelling_is_refused_as_such(run, respell):
    refused(respell(run.data), "is respelt: its signatures hold")


def test_signatures_can_be_neither_dropped_nor_added(run):
    content = json.loads(run.data)
    given = content["signatures"]
    for signatures in [{}, {"0": given["0"]}, {**given, "3": given["0"]}, {**given, "00": "ab"}]:
        refused(spelt({**content, "signatures": signatures}), "one signature for each signer")
    swapped = {**given, "0": given["1"], "1": given["0"]}
    refused(spelt({**content, "signatures": swapped}), "signature of party 0 does not hold")


def test_what_is_no_receipt(run):
    head = b'{"format": "mpcnet receipt", "job": '
    for data in [b"", b"\xff", b"[]", b"{}", b'{"format": []}', b"[" * 100_000, run.data[:-3]]:
        refused(data, "is no receipt")
    for value in [b"[" * 32 + b"]" * 32, b"NaN", b"1e999", b"9" * 5000, b'"\\ud800"']:
        refused(head + value + b"}", "is no receipt")
    refused(run.data.replace(b'"facts": {},', b'"facts": {"a": 1}, "facts": {},'), "a key twice")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"signers": [0, 1]}, "not all parties but the job's dealer"),
        ({"signers": [0, 1, 1, 2]}, "not all parties but the job's dealer"),
        ({"signers": [0], "job": {"dealer": 1}}, "'signers'"),
        ({"signers": [0, 2], "job": {"dealer": 1}}, "held by a party that did not compute"),
        ({"note\n\x1b[2J": 1}, r"'note\\n\\x1b"),
        ({"links": {"other": "a" * 64}}, "'links"),
        ({"version": "1"}, "wrong type"),
        ({"version": True}, "wrong type"),
        ({"version": 0}, "no such version"),
    ],
)
def test_valid_signatures_do_not_make_a_receipt_valid(run, change, words):
    refused(signed_again({**json.loads(run.data), **change}, run.keys), words)


def test_one_key_cannot_sign_for_two_parties(run):
    content = json.loads(run.data)
    content["roster"][2]["certificate"] = content["roster"][0]["certificate"]
    refused(signed_again(content, [*run.keys[:2], run.keys[0]]), "the same certificate")


def test_an_input_is_signed_by_its_owner(run):
    content = json.loads(run.data)
    content["inputs"][0] = receipts.sign_record(RECORD, run.parties[0].signer).model_dump()
    refused(signed_again(content, run.keys), "input of party 1 that this party did not sign")


def test_a_later_version_is_told_from_an_edit(run):
    later = {**json.loads(run.data), "version": 2, "news": []}
    refused(spelt(later), "does not hold")
    with pytest.raises(InputError, match="upgrade"):
        receipts.decode(signed_again(later, run.keys), "receipt.json")


def test_a_commitment_file(run):
    owner, signed = run.parties[1], run.statement.inputs[0]
    data = receipts.encode_commitment(signed, owner.certificate)
    assert receipts.decode_commitment(data, "train.json") == signed
    assert receipts.decode_either(data, "train.json").der == owner.certificate
    assert [signed.signed_by(party.certificate) for party in run.parties] == [False, True, False]
    refused(data, "is no receipt")
    for at in range(len(data)):
        with pytest.raises(IntegrityError, match=r"^train\.json"):
            receipts.decode_commitment(
                data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], "train.json"
            )
