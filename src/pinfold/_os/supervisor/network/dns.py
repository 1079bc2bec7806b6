"""Plays the name server for confined code (RFC 1035).

No byte of a query leaves the host. The supervisor takes the name, asks the policy, and makes its own lookup.
"""

import _socket
import errno

from pinfold._errors import Denial
from pinfold._facts.name_files import hosts_file_addresses, search_domains
from pinfold._os.supervisor.records import program_of
from pinfold._policy.decisions import Deny
from pinfold._policy.decisions.network_operations import LookUp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._os.linux.notify import TrappedCall
    from pinfold._os.supervisor.judge import Judge
    from pinfold._os.supervisor.loop import Loop
    from pinfold._os.supervisor.network.names import Names

_FAMILIES = {1: _socket.AF_INET, 28: _socket.AF_INET6}  # By record type: A and AAAA.
_NO_ERROR, _FORMAT_ERROR, _SERVER_FAILURE, _NO_SUCH_NAME, _NOT_IMPLEMENTED = range(5)
_ANSWER, _TRUNCATED = 0x81, 0x02
_HEADER = 12
_NO_LINGERING = (1).to_bytes(4, "little") + bytes(4)
_NAME_CHARACTERS = frozenset(b"abcdefghijklmnopqrstuvwxyz0123456789-_")
_MAX_QUERY, _MAX_CONVERSATIONS = 1024, 256
_MAX_DATAGRAM, _MAX_STREAM_MESSAGE = 512, 8192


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

    def reply(self, code: int, addresses: list[str], room: int = _MAX_STREAM_MESSAGE) -> bytes:
        family = self.family or _socket.AF_INET
        wanted = [each for each in addresses if (":" in each) == (family == _socket.AF_INET6)]
        # Each record points back to the question's name, and may be kept for no time.
        records = [
            b"\xc0\x0c" + self._question[-4:] + bytes(4) + len(packed).to_bytes(2, "big") + packed
            for packed in [_socket.inet_pton(family, address) for address in wanted]
        ]
        fitting = (room - _HEADER - len(self._question)) // len(records[0]) if records else 0
        flags = _ANSWER | (_TRUNCATED if room == _MAX_DATAGRAM and fitting < len(records) else 0)
        del records[fitting:]
        header = self._identity + bytes([flags, 0x80 | code, 0, 1]) + len(records).to_bytes(2, "big") + bytes(4)
        return header + self._question + b"".join(records)


