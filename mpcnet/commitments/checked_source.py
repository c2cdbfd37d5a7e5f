"""The owners' committed examples as checked shares, and which of their rows a job uses.

Invariants:
- Whatever an owner publishes after its commitment is held to the record or, in secret, to the
  shares: its layout, and the places of its matched rows.
- Each check on shares opens one bit, which is 0 among honest owners.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np
from pydantic import JsonValue, ValidationError

from mpcnet.commitments import encoding, ledger
from mpcnet.commitments.encoding import About
from mpcnet.commitments.ledger import CheckedInput
from mpcnet.commitments.receipts import Receipt
from mpcnet.commitments.records import Plain, digest_of
from mpcnet.commitments.standardizing import AT_ONCE
from mpcnet.data import alignment
from mpcnet.data.dataset import FILLS
from mpcnet.data.own_data import Layout, OwnExamples, Rows
from mpcnet.data.source import DataSource
from mpcnet.errors import IntegrityError
from mpcnet.online.fixed import Fixed

_PLACES_AT_ONCE = 1 << 21  # in a public message
_SHARE_BYTES = 24  # of a value, at most


@dataclass(frozen=True, repr=False)
class CommittedArrays:
    """An owner's committed arrays. `places` has the rows in use, or is None if all are."""

    about: About
    arrays: Mapping[str, Fixed]
    places: Rows | None = None

    def rows(self, name: str, rows: Rows | None = None) -> Fixed:
        """An array's rows that are in use, or some of those."""
        if self.places is not None:
            rows = self.places if rows is None else self.places[rows]
        return self.arrays[name] if rows is None else self.arrays[name][rows]


def is_zero(x: Fixed) -> Fixed:
    below = x.below((0, 1))
    return Fixed.from_bits(x.engine, below[:1] ^ below[1:])[0]


def other_than_zero(x: Fixed) -> Fixed:
    """How many of these integers are not 0."""
    flat = x.reshape((int(np.prod(x.shape)),))
    count = Fixed.public(x.engine, flat.shape, 0)
    for start in range(0, flat.shape[0], AT_ONCE):
        count -= is_zero(flat[start : start + AT_ONCE]).sum((0,), True)
    return count


