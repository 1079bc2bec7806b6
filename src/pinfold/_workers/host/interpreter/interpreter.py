"""`Interpreter`: a confined CPython that keeps its variables between runs. `guest/interpreter` is its other half.

This file checks arguments and words results. `session.py` keeps the worker, and `exchange.py` makes one request of it.
"""

import copy
import dataclasses
import os
import subprocess
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from pinfold._errors import Denial, SandBoxError, SandBoxProtocolError
from pinfold._os.launcher.template import Template
from pinfold._policy import Policy
from pinfold._workers.host.deadlines import deadline
from pinfold._workers.host.event_loops import OwnLoop, callers_loop
from pinfold._workers.host.interpreter import instructions
from pinfold._workers.host.interpreter.calls import Calls
from pinfold._workers.host.interpreter.exchange import OnOutput
from pinfold._workers.host.interpreter.family import Family, Snapshot
from pinfold._workers.host.interpreter.result import RunResult
from pinfold._workers.host.interpreter.session import Session
from pinfold._workers.host.interpreter.tools import Toolbox, Tools
from pinfold._workers.host.interpreter.workspace.directory import Workspace
from pinfold._workers.host.interpreter.workspace.files import Files, Path, Watch
from pinfold._workers.host.limits import time_limit, timeout_error
from pinfold._workers.host.scopes import policy_for_new_sandbox
from pinfold._workers.wire.arguments import PolicyLike, check_preload, check_timeout
from pinfold._workers.wire.framing import frame_request
from pinfold._workers.wire.interpreter import Execute, Load, Run, Save

if TYPE_CHECKING:
    from pinfold._workers.host.on_denial import OnDenial

_SECONDS_TO_EXIT = 10.0  # At `close`, where there is no timeout.
_SECONDS_TO_EXIT_AT_RESET = 1.0
_SECONDS_TO_KILL_A_COMMAND = 2.0
_SECONDS_TO_SAVE = 120.0
_SECONDS_TO_INSTALL = 600.0
_COMMAND_OUTPUT = 16 * 2**20  # Bytes kept of each stream of a command, where the policy has no limit-output.
_MOST_COMMAND_OUTPUT = 100 * 2**20  # Both streams must fit into one message.


class CompletedCommand(subprocess.CompletedProcess[bytes]):
    """What `Interpreter.exec` returns."""

    truncated: bool  # stdout or stderr was cut.
    denials: list[Denial]


