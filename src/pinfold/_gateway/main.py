"""The gateway's process: one thread that polls every socket. `_os/supervisor/gateway.py` starts it."""

import marshal
import os
import select
import socket
import ssl
import sys
import time

from pinfold import _events
from pinfold._errors import Denial
from pinfold._facts import system_paths
from pinfold._gateway import certificates, confinement
from pinfold._gateway.connection import Connection
from pinfold._gateway.requests import Gate, Route
from pinfold._gateway.secrets import Secret, Secrets
from pinfold._gateway.stream import Stream
from pinfold._os.job import read_frame
from pinfold._os.supervisor.gateway import CONNECTIONS, READY, REPORTS
from pinfold._policy import Policy
from pinfold._policy.decisions.http import HttpRules

MAX_CONNECTIONS = 500
_LARGEST_MESSAGE = 64 * 1024


def main() -> None:
    policy_data, secrets, bundle, trusted_inside, asks = read_frame(0)
    reports = socket.socket(fileno=REPORTS)

    def report(event: _events.Event) -> None:
        """It waits until the supervisor has the event, so a refusal is on record before the program hears of it."""
        if line := _events.encode(event):
            reports.send(line)
            reports.recv(1)

    gate = Gate(HttpRules(Policy.from_data(policy_data)), Secrets(Secret(*each) for each in secrets), report)
    authority, trust = certificates.Authority(), certificates.host_trust()
    paths = ssl.get_default_verify_paths()
    # The program must go on trusting the servers that it reaches directly.
    others = certificates.certificates_in([*trusted_inside, paths.cafile or "", paths.openssl_cafile])
    with open(bundle, "xb") as file:
        file.write(b"\n".join([authority.certificate.strip(), *others, b""]))
    _load_what_is_loaded_late(authority)
    confinement.confine([paths.capath or "", *system_paths.READABLE["CA certificates"].split()])
    os.close(2)
    sys.stderr = None
    reports.send(READY)
    loop = _Loop(socket.socket(fileno=CONNECTIONS), gate, authority, trust)
    known = list(policy_data[0])

    def ask(request: _events.Event) -> tuple[HttpRules | None, str]:
        if not (line := _events.encode(request)):
            return None, ""
        started = time.monotonic()
        reports.send(line)
        granted, remark = marshal.loads(reports.recv(_LARGEST_MESSAGE))
        loop.put_off(time.monotonic() - started)
        known.extend(granted)
        return HttpRules(Policy.from_data((known, *policy_data[1:]))) if granted else None, remark

    gate.ask = ask if asks else None
    loop.run()


def _load_what_is_loaded_late(authority: certificates.Authority) -> None:
    """No module can be imported once the process is confined."""
    import array  # noqa: F401

    for codec in ("idna", "latin-1", "ascii", "unicode-escape"):
        "a".encode(codec)
    for host in ("localhost", "127.0.0.1"):
        authority.context_of(host)


class _Loop:
    def __init__(self, incoming: socket.socket, gate: Gate, authority: certificates.Authority, trust: ssl.SSLContext):
        self._incoming = incoming
        self._gate = gate
        self._authority = authority
        self._trust = trust
        self._connections: set[Connection] = set()
        self._watched: dict[int, tuple[Connection, Stream]] = {}
        self._poll = select.poll()
        self._poll.register(incoming, select.POLLIN)

    def run(self) -> None:
        while True:
            soonest = min((each.deadline for each in self._connections), default=None)
            ready = self._poll.poll(None if soonest is None else max(soonest - time.monotonic(), 0) * 1000)
            now = time.monotonic()
            for connection, stream in [self._watched[number] for number, _ in ready if number in self._watched]:
                self._serve(connection, stream)
            if soonest is not None and soonest <= now:
                for connection in [each for each in self._connections if each.deadline <= now]:
                    self._serve(connection, None)
            if any(number == CONNECTIONS for number, _ in ready) and not self._accept():
                return

    def put_off(self, seconds: float) -> None:
        for connection in self._connections:
            connection.deadline += seconds

    def _accept(self) -> bool:
        message, descriptors, _, _ = socket.recv_fds(self._incoming, _LARGEST_MESSAGE, 2)
        if not message:
            return False
        route = Route(*marshal.loads(message))
        if len(descriptors) < 2 or len(self._connections) >= MAX_CONNECTIONS:
            self._report(route, f"the gateway holds at most {MAX_CONNECTIONS} connections at once")
            for descriptor in descriptors:
                os.close(descriptor)
            return True
        connection = Connection(descriptors[0], descriptors[1], route, self._gate, self._authority, self._trust)
        self._connections.add(connection)
        self._serve(connection, connection.client)
        return True

    def _serve(self, connection: Connection, stream: Stream | None) -> None:
        if connection not in self._connections:
            return
        try:
            connection.on_ready(stream) if stream else connection.on_deadline()
        except Exception as error:  # Only its type is told: its text could hold a secret.
            self._report(connection.route, f"the gateway failed with {type(error).__name__}; please report this")
            connection.is_closed = True
        interests = (0, 0) if connection.is_closed else connection.interests()
        for each, events in zip((connection.client, connection.server), interests, strict=True):
            number = each.socket.fileno()
            if events:
                self._watched[number] = connection, each
                self._poll.register(number, events)
            elif self._watched.pop(number, None):  # Left in, a socket with an error would always be ready.
                self._poll.unregister(number)
        if connection.is_closed:
            self._connections.remove(connection)
            connection.close()

    def _report(self, route: Route, reason: str) -> None:
        self._gate.report(_events.Event("http", str(route), denial=Denial("http", str(route), reason)))