@dataclass(eq=False, repr=False)
class CheckedSource(DataSource):
    """The constructor shares each owner's examples, and checks them against its commitment.

    An audit gives the receipt of the `earlier` run whose examples it prepares again.
    """

    earlier: Receipt | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        party, book = self.party, ledger.of(self.party)
        assert book is not None
        self.ledger, self._earlier = book, self.earlier.statement if self.earlier else None
        self._wanted = [x.record for x in self._earlier.inputs] if self._earlier else []
        held = self.admit(self.job.task, self.data.owners, self._make)
        self._salt = held[party.id].salt if party.id in held else None
        self.parts = {
            owner: CommittedArrays(self._about(owner, x), x.values) for owner, x in held.items()
        }

    def admit(
        self, name: str, owners: Sequence[int], make: Callable[[bytes], Plain]
    ) -> dict[int, CheckedInput]:
        wanted = {x.holders[0]: x.digest for x in self._wanted if x.what == name}
        return self.ledger.admit(name, owners, make if self.party.id in owners else None, wanted)

    @property
    def fits_joint_means(self) -> bool:
        """Whether gaps get joint means. An audited training may have used each owner's own."""
        joint = alignment.fits_joint_means(self.job)
        return joint and not self.ledger.model_lacks(f"coding/{FILLS}")

    def fills(self, owner: int) -> Fixed | None:
        """The values that replace an owner's missing numbers, as one row."""
        return self.coding.get(FILLS, self.coding.get(f"fills.{owner}"))

    def refuse(self, owner: int, deed: str) -> NoReturn:
        self.ledger.refuse(owner, deed)

    def require_memory(self, values: int, owner: int) -> None:
        purpose = f"holding the examples of party {owner} as shares"
        self.engine.protocol.require_memory(_SHARE_BYTES * values, purpose)

    def refuse_as_changed(self, deed: str) -> NoReturn:
        """Stop because an owner did otherwise than in the earlier run. Which one is unknown."""
        owners = " or ".join(str(self.engine.channel.members[x]) for x in self.data.owners)
        problem = f"{owners} {deed} than in the run of task {self.job.task}; nothing was released"
        self.engine.fail_together(IntegrityError(problem))

    def require_as_earlier(self, same: bool, deed: str) -> None:
        """Stop unless a result that depends on the matched rows is as in the earlier run."""
        if not same:
            self.refuse_as_changed(deed)

    def fails(self, faults: Fixed, what: str) -> bool:
        """Whether a secret count is above 0. All parties learn that."""
        flag = Fixed.from_bits(self.engine, (-faults).negative())[0]
        return bool(np.any(flag.reveal(self.engine.channel.group, what)))

    def categories(self, owner: int) -> dict[int, Fixed]:
        """The coding's hashes for each of an owner's columns of categories, by its place."""
        prefix = self.prefix(owner)
        found = ((name.removeprefix(prefix), x) for name, x in self.coding.items())
        return {int(place): x for place, x in found if place.isdecimal()}

    def prefix(self, owner: int) -> str:
        return "categories." if self.data.split == "rows" else f"categories of {owner}."

    def _make(self, salt: bytes) -> Plain:
        assert self.read is not None
        return encoding.encode(self.job, self.read, salt, self.features)

    def _about(self, owner: int, held: CheckedInput) -> About:
        job, problem = self.job, "has committed to its examples in another form than the job reads"
        try:
            about = About.model_validate(held.record.about)
        except ValidationError:
            self.refuse(owner, problem)
        worded = list(about.worded)
        fine = (
            about.items(job.precision) == held.record.items,
            (about.features, about.ids) == (self.features, self.data.matches),
            about.labels in (None, "measurements" if job.measured else "classes"),
            worded == sorted({place for place in worded if place < about.shape[0]}),
            len(about.shape) == 1 if about.form == "table" else not worded,
            not worded if about.features == "raw" else about.form not in ("text", "images"),
            not about.weights or (job.trains and self.data.weight),
            about.times == bool(job.trains and self.data.time and about.labels),
            not about.keys or (about.form == "table" and not (about.gaps or about.imported)),
            not job.trains or self.data.split == "columns" or about.labels,
            not job.trains or not about.gaps or self.data.missing == "mean",
        )
        if not all(fine):
            self.refuse(owner, problem)
        return about

    def align(self, prepared: OwnExamples | None = None) -> None:
        """All that the owners say here is checked against their commitments."""
        super().align(prepared)
        first = self.layouts[self.data.owners[0]]
        for owner, layout in self.layouts.items():
            if not self._fits(self.parts[owner].about, layout):
                self.refuse(owner, "has declared other examples than it committed to")
            if not self.job.pretrained and _told(layout) != _told(first):
                other = self.engine.channel.members[self.data.owners[0]]
                self.refuse(owner, f"or {other} has declared other columns than all agreed on")
        if self.data.matches:
            self._check_matches()
        if self.features != "raw":
            self.observer.stage("preparing the committed examples")

    def _fits(self, about: About, layout: Layout) -> bool:
        """Whether a layout fits the commitment. Encoded and prepared shapes are checked later."""
        rows = (layout.train_rows, layout.test_rows), (about.train_rows, about.test_rows)
        prepared = layout.form in ("text", "images") and layout.width > 0
        as_images = self.features == "raw" and (about.form, layout.form) == ("pixels", "images")
        return (
            (rows[0] == rows[1] or (about.ids and bool(rows[0][1]) == bool(rows[1][1])))
            and (layout.labelled, layout.weighted) == (bool(about.labels), about.weights)
            and (layout.form == about.form or as_images)
            and (layout.shape == about.shape or prepared or bool(about.worded or layout.categories))
            and about.names in (None, encoding.digest_of_names(encoding.in_order(layout.columns)))
        )

    def _check_matches(self) -> None:
        """Each owner names its matched rows in the common order, and their ids must be the same."""
        layout, places = next(iter(self.layouts.values())), self._exchange_places()
        for owner, part in self.parts.items():
            self.parts[owner] = replace(part, places=places[owner])
            train, test = np.split(places[owner], [layout.train_rows])
            fine = (
                (train < part.about.train_rows).all()
                and ((test >= part.about.train_rows) & (test < part.about.rows)).all()
                and len(np.unique(places[owner])) == layout.rows
            )
            if not fine:
                self.refuse(owner, "has named matched rows that it lacks, or one of them twice")
        first, *others = (part.rows("ids") for part in self.parts.values())
        faults = other_than_zero(others[0].stack(*others[1:]) - first)
        if self.fails(faults, "whether the matched rows differ in their committed ids"):
            self.engine.fail_together(
                IntegrityError(
                    "the rows that the owners named as matched differ in their committed ids, so "
                    "at least one owner has named wrong rows; nothing was released"
                )
            )
        digests: JsonValue = {str(owner): digest_of_places(x) for owner, x in places.items()}
        name, fact = f"matched {self.job.task}", {"rows": layout.rows, "places": digests}
        self.ledger.state(name, fact)
        if self._earlier is not None:
            self.require_as_earlier(self._earlier.facts.get(name) == fact, "matches other rows")

    def have_ids(self, rows: Rows, ids: Sequence[str], what: str) -> bool:
        """Whether these matched rows were committed with these public ids. All learn that."""
        found = next(iter(self.parts.values())).rows("ids", rows)
        words = self.engine.protocol.constant(encoding.hashes_of_ids(ids).view(np.uint64))
        return not self.fails(
            other_than_zero(found - Fixed(self.engine, words, 0, found.bound)), what
        )

    def find_rows(self, find: Callable[[OwnExamples], Rows], count: int) -> Rows:
        """At an owner: the places of the `count` rows that `find` looks up in its aligned rows."""
        assert self.own is not None
        return find(self.own)

    def _own_places(self) -> Rows:
        """At an owner: the place of each matched row among its committed rows."""
        assert self.read is not None
        assert self.own is not None
        assert self._salt is not None
        places = np.argsort(encoding.row_order(self.read, self._salt))
        return places if self.own.kept is None else places[self.own.kept]

    def _exchange_places(self) -> dict[int, Rows]:
        layout, me = next(iter(self.layouts.values())), self.party.id
        mine = self._own_places() if me in self.parts else np.arange(0)
        found: dict[int, list[Rows]] = {owner: [] for owner in self.parts}
        for start in range(0, layout.rows, _PLACES_AT_ONCE):
            size = 4 * min(_PLACES_AT_ONCE, layout.rows - start)
            some = mine[start : start + _PLACES_AT_ONCE].astype("<u4").tobytes()
            said = self.engine.channel.publish(some if me in found else None)
            for owner, pieces in found.items():
                if not isinstance(given := said[owner], bytes) or len(given) != size:
                    self.refuse(owner, "has named no valid rows as matched")
                pieces.append(np.frombuffer(given, "<u4").astype(np.intp))
        return {owner: np.concatenate(pieces) for owner, pieces in found.items()}


def _told(layout: Layout) -> object:
    return layout.columns, layout.categories


def digest_of_places(places: Rows) -> str:
    return digest_of(places.astype("<u4").tobytes())
