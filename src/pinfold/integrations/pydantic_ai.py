"""Workspaces for pydantic-ai, whose commands and file operations run in a sandbox."""

import collections
import contextlib
import os
import posixpath
import re
import uuid
import weakref
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Self

from pinfold import SandBoxError, SandBoxTimeoutError, Template
from pinfold._workers.wire.arguments import PolicyLike
from pinfold.integrations._backends import inside
from pinfold.integrations._backends.sandbox import Sandbox, not_started, policy_or_agent_preset, text
from pinfold.integrations._extras import needs_extra

with needs_extra("pydantic-ai"):
    from pydantic_ai import RunContext
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.workspaces import (
        CommandResult,
        FileEntry,
        WorkspaceError,
        WorkspaceOutputLimitError,
        WorkspaceRef,
        WorkspaceTimeoutError,
        WorkspaceUnavailableError,
    )

__all__ = ["PinfoldBackend", "PinfoldWorkspaces"]

_PROVIDER = "pinfold"


class PinfoldBackend:
    """A `WorkspaceBackend` with commands and files. `workspace` is its directory, which is made at the first use."""

    def __init__(
        self, policy: PolicyLike | None = None, *, workspace: str | os.PathLike[str], template: Template | None = None
    ) -> None:
        self._policy = policy_or_agent_preset(policy)
        self._directory = os.path.abspath(workspace)
        self._template = template
        self._ref: WorkspaceRef | None = None
        self._sandbox: Sandbox | None = None
        self._operations = 0  # Those under way.

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._ref

    async def working_dir(self) -> str:
        async with self._using() as sandbox:
            return sandbox.workspace

    async def run(
        self,
        command: str | Sequence[str],
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("give a command as a string with shell=True, or as a list of words without it")
        words = ["sh", "-c", command] if isinstance(command, str) else command
        async with self._using() as sandbox:
            try:
                done = await sandbox.execute(words, env=env, timeout=timeout)
            except SandBoxTimeoutError as error:
                stdout, stderr = (text(getattr(error, stream, b"")) for stream in ("stdout", "stderr"))
                raise WorkspaceTimeoutError(str(error), stdout=stdout, stderr=stderr) from error
            except OSError as error:
                done = not_started(error)
        self._check_directory()
        if done.is_cut:
            limit = int(self._policy.limit("limit-output") or max(len(done.stdout), len(done.stderr)))
            message = f"the command wrote more than {limit:,} bytes: send its output to a file, or raise limit-output"
            raise WorkspaceOutputLimitError(message, limit=limit, stdout=text(done.stdout), stderr=text(done.stderr))
        return CommandResult(exit_code=done.status, stdout=text(done.stdout), stderr=text(done.stderr))

    async def read_bytes(self, path: str) -> bytes:
        async with self._using() as sandbox:
            return await sandbox.read(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        async with self._using() as sandbox:
            await sandbox.write(path, data)

    async def stat(self, path: str) -> FileEntry:
        async with self._using() as sandbox:
            is_dir, size = await sandbox.call(tuple[bool, int | None], inside.describe, path)
        return FileEntry(name=posixpath.basename(posixpath.normpath(path)), path=path, is_dir=is_dir, size=size)

    async def list_dir(self, path: str) -> list[FileEntry]:
        async with self._using() as sandbox:
            entries = await sandbox.call(list[tuple[str, bool, int | None]], inside.list_directory, path)
        return [
            FileEntry(name=name, path=posixpath.join(path, name), is_dir=is_dir, size=size)
            for name, is_dir, size in entries
        ]

    async def make_dir(self, path: str) -> None:
        async with self._using() as sandbox:
            await sandbox.do(inside.make_directory, path)

    async def remove(self, path: str) -> None:
        async with self._using() as sandbox:
            await sandbox.do(inside.remove, path, sandbox.workspace)

    async def exists(self, path: str) -> bool:
        async with self._using() as sandbox:
            return await sandbox.call(bool, inside.exists, path)

    async def realpath(self, path: str) -> str:
        async with self._using() as sandbox:
            return await sandbox.call(str, inside.real_path, path)

    async def stop(self) -> None:
        """End the sandbox and all of its processes. The files stay, and the next operation starts a new one."""
        sandbox, self._sandbox = self._sandbox, None
        if sandbox:
            await sandbox.close()

    async def destroy(self) -> None:
        """End the sandbox, and remove the directory with all that is in it."""
        with contextlib.suppress(WorkspaceUnavailableError):
            await self._open().destroy()
        await self.stop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.stop()

    def _check_directory(self) -> None:
        if self._ref and not os.path.isdir(self._directory):
            raise WorkspaceUnavailableError(f"the workspace {self._directory!r} no longer exists")

    def _open(self) -> Sandbox:
        """It awaits nothing, so first operations that run side by side get the same sandbox."""
        self._check_directory()
        if self._sandbox is None:
            self._sandbox = Sandbox(self._policy, self._directory, self._template)
            self._ref = self._ref or WorkspaceRef(provider=_PROVIDER, id=self._directory)
        return self._sandbox

    @contextlib.asynccontextmanager
    async def _using(self) -> AsyncIterator[Sandbox]:
        sandbox = None
        self._operations += 1
        try:
            yield (sandbox := self._open())
        except SandBoxError as error:
            if sandbox and sandbox.is_closed:
                raise WorkspaceUnavailableError("the workspace's sandbox has been stopped") from error
            self._check_directory()
            if isinstance(error, OSError):  # A refusal, or a timeout.
                raise
            raise WorkspaceError(str(error)) from error
        finally:
            self._operations -= 1


class PinfoldWorkspaces(AbstractCapability[Any]):
    """A capability that gives each conversation a sandbox, and a workspace of its own in `directory`.

    When more than `max_sandboxes` are running, the idle ones that were used longest ago are stopped.
    """

    def __init__(
        self,
        policy: PolicyLike | None = None,
        *,
        directory: str | os.PathLike[str],
        template: Template | None = None,
        max_sandboxes: int = 32,
    ) -> None:
        if type(max_sandboxes) is not int or max_sandboxes < 1:
            raise ValueError(f"max_sandboxes must be a whole number of at least 1, not {max_sandboxes!r}")
        self._policy = policy_or_agent_preset(policy)
        self._directory = os.path.abspath(directory)
        self._template = template
        self._max_sandboxes = max_sandboxes
        self._backends: weakref.WeakValueDictionary[str, PinfoldBackend] = weakref.WeakValueDictionary()
        self._running: collections.OrderedDict[PinfoldBackend, None] = collections.OrderedDict()  # By last use.

    @classmethod
    def get_serialization_name(cls) -> None:
        """An agent's specification file must not choose the policy."""

    def get_workspace(self, ctx: RunContext[Any], *, ref: WorkspaceRef | None) -> PinfoldBackend | None:
        return self.backend(ref) if ref is None or self._is_ours(ref) else None

    def backend(self, ref: WorkspaceRef | None = None) -> PinfoldBackend:
        """That of an earlier conversation, or a new one."""
        if ref and not self._is_ours(ref):
            raise ValueError(f"{ref!r} names no workspace in {self._directory!r}")
        path = ref.id if ref else os.path.join(self._directory, uuid.uuid4().hex)
        if (backend := self._backends.get(path)) is None:
            backend = self._backends[path] = _Member(self, path, ref)
        return backend

    async def stop(self) -> None:
        """End all sandboxes. The files stay."""
        while self._running:
            await self._running.popitem()[0].stop()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.stop()

    def _is_ours(self, ref: WorkspaceRef) -> bool:
        """A reference comes from the message history, which a client may have written."""
        pattern = re.escape(os.path.join(self._directory, "")) + "[0-9a-f]{32}"
        return ref.provider == _PROVIDER and re.fullmatch(pattern, ref.id) is not None

    async def _make_room(self, used: PinfoldBackend) -> None:
        self._running[used] = None
        self._running.move_to_end(used)
        while len(self._running) > self._max_sandboxes:
            if (idle := next((backend for backend in self._running if not backend._operations), None)) is None:
                break
            await idle.stop()


class _Member(PinfoldBackend):
    def __init__(self, owner: PinfoldWorkspaces, path: str, ref: WorkspaceRef | None) -> None:
        super().__init__(owner._policy, workspace=path, template=owner._template)
        self._owner, self._ref = owner, ref

    def _check_directory(self) -> None:
        super()._check_directory()
        if os.path.islink(self._directory):  # Code that may write beside its workspace can have put it there.
            raise WorkspaceUnavailableError(f"the workspace {self._directory!r} has been replaced by a link")

    async def stop(self) -> None:
        self._owner._running.pop(self, None)
        await super().stop()

    @contextlib.asynccontextmanager
    async def _using(self) -> AsyncIterator[Sandbox]:
        async with super()._using() as sandbox:
            await self._owner._make_room(self)
            yield sandbox
