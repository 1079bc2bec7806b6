"""The `net` and `http` rules that a run needed."""

import os
import re
from collections.abc import Iterator

from pinfold._learn.next_run import refusal
from pinfold._learn.observations import Access, Observations
from pinfold._policy import addresses
from pinfold._policy.decisions import Rules
from pinfold._policy.decisions.http import rule_field
from pinfold._policy.decisions.network import NAME_SERVER_PORTS
from pinfold._policy.decisions.network_operations import Bind, Connect, Listen, LookUp
from pinfold._policy.rule import is_variable_name

_MOST_PATHS_LISTED = 8
_FIRST_CLIENT_PORT = 32768  # From here up, kernels choose the ports that a UDP server answers to.
_ENDPOINT = re.compile(r"(tcp|udp)\|([^|]+)\|([0-9]{1,5})")


def for_sockets(seen: Observations, rules: Rules, unmet: list[str]) -> Iterator[tuple[str, str]]:
    """Each rule's value, with who needed it. A need that no rule may meet is added to `unmet`."""
    wanted: dict[tuple[str, str, str], dict[int, Access]] = {}
    for action, direction in (("connect", "OUT"), ("listen", "IN")):
        for target, access in seen.made(action).items():
            endpoint = _ENDPOINT.fullmatch(target)
            if not endpoint or (number := addresses.parse_address(endpoint[2])) is None:
                continue
            protocol, address, port = endpoint[1], endpoint[2], int(endpoint[3])
            operation = _operation(action, protocol, address, port)
            names = list(filter(None, map(addresses.normal_name, access.details)))
            for host in names or [
                addresses.format_address(addresses.destination(number) if action == "connect" else number)
            ]:
                refused = refusal(rules, operation, [host])
                if refused is None or refused.denial.rule:  # No added rule outweighs a DENY.
                    continue
                if action == "connect" and port in NAME_SERVER_PORTS:  # It would carry data to any name's owner.
                    unmet.append(f"{access.who or 'the program'} asked the name server {host}, which opens every name")
                else:
                    wanted.setdefault((protocol, host, direction), {})[port] = access
    serves_udp = any(target.startswith("udp|") for target in seen.made("listen"))
    for (protocol, host, direction), ports in wanted.items():
        may_answer = serves_udp and (protocol, direction) == ("udp", "OUT")
        fields = dict.fromkeys(_port_field(seen, port, may_answer) for port in sorted(ports))
        yield f"ALLOW|{protocol}|{host}|{','.join(fields)}|{direction}", next(iter(ports.values())).who


def for_lookups(seen: Observations, rules: Rules) -> Iterator[tuple[str, str]]:
    """The same for names that were looked up and never used. Port 0 opens the name, and no connection."""
    by_name = {addresses.normal_name(name): access for name, access in reversed(seen.made("lookup").items())}
    for name, access in reversed(by_name.items()):
        if name and (refused := refusal(rules, LookUp(name))) and not refused.denial.rule:
            yield f"ALLOW|tcp|{name}|0|OUT", f"{access.who}; only looked up"


def for_requests(seen: Observations) -> list[str]:
    """The value of each `http` rule. Many paths below one parent, as with ids, become one pattern."""
    by_parent: dict[str, dict[str, set[str]]] = {}
    for url, access in seen.attempted("http").items():
        for method in access.kernel_details:  # Only the gateway's word counts. It reports what no rule covers yet.
            by_parent.setdefault(url.rpartition("/")[0], {}).setdefault(method, set()).add(url)
    methods_of: dict[str, set[str]] = {}
    for parent, by_method in by_parent.items():
        for method, urls in by_method.items():
            is_many = len(urls) > _MOST_PATHS_LISTED and parent.count("/") > 2
            for url in [parent + "/*"] if is_many else urls:
                methods_of.setdefault(url, set()).add(method)
    return [rule_field(sorted(methods), url) for url, methods in sorted(methods_of.items())]


def _operation(action: str, protocol: str, address: str, port: int) -> Connect | Listen | Bind:
    if action == "connect":
        return Connect(protocol, address, port)
    return Listen(address, port) if protocol == "tcp" else Bind(protocol, address, port)


def _port_field(seen: Observations, port: int, may_answer: bool) -> str:
    """The variable that held the port, if the program read one. A small number could be anything."""
    holders = [name for name, value in os.environ.items() if value.strip() == str(port) and is_variable_name(name)]
    likely = [name for name in holders if name in seen.made("env") and (port >= 1024 or "PORT" in name.upper())]
    if port and likely:
        return f"${{{likely[0]}}}"
    return f"{_FIRST_CLIENT_PORT}-65535" if may_answer and port >= _FIRST_CLIENT_PORT else str(port)
