"""What a peer can send: frames, public messages, a watch line's words, and a dealer's orders."""

import struct

import msgpack
import numpy as np
from support.formats import FIXTURES, Replay, Starved, answered, replayed
from support.stores import EVERY_KIND, ONLY_DEALT

from mpcnet.errors import PeerError
from mpcnet.kernels.bilinear import Bilinear
from mpcnet.kernels.windows import IMAGE, WEIGHT, Axis, Convolution
from mpcnet.net import Member, control, divergence, stalls, terms
from mpcnet.net.frames import WIRE_VERSION
from mpcnet.net.notices import Notice
from mpcnet.preproc import serve
from mpcnet.preproc.kinds import Triple
from mpcnet.preproc.store import serve_store
from mpcnet.version import VERSION

HEADER = struct.Struct("<BIIIQ")
MEMBERS = [Member(i, "", "memory", 0, b"") for i in range(4)]
MESSAGE = {"sizes": [1, -2, 2**64 - 1], "text": "größe", 3: [b"\0", None, {"a": [True, 0.5]}]}

_SIZES = Convolution(1, 2, 2, 1, Axis(4, 2, 3), Axis(3, 2, 2))
_SHAPES = _SIZES.shape(IMAGE), _SIZES.shape(WEIGHT)
_KINDS = [
    *EVERY_KIND,
    *ONLY_DEALT,
    Triple(Bilinear.convolution(_SIZES, IMAGE, WEIGHT), *_SHAPES),
    Triple(Bilinear("multiply", (1,)), (3, 1), (1, 4)),
]
ORDERS = msgpack.unpackb(msgpack.packb([kind.encode() for kind in _KINDS]))


def frames(choose):
    """A message arrives only under the very header that is expected, and then as it was sent."""
    sizes = [choose.pick([0, 1, 8, 24, 2**15, 2**20 + 8]) for _ in range(choose.below(3) + 1)]
    kind, sent = choose.pick(["round", "push", "public", "end"]), Replay(b"")
    sender, buffers = replayed(0, {1: sent}), [np.full(size, 7, np.uint8) for size in sizes]
    try:
        match kind:
            case "round":
                sender.exchange({1: buffers}, {})
            case "push":
                sender.push(1, buffers)
            case "public":
                sender.send_public(1, bytes(sizes[0]))
            case "end":
                sender.finish()
    except Starved:
        sent.written *= 2  # the barrier has two passes
    sender.flush()
    whole = bytes(sent.written)
    starts = range(0, len(whole), HEADER.size + (0 if kind == "end" else 2**20))
    at = choose.pick(starts or [0])
    wire = whole[:at] + choose.damaged(whole[at : at + 32]) + whole[at + 32 :]
    channel = replayed(1, {0: Replay(wire, choose.pick([2**30, 5000 if len(wire) > 99 else 3]))})
    try:
        match kind:
            case "round":
                arrived = channel.exchange({}, {0: sizes})[0]
            case "push":
                arrived = channel.pull(0, sizes)
            case "public":
                heard = channel.receive_public(0)
                assert wire != whole or heard == bytes(sizes[0])
                assert wire[:13] == whole[:13]
                return True
            case "end":
                channel.finish()
                sizes = arrived = []
    except (PeerError, Starved):
        assert wire != whole
        return False
    assert all(wire[x : x + HEADER.size] == whole[x : x + HEADER.size] for x in starts)
    assert list(map(len, arrived)) == sizes
    payload = b"".join(wire[x + HEADER.size : x + starts.step] for x in starts)
    assert b"".join(map(bytes, arrived)) == payload[: sum(sizes)]
    return True


def messages(choose):
    """Whatever is accepted is plain data, which this party could have sent too."""
    packed = msgpack.packb(choose.changed(MESSAGE))
    nested = b"\x91" * choose.pick([0, 0, 27, 28, 29, 32, 2000])
    try:
        message = control.unpack(nested + choose.pick([packed, choose.damaged(packed)]))
    except control.Malformed:
        return False
    assert repr(control.unpack(control.pack(message))) == repr(message)
    assert _is_plain(message)
    for text in terms.difference(MESSAGE, message) or ():
        assert text.isprintable()
        assert len(text) <= 120
    return True


def _is_plain(value):
    if isinstance(value, list | dict):
        return all(map(_is_plain, [*value, *(value.values() if isinstance(value, dict) else ())]))
    return isinstance(value, int | float | str | bytes | None)


def notices(choose):
    """A last word, a history or a heartbeat gives a printable text that names a listed party."""

    def heard(fields):
        return control.unpack(msgpack.packb(choose.changed(fields)))

    history = [[1, "add", 5], [2, "multiply", 6], [3, "open", 7]]
    try:
        match choose.below(3):
            case 0:
                fields = choose.pick([[1, "InputError"], [2, "twin"], [1, "CheatError", 0, 1, 2]])
                error = Notice.parse(heard(fields), 4).error(MEMBERS, 0, choose.below(4))
                assert error.party is None or error.party in range(4)
            case 1:
                histories = {0: divergence.parse(history), 1: divergence.parse(heard(history))}
                error = divergence.explain(0, MEMBERS, histories, 1, "a symptom")
            case 2:
                flow = [5, 5, True, False, False]
                both = {0: stalls.parse({1: flow}, 0, 4), 1: stalls.parse(heard({0: flow}), 1, 4)}
                error = both[1] and stalls.deadlock(both, MEMBERS)
    except control.Malformed:
        return False
    assert str(error).isprintable()
    assert len(str(error)) < 1000
    return True


def greetings(choose):
    """A caller's greeting and all that it then says on the watch line end in a printable error."""
    greeting = msgpack.unpackb((FIXTURES / "wire/greeting.msgpack").read_bytes())
    greeting["agenda"][0] = {"mpcnet version": VERSION, "wire version": WIRE_VERSION}
    beat = {
        "beat": {1: [5, 5, True, False, False]},
        "sent": 9,
        "received": 0,
        "broken": {"data": 0},
    }
    last = choose.pick([[0, "InputError"], [0, "diverged"], [2, "absent"], [2, "excused"]])
    said = [greeting, beat, {"received": 0}, {"goodbye": True}]
    said.append({"stop": last, "symptom": "a text", "history": [[1, "add", 5]]})
    at = choose.below(len(said))
    said[at] = choose.changed(said[at])
    _, error = answered(map(msgpack.packb, said))
    assert error is None or isinstance(error, PeerError)
    assert str(error).isprintable()
    return "its input failed" in str(error)


def orders(choose):
    """The dealer serves what both parties order alike, for a run or a store, or names one."""

    def told(*values):
        bodies = map(msgpack.packb, values)
        return b"".join(HEADER.pack(3, 0, 0, 0, len(body)) + body for body in bodies)

    order, storing = choose.pick(ORDERS), choose.below(4) == 0
    if storing:
        firsts, wanted = choose.changed({0: [0, 5], 1: [order]}), [order]
        firsts, wanted = (
            (firsts.get(0), firsts.get(1)) if type(firsts) is dict else (firsts, wanted)
        )
        seeds = bytes(32 * (len(firsts) if isinstance(firsts, list) else 0))
        wire = told(firsts) + HEADER.pack(2, 0, 0, 0, len(seeds)) + seeds + told(wanted, None)
    else:
        wire = told(choose.changed([order, 1]), None)
    try:
        (serve_store if storing else serve)(replayed(2, {p: Replay(wire) for p in (0, 1)}, (0, 1)))
    except PeerError:
        return False
    return True
