"""The application's side of a backend."""

import asyncio
import contextlib
import errno
import io
import itertools
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from pinfold import AsyncInterpreter, Policy, SandBoxCrashError, SandBoxError, SandBoxProtocolError, Template
from pinfold._facts.system_paths import PROGRAM_DIRECTORIES, PROGRAM_HELPERS
from pinfold._policy import Rule, with_rules
from pinfold._workers.host.interpreter.workspace.files import MAX_READ
from pinfold._workers.wire.arguments import PolicyLike
from pinfold.integrations._backends import inside

T = TypeVar("T")

_COMMANDS_AT_ONCE = 12  # Each takes a worker and usually a shell, and `preset=agent` allows 64 processes.
_SECONDS_FOR_FILES = 300.0
_DENIALS_SHOWN = 5
# Frameworks start login shells, which try these and do without. To name them would send a model after the wrong cause.
_TRIED_BY_SHELLS = ("/etc/profile", "/etc/passwd", "/etc/group")
_PROFILE_COMPLAINT = b"bash: /etc/profile: Permission denied\n"


class Finished(NamedTuple):
    status: int  # As a shell gives it.
    stdout: bytes
    stderr: bytes
    is_cut: bool = False


def policy_or_agent_preset(policy: PolicyLike | None) -> Policy:
    """Pinfold's usual default allows no command, and so would be of no use here."""
    if policy is None:
        return Policy.parse("preset=agent")
    return policy if isinstance(policy, Policy) else Policy.load(policy)


def _with_own_programs(policy: Policy, workspace: str) -> Policy:
    """A policy that allows the system's programs also allows `./script.sh`, as the frameworks' agents expect.

    No policy could say so, because it does not know the workspace. The code gains no right: `ld.so` runs any file.
    """
    if not policy.allows_system_programs or policy.rules_for("ignore"):  # `exec` on a directory shows all its files.
        return policy
    # The first `exec` rule takes the system's programs away, so they are named too.
    places = [*PROGRAM_DIRECTORIES, *PROGRAM_HELPERS, f"{sys.prefix}/bin", sys.executable]
    paths = [*filter(os.path.exists, places), workspace]
    added = [Rule(("exec", path, "workspace=", "the backend", "", None)) for path in paths]
    return with_rules(policy, [*policy.rules, *added])


def text(output: bytes) -> str:
    return output.decode(errors="replace")


def not_started(error: OSError | ValueError) -> Finished:
    is_missing = isinstance(error, FileNotFoundError) and not isinstance(error, SandBoxError)
    return Finished(127 if is_missing else 126, b"", _remark(error))


def _remark(what: object) -> bytes:
    return f"pinfold: {what}\n".encode(errors="replace")


