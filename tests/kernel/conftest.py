"""The conformance suite: every test runs with the Python layer off, on each provider and each imitated host."""

import ctypes.util
import errno
import functools
import json
import os
import re
import shutil
import socket
import sys
import textwrap
from pathlib import Path

import pytest

from support.host import cannot_run, require
from support.project import Project

PROGRAMS = Path(__file__).with_name("programs")

# Name: the provider that the policy asks for, and the function in imitate.py that sets the host up.
HOSTS = {
    "landlock": ("landlock", None),
    "unshare": ("unshare", None),
    "bwrap": ("bwrap", None),
    "abi1": ("landlock", "linux_5_13"),
    "abi1_unshare": ("unshare", "linux_5_13"),
    "abi4": ("auto", "ubuntu_24_04"),
    "no_userns": ("auto", "no_user_namespaces"),
    "docker": ("auto", "docker"),
}
QUICK_HOSTS = ("unshare", "abi1", "docker")  # `make test-slow` has the others.
REFUSALS = {*errno.errorcode.values(), "EAI"}
# A kernel or file system that lacks the feature has nothing to refuse.
CONTROL_ENDINGS = {"ok", "ENOSYS", "ENOTSUP"}

_controlled = set()


class Box(Project):
    """A project on one host, with outside/secret.txt beside it."""

    def __init__(self, root, provider, imitation, test):
        super().__init__(root)
        self.provider = provider
        self.has_namespaces = provider in ("unshare", "bwrap")
        self.wrap = list
        self._test = test
        if imitation:
            self.imitate(imitation)
        self.write("../outside/secret.txt", "secret")

    def imitate(self, host):
        self.command = [sys.executable, PROGRAMS / "imitate.py", host]

    def confined(self, script, policy, *args):
        """The command that runs `script` with nothing but the kernel to enforce `policy`."""
        rules = f"py-sandbox=false\nos-sandbox={self.provider}\n{textwrap.dedent(policy)}\n"
        return self.wrap([*self.command, "run", "--policy", self.write("../policy", rules), script, *args])

    def launch(self, code, policy="", **keywords):
        return self.start(self.confined(self.write("../main.py", code), policy), **keywords)

    def run(self, code, policy="", **keywords):
        return self.finish(self.launch(code, policy, **keywords))

    def check(
        self, policy="", *, refused=(), unproven=(), allowed=(), setup="", files=None, guarded=None, then=None, **how
    ):
        """Make attempts (see support/attempts.py) in one confined process, and return how each ended.

        refused:  must fail with an errno, and must succeed in the control, a run without Pinfold.
        unproven: must fail with an errno. There is no control, since a host may itself forbid these.
        allowed:  must succeed; they come last.
        files, guarded: the files to start with. Guarded ones, and all of outside/, must stay untouched.
        then:     more assertions, called before the control does its damage.
        """
        from support import attempts

        layout = None
        if files or guarded:
            layout = {"../outside/secret.txt": "secret", **(files or {}), **(guarded or {})}
            attempts.lay_out(self.root, layout)
        script = shutil.copy(attempts.__file__, self.root)
        job = {"setup": textwrap.dedent(setup), "attempts": [*refused, *unproven, *allowed], "files": None}
        before = self._fingerprint(guarded)

        result = self.execute(self.confined(script, policy, json.dumps(job)), **how)
        endings = dict(zip(job["attempts"], json.loads(result.output.splitlines()[-1]), strict=True))
        wrong = [f"not refused: {it}: {endings[it]}" for it in (*refused, *unproven) if endings[it] not in REFUSALS]
        wrong += [f"not allowed: {it}: {endings[it]}" for it in allowed if endings[it] != "ok"]
        assert not wrong, "\n".join([*wrong, result.stderr])
        assert self._fingerprint(guarded) == before
        if then:
            then()

        if refused and (self._test, policy.count("\n")) not in _controlled:
            job.update(attempts=list(refused), files=layout)
            control = json.loads(self.execute(self.wrap([sys.executable, script, json.dumps(job)]), **how).output)
            failed = {it: end for it, end in zip(refused, control, strict=True) if end not in CONTROL_ENDINGS}
            assert not failed, "these fail without Pinfold too"
            _controlled.add((self._test, policy.count("\n")))
        return endings

    def _fingerprint(self, guarded):
        outside = self.root / "outside"
        paths = [outside, *outside.rglob("*"), *(self / name for name in guarded or ())]
        return {str(path): _describe(path) for path in paths}


def _describe(path):
    if not os.path.lexists(path):
        return None
    facts = path.lstat()
    return facts.st_ino, facts.st_mode, facts.st_nlink, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


@functools.cache
def _has_libseccomp():
    return ctypes.util.find_library("seccomp") is not None


def _make_box(request, tmp_path_factory, host):
    provider, imitation = HOSTS[host]
    require(provider)
    if not _has_libseccomp():
        cannot_run("libseccomp is not installed")
    test = re.sub(rf"\b{host}\b", "", request.node.nodeid)
    # A short name, since the path of a Unix socket holds 107 bytes.
    box = Box(tmp_path_factory.mktemp("box"), provider, imitation, test)
    request.addfinalizer(box.close)
    return box


def _marks(host):
    return [pytest.mark.kernel] if host in QUICK_HOSTS else [pytest.mark.kernel, pytest.mark.slow]


@pytest.fixture(params=[pytest.param(host, marks=_marks(host)) for host in HOSTS])
def box(request, tmp_path_factory):
    return _make_box(request, tmp_path_factory, request.param)


@pytest.fixture
def one_box(request, tmp_path_factory):
    """For a test that chooses its own host."""
    return _make_box(request, tmp_path_factory, "landlock")


class Listeners:
    """Sockets outside the sandbox that never answer, and so keep the evidence of whatever reached them."""

    def __init__(self):
        self.sockets = []

    def add(self, family, kind, address, backlog=4096):
        try:
            server = socket.socket(family, kind)
            self.sockets.append(server)
            server.bind(address)
        except OSError as error:
            cannot_run(f"cannot bind {address}: {error}")
        if kind == socket.SOCK_STREAM:
            server.listen(backlog)
        server.setblocking(False)
        return server

    def tcp(self, host="127.0.0.1", port=0, **keywords):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return self.add(family, socket.SOCK_STREAM, (host, port), **keywords).getsockname()[1]

    def udp(self, host="127.0.0.1"):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return self.add(family, socket.SOCK_DGRAM, (host, 0)).getsockname()[1]

    def unix(self, path, kind=socket.SOCK_STREAM, **keywords):
        return self.add(socket.AF_UNIX, kind, str(path), **keywords)

    def assert_unreached(self):
        for server in self.sockets:
            with pytest.raises(BlockingIOError):
                server.accept() if server.type == socket.SOCK_STREAM else server.recv(1)


def _listeners():
    listeners = Listeners()
    yield listeners
    for server in listeners.sockets:
        server.close()


granted = pytest.fixture(_listeners, name="granted")
forbidden = pytest.fixture(_listeners, name="forbidden")
