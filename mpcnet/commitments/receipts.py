"""Signed documents: an owner's commitment to an input, and the receipt of a run.

Invariants:
- A document is a JSON object with one spelling: ASCII, sorted keys, two spaces of indent, and a
  final line feed. Whatever `decode` accepts, `encode` gives back byte for byte.
- A receipt's digest is that of the canonical form of all but its `signatures`, and is what is
  signed. Its format and version are thus signed too.
- Every version keeps `format`, `version`, the certificates and the signatures where they are, so
  that a later version can be told from an edit.
"""

import base64
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, Field, JsonValue, ValidationError, model_validator

from mpcnet.commitments.records import Digest, Name, Record, Strict, canonical, digest_of
from mpcnet.commitments.signatures import Signer, verifies
from mpcnet.errors import InputError, IntegrityError, ProgramError
from mpcnet.version import VERSION

if TYPE_CHECKING:
    from mpcnet.net import Channel, Member

RECEIPT, COMMITMENT = "mpcnet receipt", "mpcnet commitment"
FORMAT_VERSION = 1
MAX_BYTES = 64 << 20
MAX_DEPTH = 32
MAX_PARTIES = 64

Id = Annotated[int, Field(ge=0, lt=MAX_PARTIES)]
Signature = Annotated[str, Field(max_length=4096)]
Certificate = Annotated[str, Field(max_length=1 << 16)]  # DER, in base64
Link = Literal["training", "prediction"]
Model = TypeVar("Model", bound=BaseModel)


class SignedRecord(Strict):
    """A commitment to an input, with its owner's signature."""

    record: Record
    signature: Signature

    def signed_by(self, certificate: bytes) -> bool:
        message = _record_message(self.record.model_dump(mode="json"), FORMAT_VERSION)
        return verifies(certificate, COMMITMENT, message, self.signature)


class _Certified(Strict):
    certificate: Certificate

    @property
    def der(self) -> bytes:
        return _der(self.certificate)


class Commitment(SignedRecord, _Certified):
    """A signed record as a file of its own."""

    format: str = COMMITMENT
    version: int = FORMAT_VERSION


class Listed(_Certified):
    """A party of the roster. Addresses are left out: they vary by viewpoint."""

    id: Id
    name: Name

    def __str__(self) -> str:
        return f"party {self.id} ({self.name})" if self.name else f"party {self.id}"


class Statement(Strict):
    """What the parties sign. `protocol` is the one that ran, which `--emulate` makes "emulated"."""

    format: str = RECEIPT
    version: int = FORMAT_VERSION
    release: Name = VERSION
    task: Name
    run: Name
    protocol: Name
    job: dict[str, JsonValue]
    roster: Annotated[tuple[Listed, ...], Field(min_length=2, max_length=MAX_PARTIES)]
    signers: Annotated[tuple[Id, ...], Field(min_length=2)]
    inputs: tuple[SignedRecord, ...]
    outputs: tuple[Record, ...]
    facts: dict[str, JsonValue]
    links: dict[Link, Digest]

    @property
    def digest(self) -> str:
        return digest_of(canonical(self.model_dump(mode="json")))

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        """Checks the roster, and that all computing parties sign: no subset can speak for a run."""
        ids = range(len(self.roster))
        if [party.id for party in self.roster] != list(ids):
            raise ValueError("the roster's ids do not count up from 0")
        if len({party.der for party in self.roster}) < len(ids):
            raise ValueError("two parties have the same certificate")
        if self.signers != tuple(i for i in ids if i != self.job.get("dealer")):
            raise ValueError("its signers are not all parties but the job's dealer")
        if any(len(each.record.holders) != 1 for each in self.inputs):
            raise ValueError("an input has more than one owner")
        records = (*(each.record for each in self.inputs), *self.outputs)
        if any(holder not in self.signers for record in records for holder in record.holders):
            raise ValueError("a commitment is held by a party that did not compute")
        return self


