"""Receipts, commitments and openings, signed or checksummed anew, and the YAML files."""

import base64
import contextlib
import json
import tempfile
from functools import cache
from pathlib import Path

import yaml
from support.formats import FIXTURES
from support.fuzz.stored import changed_container
from support.receipts import digest, identity, spelt

from mpcnet.cli.verify import _lines
from mpcnet.commitments import pedersen
from mpcnet.commitments.records import canonical, digest_of
from mpcnet.commitments.store import decode_opening
from mpcnet.config.job_file import load_job
from mpcnet.config.party_file import load_party
from mpcnet.errors import Error
from mpcnet.tasks.verify.verifying import Request, examine

STUDY = FIXTURES / "committed"
STORE = STUDY / "commitments0"


@cache
def _signers():
    """Each party's certificate in base64, and its key."""
    with tempfile.TemporaryDirectory() as folder:
        made = [identity(Path(folder, f"{party}.key")) for party in range(3)]
        return [(base64.b64encode(x.certificate).decode(), x.signer) for x in made]


def _receipts():
    contents = (json.loads(path.read_bytes()) for path in STORE.glob("*.receipt.json"))
    return {content["task"]: content for content in contents}


def _signed(record, version, party):
    message = canonical([version, digest_of(canonical(record))])
    return _signers()[party][1].sign("mpcnet commitment", message)


def _verified(content, **request):
    """Whether `mpcnet verify` takes the document. What it would print must be inert."""
    nothing = {"roster": [], "given": [], "inputs": {}}
    nothing |= dict.fromkeys(("job", "model", "predictions", "party", "config"))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "document.json")).write_bytes(content)
        try:
            findings = examine(path, Request(**nothing | request))
        except Error:
            return False
    assert all(line.isprintable() for line in _lines(findings))
    return True


def _edited(choose, original):
    """Without new signatures, no change at all is taken."""
    edited = choose.pick(
        [spelt(choose.changed(original, json=True)), choose.damaged(spelt(original))]
    )
    accepted = _verified(edited)
    assert accepted == (edited == spelt(original))
    return accepted


def receipts(choose):
    task = choose.pick(["train", "predict"])
    original = _receipts()[task]
    if choose.below(4) == 3:
        return _edited(choose, original)
    roster = [x | {"certificate": _signers()[x["id"]][0]} for x in original["roster"]]
    content = {key: x for key, x in original.items() if key != "signatures"} | {"roster": roster}
    part = choose.pick(["", "", "facts", "outputs", "inputs", "job"])
    if part:
        content[part] = choose.changed(content[part], json=True)
    elif not isinstance(content := choose.changed(content, json=True), dict):
        return _verified(spelt(content))
    with contextlib.suppress(LookupError, TypeError):  # what is too broken stays unsigned
        for each in content["inputs"]:
            each["signature"] = _signed(each["record"], 1, each["record"]["holders"][0])
    message = bytes.fromhex(digest(content))
    signatures = {str(n): x.sign("mpcnet receipt", message) for n, (_, x) in enumerate(_signers())}
    file = {"model": STUDY / "model.safetensors"}
    if task == "predict":
        file = {"predictions": STUDY / "predictions.csv"}
    job = choose.pick([None, STUDY / "train.yaml"])
    return _verified(spelt(content | {"signatures": signatures}), given=[STORE], job=job, **file)


def commitments(choose):
    original = json.loads((STORE / "train.json").read_bytes())
    if choose.below(4) == 3:
        return _edited(choose, original)
    content = choose.changed(original | {"certificate": _signers()[0][0]}, json=True)
    if isinstance(content, dict):
        content["signature"] = _signed(content.get("record"), content.get("version"), 0)
    return _verified(spelt(content))


def openings(choose):
    """One that opens a revealed result's commitment has that result's values."""
    data = choose.pick(sorted(STORE.glob("*.opening"))).read_bytes()
    original = decode_opening(data, "an opening")
    try:
        opening = decode_opening(changed_container(choose, data), "an opening")
    except Error:
        return False
    values = opening.values
    if values and pedersen.opens(opening.record, values, opening.seeds, opening.points):
        if opening.record == original.record:
            assert all((x == original.values[name]).all() for name, x in values.items())
        return True
    return not values


def settings(choose):
    """A job file or a party file is refused with one printable line, or else can be compared."""
    source = choose.pick(["replicated/party0.yaml", "replicated/job.yaml", "committed/audit.yaml"])
    tree = yaml.safe_load((FIXTURES / source).read_text())
    if "train" in tree:
        layers = [{"conv2d": {"out_channels": 2, "kernel_size": [3, 1]}}, "flatten", {"linear": 1}]
        tree["model"] = {"kind": "network", "layers": [{"residual": ["relu"]}, *layers]}
    text = yaml.safe_dump(
        choose.changed(tree, json=True), default_flow_style=choose.pick([False, None])
    )
    at = choose.below(len(text))
    extra = choose.pick(
        ["", "", "", "", "&a ", "*a", "!!set ", "<<: ", "? ", "\xa0", "[" * 30, "|\n"]
    )
    content = (text[:at] + extra + text[at:]).encode()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file.yaml")
        path.write_bytes(choose.pick([content, content, choose.damaged(content)]))
        try:
            if "party" in source:
                load_party(path, 0)
            else:
                canonical(load_job(path).terms())
        except Error as error:
            printable = str(error).isprintable()
        else:
            return True
    assert printable
    return False
