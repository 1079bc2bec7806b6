"""The gateway's HTTP, fed with bytes. Nothing here has a socket."""

import base64
import gzip
import json
import random
import zlib
from urllib.parse import quote, unquote

import h11
import pytest

from pinfold import Policy
from pinfold._gateway.relay import Relay
from pinfold._gateway.requests import Gate, Route
from pinfold._gateway.secrets import Scrubber, Secret, Secrets
from pinfold._policy.decisions.http import HttpRules

SECRET, PLACEHOLDER = b"s3cret/Value+0123456789=", b"pinfold_abcdefghijkmnpqr"
ADDRESS = "192.0.2.1"
RULES = """
    secret=TOKEN|https://api.test
    http=ALLOW|GET,HEAD,POST|https://api.test/v1/*
    http=ALLOW|GET|https://api.test/repos/*/issues
    http=DENY|*|https://api.test/v1/admin/*
    http=ALLOW|*|https://other.test
    http=DENY|DELETE|https://other.test
    net=ALLOW|tcp|*|*|OUT
    net=ALLOW|tcp|named.test|443|OUT
"""


class Exchange:
    def __init__(self, request, tls_name="api.test", rules=RULES, port=443):
        self.events = []
        secrets = Secrets([Secret(SECRET, PLACEHOLDER, [("https", "api.test", 443)])])
        gate = Gate(HttpRules(Policy.parse(rules)), secrets, self.events.append)
        names = ["api.test", "other.test", "named.test", "alias.test"]
        self.relay = Relay(gate, Route(ADDRESS, port, names, tls_name))
        self.relay.client_sent(request)
        self.relay.advance()
        self.sent = b"".join(self.relay.to_server)
        self.relay.to_server.clear()

    def answer(self, *pieces):
        for piece in pieces:
            self.relay.server_sent(piece)
            self.relay.advance()
            while self.relay.has_more:
                self.relay.advance()
        return self

    @property
    def received(self):
        return b"".join(self.relay.to_client)

    def response(self):
        """The status, the headers and the body, as a client reads them."""
        client = h11.Connection(h11.CLIENT)
        client.send(h11.Request(method="GET", target="/", headers=[("Host", "a")]))
        client.receive_data(self.received)
        head, body = client.next_event(), b""
        while isinstance(event := client.next_event(), h11.Data):
            body += event.data
        assert isinstance(event, h11.EndOfMessage)
        return head.status_code, dict(head.headers), body


def head(line, *headers, host="api.test"):
    return "\r\n".join([f"{line} HTTP/1.1", f"Host: {host}", *headers, "", ""]).encode("latin-1")


def ok(body, *headers):
    return b"\r\n".join([b"HTTP/1.1 200 OK", b"Content-Length: %d" % len(body), *headers, b"", body])


@pytest.mark.parametrize(
    ("line", "sent"),
    [
        ("GET /v1/a?b=/../c", "GET /v1/a?b=/../c"),
        ("GET /v1/a/../b/.", "GET /v1/b/"),
        ("GET /x/%2e%2E/v1/b", "GET /v1/b"),
        ("GET /v%31/group%2Fproject", "GET /v%31/group%2Fproject"),
        ("GET /v1/administrator", "GET /v1/administrator"),
        ("GET https://API.test:443/v1/a", "GET /v1/a"),
        ("GET /repos/one/issues", "GET /repos/one/issues"),
    ],
)
def test_the_server_gets_the_request_that_was_judged(line, sent):
    assert Exchange(head(line)).sent == head(sent)


@pytest.mark.parametrize(
    "path",
    [
        *"/ /v1 /v1x /V1/a //v1/a /v1/../b /v1/%2e%2e/b /v1/.%2E/b /v1/..%2fb /v1/%2e%2e%2Fb /v1/%252e%252e/b".split(),
        *r"/v1/..\b /v1/..%5Cb /v1/..;/b /v1/..%00/b /v1/..%20/b /v1/%25252525252e /v1/a#/../../b *".split(),
        *"/v1/admin /v1/admin/x /v1/ADMIN/x /v1/%61dmin/x /v1//admin/x /v1/admin%2Fx /v1/admin;a=b/x".split(),
        *r"/v1/./admin/x /v1/a/../admin/x /v1/\admin /v1/admin./x /v1/admin.json /v1/admin%3F /v1/%2561dmin".split(),
        *"/v1/;a%2Fb/admin/x /v1/;a%5Cb/admin/x /v1/admin...%20./x".split(),
        *"/repos/a/b/issues /repos/a%2Fb/issues /repos/a/issues/1 http://api.test/v1/a https://other.test/v1/a".split(),
        *"https://api.test@other.test/v1/a https://api.test:8443/v1/a https://api.test/b".split(),
    ],
)
def test_no_spelling_of_a_path_gets_round_a_rule(path):
    exchange = Exchange(head(f"GET {path}"))
    assert exchange.sent == b""
    assert (exchange.response()[0], len(exchange.events)) == (403, 1)


