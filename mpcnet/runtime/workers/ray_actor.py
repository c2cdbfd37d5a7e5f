"""A worker as Ray holds it, and the sealed form of its calls and their results.

Invariants:
- Ray is handed shares and rows only when sealed, as its object store may spill to a disk.
- A key serves one worker in one attempt. It is so small that Ray sends it straight to the actor.
"""

import os
import pickle
from itertools import count
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from mpcnet.children import outcome
from mpcnet.errors import IntegrityError
from mpcnet.version import VERSION

KEY_BYTES = 16
_NONCE, _TAG = 12, 16


class Seal:
    """One end of a worker's calls and results: pickles under AES-GCM, numbered per direction."""

    def __init__(self, key: bytes, *, at_worker: bool) -> None:
        self._key = algorithms.AES(key)
        self._sent, self._received = count(at_worker, 2), count(not at_worker, 2)

    def wrap(self, value: object) -> bytes:
        """Unlike `AESGCM`, this takes more than 2 GiB."""
        nonce = os.urandom(_NONCE)
        cipher = Cipher(self._key, modes.GCM(nonce)).encryptor()
        cipher.authenticate_additional_data(next(self._sent).to_bytes(8))
        body = cipher.update(pickle.dumps(value, 5))
        return b"".join([nonce, body, cipher.finalize(), cipher.tag])

    def unwrap(self, sealed: bytes) -> Any:
        try:
            cipher = Cipher(self._key, modes.GCM(sealed[:_NONCE], sealed[-_TAG:])).decryptor()
            cipher.authenticate_additional_data(next(self._received).to_bytes(8))
            plain = cipher.update(memoryview(sealed)[_NONCE:-_TAG])
            cipher.finalize()
        except (InvalidTag, ValueError):
            raise IntegrityError(
                "a message between this party and one of its workers was changed, repeated or "
                "swapped in its Ray cluster; check who can reach the cluster"
            ) from None
        return pickle.loads(plain)


class Actor:
    """Other versions of mpcnet call `greet` too, so it keeps its name and its result."""

    def greet(self) -> tuple[str, str]:
        """This node's version of mpcnet, and its address."""
        import ray

        return VERSION, ray.util.get_node_ip_address()

    def open(self, key: bytes) -> None:
        from mpcnet.runtime.workers.worker import Worker

        self._seal, self._worker = Seal(key, at_worker=True), Worker()

    def call(self, sealed: bytes) -> bytes:
        """An error is a result too, so Ray neither logs it nor changes its class."""
        try:
            method, arguments = self._seal.unwrap(sealed)
        except IntegrityError as error:
            return self._seal.wrap((None, error))
        return self._seal.wrap(outcome(self._worker, method, arguments))