class Sandbox:
    """It starts at its first use, and again if the code has ended it. The workspace is made at once."""

    def __init__(self, policy: Policy, workspace: str | os.PathLike[str], template: Template | None = None) -> None:
        self._streams: dict[int, Callable[..., Any]] = {}  # By number, since a cancelled transfer ends a moment later.
        self._numbers = itertools.count()
        streams = self._streams
        tools = {"transfer": lambda number, *piece: streams[number](*piece)}
        policy = _with_own_programs(policy, os.path.realpath(workspace))
        self._py = AsyncInterpreter(policy, workspace=workspace, template=template, tools=tools)
        self.workspace = str(self._py.workspace)
        self.is_closed = False
        self._environment: dict[str, str] | None = None
        self._commands: dict[object, asyncio.Semaphore] = {}  # For the latest event loop. It works in no other.

    async def start(self) -> dict[str, str]:
        """Returns what is added to the environment of commands: `python` is the application's, with its packages."""
        if self._environment is None:
            path = f"{os.path.dirname(sys.executable)}:{await self.call(str, inside.search_path)}"
            self._environment = {} if "PATH" in self._py.policy.environment(os.environ) else {"PATH": path}
        return self._environment

    async def execute(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        stdin: bytes | str = b"",
        timeout: float | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Finished:
        """Raises OSError if the program cannot be started. The stderr of a failure ends with what was refused."""
        env = {**await self.start(), **(env or {})}
        loop = asyncio.get_running_loop()
        places = self._commands.get(loop) or asyncio.Semaphore(_COMMANDS_AT_ONCE)
        self._commands = {loop: places}
        try:
            async with places:
                done = await self._py.exec(command, stdin=stdin, timeout=timeout, cwd=cwd, env=env, concurrent=True)
        except SandBoxCrashError as error:  # A limit has ended it, or it has killed the process that waited for it.
            if self.is_closed:
                raise
            return Finished(128 + signal.SIGKILL, b"", _remark(error))
        stderr = done.stderr.removeprefix(_PROFILE_COMPLAINT)
        unremarked = [path for path in _TRIED_BY_SHELLS if path.encode() not in stderr]
        if done.returncode and (denials := [denial for denial in done.denials if denial.target not in unremarked]):
            stderr += b"\n" if stderr and not stderr.endswith(b"\n") else b""
            stderr += b"".join(map(_remark, denials[-_DENIALS_SHOWN:]))
        status = done.returncode if done.returncode >= 0 else 128 - done.returncode
        return Finished(status, done.stdout, stderr, done.truncated)

    async def call(self, kind: type[T], operation: Callable[..., object], *arguments: object) -> T:
        """Run a function of `inside`, which returns a `kind`."""
        value = await self._run("operation(*arguments)", operation=operation, arguments=arguments)
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError:
            raise SandBoxProtocolError("the sandbox sent an invalid result") from None

    async def do(self, operation: Callable[..., None], *arguments: object) -> None:
        await self.call(type(None), operation, *arguments)

    async def read(self, path: str, max_bytes: int = MAX_READ, *, is_prefix_enough: bool = False) -> bytes:
        """A longer file is an OSError with EFBIG, unless its beginning is enough."""
        content = io.BytesIO()
        await self.download(content, max_bytes, inside.read, path, max_bytes, is_prefix_enough)
        return content.getvalue()

    async def write(self, path: str, content: bytes) -> None:
        await self.upload(io.BytesIO(content), inside.write, path)

    async def download(self, sink: Any, max_bytes: int, operation: Callable[..., None], *arguments: object) -> None:
        def send(piece: bytes) -> None:
            if sink.tell() + len(piece) > max_bytes:
                raise OSError(errno.EFBIG, f"there are more than {max_bytes:,} bytes to read")
            sink.write(piece)

        await self._transfer(send, operation, arguments)

    async def upload(self, source: Any, operation: Callable[..., None], *arguments: object) -> None:
        await self._transfer(lambda: bytes(source.read(inside.PIECE)), operation, arguments)

    async def _transfer(self, stream: Callable[..., Any], operation: object, arguments: object) -> None:
        with self._offering(stream) as number:
            code = "operation(lambda *piece: transfer(number, *piece), *arguments)"
            await self._run(code, operation=operation, arguments=arguments, number=number)

    @contextlib.contextmanager
    def _offering(self, stream: Callable[..., Any]) -> Iterator[int]:
        self._streams[number := next(self._numbers)] = stream
        try:
            yield number
        finally:
            del self._streams[number]

    async def _run(self, code: str, **inputs: object) -> object:
        result = await self._py.run(code, inputs, timeout=_SECONDS_FOR_FILES, list_files=False)
        if isinstance(result.error, OSError | ValueError | SandBoxError):
            raise result.error
        if result.error is not None:
            raise SandBoxError(f"a file operation failed: {type(result.error).__name__}: {result.error}")
        return result.value

    async def close(self) -> None:
        """End all of its processes. The files stay."""
        self.is_closed = True
        await asyncio.shield(self._py.close())

    async def destroy(self) -> None:
        """Close it and remove the workspace."""
        self.is_closed = True
        await asyncio.shield(self._destroy())

    async def _destroy(self) -> None:
        await self._py.close()
        with contextlib.suppress(FileNotFoundError):
            if os.lstat(self.workspace).st_mode & 0o700 != 0o700:  # The code has locked it.
                os.chmod(self.workspace, 0o700, follow_symlinks=False)
            for name in os.listdir(self.workspace):
                await self._py.files.remove(name)
            os.rmdir(self.workspace)
