"""The hosts' part of the interactive layer: Σ activations @ weights, with each host's weights
split between it and the guest.

Invariants:
- A host's weights are the sum of two integer shares. The guest's is a fresh mask after every
  update, so no share grows, and neither tells anything of the weights or of how they changed.
- A host decrypts only what is masked, and its own rows' gradients. Those and the guest's products
  are opened by design, and tell much: see docs/how-to/split-networks.md.
- Every party makes the same rounds, with messages whose sizes follow from public facts.
"""

import math
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mpcnet.crypto.paillier import PrivateKey, PublicKey, from_bytes, to_bytes
from mpcnet.errors import PeerError
from mpcnet.ml.scaling import Floats
from mpcnet.ml.training import Rows
from mpcnet.models.split.paillier.packing import Integers, Packing
from mpcnet.models.split.paillier.products import Answering, NoKey, Offering
from mpcnet.models.split.paillier.scales import Scales, noise
from mpcnet.models.split.paillier.workers import Workers
from mpcnet.net import Channel

_START = 64  # the reach of a host's factor of the first weights


class HostActivations(NamedTuple):
    """A host's activations: how many a row has, and whether their gradient goes back."""

    width: int
    learns: bool


@dataclass(frozen=True)
class Terms:
    """All that is public of the layer."""

    guest: int
    hosts: Mapping[int, HostActivations]
    size: int  # its outputs
    key_bits: int
    encrypted: bool = True


def _uniform(shape: tuple[int, int], reach: float) -> Floats:
    return np.ldexp(noise(shape, 54).astype(np.float64), -53) * reach


class Side:
    """`shares` has this party's share of each host's weights, of shape (activations, outputs)."""

    def __init__(self, channel: Channel, terms: Terms, precision: int) -> None:
        self.terms, self.scales, self._channel = terms, Scales(precision), channel
        self._plaintext_bytes = terms.key_bits // 8
        self._ciphertext_bytes = terms.key_bits // 4
        self.shares = {
            host: np.zeros((feed.width, terms.size), object)
            for host, feed in terms.hosts.items()
            if channel.id in (host, terms.guest)
        }

    def restore(self, shares: Mapping[int, Integers], updates: int) -> None:
        """In place of `start`: go on from saved shares."""
        self.shares, self.scales = dict(shares), replace(self.scales, updates=updates)

    def _forward(self, host: int, rows: int) -> Packing:
        width = self.terms.hosts[host].width
        return self._packing(rows, width, self.terms.size, self.scales.product_bits(width))

    def _update(self, host: int, rows: int) -> Packing:
        width = self.terms.hosts[host].width
        return self._packing(width, rows, self.terms.size, self.scales.mask_bits + 1)

    def _backward(self, host: int, rows: int) -> Packing:
        width, size = self.terms.hosts[host].width, self.terms.size
        return self._packing(width, size, rows, self.scales.product_bits(size))

    def _packing(self, rows: int, inner: int, columns: int, width: int) -> Packing:
        return Packing.cheapest(rows, inner, columns, width, self.terms.key_bits)

    def _start_rows(self, host: int) -> int:
        return self.terms.hosts[host].width + self.terms.size

    def _updated(self) -> None:
        self.scales = replace(self.scales, updates=self.scales.updates + 1)

    def _send(self, messages: Mapping[int, bytes]) -> None:
        buffers = {peer: [np.frombuffer(data, np.uint8)] for peer, data in messages.items()}
        self._channel.exchange(buffers, {})

    def _receive(self, sizes: Mapping[int, int]) -> dict[int, bytes]:
        arrived = self._channel.exchange({}, {peer: [size] for peer, size in sizes.items()})
        return {peer: buffer.tobytes() for peer, (buffer,) in arrived.items()}


