"""One connection: the program's socket, the server's, their TLS, and the time limits.

Nothing is read from one side while the other has not taken what it was given, so memory stays flat. The server gets no
byte before a request has been admitted, and none of that request before its certificate has been verified.
"""

import os
import select
import socket
import ssl
import time

from pinfold._errors import Denial
from pinfold._events import Event
from pinfold._gateway.certificates import Authority
from pinfold._gateway.relay import Relay
from pinfold._gateway.requests import Gate, Route
from pinfold._gateway.stream import Stream

SECONDS_FOR_A_HEAD = 30
SECONDS_TO_REACH_SERVER = 30
SECONDS_OF_SILENCE = 15 * 60
# Closing a socket with unread data resets it, and the client would lose the refusal of its upload.
_SECONDS_TO_LINGER = 10
_SECONDS_UNTIL_QUIET = 0.1
_TLS_HANDSHAKE = b"\x16"
_ONLY_HTTP_2 = "the client offers only HTTP/2, and the gateway can inspect only HTTP/1.1"


class Connection:
    def __init__(
        self, client: int, server: int, route: Route, gate: Gate, authority: Authority, trust: ssl.SSLContext
    ) -> None:
        self.client, self.server = Stream(client), Stream(server)
        self.route = route
        self._gate = gate
        self._authority = authority
        self._trust = trust
        self._relay: Relay | None = None  # Until it is known whether the client speaks TLS, and to whom.
        self._is_connecting = True
        self._failure: tuple[int, str] | None = None
        self._is_lingering = False
        self._waiting_for = ""
        self.deadline = time.monotonic() + SECONDS_OF_SILENCE
        self.is_closed = False

    def interests(self) -> tuple[int, int]:
        """The poll events to wait for, on the client's socket and on the server's."""
        client, server, relay = self.client, self.server, self._relay
        is_open = not (relay and relay.is_finished)
        has_room = not (server.unsent or (relay and (relay.to_server or not relay.wants_client)))
        reads_client = not client.has_ended and (self._is_lingering or (is_open and has_room and not self._floods()))
        writes_client = bool(client.unsent or (relay and relay.has_more))
        for_client = select.POLLIN * reads_client | select.POLLOUT * writes_client
        if self._failure or not is_open:
            return for_client, 0
        reads_server = relay is not None and not (server.has_ended or writes_client or self._is_connecting)
        return for_client, select.POLLIN * reads_server | select.POLLOUT * bool(self._is_connecting or server.unsent)

    def on_ready(self, stream: Stream) -> None:
        can_read = self.interests()[stream is self.server] & select.POLLIN
        stream.flush()
        if stream is self.client and can_read:
            self._read_client()
        elif stream is self.server and self._is_connecting:
            self._is_connecting = False
            if error := stream.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                self._fail(502, os.strerror(error))
        elif stream is self.server and can_read and self._relay:
            self._read_server(self._relay)
        self._advance()

    def on_deadline(self) -> None:
        if self._relay and self._waiting_for == "quiet":
            self._relay.server_is_quiet()
            self._advance(was_quiet=True)
        elif self._waiting_for == "server":
            self._fail(504, f"it did not answer within {SECONDS_TO_REACH_SERVER} s")
            self._advance()
        elif self._relay and self._waiting_for == "head":
            reason = f"its head was not complete after {SECONDS_FOR_A_HEAD} s"
            self._relay.refuse(Denial("http", str(self.route), reason), 408)
            self._advance()
        else:
            if self._relay and self._relay.is_in_exchange and not self._is_lingering:
                self._report(f"nothing was sent or received for {SECONDS_OF_SILENCE} s")
            self.is_closed = True

    def close(self) -> None:
        self.client.close(reset=not (self._relay and self._relay.is_finished) or self._relay.is_broken)
        self.server.close()

    def _floods(self) -> bool:
        """A client that sends and never reads would make TLS's own replies pile up."""
        return len(self.client.unsent) > 4 << 20

    def _read_client(self) -> None:
        client = self.client
        try:
            if self._is_lingering:
                client.has_ended = not client.socket.recv(1 << 20)
                return
            if not (self._relay or client.tls) and client.socket.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
                client.start_tls(self._authority.context_for(self.route.address, self._on_tls_name), None)
            data = client.receive()
        except BlockingIOError:
            return
        except OSError as error:
            if isinstance(error, ssl.SSLError) and any(word in str(error.reason) for word in ("_CA", "CERTIFICATE")):
                self._report("the client does not trust the gateway; it must use the certificates in $SSL_CERT_FILE")
            self.is_closed = True
            return
        if not self._relay and not client.is_shaking_hands:
            self._begin()
        if self._relay and data:
            self._relay.client_sent(data)
        if self._relay and client.has_ended and not client.tls:
            self._relay.client_sent(b"")  # It may only have closed its own half, and still wait for the response.
        elif client.has_ended:
            self._advance()
            self.is_closed = True

    def _on_tls_name(self, name: str) -> None:
        self.route = self.route._replace(tls_name=name)

    def _begin(self) -> None:
        if self.client.tls and self.route.tls_name is None:
            self._on_tls_name(self.route.address)
        self._relay = Relay(self._gate, self.route)
        if self.client.tls and self.client.tls.selected_alpn_protocol() == "h2":
            self._report(_ONLY_HTTP_2)
            self._relay.to_client.append(_http_2_farewell(f"pinfold: {_ONLY_HTTP_2}".encode()))
            self._relay.is_finished = True
        elif self._failure:
            self._relay.server_failed(*self._failure)

    def _read_server(self, relay: Relay) -> None:
        try:
            data = self.server.receive()
        except ssl.SSLCertVerificationError as error:
            self._fail(502, f"the host does not trust its certificate: {error.verify_message}")
        except ssl.SSLError as error:
            self._fail(502, f"TLS failed: {error.reason}")
        except OSError:  # A reset is passed on as one, so that the client tries again where it would have.
            relay.is_finished = relay.is_broken = True
        else:
            if data:
                relay.server_sent(data)
            if self.server.has_ended and self.server.is_shaking_hands:
                self._fail(502, "it closed the connection during the TLS handshake")
            elif self.server.has_ended:
                relay.server_sent(b"")

    def _fail(self, status: int, reason: str) -> None:
        self._failure, self._is_connecting = (status, reason), False
        if self._relay:
            self._relay.server_failed(status, reason)

    def _advance(self, was_quiet: bool = False) -> None:
        client, server, relay = self.client, self.server, self._relay
        if self.is_closed:
            return
        if relay and not self._is_lingering:
            if not (relay.has_more and client.unsent):
                relay.advance()
            if relay.to_server and not self._is_connecting:
                if self.route.tls_name and not server.tls:
                    server.start_tls(self._trust, self.route.tls_name)
                if not server.is_shaking_hands:
                    server.send(relay.to_server)
            client.send(relay.to_client)
            if client.has_ended and not (relay.to_server or server.unsent or self._is_connecting):
                _end_sending(server)
            if relay.is_finished and not relay.is_broken:
                self._is_lingering = True
                client.say_goodbye()
        if relay and relay.is_finished and not client.unsent:
            _end_sending(server)
            if not relay.is_broken:
                _end_sending(client)
            self.is_closed = relay.is_broken or client.has_ended
        self._set_deadline(was_quiet)

    def _set_deadline(self, was_quiet: bool) -> None:
        relay = self._relay
        if self._is_lingering and not self.client.unsent:
            state, seconds = "close", float(_SECONDS_TO_LINGER)
        elif self._is_connecting or (self.server.is_shaking_hands and not self._failure):
            state, seconds = "server", SECONDS_TO_REACH_SERVER
        elif self.client.is_shaking_hands or (relay and relay.has_partial_head and not relay.is_finished):
            state, seconds = "head", SECONDS_FOR_A_HEAD
        elif relay and relay.is_holding and not (was_quiet or relay.has_more or self.client.unsent):
            state, seconds = "quiet", _SECONDS_UNTIL_QUIET
        else:
            state, seconds = "", SECONDS_OF_SILENCE
        # The first three run from their start, however the bytes trickle in.
        if state != self._waiting_for or state in ("quiet", ""):
            self._waiting_for, self.deadline = state, time.monotonic() + seconds

    def _report(self, reason: str) -> None:
        denial = Denial("http", str(self.route), reason)
        self._gate.report(Event("http", denial.target, denial=denial))


def _end_sending(stream: Stream) -> None:
    try:
        stream.socket.shutdown(socket.SHUT_WR)
    except OSError:
        pass  # The peer has gone already.


def _http_2_farewell(text: bytes) -> bytes:
    """An empty SETTINGS frame, then GOAWAY with the error HTTP_1_1_REQUIRED (RFC 9113)."""
    goaway = bytes(4) + (13).to_bytes(4) + text
    return bytes(3) + b"\x04" + bytes(5) + len(goaway).to_bytes(3) + b"\x07" + bytes(5) + goaway
