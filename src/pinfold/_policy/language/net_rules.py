"""The five fields of a `net=` rule."""

from pinfold._policy import addresses
from pinfold._policy.addresses import ALL_PORTS, GROUPS, PROTOCOLS, V6, Ranges, common, format_ports, normal_name
from pinfold._policy.language.syntax import Mistake, keyword, suggest


def parse_rule(action: str, protocol: str, host: str, ports: str, direction: str) -> tuple[str, tuple[object, ...]]:
    """The normal text of a rule, and the fields that `NetRule` is built from."""
    action = keyword(action, "the action", ("ALLOW", "DENY"))
    protocol = _one_or_both(protocol, "the protocol", PROTOCOLS)
    direction = _one_or_both(direction, "the direction", ("IN", "OUT"))
    host = _parse_host(host)
    port_ranges = common(ALL_PORTS, tuple(map(_parse_ports, ports.split(","))))
    text = f"{action}|{protocol}|{host}|{format_ports(port_ranges)}|{direction}"
    return text, (action, protocol, host, port_ranges, direction)


def misread_denial(host: str, ports: Ranges, direction: str) -> str:
    """Why a DENY rule closes less than it seems to, or ""."""
    if host in ("any", "all", "public", "private", "loopback"):
        return f"'{host}' is read as the name of one host: write {f'@{host}' if f'@{host}' in GROUPS else '*'}"
    if host in ("0.0.0.0", "::") and direction != "IN":
        return f"{host} is one address, not every address: write *"
    if host.endswith((".0.0", "::")) and host not in ("0.0.0.0", "::"):
        return "this is one address; a range needs its length, as in 10.0.0.0/8"
    if ports == ((0, 0),) and direction == "OUT":
        return "port 0 is not every port: write *"
    return ""


def _one_or_both(text: str, what: str, choices: tuple[str, str]) -> str:
    words = {keyword("*" if word.lower() == "any" else word.strip(), what, (*choices, "*")) for word in text.split(",")}
    return words.pop() if len(words) == 1 else "*"


def _parse_host(text: str) -> str:
    if text.lower() in GROUPS:
        return text.lower()
    if span := addresses.parse_range(text[1:-1] if text.startswith("[") and text.endswith("]") else text):
        free_bits = (span[1] - span[0]).bit_length()
        prefix = f"/{(128 if span[0] >= V6 else 32) - free_bits}" if free_bits else ""
        return addresses.format_address(span[0]) + prefix
    if name := normal_name(text.removeprefix("*.")):
        return f"*.{name}" if text.startswith("*.") else name
    raise Mistake(
        f"'{text}' is not an address, a CIDR range, a name, *.NAME, *, @public, @private or @loopback"
        + (suggest(text, list(GROUPS)) if text.startswith("@") else "")
    )


def _parse_ports(text: str) -> tuple[int, int]:
    if text.strip() == "*":
        return ALL_PORTS[0]
    ends = [end.strip().replace("_", "") for end in text.split("-")]
    if len(ends) <= 2 and all(end.isascii() and end.isdigit() and len(end) <= 5 for end in ends):
        if int(ends[0]) <= int(ends[-1]) <= 65535:
            return int(ends[0]), int(ends[-1])
    raise Mistake(f"'{text}' is not a port from 0 to 65535, a range such as 8000-8100, or *")