class HostSide(Side):
    def __init__(self, channel: Channel, terms: Terms, precision: int, workers: Workers) -> None:
        super().__init__(channel, terms, precision)
        self._me, self._offload, bits = channel.id, channel.offload, terms.key_bits
        key = self._offload(PrivateKey.generate, bits) if terms.encrypted else NoKey(bits)
        self._send({terms.guest: key.public.encode()})
        self._end = Offering(key, channel.members[terms.guest], workers)
        self._activations: Integers = np.zeros(0, object)

    def start(self) -> None:
        """Draw the first weights. They are this host's random matrix times the guest's."""
        shape = self._start_rows(self._me), self.terms.hosts[self._me].width
        self._learn(self.scales.values(_uniform(shape, _START), "a weight"), learns=False)

    def forward(self, activations: Floats) -> None:
        self._activations = self.scales.values(activations, "an activation of the bottom network")
        packing = self._forward(self._me, len(activations))
        self._send({self.terms.guest: self._offload(self._end.offer, packing, self._activations)})
        answer = self._hear(packing.answered * self._ciphertext_bytes)

        def complete() -> bytes:
            own = self._activations @ self.shares[self._me]
            masked = self._end.read(packing, answer, own + self.scales.blur(own.shape))
            return to_bytes(masked, self._plaintext_bytes)

        self._send({self.terms.guest: self._offload(complete)})

    def chosen(self, count: int) -> Rows:
        """The guest's choice of `count` rows of the last batch, which alone go backward.

        The choice follows from the labels, so a host that gets no gradients is given every row.
        """
        count = count if self.terms.hosts[self._me].learns else len(self._activations)
        rows = np.frombuffer(self._hear(4 * count), "<u4").astype(np.intp)
        if (np.diff(rows) < 1).any() or rows[-1] >= len(self._activations):
            guest = self._channel.members[self.terms.guest]
            raise PeerError(f"{guest} chose rows that the batch does not have", guest.id)
        self._activations = self._activations[rows]
        return rows

    def backward(self) -> Floats | None:
        """Update the weights. Returns each row's gradient, if this host learns from it."""
        return self._learn(self._activations, self.terms.hosts[self._me].learns)

    def _learn(self, activations: Integers, learns: bool) -> Floats | None:
        end, scales, share = self._end, self.scales, self.shares[self._me]
        update, back = (plan(self._me, len(activations)) for plan in (self._update, self._backward))

        def offer() -> bytes:
            return end.offer(update, activations.T) + (end.offer(back, share) if learns else b"")

        self._send({self.terms.guest: self._offload(offer)})
        cut = update.answered * self._ciphertext_bytes
        answer = self._hear(cut + learns * back.answered * self._ciphertext_bytes)

        def read() -> Floats | None:
            masked = end.unpack(update, end.read(update, answer[:cut], share << scales.shift))
            self.shares[self._me] = masked >> scales.shift
            return (
                scales.floats(end.unpack(back, end.read(back, answer[cut:])).T) if learns else None
            )

        gradients = self._offload(read)
        self._updated()
        return gradients

    def _hear(self, size: int) -> bytes:
        self._end.reserve.refill()
        return self._receive({self.terms.guest: size})[self.terms.guest]