@pytest.mark.parametrize(
    ("request_", "status", "reason"),
    [
        (head("DELETE /v1/a"), 403, "to allow it, add: http=ALLOW|DELETE|https://api.test/v1/a"),
        (head("GET /v1/admin/a"), 403, "denied by 'http=DENY|*|https://api.test/v1/admin/*' (<policy>:5)"),
        (head("GET /v1/a", host="other.test"), 403, "Host header differs"),
        (head("GET /v1/a", host="api.test:8443"), 403, "Host header differs"),
        (head("GET /v1/a", host="api.test@other.test"), 403, "Host header differs"),
        (head("GET /v1/a", "Host: other.test"), 400, "not valid HTTP"),
        (head("POST /v1/a", "X-HTTP-Method-Override: DELETE"), 403, "DELETE"),
        (head("POST /v1/a?_method=delete"), 403, "DELETE"),
        *((head(f"POST /v1/a?{name}=DELETE"), 403, "DELETE") for name in (".method", "+_method", "x=1;_method")),
        (head("POST /v1/a", "X-HTTP-Method-Override: A,B,C,D"), 400, "more than 4 methods"),
        (head("GET /v1/a", "X_Original_URL: /b"), 403, "x-original-url"),
        (head("POST /v1/a", "Content-Length: 3", "Transfer-Encoding: chunked"), 400, "ambiguous"),
        (head("POST /v1/a", "Content-Length: 3", "Transfer_Encoding: chunked"), 400, "ambiguous"),
        (head("POST /v1/a", "Transfer-Encoding: chunked").replace(b"1.1", b"1.0"), 400, "ambiguous"),
        (head("POST /v1/a", "Content-Length: 3", "Content-Length: 4"), 400, "not valid HTTP"),
        (head("POST /v1/a", "Content-Length: +3"), 400, "not valid HTTP"),
        (head("POST /v1/a", "Transfer-Encoding : chunked"), 400, "not valid HTTP"),
        (head("POST /v1/a", "Transfer-Encoding: gzip, chunked"), 501, "not valid HTTP"),
        (head("GET /v1/a", "A: b\rHost: other.test"), 400, "not valid HTTP"),
        (head("GET /v1/a", "Connection: upgrade", "Upgrade: websocket"), 403, "upgrade"),
        (head("CONNECT api.test:443"), 403, "tunnel"),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505, "HTTP/2"),
        (head("GET /v1/" + "a" * 17_000), 414, "longer than"),
        (head("GET /v1/a", *(f"H{number}: a" for number in range(200))), 431, "more than 200"),
        (head("GET /v1/a", "A: " + "a" * 90_000)[:-4], 431, "too long"),
    ],
    ids=lambda value: repr(value)[:70],
)
def test_a_refusal_gives_its_reason_and_nothing_is_sent(request_, status, reason):
    exchange = Exchange(request_)
    assert exchange.sent == b""
    code, _, body = exchange.response()
    assert code == status and reason in body.decode() and exchange.relay.is_finished
    assert exchange.events[0].denial.action == "http"


@pytest.mark.parametrize(
    ("tls_name", "host", "passes"),
    [
        ("named.test", "named.test", True),
        ("alias.test", "alias.test", False),
        (ADDRESS, ADDRESS, False),
        (ADDRESS, "api.test", False),
        (None, "api.test:443", False),
        ("far.test", "far.test", False),
    ],
)
def test_another_host_on_the_same_address_needs_a_rule_that_names_it(tls_name, host, passes):
    assert bool(Exchange(head("GET /v1/a", host=host), tls_name).sent) is passes


def test_a_suggestion_allows_its_request_and_no_other():
    chance = random.Random(0)
    for _ in range(300):
        path = "/x/" + "".join(chance.choices([*"a/:*$|\"'{}<>[]\\,;~%", "%2F", "%2a", "%20", "%C3%A9", "${A}"], k=5))
        if suggestion := Exchange(head(f"PUT {path}")).events[0].denial.suggestion:
            assert Exchange(head(f"PUT {path}"), rules=suggestion).sent, (path, suggestion)
            assert not Exchange(head("PUT /x/other"), rules=suggestion).sent


