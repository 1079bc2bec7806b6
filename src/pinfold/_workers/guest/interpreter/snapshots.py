"""A snapshot is a fork of the worker that runs no more code. It only forks workers, each of which goes on from there.

A fork copies memory, but shares what the kernel holds. So each new worker opens the code's files again, at the places
where they were, and in its own workspace. A fork also lacks all threads but one, which some libraries must be told.
"""

import contextlib
import fcntl
import os
import stat
import sys
import warnings
from typing import Any, NamedTuple

from pinfold._errors import SandBoxError
from pinfold._workers.guest.fork_server import ForkServer
from pinfold._workers.guest.interpreter.notebook import Notebook
from pinfold._workers.guest.link import Pickled
from pinfold._workers.guest.worker import Worker
from pinfold._workers.wire.framing import Parts
from pinfold._workers.wire.interpreter import Freeze
from pinfold._workers.wire.protocol import CHANNEL, REPLY

_OMP_PAUSE_SOFT = 1
_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK


class _OpenFile(NamedTuple):
    descriptor: int
    path: str
    flags: int
    offset: int


class Snapshots:
    def __init__(self, worker: Worker, notebook: Notebook) -> None:
        self._worker = worker
        self._notebook = notebook
        self._children: list[int] = []

    def freeze(self, request: Freeze, _: Pickled) -> Parts:
        """Returns in this worker, and once more in each that is forked from the snapshot."""
        (channel,) = self._worker.link.descriptors
        self._children = [child for child in self._children if not _reap(child)]
        try:
            _stop_openmp_threads()
            loses_polars = "polars" in sys.modules and any(name.startswith("polars") for name in _thread_names())
            files, directory, generators = self._open_files(), _working_directory(), _random_states()
            with self._notebook.tools.talking, warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # About threads, which the manual explains.
                child = os.fork()
        except BaseException:
            os.close(channel)
            raise
        if child:
            os.close(channel)
            self._children.append(child)
            return self._notebook.attempt(lambda: loses_polars)
        self._serve_forks(channel)
        if loses_polars:
            _make_polars_fail()
        workspace: str | None = self._worker.link.receive()[0].workspace
        return self._notebook.attempt(lambda: self._resume(workspace, files, directory, generators))

    def _serve_forks(self, channel: int) -> None:
        """Returns only in a new worker."""
        is_worker = False
        try:
            os.setsid()  # It must outlive the worker's process group.
            os.dup2(channel, CHANNEL, False)
            os.close(channel)
            self._notebook.streams.close_spares()
            server = ForkServer(self._worker.link)
            os.write(CHANNEL, REPLY.pack(0))
            is_worker = server.serve()
        finally:
            if not is_worker:
                os._exit(0)
        self._children = []
        self._worker.adopt_process()
        self._notebook.streams.adopt_descriptors()

    def _resume(self, workspace: str | None, files: list[_OpenFile], directory: str, generators: list[Any]) -> None:
        earlier = self._notebook.workspace

        def moved(path: str) -> str:
            is_inside = earlier and workspace and (path + "/").startswith(earlier + "/")
            return f"{workspace}{path[len(earlier or '') :]}" if is_inside else path

        self._notebook.enter(workspace)
        with contextlib.suppress(OSError):
            os.chdir(moved(directory))
        for file in files:
            _reopen(file, moved(file.path))
        for set_state, state in generators:
            set_state(state)
        self._notebook.cells.renew_loop()
        if loky := sys.modules.get("joblib.externals.loky.reusable_executor"):
            vars(loky)["_executor"] = None  # Its processes belong to another worker. joblib starts new ones.

    def _open_files(self) -> list[_OpenFile]:
        files = []
        for name in os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd"):
            with contextlib.suppress(OSError):
                if (descriptor := int(name)) > CHANNEL and stat.S_ISREG(os.fstat(descriptor).st_mode):
                    flags, offset = fcntl.fcntl(descriptor, fcntl.F_GETFL), os.lseek(descriptor, 0, os.SEEK_CUR)
                    files.append(_OpenFile(descriptor, _path_of(descriptor), flags, offset))
        return files


def _path_of(descriptor: int) -> str:
    """Empty if the file has no name."""
    if not os.fstat(descriptor).st_nlink:
        return ""
    if sys.platform == "linux":
        return os.readlink(f"/proc/self/fd/{descriptor}")
    return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))


def _reopen(file: _OpenFile, path: str) -> None:
    with contextlib.suppress(OSError):
        if path:
            new = os.open(path, file.flags & _KEPT_FLAGS)
            os.dup2(new, file.descriptor, os.get_inheritable(file.descriptor))
            os.close(new)
    os.lseek(file.descriptor, file.offset, os.SEEK_SET)


def _working_directory() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""


def _random_states() -> list[Any]:
    """A fork reseeds these generators. But code that has seeded one expects its sequence to go on."""
    states = []
    for name, get, set_ in (("random", "getstate", "setstate"), ("numpy.random", "get_state", "set_state")):
        if hasattr(module := sys.modules.get(name), get):
            states.append((getattr(module, set_), getattr(module, get)()))
    return states


def _thread_names() -> list[str]:
    names = []
    with contextlib.suppress(OSError):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as file:
                names.append(file.read())
    return names


def _stop_openmp_threads() -> None:
    """GNU OpenMP would wait for ever for threads that a fork lacks. Once stopped, it starts new ones when needed."""
    if sys.platform != "linux" or os.stat("/proc/self/task").st_nlink <= 3:  # Two links, and one for each thread.
        return
    import ctypes

    with open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = {line.split(None, 5)[-1].rstrip("\n") for line in maps if "/libgomp" in line}
    for path in paths:
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(path, os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _make_polars_fail() -> None:
    """It would hang until the timeout. Most of its work goes through these functions."""

    def fail(*args: object, **kwargs: object) -> None:
        raise SandBoxError(
            "polars cannot work after a snapshot has been restored or forked, since its threads are gone. "
            "Use pandas or DuckDB, or have the interpreter reset"
        )

    polars: Any = sys.modules["polars"]
    polars.DataFrame.lazy = polars.LazyFrame.collect = polars.collect_all = fail
    polars.read_csv = polars.read_json = polars.read_ipc = polars.read_parquet = fail


def _reap(child: int) -> bool:
    try:
        return os.waitpid(child, os.WNOHANG)[0] == child
    except ChildProcessError:
        return True
