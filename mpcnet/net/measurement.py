"""Measures the round-trip time and the bandwidth of a connection.

The receiver asks for bursts, each larger than the last, and times them. Nothing is sent that was
not asked for, so a slow link never has more than a few seconds' worth queued.
"""

import math
from time import monotonic
from typing import NamedTuple

from mpcnet.net.control import Malformed
from mpcnet.net.message_stream import MessageStream

MAX_BYTES = 64 << 20  # each way
SECONDS = 3.0  # each way, after which no burst begins
PINGS = 5

_FIRST, _PIECE = 1 << 13, 1 << 16


class LinkFigures(NamedTuple):
    """The round trip in seconds, and the payload in bits a second. None means not measured."""

    round_trip: float
    sending: float | None = None
    receiving: float | None = None


async def measure(stream: MessageStream, first: bool) -> LinkFigures:
    """Measure the link in both directions. Both ends call this, one of them as `first`."""
    if first:
        (trip, receiving), sending = await _receive(stream), await _send(stream)
    else:
        sending, (trip, receiving) = await _send(stream), await _receive(stream)
    return LinkFigures(trip, sending, receiving)


async def _receive(stream: MessageStream) -> tuple[float, float]:
    began = monotonic()
    trip = min([await _burst(stream, 0) for _ in range(PINGS)])
    enough = max(0.4, 8 * trip)  # for a burst to outlast TCP's slow start
    size, left = _FIRST, MAX_BYTES
    while True:
        seconds = await _burst(stream, size)
        rate, left = size / max(seconds - trip, seconds / 8), left - size
        if seconds >= enough or left < size or monotonic() - began >= SECONDS + PINGS * trip:
            stream.send({"rate": 8 * rate})
            return trip, 8 * rate
        size = min(4 * size, left, max(size, int(1.5 * min(enough, SECONDS) * rate)))


async def _burst(stream: MessageStream, size: int) -> float:
    began = monotonic()
    stream.send({"send": size})
    for _ in _pieces(size):
        await stream.receive()
    return monotonic() - began


async def _send(stream: MessageStream) -> float:
    left = MAX_BYTES
    while True:
        match await stream.receive():
            case {"send": int(size)} if 0 <= size <= left:
                left -= size
                for piece in _pieces(size):
                    stream.send({"filler": bytes(piece)})
                    await stream.flushed.wait()
            case {"rate": float(rate)} if 0 < rate < math.inf:
                return rate
            case _:
                raise Malformed


def _pieces(size: int) -> list[int]:
    return [_PIECE] * (size // _PIECE) + [size % _PIECE]