def test_a_secret_or_a_denial_alone_leaves_the_rest_to_the_net_rules():
    rules = "secret=TOKEN|https://api.test\nhttp=DENY|DELETE|https://api.test/a\n"
    assert not Exchange(head("GET /a"), rules=rules).sent
    rules += "net=ALLOW|tcp|api.test|443|OUT"
    assert Exchange(head("GET /a"), rules=rules).sent and not Exchange(head("delete /a/"), rules=rules).sent


def test_each_pipelined_request_is_judged_in_its_turn():
    exchange = Exchange(head("GET /v1/a") + head("DELETE /v1/a"))
    assert exchange.sent == head("GET /v1/a")
    assert exchange.answer(ok(b"")).received.count(b"HTTP/1.1 403") == 1 and not exchange.relay.to_server


def test_pipelined_requests_are_read_only_as_fast_as_they_are_answered():
    request, exchange, taken = head("GET /v1/a"), Exchange(head("GET /v1/a")), 0
    for _ in range(20):
        if exchange.relay.wants_client:
            exchange.relay.client_sent(request * 5000)
            taken += 1
        exchange.answer(ok(b""))
    assert taken == 1 and exchange.received.count(b"200 OK") == 20


def test_a_body_that_a_server_may_not_read_ends_the_connection():
    smuggled = head("DELETE /v1/admin")
    sent = Exchange(head("GET /v1/a", f"Content-Length: {len(smuggled)}", "Connection: content-length") + smuggled).sent
    assert sent == head("GET /v1/a", f"Content-Length: {len(smuggled)}", "Connection: close") + smuggled


def test_chunks_are_written_anew_without_extensions_and_trailers():
    start = head("POST /v1/a", "Transfer-Encoding: chunked")
    assert Exchange(start + b"01;x=y\r\na\r\n0\r\nHost: other.test\r\n\r\n").sent == start + b"1\r\na\r\n0\r\n\r\n"


def test_a_secret_goes_only_into_headers_for_its_own_origin():
    given, basic = PLACEHOLDER.decode(), base64.b64encode(b"me:" + PLACEHOLDER).decode()
    headers = f"X-Key: a {given} b", f"Authorization: basic {basic}", f"Referer: /{given}", "Content-Length: 24"
    sent = Exchange(head(f"POST /v1/{given}?{given}", *headers) + PLACEHOLDER).sent
    assert sent.count(PLACEHOLDER) == 4 and sent.count(SECRET) == 1 and b"X-Key: a %s b" % SECRET in sent
    assert b"Basic " + base64.b64encode(b"me:" + SECRET) in sent
    request = head("POST /a", *headers, host="other.test") + PLACEHOLDER
    assert Exchange(request, "other.test").sent == request


@pytest.mark.parametrize(
    ("header", "is_filled"),
    [("X-Callback: https://e.test/?{}", False), ("Link: </{}>", False), ("Cookie: next=https://e.test; a={}", True)],
)
def test_a_header_that_holds_a_url_gets_no_secret(header, is_filled):
    sent = Exchange(head("GET /v1/a", header.format(PLACEHOLDER.decode()))).sent
    assert (SECRET in sent, PLACEHOLDER in sent) == (is_filled, not is_filled)


def chunked(pieces, *headers):
    yield b"\r\n".join([b"HTTP/1.1 200 OK", b"Transfer-Encoding: chunked", *headers, b"", b""])
    yield from (b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces if piece)
    yield b"0\r\nX-Trailer: %s\r\n\r\n" % SECRET


@pytest.mark.parametrize(
    ("coding", "pack", "unpack"),
    [
        (b"identity", bytes, bytes),
        (b"gzip", gzip.compress, gzip.decompress),
        (b"GZIP", lambda text: gzip.compress(text[:9]) + gzip.compress(text[9:]), gzip.decompress),
        (b"deflate", zlib.compress, zlib.decompress),
        (b"deflate", lambda text: zlib.compress(text, wbits=-15), zlib.decompress),
    ],
)
def test_an_echo_gets_the_placeholder_wherever_it_is_cut(coding, pack, unpack):
    text = b"s3" + SECRET + SECRET + b" and s3cr"
    body = pack(text)
    for cut in range(len(body)):
        exchange = Exchange(head("GET /v1/a"))
        for piece in chunked([body[:cut], body[cut:]], b"Content-Encoding: " + coding):
            exchange.answer(piece).relay.server_is_quiet()
        assert unpack(exchange.response()[2]) == text.replace(SECRET, PLACEHOLDER) and SECRET not in exchange.received


