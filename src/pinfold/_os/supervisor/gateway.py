"""Starts the gateway (see `_gateway`), hands connections to it, and records what it reports.

The gateway is our child, but no member of the confined tree. It reads hostile bytes, so what it reports is only text
for the records, or a request to judge again and ask about. If it dies, every connection to its origins is refused
from then on.
"""

import _socket
import errno
import marshal
import os
import select
import sys

from pinfold import _events
from pinfold._errors import Denial, SandBoxError
from pinfold._facts.file_grants import PACKAGE
from pinfold._os.job import frame, say
from pinfold._policy.capabilities import capabilities_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.job import PreparedJob
    from pinfold._os.supervisor.asking.asker import Asker
    from pinfold._os.supervisor.loop import Loop
    from pinfold._os.supervisor.records import Records
    from pinfold._policy import Policy
    from pinfold._policy.decisions.files import FileRules

CONNECTIONS, REPORTS = 3, 4  # The gateway's descriptors. It reads its settings from 0.
READY = b"ready"
_SECONDS_TO_START = 60
_SHORTEST_SAFE_SECRET = 8
_SHORTEST_FOUND_IN_BASE64 = 10
_MAX_NAMES = 100
_MAX_RULES_AT_ONCE = 20
_BUNDLE = "/certificates.pem"
_TRUST_VARIABLES = """SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE GIT_SSL_CAINFO PIP_CERT NODE_EXTRA_CA_CERTS
    AWS_CA_BUNDLE DENO_CERT CARGO_HTTP_CAINFO HTTPLIB2_CA_CERTS""".split()
_OWN_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "OPENSSL_CONF", "LD_LIBRARY_PATH", "PYTHONHOME")
# Otherwise glibc returns the buffers of each piece of a body to the kernel, and faults them in again for the next.
_KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(16 << 20), "MALLOC_MMAP_THRESHOLD_": str(4 << 20)}
_LETTERS = "abcdefghijkmnpqrstuvwxyz23456789"
# It imports while unconfined, so only from the directories that it is given, and nothing else from Pinfold's own.
_START = f"""
import os, sys
sys.path[len(sys.path):] = sys.argv[1:]
import pinfold
sys.path.pop()
try:
    from pinfold._gateway.main import main
    main()
except ImportError as error:
    remedy = "install Pinfold as pinfold[http]; in its source directory: pip install '.[http]'"
    os.write({REPORTS}, f"http= and secret= need the 'http' extra ({{error}}): {{remedy}}".encode())
except OSError as error:
    os.write({REPORTS}, f"cannot start the gateway: {{error}}".encode())
"""


