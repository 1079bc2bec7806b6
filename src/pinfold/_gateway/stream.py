"""One non-blocking socket, with TLS or without.

TLS runs on memory buffers, so that many records go in one system call.
"""

import socket
import ssl
import struct

_RECEIVED_AT_ONCE = 256 * 1024
_TLS_RECORD = 16 * 1024
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Stream:
    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.setblocking(False)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.tls: ssl.SSLObject | None = None
        self.is_shaking_hands = False
        self.has_ended = False  # Nothing more will come.
        self.unsent = memoryview(b"")
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()

    def start_tls(self, context: ssl.SSLContext, server_name: str | None) -> None:
        """As the server if there is no name to verify."""
        self.tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        self.is_shaking_hands = True
        self._decrypt(self.tls)

    def receive(self) -> bytes:
        """What has come, if anything. Raises `ssl.SSLError` or another `OSError`."""
        try:
            data = self.socket.recv(_RECEIVED_AT_ONCE)
        except BlockingIOError:
            return b""
        self.has_ended = not data
        if not self.tls:
            return data
        self._incoming.write(data)
        return self._decrypt(self.tls)

    def send(self, pieces: list[bytes]) -> None:
        """Takes the pieces out of the list."""
        data = b"".join(pieces)
        pieces.clear()
        if self.tls and data:
            self.tls.write(data)
            data = self._outgoing.read()
        self._queue(data)

    def flush(self) -> None:
        try:
            while self.unsent:
                self.unsent = self.unsent[self.socket.send(self.unsent) :]
        except BlockingIOError:
            return
        except OSError:  # The peer has stopped reading. What it has sent can still be read.
            pass
        self.unsent = memoryview(b"")

    def say_goodbye(self) -> None:
        if self.tls and not self.is_shaking_hands:
            try:
                self.tls.unwrap()
            except ssl.SSLError:
                pass  # It would wait for the peer's own goodbye.
            self._queue(self._outgoing.read())

    def close(self, reset: bool = False) -> None:
        if reset:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.socket.close()

    def _decrypt(self, tls: ssl.SSLObject) -> bytes:
        pieces = []
        try:
            if self.is_shaking_hands:
                tls.do_handshake()
                self.is_shaking_hands = False
            while self._incoming.pending:
                if not (piece := tls.read(_TLS_RECORD)):
                    self.has_ended = True
                    break
                pieces.append(piece)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self.has_ended = True
        finally:
            self._queue(self._outgoing.read())
        return b"".join(pieces)

    def _queue(self, data: bytes) -> None:
        if data:
            self.unsent = memoryview(bytes(self.unsent) + data if self.unsent else data)
            self.flush()
