"""One party's time on the mesh, from connecting to the closing barrier, whatever its task."""

import contextlib
import gc
from collections.abc import Callable, Collection, Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar

from mpcnet import net
from mpcnet.observer import Observer
from mpcnet.tasks.settings import Settings
from mpcnet.version import VERSION

if TYPE_CHECKING:
    from mpcnet.online import Party
    from mpcnet.runtime.stock import Stock
    from mpcnet.runtime.workers.supervisor import Lanes

T = TypeVar("T")

REPORT_FORMAT = 1


def take_part(
    endpoint: net.Endpoint,
    terms: Mapping[str, Any],
    settings: Settings,
    task: Callable[["Party"], T],
    inputs: Mapping[str, Any],
    *,
    threads: int,
    observer: Observer,
    link: net.Link | None = None,
    stock: "Stock | None" = None,
    lanes: "Lanes | None" = None,
    opening: Callable[[net.Channel], None] | None = None,
    closing: Callable[[T | None, dict[str, Any]], None] | None = None,
) -> tuple[T | None, dict[str, Any]]:
    """Run `task`, or deal for those who do. Return its value and the report, once all are done.

    All parties or none give a `stock`. A dealer that it makes needless raises ExcusedError.
    With `lanes`, the task finds them as the current team, and the report counts them in.
    `opening` comes before all that the report counts. `closing` gets the value and the report once
    all are done, and this then returns only when it has succeeded at every party.
    """
    spec = settings.spec
    material = {"source": "on the fly"} if spec.preprocessing else None

    def start(channel: net.Channel, present: Collection[int], stocked: bool = False) -> None:
        _wait_for_all(channel, present)
        if lanes is not None:
            observer.stage(f"starting {lanes.count} lanes")
            lanes.join(channel, present, stock.supply if stock and stocked else None)
            _wait_for_all(channel, present)

    def deal(channel: net.Channel) -> tuple[T | None, dict[str, Any]]:
        from mpcnet import preproc
        from mpcnet.online.meter import Meter

        start(channel, range(len(channel.members)))
        meter = Meter(channel)
        observer.stage("dealing")
        with lanes.dealing(channel) if lanes else contextlib.nullcontext() as spent:
            if not spec.emulated:
                preproc.serve(channel)
        entries: dict[str, Any] = {"phases": {}, "revealed": [], "material": material}
        return None, {**meter.read(), **entries, **({"lanes": spent} if lanes else {})}

    def compute(channel: net.Channel) -> tuple[T | None, dict[str, Any]]:
        from mpcnet.models.parallel.worker_group import using
        from mpcnet.online.meter import Meter

        source = stock.draw(channel) if stock is not None and spec.preprocessing else None
        start(channel, channel.group if source else range(len(channel.members)), bool(source))
        meter = Meter(channel)
        observer.stage("computing from the stock" if source else "computing")
        party = settings.party(channel, inputs, settings.start(channel, source))
        party.engine.from_store = source is not None
        with using(team := lanes.team(party.engine) if lanes else None):
            value = task(party)
        if team:
            team.finish()
        if lanes and source:
            source.include(lanes.ask(channel, "drawn", [()] * lanes.count))
        party.finish()
        return value, {
            **meter.read(),
            "phases": party.phases,
            "revealed": party.revealed,
            "material": source.facts() if source else material,
            **({"lanes": list(map(dict, team.spent))} if team else {}),
            **party.facts,
        }

    def body(channel: net.Channel) -> tuple[T | None, dict[str, Any]]:
        if spec.on_connect:  # first, so that its checks cover what `opening` publishes
            resolve_name(spec.on_connect)(channel)
        if opening:
            opening(channel)
        with lanes.watched(channel) if lanes else contextlib.nullcontext():
            value, measured = (deal if endpoint.id == settings.dealer else compute)(channel)
        report = {
            "format": REPORT_FORMAT,
            "version": VERSION,
            "party": endpoint.id,
            "protocol": settings.protocol,
            "preprocessing": settings.preprocessing,
            "network": None if link is None else str(link),
            "reconnections": channel.reconnections,
            **measured,
        }
        if closing:
            channel.finish()
            closing(value, report)
        return value, report

    excuses = stock is not None and stock.ready
    return meet(
        endpoint,
        terms,
        settings,
        body,
        threads=threads,
        observer=observer,
        link=link,
        without=[settings.dealer] if excuses and settings.dealer is not None else [],
    )


def meet(
    endpoint: net.Endpoint,
    terms: Mapping[str, Any],
    settings: Settings,
    body: Callable[[net.Channel], T],
    *,
    threads: int,
    observer: Observer,
    link: net.Link | None,
    without: Collection[int] = (),
) -> T:
    """Join the mesh, load the kernels, and return what `body` does, once all parties are done."""

    def prepared(channel: net.Channel) -> T:
        observer.stage("loading kernels (slow on the first run)")
        channel.offload(prepare, threads)
        return body(channel)

    group = [member.id for member in endpoint.members if member.id != settings.dealer]
    return net.run(
        endpoint,
        terms,
        prepared,
        group=group,
        on_wait=observer.waiting,
        on_news=observer.notice,
        link=link,
        without=without,
    )


def prepare(threads: int) -> None:
    """The slow part of starting, done on a thread so that a peer's failure is still noticed."""
    from mpcnet import kernels
    from mpcnet.kernels.threads import set_threads

    set_threads(threads)
    kernels.warm()
    gc.freeze()  # what has been imported stays, so no collection need look at it again


def _wait_for_all(channel: net.Channel, parties: Collection[int]) -> None:
    """Return once every party is ready, so that no clock counts a slower party's start-up."""
    peers = [party for party in parties if party != channel.id]
    for peer in peers:
        channel.send_public(peer, "ready")
    for peer in peers:
        channel.receive_public(peer)