class NameServer:
    def __init__(self, judge: "Judge", loop: "Loop", names: "Names") -> None:
        self._judge = judge
        self._loop = loop
        self._names = names
        self._conversations: list[_Conversation] = []
        self._last_refused: Query | None = None

    def converse(self, call: "TrappedCall", connection: _socket.socket) -> None:
        self._conversations = [each for each in self._conversations if each.is_open]
        if len(self._conversations) >= _MAX_CONVERSATIONS:
            connection.close()
            return
        self._conversations.append(
            _Conversation(self._loop, connection, lambda query, send: self._answer(call, query, send))
        )

    def answer_datagram(self, call: "TrappedCall", message: bytes, send: "Callable[[bytes], None]") -> None:
        try:
            query = Query(message)
        except ValueError:
            send(message[:2] + bytes([_ANSWER, _FORMAT_ERROR]) + bytes(8))
        else:
            self._answer(call, query, send, _MAX_DATAGRAM)

    def _answer(
        self, call: "TrappedCall", query: Query, send: "Callable[[bytes], None]", room: int = _MAX_STREAM_MESSAGE
    ) -> None:
        def answered() -> None:
            answer = self._names.answer(query.name)
            code = {0: _NO_ERROR, _socket.EAI_AGAIN: _SERVER_FAILURE}.get(answer.error, _NO_SUCH_NAME)
            if code == _NO_ERROR:
                self._judge.record_success(call, "lookup", query.name)
            send(query.reply(code, answer.addresses if code == _NO_ERROR else [], room))

        if query.name.endswith(".arpa") and query.family is None:
            send(query.reply(_NO_SUCH_NAME, []))  # Many programs try a reverse lookup, and do without.
        elif (refusal := self._refusal(query.name)) and (refusal := self._after_asking(call, query, refusal)):
            # The hosts file is open to the program anyway, unless the host has replaced it. No query leaves for this.
            if not (listed := hosts_file_addresses(query.name)):
                self._report(call, query, refusal)
            send(query.reply(_NO_ERROR if listed else _NO_SUCH_NAME, listed if query.family else [], room))
        elif query.family is None:
            reason = "only addresses can be looked up, unless a net rule opens the name server's UDP port"
            self._judge.record_denial(call, Deny(Denial("lookup", query.name, reason), errno.EOPNOTSUPP))
            send(query.reply(_NOT_IMPLEMENTED, []))
        else:
            try:
                self._names.look_up([query.name], answered)
            except BlockingIOError:
                send(query.reply(_SERVER_FAILURE, []))

    def _refusal(self, name: str) -> Deny | None:
        """Whether a name server may not be asked. The hosts file does not come into that."""
        answer = self._judge.rules.settle(LookUp(name), lambda fact: False)
        return answer if isinstance(answer, Deny) else None

    def _after_asking(self, call: "TrappedCall", query: Query, refusal: Deny) -> Deny | None:
        asker = self._judge.asker
        if not (asker and query.family and self._is_news(query)) or hosts_file_addresses(query.name):
            return refusal
        from pinfold._policy.decisions.questions import LookUpFor

        return asker.refusal_after_asking(LookUpFor(query.name), program_of(call.thread))

    def _report(self, call: "TrappedCall", query: Query, refusal: Deny) -> None:
        if self._is_news(query):
            self._last_refused = query
            self._judge.record_denial(call, refusal)

    def _is_news(self, query: Query) -> bool:
        """Resolvers ask for IPv4 and IPv6, and try a name with each search domain. That is all one lookup."""
        last = self._last_refused
        bare = {query.name.removesuffix(f".{domain}") for domain in search_domains()} - {query.name}
        is_repeated = last and (last.name in bare or (last.name == query.name and last.family != query.family))
        return not is_repeated and all(map(self._refusal, bare))


class _Conversation:
    """Queries over a stream, each after its length. Any number may be sent ahead of the answers."""

    def __init__(
        self, loop: "Loop", connection: _socket.socket, answer: "Callable[[Query, Callable[[bytes], None]], None]"
    ) -> None:
        self._loop = loop
        self._connection = connection
        self._answer = answer
        self._unread = b""
        self._asked = self._unanswered = 0
        self._has_asked_all = False
        connection.setblocking(False)
        loop.watch(connection.fileno(), lambda events: self._read())

    @property
    def is_open(self) -> bool:
        return self._connection.fileno() >= 0

    def _read(self) -> None:
        try:
            data = self._connection.recv(4096)
            self._unread += data
            while len(self._unread) >= (end := 2 + int.from_bytes(self._unread[:2], "big")):
                message, self._unread = self._unread[2:end], self._unread[end:]
                self._asked += 1
                self._unanswered += 1
                self._answer(Query(message), self._send)
        except (OSError, ValueError):
            self._close()
            return
        if not data:
            self._has_asked_all = True
            self._loop.forget(self._connection.fileno())
            if self.is_open and self._asked <= 2 and not self._unanswered:
                # One lookup, and it is over. A reset spares the host a port in TIME_WAIT for each.
                self._connection.setsockopt(_socket.SOL_SOCKET, _socket.SO_LINGER, _NO_LINGERING)
        if len(self._unread) > _MAX_QUERY or (self._has_asked_all and not self._unanswered):
            self._close()

    def _send(self, reply: bytes) -> None:
        self._unanswered -= 1
        try:
            self._connection.sendall(len(reply).to_bytes(2, "big") + reply, _socket.MSG_NOSIGNAL)
        except OSError:
            self._close()
        if self._has_asked_all and not self._unanswered:
            self._close()

    def _close(self) -> None:
        self._loop.forget(self._connection.fileno())
        self._connection.close()
