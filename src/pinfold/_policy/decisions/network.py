"""What the `net=` rules say about one address or one name.

An ALLOW rule is read narrowly and a DENY rule widely: DENY also covers what is embedded in an IPv6 address, and a
listener on all addresses.
"""

from pinfold._errors import Denial
from pinfold._policy import addresses
from pinfold._policy.addresses import (
    ALL_PORTS,
    GROUPS,
    METADATA_NAMES,
    PROTOCOLS,
    V6,
    Ranges,
    contains,
    normal_name,
    without,
)
from pinfold._policy.rule import Rule

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

# Whoever can ask a name server can send data to the owner of any name: by plain DNS, over TLS, by mDNS or by LLMNR.
NAME_SERVER_PORTS = (53, 853, 5353, 5355)


class NetRule:
    __slots__ = ("allows", "directions", "host", "name", "ports", "protocols", "ranges", "rule")

    def __init__(self, rule: Rule) -> None:
        action, protocol, host, ports, direction = rule.parsed
        self.rule = rule
        self.allows: bool = action == "ALLOW"
        self.protocols: tuple[str, ...] = PROTOCOLS if protocol == "*" else (protocol,)
        self.directions: tuple[str, ...] = ("IN", "OUT") if direction == "*" else (direction,)
        self.ports: Ranges = ports
        self.host: str = host
        span = addresses.parse_range(host)
        self.ranges: Ranges = (span,) if span else GROUPS.get(host, ())
        if host == "@private" and not self.allows:
            # Whoever denies private addresses means link-local ones too, where clouds keep their credentials.
            self.ranges = without(addresses.EVERYTHING, addresses.PUBLIC + addresses.LOOPBACK)
        self.name: str = host if host == "localhost" or not self.ranges else ""

    def applies(self, direction: str, protocol: str, port: int) -> bool:
        return direction in self.directions and protocol in self.protocols and contains(self.ports, port)

    @property
    def reaches_name_servers(self) -> bool:
        """Whether it singles out such a port, as against a range that happens to hold one."""
        return "OUT" in self.directions and any((port, port) in self.ports for port in NAME_SERVER_PORTS)

    @property
    def spans_public_network(self) -> bool:
        if not self.ranges or self.ranges[-1][1] - self.ranges[0][0] < 1 << 31:
            return False
        return not without(addresses.PUBLIC_V4, self.ranges) or not without(addresses.PUBLIC_V6, self.ranges)


