"""The operations that a run may ask about, and how the Python layer spells one for the supervisor.

Files and sockets have their operations already. Those here are for what only the Python layer or the gateway can see.
The supervisor takes their word for nothing but what is wanted, and judges that itself.
"""

import errno

from pinfold._denial import Denial, with_suggestion
from pinfold._policy import addresses
from pinfold._policy.decisions import ALLOW, Allow, Deny, Facts, Rules
from pinfold._policy.decisions import file_operations as files
from pinfold._policy.decisions import network_operations as network
from pinfold._policy.decisions.network import NAME_SERVER_PORTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pinfold._policy.decisions import Operation

SECONDS_TO_ANSWER = 600
PATH = "/ask/"  # Below the run directory. An open of this, with an encoded operation after it, is a request.
ALLOWED = "allowed"  # Any other reply is a remark to add to the reason of the refusal.
NOT_ASKED = "; not asked: "
MAX_REPLY = 1024


def not_during_a_run(obstacle: str) -> str:
    return f"it cannot be granted during a run, as {obstacle}"


def outside_the_mounts(provider: str) -> str:
    return f"os-sandbox={provider} has left it out of the mount namespace"


def remark_in(denial: Denial) -> str:
    """Why the refusal was not asked about, as it ends the reason. "" if it does not say."""
    _, mark, why = denial.reason.rpartition(NOT_ASKED)
    return mark and mark + why


def _answer(denial: Denial | None, suggestion: str) -> Allow | Deny:
    if denial is None:
        return ALLOW
    return Deny(with_suggestion(denial, denial.suggestion and suggestion), errno.EACCES)


class Import:
    def __init__(self, module: str) -> None:
        self.module = module

    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        from pinfold._policy.language.values import is_module_name

        suggestion = f"python-import={self.module.partition('.')[0]}" if is_module_name(self.module) else ""
        return _answer(rules.policy.deny_import(self.module), suggestion)


class Call:
    """One sensitive function. For one that starts a program, the question is about the program."""

    def __init__(self, name: str) -> None:
        self.name = name

    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        from pinfold._policy.language import call_table

        is_one = call_table.canonical(self.name) == self.name and self.name not in call_table.PROGRAM_STARTERS
        return _answer(rules.policy.deny_call(self.name), f"python-api=ALLOW:{self.name}" if is_one else "")


class LookUpFor:
    """A lookup, with the port that it is for. A rule for port 0 opens the name, and no connection."""

    def __init__(self, name: str, protocol: str = "tcp", port: int = 0) -> None:
        self.name = name
        self.protocol = protocol
        self.port = port

    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        is_usable = self.port not in NAME_SERVER_PORTS and (self.protocol == "tcp" or rules.policy.allows_udp)
        protocol, port = (self.protocol, self.port) if is_usable else ("tcp", 0)
        rule = f"net=ALLOW|{protocol}|{addresses.normal_name(self.name)}|{port}|OUT"
        return _answer(rules.policy.deny_lookup(self.name), rule)


class Request:
    """An HTTP request that has reached the gateway. `url` has no query."""

    def __init__(self, method: str, url: str, address: str) -> None:
        self.method = method
        self.url = url
        self.address = address

    def judge(self, rules: Rules, facts: Facts) -> Allow | Deny:
        from pinfold._policy.decisions.http import HttpRules
        from pinfold._policy.language.http_rules import format_origin

        http = HttpRules(rules.policy)
        for origin in http.by_origin:
            if self.url.startswith(format_origin(origin) + "/"):
                verdict = http.judge(self.method, origin, self.url[len(format_origin(origin)) :], self.address)
                return Deny(verdict, errno.EACCES) if isinstance(verdict, Denial) else ALLOW
        remark = NOT_ASKED + not_during_a_run("the gateway's origins are fixed at the start")
        return Deny(Denial("http", self.url, remark), errno.EACCES)


_FIELDS: "dict[Any, str]" = {
    files.Open: "path writes creates exclusive",
    files.Link: "old new",
    files.Rename: "old new exchanges",
    **dict.fromkeys((files.MakeDirectory, files.MakeNode, files.MakeSymlink, files.Change, files.Execute), "path"),
    **dict.fromkeys((files.BindUnix, files.ConnectUnix), "path"),
    network.Connect: "protocol address port sends",
    network.Bind: "protocol address port",
    network.Listen: "address port",
    LookUpFor: "name protocol port",
    Import: "module",
    Call: "name",
}


def encode(operation: "Operation", who: str, spelling: str) -> str:
    """`who` can only keep a question from being asked, by showing that it is a library's probe."""
    fields = [str(getattr(operation, name)) for name in _FIELDS.get(type(operation), "").split()]
    return "\0".join([type(operation).__name__, who, spelling, *fields]).encode("utf-8", "surrogatepass").hex()


def decode(text: str, resolve: "Callable[[str], str]") -> "tuple[Operation, str, str]":
    """The text is hostile. Raises ValueError or KeyError for what `encode` could not have written."""
    name, who, spelling, *values = bytes.fromhex(text).decode("utf-8", "surrogatepass").split("\0")
    kind = {each.__name__: each for each in _FIELDS}[name]
    fields = zip(_FIELDS[kind].split(), values, strict=True)
    return kind(**{field: _value_of(field, value, resolve) for field, value in fields}), who, spelling


def _value_of(field: str, text: str, resolve: "Callable[[str], str]") -> object:
    match field:
        case "path" | "old" | "new":
            return resolve(text)
        case "writes" | "creates" | "exclusive" | "exchanges" | "sends":
            return text == "True"
        case "port" if 0 <= int(text) <= 65535:
            return int(text)
        case "protocol" if text in addresses.PROTOCOLS:
            return text
        case "address" if (number := addresses.parse_address(text)) is not None:
            return addresses.format_address(number)
        case "name" | "module":
            return text
    raise ValueError(f"not a valid {field}")
