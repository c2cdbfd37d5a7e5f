"""Correlated randomness that is made only to be measured. It is opened in order to check it."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mpcnet.bench import generators as sizes
from mpcnet.crypto.streams import Stream, new_seed
from mpcnet.kernels.bilinear import MATMUL, MULTIPLY, Bilinear
from mpcnet.kernels.jit import Words
from mpcnet.kernels.windows import IMAGE, WEIGHT, Axis, Convolution
from mpcnet.net import Channel
from mpcnet.preproc.kinds import BitTriple, DaBits, EdaBits, Kind, Triple, TruncationPair
from mpcnet.preproc.source import Source

if TYPE_CHECKING:
    from mpcnet.preproc.ot.steps import Pads

_SHIFT = 20  # of a truncation pair: the default precision


class Batch(NamedTuple):
    """`make` is timed. `check` takes its value, and gives the part of it that is wrong."""

    make: Callable[[], Any]
    check: Callable[[Any], float]


def _convolution(images: int) -> Triple:
    axis = Axis(sizes.SIDE, sizes.KERNEL, sizes.OUTPUT_SIDE)
    c = Convolution(images, sizes.CHANNELS, sizes.FILTERS, 1, axis, axis)
    return Triple(Bilinear.convolution(c, IMAGE, WEIGHT), c.shape(IMAGE), c.shape(WEIGHT))


_KINDS: dict[str, Callable[[int], Kind]] = {
    "boolean-triples": lambda size: BitTriple(1, 1, 1, size // 64),
    "arithmetic-triples": lambda size: Triple(MULTIPLY, (size,), (size,)),
    "dabits": lambda size: DaBits(1, size),
    "edabits": lambda size: EdaBits(size, 0, 64),
    "truncation-pairs": lambda size: TruncationPair(size, _SHIFT),
    sizes.MATRIX: lambda size: Triple(MATMUL, (size, sizes.INNER), (sizes.INNER, sizes.COLUMNS)),
    sizes.CONVOLUTION: _convolution,
}


def batch(channel: Channel, source: Source, name: str, size: int) -> Batch:
    """One generator's work, at this party."""
    if name == sizes.TRANSFERS:
        return _transfers(channel, size)
    kind = _KINDS[name](size)

    def make() -> list[Words]:
        item = source.take(kind)
        return [*item.masks, *item.derived()]

    return Batch(make, functools.partial(_check_item, channel, kind))


def _check_item(channel: Channel, kind: Kind, shares: list[Words]) -> float:
    """The first party adds up the shares, and derives the values again from the masks."""
    first, *others = channel.group
    if channel.id != first:
        channel.exchange({first: shares}, {})
        return 0
    parts, masks = (*kind.masks(), *kind.derived()), len(kind.masks())
    lengths = [share.nbytes for share in shares]
    for theirs in channel.exchange({}, dict.fromkeys(others, lengths)).values():
        for part, total, share in zip(parts, shares, theirs, strict=True):
            part.add(total, share.view(np.uint64).reshape(part.shape))
    expected = channel.offload(kind.derive, *shares[:masks])
    wrong = (
        (found - value) << np.uint64(64 - part.width) != 0
        for part, found, value in zip(parts[masks:], shares[masks:], expected, strict=True)
    )
    return max(float(np.mean(flags)) for flags in wrong)


def _transfers(channel: Channel, size: int) -> Batch:
    from mpcnet.preproc.ot import OtMaker

    maker = OtMaker(channel, Stream("bench", new_seed()))
    list(maker.transfers(64))  # the base transfers, which are not timed
    return Batch(
        lambda: list(maker.transfers(size)),
        lambda made: float(np.mean([_check_pads(channel, pads) for pads in made])),
    )


def _check_pads(channel: Channel, pads: "Pads") -> float:
    """Each chooser shows what it got, which must be the pad of its choice and not the other."""
    send = {peer: [pads.choices, chosen] for peer, chosen in pads.chosen.items()}
    received = channel.exchange(send, {peer: [x.nbytes for x in send[peer]] for peer in send})
    right = []
    for peer, (choices, chosen) in received.items():
        offered = pads.offered[peer]
        equal = (offered == chosen.view(np.uint64).reshape(offered.shape[1:])).all(-1)
        choice = np.unpackbits(choices, bitorder="little").reshape(-1, 64).T
        right.append((equal[1] == choice) & (equal[0] != choice))
    return 1 - float(np.mean(right))