class GuestSide(Side):
    def __init__(self, channel: Channel, terms: Terms, precision: int, workers: Workers) -> None:
        super().__init__(channel, terms, precision)
        keys = self._receive(dict.fromkeys(terms.hosts, 2 * self._ciphertext_bytes))

        def meet(host: int) -> Answering:
            bits, member = terms.key_bits, channel.members[host]
            key = PublicKey.decode(keys[host], bits) if terms.encrypted else NoKey(bits)
            if key is None:
                raise PeerError(f"{member} sent no valid Paillier key of {bits:,} bits", host)
            return Answering(key, member, workers)

        self._ends: dict[int, Answering] = self._for_each(meet)
        self._rows = 0  # of the last batch
        self._chosen: Rows = np.arange(0)  # those of them that go backward

    def start(self, deviation: float) -> None:
        """Draw the first weights, with this standard deviation.

        Each is a sum of products of a host's random numbers and the guest's, so neither party's
        own numbers tell it even a weight's sign.
        """
        steps = {}
        for host in self.terms.hosts:
            rows = self._start_rows(host)
            reach = 3 * deviation / (_START * math.sqrt(rows))
            steps[host] = self.scales.steps(_uniform((rows, self.terms.size), reach))
        self._learn(steps, {})

    def forward(self, rows: int) -> Floats:
        """The sum of the hosts' activations times their weights."""
        self._rows, self._chosen = rows, np.arange(rows)
        plans = {host: self._forward(host, rows) for host in self.terms.hosts}
        offers = self._receive({h: x.offered * self._ciphertext_bytes for h, x in plans.items()})
        masks = {
            host: [secrets.randbelow(self._ends[host].key.n) for _ in range(packing.answered)]
            for host, packing in plans.items()
        }

        def answer(host: int) -> bytes:
            return self._ends[host].answer(
                plans[host], offers[host], self.shares[host], masks[host]
            )

        self._answer(answer)
        masked = self._receive({h: x.answered * self._plaintext_bytes for h, x in plans.items()})

        def unmask(host: int) -> Floats:
            pairs = zip(from_bytes(masked[host], self._plaintext_bytes), masks[host], strict=True)
            products = self._ends[host].unpack(plans[host], [a - b for a, b in pairs])
            return self.scales.floats(products)

        total: Floats = np.sum(list(self._for_each(unmask).values()), 0)
        return total

    def choose(self, rows: Rows) -> None:
        """Tell the hosts that learn which rows of the last batch go backward, in their order."""
        self._chosen, every = rows, np.arange(self._rows)
        told = {host: rows if feed.learns else every for host, feed in self.terms.hosts.items()}
        self._send({host: some.astype("<u4").tobytes() for host, some in told.items()})

    def backward(self, gradients: Floats, rate: float) -> None:
        """Take a step of SGD on the mean of these rows' gradients, and send them on."""
        values = partial(self.scales.values, gradients, "a gradient at the interactive layer")
        returned = {host: values() for host, feed in self.terms.hosts.items() if feed.learns}
        steps = self.scales.steps(gradients * (-rate / len(gradients)))
        padded = np.zeros((self._rows, self.terms.size), object)  # for a host that kept every row
        padded[self._chosen] = steps
        self._learn({x: steps if x in returned else padded for x in self.terms.hosts}, returned)

    def _learn(self, steps: Mapping[int, Integers], gradients: Mapping[int, Integers]) -> None:
        scales, size = self.scales, self._ciphertext_bytes
        updates = {host: self._update(host, len(rows)) for host, rows in steps.items()}
        backs = {host: self._backward(host, len(rows)) for host, rows in gradients.items()}
        counts = {
            h: x.offered + (backs[h].offered if h in backs else 0) for h, x in updates.items()
        }
        offers = self._receive({host: count * size for host, count in counts.items()})

        def answer(host: int) -> bytes:
            end, share, update = self._ends[host], self.shares[host], updates[host]
            cut, mask = update.offered * size, noise(share.shape, scales.mask_bits)
            own = update.pack((share << scales.shift) + mask)
            reply = end.answer(update, offers[host][:cut], steps[host], own)
            # Both round down, so the mask's low bits round the weight up or down, with no bias.
            self.shares[host] = -(mask >> scales.shift)
            if host not in backs:
                return reply
            part = share @ gradients[host].T
            own = backs[host].pack(part + scales.blur(part.shape))
            return reply + end.answer(backs[host], offers[host][cut:], gradients[host].T, own)

        self._answer(answer)
        self._updated()

    def _answer(self, answer: Callable[[int], bytes]) -> None:
        self._send(self._for_each(answer))
        for end in self._ends.values():
            end.reserve.refill()

    def _for_each(self, function: Callable[[int], Any]) -> dict[int, Any]:
        return self._channel.offload(lambda: {host: function(host) for host in self.terms.hosts})
