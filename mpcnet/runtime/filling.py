"""Filling a party's store on the mesh: first the main process's part, then all workers' at once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from mpcnet import net
from mpcnet.errors import PeerError
from mpcnet.observer import Observer
from mpcnet.plan import Needs
from mpcnet.plan.preprocessing import store_bytes
from mpcnet.preproc.store import Filled, Store, fill, serve_store
from mpcnet.runtime.workers import stores
from mpcnet.runtime.workers.attempts import Attempts

if TYPE_CHECKING:
    from mpcnet.runtime.workers.supervisor import Supervisor
    from mpcnet.runtime.workers.worker import OfflineWork


def deal(channel: net.Channel, supervisor: "Supervisor | None") -> list[Filled]:
    own = Filled(0, serve_store(channel), 0)
    if supervisor is None:
        return [own]
    return [
        own,
        *_in_workers(
            channel, supervisor, [stores.deal] * supervisor.count, lambda: None, Observer()
        ),
    ]


def make(
    channel: net.Channel,
    supervisor: "Supervisor | None",
    store: Store,
    needs: Needs,
    dealer: int | None,
    attempts: Attempts,
    observer: Observer,
    remote: bool,
) -> list[Filled]:
    """The main's stock, and each worker's. Workers are `remote` on a cluster."""
    every = [needs, *needs.workers]
    total = sum(x.count for x in every)

    def progress(done: int, _: int = 0) -> None:
        observer.progress(done, total, "making material")

    if supervisor is not None:
        sizes = (store_bytes(x.totals(), channel.id, channel.group, dealer) for x in every)
        store.check_room(round(sum(sizes)))
    own = fill(channel, store, needs, dealer, notice=observer.notice, progress=progress)
    if supervisor is None:
        return [own]
    state = store.load()
    assert state is not None
    places = [(store.lane(k, state, remote), x, x.digest()) for k, x in enumerate(needs.workers)]

    def held() -> int:
        return own.count + sum(place.made(digest) for place, _, digest in places)

    def tick() -> None:
        if (done := held()) < total:
            progress(done)

    attempts.agreed(start := _least(channel, held()))
    if own.count < start < total:
        observer.notice(f"resuming: all parties hold about {start:,} of {total:,} items")
    offline_work = [partial(stores.make, place, plan, dealer) for place, plan, _ in places]
    parts = _in_workers(channel, supervisor, offline_work, tick, observer)
    if any(part.made for part in parts):
        progress(total)
    return [own, *parts]


def _least(channel: net.Channel, own: int) -> int:
    least = own
    for party, heard in channel.publish(own).items():
        if type(heard) is not int:
            raise PeerError(f"{channel.members[party]} described an impossible stock", party)
        least = min(least, heard)
    return least


def _in_workers(
    channel: net.Channel,
    supervisor: "Supervisor",
    offline_work: Sequence["OfflineWork"],
    tick: Callable[[], None],
    observer: Observer,
) -> list[Filled]:
    made: list[stores.Made] = supervisor.send(channel, offline_work, tick)
    for worker, (_, sent, notices) in enumerate(made):
        channel.bytes_sent += sent
        for notice in notices:
            if not notice.startswith("resuming"):
                observer.notice(f"worker {worker}: {notice}")
    return [full for full, _, _ in made]
