"""One run's commitments: it checks each input as it is shared, and commits to the results.

Invariants:
- No input is handed to a task before the proof has held on those very shares.
- All that the ledger keeps but its openings is public, and the same at every party.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from pydantic import JsonValue, ValidationError

from mpcnet.commitments import pedersen, receipts, results
from mpcnet.commitments.collector import Collector
from mpcnet.commitments.owner import Make, Owner
from mpcnet.commitments.proof import Prover
from mpcnet.commitments.receipts import Receipt, SignedRecord
from mpcnet.commitments.records import Opening, Plain, Record, digest_of
from mpcnet.config.job_file import Job
from mpcnet.crypto.vectors import POINT_BYTES
from mpcnet.errors import IntegrityError, PeerIntegrityError
from mpcnet.kernels.jit import Words
from mpcnet.observer import Observer
from mpcnet.online import Party
from mpcnet.online.fixed import Fixed
from mpcnet.online.meter import Meter
from mpcnet.online.witness import Opened

MAX_VALUES = 1 << 31  # of one commitment
MAX_BLOCKS = 1 << 24  # the proof's masks hide sums of so many


@dataclass(frozen=True, repr=False)
class CheckedInput:
    """An owner's input as checked shares. Only the owner has the `salt`."""

    record: Record
    values: dict[str, Fixed]
    salt: bytes | None


@dataclass(frozen=True, repr=False)
class _Claim:
    """A commitment's public side and, at its owner, the committed values and the seed."""

    signed: SignedRecord
    points: bytes
    plain: Plain | None
    seed: bytes | None


def of(party: Party) -> "Ledger | None":
    """The ledger of a job with `commit: true`."""
    return witness if isinstance(witness := party.engine.witness, Ledger) else None