class Receipt(Strict):
    """A statement, and the signature of each of its signers, by id."""

    statement: Statement
    signatures: dict[int, Signature]

    @property
    def digest(self) -> str:
        return self.statement.digest

    def encode(self) -> bytes:
        signatures = {str(party): signature for party, signature in self.signatures.items()}
        return _spell({**self.statement.model_dump(mode="json"), "signatures": signatures})


def roster_of(members: Iterable["Member"]) -> tuple[Listed, ...]:
    return tuple(Listed(id=m.id, name=m.name, certificate=_base64(m.certificate)) for m in members)


def sign_record(record: Record, signer: Signer) -> SignedRecord:
    message = _record_message(record.model_dump(mode="json"), FORMAT_VERSION)
    return SignedRecord(record=record, signature=signer.sign(COMMITMENT, message))


def sign_together(channel: "Channel", statement: Statement, signer: Signer) -> Receipt:
    """Every computing party signs its own statement, in one round. All must be the same."""
    content, message = statement.model_dump(mode="json"), bytes.fromhex(statement.digest)
    parts = {key: digest_of(canonical(value)) for key, value in content.items()}
    signatures = {}
    for party, said in channel.publish({**parts, "signed": signer.sign(RECEIPT, message)}).items():
        theirs, who = said if isinstance(said, dict) else {}, channel.members[party]
        if differing := [key for key in parts if theirs.get(key) != parts[key]]:
            raise IntegrityError(
                f"{who} would sign another receipt, which differs in `{differing[0]}`; do not "
                "trust this run, and compare the parties' files"
            )
        signature = theirs.get("signed")
        if not (
            isinstance(signature, str) and verifies(who.certificate, RECEIPT, message, signature)
        ):
            raise IntegrityError(f"{who} did not sign the receipt with its certificate's key")
        signatures[party] = signature
    receipt = Receipt(statement=statement, signatures=signatures)
    data = receipt.encode()
    if len(data) > MAX_BYTES:
        raise ProgramError(
            f"the receipt would pass {MAX_BYTES >> 20} MiB; use fewer, larger inputs and reveals"
        )
    return decode(data, "the receipt")  # so that none is handed out which would not verify


def encode_commitment(signed: SignedRecord, certificate: bytes) -> bytes:
    commitment = Commitment(**dict(signed), certificate=_base64(certificate))
    return _spell(commitment.model_dump(mode="json"))


def decode_commitment(data: bytes, source: object) -> SignedRecord:
    """A commitment file, signed by the certificate in it. Any edit is an IntegrityError."""
    found = _commitment(_parse(data, source, COMMITMENT), data, source)
    return SignedRecord(record=found.record, signature=found.signature)


def decode(data: bytes, source: object) -> Receipt:
    """A receipt, signed by the certificates in it. Any edit is an IntegrityError."""
    return _receipt(_parse(data, source, RECEIPT), data, source)


def decode_either(data: bytes, source: object) -> Receipt | Commitment:
    content = _parse(data, source, RECEIPT, COMMITMENT)
    return (_receipt if content["format"] == RECEIPT else _commitment)(content, data, source)


class _Key(BaseModel):
    certificate: Certificate


class _SignedByOne(_Key):
    """What every version of a commitment has."""

    version: int
    record: Any
    signature: Signature


class _SignedByAll(BaseModel):
    """What every version of a receipt has."""

    version: int
    roster: Annotated[list[_Key], Field(max_length=MAX_PARTIES)]
    signers: Annotated[list[Id], Field(min_length=1, max_length=MAX_PARTIES)]
    signatures: dict[str, Signature]


def _commitment(content: dict[str, Any], data: bytes, source: object) -> Commitment:
    outer = _validate(_SignedByOne, content, source)
    message = _record_message(outer.record, content["version"])
    if not verifies(_der(outer.certificate), COMMITMENT, message, outer.signature):
        raise _changed(source, "its signature does not hold")
    _check_version(outer.version, source)
    commitment = _validate(Commitment, content, source)
    _check_spelling(commitment.model_dump(mode="json"), content, data, source)
    return commitment


