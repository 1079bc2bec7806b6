"""`Template`: the application's handle on a resident process from which sandboxes are forked."""

import os
import resource
import select
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence

from pinfold._errors import SandBoxError
from pinfold._facts.python_installation import this_python
from pinfold._os import control
from pinfold._os.launcher import spawning

_SECONDS_TO_IMPORT = 300


class Template:
    """Imports `preload` once, unconfined, and shares it with every sandbox that is started with `template=`."""

    __module__ = "pinfold"

    def __init__(self, preload: Sequence[str] = ()) -> None:
        if isinstance(preload, str) or not all(isinstance(name, str) for name in preload):
            raise TypeError('preload must be a list of module names, such as ["numpy"]')
        self._preload = tuple(preload)
        self._is_closed = False
        self._lock = threading.Lock()
        self._process = _Process(self._preload) if sys.platform == "linux" else None
        _templates.add(self)

    @property
    def preload(self) -> tuple[str, ...]:
        return self._preload

    def close(self) -> None:
        """Ends the resident process. Sandboxes that were forked from it go on."""
        with self._lock:
            self._is_closed = True
            if self._process:
                self._process.close()

    def __enter__(self) -> "Template":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"pinfold.Template(preload={list(self._preload)!r})"

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("a Template stands for a process of this host, and cannot be pickled")

    def _fork(self, descriptors: Sequence[int]) -> None:
        """Has a supervisor forked, which gets these descriptors. If the process dies first, they are only closed."""
        with self._lock:
            if self._is_closed:
                raise SandBoxError("this Template is closed")
            if not (self._process and self._process.request_fork(descriptors)):
                self._process = _Process(self._preload)
                self._process.request_fork(descriptors)


class _Process:
    def __init__(self, preload: tuple[str, ...]) -> None:
        self._identity = _identity()
        self._requests, far_end = spawning.socket_pair(socket.SOCK_SEQPACKET)
        with far_end:
            process = spawning.spawn(
                control.template_command(far_end.fileno(), preload),
                pass_fds=[far_end.fileno()],
                env=this_python().variables | {"TMPDIR": os.environ.get("TMPDIR", "")},
                cwd="/",
                stdout=subprocess.DEVNULL,
            )
        self.close = weakref.finalize(self, _end, process, self._requests, os.getpid())
        try:
            failure = _await_readiness(self._requests)
        except BaseException:
            self.close()
            raise
        if failure:
            self.close()
            raise SandBoxError(f"cannot start the template: {failure}")

    def request_fork(self, descriptors: Sequence[int]) -> bool:
        """False if this process has gone, or has rights that the application has given up since."""
        if self._identity != _identity():
            return False
        try:
            numbers = b"".join(descriptor.to_bytes(4, "little") for descriptor in descriptors)
            self._requests.sendmsg([b"f"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, numbers)], socket.MSG_NOSIGNAL)
        except ConnectionError:
            return False
        return True


def _await_readiness(requests: socket.socket) -> str:
    poll = select.poll()
    poll.register(requests, select.POLLIN)
    if not poll.poll(_SECONDS_TO_IMPORT * 1000):
        return f"its imports took more than {_SECONDS_TO_IMPORT} s"
    answer = requests.recv(control.MAX_TEMPLATE_ANSWER)
    return "" if answer == control.TEMPLATE_READY else answer.decode(errors="replace") or "it died; see stderr"


def _end(process: "subprocess.Popen[bytes]", requests: socket.socket, owner: int) -> None:
    requests.close()
    if os.getpid() == owner:  # A forked copy of the application only lets go.
        try:
            process.kill()
        except PermissionError:  # We have dropped our rights since. It ends when its socket or the application does.
            return
        process.wait()


def _identity() -> object:
    """What a child inherits, and a server may narrow after its start. A sandbox must not get the wider rights back."""
    namespaces = [os.stat(f"/proc/thread-self/ns/{name}").st_ino for name in ("mnt", "net", "user")]
    limits = [resource.getrlimit(which) for which in range(resource.RLIMIT_RTTIME + 1)]
    root = os.stat("/")
    return os.getresuid(), os.getresgid(), os.getgroups(), namespaces, limits, root.st_dev, root.st_ino


_templates: "weakref.WeakSet[Template]" = weakref.WeakSet()
_shared: list[Template] = []
_shared_lock = threading.Lock()


def shared_template() -> Template:
    """For sandboxes that name none. It has loaded only Pinfold."""
    with _shared_lock:
        if not _shared:
            _shared.append(Template())
        return _shared[0]


def _renew_locks() -> None:
    """Another thread may have held one at the fork. The processes are shared with the parent."""
    global _shared_lock
    _shared_lock = threading.Lock()
    for template in _templates:
        template._lock = threading.Lock()


os.register_at_fork(after_in_child=_renew_locks)