class Ledger(Collector):
    """The commitments of one run. Its `facts` and `links` go in the receipt.

    `owner` has this party's key and its stored commitments, unless this is a `dry_run.DryLedger`.
    `carried` is what the run's checkpoints save beside its state.
    """

    def __init__(
        self,
        prover: Prover,
        job: Job,
        owner: Owner | None,
        observer: Observer,
        carried: dict[str, Any],
    ) -> None:
        self.prover, self.job, self.owner = prover, job, owner
        self.engine = engine = prover.engine
        self.opened: list[Opened] = []
        self.inputs: dict[str, SignedRecord] = {}  # by owner and name
        self.facts: dict[str, JsonValue] = {}
        self.links: dict[receipts.Link, str] = {}
        self.training: Receipt | None = None
        # The model that this run has trained, and its header's digest
        self.model: tuple[Mapping[str, Fixed], str] | None = None
        self._unused = {(x, name) for x, pins in job.commitments.items() for name in pins}
        self.meter = Meter(engine.channel)
        self.loaded = self.meter.read()  # up to the end of the last check
        self._observer = observer
        self._recalled: list[JsonValue] = []
        engine.witness = self
        # A run that resumes is held to the inputs of the attempts before it.
        self._earlier: dict[str, Any] = carried.get("ledger", {"inputs": {}, "facts": {}})
        self._digests: dict[str, str] = {}
        carried["ledger"] = {"inputs": self._digests, "facts": self.facts}

    def reveal(self, x: Fixed, to: Sequence[int], what: str, words: Words | None) -> None:
        self.opened.append(
            Opened(what, tuple(sorted(to)), x, None if words is None else words.copy())
        )

    def admit(
        self,
        name: str,
        owners: Sequence[int],
        make: Make | None,
        wanted: Mapping[int, str] | None = None,
    ) -> dict[int, CheckedInput]:
        """Share and check each owner's input. An owner passes `make`, which encodes it with a salt.

        `wanted` has the digests of the commitments that the inputs must be under.
        """
        held = {}
        for owner, claim in self._claims(name, owners, make, wanted or {}).items():
            record, plain = claim.signed.record, claim.plain
            values = {}
            size = 32 * sum(item.size for item in record.items)
            self.engine.protocol.require_memory(size, f"sharing input {name!r} of party {owner}")
            for item in record.items:
                words = None
                if plain is not None:
                    convert = partial(pedersen.as_words, plain.arrays[item.name].integers)
                    words = self.engine.protocol.local_words(item.shape, convert)
                values[item.name] = Fixed.of_words(
                    self.engine, owner, item.shape, words, item.scale, item.top
                )
            self._check(claim, list(values.values()))
            held[owner] = CheckedInput(record, values, claim.seed and pedersen.salt(claim.seed))
        return held

    def collected(self, name: str, owner: int, shares: list[Fixed], plain: Plain) -> None:
        claim = self._claims(name, [owner], lambda _: plain, {})[owner]
        record = claim.signed.record
        if (record.items, record.about) != (plain.items, plain.about):
            self.refuse(owner, f"has committed to an input {name!r} of another form")
        self._check(claim, shares)

    def _claims(
        self, name: str, owners: Sequence[int], make: Make | None, wanted: Mapping[int, str]
    ) -> dict[int, _Claim]:
        engine, me = self.engine, self.engine.channel.id
        self._observer.stage(f"checking {name} against its commitments")
        text = opening = plain = None
        known = self._earlier["inputs"] | self._digests
        earlier = {x: known.get(f"{x} {name}") for x in owners}
        wanted = {x: digest for x in owners if (digest := wanted.get(x) or earlier[x])}
        if me in owners:
            assert make is not None
            signed, opening, plain = engine.channel.offload(self._own, name, make, wanted.get(me))
            text = signed.model_dump_json()
        said, claims = engine.channel.publish(text), {}
        for owner in owners:
            signed = self._parse(name, owner, said[owner])
            self._authenticate(signed, wanted.get(owner))
            record, mine = signed.record, opening if owner == me else None
            size = POINT_BYTES * sum(pedersen.block_counts(record.items, record.width))
            points = self.prover.broadcast([owner], mine.points if mine else b"", size)[owner]
            if digest_of(points) != record.points:
                self.refuse(owner, f"sent other points than its commitment to {name!r} has")
            behind = (plain, mine.seeds[me]) if mine else (None, None)
            claims[owner] = _Claim(signed, points, *behind)
        return claims

    def _parse(self, name: str, owner: int, text: object) -> SignedRecord:
        try:
            signed = SignedRecord.model_validate_json(text if isinstance(text, str) else "")
        except ValidationError:
            self.refuse(owner, f"sent no valid commitment to its input {name!r}")
        record = signed.record
        if (record.what, record.holders) != (name, (owner,)):
            self.refuse(owner, f"sent a commitment to something other than its input {name!r}")
        if (
            sum(item.size for item in record.items) > MAX_VALUES
            or sum(pedersen.block_counts(record.items, record.width)) > MAX_BLOCKS
        ):
            self.refuse(owner, f"has committed to over the limit of {MAX_VALUES:,} values")
        return signed

    def _check(self, claim: _Claim, shares: Sequence[Fixed]) -> None:
        record, own = claim.signed.record, None
        (owner,) = record.holders
        if claim.plain is not None and claim.seed is not None:
            own = [x.integers for x in claim.plain.arrays.values()], claim.seed
        what = f"whether input {record.what!r} of party {owner} is what was committed"
        if not self.prover.holds(record, claim.points, shares, own, what):
            self.refuse(owner, f"has shared an input {record.what!r} that is not what it committed")
        self.inputs[key := f"{owner} {record.what}"] = claim.signed
        self._digests[key] = record.digest
        self._unused.discard((owner, record.what))
        self.loaded = self.meter.read()

    def refuse(self, owner: int, problem: str) -> NoReturn:
        """All parties stop, and blame this owner."""
        who = self.engine.channel.members[owner]
        self.engine.fail_together(
            PeerIntegrityError(f"{who} {problem}; nothing was released", owner)
        )

    def check_model(
        self, training: Receipt, opening: Opening, values: Mapping[str, Fixed], header: str
    ) -> None:
        """Check a saved model's shares and its header's digest against the training's receipt."""
        record, engine = opening.record, self.engine
        self._observer.stage("checking the model against its commitment")
        if self.job.model.receipt not in (None, training.digest):
            problem = "the parties' model.shares hold another model than the job pins"
            engine.fail_together(IntegrityError(f"{problem}; name those of the pinned run"))
        if record.about.get("header") != header or not results.holds(self.prover, opening, values):
            engine.fail_together(
                IntegrityError(
                    "the parties' model.shares do not hold the model that training committed to, "
                    "so at least one was changed; restore each from a backup, or train again"
                )
            )
        self.training, self.links["training"] = training, training.digest
        self.facts["model"] = record.digest
        self.keep(training)
        self.loaded = self.meter.read()

    def model_lacks(self, tensor: str) -> bool:
        """Whether this run has checked a trained model, and that has no tensor of this name."""
        if self.training is None:
            return False
        records = (x for x in self.training.statement.outputs if x.what == "model")
        return all(item.name != tensor for record in records for item in record.items)

    def recall(self, record: Record) -> dict[str, Fixed]:
        """An earlier run's result as checked shares, from the parties' stored summands."""
        engine, opening = self.engine, self._opening_of(record)
        values = results.recall(self.prover, opening)
        if not results.holds(self.prover, opening, values):
            engine.fail_together(
                IntegrityError(
                    f"the parties' openings do not give the committed {record.what}; restore each "
                    "party's commitments folder from a backup"
                )
            )
        self._recalled.append(record.digest)
        self.facts["recalled"] = self._recalled
        self.loaded = self.meter.read()
        return values

    def state(self, name: str, fact: JsonValue) -> None:
        """Record an owner's choice in the receipt. A resumed run must make the same choice."""
        if self._earlier["facts"].get(name, fact) != fact:
            self.engine.fail_together(
                IntegrityError(
                    f"this run differs from the one that it resumes in its {name!r}, so an owner "
                    "has chosen other rows or settings; start it again with --restart"
                )
            )
        self.facts[name] = fact

    def settle(self) -> None:
        """After the task, stop if the job pins an input that was never used."""
        for party, name in sorted(self._unused):
            problem = f"pins input {name!r} of party {party}, which the run never used; remove it"
            self.engine.fail_together(self.job.error(("commitments",), problem))

    def all_opened(self) -> list[Opened]:
        """Every reveal of the run, in order."""
        return self.opened

    def keep(self, receipt: Receipt) -> None:
        """Store a receipt that this run builds on."""
        self._owner.store.keep_receipt(receipt)

    def sign(self, run: str, made: Sequence[Opening]) -> Receipt | None:
        """The run's receipt, which all parties sign, with the commitments that it has `made`."""
        channel = self.engine.channel
        statement = receipts.Statement(
            task=self.job.task,
            run=run,
            protocol=self.engine.protocol.name,
            job=self.job.terms(),
            roster=receipts.roster_of(channel.members),
            signers=channel.group,
            inputs=tuple(self.inputs.values()),
            outputs=tuple(opening.record for opening in made),
            facts=self.facts,
            links=self.links,
        )
        return receipts.sign_together(channel, statement, self._owner.signer)

    @property
    def _owner(self) -> Owner:
        assert self.owner is not None
        return self.owner

    def _own(
        self, name: str, make: Make, digest: str | None
    ) -> tuple[SignedRecord, Opening, Plain]:
        """This party's input, under the commitment with that digest if one is given."""
        opening, plain = self._owner.bring(name, make, digest, self._observer)
        return self._owner.sign(opening.record), opening, plain

    def _opening_of(self, record: Record) -> Opening:
        """This party's opening of an earlier run's result."""
        return self._owner.store.own_opening(record.digest, self._owner.id, f"the {record.what}")

    def _authenticate(self, signed: SignedRecord, digest: str | None) -> None:
        """All parties stop unless the owner has signed it, and it is the one that is expected."""
        name, (owner,) = signed.record.what, signed.record.holders
        if not signed.signed_by(self.engine.channel.members[owner].certificate):
            self.refuse(owner, f"has not signed its commitment to {name!r}")
        pin = self.job.commitments.get(owner, {}).get(name)
        if {digest, pin} - {None, signed.record.digest}:
            whose = "the job pins" if pin else "it brought before"
            self.refuse(owner, f"has brought another commitment to {name!r} than {whose}")
