"""Plays the name server for confined code (RFC 1035, over a stream).

No byte of a query leaves the host. The supervisor takes the name, asks the policy, and makes its own lookup.
"""

import _socket

from pinfold._os.supervisor.waiting import InterruptIfBlocked
from pinfold._policy.decisions import Deny
from pinfold._policy.decisions.network_operations import LookUp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.linux.notify import TrappedCall
    from pinfold._os.supervisor.judge import Judge
    from pinfold._os.supervisor.loop import Loop
    from pinfold._os.supervisor.network.names import Names

_FAMILIES = {1: _socket.AF_INET, 28: _socket.AF_INET6}  # By record type: A and AAAA.
_NO_ERROR, _SERVER_FAILURE, _NO_SUCH_NAME = 0, 2, 3
_HEADER = 12
_NAME_CHARACTERS = frozenset(b"abcdefghijklmnopqrstuvwxyz0123456789-_")
_MAX_QUERY, _MAX_UNANSWERED, _MAX_RECORDS = 1024, 16, 256


class Query:
    """Raises ValueError for anything but one question about an ordinary name."""

    def __init__(self, message: bytes) -> None:
        if len(message) < _HEADER or message[2] & 0xF8 or message[4:6] != b"\0\1":
            raise ValueError("not a query")
        labels = []
        at = _HEADER
        while at < len(message) and (size := message[at]):
            label = message[at + 1 : at + 1 + size].lower()
            if size > 63 or not _NAME_CHARACTERS.issuperset(label):
                raise ValueError("not a host name")
            labels.append(label.decode())
            at += 1 + size
        self.name = ".".join(labels)
        if at + 5 > len(message) or not 0 < len(self.name) <= 253:
            raise ValueError("cut short or too long")
        self._identity = message[:2]
        self._question = message[_HEADER : at + 5]
        self.family = _FAMILIES.get(int.from_bytes(message[at + 1 : at + 3], "big"))

    def reply(self, code: int, addresses: list[str]) -> bytes:
        family = self.family or _socket.AF_INET
        wanted = [each for each in addresses if (":" in each) == (family == _socket.AF_INET6)][:_MAX_RECORDS]
        # Each record points back to the question's name, and may be kept for no time.
        records = [
            b"\xc0\x0c" + self._question[-4:] + bytes(4) + len(packed).to_bytes(2, "big") + packed
            for packed in [_socket.inet_pton(family, address) for address in wanted]
        ]
        header = self._identity + bytes([0x81, 0x80 | code, 0, 1]) + len(records).to_bytes(2, "big") + bytes(4)
        return header + self._question + b"".join(records)


class Conversation:
    def __init__(
        self, judge: "Judge", loop: "Loop", names: "Names", call: "TrappedCall", connection: _socket.socket
    ) -> None:
        self._judge = judge
        self._loop = loop
        self._names = names
        self._call = call
        self._connection = connection
        self._unread = b""
        self._unanswered = 0
        connection.setblocking(False)
        loop.watch(connection.fileno(), lambda events: self._read())

    @property
    def is_open(self) -> bool:
        return self._connection.fileno() >= 0

    def _read(self) -> None:
        try:
            with InterruptIfBlocked():  # A socket that was sent along is closed here, and may linger.
                data = self._connection.recv(4096)
            self._unread += data
            while len(self._unread) >= (end := 2 + int.from_bytes(self._unread[:2], "big")):
                message, self._unread = self._unread[2:end], self._unread[end:]
                self._unanswered += 1
                if self._unanswered > _MAX_UNANSWERED:
                    raise ValueError("too many queries")
                self._consider(Query(message))
            if not data or len(self._unread) > _MAX_QUERY:
                self._close()
        except (OSError, ValueError):
            self._close()

    def _consider(self, query: Query) -> None:
        if query.family is None:
            self._send(query.reply(_NO_SUCH_NAME if query.name.endswith(".arpa") else _NO_ERROR, []))
        # A resolver that asks us has not found the name in the hosts file.
        elif isinstance(answer := self._judge.rules.settle(LookUp(query.name), lambda fact: False), Deny):
            if query.family == _socket.AF_INET:  # Its twin for IPv6 would be a second line in the log.
                self._judge.record_denial(self._call, answer)
            self._send(query.reply(_NO_SUCH_NAME, []))
        else:
            self._names.look_up([query.name], lambda: self._answer(query))

    def _answer(self, query: Query) -> None:
        answer = self._names.answer(query.name)
        code = {0: _NO_ERROR, _socket.EAI_AGAIN: _SERVER_FAILURE}.get(answer.error, _NO_SUCH_NAME)
        if code == _NO_ERROR:
            self._judge.record_success(self._call, "lookup", query.name)
        self._send(query.reply(code, answer.addresses if code == _NO_ERROR else []))

    def _send(self, reply: bytes) -> None:
        self._unanswered -= 1
        try:
            self._connection.sendall(len(reply).to_bytes(2, "big") + reply, _socket.MSG_NOSIGNAL)
        except OSError:
            self._close()

    def _close(self) -> None:
        if self.is_open:
            self._loop.forget(self._connection.fileno())
            with InterruptIfBlocked():
                self._connection.close()
