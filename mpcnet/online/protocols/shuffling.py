"""The shuffles of the semi-honest protocols, and their opening of bits.

A shuffle is a chain of permutations, of which every coalition that the protocol resists lacks one.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from mpcnet.crypto.permutations import permutations, permuted
from mpcnet.crypto.streams import Stream
from mpcnet.kernels.jit import Words
from mpcnet.net import Channel
from mpcnet.online.protocols.dealing import HELPER
from mpcnet.preproc.kinds import Permutation
from mpcnet.preproc.source import Source


def with_helper(
    channel: Channel, streams: Mapping[int, Stream], serials: Sequence[int], split: Words
) -> Words:
    """The first round under `replicated`, for a secret that is split between pair and helper.

    Party 0 and the helper permute their summands. Party 0 hands its own to party 1, under words
    that the helper takes off its summand. Then party 1 and the helper permute. Party 0 gets zeros.
    """
    (drawn, masked), shape, me = serials, split.shape, channel.id

    def moved(values: Words, peer: int) -> Words:
        return permuted(values, permutations(streams[peer], drawn, *shape[:2]))

    if me == 0:
        sent = moved(split, HELPER) + streams[HELPER].words(masked, 0, shape)
        channel.exchange({1: [sent.ravel()]}, {})
        return np.zeros(shape, np.uint64)
    if me == 1:
        (received,) = channel.exchange({}, {0: [split.nbytes]})[0]
        return moved(received.view(np.uint64).reshape(shape), HELPER)
    channel.exchange({}, {})
    return moved(moved(split, 0) - streams[0].words(masked, 0, shape), 1)


def kinds(shape: tuple[int, ...], parties: int) -> list[Permutation]:
    """The items of a shuffle with a dealer."""
    lines, count, width = shape
    return [Permutation(lines, count, width, owner) for owner in range(parties)]


def with_dealer(channel: Channel, source: Source, own: Words) -> Words | None:
    """Each party in turn gets the secret less a mask, and permutes that.

    The permuted mask comes shared with the item (Chase, Ghosh and Poburinnaya, 2020).
    """
    group = channel.group
    wanted = kinds(own.shape, len(group))
    if not all(map(source.offers, wanted)):
        return None
    for owner, kind, item in zip(group, wanted, list(map(source.take, wanted)), strict=True):
        seed, mask = item.masks
        masked = np.subtract(own, mask, out=mask)
        if channel.id != owner:
            channel.exchange({owner: [masked.ravel()]}, {})
            (own,) = item.derived()
            continue
        arrived = channel.exchange({}, {peer: [own.nbytes] for peer in group if peer != owner})
        for (buffer,) in arrived.values():
            masked += buffer.view(np.uint64).reshape(own.shape)
        own = kind.derive(seed, masked)[0] + item.derived()[0]
    return own


def open_planes(
    channel: Channel, holders: Sequence[int], streams: Mapping[int, Stream], serial: int, own: Words
) -> Words:
    """The XOR of the holders' planes, at every party.

    They first add a sharing of zero, since one share would tell the helper about masked values.
    """
    me, total = channel.id, np.zeros(own.size, np.uint64)
    senders, send = [party for party in holders if party != me], {}
    if me in holders:
        total ^= own.ravel()
        for peer in senders:
            total ^= streams[peer].words(serial, 0, total.shape)
        send = {peer: [total] for peer in channel.group if peer != me}
    for (buffer,) in channel.exchange(send, dict.fromkeys(senders, (total.nbytes,))).values():
        total = total ^ buffer.view(np.uint64)
    return total.reshape(own.shape)
