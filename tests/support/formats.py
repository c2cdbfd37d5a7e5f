"""The files that later releases are held to, and the programs that use them."""

import asyncio
import json
import math
import zlib
from collections import deque
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import yaml

from mpcnet.net import Channel, Endpoint, Member, control, terms
from mpcnet.net.control_thread import ControlThread
from mpcnet.net.divergence import explain

FIXTURES = Path(__file__).parents[1] / "formats/fixtures"


def stored(name):
    return json.loads((FIXTURES / name).read_text("utf-8"))


def predict_with(case, folder, models=None):
    """Each party's outcome of the case's prediction. `models` replace its `model.shares`."""
    from support.jobs import run_job
    from support.split import run_split

    source = FIXTURES / case
    job = yaml.safe_load((source / "predict.yaml").read_text())
    inputs = [{"model": path} for path in models or sorted(source.glob("model?.shares"))]
    for own, examples in zip(inputs, sorted(source.glob("examples?.*")), strict=False):
        own["predict"] = examples
    if job["protocol"] == "paillier":
        return run_split(folder, inputs, emulate=False, **job)
    setup = {"additive": "additive2"}.get(job["protocol"], job["protocol"])
    return run_job(folder, "emulated" if case == "emulated" else setup, inputs, **job)


def weight(name, shape):
    """Values that follow from a weight's name, so that a blueprint needs no stored ones."""
    if not shape:
        return np.zeros(())
    values = np.cos(zlib.crc32(name.encode()) % 1000 + np.arange(math.prod(shape)) ** 2.0 % 1009)
    positive = len(shape) == 1 and name.endswith(("weight", "running_var"))
    size = 1.5 / math.prod(shape[1:]) ** 0.5 if len(shape) > 1 else 0.3
    return (positive + size * values).reshape(shape)


def conversation(channel):
    """Every kind of frame, between two parties. It returns all that this party received."""
    me, peer = channel.id, 1 - channel.id
    channel.note("add", 7)
    words = np.array([me, 2**64 - 1], np.uint64)
    got = channel.exchange({peer: [words, words[:1]]}, {peer: [16, 8]})[peer]
    channel.push(peer, [np.full(2**20 + 3, me + 1, np.uint8)])
    got += channel.pull(peer, [2**20 + 3])
    channel.send_public(peer, {"from": me, "sizes": [1.5, None, b"\xff"]})
    return [bytes(x) for x in got], channel.receive_public(peer), channel.publish(f"größe {me}")


class Starved(Exception):
    """The recording has ended, and a party would wait."""


class Replay:
    """A stream that gives recorded bytes, `piece` at a time, and keeps what is written."""

    def __init__(self, incoming, piece=2**30):
        self.incoming, self.written, self._piece = memoryview(incoming), bytearray(), piece

    def write(self, pieces):
        while pieces:
            self.written += pieces.popleft()
        return True

    def read(self, view):
        count = min(len(view), len(self.incoming), self._piece)
        view[:count], self.incoming = self.incoming[:count], self.incoming[count:]
        return count


def replayed(me, streams, group=None):
    """The channel of party `me`, whose peers are these streams, by id."""
    members = [Member(i, "", "memory", 0, b"") for i in range(len(streams) + 1)]

    def wait(readers, writers):
        if not any(streams[peer].incoming for peer in readers):
            raise Starved

    transport = SimpleNamespace(
        streams=streams,
        failure=None,
        history=deque(),
        wait=wait,
        offload=lambda function: function(),
        diverged=partial(explain, me, members, {}),
    )
    return Channel(me, members, range(len(members)) if group is None else group, transport)


class Call:
    """A line on which a caller says these packed messages, and then hangs up."""

    def __init__(self, messages):
        self.sent, self.flushed, self._messages = [], asyncio.Event(), deque(messages)
        self.connection = SimpleNamespace(worn=False)
        self.flushed.set()

    def send(self, message):
        self.sent.append(control.pack(message))

    async def receive(self, limit=None):
        if not self._messages:
            raise ConnectionResetError
        self.size = len(packed := self._messages.popleft())
        if not isinstance(message := control.unpack(packed), dict):
            raise control.Malformed
        return message


def answered(messages):
    """What party 1 of three sends, and its error if any, when party 0 calls with these."""
    members = tuple(Member(i, f"site{i}", "memory", 0, b"%d" % i) for i in range(3))
    endpoint, call = Endpoint(1, members, None, None), Call(messages)
    agenda = terms.agenda(endpoint, (0, 1), {"task": "train"}, {})
    thread = ControlThread(endpoint, SimpleNamespace(absence=str, refusals=()), agenda, (0, 1))
    with closing(thread._loop) as loop, suppress(ConnectionResetError, control.Malformed):
        loop.run_until_complete(thread.mesh.answer(call, 0))
    return call.sent, thread.error
