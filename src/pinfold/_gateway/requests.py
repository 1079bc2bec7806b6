"""Judges the head of a request, and writes the one that the server gets. No I/O.

Whatever two servers could read in two ways is refused, since the rules can only be applied to one.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple
from urllib.parse import parse_qsl

import h11

from pinfold._denial import with_remark
from pinfold._errors import Denial
from pinfold._events import Event
from pinfold._gateway.bodies import CODINGS
from pinfold._gateway.secrets import Headers, Secrets, Swaps
from pinfold._policy.decisions import url_paths
from pinfold._policy.decisions.http import HttpRules
from pinfold._policy.language.http_rules import DEFAULT_PORTS, Origin, format_origin, is_loopback, normal_host

MAX_HEAD = 64 * 1024
MAX_TARGET = 16 * 1024
MAX_HEADERS = 200
MAX_METHODS = 4

_AUTHORITY = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9._-]+))(?::([0-9]{1,5})?)?")
_ABSOLUTE_TARGET = re.compile(r"(https?)://([^/?]*)(.*)", re.IGNORECASE)
_FRAMING = (b"content-length", b"transfer-encoding")
# Frameworks and proxies take these in place of the request's own method, host or path.
_METHOD_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
_REROUTING = frozenset(
    b"""forwarded x-forwarded-host x-forwarded-server x-forwarded-prefix x-forwarded-uri x-host x-http-host-override
    x-original-host x-original-uri x-original-url x-rewrite-url""".split()
)
# `Connection` can tell a proxy to drop any other header, the framing too.
_FOR_THIS_HOP = frozenset(b"connection host http2-settings keep-alive proxy-connection te trailer upgrade".split())
_USUALLY_BODILESS = (b"GET", b"HEAD", b"DELETE", b"OPTIONS", b"TRACE")


class Refused(Exception):
    def __init__(self, denial: Denial, status: int = 403) -> None:
        self.denial = denial
        self.status = status


class Route(NamedTuple):
    """Where one connection leads, as the supervisor and the TLS handshake have told."""

    address: str
    port: int
    names: Sequence[str]  # Those that stand for the address.
    tls_name: str | None = None  # None without TLS. It is the address if the client named no host.

    @property
    def scheme(self) -> str:
        return "http" if self.tls_name is None else "https"

    def __str__(self) -> str:
        return format_origin((self.scheme, self.tls_name or next(iter(self.names), self.address), self.port))

    def serves(self, host: str) -> bool:
        if host == "localhost":
            return self.address in ("127.0.0.1", "::1")
        return host == self.address or (host in self.names and not is_loopback(host))


class Gate:
    def __init__(self, rules: HttpRules, secrets: Secrets, report: Callable[[Event], None]) -> None:
        self._rules = rules
        self.secrets = secrets
        self.report = report
        # In a run that asks. It returns the rules, if they have grown, and a remark for the refusal.
        self.ask: Callable[[Event], tuple[HttpRules | None, str]] | None = None

    def admit(self, request: h11.Request, route: Route) -> tuple[h11.Request, Swaps]:
        """The request to send, and what to take out of its response. Raises `Refused`."""
        method, target = request.method.decode(), request.target.decode()
        shown = f"{method[:20]} {route}{target.partition('?')[0][:200] if target[0] == '/' else ''}"
        headers = [(name.lower(), value) for name, value in request.headers.raw_items()]
        if problem := _problem_with(request, headers):
            raise Refused(Denial("http", shown, problem[1]), problem[0])
        given = dict(headers)
        authority = given.get(b"host", b"").decode("latin-1")
        origin = (
            _origin(authority, route.scheme)
            if authority
            else (route.scheme, route.tls_name or route.address, route.port)
        )
        if absolute := _ABSOLUTE_TARGET.fullmatch(target):
            is_same = absolute[1].lower() == route.scheme and _origin(absolute[2], route.scheme) == origin
            target = "/" + absolute[3].removeprefix("/") if is_same else ""
        if origin is None or origin[2] != route.port or route.tls_name not in (None, origin[1]):
            raise Refused(
                Denial("http", shown, "its Host header differs from the name or the port that it connected to")
            )
        if not route.serves(origin[1]):
            raise Refused(Denial("http", shown, f"{origin[1]} is not a name of {route.address}, where it connected to"))
        if not target.startswith("/") or "#" in target:
            raise Refused(Denial("http", shown, "its target is not a path on the origin that it connected to"))
        path, mark, query = target.partition("?")
        path = url_paths.without_dot_segments(path)
        methods = dict.fromkeys([method, *_other_methods(headers, query)])
        if len(methods) > MAX_METHODS:
            raise Refused(Denial("http", shown, f"it names more than {MAX_METHODS} methods"), 400)
        for each in methods:
            self._judge(each, origin, path, route.address)
        sent, swaps = self.secrets.fill(origin, self._headers_for_server(request, given, origin))
        return h11.Request(method=request.method, target=path + mark + query, headers=sent), swaps

    def _judge(self, method: str, origin: Origin, path: str, address: str) -> None:
        verdict = self._rules.judge(method, origin, path, address)
        while self.ask and isinstance(verdict, Denial) and verdict.suggestion:
            rules, remark = self.ask(Event("ask", format_origin(origin) + path, detail=method, given=address))
            if rules is None:
                raise Refused(with_remark(verdict, remark))
            self._rules, verdict = rules, rules.judge(method, origin, path, address)
        if isinstance(verdict, Denial):
            raise Refused(verdict)
        if verdict is None and (readings := url_paths.readings(path)):
            self.report(Event("http", format_origin(origin) + readings[0], detail=method.upper()))

    def _headers_for_server(self, request: h11.Request, given: dict[bytes, bytes], origin: Origin) -> Headers:
        # Signatures such as AWS's cover the Host header, so it keeps its spelling where that is a usual one.
        usual = format_origin(origin).partition("//")[2].encode()
        with_port = b"%s:%d" % (usual, origin[2])
        headers = [(b"Host", with_port if given.get(b"host") == with_port else usual)]
        for name, value in request.headers.raw_items():
            if name.lower() == b"accept-encoding" and self.secrets.swaps:
                offers = [offer.strip() for offer in value.split(b",")]
                value = b", ".join(o for o in offers if o.partition(b";")[0].lower() in CODINGS) or b"identity"
            if name.lower() not in _FOR_THIS_HOP:
                headers.append((name, value))
        has_body = b"transfer-encoding" in given or int(given.get(b"content-length", 0)) > 0
        # A server that does not read such a body would take it for the next request.
        may_be_smuggling = has_body and request.method.upper() in _USUALLY_BODILESS
        if may_be_smuggling or request.http_version == b"1.0" or b"close" in given.get(b"connection", b"").lower():
            headers.append((b"Connection", b"close"))
        return headers


def _problem_with(request: h11.Request, headers: Headers) -> tuple[int, str] | None:
    names = [name for name, _ in headers]
    if request.http_version not in (b"1.0", b"1.1"):
        return 505, "the gateway can inspect only HTTP/1.1; switch HTTP/2 off in the client"
    if len(request.target) > MAX_TARGET:
        return 414, f"its URL is longer than {MAX_TARGET} bytes"
    if len(names) > MAX_HEADERS or sum(len(name) + len(value) for name, value in headers) > MAX_HEAD:
        return 431, f"it has more than {MAX_HEADERS} headers, or more than {MAX_HEAD} bytes of them"
    # An offer of plain HTTP/2 is optional, and is dropped.
    if request.method.upper() == b"CONNECT" or any(n == b"upgrade" and v != b"h2c" for n, v in headers):
        return 403, "the gateway cannot inspect a tunnel or an upgrade, such as a WebSocket"
    plain_names = [name.replace(b"_", b"-") for name in names]  # As CGI and its heirs read them.
    framing = [name for name, plain in zip(names, plain_names, strict=True) if plain in _FRAMING]
    is_too_old = request.http_version == b"1.0" and b"transfer-encoding" in framing
    if len(framing) > 1 or is_too_old or any(name not in _FRAMING for name in framing):
        return 400, "the length of its body is ambiguous"
    for name in _REROUTING.intersection(plain_names):
        return 403, f"its header {name.decode()} could send it to another host or path"
    return None


@functools.lru_cache(64)
def _origin(authority: str, scheme: str) -> Origin | None:
    parts = _AUTHORITY.fullmatch(authority)
    host = normal_host(parts[1] or parts[2]) if parts else None
    return (scheme, host, int(parts[3] or DEFAULT_PORTS[scheme])) if parts and host else None


def _other_methods(headers: Headers, query: str) -> list[str]:
    values = [value.decode("latin-1") for name, value in headers if name.replace(b"_", b"-") in _METHOD_OVERRIDES]
    for name, value in parse_qsl(query.replace(";", "&")):
        if name.partition("\0")[0].lstrip(" ").replace(".", "_") == "_method":  # As PHP reads a name.
            values.append(value)
    return [method.strip() for value in values for method in value.split(",")]
