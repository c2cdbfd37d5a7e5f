"""`mpcnet verify`: what a receipt states, and whether all that it is compared with fits.

A mismatch is an IntegrityError that names the file. What could not be compared is said too. No
kernel is loaded unless a commitment is to be opened.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mpcnet.commitments.chain import Chain, Found, follow, read, recipients
from mpcnet.commitments.receipts import Commitment, Receipt
from mpcnet.commitments.records import Record
from mpcnet.commitments.store import Store
from mpcnet.config import yaml_file
from mpcnet.config.party_file import PartyFile, load_party
from mpcnet.errors import ConfigError, IntegrityError
from mpcnet.net import identity, terms
from mpcnet.net.control import printable

if TYPE_CHECKING:
    from mpcnet.config.job_file import Job

FINDINGS_FORMAT = 1

_ANYONE = (
    "who holds these certificates. Anyone can make one in any name, so compare each fingerprint "
    "with its party's own, or give --roster"
)


@dataclass(frozen=True)
class Request:
    """What to compare a receipt with. A `party` comes with its `config` and a `job`."""

    roster: Sequence[Path]
    job: Path | None
    given: Sequence[Path]
    model: Path | None
    predictions: Path | None
    party: int | None
    config: Path | None
    inputs: Mapping[str, Path]


def examine(path: Path, request: Request) -> dict[str, Any]:
    """The findings as plain data, if all fits."""
    document, own = read(path), None
    if request.party is not None and request.config is not None:
        own = load_party(request.config, request.party)
    roster = Roster.read(request.roster, own) if request.roster or own else None
    if isinstance(document, Receipt):
        findings = _of_receipt(Found(path, document.statement), request, own, roster)
    else:
        findings = _of_commitment(path, document, request, roster)
    if roster is None:
        findings["unchecked"].insert(0, _ANYONE)
    else:
        findings["checked"].insert(0, "the certificates that signed are the roster's")
    return {"format": FINDINGS_FORMAT, **findings}


def _of_receipt(
    first: Found, request: Request, own: PartyFile | None, roster: "Roster | None"
) -> dict[str, Any]:
    chain, checked = follow(first, request.given, Store.of(own).folder if own else None)
    unchecked = [] if roster is None else roster.compare(chain)
    for link, found in chain.links.items():
        if found is None:
            unchecked.append(f"the {link}'s receipt, which was not found; name it with --with")
        else:
            checked.append(f"the {link}'s receipt is intact, and fits this one")
    job = owner = None
    if request.job is not None:
        from mpcnet.config.job_file import load_job

        job = load_job(request.job)
        found = _compare_job(chain, job)
        checked.append(f"{job.path} is the job of {found.name}")
    else:
        unchecked += [
            f"that {printable(party)}, which did not sign, was the agreed dealer; give --job"
            for party in first.statement.roster
            if party.id not in first.statement.signers
        ]
    if own or request.model or request.predictions:
        from mpcnet.tasks.verify import evidence

        if own and job and found:
            own = evidence.narrowed(found, job, own, request.inputs)
            checked += evidence.check_inputs(chain, found, job, own)
            owner = (job, own) if job.predicts else None
        if request.model:
            checked.append(evidence.check_model(chain, request.model))
        if request.predictions:
            said, rest = evidence.check_predictions(chain, request.predictions, owner)
            checked, unchecked = [*checked, said], [*unchecked, *rest]
    links = {
        link: {"digest": digest, "receipt": (found := chain.links[link]) and _stated(found)}
        for link, digest in first.statement.links.items()
    }
    return {**_stated(first), "links": links, "checked": checked, "unchecked": unchecked}


def _of_commitment(
    path: Path, commitment: Commitment, request: Request, roster: "Roster | None"
) -> dict[str, Any]:
    if request.job or request.given or request.model or request.predictions:
        raise ConfigError(
            f"{path} is a commitment, which takes only --roster; to see that a run used it, verify "
            "that run's receipt and name this file with --with"
        )
    owner = commitment.record.holders[0]
    if roster is not None:
        roster.compare_commitment(commitment, path)
    return {
        "file": str(path),
        "digest": commitment.record.digest,
        **dict.fromkeys(("task", "protocol", "job")),
        "roster": [_party(owner, "", commitment.der, True)],
        "inputs": [_record(commitment.record, owner, None)],
        "outputs": [],
        "links": {},
        "checked": [],
        "unchecked": [],
    }


def _stated(found: Found) -> dict[str, Any]:
    statement = found.statement
    return {
        "file": str(found.path),
        "digest": statement.digest,
        "task": statement.task,
        "protocol": statement.protocol,
        "job": statement.job,
        "roster": [
            _party(x.id, x.name, x.der, x.id in statement.signers) for x in statement.roster
        ],
        "inputs": [_record(x.record, x.record.holders[0], None) for x in statement.inputs],
        "outputs": [_record(x, None, recipients(x)) for x in statement.outputs],
    }


def _party(party: int, name: str, certificate: bytes, signed: bool) -> dict[str, Any]:
    fingerprint = identity.fingerprint(certificate)
    return {"id": party, "name": name, "fingerprint": fingerprint, "signed": signed}


def _record(record: Record, owner: int | None, to: list[int] | None) -> dict[str, Any]:
    return {
        "name": record.what,
        "owner": owner,
        "to": to,
        "digest": record.digest,
        "values": sum(item.size for item in record.items),
        "shapes": {item.name: item.shape for item in record.items},
    }


@dataclass(frozen=True)
class Roster:
    """Certificates that the user trusts: those of a party file, and any others."""

    file: PartyFile | None
    loose: dict[bytes, Path]

    @classmethod
    def read(cls, paths: Sequence[Path], default: PartyFile | None) -> "Roster":
        """From a party file, certificates, and folders of those."""
        files, loose = list[PartyFile](), dict[bytes, Path]()
        for path in paths:
            if path.suffix.lower() in (".yaml", ".yml"):
                files.append(yaml_file.load(path, PartyFile))
                continue
            some = sorted(path.glob("*.pem")) if path.is_dir() else [path]
            if not some:
                raise ConfigError(f"--roster {path} holds no .pem file; name the certificates")
            loose |= {identity.read_certificate(each): each for each in some}
        if len(files) > 1:
            raise ConfigError(
                "--roster takes one party file; name other certificates by themselves"
            )
        return cls(files[0] if files else default, loose)

    def compare(self, chain: Chain) -> list[str]:
        """Every signer is trusted, and nobody who is trusted is left out. Says what is unsure."""
        members = self.file.endpoint().members if self.file else ()
        listed = chain.first.statement.roster
        if self.file and len(members) != len(listed):
            raise IntegrityError(
                f"{chain.first.path} lists {len(listed)} parties, and {self.file.path} lists "
                f"{len(members)}; it is not of this study"
            )
        known = {(member.id, member.name, member.certificate) for member in members}
        for path, statement, _ in chain:
            for party in (statement.roster[signer] for signer in statement.signers):
                if party.der not in self.loose and (party.id, party.name, party.der) not in known:
                    place = f"as {self.file.path} lists it" if self.file else "among those given"
                    raise IntegrityError(
                        f"{path} is signed for {printable(party)} by a certificate that is not "
                        f"{place}; do not trust it, or if that party has renewed its certificate "
                        "since, add the old one with --roster"
                    )
        present = {party.der for found in chain for party in found.statement.roster}
        for path in (path for der, path in self.loose.items() if der not in present):
            raise IntegrityError(
                f"the certificate {path} has no part in {chain.first.path}; do not trust that, "
                "unless the certificate is of another study or time: then leave it out"
            )
        ids = {member.certificate: member.id for member in members}
        spare = len(ids.keys() | self.loose.keys()) > len(listed)
        return self._compare_places(chain, ids) if ids or spare else []

    def _compare_places(self, chain: Chain, ids: Mapping[bytes, int]) -> list[str]:
        """Check that no party signed twice, which an old and a renewed certificate allow."""
        unsure = []
        for path, statement, _ in chain:
            for party in (statement.roster[signer] for signer in statement.signers):
                if (given := self.loose.get(party.der)) is None:
                    continue
                whose = ids.get(party.der, identity.made_for(party.der))
                if whose not in (None, party.id):
                    raise IntegrityError(
                        f"{path} is signed for {printable(party)} by {given}, which is a "
                        f"certificate of party {whose}; do not trust it"
                    )
                if party.der not in ids:
                    unsure.append(f"that {given} belonged to {printable(party)}, as whom it signed")
        return list(dict.fromkeys(unsure))

    def compare_commitment(self, commitment: Commitment, path: Path) -> None:
        members = self.file.endpoint().members if self.file else ()
        owners = [x.certificate for x in members if (x.id,) == commitment.record.holders]
        if commitment.der not in (*owners, *self.loose):
            raise IntegrityError(
                f"{path} is not signed by the certificate given for party "
                f"{commitment.record.holders[0]}; do not trust it"
            )


def _compare_job(chain: Chain, job: "Job") -> Found:
    """The receipt of the job's task, if it states this job."""
    found = chain.of_task(job.task, job.path)
    stated = found.statement.job
    given = job.model_dump(mode="json", exclude_unset=True, exclude={"program"})
    ours = _as_then(_as_meant(job, stated).terms(), stated, given)
    if difference := terms.difference(ours, stated):
        key, here, there = difference
        raise IntegrityError(
            f"{job.path} is not the job of {found.name}: `{key}` is {here}, and was {there}"
        )
    return found


def _as_meant(job: "Job", stated: Any) -> "Job":
    """In release 0.1.0, whose receipts have no `range`, the defaults were Adam and no guard."""
    if "range" in stated:
        return job
    then: dict[str, Any] = {"guard": job.guard and "guard" in job.model_fields_set}
    if job.trains:
        then["train"] = job.train.model_copy(update={"optimizer": job.train.optimizer or "adam"})
    return job.model_copy(update=then)


def _as_then(now: Any, stated: Any, given: Any) -> Any:
    """Terms without the defaults of keys that the receipt's release did not have."""
    if all(isinstance(x, list) and len(x) == len(now) for x in (now, stated, given)):
        return list(map(_as_then, now, stated, given))
    if not (isinstance(now, dict) and isinstance(stated, dict)):
        return now
    given = given if isinstance(given, dict) else {}
    return {
        key: _as_then(value, stated.get(key), given.get(key))
        for key, value in now.items()
        if key in stated or key in given
    }