class NetworkRules:
    """The rules, indexed by host so that a decision looks at few of them."""

    def __init__(self, rules: "Iterable[Rule]", learning: bool) -> None:
        self.rules = [NetRule(rule) for rule in rules]
        self._learning = learning
        self._by_name: dict[str, list[NetRule]] = {}
        self._by_block: dict[int, dict[int, list[NetRule]]] = {}  # Free bits, then the fixed bits.
        self._groups: list[NetRule] = []
        for rule in self.rules:
            if rule.name:
                self._by_name.setdefault(rule.name, []).append(rule)
            if len(rule.ranges) == 1:
                first, last = rule.ranges[0]
                free_bits = (last - first).bit_length()
                self._by_block.setdefault(free_bits, {}).setdefault(first >> free_bits, []).append(rule)
            elif rule.ranges:
                self._groups.append(rule)
        self._world = [rule for rule in self.rules if "OUT" in rule.directions and rule.spans_public_network]
        self._exact_names = [rule for rule in self.rules if rule.name and not rule.name.startswith("*.")]

    @property
    def opens_every_name(self) -> bool:
        return any(rule.allows for rule in self._world) and self.deny_lookup("any.invalid") is None

    @property
    def names_other_hosts(self) -> bool:
        """Whether the program may look up any name but localhost."""
        return any(rule.allows and (rule.name not in ("", "localhost") or rule in self._world) for rule in self.rules)

    def with_address(self, number: int) -> list[NetRule]:
        found = [rule for rule in self._groups if contains(rule.ranges, number)]
        for free_bits, blocks in self._by_block.items():
            found += blocks.get(number >> free_bits, ())
        return found

    def with_name(self, name: str) -> list[NetRule]:
        found = list(self._by_name.get(name, ()))
        while name := name.partition(".")[2]:
            found += self._by_name.get(f"*.{name}", ())
        return found

    def host_names(self, protocol: str, port: int, direction: str, action: str) -> tuple[str, ...]:
        allows, wanted = action.upper() == "ALLOW", (direction.upper(), protocol.lower(), port)
        return tuple({rule.name: None for rule in self._exact_names if rule.allows == allows and rule.applies(*wanted)})

    def candidates(self, direction: str, number: int, names: list[str]) -> tuple[list[NetRule], list[NetRule]]:
        """The DENY and the ALLOW rules whose host covers this address, whatever their protocol and ports."""
        named = [rule for name in names for rule in self.with_name(name)]
        if direction == "OUT":
            granting = self.with_address(addresses.destination(number))
        else:  # The right to listen on all addresses includes each of them.
            granting = self.with_address(number) + self.with_address(V6 if number >= V6 else 0)
        if direction == "IN" and number in (0, V6):  # A listener on `::` takes IPv4 as well.
            denying = [rule for rule in self.rules if number or not rule.ranges or rule.ranges[0][0] < V6]
        else:
            forms = {number, addresses.destination(number), *addresses.embedded(number)}
            denying = named + [rule for form in sorted(forms) for rule in self.with_address(form)]
        # Anyone may own a name under a wildcard, and point it at an internal address.
        granting += [
            rule
            for rule in named
            if not rule.ranges and (not rule.name.startswith("*.") or contains(addresses.PUBLIC, number))
        ]
        if direction == "OUT" and addresses.is_metadata(number):
            # Any other name will not do: whoever owns it could point it here.
            granting = [rule for rule in granting if rule.ranges == ((number, number),) or rule.name in METADATA_NAMES]
        return [rule for rule in denying if not rule.allows], [rule for rule in granting if rule.allows]

    def deciding_rule(self, direction: str, protocol: str, number: int, port: int, names: list[str]) -> NetRule | None:
        denying, granting = self.candidates(direction, number, names)
        for rule in denying + granting:
            if rule.applies(direction, protocol, port):
                return rule
        return None

    def deny(self, direction: str, protocol: str, address: str, port: int, names: "Iterable[str]") -> Denial | None:
        action = "connect" if direction == "OUT" else "listen"
        protocol = protocol.lower()
        number = addresses.parse_address(address)
        if number is None or protocol not in PROTOCOLS or not 0 <= port <= 65535:
            return Denial(action, f"{address}:{port}", "it is not a numeric TCP or UDP address")
        known = list(filter(None, map(normal_name, names)))
        rule = self.deciding_rule(direction, protocol, number, port, known)
        if rule.allows if rule else self._learning:
            return None
        shown = addresses.format_address(addresses.destination(number) if direction == "OUT" else number)
        target = f"[{shown}]:{port}" if ":" in shown else f"{shown}:{port}"
        if known:
            target = f"{known[0]}:{port} ({shown})"
        if rule:
            return rule.rule.refuse(action, target)
        if direction == "OUT" and addresses.is_metadata(number):
            reason = "it is a cloud's metadata service, which holds credentials and needs a rule that names it"
            return Denial(action, target, reason, f"net=ALLOW|{protocol}|{shown}|{port}|OUT")
        reason = f"no net rule allows {protocol} {'to' if direction == 'OUT' else 'on'} this host and port"
        if any(
            rule.allows and rule.applies(direction, protocol, port) for name in known for rule in self.with_name(name)
        ):
            reason = "a wildcard name grants only public addresses"
        return Denial(action, target, reason, f"net=ALLOW|{protocol}|{known[0] if known else shown}|{port}|{direction}")

    def deny_lookup(self, name: str) -> Denial | None:
        """A query carries data to whoever serves the name, so it needs a rule that could already reach them."""
        if addresses.parse_address(name) is not None:
            return None
        normal = normal_name(name)
        if normal is None:
            return Denial("lookup", name, "it is not a valid host name")
        rules = self.with_name(normal) + self._world
        denying = [rule for rule in rules if not rule.allows and (rule.name or rule.host in ("*", "@public"))]
        wanted = [(rule.directions, rule.protocols, rule.ports) for rule in rules if rule.allows and rule.name]
        wanted += [(("OUT",), rule.protocols, rule.ports) for rule in rules if rule.allows and not rule.name]
        if self._learning:
            wanted.append((("OUT",), PROTOCOLS, ALL_PORTS))
        if not wanted:
            return Denial("lookup", name, "no net rule names this host", f"net=ALLOW|tcp|{normal}|443|OUT")
        # A name that a rule grants may lead to a private address, which a denial of @public leaves open.
        if any(rule.allows and rule.name == normal for rule in rules):
            denying = [rule for rule in denying if rule.host != "@public"]
        for directions, protocols, ports in wanted:
            for direction in directions:
                for protocol in protocols:
                    closed = [rule for rule in denying if direction in rule.directions and protocol in rule.protocols]
                    if without(ports, tuple(span for rule in closed for span in rule.ports)):
                        return None
        return denying[0].rule.refuse("lookup", name)
