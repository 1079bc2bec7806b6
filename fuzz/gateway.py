"""Fuzz the gateway's HTTP: python fuzz/gateway.py -max_total_time=600

Whatever the program and the server send, in whatever pieces, the relay raises nothing. The server gets only well-formed
requests that the rules allow, as another parser reads their paths, with the secret in headers alone. The program never
gets the secret.
"""

import gzip
import posixpath
import sys
import zlib
from urllib.parse import unquote

import atheris

with atheris.instrument_imports(include=["pinfold", "h11"]):
    import h11

    from pinfold._gateway.relay import Relay
    from pinfold._gateway.requests import Gate, Route
    from pinfold._gateway.secrets import Secret, Secrets
    from pinfold._policy import Policy
    from pinfold._policy.decisions.http import HttpRules

SECRET, PLACEHOLDER = b"s3cret/Value+0123456789=", b"pinfold_abcdefghijkmnpqr"
RULES = HttpRules(Policy.parse("http=ALLOW|GET,HEAD,POST|https://a.test/v/*\nhttp=DENY|*|https://a.test/v/x"))
GATE = Gate(RULES, Secrets([Secret(SECRET, PLACEHOLDER, [("https", "a.test", 443)])]), lambda event: None)
HEAD = b" HTTP/1.1\r\nHost: a.test\r\n"
CHUNKED = b"Transfer-Encoding: chunked\r\n"
OK = b"HTTP/1.1 200 OK\r\n"
# Each takes the fuzzer's bytes at the %, so that it need not find the grammar first.
REQUESTS = [
    *(b"%", b"GET /v/%" + HEAD + b"\r\n", b"GET %" + HEAD + b"\r\n", b"POST /v/a" + HEAD + b"%\r\n\r\n"),
    *(b"POST /v/a" + HEAD + CHUNKED + b"\r\n%", b"HEAD /v/a" + HEAD + b"\r\n%", b"GET /v/a HTTP/1.0\r\n%\r\n"),
    b"GET /v/a" + HEAD + b"Authorization: Basic %\r\n\r\n",
]
RESPONSES = [
    *(b"%", OK + b"%\r\n\r\n", OK + b"\r\n%", OK + CHUNKED + b"\r\n%", OK + b"Content-Length: 0\r\n\r\n%"),
    *(OK + b"Content-Encoding: deflate\r\n\r\n%", OK + b"Content-Encoding: gzip\r\n\r\n%", b"HTTP/1.1 100 %"),
]


def check_requests(sent: bytes) -> None:
    server = h11.Connection(h11.SERVER, 1 << 20)
    server.receive_data(sent)
    while (event := server.next_event()) is not h11.NEED_DATA:
        if isinstance(event, h11.Request):
            path = posixpath.normpath(unquote(event.target.decode().partition("?")[0]).replace("\\", "/")) + "/"
            assert event.method.upper() in (b"GET", b"HEAD", b"POST") and dict(event.headers)[b"host"][:6] == b"a.test"
            assert path.startswith("/v/") and not path.startswith("/v/x/") and SECRET not in event.target
        elif isinstance(event, h11.Data):
            assert SECRET not in event.data
        else:
            rest = server.trailing_data[0]
            return check_requests(rest) if rest else None


def check_response(received: bytes) -> None:
    assert SECRET not in received
    client = h11.Connection(h11.CLIENT, 1 << 20)
    client.send(h11.Request(method="GET", target="/", headers=[("Host", "a.test")]))
    client.receive_data(received or b"H")
    body, is_encoded = b"", False
    try:
        while (event := client.next_event()) not in (h11.NEED_DATA, h11.PAUSED):
            body += event.data if isinstance(event, h11.Data) else b""
            is_encoded |= isinstance(event, h11.Response) and b"content-encoding" in dict(event.headers)
        if is_encoded:  # Otherwise it is a compressed file, which is a known limit.
            body += zlib.decompressobj(47).decompress(body)
    except (h11.ProtocolError, zlib.error):
        pass  # An answer to HEAD, or a body that is not compressed.
    assert SECRET not in body


def one_input(data: bytes) -> None:
    if len(data) < 3 or SECRET in data:
        return
    asked, _, answered = data[3:].partition(b"\xff")
    answered = answered.replace(b"\xfe", SECRET)
    request = REQUESTS[data[0] % len(REQUESTS)].replace(b"%", asked.replace(b"\xfe", PLACEHOLDER))
    response = RESPONSES[data[1] % len(RESPONSES)].replace(b"%", gzip.compress(answered) if data[1] > 127 else answered)
    relay, size = Relay(GATE, Route("192.0.2.1", 443, ["a.test"], "a.test")), data[2] + 1
    steps = [(relay.client_sent, request[at : at + size]) for at in range(0, len(request), size)]
    steps += [(relay.server_sent, response[at : at + size]) for at in range(0, len(response), size)]
    sent = b""
    for take, piece in [*steps, (relay.server_sent, b""), (relay.client_sent, b"")]:
        if relay.is_finished:
            break
        take(piece)
        relay.advance()
        while relay.has_more:
            relay.advance()
        if size % 2 and not relay.is_finished:
            relay.server_is_quiet()
        sent += b"".join(relay.to_server)
        relay.to_server.clear()
    if sent:
        check_requests(sent)
    check_response(b"".join(relay.to_client))


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
