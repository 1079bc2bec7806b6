"""The fields of `http=` and `secret=` rules."""

from urllib.parse import quote, urlsplit

from pinfold._policy import addresses
from pinfold._policy.language.syntax import Mistake, keyword
from pinfold._policy.rule import is_variable_name

# The scheme, the host as a normal name or a numeric address, and the port.
Origin = tuple[str, str, int]

DEFAULT_PORTS = {"http": 80, "https": 443}
# A misspelled method in a DENY rule would deny nothing, so only those of HTTP and WebDAV are taken.
METHODS = tuple(
    """* GET HEAD POST PUT PATCH DELETE OPTIONS TRACE QUERY PROPFIND PROPPATCH MKCOL COPY MOVE LOCK UNLOCK REPORT SEARCH
    PURGE""".split()
)


def parse_http(action: str, methods: str, url: str) -> tuple[str, tuple[object, ...]]:
    """The normal text of a rule, and its action, methods, origin and path pattern. No methods stands for all."""
    action = keyword(action, "the action", ("ALLOW", "DENY"))
    named = sorted({keyword(word.strip(), "a method", METHODS) for word in methods.split(",")})
    named = [] if "*" in named else named
    origin, path = parse_url(url)
    if "?" in url or "#" in url:
        raise Mistake("a URL pattern ends with the path: the query is not judged")
    if "://" in path:
        raise Mistake("a rule takes one URL; give each a line of its own")
    # In a DENY rule, each of these would match nothing.
    has_odd_name = any(name in (".", "..", ".*") or name.startswith((":", "$")) for name in path.split("/"))
    if has_odd_name or set("{<[") & set(path):
        raise Mistake("a URL pattern takes no '..', $NAME, :name, {name} or regular expression; write * or ${NAME}")
    pattern = quote(path, safe="/%*:@!&'()+,;=", errors="surrogateescape") or "/*"
    text = f"{action}|{','.join(named) or '*'}|{format_origin(origin)}{pattern}"
    return text, (action, tuple(named), *origin, pattern)


def parse_secret(name: str, url: str) -> tuple[str, tuple[object, ...]]:
    if not is_variable_name(name):
        raise Mistake("expected the name of an environment variable, as in secret=API_TOKEN|https://api.example.com")
    origin, path = parse_url(url)
    if path not in ("", "/") or "?" in url:
        raise Mistake(f"a secret belongs to a whole origin: write {format_origin(origin)}, and limit paths with http=")
    if origin[0] == "http" and not is_loopback(origin[1]):
        raise Mistake("a secret is sent over plain http only to loopback; write https://")
    return f"{name}|{format_origin(origin)}", (name, *origin)


def parse_url(url: str) -> tuple[Origin, str]:
    try:
        parts = urlsplit(url)
        port = DEFAULT_PORTS[parts.scheme] if parts.port is None else parts.port
    except (KeyError, ValueError):
        parts, port = urlsplit(""), 0
    if "@" in parts.netloc:  # Not quoted, as it may hold a password.
        raise Mistake("a URL cannot hold a user or a password; use secret= for that")
    if "*" in parts.netloc:
        raise Mistake("the host of a URL takes no wildcard; give each host a rule of its own")
    host = normal_host(parts.hostname or "")
    if not host or not port or parts.scheme not in DEFAULT_PORTS or url.split() != [url]:
        raise Mistake(f"expected a URL such as https://api.example.com/v1/*, not '{url}'")
    return (parts.scheme, host, port), parts.path


def normal_host(text: str) -> str | None:
    span = None if "/" in text else addresses.parse_range(text)
    return addresses.format_address(addresses.destination(span[0])) if span else addresses.normal_name(text)


def is_loopback(host: str) -> bool:
    return host == "localhost" or addresses.is_loopback(host)


def format_origin(origin: Origin) -> str:
    scheme, host, port = origin
    return f"{scheme}://{f'[{host}]' if ':' in host else host}{'' if port == DEFAULT_PORTS[scheme] else f':{port}'}"
