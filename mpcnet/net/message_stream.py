"""Length-prefixed control messages over a TLS connection, on the running event loop."""

import asyncio
from collections import deque
from collections.abc import Iterable
from typing import Any

from mpcnet.net import control
from mpcnet.net.tls import CHUNK, Connection

# The most bytes of a message that is neither a first greeting nor a notice.
BRIEF = 1 << 16


class MessageStream:
    """Sends and receives messages. It raises `OSError` if broken, and `Malformed` for bad input."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.flushed = asyncio.Event()
        self.flushed.set()
        self.size = 0  # of the last message received
        self._loop = asyncio.get_running_loop()
        self._pieces: deque[memoryview] = deque()
        self._attached = True

    async def handshake(self) -> bytes:
        """Complete TLS, and return the certificate that the peer proved to be its own."""
        while True:
            certificate = self.connection.shake()
            self._flush()
            if certificate is not None:
                return certificate
            await self._readable()

    def send(self, message: object) -> None:
        """Queue a message. `flushed` is set once it has been sent, or the connection has failed."""
        packed = control.pack(message)
        self.send_bytes([memoryview(len(packed).to_bytes(4, "little") + packed)])

    def send_bytes(self, pieces: Iterable[memoryview]) -> None:
        """Queue raw bytes, with no length prefix."""
        self._pieces.extend(pieces)
        self._flush()

    async def receive(self, limit: int = control.MAX_BYTES) -> dict[str, Any]:
        """The next message. Nothing beyond it is consumed."""
        self.size = size = int.from_bytes(await self._exactly(4), "little")
        if size > limit:
            raise control.Malformed
        message = control.unpack(await self._exactly(size))
        if not isinstance(message, dict):
            raise control.Malformed
        return message

    async def receive_bytes(self, most: int) -> bytes:
        """Read from one to `most` raw bytes."""
        view = memoryview(bytearray(min(most, CHUNK)))
        while not (count := self.connection.read(view)):
            await self._readable()
        return bytes(view[:count])

    def detach(self) -> Connection:
        """Take the connection off this loop."""
        if self._attached:
            self._attached = False
            self._loop.remove_reader(self.connection.fd)
            self._loop.remove_writer(self.connection.fd)
        return self.connection

    def close(self) -> None:
        """Close the connection, unless it was detached."""
        if self._attached:
            self.detach().close()

    def _flush(self) -> None:
        written = self.connection.write(self._pieces)
        if not written and self.connection.spent:  # a stream is replaced, and never renewed
            self.connection.error = OSError("its TLS key is spent")
        if written or self.connection.error:
            self._loop.remove_writer(self.connection.fd)
            self.flushed.set()
        else:
            self.flushed.clear()
            self._loop.add_writer(self.connection.fd, self._flush)

    async def _exactly(self, size: int) -> bytearray:
        content = bytearray()
        while len(content) < size:
            content += await self.receive_bytes(size - len(content))
        return content

    async def _readable(self) -> None:
        if self.connection.error:
            raise self.connection.error
        ready = asyncio.Event()
        self._loop.add_reader(self.connection.fd, ready.set)
        try:
            await ready.wait()
        finally:
            self._loop.remove_reader(self.connection.fd)
