"""A sandbox client for the OpenAI Agents SDK.

The SDK builds listing, moving, patching and the manifest on a session's commands, reads and writes. All three happen in
the sandbox, and so do the packing and unpacking of snapshots. A stored state never chooses the policy or the workspace.
"""

import io
import os
import stat
import tempfile
import uuid
from pathlib import Path
from typing import Any, Literal

from pinfold import Policy, SandBoxError, SandBoxTimeoutError, Template
from pinfold._workers.host.interpreter.workspace.files import MAX_READ
from pinfold._workers.wire.arguments import PolicyLike
from pinfold.integrations._backends import inside
from pinfold.integrations._backends.sandbox import Sandbox, not_started, policy_or_agent_preset
from pinfold.integrations._extras import needs_extra

with needs_extra("openai-agents"):
    from agents.sandbox import Manifest, errors
    from agents.sandbox.session import (
        BaseSandboxClient,
        BaseSandboxSession,
        Dependencies,
        Instrumentation,
        SandboxSession,
        SandboxSessionState,
    )
    from agents.sandbox.session.workspace_payloads import coerce_write_payload
    from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
    from agents.sandbox.types import ExecResult, User

__all__ = ["PinfoldSandboxClient"]

_MAX_SNAPSHOT = 2**30
_PREFIX = "pinfold-session-"


class _State(SandboxSessionState):
    type: Literal["pinfold"] = "pinfold"


