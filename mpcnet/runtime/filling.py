"""Filling a party's store on the mesh: first the main process's part, then all workers' at once."""

from collections.abc import Callable, Sequence
from functools import partial

from mpcnet import net
from mpcnet.errors import PeerError
from mpcnet.plan import Needs
from mpcnet.plan.preprocessing import store_bytes
from mpcnet.preproc.store import Filled, Store, fill, serve_store
from mpcnet.runtime.session import Session
from mpcnet.runtime.workers import stores
from mpcnet.runtime.workers.attempts import Attempts
from mpcnet.runtime.workers.worker import OfflineWork


def deal(session: Session, channel: net.Channel) -> list[Filled]:
    session.observer.stage("dealing")
    own, supervisor = Filled(0, serve_store(channel), 0), session.supervisor
    if supervisor is None:
        return [own]
    return [own, *_in_workers(session, channel, [stores.deal] * supervisor.count, lambda: None)]


def make(
    session: Session,
    channel: net.Channel,
    store: Store,
    needs: Needs,
    attempts: Attempts,
    remote: bool,
) -> list[Filled]:
    """Fill the main process's store, and each worker's. Workers are `remote` on a cluster."""
    observer, supervisor, dealer = session.observer, session.supervisor, session.settings.dealer
    every = [needs, *needs.workers]
    total = sum(x.count for x in every)

    def progress(done: int, _: int = 0) -> None:
        observer.progress(done, total, "preprocessing")

    if supervisor is not None:
        sizes = (store_bytes(x.totals(), channel.id, channel.group, dealer) for x in every)
        store.check_room(round(sum(sizes)))
    own = fill(channel, store, needs, dealer, notice=observer.notice, progress=progress)
    if supervisor is None:
        return [own]
    state = store.load()
    assert state is not None
    places = [
        (store.for_worker(k, state, remote), x, x.digest()) for k, x in enumerate(needs.workers)
    ]

    def held() -> int:
        return own.count + sum(place.made(digest) for place, _, digest in places)

    def tick() -> None:
        if (done := held()) < total:
            progress(done)

    attempts.agreed(start := _least(channel, held()))
    if own.count < start < total:
        observer.notice(f"resuming: all parties hold about {start:,} of {total:,} items")
    offline_work = [partial(stores.make, place, plan, dealer) for place, plan, _ in places]
    parts = _in_workers(session, channel, offline_work, tick)
    if any(part.made for part in parts):
        progress(total)
    return [own, *parts]


def _least(channel: net.Channel, own: int) -> int:
    least = own
    for party, heard in channel.publish(own).items():
        if type(heard) is not int:
            raise PeerError(f"{channel.members[party]} described an impossible store", party)
        least = min(least, heard)
    return least


def _in_workers(
    session: Session, channel: net.Channel, work: Sequence[OfflineWork], tick: Callable[[], None]
) -> list[Filled]:
    assert session.supervisor is not None
    made: list[stores.Made] = session.supervisor.send(channel, work, tick)
    for worker, (_, sent, notices) in enumerate(made):
        channel.bytes_sent += sent
        for notice in notices:
            if not notice.startswith("resuming"):
                session.observer.notice(f"worker {worker}: {notice}")
    return [full for full, _, _ in made]
