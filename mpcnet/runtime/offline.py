"""One party's part in making a job's correlated randomness ahead of the run."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mpcnet import net
from mpcnet.config.job_file import load_job
from mpcnet.observer import Observer
from mpcnet.runtime import held_store, outputs, runner
from mpcnet.runtime.session import Session
from mpcnet.runtime.workers.attempts import Attempts, start_workers
from mpcnet.tasks.loading import load_task
from mpcnet.tasks.settings import Settings

if TYPE_CHECKING:
    from mpcnet.runtime.workers.supervisor import Supervisor


@dataclasses.dataclass(frozen=True)
class OfflineResult:
    """The items that a party `made` this time, and its stock. The dealer has none."""

    made: int
    seconds: float
    bytes_sent: int
    folder: Path | None = None
    count: int = 0
    disk_bytes: int = 0


def offline_party(
    party: int,
    config: Path,
    job_path: Path,
    observer: Observer,
    *,
    ports: Sequence[int] | None = None,
    link: net.Link | None = None,
) -> OfflineResult | None:
    """Fill this party's store, or deal for the others. None if the protocol needs no material."""
    own, endpoint = runner.locate(party, config, ports)
    with contextlib.ExitStack() as held:
        with runner.withdrawing(endpoint, observer):
            job = load_job(job_path)
            job.check(own)
            if job.preprocessing is None:
                return None
            settings, attempts = Settings.of(job), Attempts(job.workers, observer)
            if party != job.dealer:
                held.enter_context(outputs.claimed(own.output, party))
                store = held.enter_context(
                    held_store.open_store(own, endpoint, settings, job.workers)
                )
                task = load_task(job, own)

        def body(supervisor: "Supervisor | None", channel: net.Channel) -> OfflineResult:
            from mpcnet.plan import control_flow
            from mpcnet.runtime import filling

            began = time.perf_counter()
            with supervisor.watched(channel) if supervisor else contextlib.nullcontext():
                if party == job.dealer:
                    observer.stage("dealing")
                    parts = filling.deal(channel, supervisor)
                else:
                    needs = runner.dry_run_quietly(channel, settings, task, observer, job.workers)
                    remote = own.cluster is not None
                    if steered := control_flow.places(job):
                        observer.notice(
                            f"{control_flow.cause(steered)}, and this stock is for the course in "
                            "which every opened value is zero; a run that takes another may miss "
                            "its stock, so start such a run with --no-stock"
                        )
                    parts = filling.make(
                        channel, supervisor, store, needs, job.dealer, attempts, observer, remote
                    )
            count, made, size = map(sum, zip(*(dataclasses.astuple(x) for x in parts), strict=True))
            folder = None if party == job.dealer else store.folder
            seconds = time.perf_counter() - began
            return OfflineResult(made, seconds, channel.bytes_sent, folder, count, size)

        def attempt() -> OfflineResult:
            with contextlib.ExitStack() as running:
                with runner.withdrawing(endpoint, observer):
                    supervisor = start_workers(
                        running, job, own, endpoint, settings, link, observer
                    )
                terms, work = (
                    {"command": "offline", **job.terms()},
                    functools.partial(body, supervisor),
                )
                return Session(endpoint, terms, settings, own.threads, observer, link).meet(work)

        return attempts.run(attempt)
