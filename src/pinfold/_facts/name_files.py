"""What /etc/hosts and /etc/resolv.conf say. They are read each time, since the host may change them."""

import os
from _io import open  # The builtin is gone while `__del__` methods run at exit.

from pinfold._policy.addresses import format_address, parse_address


def hosts_file_names(address: str) -> list[str]:
    return [name.lower() for first, *names in _lines("/etc/hosts") if _normalised(first) == address for name in names]


def hosts_file_addresses(name: str) -> list[str]:
    listed = [_normalised(first) for first, *names in _lines("/etc/hosts") if name in map(str.lower, names)]
    return list(filter(None, listed))


def is_in_hosts_file(name_or_address: str) -> bool:
    return name_or_address in {"localhost", *(word.lower() for words in _lines("/etc/hosts") for word in words)}


def name_servers() -> set[str]:
    found = {_normalised(words[1]) for words in _lines("/etc/resolv.conf") if words[0] == "nameserver" and words[1:]}
    return found or {"127.0.0.1"}


def search_domains() -> list[str]:
    lines = [words for words in _lines("/etc/resolv.conf") if words[0] in ("search", "domain")]
    return [domain.lower().removesuffix(".") for words in lines for domain in words[1:]]


def _lines(path: str) -> list[list[str]]:
    try:
        with open(path, "rb") as file:
            text = os.fsdecode(file.read())
    except (FileNotFoundError, PermissionError):
        return []
    return [words for line in text.splitlines() if (words := line.partition("#")[0].split())]


def _normalised(address: str) -> str:
    number = parse_address(address)
    return "" if number is None else format_address(number)
