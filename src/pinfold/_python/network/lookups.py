"""Host names: which may be looked up, and which are known to stand for an address."""

import _socket
import time
from _thread import get_ident

from pinfold._errors import Denial, RuleSocketConnectionRefusedError, either
from pinfold._facts import name_files
from pinfold._policy.decisions import Deny
from pinfold._policy.decisions.network_operations import InHostsFile, LookUp
from pinfold._python import denials

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from pinfold._policy.decisions import Fact
    from pinfold._session import Session

_ANSWER_LIFETIME = 300.0  # Seconds. Clients keep an answer for a while before they connect to it.
_OWN_ANSWER_LIFETIME = 30.0  # Of the guard's own lookups, as of the supervisor's.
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
    def __init__(self, session: "Session") -> None:
        self.session = session
        self.policy = session.policy
        self._names: dict[str, dict[str, float]] = {}  # By address, with the time of the answer.
        self._own_queries: set[int] = set()  # Threads.
        self._refreshed: dict[str, float] = {}

    def deny(self, name: str) -> Denial | None:
        if not name or is_numeric(name) or get_ident() in self._own_queries:
            return None
        answer = self.session.rules.settle(LookUp(name), _fetch)
        return answer.denial if isinstance(answer, Deny) else None

    def deny_reverse(self, host: str) -> Denial | None:
        """The query carries the address to whoever serves its reverse zone."""
        if not is_numeric(host):
            return self.deny(host)
        # Any other reverse lookup is open only where every name may be looked up.
        if name_files.is_in_hosts_file(host) or self.names_for(host) or not self.deny("reverse.in-addr.arpa"):
            return None
        return Denial("lookup", host, "a reverse lookup needs a rule that reaches every public host")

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
            self._refreshed.clear()
        if not isinstance(answer, list):
            addresses = [answer] if isinstance(answer, str) else answer[2]
        else:
            addresses = [entry[4][0] for entry in answer]
        for address in addresses:
            self._names.setdefault(address, {})[name] = time.monotonic()

    def names_for(self, address: str) -> list[str]:
        """The names that led to this address lately, the latest first."""
        answers = self._names.get(address.removeprefix("::ffff:"), {}).copy()
        oldest = time.monotonic() - _ANSWER_LIFETIME
        return sorted((name for name in answers if answers[name] > oldest), key=answers.__getitem__, reverse=True)

    def former_names_for(self, address: str) -> list[str]:
        return list(self._names.get(address, ()))

    def refresh(self, names: "Iterable[str]", afresh: bool) -> list[str]:
        """Look up the names of rules. Returns those about which no name server answered."""
        unanswered = []
        for name in names:
            is_recent = time.monotonic() - self._refreshed.get(name, -_OWN_ANSWER_LIFETIME) < _OWN_ANSWER_LIFETIME
            # The supervisor would refuse our lookup of a forbidden name. It keeps track of those addresses itself.
            if (is_recent and not afresh) or (self.session.kernel and self.deny(name)):
                continue
            self._own_queries.add(get_ident())
            try:
                _socket.getaddrinfo(name, None, 0, _socket.SOCK_STREAM)
            except OSError as error:  # A name without an address grants and denies nothing.
                if error.errno == _socket.EAI_AGAIN and not self.session.kernel:
                    unanswered.append(name)
                    continue
            finally:
                self._own_queries.discard(get_ident())
            self._refreshed[name] = time.monotonic()
        return unanswered


def _fetch(fact: "Fact") -> bool:
    assert isinstance(fact, InHostsFile)
    return name_files.is_in_hosts_file(fact.name)