class Gateway:
    def __init__(self, job: "PreparedJob", policy: "Policy", files: "FileRules", loop: "Loop", records: "Records"):
        """It returns once the gateway is confined. `job.environment` then has the placeholders and the certificates."""
        if not capabilities_of(policy).has_kernel:
            raise SandBoxError(f"os-sandbox={policy.provider} cannot enforce http= and secret=; use os-sandbox=auto")
        self._loop = loop
        self._records = records
        self._is_alive = True
        self.asker: Asker | None = None
        self._rules_told = 0  # How many of the asker's rules the gateway has.
        self._hosts = {host for host, _ in policy.gateway_origins}
        secrets = _hide_secrets(policy, job.environment)
        bundle = job.run_directory + _BUNDLE
        trusted_inside = [job.environment[name] for name in _TRUST_VARIABLES if name in job.environment]
        job.environment |= dict.fromkeys(_TRUST_VARIABLES, bundle)
        rules, *rest = policy.to_data()
        relevant = [rule for rule in rules if rule[0] in ("http", "secret", "net")]
        self._start(files, frame(((relevant, *rest), secrets, bundle, trusted_inside, job.asks)))
        loop.watch(self._reports.fileno(), lambda events: self._read_report())

    def dial(self, address: str, port: int) -> _socket.socket:
        """Begins the connection to the server. What fails at once is raised, so a client tries its next address."""
        if not self._is_alive:
            raise self._refusal(address, port, "the gateway has died")
        upstream = _socket.socket(_socket.AF_INET6 if ":" in address else _socket.AF_INET)
        upstream.setblocking(False)
        error = upstream.connect_ex((address, port))
        if error := upstream.getsockopt(_socket.SOL_SOCKET, _socket.SO_ERROR) if error == errno.EINPROGRESS else error:
            upstream.close()
            raise OSError(error, os.strerror(error))
        return upstream

    def take(
        self, connection: _socket.socket, upstream: _socket.socket, address: str, port: int, names: list[str]
    ) -> None:
        """Closes both sockets."""
        descriptors = b"".join(each.fileno().to_bytes(4, sys.byteorder) for each in (connection, upstream))
        try:
            route = marshal.dumps((address, port, sorted(set(names), key=self._hosts.__contains__)[::-1][:_MAX_NAMES]))
            self._connections.sendmsg([route], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptors)])
        except OSError:
            raise self._refusal(address, port, "the gateway has died, or has too many connections waiting") from None
        finally:
            connection.close()
            upstream.close()

    def _refusal(self, address: str, port: int, reason: str) -> OSError:
        denial = Denial("connect", f"{address}:{port}", reason)
        self._records.add(self.pid, denial.action, denial.target, "", denial)
        return OSError(errno.ECONNREFUSED, reason)

    def _start(self, files: "FileRules", settings: bytes) -> None:
        import fcntl

        self._connections, connections = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        self._reports, reports = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        ours, theirs = _socket.socketpair()
        given = {0: theirs, CONNECTIONS: connections, REPORTS: reports}
        copies = {
            number: fcntl.fcntl(each.fileno(), fcntl.F_DUPFD_CLOEXEC, REPORTS + 1) for number, each in given.items()
        }
        installed = [path for path in sys.path if path.endswith("-packages") and files.deny_write(f"{path}/a")]
        try:
            self.pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-SsPB", "-c", _START, *installed, os.path.dirname(PACKAGE)],
                {name: os.environ[name] for name in _OWN_VARIABLES if name in os.environ} | _KEEP_FREED_MEMORY,
                file_actions=[
                    *((os.POSIX_SPAWN_DUP2, copy, number) for number, copy in copies.items()),
                    (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                ],
                setpgroup=0,  # The terminal's signals are for the program.
            )
        finally:
            for number, each in given.items():
                each.close()
                os.close(copies[number])
        try:
            ours.sendall(settings)
        except ConnectionError:
            pass  # It has failed already, and says why below.
        ours.close()
        poll = select.poll()
        poll.register(self._reports, select.POLLIN)
        answer = self._reports.recv(_events.MAX_REPORT) if poll.poll(_SECONDS_TO_START * 1000) else b""
        if answer != READY:
            raise SandBoxError(answer.decode(errors="replace") or "the gateway did not start")
        for each in (self._connections, self._reports):
            each.setblocking(False)

    def _read_report(self) -> None:
        try:
            line = self._reports.recv(_events.MAX_REPORT)
            if (event := _events.decode(line.removesuffix(b"\n"))) and event.action == "http":
                self._records.add(self.pid, event.action, event.target, event.detail, event.denial)
            self._reports.send(self._ask(event) if event and event.action == "ask" else b"\0")
        except OSError:
            line = b""
        if not line:
            self._is_alive = False
            self._loop.forget(self._reports.fileno())
            self._connections.close()

    def _ask(self, event: _events.Event) -> bytes:
        """The request is judged again here. The reply has the rules that the gateway lacks, and a remark."""
        from pinfold._policy.decisions.questions import Request, remark_in

        if self.asker is None:
            return marshal.dumps(([], ""))
        refusal = self.asker.refusal_after_asking(Request(event.detail, event.target, event.given), "")
        new = [tuple(rule) for rule in self.asker.granted if rule.key in ("http", "net")][self._rules_told :]
        self._rules_told += len(new := new[:_MAX_RULES_AT_ONCE])
        return marshal.dumps((new, remark_in(refusal.denial) if refusal else ""))


def _hide_secrets(policy: "Policy", environment: dict[str, str]) -> list[tuple[bytes, bytes, list[object]]]:
    """Puts placeholders into the environment. Returns each secret's value, placeholder and origins."""
    rules = policy.rules_for("secret")
    placeholders: dict[str, str] = {}  # By value: an echo must turn into the same one, whichever variable it was.
    origins: dict[str, list[object]] = {}
    for rule in rules:
        name, value = rule.parsed[0], os.environ.get(rule.parsed[0], "").strip()
        if not value:
            raise SandBoxError(f"{rule.origin}: '{rule.text}': the environment variable {name} is not set")
        if not (value.isascii() and value.isprintable()):
            raise SandBoxError(f"{rule.origin}: '{rule.text}': {name} holds a character that no header can carry")
        if len(value) < _SHORTEST_FOUND_IN_BASE64:
            say(f"warning: the secret {name} is so short that responses cannot be searched for it reliably")
        # Replacing the shorter one would leave the rest of the longer one in sight.
        if any(other != value and (other in value or value in other) for other in placeholders):
            raise SandBoxError(f"{rule.origin}: '{rule.text}': {name} contains another secret, or is a part of one")
        environment[name] = placeholders.setdefault(value, _placeholder(len(value)))
        origins.setdefault(value, []).append(rule.parsed[1:])
    for value, placeholder in placeholders.items():  # Another variable may hold a copy, as in a URL.
        for name, text in environment.items():
            if text.strip() == value or len(value) >= _SHORTEST_SAFE_SECRET:
                environment[name] = text.replace(value, placeholder)
    return [(value.encode(), placeholder.encode(), origins[value]) for value, placeholder in placeholders.items()]


def _placeholder(length: int) -> str:
    prefix = "pinfold_" if length >= 20 else ""
    return prefix + "".join(_LETTERS[byte % len(_LETTERS)] for byte in os.urandom(length - len(prefix)))
