"""What an interpreter shares with its snapshots and branches: one sandbox, and a directory for the branches' files."""

import contextlib
import functools
import os
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pinfold._errors import SandBoxError
from pinfold._facts.file_grants import file_rules
from pinfold._os.launcher.template import Template
from pinfold._policy import Policy, Rule, with_rules
from pinfold._policy.decisions.files import FileRules
from pinfold._workers.host.interpreter.workspace import copies, directory
from pinfold._workers.host.interpreter.workspace.directory import Workspace
from pinfold._workers.host.shipping.outline import is_installed
from pinfold._workers.host.worker import Worker
from pinfold._workers.host.worker_sandbox import ForkServer, ForkServerLost, WorkerSandbox

if TYPE_CHECKING:
    from pinfold._workers.host.questions import Decide

_SERVICE = "pinfold._workers.guest.interpreter.service"


class Family:
    def __init__(
        self,
        policy: Policy,
        preload: Sequence[str],
        template: Template | None,
        workspace: Workspace | None,
        decide: "Decide | None",
    ) -> None:
        self._policy = policy
        self._preload = preload
        self._template = template
        self._workspace = workspace
        self._decide = decide  # For `on_denial`.
        self._lock = threading.Lock()
        self._sandbox: WorkerSandbox | None = None
        self._branches: Workspace | None = None
        self._remove_branches: weakref.finalize[..., Family] | None = None
        self._is_closed = False
        if workspace and any((os.path.realpath(entry) + "/").startswith(workspace.path + "/") for entry in sys.path):
            message = (
                f"pinfold: the application imports from {workspace.path}, which the code can write as its workspace"
            )
            warnings.warn(f"{message}. Use a directory of its own", RuntimeWarning, stacklevel=3)

    def start_worker(self) -> Worker:
        with self._lock:
            if self._is_closed:
                raise SandBoxError("this Interpreter is closed")
            if self._sandbox:
                with contextlib.suppress(ForkServerLost):
                    return Worker(self._sandbox)
            path = [entry for entry in sys.path if _is_of_python(f"{entry}/")] if self._workspace else None
            self._sandbox = WorkerSandbox(
                self._full_policy(),
                _SERVICE,
                preload=self._preload,
                template=self._template,
                path=path,
                decide=self._decide,
            )
            return Worker(self._sandbox)

    def _full_policy(self) -> Policy:
        if self._workspace is None:
            return self._policy
        if self._branches is None:  # A sandbox cannot be given a directory later.
            self._branches = Workspace.at(tempfile.mkdtemp(prefix="pinfold-branches-"))
            self._remove_branches = weakref.finalize(self, _remove, self._branches, os.getpid())
        paths = self._workspace.path, self._branches.path
        added = [Rule(("expose-rw", path, "workspace=", "the Interpreter", "", None)) for path in paths]
        return with_rules(self._policy, [*self._policy.rules, *added])

    @property
    def hostile_directories(self) -> list[Workspace]:
        """Every member can write to every workspace of the family."""
        return [each for each in (self._workspace, self._branches) if each]

    def new_workspace(self) -> Workspace:
        assert self._branches
        name = os.urandom(8).hex()
        with self._branches.opened(unlock=True) as parent:
            os.mkdir(name, 0o700, dir_fd=parent)
            with directory.open_directory(parent, name) as descriptor:
                return Workspace(f"{self._branches.path}/{name}", descriptor)

    def remove_workspace(self, workspace: Workspace) -> None:
        """What cannot be removed now goes when the family closes."""
        if self._branches:
            with contextlib.suppress(OSError, SandBoxError), self._branches.opened(unlock=True) as parent:
                directory.remove(parent, os.path.basename(workspace.path))

    @functools.cached_property
    def _file_rules(self) -> FileRules:
        return file_rules(self._full_policy())

    def off_limits(self, workspace: Workspace, source: Workspace) -> copies.IsOffLimits:
        """Under another path, a file that the policy hides could be read, and one that it protects could be changed."""
        if workspace is self._workspace and source is not workspace:
            return lambda path, is_link: (
                self._file_rules.deny_write(f"{workspace.path}/{path}")
                or (is_link and self._file_rules.deny_redirect(f"{workspace.path}/{path}"))
            )
        if self._policy.rules_for("ignore"):
            return lambda path, _: self._file_rules.is_hidden(f"{workspace.path}/{path}")
        return copies.nothing_is_off_limits

    def give_up_question(self) -> None:
        """The sandbox stands still during one, so none of its workers could be ended."""
        if self._sandbox and self._sandbox.questions and self._sandbox.is_ours:
            self._sandbox.questions.give_up()

    def close(self) -> None:
        self._is_closed = True
        if self._sandbox:
            self._sandbox.close()
        with self._lock:
            if self._sandbox:  # Another thread may just have started a new one.
                self._sandbox.close()
        if self._remove_branches:
            self._remove_branches()

    def leave_to_the_parent(self) -> None:
        """In a forked copy of the application."""
        self._lock, self._sandbox, self._branches = threading.Lock(), None, None


def _is_of_python(entry: str) -> bool:
    """Whether an entry of `sys.path` holds none of the application's own modules."""
    return is_installed(entry) or entry.endswith("/lib-dynload/")


def _remove(workspace: Workspace, owner: int) -> None:
    if os.getpid() == owner:
        above, name = os.path.split(workspace.path)
        with contextlib.suppress(FileNotFoundError), directory.open_directory(None, above) as parent:
            directory.remove(parent, name)


class Snapshot:
    """The variables and files of an `Interpreter` at one moment, for `restore`. Dropping it frees them."""

    def __init__(self, family: Family, sandbox: WorkerSandbox, server: ForkServer, source: Workspace | None) -> None:
        self._family = family
        self._sandbox = sandbox
        self._server = server  # The frozen process. It exits when nothing refers to its channel any more.
        self._source = source
        self._files: copies.Directory | None = None
        sandbox.in_use.add(token := object())
        weakref.finalize(self, sandbox.in_use.discard, token)

    def __repr__(self) -> str:
        return f"<pinfold snapshot at {id(self):#x}>"

    def __reduce__(self) -> str:
        raise TypeError("a snapshot is a process, and cannot be pickled: use Interpreter.save")
