"""The exchange of ciphertexts and replies.

- Each party has its own key. It encrypts one of its operands for all peers, and replies to each
  peer's ciphertexts with its other operand.
- Messages' sizes and order follow from the shapes alone, and none has more than WAVE polynomials.
- Each result gets a fresh share of zero, so it is uniform even where it is a sum of no products.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mpcnet.crypto import lattice
from mpcnet.crypto.lattice import Bytes
from mpcnet.crypto.streams import SEED_BYTES, Stream, new_seed
from mpcnet.errors import PeerError
from mpcnet.kernels.bilinear import Bilinear
from mpcnet.kernels.jit import Words
from mpcnet.kernels.residues import Fractions, Residues
from mpcnet.net import Channel
from mpcnet.preproc.lattice import lowering
from mpcnet.preproc.lattice.packing import WAVE, Packing, Stack, choose

T = TypeVar("T")

GREETING_BYTES = SEED_BYTES + lattice.ciphertext_bytes(1)


class _Peer(NamedTuple):
    public_key: Residues
    plus: Stream  # whose words this party adds to its shares, and the peer subtracts
    minus: Stream


class Products:
    """One party's side of the exchange. All members of the group make the same calls in order."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._peers: dict[int, _Peer] = {}
        self._key: lattice.SecretKey
        self._calls = 0

    def cross(self, operation: Bilinear, a: Words, b: Words) -> Words:
        """A fresh, uniform share of the sum of operation(a_i, b_j) over all parties i ≠ j."""
        if a.dtype != np.uint64 or b.dtype != np.uint64:
            raise TypeError(f"shares are uint64 arrays, not {a.dtype} and {b.dtype}")
        lowering.result_shape(operation, a.shape, b.shape)
        if not self._peers:
            self._greet()
        share = lowering.apply(operation, a, b, self._multiply)
        self._calls += 1
        for peer in self._peers.values():
            share += peer.plus.words(self._calls, 0, share.shape)
            share -= peer.minus.words(self._calls, 0, share.shape)
        return share

    def _greet(self) -> None:
        channel = self._channel
        self._key = channel.offload(lattice.new_key)
        public = channel.offload(lattice.public_key, self._key)
        seeds = {peer: new_seed() for peer in channel.group if peer != channel.id}
        sent = {p: np.concatenate([np.frombuffer(s, np.uint8), public]) for p, s in seeds.items()}
        for peer, got in self._swap(sent).items():
            self._peers[peer] = _Peer(
                self._checked(peer, lattice.expand, got[SEED_BYTES:]),
                Stream("lattice/zero", seeds[peer]),
                Stream("lattice/zero", got[:SEED_BYTES].tobytes()),
            )

    def _multiply(self, a: Words, b: Words) -> Words:
        packing = choose(Stack._make((*a.shape, b.shape[2])))
        messages, factors = self._channel.offload(packing.cut, a, b)
        results, step = packing.new_results(), packing.sums_per_wave
        for first in range(0, packing.sums, step):
            self._wave(packing, first, messages[first : first + step], factors, results)
        return packing.gather(results)

    def _wave(
        self, packing: Packing, first: int, messages: Words, factors: Words, results: Words
    ) -> None:
        """Add to the results the shares of the sums that have these messages, from `first` on."""
        offload, kept = self._channel.offload, packing.kept()
        products, blocks, stretches = np.unravel_index(
            range(first, first + len(messages)), packing.grid
        )
        own = offload(lattice.encrypt, self._key, messages.reshape(-1, messages.shape[2]))
        arrived = self._swap(dict.fromkeys(self._peers, own))
        theirs = {p: self._checked(p, lattice.expand, arrived.pop(p)) for p in self._peers}
        for start in range(0, packing.replies, WAVE):
            some = slice(start, start + WAVE)
            plain, sent, shares = factors[products, stretches, some], {}, []
            for peer, ciphertexts in theirs.items():
                public = self._peers[peer].public_key
                sent[peer], share = offload(_reply, public, ciphertexts, plain, packing.rows, kept)
                shares.append(share)
            for peer, got in self._swap(sent).items():
                replies = got.view("<u2").reshape(sent[peer].shape)
                shares.append(self._checked(peer, lattice.decrypt, self._key, replies, kept))
            total = np.sum(shares, 0).reshape(len(messages), -1, len(kept))
            for product, block, share in zip(products, blocks, total, strict=True):
                results[product, block, some] += share

    def _swap(self, sent: Mapping[int, Bytes | Fractions]) -> dict[int, Bytes]:
        """Send each peer its message, and receive one of the same length from it."""
        arrived = self._channel.swap(
            {peer: [data] for peer, data in sent.items()},
            {peer: [data.nbytes] for peer, data in sent.items()},
        )
        return {peer: data for peer, (data,) in arrived.items()}

    def _checked(self, peer: int, read: Callable[..., T], *arguments: Any) -> T:
        try:
            return self._channel.offload(read, *arguments)
        except lattice.Malformed as error:
            name = self._channel.members[peer]
            raise PeerError(
                f"{name} sent {error}; check that its installation of mpcnet is intact", peer
            ) from None


def _reply(
    public: Residues, ciphertexts: Residues, factors: Words, spacing: int, kept: lattice.Places
) -> tuple[Fractions, Words]:
    """`lattice.reply` for several sums, concatenated."""
    sums = zip(np.split(ciphertexts, len(factors)), factors, strict=True)
    replies, shares = zip(
        *(lattice.reply(public, *one, spacing, kept) for one in sums), strict=True
    )
    return np.concatenate(replies), np.concatenate(shares)
