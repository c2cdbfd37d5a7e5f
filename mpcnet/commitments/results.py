"""Commitments to values that nobody knows, made from their shares.

The parties split a result into one summand each, modulo 2⁶⁴. All but the first draw theirs, and the
rest is opened to the first, to which it is uniform. Each commits to its summand, and the points add
up. So an opening takes every party, and a party that loses its part loses the commitment.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np
from pydantic import JsonValue

from mpcnet.commitments import pedersen, proof
from mpcnet.commitments.proof import Prover
from mpcnet.commitments.records import Item, Opening, Record, digest_of
from mpcnet.crypto import vectors
from mpcnet.crypto.streams import SEED_BYTES, new_seed
from mpcnet.errors import IntegrityError
from mpcnet.kernels.jit import Words
from mpcnet.online.engine import Engine
from mpcnet.online.fixed import Fixed
from mpcnet.online.protocols.base import Share


def items_of(values: Mapping[str, Fixed]) -> tuple[Item, ...]:
    return tuple(Item(name=k, shape=x.shape, scale=x.scale, top=x.bound) for k, x in values.items())


def commit(
    prover: Prover, what: str, values: Mapping[str, Fixed], about: Mapping[str, JsonValue]
) -> Opening:
    """This party's part of a commitment that all have checked against the shares."""
    engine = prover.engine
    protocol, channel = engine.protocol, engine.channel
    holders, items, seed = channel.group, items_of(values), new_seed()
    first, width = channel.id == holders[0], pedersen.width_for(items)
    own = {} if first else prover.summand(seed, items)
    for item, x in zip(items, values.values(), strict=True):
        drawn = _sum(engine, holders[1:], item, own)
        flat = protocol.linear(np.ravel, x.share)
        rest = protocol.open(protocol.linear(np.subtract, flat, drawn), holders[:1])
        if rest is not None:
            own[item.name] = rest.reshape(item.shape)

    blocks = sum(pedersen.block_counts(items, width))
    prover.count_terms(holders, sum(item.size for item in items) + 32 * len(holders) * blocks)
    mine = prover.points(list(own.values()), width, seed)
    each = prover.broadcast(holders, mine, blocks * vectors.POINT_BYTES)
    try:
        points = vectors.pack(channel.offload(proof.added, each))
    except ValueError:
        engine.fail_together(_spoilt(what))
    record = Record(
        what=what,
        holders=holders,
        items=items,
        about=dict(about),
        content=None,
        width=width,
        points=digest_of(points),
    )
    opening = Opening(record, points, {channel.id: seed}, own if first else None)
    if not holds(prover, opening, values):
        engine.fail_together(_spoilt(what))
    return opening


def _spoilt(what: str) -> IntegrityError:
    return IntegrityError(f"a party gave a false part of the commitment to the {what}")


def _sum(engine: Engine, holders: Sequence[int], item: Item, own: Mapping[str, Words]) -> Share:
    """These holders' summands of an item, shared and added up."""
    protocol, me = engine.protocol, engine.channel.id
    words = own[item.name].ravel() if item.name in own else None
    tasks = (partial(protocol.input, x, (item.size,), words if x == me else None) for x in holders)
    return protocol.linear(lambda *parts: reduce(np.add, parts), *engine.together(*tasks))


def _summand(prover: Prover, opening: Opening) -> Mapping[str, Words]:
    seed = opening.seeds[prover.engine.channel.id]
    return opening.summand or prover.summand(seed, opening.record.items)


def holds(prover: Prover, opening: Opening, values: Mapping[str, Fixed]) -> bool:
    """Whether these shares hold the committed result. Each party gives its own opening."""
    record, summand = opening.record, _summand(prover, opening)
    if set(items_of(values)) != set(record.items):
        return False
    own = [summand[item.name] for item in record.items], opening.seeds[prover.engine.channel.id]
    shares = [values[item.name] for item in record.items]
    what = f"whether the shares hold the committed {record.what}"
    return prover.holds(record, opening.points, shares, own, what)


def recall(prover: Prover, opening: Opening) -> dict[str, Fixed]:
    """Share a committed result again from the parties' summands. The caller must check it."""
    engine, record, summand = prover.engine, opening.record, _summand(prover, opening)
    return {
        x.name: Fixed(engine, _sum(engine, record.holders, x, summand), x.scale, x.top).reshape(
            x.shape
        )
        for x in record.items
    }


def hand_over(
    prover: Prover, opening: Opening, to: Sequence[int], values: Mapping[str, Words] | None
) -> Opening:
    """Send the seeds to the result's recipients, which have its `values` and can then open it."""
    channel, record = prover.engine.channel, opening.record
    seeds = prover.send(record.holders, to, opening.seeds[channel.id], SEED_BYTES)
    if values is None:
        return opening
    if not channel.offload(pedersen.opens, record, values, seeds, opening.points):
        raise _spoilt(record.what)
    return replace(opening, seeds=seeds, values=values)
