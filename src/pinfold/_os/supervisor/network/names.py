"""Which names stand for which addresses now. Only the supervisor's own lookups count, never the program's word."""

import _signal
import _socket
import _thread
import errno
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from pinfold._os.supervisor.loop import Loop

_SECONDS_FRESH, _SECONDS_UNKNOWN = 30, 5  # After that, a decision that rests on the name asks again.
# Clients keep an address whatever its time to live: libcurl for 60 seconds, many others for five minutes.
_SECONDS_VALID = 600
_MAX_FORMER_ADDRESSES = 256  # For each name.
_MAX_LOOKUPS_AT_ONCE = 32
_MAX_NAMES = 10_000


class Answer:
    def __init__(self) -> None:
        self.addresses: list[str] = []
        self.error = 0
        self.time = time.monotonic()
        self.valid_until: dict[str, float] = {}

    @property
    def is_unknown(self) -> bool:
        """No name server has answered yet."""
        return self.error == _socket.EAI_AGAIN and not self.valid_until


class Names:
    def __init__(self, loop: "Loop") -> None:
        self._loop = loop
        self._answers: dict[str, Answer] = {}
        self._names_by_address: dict[str, dict[str, None]] = {}
        self._waiting: dict[str, list[Callable[[], None]]] = {}
        self._queue: list[str] = []
        self._running = 0
        self._waiting_count = 0

    def of(self, address: str) -> list[str]:
        """The latest first."""
        now = time.monotonic()
        return [name for name in self.once_of(address) if self._answers[name].valid_until[address] > now]

    def once_of(self, address: str) -> list[str]:
        return list(reversed(self._names_by_address.get(address, {})))

    def answer(self, name: str) -> Answer:
        return self._answers.get(name) or Answer()

    def stale(self, names: "Iterable[str]") -> list[str]:
        def is_stale(answer: Answer | None) -> bool:
            return not answer or time.monotonic() - answer.time > (
                _SECONDS_UNKNOWN if answer.is_unknown else _SECONDS_FRESH
            )

        return [name for name in names if is_stale(self._answers.get(name))]

    def look_up(self, names: "Iterable[str]", then: "Callable[[], None]") -> None:
        """`then` runs on the loop, once every name has an answer or has failed."""
        if self._waiting_count > _MAX_NAMES:
            raise OSError(errno.EAGAIN, "too many lookups are waiting")
        pending = set(names)
        for name in list(pending):

            def done(name: str = name) -> None:
                pending.remove(name)
                if not pending:
                    then()

            if name not in self._waiting:
                self._queue.append(name)
            self._waiting.setdefault(name, []).append(done)
            self._waiting_count += 1
        self._start_threads()

    def _start_threads(self) -> None:
        while self._queue and self._running < _MAX_LOOKUPS_AT_ONCE:
            self._running += 1
            _thread.start_new_thread(self._resolve, (self._queue.pop(0),))

    def _resolve(self, name: str) -> None:
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        addresses, error = [], 0
        try:
            found = _socket.getaddrinfo(
                name.encode("ascii" if name.isascii() else "idna"), None, 0, _socket.SOCK_STREAM
            )
            addresses = list(dict.fromkeys(str(entry[4][0]).partition("%")[0] for entry in found))
        except (OSError, UnicodeError) as failure:
            error = getattr(failure, "errno", None) or _socket.EAI_NONAME
        self._loop.from_thread(lambda: self._store(name, addresses, error))

    def _store(self, name: str, addresses: list[str], error: int) -> None:
        answer = self._drop(name) or Answer()
        now = answer.time = time.monotonic()
        answer.error = error
        if error == _socket.EAI_AGAIN:  # While the resolver is down, its last answer stands.
            answer.valid_until |= dict.fromkeys(answer.addresses, now + _SECONDS_VALID)
        else:
            answer.addresses = addresses
            former = sorted((end, old) for old, end in answer.valid_until.items() if end > now)
            answer.valid_until = {old: end for end, old in former[-_MAX_FORMER_ADDRESSES:]}
            answer.valid_until |= dict.fromkeys(addresses, now + _SECONDS_VALID)
        self._answers[name] = answer
        for address in answer.valid_until:
            self._names_by_address.setdefault(address, {})[name] = None
        if len(self._answers) > _MAX_NAMES:
            self._drop(next(iter(self._answers)))
        self._running -= 1
        for callback in self._waiting.pop(name):
            self._waiting_count -= 1
            callback()
        self._start_threads()

    def _drop(self, name: str) -> Answer | None:
        answer = self._answers.pop(name, None)
        for address in answer.valid_until if answer else ():
            del self._names_by_address[address][name]
            if not self._names_by_address[address]:
                del self._names_by_address[address]
        return answer
