"""Which predictions are audited: from an owner's row numbers or ids to the joint rows.

Their places among the joint rows become public. An id that the job does not name does not.
"""

from functools import partial

import numpy as np

from mpcnet.commitments.checked_source import CheckedSource
from mpcnet.config.audit_section import MAX_AUDITED
from mpcnet.config.job_file import Job
from mpcnet.data.own_data import OwnExamples, Rows
from mpcnet.errors import PeerError
from mpcnet.models import predictions_file


def owner_of(job: Job) -> int:
    """Whose table the job's rows and ids refer to."""
    owner = job.audit_section.owner
    return job.data_section.owners[0] if owner is None else owner


def find(job: Job, own: OwnExamples) -> Rows:
    """The places of the audited rows among those that the owner has in use."""
    audit = job.audit_section
    if audit.rows == "all":
        return np.arange(len(own.order))
    key, asked = ("ids", audit.ids) if audit.ids else ("rows", audit.rows or ())
    listed = own.listed or []
    if audit.ids:
        numbers = {name: number for number, name in enumerate(listed)}
        rows = [numbers.get(name, -1) for name in audit.ids]
    else:
        rows = [number - 1 for number in audit.rows or ()]
    places = np.full(len(listed) or len(own.order), -1)
    places[own.order] = np.arange(len(own.order))
    for name, row in zip(asked, rows, strict=True):
        if not 0 <= row < len(places):
            problem = f"no id {name!r}" if audit.ids else f"{len(places):,} rows, and no row {name}"
            raise job.error(("audit", key), f"{own.path} has {problem}; correct it")
        if places[row] < 0:
            problem = f"{name!r} found no match, and so has no prediction; audit another"
            raise job.error(("audit", key), problem)
    found: Rows = places[rows]
    return found


def agree(job: Job, source: CheckedSource, count: int) -> Rows:
    """The places of the audited rows among the owner's `count`, as the owner names them."""
    engine, audit, owner = source.engine, job.audit_section, owner_of(job)
    if audit.rows == "all":
        if count > MAX_AUDITED:
            problem = f"{count:,} predictions are over the limit of {MAX_AUDITED:,}; list some"
            engine.fail_together(job.error(("audit", "rows"), problem))
        return np.arange(count)
    size, packed = len(audit.ids or audit.rows or ()), None
    if source.party.id == owner:
        packed = source.find_rows(partial(find, job), size).astype("<u8").tobytes()
    said = engine.channel.publish(packed)[owner]
    engine.monitor.chosen()
    if isinstance(said, bytes) and len(said) == 8 * size:
        places = np.frombuffer(said, "<u8")
        if (places < count).all():
            _check(job, source, places := places.astype(np.intp))
            return places
    raise PeerError(f"{engine.channel.members[owner]} named no valid rows to audit", owner)


def _check(job: Job, source: CheckedSource, places: Rows) -> None:
    """Check the owner's rows against the job, unless only the owner knows their order or ids."""
    audit, data, fine = job.audit_section, source.data, True
    if audit.ids and data.matches:
        what = "whether an audited row has another id than the job names"
        fine = source.have_ids(places, audit.ids, what)
    elif isinstance(audit.rows, tuple) and (data.id is None or data.split == "rows"):
        fine = tuple((places + 1).tolist()) == audit.rows
    if not fine:
        source.refuse(owner_of(job), "has named other rows to audit than the job does")


def names(job: Job, source: CheckedSource, places: Rows) -> dict[str, list[str]]:
    """The audited rows' numbers in the owner's table, and their ids, where a party knows them."""
    audit, party, own, columns = job.audit_section, source.party.id, source.own, {}
    same_rows = party == owner_of(job) or source.data.split == "columns"
    ids = own.ids[0] if own is not None and own.ids and same_rows else None
    if isinstance(audit.rows, tuple):
        columns["row"] = list(map(str, audit.rows))
    elif own is not None and party == owner_of(job):
        columns["row"] = [str(row + 1) for row in own.order[places]]
    elif source.data.id is None or source.data.split == "rows":
        columns["row"] = [str(place + 1) for place in places]
    if audit.ids or ids:
        columns["id"] = [ids[place] for place in places] if ids else list(audit.ids or ())
    return columns


def as_columns(named: dict[str, list[str]], repeats: int = 1) -> list[list[str]]:
    return [
        predictions_file.texts(key, (cell for cell in cells for _ in range(repeats)))
        for key, cells in named.items()
    ]


def in_words(named: dict[str, list[str]], at: int) -> str:
    return named["id"][at] if "id" in named else f"row {named['row'][at]}"
