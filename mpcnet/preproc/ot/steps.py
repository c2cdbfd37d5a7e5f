"""The three exchanges that all recipes are built from, as generators that do no I/O.

A generator yields what it sends and how many words it expects, both by peer, and is given those
words. It transfers only in its first trip, so both ends of an extension make their calls in the
same order. A pad hides one payload, and is used for nothing else.
"""

from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mpcnet.crypto.extension import Receiver, Sender, message_words
from mpcnet.kernels import bits, transfers
from mpcnet.kernels.jit import Words

T = TypeVar("T")
Buffers = dict[int, list[Words]]
Trip = tuple[Buffers, dict[int, list[int]]]
Steps = Generator[Trip, Buffers, T]


class Ends(NamedTuple):
    """This party's ends of the extensions, by peer."""

    id: int
    receivers: Mapping[int, Receiver]
    senders: Mapping[int, Sender]


class Pads(NamedTuple):
    """Random transfers, as (row, lane, word). The choice of row j is bit j of the lane's word."""

    choices: Words
    chosen: dict[int, Words]  # by the peer that sent
    offered: dict[int, Words]  # by the peer that chose; a first axis has both pads

    def __repr__(self) -> str:
        return "Pads()"


def interleave(batches: Iterable[Sequence[Steps[Any]]]) -> Steps[None]:
    """Run tasks in shared trips, in their order. Each batch starts one trip after the last."""
    waiting = iter(batches)
    running: list[tuple[Steps[Any], Any]] = []
    while running := running + [(task, None) for task in next(waiting, ())]:
        send: Buffers = {}
        expect: dict[int, list[int]] = {}
        asked = []
        for task, reply in running:
            try:
                buffers, sizes = task.send(reply)
            except StopIteration:
                continue
            asked.append((task, sizes))
            for peer in buffers:
                send.setdefault(peer, []).extend(buffers[peer])
            for peer in sizes:
                expect.setdefault(peer, []).extend(sizes[peer])
        if not asked:
            return
        arrived = {peer: iter(got) for peer, got in (yield send, expect).items()}
        running = [
            (task, {peer: [next(arrived[peer]) for _ in sizes[peer]] for peer in sizes})
            for task, sizes in asked
        ]


def unfold(values: Words, rows: int) -> Words:
    """The low bits of each value, as (row, lane)."""
    out = np.empty((rows, values.size), np.uint64)
    transfers.unfold(values, out)
    return out


def transfer(
    ends: Ends,
    choices: Words,
    rows: int,
    words: int,
    senders: Sequence[int],
    choosers: Sequence[int],
) -> Steps[Pads]:
    """One trip: choose from each of `senders`, and offer to each of `choosers`."""
    shape, count = (rows, choices.size, words), rows * choices.size
    send, chosen = {}, {}
    if senders:
        unfolded = unfold(choices, rows).ravel()
        for peer in senders:
            message, pads = ends.receivers[peer].choose(unfolded, words)
            send[peer], chosen[peer] = [message], pads.reshape(shape)
        del unfolded
    arrived = yield send, {peer: [message_words(count)] for peer in choosers}
    offered = {
        peer: ends.senders[peer].answer(arrived[peer][0], count, words).reshape(2, *shape)
        for peer in choosers
    }
    return Pads(choices, chosen, offered)


def multiply(pads: Pads, payload: Words, widths: Words, out: Words) -> Steps[None]:
    """One trip: add to `out` a share of each chooser's bit times each sender's payload.

    `out` is (row, lane × word), and row j is right modulo 2^widths[j]. So is `payload`, or it has
    one row for all.
    """
    shape = bits.words_for(int(widths.sum())), out.shape[1]
    send = {}
    for peer, both in pads.offered.items():
        zero, one = both.reshape(2, *out.shape)
        send[peer] = [np.zeros(shape, np.uint64)]
        transfers.correct(zero, one, payload, widths, send[peer][0])
        out -= zero
    pads.offered.clear()
    arrived = yield send, {peer: [shape[0] * shape[1]] for peer in pads.chosen}
    for peer, chosen in pads.chosen.items():
        choices = pads.choices.repeat(chosen.shape[2])
        share = chosen.reshape(out.shape)
        transfers.add_chosen(arrived[peer][0].reshape(shape), choices, widths, share)
        out += share


def and_(pads: Pads, payload: Words, rows: int, out: Words) -> Steps[None]:
    """One trip: XOR into `out` a share of each chooser's word AND each of a sender's words.

    `out` and `payload` are (k, lane), and only their low `rows` bits count.
    """

    def gathered(pad: Words, into: Words) -> Words:
        transfers.add_gathered(np.ascontiguousarray(pad.transpose(2, 0, 1)), into)
        return into

    send = {}
    for peer, (zero, one) in pads.offered.items():
        share = gathered(zero, np.zeros_like(out))
        send[peer] = [bits.pack(gathered(one, share ^ payload), rows)]
        out ^= share
    pads.offered.clear()
    arrived = yield send, {peer: [bits.words_for(out.size * rows)] for peer in pads.chosen}
    for peer, chosen in pads.chosen.items():
        out ^= bits.unpack(arrived[peer][0], rows, out.size).reshape(out.shape) & pads.choices
        gathered(chosen, out)