def _receipt(content: dict[str, Any], data: bytes, source: object) -> Receipt:
    outer = _validate(_SignedByAll, content, source)
    stated = {key: value for key, value in content.items() if key != "signatures"}
    message = bytes.fromhex(digest_of(canonical(stated)))
    if outer.signatures.keys() != set(map(str, outer.signers)):
        raise _changed(source, "it does not have one signature for each signer")
    signatures = {party: outer.signatures[str(party)] for party in outer.signers}
    for party, signature in signatures.items():
        certificate = _der(outer.roster[party].certificate) if party < len(outer.roster) else b""
        if not verifies(certificate, RECEIPT, message, signature):
            raise _changed(source, f"the signature of party {party} does not hold")
    _check_version(outer.version, source)
    statement = _validate(Statement, stated, source)
    for signed in statement.inputs:
        (owner,) = signed.record.holders
        if not signed.signed_by(statement.roster[owner].der):
            raise IntegrityError(
                f"{source} has an input of party {owner} that this party did not sign; do not "
                "trust it"
            )
    understood = {**statement.model_dump(mode="json"), "signatures": outer.signatures}
    _check_spelling(understood, content, data, source)
    return Receipt(statement=statement, signatures=signatures)


def _parse(data: bytes, source: object, *formats: str) -> dict[str, Any]:
    """A document of bounded size and depth, as plain data that `canonical` accepts."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(mapping := dict(pairs)) < len(pairs):
            raise _changed(source, "it has a key twice")
        return mapping

    wanted = " or ".join(name.split()[-1] for name in formats)
    if len(data) > MAX_BYTES:
        raise IntegrityError(f"{source} is no {wanted}: it is larger than {MAX_BYTES >> 20} MiB")
    try:
        content = json.loads(data, object_pairs_hook=unique)
        # Text with half a surrogate pair, and numbers that are not finite, fail here.
        json.dumps(content, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict) or content.get("format") not in formats or _deep(content):
        raise IntegrityError(
            f"{source} is no {wanted}, or is damaged; name the file as mpcnet wrote it"
        )
    return content


def _deep(content: object) -> bool:
    level: list[Any] = [content]
    for _ in range(MAX_DEPTH):
        inner = (x for each in level for x in (each.values() if isinstance(each, dict) else each))
        level = [x for x in inner if isinstance(x, dict | list)]
    return bool(level)


def _validate(model: type[Model], content: dict[str, Any], source: object) -> Model:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = ascii(".".join(map(str, first["loc"]))[:100])
        raise _changed(
            source,
            f"{where} is missing or not valid" if first["loc"] else str(first["ctx"]["error"]),
        ) from None


def _check_version(version: int, source: object) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{source} is of a later format than mpcnet {VERSION} reads; upgrade mpcnet to check it"
        )
    if version != FORMAT_VERSION:
        raise _changed(source, "there is no such version")


def _check_spelling(understood: object, content: object, data: bytes, source: object) -> None:
    if canonical(understood) != canonical(content):
        raise _changed(source, "a value is missing or of the wrong type")
    if _spell(content) != data:
        raise IntegrityError(
            f"{source} is respelt: its signatures hold, but its line ends, encoding, spaces or "
            "order are not as mpcnet wrote them; get a copy that no editor or transfer has changed"
        )


def _changed(source: object, why: str) -> IntegrityError:
    return IntegrityError(
        f"{source} is not as mpcnet wrote it: {why}; do not trust it, and ask for the original"
    )


def _spell(content: object) -> bytes:
    return json.dumps(content, sort_keys=True, indent=2, allow_nan=False).encode() + b"\n"


def _record_message(record: object, version: object) -> bytes:
    return canonical([version, digest_of(canonical(record))])


def _base64(der: bytes) -> str:
    return base64.b64encode(der).decode()


def _der(text: str) -> bytes:
    """The bytes of a text in canonical base64, or no bytes for any other text."""
    try:
        der = base64.b64decode(text)
    except ValueError:
        return b""
    return der if _base64(der) == text else b""
