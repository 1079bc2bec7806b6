"""HTTP on one connection, between the program (the client) and the server. No I/O.

The caller passes in what each side has sent, calls `advance`, and sends on `to_client` and `to_server`. There is one
exchange at a time, and both of its bodies stream at once, so a server can answer an upload early. `advance` makes only
a bounded amount of output. While `has_more` is set, the caller must call it again before it reads from the server.

Every refusal and failure ends the connection, so nothing that follows a doubtful request is ever read. No text of an
error holds a byte from the server, which might be a secret.
"""

import zlib
from collections.abc import Iterator
from http import HTTPStatus

import h11

from pinfold._errors import Denial, printable
from pinfold._events import Event
from pinfold._gateway.bodies import CODINGS, Body, CompressedBody
from pinfold._gateway.requests import MAX_HEAD, MAX_TARGET, Gate, Refused, Route
from pinfold._gateway.secrets import Headers, Swaps, swapped

_OUTPUT_AT_ONCE = 256 * 1024
_END = h11.EndOfMessage()


class _BadResponse(Exception):
    pass


class Relay:
    def __init__(self, gate: Gate, route: Route) -> None:
        self._gate = gate
        self._route = route
        self._client = h11.Connection(h11.SERVER, MAX_HEAD + MAX_TARGET)
        self._server = h11.Connection(h11.CLIENT, MAX_HEAD)
        self._method = b""
        self._swaps: Swaps = {}
        self._body: Body | None = None
        self._pieces: Iterator[bytes] = iter(())
        self._early = 0  # Bytes of later requests that have come during this exchange.
        self._failure: tuple[int, str] | None = None
        self.to_client: list[bytes] = []
        self.to_server: list[bytes] = []
        self.has_more = False
        self.has_partial_head = False
        self.is_finished = False  # Send what is left, then close.
        self.is_broken = False  # Reset the connection, so that half a response cannot pass for a whole one.

    @property
    def wants_client(self) -> bool:
        return self._early < MAX_HEAD or self._client.their_state in (h11.IDLE, h11.SEND_BODY)

    @property
    def is_in_exchange(self) -> bool:
        return self._client.our_state is not h11.IDLE

    @property
    def is_holding(self) -> bool:
        return bool(self._body and self._body.is_holding)

    def client_sent(self, data: bytes) -> None:
        """Empty data is the end of the stream, here and in `server_sent`."""
        self._client.receive_data(data)
        self.has_partial_head = not self.is_in_exchange
        if self._client.their_state in (h11.DONE, h11.MUST_CLOSE):
            self._early += len(data)

    def server_sent(self, data: bytes) -> None:
        if self._server.their_state is h11.IDLE or (not data and self._is_unanswered()):
            # The server has given up on the connection. A client that sees just that knows whether to try again.
            self.is_finished = True
        else:
            self._server.receive_data(data)

    def server_is_quiet(self) -> None:
        if self._body:
            self._send_data(self._body.release())

    def server_failed(self, status: int, reason: str) -> None:
        """Without a request yet, the next one is judged as usual, and then gets this answer."""
        self._failure = status, reason
        if self.is_in_exchange:
            self._answer(status, f"pinfold: cannot reach {self._route}: {reason}")

    def refuse(self, denial: Denial, status: int) -> None:
        self._gate.report(Event("http", denial.target, denial=denial))
        self._answer(status, f"pinfold: {denial}", denial.reason, denial.suggestion)

    def advance(self) -> None:
        self.has_more = False
        try:
            while not self.is_finished:
                self._read_request()
                if self.is_finished or not self._read_response() or not self._start_next_exchange():
                    return
        except Refused as refusal:
            self.refuse(refusal.denial, refusal.status)
        except _BadResponse as error:
            self._answer(502, f"pinfold: the response of {self._route} was withheld: {error}")

    def _is_unanswered(self) -> bool:
        return self._server.their_state is h11.SEND_RESPONSE and not self._server.trailing_data[0]

    def _read_request(self) -> None:
        while not self.is_finished and self._client.their_state in (h11.IDLE, h11.SEND_BODY):
            try:
                event = self._client.next_event()
            except h11.RemoteProtocolError as error:
                if self._client.trailing_data[1]:  # It has only hung up.
                    self.is_finished = self.is_broken = True
                    return
                reason = f"it is not valid HTTP/1.1: {str(error).partition(':')[0][:100]}"
                raise Refused(Denial("http", str(self._route), reason), error.error_status_hint) from None
            if isinstance(event, h11.Request):
                self._begin(event)
            elif isinstance(event, h11.Data):
                self.to_server += self._server.send_with_data_passthrough(event) or ()
            elif isinstance(event, h11.EndOfMessage):  # Without its trailers, which some servers take for headers.
                self.to_server.append(self._server.send(_END))
            else:
                self.is_finished = isinstance(event, h11.ConnectionClosed)
                return

    def _begin(self, request: h11.Request) -> None:
        self._method, self.has_partial_head = request.method, False
        admitted, self._swaps = self._gate.admit(request, self._route)
        if self._failure:
            self.server_failed(*self._failure)
        else:
            self.to_server.append(self._server.send(admitted))

    def _read_response(self) -> bool:
        """Whether the response is complete."""
        size = 0
        try:
            while self._client.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
                for piece in self._pieces:
                    self._send_data(piece)
                    if (size := size + len(piece)) > _OUTPUT_AT_ONCE:
                        self.has_more = True
                        return False
                event = self._server.next_event()
                if isinstance(event, h11.Data) and self._body:
                    self._pieces = self._body.feed(event.data)
                elif isinstance(event, h11.Data):
                    self._send_data(event.data)
                elif isinstance(event, h11.Response | h11.InformationalResponse):
                    self._send_head(event)
                elif isinstance(event, h11.EndOfMessage):
                    self._send_data(self._body.finish() if self._body else b"")
                    self._body = None
                    is_chunked = self._client.their_http_version == b"1.1"
                    trailers = self._scrubbed(event.headers.raw_items()) if is_chunked else []
                    self.to_client.append(self._client.send(h11.EndOfMessage(headers=trailers) if trailers else _END))
                else:
                    return False
        except (h11.ProtocolError, zlib.error):
            raise _BadResponse("it is not valid HTTP/1.1, is cut short, or has too long a head") from None
        return self.is_in_exchange

    def _send_head(self, response: h11.Response | h11.InformationalResponse) -> None:
        given = response.headers.raw_items()
        headers = self._scrubbed(given)
        if isinstance(response, h11.InformationalResponse) and self._client.their_http_version != b"1.1":
            return
        if isinstance(response, h11.Response):
            if self._swaps and self._method != b"HEAD" and response.status_code not in (204, 304):
                self._body = _body_of(response, self._swaps)
            # Also for HEAD: how well a secret compresses beside a guess tells whether the guess was right.
            is_packed_head = self._method == b"HEAD" and any(
                name == b"content-encoding" for name, _ in response.headers
            )
            if isinstance(self._body, CompressedBody) or (self._swaps and is_packed_head):
                headers = [header for header in headers if header[0].lower() != b"content-length"]
            if response.http_version != b"1.1" or self._server.our_state is h11.MUST_CLOSE:
                headers = [header for header in headers if header[0].lower() != b"connection"]
                headers.append((b"Connection", b"close"))
        reason = swapped(response.reason, self._swaps)
        if (headers, reason, b"1.1") != (given, response.reason, response.http_version):  # Making one checks it anew.
            response = type(response)(status_code=response.status_code, headers=headers, reason=reason)
        self.to_client.append(self._client.send(response) or b"")

    def _scrubbed(self, headers: Headers) -> Headers:
        whole = b"\n".join(part for header in headers for part in header)
        if not any(secret in whole for secret in self._swaps):
            return headers
        return [(swapped(name, self._swaps), swapped(value, self._swaps)) for name, value in headers]

    def _send_data(self, data: bytes) -> None:
        if data:
            self.to_client += self._client.send_with_data_passthrough(h11.Data(data=data)) or ()

    def _start_next_exchange(self) -> bool:
        states = {*self._client.states.values(), *self._server.states.values()}
        if states == {h11.DONE, h11.SEND_BODY}:
            return False  # The server has answered early, and may yet read the rest.
        if states != {h11.DONE} or any(self._server.trailing_data):
            self.is_finished = True
            return False
        self._client.start_next_cycle()
        self._server.start_next_cycle()
        self._method, self._early = b"", len(self._client.trailing_data[0])
        return True

    def _answer(self, status: int, text: str, reason: str = "", suggestion: str = "") -> None:
        """The gateway's own response. Many programs show only the status line, so that has the cause too."""
        self.is_finished = True
        self.to_server.clear()
        if self._client.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            self.is_broken = True
            return
        body = f"{text}\n".encode(errors="backslashreplace")
        summary = f"pinfold: {reason}{f'; to allow it, add: {suggestion}' if suggestion else ''}" if reason else text
        phrase = f"{HTTPStatus(status).phrase} ({printable(summary)[:900]})".encode("ascii", "backslashreplace")
        headers = [("Content-Type", "text/plain; charset=utf-8"), ("Content-Length", str(len(body)))]
        headers.append(("Connection", "close"))
        self.to_client.append(self._client.send(h11.Response(status_code=status, headers=headers, reason=phrase)))
        self.to_client.append(b"" if self._method == b"HEAD" else body)


def _body_of(response: h11.Response, swaps: Swaps) -> Body:
    values = (value for name, value in response.headers if name == b"content-encoding")
    codings = [word for value in values for word in value.lower().replace(b",", b" ").split() if word != b"identity"]
    if not codings:
        return Body(swaps)
    if len(codings) > 1 or codings[0] not in CODINGS:
        raise _BadResponse("it may hold a secret, and its Content-Encoding is neither gzip nor deflate")
    return CompressedBody(swaps, codings[0])
