"""Operations on internet sockets, and their facts. A protocol is "tcp" or "udp"; an address is numeric.

A rule may name a host, but a socket names an address. So a decision asks which names stand for the address now. It
asks for lookups only as far as they could change the answer, because the program waits for them.
"""

import errno

from pinfold._errors import Denial
from pinfold._policy import addresses
from pinfold._policy.decisions import ALLOW, Allow, Deny, Fact, Facts, Rules

DNS_PORT = 53
_WILDCARDS = ("0.0.0.0", "::")


class NamesOf(Fact):
    """A pair: the names that stand for the address now, the latest first, and those of `look_up` that got no answer.

    The names in `look_up` are resolved first. An answer that is still valid will do, unless `afresh` is set.
    """

    def __init__(self, address: str, look_up: tuple[str, ...], afresh: bool) -> None:
        self.address = address
        self.look_up = look_up
        self.afresh = afresh


class FormerNamesOf(Fact):
    """The names that have stood for the address before, and those that the hosts file gives it."""

    def __init__(self, address: str) -> None:
        self.address = address


class OwnListeners(Fact):
    """The sandbox's own sockets that serve this port, each as (its address, whether it takes IPv4).

    It is empty if any other process serves the port too.
    """

    def __init__(self, protocol: str, port: int) -> None:
        self.protocol = protocol
        self.port = port


class NameServers(Fact):
    """The addresses of the host's name servers."""


class InHostsFile(Fact):
    """Whether the hosts file answers for the name, so that no query leaves the host."""

    def __init__(self, name: str) -> None:
        self.name = name


class _OnAddress:
    def __init__(self, protocol: str, address: str, port: int) -> None:
        self.protocol = protocol
        self.address = address
        self.port = port

    def _by_rules(self, rules: Rules, direction: str, names: "list[str]") -> Denial | None:
        return rules.policy.network.deny(direction, self.protocol, self.address, self.port, names)

    def _by_known_names(self, rules: Rules, facts: Facts, direction: str) -> "tuple[Denial | None, list[str]]":
        denied = rules.policy.host_names(self.protocol, self.port, direction, "DENY")
        names, unanswered = facts[NamesOf(self.address, denied, afresh=False)]
        return self._by_rules(rules, direction, names) or self._deny_unanswered(direction, denied, unanswered), names

    def _by_fresh_names(self, rules: Rules, facts: Facts, direction: str) -> "tuple[Denial | None, list[str]]":
        """For a program that has the address from somewhere else, or has kept it for long."""
        denied = rules.policy.host_names(self.protocol, self.port, direction, "DENY")
        former = [name for name in facts[FormerNamesOf(self.address)] if not self._by_rules(rules, direction, [name])]
        allowed = (*rules.policy.host_names(self.protocol, self.port, direction, "ALLOW"), *former)
        if allowed:
            facts[NamesOf(self.address, allowed, afresh=True)]
        # Asked again, as the lookups may have taken long enough for a denied name to move.
        names, unanswered = facts[NamesOf(self.address, (*denied, *allowed), afresh=False)]
        return self._by_rules(rules, direction, names) or self._deny_unanswered(direction, denied, unanswered), names

    def _deny_unanswered(self, direction: str, denied: tuple[str, ...], unanswered: "list[str]") -> Denial | None:
        for name in denied:
            if name in unanswered:
                reason = f"the denied name '{name}' cannot be looked up, and may be it"
                return Denial("connect" if direction == "OUT" else "listen", f"{self.address}:{self.port}", reason)
        return None

    def _allow(self, rules: Rules, direction: str, names: "list[str]") -> Allow:
        number = addresses.parse_address(self.address) or 0
        known = list(filter(None, map(addresses.normal_name, names)))
        deciding = rules.policy.network.deciding_rule(direction, self.protocol, number, self.port, known)
        return Allow(deciding.rule if deciding else None, names)

    def _serve(self, rules: Rules, facts: Facts) -> Allow | Deny:
        denial, names = self._by_known_names(rules, facts, "IN")
        if denial and denial.suggestion:
            denial, names = self._by_fresh_names(rules, facts, "IN")
        return Deny(denial, errno.EACCES) if denial else self._allow(rules, "IN", names)


class Connect(_OnAddress):
    """Connecting, or sending a datagram. `sends` is False for the connect of a UDP socket, which sends nothing."""

    def __init__(self, protocol: str, address: str, port: int, *, sends: bool = True) -> None:
        number = addresses.parse_address(address)
        real = address if number is None else addresses.format_address(addresses.destination(number))
        super().__init__(protocol, real, port)
        self.sends = sends

    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        denial, names = self._by_known_names(rules, facts, "OUT")
        # A DENY rule holds against the sandbox's own listeners too. A learner must not write a rule for them.
        if (not denial.rule if denial else rules.policy.learning) and self._is_own(facts):
            return Allow(is_own=True)
        if denial and denial.suggestion:
            denial, names = self._by_fresh_names(rules, facts, "OUT")
        denial = denial or self._deny_name_server(rules, facts)
        if denial is None:
            return self._allow(rules, "OUT", names)
        # glibc sorts the answers of a lookup by connecting a UDP socket to each, and does without.
        is_sorting = not self.sends and not (
            self.port and rules.policy.deny_connect("tcp", self.address, self.port, names)
        )
        return Deny(denial, errno.ECONNREFUSED, fails_anyway=is_sorting)

    def _is_own(self, facts: Facts) -> bool:
        is_loopback = self.address == "::1" or self.address.startswith("127.")
        for address, takes_ipv4 in facts[OwnListeners(self.protocol, self.port)]:
            takes_family = address == "::" if ":" in self.address else takes_ipv4
            if address == self.address or (address in _WILDCARDS and is_loopback and takes_family):
                return True
        return False

    def _deny_name_server(self, rules: Rules, facts: Facts) -> Denial | None:
        """A wide rule such as `@loopback|*` covers the host's resolver, which would carry any name outside."""
        if (self.protocol, self.port) != ("udp", DNS_PORT) or self.address not in facts[NameServers()]:
            return None
        opens_every_name = rules.policy.deny_lookup("any.invalid") is None
        singles_out_port = rules.policy.deny_connect("udp", self.address, DNS_PORT + 1) is not None
        if opens_every_name or singles_out_port:
            return None
        reason = "it is the name server, which only a rule for its own port opens"
        return Denial("connect", f"udp {self.address}:{DNS_PORT}", reason)


class Bind(_OnAddress):
    @property
    def serves(self) -> bool:
        """Clients bind too, without a port. A TCP server is then caught at its `listen`, and a UDP socket on the
        wildcard address is only what any send would make of it."""
        return bool(self.port) or (self.protocol == "udp" and self.address not in _WILDCARDS)

    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        return self._serve(rules, facts) if self.serves else ALLOW


class Listen(_OnAddress):
    """`port` is the one that the program named in its `bind`, or 0 if it left the choice to the kernel."""

    def __init__(self, address: str, port: int) -> None:
        super().__init__("tcp", address, port)

    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        return self._serve(rules, facts)


class LookUp:
    def __init__(self, name: str) -> None:
        self.name = name

    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        denial = rules.policy.deny_lookup(self.name)
        if denial is None or facts[InHostsFile(self.name.lower().removesuffix("."))]:
            return ALLOW
        return Deny(denial, errno.ECONNREFUSED)