class _Session(BaseSandboxSession):
    def __init__(self, state: _State, policy: Policy, template: Template | None, *, is_preserved: bool) -> None:
        self.state = state
        self._policy = policy
        self._template = template
        self._sandbox: Sandbox | None = None
        self._is_running = False
        self._set_start_state_preserved(is_preserved)

    def _open(self) -> Sandbox:
        if self._sandbox is None:
            self._sandbox = Sandbox(self._policy, self.state.manifest.root, self._template)
        return self._sandbox

    async def _ensure_backend_started(self) -> None:
        if self._sandbox and self._sandbox.is_closed:
            self._sandbox = None
        await self._open().start()

    async def _after_start(self) -> None:
        self._is_running = True
        self._set_start_state_preserved(True)

    async def _after_start_failed(self) -> None:
        await self._shutdown_backend()

    async def _shutdown_backend(self) -> None:
        self._is_running = False
        if self._sandbox:
            await self._sandbox.close()

    async def running(self) -> bool:
        return self._is_running

    async def _validate_manifest_application(self, **options: Any) -> None:
        _check_manifest(options.get("manifest") or self.state.manifest)
        await super()._validate_manifest_application(**options)

    def _prepare_exec_command(
        self, *command: str | Path, shell: bool | list[str], user: str | User | None
    ) -> list[str]:
        _check_user(user)
        return super()._prepare_exec_command(*command, shell=shell, user=None)

    async def _exec_internal(self, *command: str | Path, timeout: float | None = None) -> ExecResult:
        environment = await self.state.manifest.environment.resolve()
        try:
            if timeout is not None and timeout <= 0:  # A model may ask for that.
                raise SandBoxTimeoutError("there was no time for the command")
            done = await self._open().execute(command, timeout=timeout, env=environment)
        except SandBoxTimeoutError as error:
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout, cause=error) from error
        except OSError as error:
            done = not_started(error)
        except SandBoxError as error:
            raise errors.ExecTransportError(command=command, cause=error, message=str(error)) from error
        except ValueError as error:  # A null byte or a lone surrogate from the model. Raising it would end the run.
            done = not_started(error)
        remark = b"\npinfold: the output was cut at limit-output\n" if done.is_cut else b""
        return ExecResult(stdout=done.stdout, stderr=done.stderr + remark, exit_code=done.status)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        _check_user(user)
        return io.BytesIO(await self._read(path, MAX_READ, is_prefix_enough=False))

    async def _read_bounded(self, path: Path, *, max_bytes: int) -> bytes:
        return await self._read(path, max_bytes, is_prefix_enough=True)

    async def _read(self, path: Path, max_bytes: int, *, is_prefix_enough: bool) -> bytes:
        try:
            return await self._open().read(str(self.normalize_path(path)), max_bytes, is_prefix_enough=is_prefix_enough)
        except FileNotFoundError as error:
            raise errors.WorkspaceReadNotFoundError(path=path, context=_why(error), cause=error) from error
        except (OSError, SandBoxError) as error:
            raise errors.WorkspaceArchiveReadError(path=path, context=_why(error), cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        _check_user(user)
        await self._upload(data, inside.write, self.normalize_path(path, for_write=True))

    async def persist_workspace(self) -> io.IOBase:
        sandbox, archive = self._open(), tempfile.SpooledTemporaryFile(inside.PIECE)
        left_out = [path.as_posix() for path in self._persist_workspace_skip_relpaths()]
        try:
            await sandbox.download(archive, _MAX_SNAPSHOT, inside.pack, sandbox.workspace, left_out)
        except (OSError, SandBoxError) as error:
            archive.close()
            root = Path(sandbox.workspace)
            raise errors.WorkspaceArchiveReadError(path=root, context=_why(error), cause=error) from error
        archive.seek(0)
        return archive

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        await self._upload(data, inside.unpack, Path(self._open().workspace))

    async def _upload(self, data: io.IOBase, operation: Any, path: Path) -> None:
        if isinstance(data, io.TextIOBase):
            raise errors.WorkspaceWriteTypeError(path=path, actual_type="str")
        try:
            await self._open().upload(coerce_write_payload(path=path, data=data).stream, operation, str(path))
        except (OSError, SandBoxError) as error:
            raise errors.WorkspaceArchiveWriteError(path=path, context=_why(error), cause=error) from error

    def _should_compute_snapshot_fingerprint_on_persist(self) -> bool:
        return False

    async def _can_reuse_restorable_snapshot_workspace(self) -> bool:
        """A directory that has survived is at least as new as its snapshot, so it is never cleared."""
        return self._can_reuse_preserved_workspace_on_resume()

    async def _clear_workspace_root_on_resume(self) -> None:
        """The SDK calls this before it restores a snapshot."""
        if _is_directory_of(self.state):
            await super()._clear_workspace_root_on_resume()
        elif os.listdir(root := self.state.manifest.root):
            raise ValueError(f"restoring the snapshot would delete the files in {root!r}: give an empty workspace")


class PinfoldSandboxClient(BaseSandboxClient[None]):
    """Each session is a sandbox under `policy`.

    It works in a temporary directory that `delete` removes, or else in `workspace`, which is left as it is.
    """

    backend_id = "pinfold"
    supports_default_options = True

    def __init__(
        self,
        policy: PolicyLike | None = None,
        *,
        workspace: str | os.PathLike[str] | None = None,
        template: Template | None = None,
        instrumentation: Instrumentation | None = None,
        dependencies: Dependencies | None = None,
    ) -> None:
        self._policy = policy_or_agent_preset(policy)
        self._workspace = None if workspace is None else os.path.realpath(workspace)
        self._template = template
        self._instrumentation = instrumentation
        self._dependencies = dependencies

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: None = None,
    ) -> SandboxSession:
        manifest = manifest or Manifest()
        if options is not None:
            raise TypeError("PinfoldSandboxClient takes no options: give the client a policy")
        if manifest.root != Manifest().root and os.path.realpath(manifest.root) != self._workspace:
            raise ValueError(
                f"a Pinfold sandbox sees the host's paths, so it cannot have the root {manifest.root!r}: leave it out, "
                "and use PinfoldSandboxClient(workspace=...) if you mean that directory of the host"
            )
        _check_manifest(manifest)
        number = uuid.uuid4()
        state = _State(session_id=number, manifest=manifest, snapshot=resolve_snapshot(snapshot, str(number)))
        return self._session(state, self._workspace or _new_directory(state), is_preserved=False)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        if not isinstance(state, _State):
            raise TypeError(f"PinfoldSandboxClient cannot resume a session of the type {state.type!r}")
        state.assert_path_grants_rebound()
        _check_manifest(state.manifest)
        root = state.manifest.root
        if (root == self._workspace and os.path.isdir(root)) or (not self._workspace and _is_directory_of(state)):
            return self._session(state, root, is_preserved=True)
        if self._workspace and root != self._workspace:  # Restoring the snapshot would first clear it.
            raise ValueError(f"the session worked in {root!r}, and this client's workspace is {self._workspace!r}")
        state = state.model_copy(update={"workspace_root_ready": False})
        return self._session(state, self._workspace or _new_directory(state), is_preserved=False)

    async def delete(self, session: SandboxSession) -> SandboxSession:
        if not isinstance(inner := session._inner, _Session):
            raise TypeError("PinfoldSandboxClient can delete only a session of its own kind")
        await inner._shutdown_backend()
        if inner.state.manifest.root != self._workspace and _is_directory_of(inner.state):
            await inner._open().destroy()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, _State)

    def _session(self, state: _State, root: str, *, is_preserved: bool) -> SandboxSession:
        state.manifest = state.manifest.model_copy(update={"root": root})
        inner = _Session(state, self._policy, self._template, is_preserved=is_preserved)
        return self._wrap_session(inner, instrumentation=self._instrumentation)


def _new_directory(state: SandboxSessionState) -> str:
    return os.path.realpath(tempfile.mkdtemp(prefix=f"{_PREFIX}{state.session_id.hex}-"))


def _is_directory_of(state: SandboxSessionState) -> bool:
    """Whether the root is what `_new_directory` made for this session."""
    parent, name = os.path.split(state.manifest.root)
    if parent != os.path.realpath(tempfile.gettempdir()) or not name.startswith(f"{_PREFIX}{state.session_id.hex}-"):
        return False
    try:
        status = os.lstat(state.manifest.root)
    except FileNotFoundError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()


def _check_manifest(manifest: Manifest) -> None:
    if manifest.users or manifest.groups:
        raise ValueError("a Pinfold sandbox has one user, so the manifest cannot have users or groups")
    if manifest.mount_targets() or any(grant.host_path for grant in manifest.extra_path_grants):
        raise ValueError("a Pinfold sandbox cannot mount: mount on the host, and expose that path in the policy")


def _check_user(user: str | User | None) -> None:
    if user is not None:
        raise ValueError(f"a Pinfold sandbox has one user, and cannot be {getattr(user, 'name', user)!r}")


def _why(error: Exception) -> dict[str, object]:
    return {"reason": str(error)}