def test_an_echo_is_found_in_a_large_piece():
    text = bytes(100_000) + SECRET + bytes(100_000)
    assert Exchange(head("GET /v1/a")).answer(ok(text)).response()[2] == text.replace(SECRET, PLACEHOLDER)


def test_an_echo_in_the_head_or_in_a_usual_encoding_is_caught():
    encoded = [base64.b64encode(b"x" * lead + SECRET + b"tail") for lead in range(3)]
    body = b" ".join([quote(SECRET, "").encode(), json.dumps(SECRET.decode()).replace("/", "\\/").encode(), *encoded])
    early = b"HTTP/1.1 103 %s\r\nLink: %s\r\n\r\n" % (SECRET, SECRET)
    received = Exchange(head("GET /v1/a")).answer(early, ok(body, b"Set-Cookie: a=" + SECRET)).received
    in_url, in_json, *in_base64 = received.rpartition(b"\r\n")[2].split()
    assert received.count(PLACEHOLDER) == 4 and unquote(in_url).encode() == PLACEHOLDER and PLACEHOLDER in in_json
    assert all(PLACEHOLDER[1:-1] in base64.b64decode(text) for text in in_base64)


@pytest.mark.parametrize(
    "echo", [rb"s3cret/Value\u002B0123456789=", rb"s3cret/Value+0123456789\u003d", b"s3cret%2fValue%2b0123456789%3d"]
)
def test_an_echo_is_caught_as_other_languages_escape_it(echo):
    body = Exchange(head("GET /v1/a")).answer(ok(echo)).response()[2]
    assert unquote(body).encode().rstrip(b"_") == PLACEHOLDER


def test_head_does_not_tell_a_compressed_length():
    for coding, is_told in ((b"X: none", True), (b"Content-Encoding: gzip", False)):
        received = Exchange(head("HEAD /v1/a")).answer(ok(b"12345", coding)[:-5]).received
        assert received.startswith(b"HTTP/1.1 200") and (b"Content-Length: 5" in received) is is_told


def test_what_waits_for_the_next_piece_does_not_depend_on_the_secret():
    def arrives(guess):
        return Scrubber({SECRET: PLACEHOLDER}).feed(b"a guess: " + guess)

    assert arrives(SECRET[:5]) == arrives(b"wrong") == b"a guess: " and arrives(b"\n\n").endswith(b"\n\n")


def test_scrubbing_agrees_with_replacing_in_the_whole():
    chance = random.Random(0)
    for _ in range(300):
        text, scrubber, result = bytes(chance.choices(b"ab ", k=30)), Scrubber({b"aab": b"XYZ"}), b""
        for at in range(0, 30, size := chance.randint(1, 6)):
            result += scrubber.feed(text[at : at + size]) + (scrubber.release() if chance.random() < 0.3 else b"")
        assert result + scrubber.finish() == text.replace(b"aab", b"XYZ")


@pytest.mark.parametrize(
    "response", [ok(SECRET, b"Content-Encoding: br"), ok(SECRET, b"Content-Encoding: gzip, gzip"), SECRET + b"\r\n\r\n"]
)
def test_a_response_that_cannot_be_searched_is_withheld(response):
    exchange = Exchange(head("GET /v1/a", "Accept-Encoding: br, gzip;q=0.5, zstd")).answer(response)
    assert b"Accept-Encoding: gzip;q=0.5\r\n" in exchange.sent
    assert exchange.response()[0] == 502 and SECRET not in exchange.received


def test_a_compression_bomb_comes_out_in_bounded_pieces():
    relay = Exchange(head("GET /v1/a")).relay
    relay.server_sent(ok(gzip.compress(bytes(20 << 20)), b"Content-Encoding: gzip"))
    sizes = []
    while not sizes or relay.has_more:
        relay.advance()
        sizes.append(sum(map(len, relay.to_client)))
        relay.to_client.clear()
    assert sum(sizes) > 20 << 20 and max(sizes) < 1 << 20


@pytest.mark.parametrize(
    "response",
    [ok(b"whole")[:-2], ok(gzip.compress(b"whole")[:-2], b"Content-Encoding: gzip")],
    ids=["plain", "gzip"],  # The bytes hold the time, and parallel runners must agree on a test's name.
)
def test_half_a_response_cannot_pass_for_a_whole_one(response):
    assert Exchange(head("GET /v1/a")).answer(response, b"").relay.is_broken