class Interpreter:
    """Runs source in a confined CPython whose variables last from one run to the next.

    The code may call the functions in `tools` by name, and await those in `async_tools`; they run in the application,
    with data as arguments. `timeout` is the default for each run, in seconds. `workspace` is a directory for the code
    to work in. The modules in `preload` are imported once and survive a `reset`; those of a `template` are imported
    once for all sandboxes. `on_denial(denial)` is asked before a refusal, and grants `denial.suggestion` with True.
    """

    __module__ = "pinfold"

    def __init__(
        self,
        policy: PolicyLike | None = None,
        *,
        tools: Tools | None = None,
        async_tools: Tools | None = None,
        timeout: float | None = None,
        preload: Sequence[str] = (),
        template: Template | None = None,
        workspace: Path | None = None,
        on_denial: "OnDenial | None" = None,
    ) -> None:
        self._policy = policy_for_new_sandbox(policy, "an Interpreter")
        self.tools, self.async_tools = dict(tools or {}), dict(async_tools or {})
        self._timeout = check_timeout(timeout)
        preload = check_preload(preload)
        if template is not None and not isinstance(template, Template):
            raise TypeError(f"template must be a pinfold.Template, not {type(template).__name__}")
        self._toolbox = Toolbox(self._policy, [*preload, *(template.preload if template else ())])
        self._toolbox.describe(self.tools, self.async_tools)
        own_loop = self._own_loop = OwnLoop()
        decide = None
        if on_denial is not None:
            from pinfold._workers.host.on_denial import decider

            decide = decider(on_denial, self._policy, lambda: callers_loop.get() or own_loop())
        directory = None if workspace is None else Workspace.at(workspace)
        self._session = Session(Family(self._policy, preload, template, directory, decide), directory)
        self._branches: weakref.WeakSet[Interpreter] = weakref.WeakSet()  # One set for the whole family.
        self._is_branch = False
        self._remove_workspace: Callable[[], object] = lambda: None

    @property
    def policy(self) -> Policy:
        return self._policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        raise AttributeError(
            "the policy of an Interpreter cannot be changed, as the kernel holds its sandbox to it: make a new "
            "Interpreter with the other policy. save() and load() carry the variables over"
        )

    @property
    def instructions(self) -> str:
        """The policy and the tools, worded for a language model."""
        tools = self._toolbox.describe(self.tools, self.async_tools)
        return instructions.describe(self._policy, self._seconds(None), tools, self.workspace)

    @property
    def workspace(self) -> str | None:
        """Its absolute path, which is the same inside the sandbox. Use `files` to get at what is in it."""
        return self._session.workspace.path if self._session.workspace else None

    @property
    def files(self) -> Files:
        """Reads and writes the workspace safely, at any time."""
        return Files(lambda: self._need_workspace("files"))

    def __enter__(self) -> Self:
        with self._session.turn():
            self._session.ensure_worker()
        return self

    def __exit__(self, *exception: object) -> None:
        if exception and isinstance(exception[1], KeyboardInterrupt):
            self._session.has_state = False  # Nobody wants to wait for the code's threads now.
        self.close()

    def run(
        self,
        code: str,
        inputs: Mapping[str, object] | None = None,
        *,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        list_files: bool = True,
    ) -> RunResult:
        """Run `code`, with `inputs` as variables. Whatever the code does is in the result, and is not raised.

        `on_output(stream, text)` gets what the code writes to "stdout" or "stderr", as it is written. Without
        `list_files`, the workspace is not looked through, and the result's `files` is empty.
        """
        if not isinstance(code, str):
            raise TypeError(f"code must be a str, not {type(code).__name__}")
        if on_output is not None and not callable(on_output):
            raise TypeError("on_output must be a function that takes the stream's name and the text")
        seconds, session = self._seconds(timeout), self._session
        tools, async_tools = dict(self.tools), dict(self.async_tools)
        run = Run(str(code), self._toolbox.describe(tools, async_tools), on_output is not None)
        request = frame_request(run, self._toolbox.pack_inputs(inputs or {}))
        with session.turn():
            watch = Watch(session.workspace) if session.workspace and list_files else None
            result = session.tell_of_loss(session.perform(request, self._calls(tools, async_tools), seconds, on_output))
            if watch and ((files := watch.changed()) or not watch.is_complete):
                return dataclasses.replace(result, files=files, truncated=result.truncated or not watch.is_complete)
            return result

    def exec(
        self,
        command: Sequence[Path],
        *,
        stdin: bytes | str = b"",
        timeout: float | None = None,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        concurrent: bool = False,
    ) -> CompletedCommand:
        """Run a program in the sandbox, in the workspace or in `cwd` below it. `env` adds environment variables.

        As with `subprocess.run`, a program that cannot be started raises, and so does a timeout. A `concurrent` command
        does not wait for runs and other commands, and does not see what the code has done to `os.environ`.
        """
        if isinstance(command, str | bytes) or not command:
            raise TypeError('command must be a list of words, such as ["sort", "a.txt"] or ["sh", "-c", "ls | sort"]')
        arguments, seconds = [os.fsdecode(word) for word in command], self._seconds(timeout)
        limit = self._policy.limit("limit-output")
        request = Execute(
            arguments,
            stdin.encode() if isinstance(stdin, str) else bytes(memoryview(stdin)),
            os.path.join(self.workspace or "", cwd or "") or None,
            {os.fsdecode(name): os.fsdecode(value) for name, value in (env or {}).items()},
            seconds,
            _COMMAND_OUTPUT if limit is None else min(int(limit), _MOST_COMMAND_OUTPUT),
        )
        with self._session.spare() if concurrent else self._session.turn() as spare:
            result = self._perform(request, {}, seconds and seconds + _SECONDS_TO_KILL_A_COMMAND, spare)
        match result.value:
            case (None, bytes(stdout), bytes(stderr), bool()):
                error = timeout_error(self._policy, seconds)
                vars(error).update(stdout=stdout, stderr=stderr)
                raise error
            case (int(status), bytes(stdout), bytes(stderr), bool(is_cut)):
                done = CompletedCommand(arguments, status, stdout, stderr)
                done.truncated, done.denials = is_cut, result.denials
                return done
        raise SandBoxProtocolError("the sandbox sent an invalid result")

    def install(self, *requirements: str, timeout: float | None = None) -> list[str]:
        """Add packages, from wheels, for this workspace alone. Returns what was added, as "name==version"."""
        from pinfold._workers.host.interpreter.workspace import packages

        workspace, checked = self._need_workspace("install"), packages.check_requirements(requirements)
        with self._session.turn():
            self._session.ensure_worker()
            added = packages.install(checked, workspace, deadline(check_timeout(timeout) or _SECONDS_TO_INSTALL))
            self._session.enter(self._session.ensure_worker())
        return added

    def snapshot(self) -> Snapshot:
        """Keep the variables and the workspace's files as they are now. A run that must be killed goes back to it."""
        with self._session.turn():
            return self._session.snapshot()

    def restore(self, snapshot: Snapshot) -> None:
        """Go back to a snapshot of this interpreter, or of a branch that shares its sandbox."""
        if not isinstance(snapshot, Snapshot):
            raise TypeError(f"restore takes what snapshot() returned, not {type(snapshot).__name__}")
        if snapshot._family is not self._session.family:
            raise ValueError("the snapshot is of another Interpreter: save() and load() carry variables between them")
        with self._session.turn():
            self._session.restore(snapshot)

    def fork(self) -> Self:
        """Another interpreter in the same sandbox, with a copy of the variables and of the workspace."""
        with self._session.turn():
            snapshot = self._session.freeze()
        family, branch = self._session.family, copy.copy(self)
        workspace = self._session.workspace and family.new_workspace()
        branch.tools, branch.async_tools = dict(self.tools), dict(self.async_tools)
        branch._session, branch._is_branch = Session(family, workspace), True
        if workspace:
            branch._remove_workspace = weakref.finalize(branch, family.remove_workspace, workspace)
        self._branches.add(branch)
        try:
            branch.restore(snapshot)
        except BaseException:
            branch.close()
            raise
        snapshot._files = None  # The branch keeps the snapshot only to fall back on, and that leaves files alone.
        return branch

    def save(self, path: Path, *, timeout: float | None = None) -> list[str]:
        """Write the variables to a file, for `load`. Returns the names of those that could not be kept."""
        from pinfold._workers.host.interpreter import saved_state

        seconds = time_limit(self._policy, check_timeout(timeout) or _SECONDS_TO_SAVE)
        with self._session.turn():
            self._session.ensure_state()
            with saved_state.writing(path, self._session.family.hostile_directories) as write:
                lost = self._perform(Save(), {"write": write}, seconds).value
                if type(lost) is not list or not all(isinstance(name, str) for name in lost):
                    raise SandBoxProtocolError("the sandbox sent an invalid result")
        return lost

    def load(self, path: Path, *, timeout: float | None = None) -> None:
        """Set the variables that `save` wrote. Others stay. If it fails, none has changed."""
        from pinfold._workers.host.interpreter import saved_state

        seconds = time_limit(self._policy, check_timeout(timeout) or _SECONDS_TO_SAVE)
        with self._session.turn(), saved_state.reading(path, self._session.family.hostile_directories) as read:
            try:
                self._perform(Load(), {"read": read}, seconds)
            except SandBoxError:
                raise
            except Exception as error:
                raise SandBoxError(f"cannot load {os.fspath(path)!r}: {type(error).__name__}: {error}") from error

    def reset(self) -> None:
        """Forget all variables, and remove the processes and temporary files that the code made."""
        with self._session.turn():
            self._session.reset(_SECONDS_TO_EXIT_AT_RESET)

    def close(self) -> None:
        """End the code as a script ends, and then the sandbox. A run in another thread gets a SandBoxCrashError.

        Closing a branch ends only that branch, and removes its workspace.
        """
        seconds = self._seconds(None) or _SECONDS_TO_EXIT
        try:
            if not self._is_branch:
                self._session.family.give_up_question()
            for branch in () if self._is_branch else list(self._branches):
                branch.close()
            if not self._session.close(seconds):
                message = f"pinfold: the code's threads or exit handlers were killed after {seconds:g} s"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        finally:
            self._remove_workspace()
            if not self._is_branch:
                self._session.family.close()
                self._own_loop.close()

    def _seconds(self, timeout: float | None) -> float | None:
        return time_limit(self._policy, check_timeout(timeout) or self._timeout)

    def _need_workspace(self, what: str) -> Workspace:
        if self._session.workspace is None:
            raise SandBoxError(f"`{what}` needs a workspace: make the Interpreter with workspace=DIRECTORY")
        return self._session.workspace

    def _calls(self, tools: Tools, async_tools: Tools) -> Calls:
        loop = callers_loop.get()
        find_loop: Callable[[], Any] = self._own_loop if loop is None else lambda: loop
        return Calls(self._toolbox, tools, async_tools, find_loop)

    def _perform(
        self, request: tuple[Any, ...], callbacks: Tools, seconds: float | None, spare: Session | None = None
    ) -> RunResult:
        """A request other than a run. Its error is raised."""
        result = (spare or self._session).perform(frame_request(request), self._calls(callbacks, {}), seconds)
        if result.error is not None:
            raise result.error
        return result
