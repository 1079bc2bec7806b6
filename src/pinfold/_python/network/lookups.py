"""Host names: which may be looked up, and which are known to stand for an address."""

import _socket
import time
from _thread import get_ident

from pinfold._errors import Denial, RuleSocketConnectionRefusedError, either
from pinfold._python import denials

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from pinfold._policy import Policy

_ANSWER_LIFETIME = 300.0  # Seconds. Clients keep an answer for a while before they connect to it.
_MAX_ADDRESSES = 4096

numeric_hosts: set[str] = set()  # Those seen so far. Each connection asks about its host several times.


def host_text(host: object) -> str:
    if isinstance(host, bytes | bytearray):
        return bytes(host).decode("latin-1")
    return str.__str__(host) if isinstance(host, str) else ""


def is_numeric(host: str) -> bool:
    if host in numeric_hosts:
        return True
    try:
        _socket.inet_pton(_socket.AF_INET6 if ":" in host else _socket.AF_INET, host.partition("%")[0])
    except (OSError, ValueError):
        return False
    if len(numeric_hosts) < _MAX_ADDRESSES:
        numeric_hosts.add(host)
    return True


class Lookups:
    def __init__(self, policy: "Policy") -> None:
        self.policy = policy
        self._names: dict[str, dict[str, float]] = {}  # By address, with the time of the answer.
        self._own_queries: set[int] = set()  # Threads.

    def deny(self, name: str) -> Denial | None:
        if not name or is_numeric(name) or get_ident() in self._own_queries:
            return None
        denial = self.policy.deny_lookup(name)
        return None if denial and name.lower().removesuffix(".") in _hosts_file() else denial

    def deny_reverse(self, host: str) -> Denial | None:
        """The query carries the address to whoever serves its reverse zone."""
        if not is_numeric(host):
            return self.deny(host)
        if host in _hosts_file() or self.names_for(host):
            return None
        denial = self.policy.deny_lookup("reverse.in-addr.arpa")  # Open only where any name may be looked up.
        if denial is None:
            return None
        return Denial("lookup", host, "no net rule allows reverse lookups", "net=ALLOW|tcp|@public|443|OUT")

    def refuse(self, denial: Denial | None) -> None:
        if denial:
            raise either(RuleSocketConnectionRefusedError, _socket.gaierror)(denials.record(denial))

    def remember(self, host: object, answer: "Any") -> None:
        """Take note of what getaddrinfo, gethostbyname or gethostbyname_ex returned."""
        name = host_text(host)
        if not name or is_numeric(name):
            return
        if self.policy.learning and get_ident() not in self._own_queries:
            denials.learn("lookup", name)
        if len(self._names) > _MAX_ADDRESSES:
            self._names.clear()
        if not isinstance(answer, list):
            addresses = [answer] if isinstance(answer, str) else answer[2]
        else:
            addresses = [entry[4][0] for entry in answer]
        for address in addresses:
            self._names.setdefault(address, {})[name] = time.monotonic()

    def names_for(self, address: str) -> list[str]:
        """The names that led to this address lately, the latest first."""
        answers, oldest = (
            self._names.get(address.removeprefix("::ffff:"), {}).copy(),
            time.monotonic() - _ANSWER_LIFETIME,
        )
        return sorted((name for name in answers if answers[name] > oldest), key=answers.__getitem__, reverse=True)

    def refresh(self, names: "Iterable[str]") -> None:
        """Look up the names of rules, for a program that connects to an address without having asked."""
        for name in names:
            self._own_queries.add(get_ident())
            try:
                _socket.getaddrinfo(name, None, 0, _socket.SOCK_STREAM)
            except OSError:
                continue  # A name without an address grants and denies nothing.
            finally:
                self._own_queries.discard(get_ident())


def _hosts_file() -> set[str]:
    """Every name and address in it."""
    try:
        with open("/etc/hosts", encoding="latin-1") as file:
            return {"localhost", *(word for line in file for word in line.partition("#")[0].lower().split())}
    except OSError:
        return {"localhost"}
