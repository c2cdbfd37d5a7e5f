"""An owner's side of its inputs: which commitment each must match, and whether it still does."""

from collections.abc import Callable
from functools import partial

from mpcnet.commitments import pedersen, receipts
from mpcnet.commitments.records import Opening, Plain, Record
from mpcnet.commitments.signatures import Signer
from mpcnet.commitments.store import Store
from mpcnet.config.job_file import Job
from mpcnet.config.party_file import PartyFile
from mpcnet.errors import IntegrityError
from mpcnet.net.identity import read_certificate
from mpcnet.observer import Observer

Make = Callable[[bytes], Plain]  # from a commitment's salt

BOUND_ADVICE = (
    "To commit to an input for which the program gives a `bound`, state the same `bound` beside "
    "its path in the party file"
)


class Owner:
    """A party's signing key and store of commitments. Both are tested before it connects."""

    def __init__(self, job: Job, file: PartyFile) -> None:
        self.id, self.store = file.id, Store.of(file)
        self.certificate = read_certificate(file.parties[file.id].certificate)
        self.signer = Signer(file.key, self.certificate)
        self._job, self._file = job, file
        self.store.prepare()

    def bound(self, name: str, digest: str | None = None) -> Opening | None:
        """The commitment that an input must match: the given, the pinned or the latest one."""
        digest = digest or self._job.commitments.get(self.id, {}).get(name)
        if digest is None and (record := self.store.standing(name)):
            digest = record.digest
        return self.store.own_opening(digest, self.id, f"input {name!r}") if digest else None

    def fitting(self, opening: Opening, make: Make) -> Plain | None:
        """The encoded input, or None if it differs from what was committed."""
        seed = opening.seeds[self.id]
        plain = make(pedersen.salt(seed))
        return plain if pedersen.content(plain, seed) == opening.record.content else None

    def checked(self, name: str, opening: Opening, make: Make) -> Plain:
        if (plain := self.fitting(opening, make)) is not None:
            return plain
        source = self._file.source(name) if name in self._file.inputs else f"input {name!r}"
        advice = "restore it"
        if not self._job.audits:
            advice += f", or run `mpcnet commit --id {self.id}` to commit to it as it is"
            advice += " and pin that" * (name in self._job.commitments.get(self.id, {}))
        then, now = opening.record.about, make(pedersen.salt(opening.seeds[self.id])).about
        if any(then.get(key) != now.get(key) for key in ("imported", "keys")):
            raise IntegrityError(
                f"the commitment {opening.record.digest[:16]}… to {source} was made for a kind of "
                "model that takes a table in another form; set that model.kind again"
                + advice.removeprefix("restore it")
            )
        if self._job.program is not None:
            advice += f". {BOUND_ADVICE}"
        raise IntegrityError(
            f"{source}, as this job reads it, differs from its commitment "
            f"{opening.record.digest[:16]}…; {advice}"
        )

    def bring(
        self, name: str, make: Make, digest: str | None, observer: Observer
    ) -> tuple[Opening, Plain]:
        """An input for a run, under the commitment that it must match, or else under a new one."""
        if opening := self.bound(name, digest):
            return opening, self.checked(name, opening, make)
        opening, plain = self.commit(name, make, observer)
        if name in self._file.inputs and not self._job.predicts:
            observer.notice(
                f"party {self.id} has committed to its input {name!r} for this run alone; "
                f"`mpcnet commit --id {self.id}` makes a commitment that lasts"
            )
        return opening, plain

    def commit(self, name: str, make: Make, observer: Observer) -> tuple[Opening, Plain]:
        progress = partial(observer.progress, activity=f"committing to {name}")
        opening, plain = pedersen.commit(name, self.id, make, progress)
        self.store.keep(opening)
        return opening, plain

    def sign(self, record: Record) -> receipts.SignedRecord:
        """Each run signs afresh, so that a commitment outlives a certificate."""
        return receipts.sign_record(record, self.signer)
