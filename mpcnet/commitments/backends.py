"""The one place that chooses the source of the examples and the ledger, real or for a dry run."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from mpcnet.commitments.ledger import Ledger, SigningLedger
from mpcnet.commitments.owning import Owner
from mpcnet.commitments.receipts import Receipt
from mpcnet.config.job_file import Job
from mpcnet.data.own_data import Own
from mpcnet.data.owner_held import OwnerHeld
from mpcnet.data.shape_only import ShapeOnlyHeld
from mpcnet.data.source import DataSource
from mpcnet.observer import Observer
from mpcnet.online import Party
from mpcnet.online.fixed import Fixed

if TYPE_CHECKING:
    from mpcnet.commitments.examples import Committed


def data_source(
    party: Party,
    job: Job,
    own: Own | None,
    observer: Observer,
    *,
    imported: bool = False,
    coding: Mapping[str, Fixed] | None = None,
) -> DataSource:
    """The source of the job's examples. `own` has this party's, and `coding` a trained model's."""
    if job.commit:
        return committed_source(party, job, own, observer, imported=imported, coding=coding)
    kind = ShapeOnlyHeld if party.engine.dry_run else OwnerHeld
    return kind(party, job, own, observer, imported=imported, coding=coding)


def committed_source(
    party: Party,
    job: Job,
    own: Own | None,
    observer: Observer,
    *,
    imported: bool = False,
    coding: Mapping[str, Fixed] | None = None,
    earlier: Receipt | None = None,
) -> "Committed":
    """Share and check the owners' examples, which must be those of an `earlier` run if given."""
    from mpcnet.commitments.dry_run import ShapeOnlyCommitted
    from mpcnet.commitments.examples import Committed

    kind = ShapeOnlyCommitted if party.engine.dry_run else Committed
    return kind(party, job, own, observer, imported=imported, coding=coding, earlier=earlier)


def open_ledger(
    party: Party, job: Job, owner: Owner | None, observer: Observer, carried: dict[str, Any]
) -> Ledger:
    """The ledger that sees all of the run's inputs and reveals. A dry run needs no `owner`."""
    if party.engine.dry_run:
        from mpcnet.commitments.dry_run import DryLedger, DryProver

        return DryLedger(DryProver(party.engine), job, observer, carried)
    assert owner is not None
    return SigningLedger(party.engine, job, owner, observer, carried)
