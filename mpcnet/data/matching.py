"""Which ids all owners have: private set intersection by Diffie-Hellman on ristretto255.

The owner with the fewest ids *asks*, and each other one *answers* with a fresh key k of its own.

1. The asker sends r·H(x) for its ids, shuffled, gets back k·r·H(x), and removes r. So it has the
   pseudorandom F(x) = hash(x, k·H(x)) of its own ids and of no others.
2. Each answerer sends an oblivious table that maps F(y), for its ids y, to a share of zero. Those
   of one id cancel only if the shares of all answerers are there.
3. The asker adds up what the tables give for each x. It tells everyone how many sums are zero, and
   the other owners which.

So an owner learns the common ids, and not which it has in common with only some of the others.
"""

import itertools
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from mpcnet.crypto import bands, groups, points
from mpcnet.crypto.bands import KEY_BYTES, VALUE_BYTES, Bytes
from mpcnet.crypto.groups import POINT_BYTES
from mpcnet.errors import PeerError
from mpcnet.net import Channel
from mpcnet.online.protocols.planned import PlannedChannel
from mpcnet.online.protocols.planned.trace import Way

CHUNK = 4096  # ids in one step

_DOMAIN = b"mpcnet/v1/matching"
_SEED_BYTES = 32
_NAME_BYTES = 16
_STEPS_PER_ID = 5  # of a plan's, for one multiplication and what goes with it


class Match(NamedTuple):
    """How many ids are common and, at an owner, their places in its list, ascending."""

    size: int
    places: list[int]


