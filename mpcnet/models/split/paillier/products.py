"""A host's matrix times the guest's, under the host's key: an offer, its answer, and the reading.

The host offers its matrix encrypted. The guest answers with the encrypted product plus numbers of
its own, which it encrypts afresh. So the host reads that sum, and learns nothing of its terms.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from mpcnet.crypto.paillier import PrivateKey, PublicKey, from_bytes, to_bytes
from mpcnet.errors import PeerError
from mpcnet.models.split.paillier.packing import Integers, Packing
from mpcnet.models.split.paillier.workers import Reserve, Workers, portions
from mpcnet.net import Member


class NoKey(PublicKey):
    """For emulated runs: both halves of a key under which a ciphertext is its plaintext."""

    def __init__(self, bits: int) -> None:
        super().__init__((1 << bits) - 1, 0)
        self.public = self

    def accepts(self, ciphertexts: Iterable[int]) -> bool:
        return True

    def randomizer(self) -> int:
        return 0

    def encrypt(self, message: int, randomizer: int) -> int:
        return message % self.n

    def decrypt(self, ciphertext: int) -> int:
        return ciphertext

    def add(self, first: int, second: int) -> int:
        return (first + second) % self.n

    def combine(self, groups: Sequence[Sequence[int]], rows: Sequence[Sequence[int]]) -> list[int]:
        return [sum(map(operator.mul, group, row)) for group in groups for row in rows]


class _End:
    """The state that both sides share. Calls may take long, so run them on a thread."""

    def __init__(
        self, key: PublicKey, randomizer: Callable[[], int], peer: Member, workers: Workers
    ) -> None:
        self.key, self._peer, self._workers = key, peer, workers
        self.reserve = Reserve(randomizer, workers)

    def _encrypt(self, plaintexts: list[int]) -> list[int]:
        return list(map(self.key.encrypt, plaintexts, self.reserve.take(len(plaintexts))))

    def unpack(self, packing: Packing, plaintexts: list[int]) -> Integers:
        if (values := packing.unpack(plaintexts, self.key.n)) is None:
            raise self._invalid("numbers that no product gives")
        return values

    def _ciphertexts(self, data: bytes) -> list[int]:
        ciphertexts = from_bytes(data, self.key.ciphertext_bytes)
        if not self.key.accepts(ciphertexts):
            raise self._invalid("an invalid ciphertext")
        return ciphertexts

    def _invalid(self, what: str) -> PeerError:
        return PeerError(f"{self._peer} sent {what}; its operator must look into it", self._peer.id)


class Offering(_End):
    """The host's side, which has the private key."""

    def __init__(self, key: PrivateKey | NoKey, guest: Member, workers: Workers) -> None:
        super().__init__(key.public, key.randomizer, guest, workers)
        self._decrypt = key.decrypt

    def offer(self, packing: Packing, left: Integers) -> bytes:
        return to_bytes(self._encrypt(packing.spread(left)), self.key.ciphertext_bytes)

    def read(self, packing: Packing, answer: bytes, own: Integers | None = None) -> list[int]:
        """The plaintexts of an answer, plus those of a matrix of its own."""
        plaintexts = self._workers.map(self._decrypt, self._ciphertexts(answer))
        if own is None:
            return plaintexts
        return [(a + b) % self.key.n for a, b in zip(plaintexts, packing.pack(own), strict=True)]


class Answering(_End):
    """The guest's side, which has only the public key."""

    def __init__(self, key: PublicKey, host: Member, workers: Workers) -> None:
        super().__init__(key, key.randomizer, host, workers)

    def answer(self, packing: Packing, offer: bytes, right: Integers, own: list[int]) -> bytes:
        """The offered matrix times `right`, plus these plaintexts."""
        key, offered, size = self.key, self._ciphertexts(offer), packing.inner * packing.across
        groups = [offered[at : at + size] for at in range(0, len(offered), size)]
        count = self._workers.count
        # Rows are split only where groups are too few, since each portion needs its own tables.
        rows = portions(packing.weights(right), -(-count // len(groups)))
        tasks = [partial(key.combine, x, some) for x in portions(groups, count) for some in rows]
        products = [product for results in self._workers.run(tasks) for product in results]
        return to_bytes(map(key.add, products, self._encrypt(own)), key.ciphertext_bytes)
