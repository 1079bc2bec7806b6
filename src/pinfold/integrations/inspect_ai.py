"""The sandbox type "pinfold" for Inspect, which finds this module through an entry point."""

import errno
import os
import re
import tempfile
from typing import Any, Literal, overload

from pinfold import Policy, SandBoxError, SandBoxTimeoutError
from pinfold._workers.wire.arguments import PolicyLike
from pinfold.integrations._backends.sandbox import Sandbox, not_started, policy_or_agent_preset, text
from pinfold.integrations._extras import needs_extra

with needs_extra("inspect-ai"):
    from inspect_ai.util import (
        ExecResult,
        OutputLimitExceededError,
        SandboxEnvironment,
        SandboxEnvironmentConfigType,
        SandboxEnvironmentLimits,
        SandboxUnavailableError,
        SandboxUserUnsupportedError,
        sandboxenv,
    )

__all__ = ["PinfoldSandboxEnvironment"]

# Inspect writes a sample's setup script here, and then names it last in three commands: chmod, the script itself, rm.
_SETUP_SCRIPT = re.compile(r"/tmp/[2-9A-HJ-NP-Za-km-z]{22}")


@sandboxenv(name="pinfold")
class PinfoldSandboxEnvironment(SandboxEnvironment):
    """One sample's sandbox, with a temporary workspace. The configuration is the path of a policy file."""

    def __init__(self, policy: PolicyLike | None = None) -> None:
        super().__init__()
        self._policy = policy_or_agent_preset(policy)
        self._sandbox = Sandbox(self._policy, tempfile.mkdtemp(prefix="pinfold-sample-"))
        self._setup_scripts: dict[str, tuple[str, list[str]]] = {}  # By Inspect's path: ours, and the interpreter.

    @classmethod
    def config_files(cls) -> list[str]:
        return ["pinfold.policy"]

    @classmethod
    def default_concurrency(cls) -> int:
        """As for Docker. Inspect's `max_sandboxes` replaces it."""
        return 2 * (os.cpu_count() or 1)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        _policy_of(config)  # A mistake in it is then reported once, and not for each sample.

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        environment = cls(_policy_of(config))
        try:
            await environment._sandbox.start()
        except BaseException:
            await environment._sandbox.destroy()
            raise
        return {"default": environment}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls)._sandbox.destroy()

    def default_polling_interval(self) -> float:
        return 0.2

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        _check_user(user)
        if cmd and cmd[-1] in self._setup_scripts:
            path, interpreter = self._setup_scripts[cmd[-1]]
            cmd = [*(cmd[:-1] if {"chmod", "rm"} & set(cmd) else interpreter), path]
        try:
            done = await self._sandbox.execute(cmd, stdin=input or b"", timeout=timeout, cwd=cwd, env=env)
        except SandBoxTimeoutError as error:
            late: Any = TimeoutError(str(error))
            late.truncated_output = text(getattr(error, "stdout", b"") + getattr(error, "stderr", b"")) or None
            raise late from error
        except OSError as error:
            if (done := not_started(error)).status != 127 and isinstance(error, PermissionError | SandBoxError):
                raise PermissionError(errno.EACCES, error.strerror or str(error), error.filename) from error
        except SandBoxError as error:
            raise SandboxUnavailableError(str(error)) from error
        except UnicodeEncodeError as error:  # A lone surrogate from the model. Raising it would end the sample.
            done = not_started(error)
        limit, longest = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE, max(len(done.stdout), len(done.stderr))
        if done.is_cut or longest > limit:
            limit = min(limit, int(self._policy.limit("limit-output") or limit))
            raise OutputLimitExceededError(f"{limit:,} bytes", text(done.stdout[:limit] + done.stderr[:limit]))
        return ExecResult(done.status == 0, done.status, text(done.stdout), text(done.stderr))

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        _check_user(user)
        content = contents.encode() if isinstance(contents, str) else contents
        if _SETUP_SCRIPT.fullmatch(file) and content.lstrip().startswith(b"#!"):
            # The sandbox cannot write to /tmp, and under an `exec` rule it cannot start a file that it has written.
            interpreter = text(content.lstrip()[2:].partition(b"\n")[0]).strip().split(maxsplit=1)
            path = os.path.join(self._sandbox.workspace, f".setup-{os.path.basename(file)}")
            self._setup_scripts[file], file = (path, interpreter), path
        await self._sandbox.write(file, content)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        _check_user(user)
        try:
            content = await self._sandbox.read(file, SandboxEnvironmentLimits.MAX_READ_FILE_SIZE)
        except OSError as error:
            if error.errno == errno.EFBIG:
                raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from error
            raise
        return content.decode() if text else content


def _policy_of(config: SandboxEnvironmentConfigType | None) -> Policy:
    if config is not None and not isinstance(config, str):
        raise TypeError(f"the pinfold sandbox takes the path of a policy file, not a {type(config).__name__}")
    return policy_or_agent_preset(config)


def _check_user(user: str | None) -> None:
    if user is not None:
        raise SandboxUserUnsupportedError(f"a Pinfold sandbox has one user without privileges, and cannot be {user!r}")
