"""A LangChain tool that runs a model's Python in an `Interpreter`."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Self

from pinfold import AsyncInterpreter, Denial, Interpreter, Policy, RunResult, Template
from pinfold.integrations import _for_models
from pinfold.integrations._extras import needs_extra

with needs_extra("langchain"):
    from langchain_core.tools import BaseTool, ToolException
    from pydantic import BaseModel, Field

__all__ = ["PythonTool"]

_PURPOSE = "Run Python code. Returns what it prints and the value of its last expression."


class _Arguments(BaseModel):
    code: str = Field(description="The Python source to run.")


def _message(result: RunResult) -> tuple[str, list[bytes]]:
    if result.error is not None:
        raise ToolException(result.text)
    return result.text, result.images


class PythonTool(BaseTool):
    """Runs `code` under `policy` and keeps its variables. A message's `artifact` lists the figures, as PNG.

    The named keywords are those of `Interpreter`. Further ones are fields of `BaseTool`, such as `name`.
    """

    _interpreter: Interpreter
    _async_interpreter: AsyncInterpreter  # The same one.

    def __init__(
        self,
        policy: Policy | str | os.PathLike[str] | None = None,
        *,
        tools: Mapping[str, Callable[..., Any]] | None = None,
        async_tools: Mapping[str, Callable[..., Any]] | None = None,
        timeout: float | None = None,
        preload: Sequence[str] = (),
        template: Template | None = None,
        workspace: str | os.PathLike[str] | None = None,
        on_denial: Callable[[Denial], bool | Awaitable[bool | None] | None] | None = None,
        **fields: Any,
    ) -> None:
        if unknown := fields.keys() - type(self).model_fields.keys():  # pydantic would drop a misspelt `policy`.
            raise TypeError(f"PythonTool got an unexpected keyword argument {min(unknown)!r}")
        policy, seconds = _for_models.policy_and_timeout(policy, timeout)
        interpreter = AsyncInterpreter(
            policy,
            tools=tools,
            async_tools=async_tools,
            timeout=seconds,
            preload=preload,
            template=template,
            workspace=workspace,
            on_denial=on_denial,
        )
        defaults = {
            "name": "run_python",
            "description": f"{_PURPOSE}\n{interpreter.instructions}",
            "response_format": "content_and_artifact",
            "handle_tool_error": True,
            "args_schema": _Arguments,
        }
        super().__init__(**defaults | fields)
        self._interpreter, self._async_interpreter = interpreter._plain.__enter__(), interpreter

    @property
    def interpreter(self) -> Interpreter:
        """For the workspace's files, snapshots, saved state and packages."""
        return self._interpreter

    def _run(self, code: str) -> tuple[str, list[bytes]]:
        return _message(self._interpreter.run(code))

    async def _arun(self, code: str) -> tuple[str, list[bytes]]:
        plain, interpreter = self._interpreter, self._async_interpreter
        interpreter.tools, interpreter.async_tools = plain.tools, plain.async_tools  # The user may have replaced them.
        return _message(await interpreter.run(code))

    def reset(self) -> None:
        """Forget all variables."""
        self._interpreter.reset()

    def close(self) -> None:
        self._interpreter.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