class _Schedule:
    """The public side of a matching: who asks, and the sizes of each round's messages."""

    def __init__(self, sizes: Mapping[int, int]) -> None:
        self.sizes = sizes
        self.asker = min(sorted(sizes), key=sizes.__getitem__)
        self.answerers = sorted(set(sizes) - {self.asker})
        self.steps = -(-max(sizes.values()) // CHUNK) + 1  # an answer is a step behind its question

    def chunk(self, owner: int, step: int) -> range:
        return range(self.sizes[owner])[max(step, 0) * CHUNK : (step + 1) * CHUNK]

    def rounds(self) -> Iterator[dict[Way, int]]:
        """Each round's message sizes: the seeds of the zero shares, the steps and the tables."""
        asker, answerers = self.asker, self.answerers
        yield dict.fromkeys(itertools.combinations(answerers, 2), _SEED_BYTES)
        for step in range(self.steps):
            asked, answered = (POINT_BYTES * len(self.chunk(asker, x)) for x in (step, step - 1))
            yield {(asker, x): asked for x in answerers} | {(x, asker): answered for x in answerers}
        yield {(x, asker): bands.table_bytes(self.sizes[x]) for x in answerers}

    def result(self, count: int) -> dict[Way, int]:
        return {(self.asker, x): count * _NAME_BYTES for x in self.answerers}


def match(
    channel: Channel,
    sizes: Mapping[int, int],
    ids: Sequence[str] = (),
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Match:
    """Intersect two or more owners' ids. Every party calls it with their lists' public `sizes`.

    An owner gives its distinct `ids`. Any other party learns the count alone.
    """
    schedule, names, found = _Schedule(sizes), [id.encode() for id in ids], list[int]()
    side = _Side(channel, schedule, progress)
    channel.note("matching")
    if channel.id == schedule.asker:
        found = side.ask(names)
    elif channel.id in schedule.answerers:
        side.answer(names)
    for _ in side.rounds:  # a party without ids only keeps count
        channel.exchange({}, {})

    count = channel.publish(len(found))[schedule.asker]
    if type(count) is not int or not 0 <= count <= sizes[schedule.asker]:
        raise _invalid(channel, schedule.asker, "count of common ids")
    common = b"".join(sorted(_short(names[place]) for place in found))
    told = _turn(channel, schedule.result(count), dict.fromkeys(schedule.answerers, common))
    if told:
        wanted = set(_split(told[schedule.asker], _NAME_BYTES))
        found = [place for place, name in enumerate(names) if _short(name) in wanted]
        if len(found) != count:
            raise _invalid(channel, schedule.asker, "list of common ids")
    return Match(count, sorted(found))


def count_cost(channel: PlannedChannel, sizes: Mapping[int, int], count: int) -> None:
    """Record the rounds, bytes and work of a matching that finds `count` ids."""
    schedule = _Schedule(sizes)
    asker = schedule.asker
    for step, messages in enumerate(schedule.rounds(), -1):
        asked, answered = (len(schedule.chunk(asker, x)) for x in (step, step - 1))
        work = {x: len(schedule.chunk(x, step)) + answered for x in schedule.answerers}
        work[asker] = asked + answered * len(schedule.answerers)
        for owner, multiplications in work.items():
            channel.trace.work((owner,), _STEPS_PER_ID * multiplications, 0, 0)
        channel.record_round(messages)
    channel.publish(count if channel.id == asker else 0)
    channel.record_round(schedule.result(count))


def _turn(
    channel: Channel, messages: Mapping[Way, int], send: Mapping[int, bytes | Bytes]
) -> dict[int, Bytes]:
    ways, me = [way for way, size in messages.items() if size], channel.id
    arrived = channel.exchange(
        {to: [np.frombuffer(send[to], np.uint8)] for sender, to in ways if sender == me},
        {sender: [messages[sender, to]] for sender, to in ways if to == me},
    )
    return {sender: buffers[0] for sender, buffers in arrived.items()}


class _Side:
    """One party's way through the schedule's rounds."""

    def __init__(
        self, channel: Channel, schedule: _Schedule, progress: Callable[[int, int], None]
    ) -> None:
        self._channel, self._schedule, self._progress = channel, schedule, progress
        self.rounds = schedule.rounds()

    def ask(self, names: list[bytes]) -> list[int]:
        channel, schedule, order = self._channel, self._schedule, list(range(len(names)))
        random.SystemRandom().shuffle(order)
        names, blind = [names[place] for place in order], groups.new_scalar()
        unblind = points.inverse(blind)
        outputs: dict[int, list[Bytes]] = {answerer: [] for answerer in schedule.answerers}
        self._turn({})
        for step in range(schedule.steps):
            asked = b"".join(channel.offload(_raised, blind, self._chunk(names, step)))
            for answerer, answers in self._turn(dict.fromkeys(outputs, asked)).items():
                raised = _multiplied(channel, unblind, answerer, answers)
                outputs[answerer].append(_outputs(self._chunk(names, step - 1), raised))
            self._progress(step + 1, schedule.steps)
        sums = np.zeros((len(names), VALUE_BYTES), np.uint8)
        for answerer, table in self._turn({}).items():
            sums ^= channel.offload(_look_up, table, outputs[answerer])
        return [order[place] for place in np.flatnonzero(~sums.any(1))]

    def answer(self, names: list[bytes]) -> None:
        channel, schedule = self._channel, self._schedule
        key, asker, outputs = groups.new_scalar(), schedule.asker, []
        given = {x: os.urandom(_SEED_BYTES) for x in schedule.answerers if x > channel.id}
        seeds = [*given.values(), *(seed.tobytes() for seed in self._turn(given).values())]
        asked: dict[int, Bytes] = {}
        for step in range(schedule.steps):
            own = self._chunk(names, step)
            outputs.append(_outputs(own, channel.offload(_raised, key, own)))
            for seed in seeds:
                shares = (blake3(name, key=seed).digest(VALUE_BYTES) for name in own)
                outputs[-1][:, KEY_BYTES:] ^= _rows(shares, VALUE_BYTES)
            answers = _multiplied(channel, key, asker, asked[asker]) if asked else []
            asked = self._turn({asker: b"".join(answers)})
            self._progress(step + 1, schedule.steps)
        keys, values = np.hsplit(np.concatenate(outputs), [KEY_BYTES])
        self._turn({asker: channel.offload(bands.encode, keys, values)})

    def _chunk(self, names: list[bytes], step: int) -> list[bytes]:
        return [names[place] for place in self._schedule.chunk(self._channel.id, step)]

    def _turn(self, send: Mapping[int, bytes | Bytes]) -> dict[int, Bytes]:
        return _turn(self._channel, next(self.rounds), send)


def _raised(scalar: bytes, names: list[bytes]) -> list[bytes]:
    return points.on_all_cores(lambda x: groups.multiply(scalar, points.hashed(_DOMAIN, x)), names)


def _multiplied(channel: Channel, scalar: bytes, sender: int, received: Bytes) -> list[bytes]:
    times = partial(groups.multiply, scalar)
    try:
        return channel.offload(points.on_all_cores, times, _split(received, POINT_BYTES))
    except ValueError:
        raise _invalid(channel, sender, "point of the group") from None


def _outputs(names: list[bytes], raised: list[bytes]) -> Bytes:
    """F of each id: its key in the table, and then a pad for its value."""
    size = KEY_BYTES + VALUE_BYTES
    pairs = zip(raised, names, strict=True)
    return _rows((blake3(_DOMAIN + b"/F" + x + name).digest(size) for x, name in pairs), size)


def _look_up(table: Bytes, outputs: list[Bytes]) -> Bytes:
    return np.vstack([bands.decode(table, x[:, :KEY_BYTES]) ^ x[:, KEY_BYTES:] for x in outputs])


def _short(name: bytes) -> bytes:
    """The short hash by which the asker names a common id to the other owners."""
    return blake3(_DOMAIN + b"/common" + name).digest(_NAME_BYTES)


def _rows(pieces: Iterable[bytes], size: int) -> Bytes:
    return np.frombuffer(bytearray().join(pieces), np.uint8).reshape(-1, size)


def _split(joined: Bytes, size: int) -> list[bytes]:
    content = joined.tobytes()
    return [content[start : start + size] for start in range(0, len(content), size)]


def _invalid(channel: Channel, sender: int, what: str) -> PeerError:
    return PeerError(f"{channel.members[sender]} sent no valid {what} while matching rows", sender)
