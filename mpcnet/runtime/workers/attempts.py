"""A job's attempts: each has new workers, and a lost worker leads to the next."""

import contextlib
import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from mpcnet.config.job_file import Job
from mpcnet.config.party_file import PartyFile
from mpcnet.errors import LostWorkerError, WorkersFailedError
from mpcnet.observer import Observer
from mpcnet.runtime.session import Session

T = TypeVar("T")

MAX_LOSSES = 4  # of workers, with no new checkpoint between them


class Attempts:
    """Counts a party's attempts, and says when to give up. Only the first may `restart`."""

    def __init__(self, workers: int, observer: Observer, restart: bool = False) -> None:
        self.count, self.restart = 1, restart
        self._workers, self._observer = workers, observer
        self._step = 0  # the furthest that an attempt has resumed from
        self._losses: list[tuple[str, int | None]] = []  # since then: the message and the party
        self._restarted: dict[str, Any] = {}

    def run(self, attempt: Callable[[], T]) -> T:
        """Call `attempt` until no worker is lost in it. It calls `agreed` once on the mesh."""
        while True:
            try:
                return attempt()
            except LostWorkerError as error:
                if self._workers == 1:
                    raise
                self._losses.append((str(error), error.party))
            self.count, self.restart = self.count + 1, False
            again = f"Trying again with new workers (attempt {self.count})"
            self._observer.notice(f"{self._losses[-1][0]}. {again}")

    def agreed(self, resumed_from: int | None = None, restarted_by: Sequence[int] = ()) -> None:
        """Note where this attempt starts. All parties know that, so all give up here or none."""
        if restarted_by:
            self._restarted = {"restarted_by": restarted_by}
        if (step := resumed_from or 0) > self._step:
            self._step, self._losses = step, []
        elif len(self._losses) >= MAX_LOSSES:
            last, party = self._losses[-1]
            raise WorkersFailedError(
                f"workers were lost {len(self._losses)} times with no checkpoint in between, and "
                f"last, {last}. Find the cause, and start the job again",
                party,
            )

    def facts(self) -> dict[str, Any]:
        """For the report."""
        return {"attempts": self.count, **self._restarted}


def forget() -> None:
    """Free an earlier attempt's data once its threads have ended. `prepare` has frozen it."""
    gc.unfreeze()
    gc.collect()
    gc.collect()  # the first pass may do no more than run finalizers
    gc.freeze()


def start_workers(
    held: contextlib.ExitStack, job: Job, own: PartyFile, session: Session
) -> Session:
    """The session with the job's workers, if it has any. They run until `held` is closed."""
    if job.workers == 1:
        return session
    from mpcnet.runtime.workers.pool import LocalPool, Pool

    pool: Pool
    if own.cluster is None:
        pool = LocalPool(own.id, job.workers, own.threads)
    else:
        from mpcnet.runtime.workers.ray_pool import RayPool

        notice = session.observer.notice
        pool = RayPool(own.cluster.ray, job.workers, own.threads, session.endpoint, notice)
    held.callback(pool.close)
    modules = [] if own.id == job.dealer else [job.task_spec.module]
    for worker in range(pool.count):
        pool.submit(worker, "warm", own.threads, modules)  # a failure shows in `listen`
    from mpcnet.runtime.workers.supervisor import Supervisor  # slow, so the workers start first

    return replace(session, supervisor=Supervisor(pool, session, own))
