"""`mpcnet offline`, and what it says when it is done."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from mpcnet.cli.display import Display, short
from mpcnet.cli.flags import Config, Id, JobFile, Logging

if TYPE_CHECKING:
    from mpcnet.runtime.offline import OfflineResult


def offline(
    party: Id, config: Config = None, job: JobFile = Path("job.yaml"), log: Logging = None
) -> None:
    """Make and store the job's material, for a later `party`. Every party runs it."""
    from mpcnet.runtime.offline import offline_party

    with Display(party, log) as display:
        stocked = offline_party(party, config or Path(f"party{party}.yaml"), job, display)
        display.done(summarize_stocks({} if stocked is None else {f"party {party}": stocked}))


def summarize_stocks(parties: Mapping[str, "OfflineResult"]) -> Iterator[str]:
    """What was made, and where each stock is. No entries mean that the job needs none."""
    if not parties:
        yield "This job's protocol needs no material, so there is nothing to make or store."
        return
    stocks = parties.values()
    if made := max(stocked.made for stocked in stocks):
        yield (
            f"Made {made:,} items in {max(stocked.seconds for stocked in stocks):.2f} s "
            f"({sum(stocked.bytes_sent for stocked in stocks) / 1e6:,.2f} MB sent)."
        )
    else:
        yield "The stock is full: there was nothing to make."
    for name, stocked in parties.items():
        if stocked.folder is None:
            yield f"{name} keeps nothing, and may be switched off for the run."
        else:
            size = f"{stocked.count:,} items, {stocked.disk_bytes / 1e6:,.2f} MB"
            yield f"{name} has its stock in {short(stocked.folder)}: {size}"
